"""Adds merges to a BPE model."""

from dataclasses import replace
from functools import cache

import numpy as np

from tokenmill import progress
from tokenmill.execution.threads import ordered_map
from tokenmill.models.algorithms import Speller, WordEncoder
from tokenmill.models.alphabet import ROLES, count_characters
from tokenmill.models.bpe.encode import BpeEncoder
from tokenmill.models.bpe.merge import GAP, Cells, Spelled, check_size
from tokenmill.models.bpe.train import learn_merges, report_shortfall, symbols_of
from tokenmill.models.recipe import Recipe
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Model, numbered
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

_WORDS_PER_TASK = 1 << 16


def extend(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    """Goes on merging from where the old merges leave each word, so that encoding reaches every new token."""
    model = model.with_tokens(new_characters(model, words, counts, recipe))
    encoder = BpeEncoder(model if model.unknown_ids else model.with_unknown(None), frozenset())
    return merge_more(model, encoder, words, counts, recipe, threads)


def new_characters(model: Model, words: Strings, counts: Int64s, recipe: Recipe) -> dict[str, int]:
    """Gives up to half of the new ids to the commonest characters that have no token."""
    vocab, totals = model.vocab, count_characters(words, counts)
    symbols = symbols_of(list(map(chr, np.flatnonzero(totals).tolist())), model.affixes, words)
    ranked = sorted(symbols, key=lambda place: (-totals[place // ROLES], place))
    missing = [token for token in dict.fromkeys(symbols[place] for place in ranked) if token not in vocab]
    return numbered(missing[: (recipe.vocab_size - len(vocab) + 1) // 2], model.id_count)


def merge_more(model: Bpe, encoder: WordEncoder, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    """Learns merges between the tokens that `encoder` gives. Its stand-ins for missing characters never merge."""
    with progress.phase("encoding words with the old vocabulary"):
        order = np.argsort(counts, kind="stable")
        tasks = np.array_split(order, len(order) // _WORDS_PER_TASK + 1)
        parts = list(ordered_map(lambda task: encoder.encode(words.take(task)), tasks, threads))
        ids = np.concatenate([ids for ids, _ in parts]).view(np.int32)
        ends = np.cumsum(np.concatenate([np.diff(offsets) for _, offsets in parts]))
        check_size(len(ids) + len(ends) + 1, recipe)
        ids[np.isin(ids, encoder.stand_ins)] = GAP
        cells = np.insert(ids, np.append(0, ends), GAP)
        del parts, ids
    affixes = model.affixes
    spelled = [Spelled("", "", 0)] * model.id_count
    for token, index in model.vocab.items():
        bare = token.removeprefix(affixes.prefix).removesuffix(affixes.suffix)
        spelled[index] = Spelled(token, token[len(affixes.prefix) :], len(bare))
    # Remaking an old token would add none, and could set off old merges that the cells do not show.
    recipe = replace(recipe, reserved=tuple(model.vocab))
    laid_out = Cells(cells, ends + np.arange(1, len(ends) + 1), counts[order])
    return report_shortfall(learn_merges(model, laid_out, spelled, recipe), recipe)


def speller(old: Bpe, new: Bpe) -> Speller:
    """Undoes the new merges. A new character is its byte tokens, or else unknown."""
    affixes = new.affixes
    halves = {affixes.join(left, right): (left, right) for left, right in reversed(new.merges)}

    @cache
    def spell(token: str) -> list[int]:
        if token in old.vocab:
            return [old.vocab[token]]
        if token in halves:
            return spell(halves[token][0]) + spell(halves[token][1])
        fallback = [old.vocab[BYTE_TOKENS[byte]] for byte in token.encode() if BYTE_TOKENS[byte] in old.vocab]
        return fallback if old.byte_fallback and len(fallback) == len(token.encode()) else old.unknown_ids

    return spell
