"""Makes chunks of Arrow tables, from files and from memory alike."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill.corpus.chunks import AnyChunk, Deferred
from tokenmill.corpus.columns import is_one_value
from tokenmill.corpus.options import BadRow, ColumnPath, ReadState
from tokenmill.corpus.readers import arrow_columns
from tokenmill.corpus.readers.arrow_columns import WINDOW_ROWS, Rows
from tokenmill.corpus.readers.fields import Selection
from tokenmill.corpus.readers.rows import RowReader
from tokenmill.text.strings import offsets_of
from tokenmill.types import Int64s, as_arrow

PYTHON_ROWS = 128  # The rows that become Python values at a time.

_PRINTED_AS_JSON = ("arguments", "parameters", "input", "input_schema")  # Of tool calls and tools.


class _Block(NamedTuple):
    table: Any
    first: int  # The rows before it.

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrow's own pickle of a slice holds the whole array."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.table.schema) as writer:
            writer.write(self.table)
        return _load_block, (sink.getvalue(), self.first)


def _load_block(content: Any, first: int) -> _Block:
    return _Block(pa.ipc.open_stream(content).read_all(), first)


def _is_portable(kind: Any) -> bool:
    """Whether a slice of this type holds just its own values, and means the same without the user's imports."""
    if isinstance(kind, pa.BaseExtensionType):
        return isinstance(kind, pa.JsonType) and _is_portable(kind.storage_type)
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType | pa.UnionType) or "_view" in str(kind).split("<")[0]:
        return False
    return all(_is_portable(kind.field(at).type) for at in range(kind.num_fields))


class TableRows(RowReader):
    """Reads tables or record batches that have a `schema`'s columns, or those of them that are needed."""

    local = (*RowReader.local, "_schema")

    def __init__(self, name: str, options: ReadState, schema: Any, paths: list[ColumnPath]) -> None:
        super().__init__(name, options, paths, list(arrow_columns.all_paths(schema)) if options.selects else ())
        self._schema = schema

    def read(self, table: Any, first: int, batch_bytes: int) -> Iterator[AnyChunk]:
        """`first` rows came before these."""
        if self.options.convert or not is_one_value(self.paths):
            wanted = {path[0] for path in (*self.paths, *arrow_columns.field_paths(table.schema, self.options))}
            table = table.select([at for at, name in enumerate(table.schema.names) if name in wanted])
            if all(map(_is_portable, table.schema.types)):
                yield from self._blocks(table.replace_schema_metadata(), first, batch_bytes)
            else:
                yield from self.chunks(self._rows(table, first), batch_bytes, table, first)
        else:
            for texts in arrow_columns.rows_in_order(arrow_columns.column_at(table, self.paths[0]), first):
                yield from self.read_text(texts, lambda start, stop: table[start - first : stop - first], batch_bytes)

    def chunks_in(self, block: _Block) -> Iterator[AnyChunk]:
        return self.whole_chunks(self._rows(*block), *block)

    def _blocks(self, table: Any, first: int, batch_bytes: int) -> Iterator[AnyChunk]:
        """Cuts the table until each part is about a batch. One row that is more may have to come in fragments."""
        size = int(self.weigh(stored := table.nbytes, len(table)))
        if size <= 1.5 * batch_bytes:
            yield Deferred(partial(self.parse_block, _Block(table, first), size), size, stored)
        elif len(table) <= 1:
            yield from self.chunks(self._rows(table, first), batch_bytes, table, first)
        else:
            step = -(-len(table) // round(size / batch_bytes))
            for at in range(0, len(table), step):
                yield from self._blocks(table.slice(at, step), first + at, batch_bytes)

    def _rows(self, table: Any, first: int) -> Iterator[tuple[int, Any]]:
        if self.options.convert:
            return enumerate(rows_of(table.select([path[0] for path in self.paths])), first)
        slices = (table.slice(at, PYTHON_ROWS) for at in range(0, len(table), PYTHON_ROWS))
        return enumerate((row for some in slices for row in arrow_columns.python_rows(some, self.paths)), first)

    def read_text(self, rows: Rows, fields: Callable[[int, int], Any], batch_bytes: int) -> Iterator[AnyChunk]:
        """One column of text, with no Python object for a row. `fields` gives a table of a range of rows."""
        if not self.options.selects:
            yield from rows.chunks(self.name, self.options, batch_bytes)
            return
        for start, stop, _ in rows.runs(batch_bytes):
            selection = self._select(fields(rows.first_row + start, rows.first_row + stop))
            passed = rows.only(start + np.flatnonzero(selection.passed))
            yield from selection.attach(passed.chunks(self.name, self.options, batch_bytes))

    def count_empty(self, row: Any) -> None:
        """`count_missing` has seen to it."""

    def count_missing(self, table: Any, order: Any = None) -> None:
        """Counts the rows that lack the text, of all or of those that `order` lists, unless `--where` rejects them."""
        if self.options.convert:
            return
        is_missing, others = arrow_columns.find_missing(table, self._schema, self.paths)
        if is_missing is None:
            return
        listed = np.arange(len(table)) if order is None else np.asarray(order).astype(np.int64)
        count = len(rows := listed[is_missing[listed]])
        if count and self.options.where:
            fields = SomeColumns(table, (path[0] for path in arrow_columns.field_paths(table.schema, self.options)))
            windows = (fields.take(rows[at : at + WINDOW_ROWS]) for at in range(0, count, WINDOW_ROWS))
            count = sum(int(self._select(window).passed.sum()) for window in windows)
        self.missing.add_missing(count, dict.fromkeys(others, 1))

    def _select(self, table: Any) -> Selection:
        columns = {name: self.selector.column_of_table(name, table) for name in self.options.fields}
        return self.selector.select(columns, len(table))


class SomeColumns:
    """Columns of a table, whose rows are wanted in any order. Arrow's own `take` would copy all chunks into one."""

    def __init__(self, table: Any, names: Iterable[str]) -> None:
        wanted = set(names)
        some = (table if isinstance(table, pa.Table) else pa.table(table)).select(
            [at for at, name in enumerate(table.schema.names) if name in wanted]
        )
        self._batches = (some if some.num_columns else pa.table([pa.nulls(len(table))], [""])).to_batches()
        self._firsts = offsets_of(np.array([len(batch) for batch in self._batches], np.int64))

    def take(self, rows: Int64s) -> Any:
        order = rows.argsort(kind="stable")
        owners = self._firsts.searchsorted(rows[order], "right") - 1
        numbers, starts = np.unique(owners, return_index=True)
        parts = []
        for number, own in zip(numbers.tolist(), np.split(rows[order] - self._firsts[owners], starts[1:]), strict=True):
            is_run = (np.diff(own) == 1).all()
            parts.append(self._batches[number][own[0] : own[-1] + 1] if is_run else self._batches[number].take(own))
        table = pa.Table.from_batches(parts)
        return table if (np.diff(order) == 1).all() else table.take(as_arrow(order.argsort()))


def rows_of(table: Any) -> Iterator[Any]:
    """Each row of a table or record batch as JSON data, or its `BadRow`."""
    plain = _plain(pa.struct(table.schema))
    for at in range(0, len(table), PYTHON_ROWS):
        some = table.slice(at, PYTHON_ROWS)
        try:
            yield from list(map(plain, some.to_pylist()))
        except (ValueError, BadRow):
            yield from (_one_row(some.slice(row, 1), plain) for row in range(len(some)))


def _one_row(table: Any, plain: Callable[[Any], Any]) -> Any:
    try:
        return plain(table.to_pylist()[0])
    except UnicodeDecodeError as error:
        return BadRow.undecodable(error.object[error.start])
    except BadRow as bad:
        return bad
    except ValueError as error:
        return BadRow(f"a value cannot be read ({str(error)[:60]})")


def _plain(kind: Any, exact: str = "") -> Callable[[Any], Any]:
    """The function that makes JSON data of a value of this type, unless that is null.

    A struct has the fields of all rows, so a call to one tool has a null for each argument of the others. Those go.
    `exact` names the field that this value lies in, if a template prints that as JSON.
    """
    if isinstance(kind, pa.JsonType):
        return json.loads
    if pa.types.is_struct(kind):
        fields = {at.name: _plain(at.type, exact or at.name * _is_printed_as_json(at)) for at in kind}
        return lambda row: {name: fields[name](value) for name, value in row.items() if value is not None}
    if pa.types.is_map(kind):
        item = _plain(kind.item_type, exact)
        return lambda pairs: {str(key): None if value is None else item(value) for key, value in pairs}
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _plain(kind.value_type, exact)
        return lambda values: [None if value is None else item(value) for value in values]
    if exact and (pa.types.is_floating(kind) or pa.types.is_timestamp(kind)):
        return partial(_require_exact, exact)
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    return _as_it_is if is_number or pa.types.is_dictionary(kind) else _as_text


def _is_printed_as_json(field: Any) -> bool:
    return field.name in _PRINTED_AS_JSON and pa.types.is_nested(field.type)


def _require_exact(name: str, value: Any) -> float:
    """Arrow makes 15 into 15.0 if another row has a fraction there, and a string that looks like a date into a time."""
    if isinstance(value, float) and not value.is_integer():
        return value
    raise BadRow(
        f"{name!r} has the value {value}, and the table's types do not tell how that was written",
        f"tokenize the JSON that the table was made from, store {name!r} as a string of JSON",
        kind="inexact_value",
    )


def _as_it_is(value: Any) -> Any:
    return value


def _as_text(value: Any) -> str:
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
