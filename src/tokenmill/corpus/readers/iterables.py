"""Python iterables: of strings, of rows, or of batches of either."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from tokenmill.corpus import columns
from tokenmill.corpus.chunks import batches_of, row_documents
from tokenmill.corpus.missing import MissingText
from tokenmill.corpus.options import EACH, ColumnPath, ReadOptions, ReadState
from tokenmill.corpus.report import reported
from tokenmill.corpus.sources import already_read, digest_of
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import Chunk, Shard

DIGEST_BATCH_BYTES = 1 << 21  # Changing it changes the fingerprints of long documents.
ARRAY_ROWS = 1024  # The rows of an array that become Python objects at a time.

_begun: WeakSet[object] = WeakSet()  # Generators that some job has taken items from.


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` without the import: if nobody has loaded the module, the value is not from it."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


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
        self.state = ReadState.of(options)
        self._started: Iterator[Any] | None = None
        self._paths = list(paths)
        self._is_read = False
        self._missing: MissingText | None = None  # From the first row that gives no text.

    def shards(self, shard_bytes: int) -> list["Items"]:
        """Takes the first item now: a DataLoader then forks its workers, which is safe only before threads start."""
        self._started = self._started or self._start()
        return [self]

    @property
    def is_stored(self) -> bool:
        return self._stored or _is_stored(self._items)

    def identity(self) -> object | None:
        if not self.is_stored:
            return None
        every = (batch.documents for batch in batches_of(self._rows(elements(self._items)), DIGEST_BATCH_BYTES))
        return digest_of((documents.text[: documents.size], documents.lengths) for documents in every)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        iterator, self._started = self._started or self._start(), None
        return reported(batches_of(self._rows(iterator), batch_bytes), self.name, self.state, set())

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

    def _rows(self, items: Iterable[Any]) -> Iterator[bytes | None]:
        rows = (row for item in items for row in ((item,) if type(item) is str else self._rows_in(item)))
        self._missing, count = None, 0
        for document in row_documents(rows, self._documents_in, self.name, self.options):
            count += 1
            yield document
        if self._missing:
            self._missing.finish(count)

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

    def _documents_in(self, row: Any) -> Iterable[bytes]:
        if type(row) is _Cells:
            documents = [columns.joined_text(row.values, self.state)]
        elif type(row) is not str and isinstance(row, Mapping):
            documents = columns.documents_in(row, self._paths_in(row), self.state)
        else:
            return (columns.text_of(row, self.state),)
        if not any(documents):
            self._missing = self._missing or MissingText(self.name, self._paths, self.state)
            self._missing.add_empty_row(row.whole() if type(row) is _Cells else row)
        return documents

    def _paths_in(self, row: Mapping[Any, Any]) -> list[ColumnPath]:
        if not self._paths:
            # A list of mappings is a value, such as a conversation. Any other list stands for its first element.
            sample = {key: _first_of(cell) if self._batched else cell for key, cell in row.items()}
            if self.options.columns[1:] and self.is_stored:  # Of joined columns, some may first appear late.
                rows = (item for item in elements(self._items) if isinstance(item, Mapping))
                sample = {key: "" for later in rows for key in later} | sample
            paths = columns.choose_columns(columns.columns_of([sample]), self.state, self.name)
            self._paths = columns.with_lists(paths, self.state)
        return self._paths


class _Cells(NamedTuple):
    """One row's `values` in the text columns, from a `batch` that came as a list for each column."""

    values: tuple[Any, ...]
    batch: Mapping[Any, Any]
    number: int

    def whole(self) -> dict[Any, Any]:
        lists = ((name, cells) for name, cells in self.batch.items() if isinstance(cells, list | tuple | np.ndarray))
        return {name: cells[self.number] for name, cells in lists if self.number < len(cells)}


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
