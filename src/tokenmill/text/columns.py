"""The types of kept columns, which may differ from batch to batch and from file to file.

A missing field or a null fits any type, an integer beside a float is a float, and structs have the fields of both.
Cells of CSV that would clash are strings again. Anything else is a clash. So that its error can name two files, each
field's metadata says which file gave it its type.
This module loads PyArrow.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.errors import TokenmillError
from tokenmill.types import Array, Int64s, as_arrow

MAX_EXACT = 1 << 53  # A float holds every integer up to here.
LONG_INTEGER = pa.decimal128(38, 0)  # For integers that int64 cannot hold, such as unsigned hashes.

_FILES = b"tokenmill.files"  # JSON: for the column and each path inside it, the first file that had a value there.
_INEXACT = "\0"  # Among those paths, it stands for an integer beyond MAX_EXACT.
_CELLS = "\1"  # And this for values that were read from cells of text.

_Files = defaultdict[str, str | None]


def label_columns(table: Any, file: str | None, cells: Collection[str] = ()) -> Any:
    """Gives the table with the name of the file that it was read from in its schema."""
    fields = []
    for field, column in zip(table.schema, table.columns, strict=True):
        paths = [*_typed_paths(field.type, ""), *[_INEXACT] * _has_inexact(column), *[_CELLS] * (field.name in cells)]
        fields.append(field.with_metadata({_FILES: json.dumps(dict.fromkeys(paths, file))}))
    return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))


def find_cells(schema: Any) -> list[str]:
    """The columns that were labelled as `cells`."""
    return [field.name for field in schema if _CELLS in _files_of(field)]


def without_labels(schema: Any) -> Any:
    """Gives the schema as users see it and as files hold it."""
    return pa.schema(field.remove_metadata() for field in schema)


def unify_schemas(first: Any, second: Any) -> Any:
    """Gives the schema that holds the values of both, or raises. The order of calls may be grouped in any way."""
    if first is None or second is None or first.equals(second, check_metadata=True):
        return second if first is None else first
    fields = {field.name: field for field in first}
    for field in second:
        known = fields.get(field.name, field)
        before, after = _files_of(known), _files_of(field)
        sorts = {describe_type(at.type) for at in (known, field) if at.type != pa.null()}
        may_be_text = _CELLS in before | after and sorts <= {"numbers", "true or false", "strings"}
        if may_be_text and len(sorts) > 1:
            kind = pa.string()
        else:
            kind = _unify(known.type, field.type, "", field.name, before, after)
        if pa.types.is_floating(kind) and _INEXACT in before | after and may_be_text:
            kind = pa.string()
        elif pa.types.is_floating(kind) and _INEXACT in before | after:
            of_floats, of_integers = (before, after) if pa.types.is_floating(known.type) else (after, before)
            places = of_integers[_INEXACT], of_floats.get("")
            raise _clash(field.name, ("integers too long for a float", "floats"), places)
        if pa.types.is_floating(field.type) and not pa.types.is_floating(known.type):
            before.pop("", None)
        fields[field.name] = pa.field(field.name, kind, metadata={_FILES: json.dumps(after | before, sort_keys=True)})
    return pa.schema(fields.values())


def unify_types(first: Any, second: Any, name: str, file: str) -> Any:
    """`unify_schemas` for the values of one column in one file."""
    files = _Files(lambda: file)
    return _unify(first, second, "", name, files, files)


def conform(table: Any, schema: Any) -> Any:
    """Casts a table or record batch to a schema that its own was unified into. Gives a table."""
    present = set(table.schema.names)
    columns = (table[at.name] if at.name in present else pa.nulls(len(table)) for at in schema)
    return pa.Table.from_arrays(list(map(cast_values, columns, schema.types)), schema=schema)


def concatenate_tables(tables: Iterable[Any]) -> Any:
    """Joins tables whose types may differ. Gives None if there is none."""
    tables, schema = [table for table in tables if table is not None], None
    for table in tables:
        schema = unify_schemas(schema, table.schema)
    return pa.concat_tables([conform(table, schema) for table in tables]) if tables else None


def group_rows(columns: Iterable[Array], rows: Int64s) -> list[Int64s]:
    """Puts together those of the `rows` that agree in all columns, which hold small numbers."""
    keys = np.zeros(len(rows), np.int64)
    for kinds in (column[rows] for column in columns):
        if len(kinds) and kinds.min() < kinds.max():
            keys = np.unique(keys * (int(kinds.max()) + 1) + kinds, return_inverse=True)[1]
    order = keys.argsort(kind="stable")
    return np.split(rows[order], np.flatnonzero(np.diff(keys[order])) + 1) if len(rows) else []


def _clash(name: str, kinds: tuple[str, str], files: tuple[str | None, str | None]) -> TokenmillError:
    first, second = (file or "what was stored before" for file in files)
    both = f"{kinds[0]} in {first}, but {kinds[1]} in {second}"
    return TokenmillError(
        f"the column {name!r} has {f'both {kinds[0]} and {kinds[1]} in {first}' if first == second else both}; "
        "give it one type, or leave it out of --keep"
    )


def describe_type(kind: Any) -> str:
    if pa.types.is_nested(kind):
        return "objects" if pa.types.is_struct(kind) else "maps" if pa.types.is_map(kind) else "lists"
    names = {pa.string(): "strings", pa.bool_(): "true or false", pa.binary(): "bytes"}
    return "numbers" if _is_number(kind) else names.get(kind, f"values of type {kind}")


def _files_of(field: Any) -> _Files:
    return _Files(lambda: None, json.loads((field.metadata or {}).get(_FILES, "{}")))


def _unify(first: Any, second: Any, path: str, name: str, before: _Files, after: _Files) -> Any:
    if first == second or pa.null() in (first, second):
        return second if first == pa.null() else first
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        kinds = {field.name: field.type for field in first}
        for at in second:
            kinds[at.name] = _unify(kinds.get(at.name, at.type), at.type, f"{path}.{at.name}", name, before, after)
        return pa.struct(kinds)
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(_unify(first.value_type, second.value_type, f"{path}[]", name, before, after))
    if pa.types.is_map(first) and pa.types.is_map(second) and first.key_type == second.key_type:
        return pa.map_(first.key_type, _unify(first.item_type, second.item_type, f"{path}[]", name, before, after))
    if _is_number(first) and _is_number(second):
        if pa.types.is_floating(first) or pa.types.is_floating(second):
            return pa.float64()
        return LONG_INTEGER if {first, second} & {LONG_INTEGER, pa.uint64()} else pa.int64()
    if pa.types.is_decimal128(first) and pa.types.is_decimal128(second):
        return pa.decimal128(38, max(first.scale, second.scale))
    if pa.types.is_timestamp(first) and pa.types.is_timestamp(second) and bool(first.tz) == bool(second.tz):
        return pa.timestamp(max(first.unit, second.unit, key=["s", "ms", "us", "ns"].index), first.tz)
    raise _clash(name + path, (describe_type(first), describe_type(second)), (before[path], after[path]))


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == LONG_INTEGER)


def _typed_paths(kind: Any, path: str) -> Iterator[str]:
    if kind != pa.null():
        yield path
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _typed_paths(field.type, f"{path}.{field.name}")
    elif pa.types.is_list(kind):
        yield from _typed_paths(kind.value_type, f"{path}[]")


def _has_inexact(column: Any) -> bool:
    if column.type not in (pa.int64(), pa.uint64(), LONG_INTEGER) or column.null_count == len(column):
        return False
    import pyarrow.compute as pc

    return any(abs(value) > MAX_EXACT for value in pc.min_max(column).as_py().values())


def replace_leaves(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Gives the type with `change` applied to all that is no struct or list."""
    if pa.types.is_struct(kind):
        return pa.struct({field.name: replace_leaves(field.type, change) for field in kind})
    return pa.list_(replace_leaves(kind.value_type, change)) if pa.types.is_list(kind) else change(kind)


def find_used_type(values: Any) -> Any:
    """Gives an array's type without the keys of objects under which it has no value."""
    if pa.types.is_struct(values.type):
        fields = zip(values.type.names, values.flatten(), strict=True)
        used = {name: find_used_type(inner) for name, inner in fields if inner.null_count < len(inner)}
        return pa.struct(used) if used else pa.null()
    if pa.types.is_map(values.type):
        return pa.map_(values.type.key_type, find_used_type(pa.concat_arrays([values]).items))
    return pa.list_(find_used_type(values.flatten())) if pa.types.is_list(values.type) else values.type


def cast_values(values: Any, kind: Any) -> Any:
    """As Arrow's `cast`, but a number keeps its digits: the float32 0.7 gives 0.7, and not 0.699999988."""
    if values.type == kind:
        return values
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([cast_values(chunk, kind) for chunk in values.chunks], kind)
    if pa.null() in (values.type, kind):
        return pa.nulls(len(values), kind)
    if pa.types.is_struct(kind):
        fields = dict(zip(values.type.names, values.flatten(), strict=True))
        inner = [cast_values(fields.get(at.name, pa.nulls(len(values))), at.type) for at in kind]
        return pa.StructArray.from_arrays(inner, fields=list(kind), mask=values.is_null())
    if pa.types.is_list(kind):
        values = pa.concat_arrays([values])  # A slice has the elements of the whole.
        inner = [cast_values(values.values, kind.value_type)]
        return pa.Array.from_buffers(kind, len(values), values.buffers()[:2], children=inner)
    if pa.types.is_map(kind):
        values = pa.concat_arrays([values])
        items = cast_values(values.items, kind.item_type)
        entries = pa.StructArray.from_arrays([values.keys, items], fields=[kind.key_field, kind.item_field])
        return pa.Array.from_buffers(kind, len(values), values.buffers()[:2], children=[entries])
    if values.type == pa.float32():
        return cast_values(values.cast(pa.string()).cast(pa.float64()), kind)
    if kind == pa.string():
        return _spell(values)
    try:
        return values.cast(kind)
    except pa.ArrowInvalid as error:  # Inside a list or an object, no label says that an integer is long.
        raise TokenmillError(f"a kept column cannot be given one type ({error}); leave it out of --keep") from None


def _spell(values: Any) -> Any:
    """A float that may have been an integer is spelled as one, and a timestamp as in ISO 8601."""
    import pyarrow.compute as pc

    texts = values.cast(pa.string())
    if pa.types.is_timestamp(values.type):
        texts = pc.replace_substring(pc.replace_substring(texts, " ", "T"), "Z", "+0000")
        return pc.replace_substring_regex(texts, r"([-+]\d\d)(\d\d)$", r"\1:\2")
    if pa.types.is_floating(values.type):
        limit = as_arrow(np.array([MAX_EXACT]))[0]
        is_whole = pc.and_(pc.equal(pc.floor(values), values), pc.less_equal(pc.abs(values), limit))
        return pc.if_else(is_whole, values.cast(pa.int64(), safe=False).cast(pa.string()), texts)
    return texts
