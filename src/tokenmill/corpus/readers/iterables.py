"""Python iterables: of strings, of rows, or of batches of either."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any
from weakref import WeakSet

import numpy as np

from tokenmill.corpus.chunks import batches_of, encode_text, first_invalid
from tokenmill.corpus.columns import ColumnPath, choose_column, columns_of, value_at
from tokenmill.corpus.options import BadRow, ReadOptions
from tokenmill.corpus.sources import already_read, digest_of
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import Batch, Shard

DIGEST_BATCH_BYTES = 1 << 21  # Changing it changes the fingerprints of long documents.
ARRAY_ROWS = 1024  # The rows of an array that become Python objects at a time.

_begun: WeakSet[object] = WeakSet()  # Generators that some job has taken items from.


def is_instance(value: object, module: str, *names: str) -> bool:
    """`isinstance` without the import: if nobody has loaded the module, the value is not from it."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


class Items(Shard):
    """An iterable, which is both a source and its one shard. With `batched`, a row's value may be a whole batch."""

    size = None
    pinned = True

    def __init__(self, items: Iterable[Any], options: ReadOptions, name: str, *, batched: bool = True) -> None:
        self.name, self._items, self.options, self._batched = name, items, options, batched
        self._started: Iterator[Any] | None = None
        self._path: ColumnPath | None = None
        self._is_read = False

    def shards(self, shard_bytes: int) -> list["Items"]:
        """Takes the first item now: a DataLoader then forks its workers, which is safe only before threads start."""
        self._started = self._started or self._start()
        return [self]

    def identity(self) -> object | None:
        if not _is_stored(self._items):
            return None
        every = (batch.documents for batch in batches_of(self._rows(_elements(self._items)), DIGEST_BATCH_BYTES))
        return digest_of((documents.text[: documents.size], documents.lengths) for documents in every)

    def chunks(self, batch_bytes: int) -> Iterator[Batch]:
        iterator, self._started = self._started or self._start(), None
        return batches_of(self._rows(iterator), batch_bytes)

    def _start(self) -> Iterator[Any]:
        items = self._items
        if inspect.isgenerator(items):
            if items in _begun or inspect.getgeneratorstate(items) == inspect.GEN_CLOSED:
                raise already_read(self.name)
            _begun.add(items)
        elif self._is_read:
            raise already_read(self.name)
        self._is_read = isinstance(items, Iterator)
        iterator = iter(_elements(items))
        first = list(islice(iterator, 1))
        if not first and self._is_read and not inspect.isgenerator(items):
            raise TokenmillError(f"{self.name} is empty, or has been read before; make it anew")
        return chain(first, iterator)

    def _rows(self, items: Iterable[Any]) -> Iterator[bytes | None]:
        count = 0
        for item in items:
            for value in (item,) if type(item) is str else self._values(item):
                count += 1
                try:
                    yield encode_text(value) if isinstance(value, str) else _other_value(value)
                except BadRow as bad:
                    if not self.options.skips:
                        raise bad.at(f"{self.name}, row {count:,}") from None
                    yield None

    def _values(self, item: Any) -> Iterable[Any]:
        """The documents in a row or in a batch."""
        if is_instance(item, "pandas", "DataFrame"):
            item = item.to_dict("list")
        elif is_instance(item, "pyarrow", "Table", "RecordBatch"):
            item = item.to_pydict()
        if isinstance(item, Mapping):
            value = self._field(item)
            return _elements(value) if self._batched and _is_batch(value) else (value,)
        if not _is_batch(item):
            return (item,)
        return (
            value if type(value) is str or not isinstance(value, Mapping) else self._field(value)
            for value in _elements(item)
        )

    def _field(self, row: Mapping[Any, Any]) -> Any:
        if self._path is None:
            first = {key: next(iter(_elements(cell)), "") if _is_stored(cell, 0) else cell for key, cell in row.items()}
            self._path = choose_column(columns_of([first]), self.options.column, self.name)
        return value_at(row, self._path, self.options.column)


def _is_batch(item: object) -> bool:
    is_one_value = isinstance(item, str | bytes | bytearray | Mapping) or getattr(item, "ndim", 1) == 0
    return isinstance(item, Iterable) and not is_one_value


def _is_stored(items: Any, levels: int = 2) -> bool:
    """Whether going through `items`, and through so many levels of batches in it, uses nothing up."""
    if not (isinstance(items, list | tuple | np.ndarray) or is_instance(items, "pandas", "Series", "Index")):
        return False
    if not _is_batch(items) or not levels:
        return _is_batch(items)
    for item in _elements(items):
        if type(item) is not str:
            values = item.values() if isinstance(item, Mapping) else [item]
            if any(_is_batch(value) and not _is_stored(value, levels - 1) for value in values):
                return False
    return True


def _elements(batch: Any) -> Iterable[Any]:
    if isinstance(batch, np.ndarray):
        return chain.from_iterable(batch[at : at + ARRAY_ROWS].tolist() for at in range(0, len(batch), ARRAY_ROWS))
    elements: Sequence[Any] = batch.to_pylist() if is_instance(batch, "pyarrow", "Array", "ChunkedArray") else batch
    return elements


def _other_value(value: Any) -> bytes:
    if is_instance(value, "pyarrow", "Scalar"):
        value = value.as_py()
    if isinstance(value, str):
        return value.encode()
    if value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType":
        return b""
    if isinstance(value, bytes | bytearray):
        if (at := first_invalid(value)) < len(value):
            raise BadRow.undecodable(value[at])
        return bytes(value)
    if hasattr(value, "__fspath__"):
        raise TokenmillError(f"{value} is a path among strings of text; to read files, pass Corpus(*paths)")
    raise BadRow.not_text(f"of type {type(value).__name__}")
