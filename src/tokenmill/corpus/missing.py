"""Stops a job in which many rows have their text in another column, and so would be lost as empty."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenmill import progress
from tokenmill.corpus.columns import columns_of, is_null, value_at
from tokenmill.corpus.options import EACH, ColumnPath, ReadState, spelled
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import Batch

MAX_MISSING_SHARE = 0.1

_TEXT_LIKE = re.compile(r"(text|content|body)s?$", re.IGNORECASE)


def named_like_text(paths: Iterable[ColumnPath]) -> list[ColumnPath]:
    return [path for path in paths if _TEXT_LIKE.search(spelled(path).removesuffix(EACH))]


class MissingText:
    """Counts the rows of one file or table that lack the text. Threads may share it.

    A row lacks the text if the column is absent or null while another column has a string. An empty string is
    a value, as in the blank lines of WikiText, unless a column with a name such as `raw_content` is filled.
    """

    def __init__(self, place: str, paths: list[ColumnPath], options: ReadState) -> None:
        self._place, self._paths, self._options = place, paths, options
        self._others: Counter[ColumnPath] = Counter()  # The text that those rows have in each other column.
        self._rows = self._missing = 0
        self._unfinished = 1  # The reader, and each batch that it has put off.
        self._lock = threading.Lock()

    def add_empty_row(self, row: Mapping[Any, Any]) -> None:
        """Looks at a row that gave no text."""
        if self._options.skips:
            return
        others = {path: size for path, size in columns_of([row]).items() if size > 1 and path not in self._paths}
        starts = (path[: path.index(EACH)] if EACH in path else path for path in self._paths)
        if not all(is_null(value_at(row, path, spelled(path))) for path in starts):
            others = {path: others[path] for path in named_like_text(others)}
        self.add_missing(1, others)

    def add_missing(self, rows: int, others: Mapping[ColumnPath, int]) -> None:
        if rows and others:
            with self._lock:
                self._missing += rows
                self._others.update(others)

    @property
    def findings(self) -> tuple[int, Mapping[ColumnPath, int]]:
        """For `add_missing` of another."""
        return self._missing, self._others

    def defer(self, parse: Callable[[], Batch]) -> Callable[[], Batch]:
        """`parse`, made to count its rows. Whoever finishes last, a batch or the reader, judges the whole."""
        with self._lock:
            self._unfinished += 1

        def parse_and_count() -> Batch:
            batch = parse()
            self.finish(batch.rows_read)
            return batch

        return parse_and_count

    def finish(self, rows: int) -> None:
        """The reader calls it once, with the number of all rows that it did not `defer`."""
        with self._lock:
            self._rows, self._unfinished = self._rows + rows, self._unfinished - 1
            if self._unfinished or self._options.skips or self._missing <= MAX_MISSING_SHARE * self._rows:
                return
        if not self._options.check_whole_file:
            raise self._error()
        self._options.check_whole_file()  # A file that passes the share has a part that does, so none is missed.

    def _error(self) -> TokenmillError:
        read = [spelled(path) for path in self._paths]
        other = spelled(max(sorted(named_like_text(self._others) or self._others), key=self._others.__getitem__))[:60]
        can_join = self._missing < self._rows and not any(EACH in name for name in (*read, other))
        flags = " ".join(f"--column {name!r}" for name in [*read * can_join, other])
        rows = f"{self._missing:,} of {progress.format_count(self._rows, 'row')}"
        return TokenmillError(
            f"{self._place}: there is nothing in {' or '.join(map(repr, read))} for {rows}; "
            f"if their text is in {other!r}, pass {flags}, or else pass --on-error skip to leave such rows empty"
        )
