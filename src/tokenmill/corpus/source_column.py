"""Holds the files of one folder, glob or archive to one text column.

Each file finds its own column. `text` in one file and `content` in the next agree, but a column that had to be guessed
must be the same in all. Otherwise Dolma's `attributes/`, whose only string column is `id`, would be stored as text.
"""

from dataclasses import dataclass

from tokenmill.errors import TokenmillError

NAMED = ""  # Stands for a column that was asked for, or that is named as text columns are.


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
