"""The rows of an Arrow table as JSON data."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from tokenmill.corpus.options import BadRow

PYTHON_ROWS = 128  # The rows that become Python values at a time.

_PRINTED_AS_JSON = ("arguments", "parameters", "input", "input_schema")  # Of tool calls and tools.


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
