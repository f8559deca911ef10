"""A document as a set of shingles, its runs of five ids: their MinHash signature, and the true Jaccard similarity."""

from typing import Any

import numpy as np
from llvmlite import ir
from xxhash import xxh3_64_intdigest

from tokenmill.jit.intrinsics import (
    broadcast,
    count_bits,
    fold_multiply,
    load8,
    load64,
    prefetch,
    shift_right,
    unsigned,
    wrapping_multiply,
)
from tokenmill.jit.kernels import inline, kernel, operation, subroutine
from tokenmill.types import Bytes, Ids, Int32s, Int64s

SHINGLE = 5
PAD = 2**32 - 1  # No id. It fills up a document of fewer than five, which so has one shingle.
HASHES = 128  # In a signature, which keeps one byte of each.
SLOTS_PER_SHINGLE = 2  # At least, in a table.
CACHED_SLOTS = 1 << 15  # A smaller table stays in the cache, and is kept emptier. A larger one is prefetched.
PREFETCH_SHINGLES = 24
MIN_BITMAP_IDS = 64
GROUP, _LANES = 8, 16  # The shingles and the hashes of one step of signing.

# Stores keep signatures, so a change to any of these needs a new version in the name of their files.
MULTIPLIERS = np.array([xxh3_64_intdigest(bytes([at])) | 1 for at in range(HASHES)], np.uint64).astype(np.int32)
_SEEDS = 0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3, 0x4D5A2DA51DE1AA47
_POSITION = (1 << 32) - 1  # The bits of a slot that hold its shingle's position, plus 1. The others are of its hash.


@inline
def hash_shingle(ids: Ids, at: int) -> int:
    first_four = fold_multiply(load64(ids, 4 * at) ^ _SEEDS[0], load64(ids, 4 * at + 8) ^ _SEEDS[1])
    return fold_multiply(first_four ^ np.int64(ids[unsigned(at + 4)]), _SEEDS[2])


@operation
def _lower_minima(builder: Any, minima: Any, multipliers: Any, hashes: Any, first: Any) -> None:
    """For every `i`, and `GROUP` hashes from `first` on, `minima[i] = min(minima[i], multipliers[i] * hash)`.

    The products have 32 bits. The hashes stay in registers, so each minimum is loaded and stored once for all of them.
    """
    kind, size = ir.VectorType(ir.IntType(32), _LANES), 4 * _LANES
    start, spread = builder.mul(first, first.type(4)), []
    for at in range(GROUP):
        value = hashes.load(builder.add(start, first.type(4 * at)), kind.element, 4)
        spread.append(broadcast(builder, value, _LANES))
    for place in map(first.type, range(0, 4 * HASHES, size)):
        least, factors = minima.load(place, kind, size), multipliers.load(place, kind, size)
        for value in spread:
            products = builder.mul(factors, value)
            least = builder.select(builder.icmp_signed("<", products, least), products, least)
        builder.store(least, minima.pointer(place, kind, size), align=1)


@kernel
def sign(
    ids: Ids, starts: Int64s, stops: Int64s, multipliers: Int32s, minima: Int32s, hashes: Int32s, short: Ids, out: Bytes
) -> None:
    """Writes each document's signature. Two have the same `i`th minimum with a probability of their similarity.

    An odd multiplier permutes the shingles' 32-bit hashes. A minimum's own low byte depends only on its hash's, so the
    byte that is kept is taken from a further product. `hashes` is scratch space for a whole number of groups.
    """
    for document in range(len(starts)):
        source, first, last = ids, starts[document], stops[document] - SHINGLE
        if last < first:
            for at in range(SHINGLE):
                short[at] = ids[first + at] if first + at < stops[document] else PAD
            source, first, last = short, 0, 0
        for at in range(HASHES):
            minima[at] = 2**31 - 1
        for start in range(first, last + 1, len(hashes)):
            count = min(len(hashes), (last - start) // GROUP * GROUP + GROUP)
            for at in range(count):  # The last shingle fills up its group: a repeat changes no minimum.
                hashes[unsigned(at)] = hash_shingle(source, min(start + at, last))
            for at in range(0, count, GROUP):
                _lower_minima(minima, multipliers, hashes, at)
        for at in range(HASHES):
            out[unsigned(document * HASHES + at)] = (np.int64(minima[at]) * 0x61C88647 >> 24) & 0xFF


def count_slots(length: int) -> int:
    """Room for the table of a document of so many ids."""
    return 1 << (SLOTS_PER_SHINGLE * max(length, SHINGLE)).bit_length()


@inline
def find_slot(table: Int64s, mask: int, indexed: Ids, ids: Ids, at: int) -> tuple[int, int]:
    """The slot that has the shingle of `ids` at `at`, or else the empty one for it; and what it would put there.

    The ids themselves are compared, so no collision of hashes changes a similarity.
    """
    bits = hash_shingle(ids, at)
    slot, tag = bits & mask, bits & ~_POSITION
    while table[unsigned(slot)]:
        if table[unsigned(slot)] & ~_POSITION == tag:
            there = (table[unsigned(slot)] & _POSITION) - 1
            differ = load64(indexed, 4 * there) ^ load64(ids, 4 * at)
            differ |= load64(indexed, 4 * there + 8) ^ load64(ids, 4 * at + 8)
            if not differ and indexed[unsigned(there + 4)] == ids[unsigned(at + 4)]:
                break
        slot = (slot + 1) & mask
    return slot, tag | (at + 1)


@inline
def _prefetch_slot(table: Int64s, mask: int, ids: Ids, at: int, length: int) -> None:
    if mask >= CACHED_SLOTS and at + PREFETCH_SHINGLES + SHINGLE <= length:
        prefetch(table, 8 * (hash_shingle(ids, at + PREFETCH_SHINGLES) & mask))


@subroutine
def index_shingles(ids: Ids, length: int, table: Int64s, bitmap: Int64s) -> tuple[int, int]:
    """Puts the shingles of `ids[:length]` in the start of `table`. Gives the mask of its slots, and the set's size.

    Each distinct shingle also flips one bit of the `bitmap`, unless that is empty.
    """
    mask, distinct = 7, 0
    wanted = max(SLOTS_PER_SHINGLE * length, min(4 * SLOTS_PER_SHINGLE * length, CACHED_SLOTS - 1))
    while mask < wanted and mask < len(table) >> 1:
        mask = 2 * mask + 1
    for slot in range(mask + 1):
        table[slot] = 0
    for word in range(len(bitmap)):
        bitmap[word] = 0
    for at in range(length - SHINGLE + 1):
        _prefetch_slot(table, mask, ids, at, length)
        slot, entry = find_slot(table, mask, ids, ids, at)
        if not table[unsigned(slot)]:
            table[unsigned(slot)], distinct = entry, distinct + 1
            if len(bitmap):
                bitmap[unsigned(entry >> 38 & len(bitmap) - 1)] ^= 1 << (entry >> 32 & 63)
    return mask, distinct


@inline
def count_bitmap_words(length: int) -> int:
    """A power of two, for 2 to 4 bits an id. A short document is compared as quickly without."""
    words = 1
    while 32 * words < length:
        words *= 2
    return words if length >= MIN_BITMAP_IDS else 0


@subroutine
def bound_differences(own: Int64s, other: Int64s) -> int:
    """At least so many shingles are in just one of two sets, by their bitmaps. It overwrites `other`.

    A shingle that both have flips the same bit in each, which cancels. Every bit that is left needs one that does not.
    A longer bitmap is folded to the length of the shorter.
    """
    words, differences = min(len(own), len(other)), 0
    for word in range(words, len(other) if words else 0):
        other[unsigned(word & words - 1)] ^= other[word]
    for word in range(len(own) if words else 0):
        other[unsigned(word & words - 1)] ^= own[word]
    for word in range(words):
        differences += count_bits(other[word])
    return differences


@subroutine
def count_common(table: Int64s, mask: int, indexed: Ids, seen: Bytes, ids: Ids, length: int, needed: int) -> int:
    """The distinct shingles of `ids[:length]` that the table has; or 0, once they cannot be as many as `needed`.

    `seen` has a zero for each of the `indexed` ids.
    """
    common, count = 0, length - SHINGLE + 1
    for at in range(count):
        if common + count - at < needed:
            return 0
        _prefetch_slot(table, mask, ids, at, length)
        entry = table[unsigned(find_slot(table, mask, indexed, ids, at)[0])]
        if entry:
            position = unsigned((entry & _POSITION) - 1)
            common, seen[position] = common + (0 if seen[position] else 1), 1
    return common


@kernel
def hash_documents(ids: Ids, starts: Int64s, stops: Int64s, out: Int64s) -> None:
    """A hash of all the ids of each, four at a time."""
    for document in range(len(starts)):
        at, stop = starts[document], stops[document]
        state = stop - at
        while at + 4 <= stop:
            state = fold_multiply(load64(ids, 4 * at) ^ _SEEDS[0], load64(ids, 4 * at + 8) ^ _SEEDS[1] ^ state)
            at += 4
        for last in range(at, stop):
            state = fold_multiply(np.int64(ids[unsigned(last)]) ^ _SEEDS[0], _SEEDS[1] ^ state)
        out[document] = fold_multiply(state, _SEEDS[2])


@kernel
def hash_bands(signatures: Bytes, places: Int64s, documents: Int64s, bands: Int64s, size: int, out: Int64s) -> None:
    """Writes a row of a key and the document for each band: `size` bytes of the signature, which `bands` lists."""
    count = len(bands) // size
    for at in range(len(documents)):
        for band in range(count):
            key = band + 1
            for member in range(band * size, (band + 1) * size):
                byte = load8(signatures, places[at] * HASHES + bands[unsigned(member)])
                key = wrapping_multiply(key, _SEEDS[0]) ^ byte
            row = 2 * (at * count + band)
            out[unsigned(row)], out[unsigned(row + 1)] = shift_right(fold_multiply(key, _SEEDS[2]), 1), documents[at]
