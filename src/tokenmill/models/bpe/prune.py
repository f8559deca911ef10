"""Shrinks a BPE vocabulary by leaf pruning: a token goes only after all the tokens that are built from it.

A token is always made by the same merge: see `last_merges`. Dropping a token costs one more token for each time that it
is made, on the way to longer ones too. If "the" is "th" + "e" and is used 90 times, and "th" is used 10 times, then
"the" saves 90 tokens and "th" saves 100. So a part never saves less than its whole, and the tokens that save most are a
vocabulary in which each one can still be made.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.models.bpe.encode import BpeEncoder, merge_ids
from tokenmill.models.bpe.last_merges import last_merges
from tokenmill.models.bpe.ranks import NO_RANK, ranks_of
from tokenmill.models.bpe.symbols import NO_ID, character_ids
from tokenmill.models.pruning import count_uses
from tokenmill.spec.models import Bpe
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Array, Int32s, Int64s


class _Tree(NamedTuple):
    """How each id is made."""

    is_symbol: Array  # Whether words start from it: a character, a byte or the unknown token.
    halves: Int32s  # The two ids that are merged last, or NO_ID twice.
    lengths: Int64s  # In symbols.


def prune(model: Bpe, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
    encoder = BpeEncoder(model, frozenset())
    is_symbol, halves, lengths = _tree_of(model, encoder.stand_ins)
    is_merged = halves[:, 0] != NO_ID
    levels = [np.flatnonzero(is_merged & (lengths == length)) for length in np.unique(lengths[is_merged])]

    savings = count_uses(encoder, words, counts, len(fixed), threads)
    for level in reversed(levels):
        np.add.at(savings, halves[level], savings[level, None])
    if model.byte_fallback:  # A character stands for its bytes.
        savings[is_symbol] *= np.maximum(Strings.of(model.vocab).lengths[is_symbol] - 1, 1)

    # Of equal savings the lower id wins, as it was commoner in the old corpus. But no token comes before its parts.
    turns = np.arange(len(fixed))
    for level in levels:
        turns[level] = np.maximum(level, turns[halves[level]].max(axis=1))
    order = np.lexsort((lengths, turns, -savings, ~fixed))
    reachable = fixed | is_symbol | is_merged | model.ignore_merges  # With that option, a whole word needs no merge.
    return np.sort(order[reachable[order]][:size])


def _tree_of(model: Bpe, stand_ins: list[int]) -> _Tree:
    merges, count = merge_ids(model, model.affixes, frozenset()), len(model.vocab)
    is_symbol = np.isin(np.arange(count), np.append(character_ids(model.vocab, model.affixes, frozenset()), stand_ins))
    symbols, lengths = _symbols_of(merges, is_symbol)
    last = last_merges(ranks_of(merges), symbols, offsets_of(lengths), np.arange(count, dtype=np.int32))
    halves = np.full((count, 2), NO_ID, np.int32)
    halves[last != NO_RANK] = merges[last[last != NO_RANK], :2]
    return _Tree(is_symbol, halves, lengths)


def _symbols_of(merges: Int32s, is_symbol: Array) -> tuple[Int32s, Int64s]:
    """The symbols that spell each token in turn, and their number. Any merge that leads to a token gives the same."""
    halves, lengths = np.zeros((len(is_symbol), 2), np.int32), is_symbol.astype(np.int64)
    while len(ready := merges[lengths[merges[:, :2]].all(axis=1) & (lengths[merges[:, 2]] == 0)]):
        made, first = np.unique(ready[:, 2], return_index=True)
        halves[made] = ready[first, :2]
        lengths[made] = lengths[halves[made]].sum(axis=1)
        merges = merges[lengths[merges[:, 2]] == 0]
    # Each token is split into its halves, which take their places in it, until only symbols are left.
    symbols, tokens = np.empty(lengths.sum(), np.int32), np.flatnonzero(lengths)
    places = offsets_of(lengths)[tokens]
    while len(tokens):
        done = is_symbol[tokens]
        symbols[places[done]] = tokens[done]
        (left, right), places = halves[tokens[~done]].T, places[~done]
        tokens, places = np.append(left, right), np.append(places, places + lengths[left])
    return symbols, lengths
