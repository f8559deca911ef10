"""Finished stores, one after the other, as one long row of ids, and as a table with a row for each document."""

import operator
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from tokenmill.execution.threads import ordered_map
from tokenmill.store.checksums import Piece, clear_vector_state
from tokenmill.store.columns import COLUMNS, DOCUMENT, HASH, IDS, KEPT, ROW
from tokenmill.store.manifest import Part, StoreSettings, digest
from tokenmill.store.store import Store
from tokenmill.types import Array, Int64s, Json, as_arrow

REQUESTS = 16  # To a remote store, at once.
MAX_GAP = 1 << 17  # Bytes. Downloading so many for nothing costs less than another request.

N_TOKENS, SOURCE_FILE, SOURCE_ROW = "n_tokens", "source_file", "source_row"

Span = tuple[int, int]  # The position of a first id, and a length.
Item = TypeVar("Item")
Result = TypeVar("Result")


class Documents(Protocol):
    """Documents whose ids lie end to end: those of whole stores (`Reader`), or of a view."""

    name: str  # For messages.
    identity: str  # Stands for the content, in the names of cached files.
    stores: Sequence[Store]
    settings: StoreSettings  # Those of the first store.
    documents: int
    tokens: int

    @property
    def has_hashes(self) -> bool:
        """Stores 1 and 2 and imported ones have none."""
        return self.has_column(HASH)

    def has_column(self, name: str) -> bool:
        """Whether every part has a file of it, unless that would be empty."""
        column, parts = COLUMNS[name], (part for store in self.stores for part in store.manifest.parts)
        return all(column.suffix in part.files for part in parts if part.tokens or column.per == DOCUMENT)

    @property
    def kept_names(self) -> list[str]:
        return list({name: None for store in self.stores if store.kept_schema for name in store.kept_schema.names})

    @property
    def column_names(self) -> list[str]:
        return [N_TOKENS, SOURCE_FILE, SOURCE_ROW, *self.kept_names]

    def schema_of(self, names: Sequence[str]) -> Any:
        """The `pyarrow.Schema` of some columns. The types of the others may clash between the stores."""
        import pyarrow as pa

        from tokenmill.text.columns import label_columns, unify_schemas, without_labels

        schema = pa.schema({N_TOKENS: pa.int64(), SOURCE_FILE: pa.string(), SOURCE_ROW: pa.int64()})
        for store in self.stores:
            if store.kept_schema:
                kept = pa.Table.from_batches([], pa.schema(at for at in store.kept_schema if at.name in names))
                schema = unify_schemas(schema, label_columns(kept, str(store.folder), store.kept_cells).schema)
        return without_labels(map(schema.field, names))

    def document(self, number: int) -> Span:
        """Where a document lies."""

    def document_at(self, position: int) -> int:
        """The number of the document that holds an id."""

    def origin(self, number: int) -> Json:
        """The file and row that a document came from, and its kept values."""

    def read(self, spans: Iterable[Span], *, column: str = IDS) -> Array:
        """A copy of the ids in the spans, end to end. Or of another column with a value for each token."""

    def cuts(self, spans: Iterable[Span]) -> Int64s:
        """The lengths of the stretches into which the starts of documents cut the spans."""

    def lengths(self, run: int) -> Iterator[Int64s]:
        """The lengths of all documents, in fresh runs of exactly `run` but for the last."""

    def stream(self, batch_bytes: int, threads: int = 1, *, column: str = IDS) -> Iterator[Array]:
        """All ids, or another such column, in order, checked against their checksums."""

    def scan_column(self, column: str, run: int) -> Iterator[Array]:
        """A column that has a number for each document, in runs of at most `run`."""

    def hashes(self, run: int) -> Iterator[Array]:
        """The `uint64` hashes of all documents' texts, in runs as `lengths` gives them. It needs `has_hashes`."""
        return in_runs(self.scan_column(HASH, run), run)

    def table_batches(self, names: Sequence[str], run: int) -> Iterator[Any]:
        """Some columns, as Arrow record batches of at most `run` documents, in order."""


class Reader(Documents):
    def __init__(self, *stores: Store) -> None:
        self.stores = stores
        self.name = " + ".join(str(store.folder) for store in stores)
        self.identity = digest(" ".join(store.identity for store in stores).encode())
        self.settings = stores[0].manifest.settings
        self._dtypes = {column: stores[0].dtype_of(column) for column in COLUMNS}
        self._parts = [(store, part) for store in stores for part in store.manifest.parts]
        self._first_documents = [0, *accumulate(part.documents for _, part in self._parts)]
        self._first_tokens = [0, *accumulate(part.tokens for _, part in self._parts)]
        self.documents, self.tokens = self._first_documents[-1], self._first_tokens[-1]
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
        ((store, part, within, _),) = self._by_document(number, number + 1)
        inputs, rows = store.origins.locate(store.read_values(part, ROW, within, within + 1))
        return {"file": store.origins.find_file(inputs.item()), "row": rows.item()} | store.read_kept_row(part, within)

    def cuts(self, spans: Iterable[Span]) -> Int64s:
        ranges = [(*self._parts[at], start, stop) for at, start, stop in self._by_part(spans)]
        if self._requests > 1:
            wanted = {(store, part) for store, part, _, _ in ranges if not store.has_index(part)}
            overlapped(lambda each: each[0].index(each[1]), list(wanted), self._requests)
        stretches = [store.index(part).cuts(start, stop) for store, part, start, stop in ranges]
        return np.concatenate([np.empty(0, np.int64), *stretches])

    def lengths(self, run: int, first: int = 0) -> Iterator[Int64s]:
        def by_part() -> Iterator[Int64s]:
            ranges = list(self._by_document(first, self.documents))
            indexes = ordered_map(lambda each: each[0].open_index(each[1]), ranges, self._requests)
            for (_, _, start, stop), index in zip(ranges, indexes, strict=True):
                yield from (index.lengths(at, min(at + run, stop)) for at in range(start, stop, run))

        return in_runs(by_part(), run)

    def stream(self, batch_bytes: int, threads: int = 1, *, column: str = IDS) -> Iterator[Array]:
        for store, part in self._parts:
            if part.tokens:
                yield from store.stream(part, column, max(batch_bytes // store.dtype_of(column).itemsize, 1), threads)

    def scan_column(self, column: str, run: int, first: int = 0) -> Iterator[Array]:
        for store, part, start, stop in self._by_document(first, self.documents):
            yield from (store.read_values(part, column, at, min(at + run, stop)) for at in range(start, stop, run))

    def table_batches(self, names: Sequence[str], run: int, first: int = 0) -> Iterator[Any]:
        import pyarrow as pa

        from tokenmill.text.columns import conform

        schema = self.schema_of(names)
        kept = pa.schema({field.name: field.type for field in schema if field.name in self.kept_names})
        for store, part, start, stop in self._by_document(first, self.documents):
            index = store.open_index(part) if N_TOKENS in names else None
            groups: Iterable[tuple[int, Any]] = [(0, pa.table({"": pa.nulls(stop)}))]
            if kept and COLUMNS[KEPT].suffix in part.files:
                groups = store.read_kept(part, kept.names, start)
            for begin, group in groups:
                for at in range(max(begin, start), begin + len(group), run):
                    rows = group.slice(at - begin, min(run, begin + len(group) - at))
                    values = dict(zip(kept.names, conform(rows, kept).columns, strict=True))
                    values |= _locate_rows(store, part, at, at + len(rows), names)
                    values |= {N_TOKENS: as_arrow(index.lengths(at, at + len(rows)))} if index else {}
                    yield from pa.table([values[name] for name in names], schema=schema).to_batches()

    def _by_document(self, first: int, stop: int) -> Iterator[tuple[Store, Part, int, int]]:
        """The parts that some documents lie in, and the range within each."""
        while first < stop:
            at = bisect_right(self._first_documents, first) - 1
            base, end = self._first_documents[at], min(stop, self._first_documents[at + 1])
            yield *self._parts[at], first - base, end - base
            first = end

    def _by_part(self, spans: Iterable[Span]) -> Iterator[tuple[int, int, int]]:
        """The parts that the spans touch, and the range within each."""
        for start, length in spans:
            stop = start + length
            while start < stop:
                at = bisect_right(self._first_tokens, start) - 1
                base, end = self._first_tokens[at], min(stop, self._first_tokens[at + 1])
                yield at, start - base, end - base
                start = end

    def read(self, spans: Iterable[Span], *, column: str = IDS) -> Array:
        """Each file is opened once."""
        spans, dtype, firsts = list(spans), self._dtypes[column], self._first_tokens
        values, width = np.empty(sum(map(operator.itemgetter(1), spans)), dtype), dtype.itemsize
        target, filled = values.view(np.uint8).data, 0
        pieces: dict[int, list[Piece]] = defaultdict(list)
        for start, length in spans:  # This is `_by_part`, written out: training does it for every document.
            while length:
                at = bisect_right(firsts, start) - 1
                count = length if start + length <= firsts[at + 1] else firsts[at + 1] - start
                pieces[at].append(((start - firsts[at]) * width, target[filled : (filled := filled + count * width)]))
                start, length = start + count, length - count

        def fill(request: tuple[int, list[Piece]]) -> None:
            store, part = self._parts[request[0]]
            store.fill(part, column, request[1])

        if self._requests > 1:
            overlapped(fill, [(at, near) for at, some in pieces.items() for near in _neighbours(some)], self._requests)
        else:
            for request in pieces.items():
                fill(request)
            clear_vector_state()
        return values


def _locate_rows(store: Store, part: Part, first: int, stop: int, names: Sequence[str]) -> dict[str, Any]:
    """Those of `source_file` and `source_row` that are among `names`. Arrow's strings must be UTF-8, unlike paths."""
    import pyarrow as pa

    if SOURCE_FILE not in names and SOURCE_ROW not in names:
        return {}
    inputs, rows = store.origins.locate(store.read_values(part, ROW, first, stop))
    if SOURCE_FILE not in names:
        return {SOURCE_ROW: as_arrow(rows)}
    starts = np.flatnonzero(np.diff(inputs, prepend=-1))
    files = list(map(store.origins.find_file, inputs[starts].tolist()))
    texts = [(file or "").encode(errors="backslashreplace") for file in files]
    offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    buffers = np.packbits(np.diff(offsets) > 0, bitorder="little"), offsets, b"".join(texts)
    distinct = pa.Array.from_buffers(pa.string(), len(files), list(map(pa.py_buffer, buffers)))
    places = np.arange(len(starts)).repeat(np.diff(starts, append=len(rows)))
    return {SOURCE_ROW: as_arrow(rows), SOURCE_FILE: distinct.take(as_arrow(places))}


class Stream:
    """Hands out the values of arrays, or the rows of tables, in other amounts than they come in."""

    def __init__(self, runs: Iterable[Any]) -> None:
        self._runs = iter(runs)
        self._held: Any = ()

    def take(self, count: int) -> Iterator[Any]:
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


def in_runs(arrays: Iterable[Array], run: int) -> Iterator[Array]:
    """The same numbers, in fresh arrays of exactly `run` but for the last."""
    held: list[Array] = []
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
    if type(index) is int and 0 <= index < count:
        return index
    if not hasattr(index, "__index__"):
        raise TypeError(f"{what}s are read one at a time, by a whole number, not by {type(index).__name__}")
    position = operator.index(index)
    if not -count <= position < count:
        raise IndexError(f"there is no {what} {position:,}, only {count:,} {what}s")
    return position % count
