"""Which columns hold the text, and what a row of Python values has in them.

Each file finds its own column. `text` in one file and `content` in the next agree, but a column that had to be guessed
must be the same in all. Otherwise Dolma's `attributes/`, whose only string column is `id`, would be stored as text.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadState, parse_path, spelled
from tokenmill.errors import TokenmillError
from tokenmill.progress import list_names

TEXT_COLUMN = ("", "text")  # Among the guesses, for a dry run. It is no guess, so no summary has it.
NAMED = ""  # Stands for a column that was asked for, or that is named as text columns are.

TEXT_NAMES = ("text", "content")
COUNT_NAMES = ("count", "counts", "freq", "frequency")
MAX_LEVELS = 8
JOINT = b"\n\n"  # Between the values of several columns.

_TURNS = ((EACH, "role"), (EACH, "from"))  # How the paths into a conversation end.
_EXCHANGES = ({("prompt",), ("completion",)}, {("instruction",), ("output",)})  # Conversations of one turn.
_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}

Columns = dict[ColumnPath, int]  # How much text a sample has in each: 0 if no strings, else 1 + their characters.


def describe_column(column: str) -> str:
    return "a column named text or content" if column == NAMED else f"only {column!r} as a string column"


@dataclass
class SourceColumn:
    """The column that the source's first file of rows gave, and that file's name."""

    first: tuple[str, str] | None = None

    def require_same(self, column: str, place: str) -> None:
        self.first = self.first or (column, place)
        if column != self.first[0]:
            raise TokenmillError(
                f"{place} has {describe_column(column)}, but {self.first[1]} has {describe_column(self.first[0])}; "
                "give only files of one kind, with a glob"
            )


class NoColumn(TokenmillError):
    """Rows do not have the text column, or it cannot be told."""


def named_column(paths: Iterable[ColumnPath], column: str | None) -> ColumnPath | None:
    """The column that was asked for, or else one that is named as text columns are. An exact spelling wins."""
    spellings = {spelled(path): path for path in sorted(paths, key=len, reverse=True)}
    for wanted in TEXT_NAMES if column is None else (column,):
        if wanted in spellings:
            return spellings[wanted]
        for spelling, path in spellings.items():
            if spelling.strip().casefold() == wanted.casefold():
                return path
    return named_column(spellings.values(), column.removesuffix(EACH)) if column and column.endswith(EACH) else None


def with_lists(paths: list[ColumnPath], options: ReadState) -> list[ColumnPath]:
    """For rows without a schema. `text[]` steps into later rows' lists, even if the first rows have only strings."""
    steps = (bool(column) and column.endswith(EACH) for column in options.columns)
    return [(*path, EACH) if step and path[-1] != EACH else path for path, step in zip(paths, steps, strict=True)]


def choose_columns(columns: Columns, options: ReadState, place: str, hint: str = "") -> list[ColumnPath]:
    """The paths to read. Without `--column`, one that is not named `text` is a guess."""
    paths, guessed = [], NAMED
    for column in options.columns:
        strings = (path for path, size in columns.items() if size or column)
        path = named_column(strings, column) or named_column(columns, column)
        if path is None and column is None and (path := _only_text(columns)):
            if any(named_column(columns, name) for name in COUNT_NAMES):
                raise NoColumn(
                    f"{place}: this looks like a table of word counts, of which each word would be read only once; "
                    f"give the text that was counted, or pass --column {path[0]!r} if that is the text"
                )
            guessed = path[0]
            options.guess(
                "column",
                guessed,
                f"no column is named text or content, so {guessed!r} is read, the only one with strings",
            )
        elif path is None:
            problem = "cannot tell which column holds the text" if column is None else f"there is no column {column!r}"
            most = max(columns, key=columns.__getitem__, default=())
            advice = f" (most text is in {spelled(most)[:60]!r})" if columns.get(most, 0) > 1 else ""
            if column is None and _is_chat(columns):
                advice = " (these look like conversations, which tokenize reads with --chat)"
            raise NoColumn(f"{place}: {problem}{advice}; pass --column with one of: {list_columns(columns)}{hint}")
        elif column is None and path != ("text",):
            options.guess("column", spelled(path))
        elif column is None:
            options.guess(*TEXT_COLUMN)
        paths.append(path)
    if options.on_column:
        options.on_column(guessed, place)
    return paths


def refuse_duplicate_columns(names: list[str], paths: list[ColumnPath], place: str) -> None:
    """Fails if a table has several columns with the name of one that is read, as a join can leave."""
    for name in (path[0] for path in paths):
        if (count := names.count(name)) > 1:
            raise TokenmillError(f"{place}: {count} columns are named {name!r}; rename all but the one to read")


def _only_text(columns: Columns) -> ColumnPath | None:
    """The only string column outside lists, if it holds most of the text and the rows are no conversations."""
    strings = [path for path, size in columns.items() if size and EACH not in path]
    if len(strings) != 1 or len(strings[0]) > 1 or any(path[-2:] in _TURNS for path in columns):
        return None
    return strings[0] if 2 * columns[strings[0]] > sum(columns.values()) else None


def _is_chat(columns: Columns) -> bool:
    return any(path[-2:] in _TURNS for path in columns) or any(pair <= columns.keys() for pair in _EXCHANGES)


def list_columns(paths: Iterable[ColumnPath]) -> str:
    return list_names(map(spelled, paths)) or "(it has none)"


def columns_of(rows: Iterable[Any], *, lists: bool = True) -> Columns:
    """All columns of some rows: the nested ones too, and those inside `lists`."""
    columns: Columns = {}

    def visit(value: Any, path: ColumnPath) -> None:
        size = columns.get(path, 0)
        columns[path] = max(size, 1) + len(value) if isinstance(value, str) else size
        if isinstance(value, str | float | int) or len(path) == MAX_LEVELS:
            return
        # An object whose keys number its values is how pandas writes a column.
        is_numbered = isinstance(value, dict) and path and all(str(name).isdigit() for name in value)
        if lists and (is_numbered or _is_list(value)):
            for element in _elements(value):
                visit(element, (*path, EACH))
        if isinstance(value, Mapping):
            for name, inner in value.items():
                visit(inner, (*path, str(name)))

    for row in rows:
        visit(row, ())
    columns.pop((), None)
    return columns


def is_one_value(paths: list[ColumnPath]) -> bool:
    """Whether a row's document is just one of its values, which kernels can copy out."""
    return len(paths) == 1 and EACH not in paths[0]


def documents_in(row: Any, paths: list[ColumnPath], options: ReadState) -> list[bytes]:
    """A row's documents: one, or one for each element of the lists that the paths step into."""
    shared = max((at + 1 for at, name in enumerate(paths[0]) if name == EACH), default=0)
    if not shared:
        return [joined_text((value_at(row, *pair) for pair in zip(paths, options.columns, strict=True)), options)]
    elements = _found_at(row, paths[0][:shared])
    return [joined_text((next(_found_at(each, path[shared:])) for path in paths), options) for each in elements]


def fields_in(row: Any, names: Iterable[str], text_path: ColumnPath) -> list[list[Any]]:
    """For each of a row's documents, the values of some fields.

    A field in a list that the text lies in too has the value of the document's own element. With the text
    `data[].paragraphs[].context`, each paragraph gets the `data[].title` of its article.
    """
    trails, done = [{0: row}], 0  # For each document, the element that it lies in after so many steps.
    for stop in (at + 1 for at, step in enumerate(text_path) if step == EACH):
        trails = [trail | {stop: each} for trail in trails for each in _found_at(trail[done], text_path[done:stop])]
        done = stop
    keys = row if isinstance(row, Mapping) else {}
    if not done:
        return [[keys[name] if name in keys else field_at(row, parse_path(name)) for name in names]]
    starts = [
        (path, shared_steps(path, text_path)) for path in ((at,) if at in keys else parse_path(at) for at in names)
    ]
    return [[field_at(trail[start], path[start:]) for path, start in starts] for trail in trails]


def shared_steps(path: ColumnPath, other: ColumnPath) -> int:
    """The steps up to the last list that both paths go into."""
    return max(
        (at + 1 for at, step in enumerate(path) if step == EACH and path[: at + 1] == other[: at + 1]), default=0
    )


def field_at(value: Any, path: ColumnPath) -> Any:
    """The value under a path, or None. Each `[]` gives a list."""
    for at, step in enumerate(path):
        if step == EACH:
            return [field_at(each, path[at + 1 :]) for each in value] if _is_list(value) else None
        value = value.get(step) if isinstance(value, Mapping) else None
    return value


def _found_at(value: Any, path: ColumnPath) -> Iterator[Any]:
    """The values under a path. Where it breaks off, there is one None."""
    if not path or value is None:
        yield value
    elif path[0] != EACH:
        yield from _found_at(value.get(path[0]) if isinstance(value, Mapping) else None, path[1:])
    elif _is_list(value) or isinstance(value, Mapping):
        for element in _elements(value):
            yield from _found_at(element, path[1:])
    elif is_null(value):
        yield None
    elif isinstance(value, str) and len(path) == 1:  # One string is a list of one.
        yield value
    else:
        raise BadRow("the value that [] steps into is not a list")


def value_at(row: Any, path: ColumnPath, column: str | None) -> Any:
    """A row's value, or None. Files get joined, so a row that lacks the column may have it under a like name."""
    value = row
    for name in path:
        if not isinstance(value, Mapping) or name not in value:
            other = named_column(columns_of([row], lists=False), column)
            return None if other in (None, path) else value_at(row, other or (), column)
        value = value[name]
    return value


def joined_text(values: Iterable[Any], options: ReadState) -> bytes:
    """One document from the values of its columns. Empty ones leave no blank line."""
    named = zip(values, options.columns, strict=True)
    return JOINT.join([text for value, name in named if (text := text_of(value, options, name))])


def text_of(value: Any, options: ReadState, column: Any = None) -> bytes:
    """A value as UTF-8. With `--on-error replace` it may still be invalid: whole batches are repaired later."""
    try:
        if isinstance(value, str):
            return value.encode(errors=options.errors)
        if isinstance(value, bytes | bytearray):
            value.decode(errors=options.errors)
            return bytes(value)
    except UnicodeEncodeError as error:
        raise BadRow(f"the text holds a lone surrogate (U+{ord(value[error.start]):04X})", replaceable=True) from None
    except UnicodeDecodeError as error:
        raise BadRow.undecodable(value[error.start]) from None
    if is_null(value):
        return b""
    if hasattr(value, "as_py"):  # An Arrow scalar.
        return text_of(value.as_py(), options, column)
    if hasattr(value, "__fspath__"):
        raise TokenmillError(f"{value} is a path among strings of text; to read files, pass Corpus(*paths)")
    remedy = "name another column with --column"
    if isinstance(value, list | dict):
        inside = columns_of([{column or options.columns[0] or "text": value}])
        if any(inside.values()):
            remedy = f"step into it with --column {spelled(max(inside, key=inside.__getitem__))!r}"
        if _is_chat(inside):
            remedy = f"tokenize conversations with --chat, or {remedy}"
    what = f"the value of {column!r}" if column and options.columns[1:] else "the value"
    raise BadRow(f"{what} is not text but {_KINDS.get(type(value), f'of type {type(value).__name__}')}", remedy)


def is_null(value: Any) -> bool:
    """pandas has NaN or NA for a missing string."""
    return value is None or (isinstance(value, float) and value != value) or type(value).__name__ == "NAType"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (getattr(value, "ndim", 0) == 1 and value.dtype == object)


def _elements(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else value
