"""The hash of each document's text: XXH64 with seed 0, as `xxhash.xxh64_intdigest(text.encode())` gives it.

Stores keep these values and splits go by them, so they must never change. The library would take a Python call for each
document, so a kernel follows the specification. A document that comes in fragments is left to the library.
"""

from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.jit.intrinsics import load8, load64, low_bits, shift_right, wrapping_add, wrapping_multiply
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.batch import Batch
from tokenmill.types import Array, Bytes, Int64s

_PRIME_1 = 0x9E3779B185EBCA87 - (1 << 64)
_PRIME_2 = 0xC2B2AE3D27D4EB4F - (1 << 64)
_PRIME_3 = 0x165667B19E3779F9
_PRIME_4 = 0x85EBCA77C2B2AE63 - (1 << 64)
_PRIME_5 = 0x27D4EB2F165667C5


class Fragment(NamedTuple):
    """Text whose hash waits for the fragments before it."""

    text: Bytes
    is_last: bool

    @property
    def nbytes(self) -> int:
        return self.text.nbytes


class FragmentHasher:
    """Takes the fragments of one document after another, in order."""

    def __init__(self) -> None:
        self._state = xxhash.xxh64()

    def add(self, fragment: Fragment) -> Array:
        """Gives the document's hash once it has ended, and until then an empty array."""
        self._state.update(fragment.text.data)
        hashes = np.array([self._state.intdigest()] * fragment.is_last, np.uint64)
        if fragment.is_last:
            self._state.reset()
        return hashes


def hash_texts(batch: Batch) -> Array | Fragment:
    documents = batch.documents
    if batch.continued or batch.continues:
        return Fragment(documents.text[: documents.size], not batch.continues)
    hashes = np.empty(len(documents), np.int64)
    _hash_all(documents.text, documents.offsets, hashes)
    return hashes.view(np.uint64)


@kernel
def _hash_all(text: Bytes, offsets: Int64s, hashes: Int64s) -> None:
    """Fills `hashes` [n] for the strings at `offsets` [n + 1]: 32 bytes at a time, then 8, 4 and 1."""
    for index in range(len(hashes)):
        at, end = offsets[index], offsets[index + 1]
        state = wrapping_add(_hash_stripes(text, at, end) if end - at >= 32 else _PRIME_5, end - at)
        at = end - ((end - at) & 31)
        while at + 8 <= end:
            state = _rotate(state ^ _round(0, load64(text, at)), 27)
            state, at = wrapping_add(wrapping_multiply(state, _PRIME_1), _PRIME_4), at + 8
        if at + 4 <= end:
            state = _rotate(state ^ wrapping_multiply(load64(text, at) & low_bits(32), _PRIME_1), 23)
            state, at = wrapping_add(wrapping_multiply(state, _PRIME_2), _PRIME_3), at + 4
        for last in range(at, end):
            state = wrapping_multiply(_rotate(state ^ wrapping_multiply(load8(text, last), _PRIME_5), 11), _PRIME_1)
        state = wrapping_multiply(state ^ shift_right(state, 33), _PRIME_2)
        state = wrapping_multiply(state ^ shift_right(state, 29), _PRIME_3)
        hashes[index] = state ^ shift_right(state, 32)


@inline
def _hash_stripes(text: Bytes, at: int, end: int) -> int:
    """Four accumulators each take 8 bytes of every whole 32, and are then merged."""
    first, second, third, fourth = wrapping_add(_PRIME_1, _PRIME_2), wrapping_add(_PRIME_2, 0), 0, -_PRIME_1
    while at + 32 <= end:
        first, second = _round(first, load64(text, at)), _round(second, load64(text, at + 8))
        third, fourth = _round(third, load64(text, at + 16)), _round(fourth, load64(text, at + 24))
        at += 32
    state = wrapping_add(_rotate(first, 1), _rotate(second, 7))
    state = wrapping_add(state, wrapping_add(_rotate(third, 12), _rotate(fourth, 18)))
    return _merge(_merge(_merge(_merge(state, first), second), third), fourth)


@inline
def _round(accumulator: int, lane: int) -> int:
    return wrapping_multiply(_rotate(wrapping_add(accumulator, wrapping_multiply(lane, _PRIME_2)), 31), _PRIME_1)


@inline
def _merge(state: int, accumulator: int) -> int:
    return wrapping_add(wrapping_multiply(state ^ _round(0, accumulator), _PRIME_1), _PRIME_4)


@inline
def _rotate(value: int, distance: int) -> int:
    return value << distance | shift_right(value, 64 - distance)
