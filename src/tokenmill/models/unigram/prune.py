"""Shrinks a Unigram vocabulary. The scores stay, so a word whose pieces all stay is split as before."""

import numpy as np

from tokenmill.models.pruning import prune_in_rounds
from tokenmill.models.unigram.encode import UnigramEncoder
from tokenmill.models.unigram.lattice import Lattice
from tokenmill.models.unigram.stretches import cut_words
from tokenmill.spec.models import Unigram
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Int64s


def prune(model: Unigram, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
    return prune_in_rounds(
        model, words, counts, fixed, size, threads, lambda now: _split_sizes(now, threads), lambda: _reachable(model)
    )


def _split_sizes(model: Unigram, threads: int) -> Int64s:
    """The pieces in each piece's second-best split. A piece that has none falls into its bytes."""
    pieces, no_text = [piece for piece, _ in model.vocab], cut_words(Strings.of([]), np.zeros(0, np.int64))
    splits = Lattice(no_text, pieces, threads).alternatives(np.array([score for _, score in model.vocab]))
    return np.where(splits.sizes > 0, splits.sizes, Strings.of(pieces).lengths)


def _reachable(model: Unigram) -> list[tuple[str, int]]:
    """The pieces that are the best split of their own text, the likeliest first."""
    pieces = [piece for piece, _ in model.vocab]
    tolerant = model.with_unknown("<unk>") if model.unk_id is None else model
    ids, offsets = UnigramEncoder(tolerant, frozenset()).encode(Strings.of(pieces))
    whole = np.flatnonzero(np.diff(offsets) == 1)
    found = whole[ids[offsets[whole]] == whole].tolist()
    return [(pieces[index], index) for index in sorted(found, key=lambda index: -model.vocab[index][1])]
