"""Python iterables: of strings, of rows, or of batches of either."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import orjson
import xxhash

from tokenmill.corpus import columns
from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadOptions, ReadState
from tokenmill.corpus.readers.rows import RowReader
from tokenmill.corpus.report import joined, reported
from tokenmill.corpus.scanning import find_invalid
from tokenmill.corpus.sources import already_read, digest_of
from tokenmill.errors import TokenmillError
from tokenmill.jit.kernels import uses
from tokenmill.text.batch import Chunk, Shard

DIGEST_BATCH_BYTES = 1 << 21  # Changing it changes the fingerprints of long documents.
ARRAY_ROWS = 1024  # The rows of an array that become Python objects at a time.

_begun: WeakSet[object] = WeakSet()  # Generators that some job has taken items from.


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` without the import: if nobody has loaded the module, the value is not from it."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


@uses(find_invalid)
class Items(Shard):
    """An iterable, which is both a source and its one shard.

    With `batched`, a row's value may be a whole batch. `stored` says that going through it uses nothing up, and
    `paths` are its columns, if they are known.
    """

    size = None
    pinned = True

    def __init__(
        self,
        items: Iterable[Any],
        options: ReadOptions,
        name: str,
        *,
        batched: bool = True,
        stored: bool = False,
        paths: Sequence[ColumnPath] = (),
    ) -> None:
        self.name, self.options, self._items, self._stored = name, options, items, stored
        self._batched = batched and EACH not in (options.columns[0] or "")
        self.state, self.library_bytes = ReadState.of(options), options.library_bytes
        self.process_bytes = options.process_bytes() if options.convert and not options.selects else 0
        self._started: Iterator[Any] | None = None
        self._paths = list(paths)
        self._is_read = False

    def shards(self, shard_bytes: int) -> list["Items"]:
        """Takes the first item now: a DataLoader then forks its workers, which is safe only before threads start."""
        self._started = self._started or self._start()
        return [self]

    @property
    def is_stored(self) -> bool:
        return self._stored or _is_stored(self._items)

    @property
    def is_iterator(self) -> bool:
        return isinstance(self._items, Iterator)

    def count_rows(self) -> int:
        """It must be stored."""
        return sum(1 for _ in self._reader(self.state).rows_in(elements(self._items)))

    def identity(self) -> object | None:
        if not self.is_stored:
            return None
        if not self.options.selects:
            return self._digest_text(self.state)
        reader = self._reader(self.state)
        rows = (reader.as_mapping(row) for _, row in reader.rows_in(elements(self._items)))
        names, copy = self.options.fields, reader.selector.copy_value
        every = (values for row in rows for values in columns.fields_in(row, names, ()))
        text = self._digest_text(replace(self.state, keep=None, where=None, on_error="skip"))
        return text, digest_of_values(list(map(copy, names, values)) for values in every)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        iterator, self._started = self._started or self._start(), None
        chunks = reported(self._reader(self.state).read(iterator, batch_bytes), self.name, self.state, set())
        return joined(chunks, batch_bytes) if self.options.selects else chunks

    def preview(self) -> "Items | None":
        if not self.is_stored:
            return None
        return Items(self._items, self.options, self.name, batched=self._batched, stored=True, paths=self._paths)

    def _digest_text(self, options: ReadState) -> str:
        reader, items = self._reader(options), elements(self._items)
        if options.convert:
            return digest_of_rows(row.original for _, row in reader.rows_in(items))
        every = (chunk.parse().documents for chunk in reader.read(items, DIGEST_BATCH_BYTES))
        return digest_of((documents.text[: documents.size], documents.lengths) for documents in every)

    def _reader(self, options: ReadState) -> "_ItemRows":
        later = self._items if options.columns[1:] and self.is_stored else ()
        return _ItemRows(self.name, options, self._paths, self._batched, later)

    def _start(self) -> Iterator[Any]:
        items = self._items
        if inspect.isgenerator(items):
            if items in _begun or inspect.getgeneratorstate(items) == inspect.GEN_CLOSED:
                raise already_read(self.name)
            _begun.add(items)
        elif self._is_read:
            raise already_read(self.name)
        self._is_read = isinstance(items, Iterator)
        iterator = iter(elements(items))
        first = list(islice(iterator, 1))
        if not first and self._is_read and not inspect.isgenerator(items):
            raise TokenmillError(f"{self.name} is empty, or has been read before; make it anew")
        return chain(first, iterator)


class _ItemRows(RowReader):
    """Of joined columns, some may first appear late. They are looked for in `later` items."""

    local = (*RowReader.local, "_later")

    def __init__(self, name: str, options: ReadState, paths: list[ColumnPath], batched: bool, later: Any) -> None:
        super().__init__(name, options, paths)
        self._batched, self._later = batched, later

    def read(self, items: Iterable[Any], batch_bytes: int) -> Iterator[AnyChunk]:
        if self.options.convert and not self.options.selects:
            yield from self._blocks(self.rows_in(items), batch_bytes)
            return
        count = 0
        for chunk in self.chunks(self.rows_in(items), batch_bytes):
            count += chunk.parse().rows_read
            yield chunk
        self.missing.finish(count)

    def chunks_in(self, block: list[tuple[int, bytes | BadRow]]) -> Iterator[AnyChunk]:
        return self.whole_chunks((number, _Copy(None, data)) for number, data in block)

    def _blocks(self, rows: Iterable[tuple[int, "_Copy"]], batch_bytes: int) -> Iterator[AnyChunk]:
        block: list[tuple[int, bytes | BadRow]] = []
        size = 0
        try:
            for number, (_, data) in rows:
                block.append((number, data))
                size += int(self.weigh(len(data) if isinstance(data, bytes) else 0, 1))
                if size >= batch_bytes:
                    yield self.defer(block, size)
                    block, size = [], 0
        except Exception:  # A bad row among these comes before the iterable's own error.
            yield self.defer(block, size)
            raise
        if block:
            yield self.defer(block, size)

    def rows_in(self, items: Iterable[Any]) -> Iterator[tuple[int, Any]]:
        if self.options.convert:
            return enumerate(_Copy(row, _as_json(row)) for item in items for row in _conversations_in(item))
        return enumerate(row for item in items for row in ((item,) if type(item) is str else self._rows_in(item)))

    def as_mapping(self, row: Any) -> Any:
        return _row_of(row.batch, row.number) if type(row) is _Cells else row.original if type(row) is _Copy else row

    def _rows_in(self, item: Any) -> Iterable[Any]:
        """The rows of a batch, or else the item itself."""
        if is_instance(item, "pandas", "DataFrame"):
            item = item.to_dict("list" if self._batched else "records")
        elif is_instance(item, "pyarrow", "Table", "RecordBatch"):
            item = item.to_pydict() if self._batched else item.to_pylist()
        if not isinstance(item, Mapping):
            return elements(item) if is_batch(item) else (item,)
        if self._batched:
            values = [
                columns.value_at(item, *pair) for pair in zip(self._paths_in(item), self.options.columns, strict=True)
            ]
            if all(map(is_batch, values)):
                rows = enumerate(zip(*map(elements, values), strict=True))
                return (_Cells(cells, item, number) for number, cells in rows)
        return (item,)

    def documents_in(self, row: Any) -> Sequence[bytes]:
        if type(row) is _Cells:
            return (columns.joined_text(row.values, self.options),)
        if type(row) is _Copy:
            return (self.options.converted(orjson.loads(row.data) if isinstance(row.data, bytes) else row.data),)
        if type(row) is not str and isinstance(row, Mapping):
            return columns.documents_in(row, self._paths_in(row), self.options)
        return (columns.text_of(row, self.options),)

    def _paths_in(self, row: Mapping[Any, Any]) -> list[ColumnPath]:
        if not self.paths:
            # A list of mappings is a value, such as a conversation. Any other list stands for its first element.
            sample = {key: _first_of(cell) if self._batched else cell for key, cell in row.items()}
            rows = (item for item in elements(self._later) if isinstance(item, Mapping))
            sample = {key: "" for later in rows for key in later} | sample
            paths = columns.choose_columns(columns.columns_of([sample]), self.options, self.name)
            self.paths += columns.with_lists(paths, self.options)
        return self.paths


class _Cells(NamedTuple):
    """One row's `values` in the text columns, from a `batch` that came as a list for each column."""

    values: tuple[Any, ...]
    batch: Mapping[Any, Any]
    number: int


class _Copy(NamedTuple):
    """A conversation. A template may call the methods of whatever it is given, so it gets only the JSON `data`."""

    original: Any
    data: bytes | BadRow


def _row_of(batch: Any, number: int) -> Any:
    """One row of a mapping of lists. What is no list holds for all its rows."""
    if isinstance(batch, Mapping):
        return {name: _row_of(cells, number) for name, cells in batch.items()}
    if not (is_batch(batch) and hasattr(batch, "__getitem__")):
        return batch
    return getattr(batch, "iloc", batch)[number] if number < len(batch) else None


def _conversations_in(item: Any) -> Iterable[Any]:
    """The rows of a batch, or else the item itself. A list of messages is one row."""
    rows: Iterable[Any] = (item,)
    if is_instance(item, "pandas", "DataFrame"):
        rows = item.to_dict("records")
    elif is_instance(item, "pyarrow", "Table", "RecordBatch"):
        from tokenmill.corpus.readers.arrow_rows import rows_of

        rows = rows_of(item)
    elif is_batch(item) and not hasattr(item, "model_dump"):
        rows = list(elements(item))
        if not rows or (isinstance(rows[0], Mapping) and not {"role", "from"}.isdisjoint(rows[0])):
            rows = [rows]
    return rows


def _as_json(row: Any) -> bytes | BadRow:
    try:
        return orjson.dumps(row, _plain, orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE)
    except TypeError as error:
        return row if isinstance(row, BadRow) else BadRow(f"the row is not JSON data ({error})")


def _plain(value: Any) -> Any:
    """Anything that is not data, such as an image, stands as the name of its type, as it does in transformers."""
    if isinstance(value, BadRow):
        raise TypeError
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if type(value).__name__ == "NAType":
        return None
    return value.model_dump() if hasattr(value, "model_dump") else f"<{type(value).__name__}>"


def digest_of_rows(rows: Iterable[Any]) -> str:
    checksum = xxhash.xxh3_128()
    for row in rows:
        checksum.update(content if isinstance(content := _as_json(row), bytes) else ascii(row).encode())
    return checksum.hexdigest()


def digest_of_values(values: Iterable[Any]) -> str:
    """Unlike JSON, `ascii` tells all plain values apart."""
    checksum = xxhash.xxh3_128()
    for value in values:
        checksum.update(ascii(value).encode())
    return checksum.hexdigest()


def _first_of(cell: Any) -> Any:
    first = next(iter(elements(cell)), "") if _is_stored(cell, 0) else cell
    return cell if isinstance(first, Mapping) else first


def is_batch(item: object) -> bool:
    is_one_value = isinstance(item, str | bytes | bytearray | Mapping) or getattr(item, "ndim", 1) == 0
    return isinstance(item, Iterable) and not is_one_value


def _is_stored(items: Any, levels: int = 2) -> bool:
    """Whether going through `items`, and through so many levels of batches in it, uses nothing up."""
    if not (isinstance(items, list | tuple | np.ndarray) or is_instance(items, "pandas", "Series", "Index")):
        return False
    if not is_batch(items) or not levels:
        return is_batch(items)
    for item in elements(items):
        if type(item) is not str:
            values = item.values() if isinstance(item, Mapping) else [item]
            if any(is_batch(value) and not _is_stored(value, levels - 1) for value in values):
                return False
    return True


def elements(batch: Any) -> Iterable[Any]:
    if isinstance(batch, np.ndarray):
        return chain.from_iterable(batch[at : at + ARRAY_ROWS].tolist() for at in range(0, len(batch), ARRAY_ROWS))
    values: Sequence[Any] = batch.to_pylist() if is_instance(batch, "pyarrow", "Array", "ChunkedArray") else batch
    return values
