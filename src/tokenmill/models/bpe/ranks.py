"""The rank of each pair of tokens that merges. In this cuckoo table a pair has two slots, so no look-up branches."""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import load64, prefetch
from tokenmill.models.recipe import MAX_VOCABULARY
from tokenmill.text.hashing import mix
from tokenmill.types import Int32s, Int64s

NO_RANK = NO_SYMBOL = MAX_VOCABULARY

_ID_BITS = MAX_VOCABULARY.bit_length()
_EMPTY = (1 << 3 * _ID_BITS) - 1  # NO_SYMBOL twice, with NO_RANK.
_SLOTS_PER_PAIR = 2.2  # Up to half of the slots can be filled.
_MAX_EVICTIONS = 1000


class Ranks(NamedTuple):
    slots: Int64s  # Left id, right id and rank in one number.
    results: Int32s  # By rank, the token that a merge makes.


def ranks_of(merges: Int32s) -> Ranks:
    """`merges` has a row of left id, right id and resulting id for each rank. Of equal pairs the last counts."""
    size = 1 << int(len(merges) * _SLOTS_PER_PAIR).bit_length()
    while not _insert_all(merges.ravel(), slots := np.full(size, _EMPTY)):
        size *= 2
    return Ranks(slots, merges[:, 2].copy())


@inline
def rank_of(slots: Int64s, left: int, right: int) -> int:
    """The rank of a pair, or NO_RANK.

    A slot is [left|right|rank] and the key is [left|right|0]. Their XOR is [0|0|rank] if the slot holds this pair,
    and has a higher bit set if not. So the least of both slots and NO_RANK is the answer.
    """
    key = (left << _ID_BITS | right) << _ID_BITS
    first, second = _places(slots, key)
    return min(load64(slots, 8 * first) ^ key, load64(slots, 8 * second) ^ key, NO_RANK)


@inline
def prefetch_rank(slots: Int64s, left: int, right: int) -> None:
    first, second = _places(slots, (left << _ID_BITS | right) << _ID_BITS)
    prefetch(slots, 8 * first)
    prefetch(slots, 8 * second)


@inline
def _places(slots: Int64s, key: int) -> tuple[int, int]:
    hashed = mix(key, 0)
    return hashed & len(slots) - 1, hashed >> 32 & len(slots) - 1


@kernel
def _insert_all(merges: Int32s, slots: Int64s) -> bool:
    """Fills `slots` from `merges`, which has three ids for each rank. Returns False if the table is too small."""
    for rank in range(len(merges) // 3 - 1, -1, -1):
        left, right = merges[3 * rank], merges[3 * rank + 1]
        if rank_of(slots, left, right) == NO_RANK and not _insert(slots, (left << _ID_BITS | right) << _ID_BITS | rank):
            return False
    return True


@inline
def _insert(slots: Int64s, entry: int) -> bool:
    """Each entry that is pushed out moves to its other slot."""
    slot = -1
    for _ in range(_MAX_EVICTIONS):
        first, second = _places(slots, entry & ~NO_RANK)
        slot = second if slot == first else first
        slots[slot], entry = entry, slots[slot]
        if entry == _EMPTY:
            return True
    return False
