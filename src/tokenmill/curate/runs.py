"""A set of runs of letters, and the search for all of them at once.

A run is hashed 16 letters at a time. At each word of a text, the hash of the next 16 letters is tried in a Bloom
filter. Few pass. From those, the search goes on 16 letters at a time, and tries each end of a word as the end of a run.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.curate.letters import Letters
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_equal,
    clear_lowest,
    load64,
    low_bits,
    lowest_bit,
    rarely,
    shift_right,
    unsigned,
)
from tokenmill.jit.kernels import inline, kernel, subroutine
from tokenmill.text.hashing import load_short, mix
from tokenmill.types import Bits, Bytes, Int64s

STEP = 16  # Letters.
BITS_PER_KEY = 12  # At least. With three of them set, 1.5% of other keys pass.


class _Filters(NamedTuple):
    heads: Bits  # The first step of each run that has a whole one.
    short_heads: Bits  # The first `shortest` letters of the others.
    steps: Bits  # Each run's hash after each step.
    shortest: int


def hash_runs(letters: Letters, begins: Int64s, ends: Int64s) -> Int64s:
    hashes, unused = np.empty(len(begins), np.int64), _new_filter(0)
    _hash_runs(letters.letters, begins, ends, _Filters(unused, unused, unused, 1), hashes)
    return hashes


class RunSet:
    """The runs are numbered in the order of their 64-bit hashes, by which they are told apart."""

    def __init__(self, letters: Letters, begins: Int64s, ends: Int64s) -> None:
        lengths, hashes = ends - begins, np.empty(len(begins), np.int64)
        short, steps = int((lengths < STEP).sum()), int((-(-lengths // STEP)).sum())
        heads, short_heads = _new_filter(len(lengths) - short), _new_filter(8 * short)  # Few, so room is cheap.
        self._filters = _Filters(heads, short_heads, _new_filter(steps), int(lengths.min(initial=STEP)))
        _hash_runs(letters.letters, begins, ends, self._filters, hashes)
        self.hashes, self.longest = sort_distinct(hashes), int(lengths.max(initial=0))

    def find(self, letters: Letters) -> tuple[Int64s, Int64s]:
        """The document and the number of each run that occurs from one edge to another."""
        found, count = np.empty((2, 0), np.int64), 1 << 12
        while count > found.shape[1]:
            found = np.empty((2, count), np.int64)
            count = _find_runs(self._filters, letters.letters, letters.edges, letters.size, found[0], found[1])
        begins, hashes = found[:, :count]
        runs = self.hashes.searchsorted(hashes)
        is_run = self.hashes.take(runs, mode="clip") == hashes
        return letters.offsets.searchsorted(begins[is_run], "right") - 1, runs[is_run]


def sort_distinct(numbers: Int64s) -> Int64s:
    """`np.unique`, which takes several times as long."""
    numbers = np.sort(numbers)
    return np.concatenate([numbers[:1], numbers[1:][numbers[1:] != numbers[:-1]]])


def _new_filter(keys: int) -> Bits:
    return np.zeros(1 << (keys * BITS_PER_KEY // 64).bit_length(), np.int64)


@inline
def _step(letters: Bytes, at: int, length: int, state: int) -> int:
    """No letter has a zero byte, so the filling tells the length."""
    low, high = load_short(letters, at, length)
    return mix(low, high ^ state)


@inline
def _locate(bits: Bits, key: int) -> tuple[int, int]:
    """A key's three bits lie in one number, so that it costs one read."""
    mask = 1 << (key & 63) | 1 << (key >> 6 & 63) | 1 << (key >> 12 & 63)
    return shift_right(key, 24) & (len(bits) - 1), mask


@inline
def _add(bits: Bits, key: int) -> None:
    at, mask = _locate(bits, key)
    bits[unsigned(at)] |= mask


@inline
def _may_hold(bits: Bits, key: int) -> bool:
    at, mask = _locate(bits, key)
    return bool(bits[unsigned(at)] & mask == mask)


@kernel
def _hash_runs(letters: Bytes, begins: Int64s, ends: Int64s, filters: _Filters, hashes: Int64s) -> None:
    for run in range(len(begins)):
        begin, end, state = begins[run], ends[run], 0
        if end - begin >= STEP:
            _add(filters.heads, _step(letters, begin, STEP, 0))
        else:
            _add(filters.short_heads, _step(letters, begin, filters.shortest, 0))
        for at in range(begin, end, STEP):
            state = _step(letters, at, min(end - at, STEP), state)
            _add(filters.steps, state)
        hashes[run] = state


@subroutine
def _follow(
    steps: Bits, letters: Bytes, edges: Bytes, begin: int, size: int, found: tuple[Int64s, Int64s], count: int
) -> int:
    """Adds what may be a run from `begin`. The edge at `size` is no end, since the next fragment decides it."""
    state = 0
    for at in range(begin, size, STEP):
        ends = ~bytes_equal(edges, at + 1, 0) & low_bits(min(size - at - 1, STEP))
        while ends:
            key, ends = _step(letters, at, lowest_bit(ends) + 1, state), clear_lowest(ends)
            if _may_hold(steps, key):
                if count < len(found[0]):
                    found[0][count], found[1][count] = begin, key
                count += 1
        state = _step(letters, at, STEP, state)
        if not _may_hold(steps, state):
            break
    return count


@kernel
def _find_runs(filters: _Filters, letters: Bytes, edges: Bytes, size: int, begins: Int64s, hashes: Int64s) -> int:
    """Gives the number of candidates, of which it writes those that there is room for."""
    count, has_short = 0, filters.shortest < STEP
    for block in range(0, size, BLOCK):
        starts = ~bytes_equal(edges, block, 0) & low_bits(size - block)
        while starts:
            at, starts = block + lowest_bit(starts), clear_lowest(starts)
            passes = _may_hold(filters.heads, mix(load64(letters, at), load64(letters, at + 8)))
            if has_short:
                passes |= _may_hold(filters.short_heads, _step(letters, at, filters.shortest, 0))
            if rarely(passes):
                count = _follow(filters.steps, letters, edges, at, size, (begins, hashes), count)
    return count
