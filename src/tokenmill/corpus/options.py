"""The options that say how a corpus is read, and what becomes of a row that cannot be."""

import codecs
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError, require_choice
from tokenmill.execution.processes import make_room
from tokenmill.execution.resources import MIB, PROCESS_BYTES

if TYPE_CHECKING:
    from tokenmill.execution.sql import Condition

EACH = "[]"  # The step of a path that goes into a list.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "completion", "instruction")  # A row has one.
MARK_INVALID = "tokenmill.mark"  # An error handler for codecs.
ARROW_BYTES, DUCKDB_BYTES = 80 * MIB, 50 * MIB  # What each adds to a job's peak, as measured.
PYTHON_BYTES = 80 * MIB  # A process that converts rows, without those.

ColumnPath = tuple[str, ...]  # A step for each level of nesting: `a[].b` is ("a", "[]", "b").


def _mark_invalid(error: Any) -> tuple[Any, int]:
    """What a codec cannot convert ends up as the byte FF, so that one path locates, skips or replaces it."""
    return "\udcff" if isinstance(error, UnicodeDecodeError) else b"\xff" * (error.end - error.start), error.end


codecs.register_error(MARK_INVALID, _mark_invalid)


@lru_cache
def parse_path(column: str) -> ColumnPath:
    return tuple(step for step in re.split(r"\.|(\[\])", column) if step)


def spelled(path: ColumnPath) -> str:
    return ".".join(path).replace(f".{EACH}", EACH)


@lru_cache
def parse_condition(where: str) -> "Condition":
    from tokenmill.execution.sql import Condition

    return Condition(where)


class Reading(TypedDict, total=False):
    """The keywords of `Corpus`, which every function that takes a corpus takes too."""

    column: str | Sequence[str] | None
    documents: str | None
    separator: str | None
    encoding: str | None
    on_error: str
    no_header: bool
    quotes: str | None
    keep: str | Sequence[str] | None
    where: str | None


class Converter(Protocol):
    """Makes one document of a whole row, for a job that needs more of it than text. It pickles."""

    @property
    def columns(self) -> Collection[str]:
        """Those that it may read."""

    @property
    def growth(self) -> tuple[float, int]:
        """About the most bytes that it makes for each byte of a row, and the most that it adds to a row."""

    def __call__(self, row: Any, columns: Sequence[str]) -> bytes:
        """`row` is plain JSON data, and `columns` are the user's, if any. May raise `BadRow`."""

    def skip(self, bad: "BadRow") -> bytes:
        """Gives what stands for a row that it refused, so that the job can count such rows by their cause."""


@dataclass(frozen=True)
class ReadOptions:
    """`Reading`, checked. With `convert`, rows are read whole."""

    column: str | Sequence[str] | None = None
    documents: str | None = None
    separator: str | None = None
    encoding: str | None = None
    on_error: str = "fail"
    no_header: bool = False
    quotes: str | None = None
    keep: Any = None  # A tuple of names, once it is checked.
    where: str | None = None
    convert: Converter | None = None

    def __post_init__(self) -> None:
        require_choice("on_error", self.on_error, ("fail", "skip", "replace"))
        if self.quotes is not None:
            require_choice("quotes", self.quotes, ("csv", "none"))
        if not isinstance(self.no_header, bool):
            raise UsageError(f"no_header must be True or False, not {self.no_header!r}")
        if self.documents is not None:
            require_choice("documents", self.documents, ("file", "line"))
        if self.documents is not None and self.separator is not None:
            raise UsageError("documents and separator both say how to cut a text file; give only one")
        for name in ("separator", "encoding"):
            _require_text(name, getattr(self, name))
        self._check_columns()
        self._check_fields()
        if self.convert and (self.no_header or self.replaces or self.documents or self.separator):
            raise UsageError(
                "--chat reads whole rows by their columns' names, so leave out --documents, --separator, --no-header "
                "and --on-error replace"
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise UsageError(f"encoding {self.encoding!r} is unknown; try utf-8, utf-16 or cp1252") from None

    def _check_columns(self) -> None:
        if isinstance(self.column, list | tuple) and self.column and None not in self.column:
            object.__setattr__(self, "column", tuple(self.column) if self.column[1:] else self.column[0])
        for column in self.columns:
            _require_text("column", column)
        if len({column.rpartition(EACH)[0] for column in self.columns if column}) > 1:
            raise UsageError(f"columns that are joined must step into the same lists, and {self.columns} do not")

    def _check_fields(self) -> None:
        names = [name.strip() for name in self.keep.split(",")] if isinstance(self.keep, str) else self.keep
        if not isinstance(names, list | tuple | None):
            raise UsageError(f"keep must be a list of the names of columns, not {names!r}")
        for name in names or ():
            _require_text("each name to keep", name or "")
            if not parse_path(name):
                raise UsageError(f"{name!r} is not the name of a column to keep")
        object.__setattr__(self, "keep", tuple(dict.fromkeys(names or ())) or None)
        _require_text("where", self.where)
        if self.where:
            parse_condition(self.where)

    @property
    def selects(self) -> bool:
        """Whether any fields are read beside the text."""
        return bool(self.keep or self.where)

    @property
    def library_bytes(self) -> int:
        return ARROW_BYTES * self.selects + DUCKDB_BYTES * bool(self.where)

    def process_bytes(self, *, has_tables: bool = False, has_cells: bool = False) -> int:
        """What a process takes to convert rows, which may be in Arrow tables or in CSV. 0 if kernels read them."""
        names = (*self.columns, *self.fields)
        if not (has_cells or self.convert or self.columns[1:] or any(EACH in name for name in names if name)):
            return 0
        return PYTHON_BYTES + max(self.library_bytes, ARROW_BYTES * has_tables)

    @property
    def fields(self) -> tuple[str, ...]:
        """The columns that `keep` and `where` name."""
        return tuple(dict.fromkeys([*(self.keep or ()), *(parse_condition(self.where).columns if self.where else ())]))

    @property
    def columns(self) -> tuple[Any, ...]:
        """The name of each column to read, or just None if the column is to be found."""
        return self.column if isinstance(self.column, tuple) and self.column[1:] else (self.column,)

    @property
    def chosen(self) -> dict[str, Any]:
        """Those not at their defaults. Fingerprints hold these, so that a new option changes no older one."""
        given = (each for each in fields(ReadOptions) if each.name != "convert")
        return {each.name: value for each in given if (value := getattr(self, each.name)) != each.default}

    def converted(self, row: Any) -> bytes:
        """A row that could not be read may stand here as its `BadRow`."""
        if self.convert is None:
            return b""
        try:
            if isinstance(row, BadRow):
                raise row
            return self.convert(row, self.columns if self.column else ())
        except BadRow as bad:
            if not self.skips:
                raise
            return self.convert.skip(bad)

    def converted_columns(self, names: Sequence[str]) -> list[str]:
        """Those of a table's columns that `convert` may read; or all, if they hold no conversation, for its error."""
        given = {column if column in names else column.partition(".")[0] for column in self.columns if column}
        wanted = {*(self.convert.columns if self.convert else ()), *given}
        has_conversation = given <= set(names) if given else not set(names).isdisjoint(CONVERSATION_COLUMNS)
        return [name for name in names if name in wanted or not has_conversation]

    @property
    def replaces(self) -> bool:
        return self.on_error == "replace"

    @property
    def errors(self) -> str:
        """The error handler for a value's codec."""
        return MARK_INVALID if self.replaces else "strict"

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def skip_rest(self, problem: str, remedy: str = "fetch it again") -> None:
        """Gives up on the rest of a file: with an error, or with a message if bad rows are skipped."""
        if not self.skips:
            raise TokenmillError(f"{problem}; {remedy}, or pass --on-error skip to leave out the rest") from None
        progress.note(f"{problem}; the rest of it counts as one skipped row")


@dataclass(frozen=True)
class ReadState(ReadOptions):
    """The options while one file or object is read, with the job's `memory`, and what has been guessed so far."""

    memory: int | None = None
    guesses: dict[tuple[str, str], str] = field(default_factory=dict, compare=False)  # A message for each, or "".
    # Told of the text column of each file of rows: the name if it was guessed, else "". It may refuse the file.
    on_column: Callable[[str, str], None] | None = field(default=None, compare=False)
    # Set while a part of a file is read. It fails if too many rows of the whole file lack their text.
    check_whole_file: Callable[[], None] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, options: ReadOptions, memory: int | None = None) -> "ReadState":
        return cls(**options.chosen, convert=options.convert, memory=memory)

    def guess(self, what: str, value: str, message: str = "") -> None:
        """Records a guess for the summary. A job says each guess's message once."""
        self.guesses[what, value] = message

    def remark(self, message: str) -> None:
        """Has the job say something once, however many files give cause."""
        self.guesses["", message] = message

    def fits(self, size: int) -> bool:
        """Whether a long row may take `size` bytes. The job's other processes give way to it."""
        make_room(size)
        return self.memory is None or PROCESS_BYTES + size <= self.memory

    def require_room(self, size: int, problem: object, other_remedy: str = "") -> None:
        """Refuses what would not fit in memory. No such row is skipped, or the budget would change the result."""
        if not self.fits(size):
            needed = f"{-(-(PROCESS_BYTES + size) // (100 * MIB))}00M"
            raise TokenmillError(f"{problem}; give --memory {needed} or more{other_remedy}") from None


def _require_text(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value and value.encode(errors="ignore").decode() == value):
        raise UsageError(f"{name} must be a non-empty string of valid Unicode, not {value!r}")


class BadRow(Exception):
    """Why one row cannot be read. Whoever catches it knows where the row is, and whether to skip it."""

    def __init__(
        self, cause: str, remedy: str = "fix it", *, replaceable: bool = False, kind: str = "malformed"
    ) -> None:
        self.cause, self.kind = cause, kind  # Skipped conversations are counted by `kind`.
        self.remedy = f"{remedy}, pass --on-error replace to keep the rest of the text" if replaceable else remedy

    def at(self, place: object) -> TokenmillError:
        return TokenmillError(f"{place}: {self.cause}; {self.remedy}, or pass --on-error skip to leave it out")

    @classmethod
    def undecodable(cls, byte: int, encoding: str | None = None) -> "BadRow":
        """`encoding` is the one that a text file was read in. Values of tables and iterables have none to choose."""
        cause = f"invalid UTF-8 (byte 0x{byte:02X})" if encoding in (None, "utf-8") else f"invalid {encoding}"
        remedy = "name the file's encoding with --encoding (such as cp1252)" if encoding else "fix it"
        return cls(cause, remedy, replaceable=True)
