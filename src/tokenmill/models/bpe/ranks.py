"""The rank of each pair of tokens that merges, in a perfect hash table: a look-up reads one slot, and never branches.

A pair's hash picks a bucket, which holds a few pairs. The bucket's pilot, mixed into the hash, then picks the slot.
Pilots are found by trial, so that no two pairs share a slot. The table can thus be nearly full, and stay in the
processor's cache.
"""

from itertools import count
from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import load64, shift_right, unsigned, wrapping_add, wrapping_multiply
from tokenmill.jit.kernels import inline, kernel
from tokenmill.models.algorithms import MAX_VOCABULARY
from tokenmill.text.hashing import mix
from tokenmill.text.strings import offsets_of
from tokenmill.types import Bytes, Int32s, Int64s, UInt16s

NO_RANK = NO_SYMBOL = MAX_VOCABULARY

_ID_BITS = MAX_VOCABULARY.bit_length()
_EMPTY = (1 << 3 * _ID_BITS) - 1  # NO_SYMBOL twice, with NO_RANK.
_SLOTS_PER_PAIR = 1.15
_PAIRS_PER_BUCKET = 4  # At most, on average. With more, pilots take far longer to find.
_PILOTS = 1 << 16
_SPREAD = 0x1E3779B97F4A7C15  # An arbitrary odd number. In a product with it, the low bits change all the high ones.


class Ranks(NamedTuple):
    slots: Int64s  # Left id, right id and rank in one number.
    pilots: UInt16s  # By bucket; their number is a power of two.
    seed: int
    results: Int32s  # By rank, the token that a merge makes.


def build_ranks(merges: Int32s) -> Ranks:
    """`merges` has a row of left id, right id and resulting id for each rank. Of equal pairs the last counts."""
    lefts, rights = merges[:, :2].T.astype(np.int64)
    entries = np.sort((lefts << _ID_BITS | rights) << _ID_BITS | np.arange(len(merges)))
    entries = entries[np.diff(entries >> _ID_BITS, append=-1) != 0]
    buckets = 1 << (len(entries) // _PAIRS_PER_BUCKET).bit_length()
    for seed in count():  # The first nearly always serves.
        slots = np.full(int(len(entries) * _SLOTS_PER_PAIR) + 16 * (seed + 1), _EMPTY)
        if _fill(ranks := Ranks(slots, np.zeros(buckets, np.uint16), seed, merges[:, 2].copy()), entries):
            break
    return ranks


def _fill(ranks: Ranks, entries: Int64s) -> bool:
    """False if some bucket has no pilot. The largest are placed first, while most slots are free."""
    buckets = np.empty(len(entries), np.int64)
    _find_buckets(ranks, entries, buckets)
    sizes = np.bincount(buckets, minlength=len(ranks.pilots))
    taken = np.zeros(len(ranks.slots), np.uint8)
    return _place_all(ranks, entries[np.argsort(buckets)], offsets_of(sizes), np.argsort(-sizes), taken)


@inline
def find_rank(ranks: Ranks, left: int, right: int) -> int:
    """The rank of a pair, or NO_RANK."""
    key = pack_key(left, right)
    return read_rank(ranks, find_slot(ranks, key), key)


@inline
def pack_key(left: int, right: int) -> int:
    return (left << _ID_BITS | right) << _ID_BITS


@inline
def find_slot(ranks: Ranks, key: int) -> int:
    """The only slot that can hold a pair."""
    hashed = mix(key, ranks.seed)
    return _displace(ranks, hashed, ranks.pilots[unsigned(_find_bucket(ranks, hashed))])


@inline
def read_rank(ranks: Ranks, slot: int, key: int) -> int:
    """A slot is [left|right|rank] and a key is [left|right|0].

    Their XOR is [0|0|rank] if the slot holds this pair, and is above NO_RANK if not. Then NO_RANK minus it is negative,
    and its sign sets every bit. The compiler would turn `min` into a branch, which no processor could foresee.
    """
    found = load64(ranks.slots, 8 * slot) ^ key
    return (found | wrapping_add(wrapping_multiply(found, -1), NO_RANK) >> 63) & NO_RANK


@inline
def _find_bucket(ranks: Ranks, hashed: int) -> int:
    return hashed >> 32 & len(ranks.pilots) - 1


@inline
def _displace(ranks: Ranks, hashed: int, pilot: int) -> int:
    """32 bits of a hash are a fraction of 2**32, so 0x4000_0000 leads a quarter of the way into the table."""
    return shift_right(wrapping_multiply(hashed ^ pilot, _SPREAD), 32) * len(ranks.slots) >> 32


@kernel
def _find_buckets(ranks: Ranks, entries: Int64s, buckets: Int64s) -> None:
    """Fills `buckets` [n] for `entries` [n], which are what slots hold."""
    for index in range(len(entries)):
        buckets[index] = _find_bucket(ranks, mix(entries[index] & ~NO_RANK, ranks.seed))


@kernel
def _place_all(ranks: Ranks, entries: Int64s, offsets: Int64s, order: Int64s, taken: Bytes) -> bool:
    """Finds pilots for the buckets in `order`. `offsets` bounds each one's `entries`, and `taken` marks full slots."""
    for bucket in order:
        pilot = 0
        while not _claim(ranks, entries, offsets[bucket], offsets[bucket + 1], pilot, taken):
            pilot += 1
            if pilot == _PILOTS:
                return False
        ranks.pilots[bucket] = pilot
    for entry in entries:
        ranks.slots[find_slot(ranks, entry & ~NO_RANK)] = entry
    return True


@inline
def _claim(ranks: Ranks, entries: Int64s, begin: int, end: int, pilot: int, taken: Bytes) -> bool:
    """Takes the slots to which `pilot` leads some entries: all of them, or none."""
    for index in range(begin, end):
        slot = _displace(ranks, mix(entries[index] & ~NO_RANK, ranks.seed), pilot)
        if taken[slot]:
            for earlier in range(begin, index):
                taken[_displace(ranks, mix(entries[earlier] & ~NO_RANK, ranks.seed), pilot)] = False
            return False
        taken[slot] = True
    return True


def find_last_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s, tokens: Int32s) -> Int32s:
    """For the symbols of each of `tokens`, the rank of the merge that ends in it; NO_RANK if they end otherwise.

    Several merges may lead to one token: a vocabulary that came from tiktoken lists every way to cut it in two. But
    inside a token no merge reaches across its edges, so its symbols merge in the same order in any word as on their
    own. If "the" on its own becomes "t" + "he" and then "the", the merge "th" + "e" never happens anywhere.

    It overwrites `symbols`, and takes quadratic time in a token's length.
    """
    found = np.full(len(tokens), NO_RANK, np.int32)
    _replay_merges(ranks, symbols, offsets, tokens, found)
    return found


@kernel
def _replay_merges(ranks: Ranks, symbols: Int32s, offsets: Int64s, tokens: Int32s, found: Int32s) -> None:
    """Merges the symbols of each of `tokens` [n] in place, and fills `found` [n] where that gives the token."""
    for index in range(len(tokens)):
        begin = offsets[index]
        for end in range(offsets[index + 1], begin + 1, -1):
            best, place = NO_RANK, begin
            for at in range(begin, end - 1):
                rank = find_rank(ranks, symbols[at], symbols[at + 1])
                if rank < best:
                    best, place = rank, at
            if best == NO_RANK:
                break
            if end - begin == 2 and ranks.results[best] == tokens[index]:
                found[index] = best
            symbols[place] = ranks.results[best]
            for at in range(place + 1, end - 1):
                symbols[at] = symbols[at + 1]
