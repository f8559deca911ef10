"""Columns of strings in Arrow's memory, read with no Python object per row."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.corpus import chunks
from tokenmill.corpus.chunks import ROW_BYTES, AnyChunk, Deferred
from tokenmill.corpus.columns import choose_columns, columns_of, list_columns, named_column, refuse_duplicate_columns
from tokenmill.corpus.missing import named_like_text
from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadOptions, ReadState, parse_path, spelled
from tokenmill.corpus.readers.fields import without_stale_views
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import LONG_BATCHES, Batch
from tokenmill.text.strings import Strings, offsets_of, padded
from tokenmill.types import Array, Bytes, Int64s

SAMPLE_ROWS = 20  # Those that tell which column holds most of the text.
WINDOW_ROWS = 1 << 18  # The rows whose places in memory are worked out at a time.

_NARROW = (pa.string(), pa.binary())
_WIDE = (pa.large_string(), pa.large_binary())
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())


def text_paths(schema: Any, options: ReadState, place: str, sample: Callable[[list[str]], Any]) -> list[ColumnPath]:
    """The columns to read. `sample` gives the first rows of some columns, and is asked only before a guess."""
    if options.convert:
        return [(name,) for name in options.converted_columns(schema.names)]
    kinds: dict[ColumnPath, Any] = {}
    for field in schema:
        for path, kind in _nested((field.name,), field.type):
            kinds.setdefault(path, kind)
    columns = {path: int(_plain(kind) in _STRINGS) for path, kind in kinds.items()}
    strings = [path for path in columns if columns[path]]
    if not (options.column or named_column(columns, None)) and any(EACH in path for path in strings):
        sizes = columns_of(sample(sorted({path[0] for path in strings})).slice(0, SAMPLE_ROWS).to_pylist())
        columns |= {path: sizes.get(path) or 1 for path in strings}
    paths = choose_columns(columns, options, place)
    refuse_duplicate_columns(schema.names, paths, place)
    for path in paths:
        if not is_text(kinds[path]):
            raise TokenmillError(
                f"{place}: the column {spelled(path)!r} is not text but {kinds[path]}; "
                f"pass --column with one of its string columns: {list_columns(strings)}"
            )
    return paths


def field_paths(schema: Any, options: ReadOptions) -> list[ColumnPath]:
    """What must be read for `--keep` and `--where`: each field's path, as far as it goes through structs."""
    kinds, paths = dict(_nested((), pa.struct(schema))) if options.selects else {}, []
    for name in options.fields:
        path = (name,) if (name,) in kinds else tuple(takewhile(EACH.__ne__, parse_path(name)))
        start = next(path[:steps] for steps in range(len(path), -1, -1) if path[:steps] in kinds)
        paths += [start] if start else []
    return paths


def all_paths(schema: Any) -> Iterator[ColumnPath]:
    return (path for field in schema for path, _ in _nested((field.name,), field.type))


def find_missing(table: Any, schema: Any, paths: list[ColumnPath]) -> tuple[Array | None, list[ColumnPath]]:
    """Tells which rows of a table lack the text, if any may, and the other columns that it may be in.

    Only the `paths` were read, so any other string column of the `schema` is taken to be filled.
    """
    starts = [tuple(takewhile(EACH.__ne__, path)) for path in paths]
    others = [path for path in _string_paths(schema) if all(path[: len(start)] != start for start in starts)]
    text_like, columns = named_like_text(others), [column_at(table, start) for start in starts]
    if not (text_like or (others and all(column.null_count for column in columns))):
        return None, others
    is_missing = np.ones(len(table), bool)
    for column in columns:
        if text_like and is_text(column.type):
            is_missing &= np.concatenate([is_missing[:0], *(rows.lengths == 0 for rows in rows_in_order(column, 0))])
        else:
            is_missing &= np.asarray(column.is_null())
    return is_missing, others


@lru_cache(8)  # Each batch of a file asks.
def _string_paths(schema: Any) -> list[ColumnPath]:
    nested = (each for field in schema for each in _nested((field.name,), field.type))
    return [path for path, kind in nested if _plain(kind) in _STRINGS]


def is_text(kind: Any) -> bool:
    kind = kind.storage_type if _is_json(kind) else _plain(kind)
    return kind in (*_STRINGS, *_NARROW, *_WIDE, pa.binary_view(), pa.null())


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _nested(path: ColumnPath, kind: Any) -> Iterator[tuple[ColumnPath, Any]]:
    """A column and all those inside it, with their types."""
    yield path, kind
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _nested((*path, field.name), field.type)
    elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and not pa.types.is_map(kind):
        yield from _nested((*path, EACH), kind.value_type)


def python_rows(table: Any, paths: list[ColumnPath]) -> list[Any]:
    """The rows of a table or record batch, with the columns that the paths start in.

    The strings of a column with bad UTF-8 come as bytes, so that it is found by its row.
    """
    names = list(dict.fromkeys(path[0] for path in paths))
    cells = (column_at(table, (name,)) for name in names)
    return [dict(zip(names, row, strict=True)) for row in zip(*map(_python_values, cells), strict=True)]


def _python_values(column: Any) -> list[Any]:
    try:
        return list(column.to_pylist())
    except UnicodeDecodeError:
        return list(column.cast(_as_binary(column.type)).to_pylist())


def _as_binary(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _as_binary(field.type)) for field in kind])
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return pa.large_list(_as_binary(kind.value_type))
    return pa.large_binary() if is_text(kind) else kind


def column_at(table: Any, path: ColumnPath) -> Any:
    """A column of a table or record batch. A null struct makes its fields null."""
    column = table.column(table.schema.names.index(path[0]))
    for name in path[1:]:
        column = column.flatten()[[field.name for field in column.type].index(name)]
    return column.cast(column.type.storage_type) if _is_json(column.type) else column


def _flat(array: Any) -> Any:
    """The array as offsets into one buffer, in which a null has no bytes."""
    if pa.types.is_dictionary(array.type):
        array = _flat(array.dictionary).cast(pa.large_binary()).take(array.indices)
    elif array.type not in (*_NARROW, *_WIDE):
        array = without_stale_views(array).cast(pa.large_binary())
    if array.null_count and np.diff(_offsets(array))[array.is_null().to_numpy(zero_copy_only=False)].any():
        array = array.cast(pa.large_binary()).fill_null(b"")
    return array


def _offsets(array: Any) -> Array:
    offsets: Array = np.frombuffer(
        array.buffers()[1], np.int32 if array.type in _NARROW else np.int64, array.offset + len(array) + 1
    )
    return offsets[array.offset :]


@dataclass(frozen=True, eq=False)
class Rows:
    """Where some rows lie in `memory`, which `owner` keeps alive. `first_row` of them came before."""

    memory: Bytes
    begins: Int64s
    lengths: Int64s
    first_row: int
    owner: object
    numbers: Int64s | None = None  # Of each row, from `first_row`, if some were left out.

    def only(self, rows: Int64s) -> "Rows":
        return replace(self, begins=self.begins[rows], lengths=self.lengths[rows], numbers=rows)

    def runs(self, batch_bytes: int) -> Iterator[tuple[int, int, int]]:
        """The start, stop and bytes of runs of rows that fill a batch. A longer row stands alone."""
        weights, start = offsets_of(self.lengths + ROW_BYTES), 0
        while start < len(self.lengths):
            stop = max(int(weights.searchsorted(weights[start] + batch_bytes, "right")) - 1, start + 1)
            yield start, stop, int(weights[stop] - weights[start]) - ROW_BYTES * (stop - start)
            start = stop

    def text(self, start: int, stop: int) -> Bytes:
        """The bytes of some rows, end to end. Not a copy, if that is how they lie."""
        begins, lengths = self.begins[start:stop], self.lengths[start:stop]
        if np.array_equal(begins[1:], (begins + lengths)[:-1]):
            return self.memory[begins[0] : begins[-1] + lengths[-1]]
        return Strings.gather(self.memory, begins, lengths).text[: lengths.sum()]

    def chunks(self, place: str, options: ReadOptions, batch_bytes: int) -> Iterator[AnyChunk]:
        """Each chunk's `source_bytes` are those of its text."""

        def checked(start: int, documents: Strings) -> Batch:
            def complain(row: int) -> TokenmillError:
                byte = documents[row][chunks.first_invalid(documents[row])]
                number = start + row if self.numbers is None else self.numbers[start + row]
                return BadRow.undecodable(byte).at(f"{place}, row {self.first_row + number + 1:,}")

            return chunks.checked(documents, options, complain)

        def parse(start: int, stop: int) -> Batch:
            return checked(start, Strings.gather(self.memory, self.begins[start:stop], self.lengths[start:stop]))

        for start, stop, size in self.runs(batch_bytes):
            if size > LONG_BATCHES * batch_bytes:
                parts = map(partial(checked, start), chunks.parts_of_text(self.text(start, stop), batch_bytes))
                yield from chunks.long_document(parts, options, batch_bytes, size)
            else:
                yield Deferred(partial(parse, start, stop), size + ROW_BYTES * (stop - start), size, stop - start)


def rows_in_order(column: Any, first_row: int) -> Iterator[Rows]:
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        for start in range(0, len(chunk), WINDOW_ROWS):
            array = _flat(chunk.slice(start, WINDOW_ROWS))
            offsets, data = _offsets(array).astype(np.int64), array.buffers()[2] or pa.py_buffer(b"")
            lengths = np.diff(offsets)
            if offsets[0] < 0 or offsets[-1] > data.size or lengths.min() < 0:
                raise pa.ArrowInvalid("the offsets of its strings are out of order")
            yield Rows(_memory(data.address, data.size), offsets[:-1], lengths, first_row, array)
            first_row += len(array)


class Scattered:
    """A column whose rows are wanted in any order. Arrow's own `take` would first copy all its chunks into one.

    Rows are found by address instead, in a view that spans all the chunks. Only their own bytes are ever touched.
    """

    def __init__(self, column: Any) -> None:
        self._arrays = [_flat(chunk) for chunk in column.chunks if len(chunk)]
        offsets = [_offsets(array) for array in self._arrays]
        data = [array.buffers()[2] or array.buffers()[1] for array in self._arrays]
        buffers = [*data, *(array.buffers()[1] for array in self._arrays)]
        lowest = min(buffer.address for buffer in buffers)
        self._memory = _memory(lowest, max(buffer.address + buffer.size for buffer in buffers) - lowest)
        self._first_rows = offsets_of(np.array([len(array) for array in self._arrays]))
        self._offsets_at = np.array([own.ctypes.data - lowest for own in offsets], np.int64)
        self._widths = np.array([own.itemsize for own in offsets], np.int64)
        self._data_at = np.array([buffer.address - lowest for buffer in data], np.int64)

    def take(self, rows: Int64s, first_row: int) -> Rows:
        chunk = self._first_rows.searchsorted(rows, "right") - 1
        widths = self._widths[chunk]
        entries = self._offsets_at[chunk] + (rows - self._first_rows[chunk]) * widths
        bounds = np.empty((len(rows), 2), np.int64)
        for width, kind in ((4, np.int32), (8, np.int64)):
            alike = widths == width
            pairs = Strings.gather(self._memory, entries[alike], 2 * widths[alike])
            bounds[alike] = pairs.text[: pairs.size].view(kind).reshape(-1, 2)
        return Rows(self._memory, self._data_at[chunk] + bounds[:, 0], bounds[:, 1] - bounds[:, 0], first_row, self)


def _memory(address: int, size: int) -> Bytes:
    """A view of memory that something else owns."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8) if size else padded(0)
