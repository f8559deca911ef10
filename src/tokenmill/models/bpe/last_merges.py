"""Finds the merge that really makes a token.

Several merges may lead to one token: a vocabulary that came from tiktoken lists every way to cut it in two. But inside
a token no merge reaches across its edges, so its symbols merge in the same order in any word as on their own. If "the"
on its own becomes "t" + "he" and then "the", the merge "th" + "e" never happens anywhere.
"""

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.models.bpe.ranks import NO_RANK, Ranks, rank_of
from tokenmill.types import Int32s, Int64s


def last_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s, tokens: Int32s) -> Int32s:
    """For the symbols of each of `tokens`, the rank of the merge that ends in it; NO_RANK if they end otherwise.

    It spoils `symbols`, and takes quadratic time in a token's length.
    """
    found = np.full(len(tokens), NO_RANK, np.int32)
    _find_last_merges(ranks, symbols, offsets, tokens, found)
    return found


@kernel
def _find_last_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s, tokens: Int32s, found: Int32s) -> None:
    """Merges the symbols of each of `tokens` [n] in place, and fills `found` [n] where that gives the token."""
    for index in range(len(tokens)):
        begin = offsets[index]
        for end in range(offsets[index + 1], begin + 1, -1):
            best, place = NO_RANK, begin
            for at in range(begin, end - 1):
                rank = rank_of(ranks, symbols[at], symbols[at + 1])
                if rank < best:
                    best, place = rank, at
            if best == NO_RANK:
                break
            if end - begin == 2 and ranks.results[best] == tokens[index]:
                found[index] = best
            symbols[place] = ranks.results[best]
            for at in range(place + 1, end - 1):
                symbols[at] = symbols[at + 1]
