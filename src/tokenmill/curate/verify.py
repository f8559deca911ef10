"""Decides which documents go: those that are truly similar enough to an earlier one of their buckets that stays.

That rule is sequential, as B stays or goes by what became of A. So threads take ranges of documents, and put off a
document that has an undecided candidate until another thread has decided that. A status is written once, and the result
is that of one thread going through them in order.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.curate.buckets import ADDRESS, DOCUMENT, EXACT, LEADER, LINK_WIDTH, NEAR, OPEN, RANK, STAYS, Buckets
from tokenmill.curate.candidates import PLACE_BYTES, SIZE_BITS, Candidates, fit_threads
from tokenmill.curate.scan import ID_BYTES
from tokenmill.curate.shingles import bound_differences, count_bitmap_words, count_common, count_slots, index_shingles
from tokenmill.curate.spill import (
    FAILED,
    WORD,
    Partition,
    ScratchSpace,
    distribute,
    fetch,
    fetch_some,
    read_at,
    require_read,
    rows_for_task,
    write_at,
)
from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import ScratchPool, ordered_map
from tokenmill.jit.intrinsics import copy_bytes, unsigned
from tokenmill.jit.kernels import kernel, subroutine
from tokenmill.types import Bytes, Floats, Ids, Int64s

# A template may put a million documents in one bucket, so not all of their pairs can be compared.
WINDOW = 256  # Of the earlier members of a bucket, a document looks at so many first ones, and so many last ones.
MAX_COMPARED = 32  # In each bucket, it is compared with at most so many that stay.

MATCH = np.dtype([("match", "<i8"), ("similarity", "<f8")])
AHEAD_BYTES = 1 << 13
CACHE_LINES, LINE_WORDS = 1 << 14, 32
LOADED, LENGTH, SHINGLES, MASK, CROWDED, AHEAD_START, AHEAD_STOP = _STATE = range(7)  # The items of `Scratch.state`.
_LOW_BITS = (1 << SIZE_BITS) - 1


class Scratch(NamedTuple):
    own: Ids  # Those of the document that is being decided.
    other: Ids
    table: Int64s
    seen: Bytes
    ahead: Bytes
    own_bitmap: Int64s
    bitmap: Int64s
    window: Int64s
    candidates: Int64s
    cache: Int64s
    state: Int64s


class Task(NamedTuple):
    """Each array but `links` has an item for each document of a range."""

    first: int
    starts: Int64s  # Its first link.
    links: Int64s
    places: Int64s  # Two for each.
    tried: Int64s  # All candidates before this one have been compared.
    matches: Int64s
    similarities: Floats


def verify(
    buckets: Buckets, candidates: Candidates, status: Bytes, threshold: float, bands: int, resources: Resources
) -> tuple[ScratchSpace, int]:
    """Decides every `OPEN` status. A `threshold` of 0 asks for equal ids.

    Gives a `MATCH` for each document, and the number that stay although they were not compared with all candidates.
    """
    longest, found, turns = candidates.longest, ScratchSpace(), _Turns()

    def make_scratch() -> Scratch:
        own, other = np.empty((2, longest), np.uint32)
        table, seen = np.empty(count_slots(longest) if threshold else 0, np.int64), np.empty(longest, np.uint8)
        sizes = *[longest // 16 + 1] * 2, WINDOW, bands * MAX_COMPARED, CACHE_LINES * LINE_WORDS, len(_STATE)
        return Scratch(
            own, other, table, seen, np.empty(AHEAD_BYTES, np.uint8), *(np.zeros(n, np.int64) for n in sizes)
        )

    def run(task: Task, scratch: Scratch) -> None:
        turns.repeat(lambda: require_read(_decide(task, status, candidates.places.start, threshold, scratch)))
        matches = np.empty(len(task.matches), MATCH)
        matches["match"], matches["similarity"] = task.matches, task.similarities
        write_at(found.start + task.first * MATCH.itemsize, matches)

    def decide(partition: Partition) -> int:
        with turns, pool.borrow() as scratch:
            scratch.state[CROWDED] = 0
            for links in _cut_ranges(partition.read(), rows_for_task(resources)):
                run(_plan(links, candidates), scratch)
            phase.advance(partition.rows)
            return scratch.state.item(CROWDED)

    pool, threads = ScratchPool(make_scratch), fit_threads(resources, longest, threshold > 0).threads
    with progress.phase("comparing", len(buckets.links), "candidates") as phase:
        return found, sum(ordered_map(decide, buckets.links.partitions(), threads))


def _cut_ranges(links: Int64s, size: int) -> list[Int64s]:
    """By ascending ranges of at most `size` documents, since a task takes memory even for those without links."""
    if np.ptp(links[:, DOCUMENT]) < size:
        return [links]
    links = links[links[:, DOCUMENT].argsort()]
    return np.split(links, np.flatnonzero(np.diff(links[:, DOCUMENT] // size)) + 1)


def _plan(links: Int64s, candidates: Candidates) -> Task:
    first = int(links[:, 0].min())
    count = int(links[:, 0].max()) + 1 - first
    starts, ordered = np.empty(count + 1, np.int64), np.empty(links.size, np.int64)
    distribute(links.ravel(), LINK_WIDTH, first, 0, starts, ordered)
    places = read_at(candidates.places.start + first * PLACE_BYTES, 2 * count, np.int64)
    return Task(first, starts, ordered, places, np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count))


class _Turns:
    """Lets a task wait for the others. The earliest that is running needs none of them, so some task always gets on."""

    def __init__(self) -> None:
        self._changed, self._changes, self._has_failed = threading.Condition(), 0, False

    def repeat(self, attempt: Callable[[], int]) -> None:
        """Until it leaves no document undecided."""
        before = None
        while True:
            seen, left = self._changes, attempt()
            with self._changed:
                if left != before:
                    self._changes, seen, before = self._changes + 1, seen + 1, left
                    self._changed.notify_all()
                while left and self._changes == seen and not self._has_failed:
                    self._changed.wait()
                if not left or self._has_failed:
                    return

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            with self._changed:
                self._has_failed = True
                self._changed.notify_all()


@kernel
def _decide(task: Task, status: Bytes, places: int, threshold: float, scratch: Scratch) -> int:
    """Gives the number of documents that it had to put off.

    Candidates are tried in ascending order. Most documents match the very first, for which no bucket need be read.
    """
    left, scratch.state[LOADED] = 0, -1
    for at in range(len(task.tried)):
        document = task.first + at
        if status[document] != OPEN:
            continue
        links = task.links[task.starts[at] * LINK_WIDTH : task.starts[at + 1] * LINK_WIDTH]
        leader = document
        for link in range(0, len(links), LINK_WIDTH):
            leader = min(leader, links[link + LEADER])
        for stage in range(2):
            if stage == 0:
                known, scratch.candidates[0] = status[leader], leader
                count = 1 if known == STAYS and leader >= task.tried[at] else 0
                stop, is_crowded = leader if known == OPEN else leader + 1, False
            else:
                count, stop, is_crowded = _list_candidates(links, document, task.tried[at], status, scratch)
            for candidate in scratch.candidates[: max(count, 0)]:
                if scratch.state[LOADED] != document and not _load_own(task, at, scratch):
                    return FAILED
                similarity = _compare(candidate, places, threshold, scratch)
                if similarity < 0:
                    return FAILED
                if similarity > 0:
                    task.matches[at], task.similarities[at] = candidate, similarity
                    status[document] = NEAR if threshold else EXACT
                    break
            if count == FAILED:
                return FAILED
            task.tried[at] = max(task.tried[at], stop)
            if status[document] != OPEN or stop == leader:
                break
            if stage == 1 and stop == document:
                status[document] = STAYS
                scratch.state[CROWDED] += is_crowded
        left += status[document] == OPEN
    return left


@subroutine
def _list_candidates(
    links: Int64s, document: int, tried: int, status: Bytes, scratch: Scratch
) -> tuple[int, int, bool]:
    """Lists, in order and once each, the members that stay: from `tried` on, and before the first undecided one.

    Gives their number; that undecided one, or else the document; and whether a limit left some out.
    """
    count, stop, is_crowded = 0, document, False
    for link in range(0, len(links), LINK_WIDTH):
        rank, at, taken, member = links[link + RANK], 0, 0, 0
        while at < rank and taken < MAX_COMPARED and member < stop:
            if at == WINDOW and rank > 2 * WINDOW:
                at, is_crowded = rank - WINDOW, True
            size, scratch.window[0] = min(rank - at, WINDOW), links[link + LEADER]
            if rank > 1 and not fetch(links[link + ADDRESS] + at * WORD, size * WORD, scratch.window, 0):
                return FAILED, stop, False
            for member in scratch.window[:size]:
                known = status[unsigned(member)]
                if known == OPEN:
                    stop = min(stop, member)
                if member >= stop or taken == MAX_COMPARED:
                    break
                at, taken = at + 1, taken + (known == STAYS)
                if known == STAYS and member >= tried:
                    count = _insert(scratch.candidates, count, member)
        is_crowded |= at < rank
    while count and scratch.candidates[count - 1] >= stop:
        count -= 1
    return count, stop, is_crowded


@subroutine
def _insert(ordered: Int64s, count: int, value: int) -> int:
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ordered[middle] < value else (low, middle)
    if low < count and ordered[low] == value:
        return count
    copy_bytes(ordered, (low + 1) * WORD, ordered, low * WORD, (count - low) * WORD)
    ordered[low] = value
    return count + 1


@subroutine
def _load_own(task: Task, at: int, scratch: Scratch) -> bool:
    """A task's documents follow each other in the files, so one read serves many short ones."""
    state, address, sizes = scratch.state, task.places[2 * at], task.places[2 * at + 1]
    state[LOADED], state[LENGTH], state[SHINGLES], state[MASK] = (
        task.first + at,
        sizes >> SIZE_BITS,
        sizes & _LOW_BITS,
        0,
    )
    size = state[LENGTH] * ID_BYTES
    if size > AHEAD_BYTES // 4:
        return fetch(address, size, scratch.own, 0)
    if address < state[AHEAD_START] or address + size > state[AHEAD_STOP]:
        state[AHEAD_START], state[AHEAD_STOP] = address, address + fetch_some(address, AHEAD_BYTES, scratch.ahead, 0)
    copy_bytes(scratch.own, 0, scratch.ahead, address - state[AHEAD_START], size)
    return bool(address + size <= state[AHEAD_STOP])


@subroutine
def _compare(candidate: int, places: int, threshold: float, scratch: Scratch) -> float:
    """Its similarity to the loaded document if that reaches the threshold, or else 0. `FAILED` if it cannot be read.

    A few documents are the candidates of most others, and reading a short one costs more than comparing it. So a line
    of the cache has a candidate's number plus 1, its place, whether its ids follow, and those.
    """
    state, cache, line = scratch.state, scratch.cache, (candidate & CACHE_LINES - 1) * LINE_WORDS
    if cache[line] != candidate + 1:
        cache[line], cache[line + 3] = candidate + 1, False
        if not fetch(places + candidate * PLACE_BYTES, PLACE_BYTES, cache, (line + 1) * WORD):
            return FAILED
    address, length, shingles = cache[line + 1], cache[line + 2] >> SIZE_BITS, cache[line + 2] & _LOW_BITS
    # With c in common, the similarity is c / (a + b - c). Rounding down only lets more pairs be counted to the end.
    needed = int(threshold * (state[SHINGLES] + shingles) / (1 + threshold))
    if min(state[SHINGLES], shingles) < max(needed, 1) if threshold else length != state[LENGTH]:
        return 0.0
    if threshold:
        own = scratch.own_bitmap[: count_bitmap_words(state[LENGTH])]
        other = scratch.bitmap[: count_bitmap_words(length)]
        if not state[MASK]:
            state[MASK] = index_shingles(scratch.own, state[LENGTH], scratch.table, own)[0]
        if not fetch(address + length * ID_BYTES, len(other) * WORD, other, 0):
            return FAILED
        if state[SHINGLES] + shingles - bound_differences(own, other) < 2 * needed:
            return 0.0
    if cache[line + 3]:
        copy_bytes(scratch.other, 0, cache, (line + 4) * WORD, length * ID_BYTES)
    elif not fetch(address, length * ID_BYTES, scratch.other, 0):
        return FAILED
    elif length * ID_BYTES <= (LINE_WORDS - 4) * WORD:
        copy_bytes(cache, (line + 4) * WORD, scratch.other, 0, length * ID_BYTES)
        cache[line + 3] = True
    if not threshold:
        differences = 0
        for at in range(length):
            differences |= scratch.own[at] ^ scratch.other[at]
        return 0.0 if differences else 1.0
    for at in range(state[LENGTH]):
        scratch.seen[at] = 0
    common = count_common(scratch.table, state[MASK], scratch.own, scratch.seen, scratch.other, length, needed)
    similarity: float = common / (state[SHINGLES] + shingles - common)
    return similarity if similarity >= threshold else 0.0
