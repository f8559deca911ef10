"""The values of the fields that `--keep` and `--where` name, as Arrow arrays. This module loads PyArrow.

JSON has a type for each value, and Arrow one for a whole array. So a column here knows the *kind* of each value, and
gives an array for any rows. A condition is evaluated on rows of equal kinds, so a row's neighbours cannot sway it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from tokenmill import progress
from tokenmill.corpus.chunks import NO_DOCUMENTS, AnyChunk, Deferred
from tokenmill.corpus.columns import field_at, is_null
from tokenmill.corpus.options import ReadState, parse_condition, parse_path
from tokenmill.corpus.readers import json_kernels
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.text.batch import Batch
from tokenmill.text.columns import LONG_INTEGER, group_rows, label_columns, unify_types
from tokenmill.text.strings import PADDING, Strings, padded
from tokenmill.types import Array, Bytes, Int64s, as_arrow

_SCALARS = {type(None): pa.null(), str: pa.string(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}
_OF_JSON = (pa.null(), pa.string(), pa.bool_(), pa.int64(), pa.float64(), LONG_INTEGER)  # By the kernel's kinds.
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_FAILURES = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError, UnicodeError)


class Column(Protocol):
    @property
    def kinds(self) -> Array:
        """A small number for each row, and 0 for one of no type. Rows with one number have one type."""

    def take(self, rows: Int64s) -> Any:
        """Gives an Arrow array of some rows, in ascending order, which holds no memory but theirs."""


class Selector:
    """Applies `--where` and `--keep` to the rows of one file or object, whose columns include the `known` ones."""

    def __init__(self, place: str, options: ReadState, known: Iterable[str] = (), has_cells: bool = False) -> None:
        self.place, self.options, self.known, self._has_cells = place, options, tuple(known), has_cells
        self.restore: Callable[[str], str] | None = None  # Gives a string of a long row's outline as it was.
        self.replaced_in = ""  # The first field in which a character was replaced.

    def select(self, columns: Mapping[str, Column], count: int, unreadable: Sequence[int] = ()) -> "Selection":
        """`columns` has each field of `count` documents. No condition can judge the `unreadable` ones, so they pass."""
        found = (*self.known, *(name for name in columns if name not in self.known and columns[name].kinds.any()))
        passed = np.ones(count, bool)
        if self.options.where:
            condition, is_readable = parse_condition(self.options.where), passed.copy()
            is_readable[list(unreadable)] = False
            for rows in group_rows([columns[name].kinds for name in condition.columns], np.flatnonzero(is_readable)):
                table = self._take(columns, condition.columns, rows)
                try:
                    passed[rows] = condition.mask(table, found)
                except UsageError as error:
                    raise UsageError(f"{self.place}: {error.args[0]}") from None
        if not self.options.keep:
            return Selection(passed, None, found)
        kept = self._take(columns, self.options.keep, np.flatnonzero(passed))
        if self._has_cells:
            from tokenmill.text.cells import narrow_cells

            kept = pa.Table.from_arrays(list(map(narrow_cells, kept.columns)), kept.column_names)
        return Selection(passed, label_columns(kept, self.place, self.options.keep if self._has_cells else ()), found)

    @staticmethod
    def selection_of(batch: Batch) -> "Selection":
        """What `Selection.annotate` gave a batch, to be shared out anew."""
        passed = np.ones(batch.rows_read, bool) if batch.passed is None else batch.passed
        return Selection(passed, batch.columns, batch.found)

    def _take(self, columns: Mapping[str, Column], names: Sequence[str], rows: Int64s) -> Any:
        arrays = []
        for name in names:
            try:
                arrays.append(columns[name].take(rows))
            except _FAILURES as error:
                raise self._refuse(name, str(error)[:200]) from None
        return pa.Table.from_arrays(arrays or [pa.nulls(len(rows))], list(names) or [""])

    def _refuse(self, name: str, cause: str, remedy: str = "leave it out of --keep and --where") -> TokenmillError:
        return TokenmillError(f"{self.place}: a value of {name!r} cannot be held in a column ({cause}); {remedy}")

    def copy_value(self, name: str, value: Any) -> Any:
        """Gives a Python value as plain data. NaN is null, and so is an empty object, which Parquet cannot hold."""
        if type(value) in (int, bool, float):
            return value if value == value else None
        if isinstance(value, str):
            value = self.restore(value) if self.restore else str(value)
            return value if value.isascii() else self._repair(name, value)
        if is_null(value) or type(value).__name__ == "NaTType":
            return None
        if isinstance(value, Mapping):
            return {self.copy_value(name, str(key)): self.copy_value(name, at) for key, at in value.items()} or None
        if isinstance(value, list | tuple):
            return [self.copy_value(name, each) for each in value]
        if isinstance(value, np.datetime64):
            return value.astype("datetime64[us]").item()
        convert = getattr(value, "as_py", None) or getattr(value, "tolist", None)  # Arrow's, NumPy's or PyTorch's.
        return self.copy_value(name, convert()) if convert else value

    def _repair(self, name: str, text: str) -> str:
        with suppress(UnicodeEncodeError):
            text.encode()
            return text
        if self.options.on_error == "fail":
            raise self._refuse(name, "it is not valid Unicode", "pass --on-error skip to put U+FFFD in such values")
        self.note_replacement(name)
        return "".join("\ufffd" if "\ud800" <= character <= "\udfff" else character for character in text)

    def note_replacement(self, name: str) -> None:
        if not self.replaced_in:
            self.replaced_in = name
            progress.note(f"{self.place}: U+FFFD stands for what is not valid Unicode in {name!r}")

    def column_of_values(self, name: str, values: list[Any]) -> Column:
        """Each value comes from `copy_value`."""
        return ValueColumn(name, self.place, values)

    def column_of_json(self, name: str, raw: Bytes, starts: Int64s) -> Column:
        """The values that begin at `starts` in checked JSON Lines. A start of 0 stands for a missing field."""
        kinds, texts = np.empty(len(starts), np.uint8), Strings(padded(len(raw)), np.zeros(len(starts) + 1, np.int64))
        json_kernels.read_values(raw, starts, kinds, texts.text, texts.offsets)
        is_whole = not self.restore or self.restore(found := texts.text[: texts.size].tobytes().decode()) == found
        if is_whole and json_kernels.OTHER not in kinds:
            return JsonColumn(
                name, self.place, kinds, Strings(texts.text[: texts.size + PADDING].copy(), texts.offsets)
            )
        text, decode = raw.tobytes(), json.JSONDecoder().raw_decode
        rests = (text[at : text.index(b"\n", at)] if at else b"null" for at in starts.tolist())
        try:
            values = [decode(rest.decode().lstrip())[0] for rest in rests]
        except ValueError:
            raise self._refuse(name, "a number has thousands of digits") from None
        return self.column_of_values(name, [self.copy_value(name, value) for value in values])

    def column_of_table(self, name: str, table: Any, rows: Int64s | None = None) -> Column:
        """A field of an Arrow table, or of some `rows`. Only what lies in lists, maps or JSON becomes Python values."""
        steps = (name,) if name in table.schema.names else parse_path(name)
        if table.schema.names.count(steps[0]) > 1:
            raise TokenmillError(
                f"{self.place}: several columns are named {steps[0]!r}; rename all but the one to read"
            )
        array, rest = table[steps[0]] if steps[0] in table.schema.names else pa.nulls(len(table)), steps[1:]
        while rest and pa.types.is_struct(array.type) and (at := array.type.get_field_index(rest[0])) >= 0:
            array, rest = array.flatten()[at], rest[1:]
        if not rest:
            return ArrowColumn(name, self, array, rows)
        values = array.to_pylist(maps_as_pydicts="lossy")
        if isinstance(array.type, pa.JsonType):
            values = [value and json.loads(value) for value in values]
        values = values if rows is None else [values[row] for row in rows.tolist()]
        return self.column_of_values(name, [self.copy_value(name, field_at(value, rest)) for value in values])


@dataclass(frozen=True)
class Selection:
    """Which documents `passed`, and the kept `columns` of those that did."""

    passed: Array
    columns: Any
    found: tuple[str, ...]

    def annotate(self, batch: Batch) -> Batch:
        """For a batch of all documents that passed."""
        columns = self.columns if len(batch.documents) else None
        return replace(batch, columns=columns, passed=None if self.passed.all() else self.passed, found=self.found)

    def attach(self, chunks: Iterable[AnyChunk]) -> Iterator[AnyChunk]:
        """Gives each chunk of the documents that passed its share. A last batch has the rows rejected after them."""
        positions, done, row = np.flatnonzero(self.passed), 0, 0
        for chunk in chunks:
            count = chunk.documents if isinstance(chunk, Deferred) else chunk.rows_read
            if isinstance(chunk, Batch) and chunk.continues:
                upcoming = None if self.columns is None else self.columns[done : done + 1]
                yield replace(chunk, upcoming_columns=upcoming, found=self.found)
                continue
            stop = int(positions[done + count - 1]) + 1
            columns = None if self.columns is None else self.columns[done : done + count]
            share, done, row = Selection(self.passed[row:stop], columns, self.found), done + count, stop
            yield chunk.then(share.annotate) if isinstance(chunk, Deferred) else share.annotate(chunk)
        if row < len(self.passed):
            yield Batch(NO_DOCUMENTS, passed=self.passed[row:], found=self.found)


@dataclass(frozen=True)
class ValueColumn:
    """Plain Python values."""

    name: str
    place: str
    values: list[Any]

    @cached_property
    def _types(self) -> list[Any]:
        """Of each value, or else the error that says why it has none. That matters only if its row is taken."""
        types = []
        for value in self.values:
            try:
                types.append(self._type_of(value))
            except (*_FAILURES, TokenmillError) as error:
                types.append(error)
        return types

    @cached_property
    def kinds(self) -> Array:
        distinct = {id(kind): kind for kind in self._types}  # Hashing a type is slow, and scalars share theirs.
        numbers = {pa.null(): 0}
        by_id = {key: numbers.setdefault(kind, len(numbers)) for key, kind in distinct.items()}
        return np.array([by_id[id(kind)] for kind in self._types], np.int64)

    def take(self, rows: Int64s) -> Any:
        firsts = np.sort(np.unique(self.kinds[rows], return_index=True)[1])
        kind = self._unify(self._types[row] for row in rows[firsts].tolist())
        return pa.array([self.values[row] for row in rows.tolist()], kind)

    def _type_of(self, value: Any) -> Any:
        if (kind := _SCALARS.get(type(value))) is not None:
            return kind
        if type(value) is int:
            return _OF_JSON[json_kernels.INTEGER] if -(1 << 63) <= value < 1 << 63 else LONG_INTEGER
        if type(value) is dict:
            return pa.struct({key: self._type_of(inner) for key, inner in value.items()})
        if type(value) is list:
            return pa.list_(self._unify(dict.fromkeys(map(self._type_of, value))))
        return pa.infer_type([value])

    def _unify(self, types: Iterable[Any]) -> Any:
        def unify(first: Any, second: Any) -> Any:
            if isinstance(second, Exception):
                raise second
            return unify_types(first, second, self.name, self.place)

        return reduce(unify, types, pa.null())


@dataclass(frozen=True)
class JsonColumn:
    """Strings, and numbers and booleans as JSON spells them. Arrow parses those, so no value is a Python object."""

    name: str
    place: str
    kinds: Bytes
    values: Strings

    def take(self, rows: Int64s) -> Any:
        is_all = len(rows) == len(self.kinds)
        kinds, values = (self.kinds, self.values) if is_all else (self.kinds[rows], self.values.take(rows))
        present = [kind for kind in range(len(_OF_JSON)) if kind in kinds]
        kind = reduce(
            lambda a, b: unify_types(a, b, self.name, self.place), (_OF_JSON[at] for at in present), pa.null()
        )
        if kind == pa.null():
            return pa.nulls(len(rows))
        buffers = np.packbits(kinds > 0, bitorder="little"), values.offsets, values.text[: values.size]
        texts = pa.Array.from_buffers(pa.large_string(), len(rows), list(map(pa.py_buffer, buffers)))
        if kind == pa.float64() and len(integers := np.flatnonzero((kinds > 0) & (kinds != json_kernels.FLOAT))):
            texts.take(as_arrow(integers)).cast(pa.int64()).cast(kind)  # Fails if a float cannot hold one.
        return texts.cast(kind)


@dataclass(frozen=True)
class ArrowColumn:
    name: str
    selector: Selector
    array: Any
    rows: Int64s | None = None  # The array's row for each document, if they are not the same.

    @cached_property
    def kinds(self) -> Array:
        return np.full(len(self.array if self.rows is None else self.rows), self.array.type != pa.null(), np.uint8)

    def take(self, rows: Int64s) -> Any:
        chunks = self.array.chunks if isinstance(self.array, pa.ChunkedArray) else [self.array]
        kind = _plain_type(self.array.type)
        if kind == pa.null():
            return pa.nulls(len(rows))
        array = pa.chunked_array([_cast(without_stale_views(chunk), kind) for chunk in chunks], kind)
        array = array.take(as_arrow(rows if self.rows is None else self.rows[rows]))
        if pa.types.is_floating(kind):
            import pyarrow.compute as pc

            array = pc.if_else(array.is_nan(), pa.nulls(len(array), kind), array)
        try:
            array.validate(full=True)
        except pa.ArrowInvalid:
            if kind != pa.string():
                raise
            texts = (
                at if at is None else at.decode(errors="surrogateescape") for at in array.cast("binary").to_pylist()
            )
            return pa.array([self.selector.copy_value(self.name, text) for text in texts], kind)
        return array


def _cast(array: Any, kind: Any) -> Any:
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    return array if array.type == kind else array.cast(kind)


def _plain_type(kind: Any) -> Any:
    """The one type that stands for all of Arrow's ways to lay out such values."""
    if isinstance(kind, pa.BaseExtensionType) or pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type if pa.types.is_dictionary(kind) else kind.storage_type)
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _plain_type(field.type) for field in kind}) if len(kind) else pa.null()
    if isinstance(kind, _LISTS) and not pa.types.is_map(kind):
        return pa.list_(_plain_type(kind.value_type))
    if kind in (pa.large_string(), pa.string_view(), pa.large_binary(), pa.binary_view()):
        return pa.string() if "string" in str(kind) else pa.binary()
    return pa.float32() if kind == pa.float16() else kind


def without_stale_views(array: Any) -> Any:
    """The view under a null may hold anything, and Arrow's `cast` can crash on it."""
    if array.type not in (pa.string_view(), pa.binary_view()) or not array.null_count:
        return array
    valid = array.is_valid().to_numpy(zero_copy_only=False)
    views = np.frombuffer(array.buffers()[1], np.int64, 2 * (array.offset + len(array))).reshape(-1, 2)
    cleared = pa.py_buffer(views[array.offset :] * valid[:, None])
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(array.type, len(array), [bitmap, cleared, *array.buffers()[2:]])


def null_columns(names: Sequence[str], count: int) -> Any:
    return pa.Table.from_arrays([pa.nulls(count)] * len(names), list(names))
