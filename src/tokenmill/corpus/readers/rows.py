"""Makes batches of rows that are Python values. Each reader that has no kernel for a job hands its rows to this one.

A reader cuts its input into *blocks*: runs of whole rows, not parsed yet. Any thread or process can convert one.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from tokenmill import progress
from tokenmill.corpus import columns
from tokenmill.corpus.chunks import ROW_BYTES, AnyChunk, Deferred, batches_of
from tokenmill.corpus.missing import MissingText
from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadState, parse_path, spelled
from tokenmill.corpus.report import parse_all
from tokenmill.execution.processes import is_serving, run_python
from tokenmill.text.batch import Batch
from tokenmill.types import Array, Int64s

if TYPE_CHECKING:
    from tokenmill.corpus.readers.fields import Selector

GROUP_DOCUMENTS = 1 << 13  # Those that `--where` judges at once,
GROUP_CONVERSATIONS = 256  # or these, whose size is not known until they are converted.


class Waiting(NamedTuple):
    """A document that has not been judged yet."""

    number: Any  # Of its row, for `locate`.
    text: bytes | BadRow | None  # None for a conversation, which is converted only if it passes.
    values: list[Any] | None  # Of the fields. None if they cannot be read.
    row: Any  # If it may be needed.


class RowReader:
    """Reads the rows of one file or object. A row that could not be parsed stands among them as its `BadRow`.

    `paths` lead to the text, and `known` are columns that the rows have. A subclass may have rows of another form.
    """

    has_cells = False  # Whether every value is a string, though it may spell a number.
    local: tuple[str, ...] = ("missing", "selector", "_portable")  # The attributes that stay out of a portable copy.

    def __init__(
        self, name: str, options: ReadState, paths: Sequence[ColumnPath], known: Iterable[ColumnPath] = ()
    ) -> None:
        self.name, self.options, self.paths, self.known = name, options, list(paths), known
        self.missing = MissingText(name, self.paths, options)

    def locate(self, number: Any) -> object:
        return f"{self.name}, row {number + 1:,}"

    def as_mapping(self, row: Any) -> Any:
        """The row with its fields under their names."""
        return row

    def documents_in(self, row: Any) -> Sequence[bytes]:
        """May raise `BadRow`."""
        if self.options.convert:
            return (self.options.converted(row),)
        if isinstance(row, BadRow):
            raise row
        if isinstance(row, Mapping):
            return columns.documents_in(row, self.paths, self.options)
        return (columns.text_of(row, self.options),)

    def count_empty(self, row: Any) -> None:
        if isinstance(row := self.as_mapping(row), Mapping):
            self.missing.add_empty_row(row)

    @cached_property
    def selector(self) -> "Selector":
        from tokenmill.corpus.readers.fields import Selector

        return Selector(self.name, self.options, map(spelled, self.known), self.has_cells)

    def weigh(self, size: Any, rows: Any) -> Any:
        """About the most bytes in the batch of so many `rows`, which take `size` bytes now. Takes arrays too."""
        per_byte, per_row = self.options.convert.growth if self.options.convert else (1, 0)
        return per_byte * size + (per_row + ROW_BYTES) * rows

    def find_blocks(self, ends: Int64s, batch_bytes: int) -> Iterator[tuple[int, int, int]]:
        """Shares out the rows that stop at `ends` evenly. Gives each block's first row, its stop, and its weight."""
        weights: Array = self.weigh(np.append(0, ends), np.arange(len(ends) + 1))
        count = max(round(weights[-1] / batch_bytes), 1)
        cuts = np.unique(np.append(weights.searchsorted(np.arange(count) * (weights[-1] / count)), len(ends)))
        return zip(cuts[:-1].tolist(), cuts[1:].tolist(), np.diff(weights[cuts]).astype(int).tolist(), strict=True)

    def chunks_in(self, block: Any) -> Iterator[AnyChunk]:
        """Converts a block, with `whole_chunks`."""
        raise NotImplementedError

    def whole_chunks(self, rows: Iterable[tuple[Any, Any]], table: Any = None, first: int = 0) -> Iterator[AnyChunk]:
        return self.chunks(rows, sys.maxsize, table, first)

    def defer(self, block: Any, size: int) -> Deferred:
        """The chunk of a block that weighs `size`, whose rows count towards those that may lack their text."""
        return Deferred(self.missing.defer(partial(self.parse_block, block, size)), size)

    def parse_block(self, block: Any, size: int) -> Batch:
        batch, missing, replaced_in = run_python(partial(_convert_block, self._portable, block), size, self.name)
        self.missing.add_missing(*missing)
        if replaced_in:
            self.selector.note_replacement(replaced_in)
        return batch

    @cached_property
    def _portable(self) -> Self:
        """A copy that pickles, and shares nothing that changes."""
        other = copy(self)
        for name in self.local:
            vars(other).pop(name, None)
        other.options = ReadState.of(self.options, self.options.memory)
        return other

    def chunks(
        self, rows: Iterable[tuple[Any, Any]], batch_bytes: int, table: Any = None, first: int = 0
    ) -> Iterator[AnyChunk]:
        """Each row comes after its number. If they are those of an Arrow `table`, from `first`, it gives the fields."""
        whole = bool(self.options.convert)
        if not self.options.selects:
            yield from batches_of(self.convert(rows), batch_bytes, whole=whole)
            return
        names, selector = self.options.fields, self.selector
        in_lists = [name for name in names if self.paths and columns.shared_steps(parse_path(name), self.paths[0])]
        of_values = names if table is None else in_lists
        waiting = (each for number, row in rows for each in self.take_apart(number, row, of_values, table is not None))
        for group in _groups(waiting, GROUP_CONVERSATIONS if whole else GROUP_DOCUMENTS, batch_bytes):
            found = {
                name: selector.column_of_values(name, [each.values[at] if each.values else None for each in group])
                for at, name in enumerate(of_values)
            }
            for name in (name for name in names if name not in of_values):
                found[name] = selector.column_of_table(name, table, np.array([each.number for each in group]) - first)
            unreadable = [at for at, each in enumerate(group) if each.values is None]
            selection = selector.select(found, len(group), unreadable)
            passed = (self.settle(group[at]) for at in np.flatnonzero(selection.passed).tolist())
            yield from selection.attach(batches_of(passed, batch_bytes, whole=whole))

    def refuse(self, bad: BadRow, number: Any) -> None:
        """Raises, unless bad rows are skipped."""
        if not self.options.skips:  # The job's own process finds the place, which may take reading the file again.
            raise bad if is_serving() else bad.at(self.locate(number)) from None

    def convert(self, rows: Iterable[tuple[Any, Any]]) -> Iterator[bytes | None]:
        """Yields None for each row that is skipped."""
        for number, row in rows:
            try:
                documents = self.documents_in(row)
            except BadRow as bad:
                self.refuse(bad, number)
                yield None
                continue
            if not any(documents) and not self.options.convert:
                self.count_empty(row)
            yield from documents

    def take_apart(self, number: Any, row: Any, names: Sequence[str], has_table: bool = False) -> Iterator[Waiting]:
        """A bad row that the condition rejects is no error, so its fault waits too."""
        if isinstance(row, BadRow) and not has_table:
            yield Waiting(number, None if self.options.convert else row, None, row)
            return
        texts: Sequence[bytes | BadRow | None]
        try:
            texts = [None] if self.options.convert else self.documents_in(row)
        except BadRow as bad:
            if self.paths and EACH in self.paths[0]:  # Its documents cannot be told apart.
                yield Waiting(number, bad, None, None)
                return
            texts = [bad]
        mapping, selector = self.as_mapping(row), self.selector
        is_mapping = isinstance(mapping, Mapping)
        if is_mapping and not selector.known:
            selector.known = tuple(map(spelled, columns.columns_of([mapping])))
        every = columns.fields_in(mapping, names, self.paths[0] if is_mapping and self.paths else ())
        needed = None if any(texts) else row
        for text, values in zip(texts, every, strict=True):
            yield Waiting(number, text, list(map(selector.copy_value, names, values)), needed)
            needed = None

    def settle(self, waiting: Waiting) -> bytes | None:
        """The text of a document that passed, or None if it is skipped."""
        number, text, _, row = waiting
        if isinstance(text, BadRow):
            self.refuse(text, number)
            return None
        if text is None:
            return next(self.convert([(number, row)]))
        if row is not None:
            self.count_empty(row)
        return text


def _convert_block(portable: RowReader, block: Any) -> tuple[Batch, tuple[int, Mapping[ColumnPath, int]], str]:
    """Gives the batch, the rows that lack their text, and any field in which characters were replaced."""
    reader = copy(portable)
    reader.missing = MissingText(reader.name, reader.paths, reader.options)
    with progress.quietly(True):
        batch = parse_all(reader.chunks_in(block))
    return batch, reader.missing.findings, reader.selector.replaced_in if reader.options.selects else ""


def _groups(documents: Iterable[Waiting], most: int, batch_bytes: int) -> Iterator[list[Waiting]]:
    group, size = [], 0
    for each in documents:
        group.append(each)
        size += ROW_BYTES + sum(len(at) for at in (each.text, *(each.values or ())) if isinstance(at, str | bytes))
        if size >= batch_bytes or len(group) == most:
            yield group
            group, size = [], 0
    if group:
        yield group
