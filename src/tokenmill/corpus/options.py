"""The options that say how a corpus is read, and what becomes of a row that cannot be."""

import codecs
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError, require_choice


class Reading(TypedDict, total=False):
    """The keywords of `Corpus`, which every function that takes a corpus takes too."""

    column: str | None
    documents: str | None
    separator: str | None
    encoding: str | None
    on_error: str


@dataclass(frozen=True)
class ReadOptions:
    """`Reading`, checked."""

    column: str | None = None
    documents: str | None = None
    separator: str | None = None
    encoding: str | None = None
    on_error: str = "fail"

    def __post_init__(self) -> None:
        require_choice("on_error", self.on_error, ("fail", "skip"))
        if self.documents is not None:
            require_choice("documents", self.documents, ("file", "line"))
        if self.documents is not None and self.separator is not None:
            raise UsageError("documents and separator both say how to cut a text file; give only one")
        for name in ("column", "separator", "encoding"):
            _require_text(name, getattr(self, name))
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
            except (LookupError, ValueError):
                raise UsageError(f"encoding {self.encoding!r} is unknown; try utf-8, utf-16 or cp1252") from None

    @property
    def chosen(self) -> dict[str, Any]:
        """Those not at their defaults. Fingerprints hold these, so that a new option changes no older one."""
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"

    def skip_rest(self, problem: str, remedy: str = "fetch it again") -> None:
        """Gives up on the rest of a file: with an error, or with a message if bad rows are skipped."""
        if not self.skips:
            raise TokenmillError(f"{problem}; {remedy}, or pass --on-error skip to leave out the rest") from None
        progress.note(f"{problem}; the rest of it counts as one skipped row")


def _require_text(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value and value.encode(errors="ignore").decode() == value):
        raise UsageError(f"{name} must be a non-empty string of valid Unicode, not {value!r}")


class BadRow(Exception):
    """Why one row cannot be read. Whoever catches it knows where the row is, and whether to skip it."""

    def __init__(self, cause: str, remedy: str = "fix it") -> None:
        self.cause, self.remedy = cause, remedy

    def at(self, place: object) -> TokenmillError:
        return TokenmillError(f"{place}: {self.cause}; {self.remedy}, or pass --on-error skip to leave it out")

    @classmethod
    def not_text(cls, kind: str) -> "BadRow":
        return cls(f"the value is not text but {kind}", "name another column with --column")

    @classmethod
    def undecodable(cls, byte: int, encoding: str | None = None) -> "BadRow":
        """`encoding` is the one that a text file was read in. Values of tables and iterables have none to choose."""
        cause = f"invalid UTF-8 (byte 0x{byte:02X})" if encoding in (None, "utf-8") else f"invalid {encoding}"
        return cls(cause, "name the file's encoding with --encoding (such as cp1252)" if encoding else "fix it")
