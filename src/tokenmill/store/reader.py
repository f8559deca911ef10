"""Finished stores, one after the other, as one long row of ids with the places where documents begin."""

import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from tokenmill.execution.threads import ordered_map
from tokenmill.store.manifest import StoreSettings, digest
from tokenmill.store.store import Piece, Store
from tokenmill.types import Array, Int64s, Json

REQUESTS = 16  # To a remote store, at once.
MAX_GAP = 1 << 17  # Bytes. Downloading so many for nothing costs less than another request.

Span = tuple[int, int]  # The position of a first id, and a length.
Item = TypeVar("Item")
Result = TypeVar("Result")


class Documents(Protocol):
    """Documents whose ids lie end to end: those of whole stores (`Reader`), or of one side of a split."""

    name: str  # For messages.
    identity: str  # Stands for the content, in the names of cached files.
    stores: Sequence[Store]
    settings: StoreSettings  # Those of the first store.
    documents: int
    tokens: int

    def document(self, number: int) -> Span:
        """Where a document lies."""

    def document_at(self, position: int) -> int:
        """The number of the document that holds an id."""

    def origin(self, number: int) -> Json:
        """The file and row that a document came from."""

    def read(self, spans: Iterable[Span], *, masks: bool = False) -> Array:
        """A copy of the ids in the spans, end to end. Or, for conversations, of their masks: 1 for each target."""

    def cuts(self, spans: Iterable[Span]) -> Int64s:
        """The lengths of the stretches into which the starts of documents cut the spans."""

    def lengths(self, run: int) -> Iterator[Int64s]:
        """The lengths of all documents, in fresh runs of exactly `run` but for the last."""

    def stream(self, batch_bytes: int, threads: int = 1, *, masks: bool = False) -> Iterator[Array]:
        """All ids, or their masks, in order, each file checked against its checksum."""


class Reader(Documents):
    def __init__(self, *stores: Store) -> None:
        self.stores = stores
        self.name = " + ".join(str(store.folder) for store in stores)
        self.identity = digest(" ".join(store.identity for store in stores).encode())
        self.settings = stores[0].manifest.settings
        self._dtype = np.dtype(self.settings.dtype)
        self._parts = [(store, part) for store in stores for part in store.manifest.parts]
        self._first_documents = [0, *accumulate(part.documents for _, part in self._parts)]
        self._first_tokens = [0, *accumulate(part.tokens for _, part in self._parts)]
        self.documents, self.tokens = self._first_documents[-1], self._first_tokens[-1]
        first_parts = accumulate((len(store.manifest.parts) for store in stores[:-1]), initial=0)
        self._store_starts = [self._first_documents[at] for at in first_parts]
        self._requests = REQUESTS if any(store.is_remote for store in stores) else 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, tuple(self.stores)

    def document(self, number: int) -> Span:
        at = bisect_right(self._first_documents, number) - 1
        store, part = self._parts[at]
        index, within = store.index(part), number - self._first_documents[at]
        start = index.start(within)
        return self._first_tokens[at] + start, index.start(within + 1) - start

    def document_at(self, position: int) -> int:
        at = bisect_right(self._first_tokens, position) - 1
        store, part = self._parts[at]
        return self._first_documents[at] + store.index(part).document_at(position - self._first_tokens[at])

    def origin(self, number: int) -> Json:
        at = bisect_right(self._store_starts, number) - 1
        return self.stores[at].origins.of(number - self._store_starts[at])

    def read(self, spans: Iterable[Span], *, masks: bool = False) -> Array:
        return self._gather(spans, *self._files(masks))

    def cuts(self, spans: Iterable[Span]) -> Int64s:
        ranges = [(*self._parts[at], start, stop) for at, start, stop in self._by_part(spans)]
        if self._requests > 1:
            wanted = {(store, part) for store, part, _, _ in ranges if not store.has_index(part)}
            overlapped(lambda each: each[0].index(each[1]), list(wanted), self._requests)
        stretches = [store.index(part).cuts(start, stop) for store, part, start, stop in ranges]
        return np.concatenate([np.empty(0, np.int64), *stretches])

    def lengths(self, run: int) -> Iterator[Int64s]:
        def by_part() -> Iterator[Int64s]:
            indexes = ordered_map(lambda each: each[0].open_index(each[1]), self._parts, self._requests)
            for (_, part), index in zip(self._parts, indexes, strict=True):
                for first in range(0, part.documents, run):
                    yield index.lengths(first, min(first + run, part.documents))

        return in_runs(by_part(), run)

    def stream(self, batch_bytes: int, threads: int = 1, *, masks: bool = False) -> Iterator[Array]:
        suffix, dtype = self._files(masks)
        width = dtype.itemsize
        step = max(batch_bytes // width, 1) * width
        for store, part in self._parts:
            name = part.name + suffix
            for content in store.stream(name, part.tokens * width, part.checksums[name], step, threads):
                yield np.frombuffer(content, dtype)
        for store in self.stores:
            store.require_unchanged()

    def _files(self, masks: bool) -> tuple[str, np.dtype[Any]]:
        return (".mask", np.dtype(np.uint8)) if masks else (".bin", self._dtype)

    def _by_part(self, spans: Iterable[Span]) -> Iterator[tuple[int, int, int]]:
        """The parts that the spans touch, and the range within each."""
        for start, length in spans:
            stop = start + length
            while start < stop:
                at = bisect_right(self._first_tokens, start) - 1
                base, end = self._first_tokens[at], min(stop, self._first_tokens[at + 1])
                yield at, start - base, end - base
                start = end

    def _gather(self, spans: Iterable[Span], suffix: str, dtype: np.dtype[Any]) -> Array:
        """Reads spans from the parts' files of one kind, which hold a `dtype` for each token. Each is opened once."""
        ranges, width = list(self._by_part(spans)), dtype.itemsize
        values = np.empty(sum(stop - start for _, start, stop in ranges), dtype)
        target, filled = values.view(np.uint8).data, 0
        pieces: dict[int, list[Piece]] = {}
        for at, start, stop in ranges:
            size = (stop - start) * width
            pieces.setdefault(at, []).append((start * width, target[filled : filled + size]))
            filled += size

        def fill(request: tuple[int, list[Piece]]) -> Store:
            store, part = self._parts[request[0]]
            store.fill(part.name + suffix, part.tokens * width, request[1])
            return store

        requests = list(pieces.items())
        if self._requests > 1:
            requests = [(at, near) for at, some in requests for near in _neighbours(some)]
        for store in set(overlapped(fill, requests, self._requests)):
            store.require_unchanged()
        return values


class Stream:
    """Hands out the ids of `Documents.stream` in other amounts than they come in."""

    def __init__(self, runs: Iterator[Array]) -> None:
        self._runs = runs
        self._held: Array = np.empty(0)

    def take(self, count: int) -> Iterator[Array]:
        while count:
            held = self._held if len(self._held) else next(self._runs)
            self._held = held[count:]
            yield held[:count]
            count -= len(held) - len(self._held)

    def finish(self) -> None:
        """Runs the stream to its end, where the last checksum is verified."""
        for _ in self._runs:
            pass


def _neighbours(pieces: list[Piece]) -> list[list[Piece]]:
    """The pieces of one file, in groups that are each worth one request."""
    groups: list[list[Piece]] = []
    end = 0
    for start, target in sorted(pieces, key=operator.itemgetter(0)):
        if not groups or start > end + MAX_GAP:
            groups.append([])
        groups[-1].append((start, target))
        end = max(end, start + len(target))
    return groups


def overlapped(work: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
    """`map` for work that may wait on a network."""
    threads = min(at_once, len(items))
    return list(ordered_map(work, items, threads) if threads > 1 else map(work, items))


def in_runs(arrays: Iterable[Int64s], run: int) -> Iterator[Int64s]:
    """The same numbers, in fresh arrays of exactly `run` but for the last."""
    held: list[Int64s] = []
    room = run
    for array in arrays:
        while len(array):
            held.append(array[:room])
            array, room = array[room:], room - len(held[-1])
            if not room:
                whole, held, room = np.concatenate(held), [], run
                yield whole
    if held:
        yield np.concatenate(held)


def position_of(index: int, count: int, what: str) -> int:
    """An index as Python's sequences take it, from the end if it is negative."""
    if not hasattr(index, "__index__"):
        raise TypeError(f"{what}s are read one at a time, by a whole number, not by {type(index).__name__}")
    position = operator.index(index)
    if not -count <= position < count:
        raise IndexError(f"there is no {what} {position:,}, only {count:,} {what}s")
    return position % count
