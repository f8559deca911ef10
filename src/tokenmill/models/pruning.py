"""What the pruners share: how often a corpus uses each token, and pruning in rounds."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tokenmill.execution.threads import ordered_map
from tokenmill.models.algorithms import WordEncoder, build_word_encoder
from tokenmill.models.alphabet import count_characters, rank_characters
from tokenmill.spec.models import Model
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Floats, Int64s

SHRINKING_FACTOR = 0.8  # A round keeps this share of the tokens in use.
_WORDS_PER_TASK = 1 << 16

Kind = TypeVar("Kind", bound=Model)


def count_uses(encoder: WordEncoder, words: Strings, counts: Int64s, id_count: int, threads: int) -> Floats:
    """How often each id occurs in the encoded corpus."""

    def count(start: int) -> Array:
        stop = min(start + _WORDS_PER_TASK, len(words))
        ids, offsets = encoder.encode(words.slice(start, stop))
        return np.bincount(ids, np.repeat(counts[start:stop], np.diff(offsets)), id_count)

    return sum(ordered_map(count, range(0, len(words), _WORDS_PER_TASK), threads), np.zeros(id_count))


def prune_in_rounds(
    model: Kind,
    words: Strings,
    counts: Int64s,
    fixed: Array,
    size: int,
    threads: int,
    split_sizes: Callable[[Kind], Int64s],
    list_unused: Callable[[], list[tuple[str, int]]],
) -> Int64s:
    """Pruning for a model whose tokens do not depend on each other.

    `split_sizes` says how many tokens would stand in for each one. So a token that is used 100 times and would split in
    three saves 200 tokens. A round drops those that save least, and the next counts again, since their uses pass to
    others. If the corpus uses fewer than `size`, the rest come from `list_unused`: all reachable tokens, the best
    first.
    """
    alive, weights = np.arange(len(fixed)), counts.astype(np.float64)
    parts = _encode(model, alive, words, np.arange(len(words)), threads)
    while True:
        uses = sum((np.bincount(ids, weights[owners], len(fixed)) for ids, owners in parts), np.zeros(len(fixed)))
        alive = np.flatnonzero((uses > 0) | fixed)
        if len(alive) <= size:
            return _fill_up(alive, size, list_unused, set(rank_characters(count_characters(words, counts))), model)
        savings = np.where(fixed[alive], np.inf, uses[alive] * (split_sizes(model.only(alive.tolist())) - 1))
        best = np.argsort(-savings, kind="stable")[: max(size, int(len(alive) * SHRINKING_FACTOR))]
        alive = np.sort(alive[best])
        if len(alive) == size:
            return alive
        # Only the words that have lost a token are split anew.
        is_gone, is_changed = ~np.isin(np.arange(len(fixed)), alive), np.zeros(len(words), bool)
        for ids, owners in parts:
            is_changed[owners[is_gone[ids]]] = True
        parts = [(ids[same], owners[same]) for ids, owners in parts for same in [~is_changed[owners]]]
        parts += _encode(model.only(alive.tolist()), alive, words, np.flatnonzero(is_changed), threads)


def _encode(model: Model, old_ids: Int64s, words: Strings, which: Int64s, threads: int) -> list[tuple[Array, Array]]:
    """The tokens of some words, in parts: each token's old id, and the number of its word."""
    encoder, names = build_word_encoder(model, frozenset()), old_ids.astype(np.int32)

    def encode(task: Array) -> tuple[Array, Array]:
        ids, offsets = encoder.encode(words.take(task))
        return names[ids], np.repeat(task.astype(np.uint32), np.diff(offsets))

    return list(ordered_map(encode, np.array_split(which, len(which) // _WORDS_PER_TASK + 1), threads))


def _fill_up(
    kept: Int64s, size: int, list_unused: Callable[[], list[tuple[str, int]]], seen: set[str], model: Model
) -> Int64s:
    """Tokens that are written in the corpus's characters come first, then other single characters."""
    taken, prefix = set(kept.tolist()), model.affixes.prefix
    bare = [(token.removeprefix(prefix), index) for token, index in list_unused() if index not in taken]
    bare.sort(key=lambda spare: 0 if seen.issuperset(spare[0]) else 1 if len(spare[0]) == 1 else 2)
    return np.sort(np.array([*taken, *(index for _, index in bare[: size - len(kept)])], np.int64))
