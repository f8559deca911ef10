"""Which column holds the text."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError

TEXT_NAMES = ("text", "content")
MAX_LISTED = 30
MAX_LEVELS = 8

_say_once = cache(progress.note)  # Not for each of a thousand files.

ColumnPath = tuple[str, ...]  # A name for each level of nesting.
Columns = dict[ColumnPath, bool]  # Whether each holds strings.


def named_column(paths: Iterable[ColumnPath], column: str | None) -> ColumnPath | None:
    """The column that was asked for, or else one that is named as text columns are. An exact spelling wins."""
    spellings = {".".join(path): path for path in sorted(paths, key=len, reverse=True)}
    for wanted in TEXT_NAMES if column is None else (column,):
        if wanted in spellings:
            return spellings[wanted]
        for spelling, path in spellings.items():
            if spelling.strip().casefold() == wanted.casefold():
                return path
    return None


def choose_column(columns: Columns, column: str | None, place: str) -> ColumnPath:
    strings = [path for path, is_string in columns.items() if is_string]
    path = named_column(strings if column is None else columns, column) or named_column(columns, column)
    if path is not None:
        return path
    if column is None and len(strings) == 1 and len(strings[0]) == 1:
        _say_once(f"no column is named text or content, so {strings[0][0]!r} is read, the only one with strings")
        return strings[0]
    problem = "cannot tell which column holds the text" if column is None else f"there is no column {column!r}"
    raise TokenmillError(f"{place}: {problem}; pass --column with one of: {list_columns(columns)}")


def list_columns(paths: Iterable[ColumnPath]) -> str:
    names = [repr(".".join(path)[:60]) for path in paths]
    return ", ".join(names[:MAX_LISTED]) + (", ..." if len(names) > MAX_LISTED else "") or "(it has none)"


def columns_of(rows: Iterable[Mapping[Any, Any]]) -> Columns:
    """All columns of some rows, the nested ones too."""
    columns: Columns = {}

    def visit(row: Mapping[Any, Any], parent: ColumnPath) -> None:
        for name, value in row.items():
            path = (*parent, str(name))
            columns[path] = columns.get(path, False) or isinstance(value, str)
            if isinstance(value, Mapping) and len(path) < MAX_LEVELS:
                visit(value, path)

    for row in rows:
        visit(row, ())
    return columns


def value_at(row: Mapping[Any, Any], path: ColumnPath, column: str | None) -> Any:
    """A row's value, or None. Files get joined, so a row that lacks the column may have it under a like name."""
    value: Any = row
    for name in path:
        if not isinstance(value, Mapping) or name not in value:
            other = named_column(columns_of([row]), column)
            return None if other in (None, path) else value_at(row, other or (), column)
        value = value[name]
    return value
