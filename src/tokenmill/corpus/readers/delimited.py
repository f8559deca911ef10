"""CSV and TSV. Python's `csv` parses them: PyArrow's reader lets stray and unclosed quotes pass without a word."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.columns import JOINT, refuse_duplicate_columns
from tokenmill.corpus.content import Content
from tokenmill.corpus.options import BadRow, ColumnPath, ReadState
from tokenmill.corpus.readers.delimited_layout import Layout, find_layout
from tokenmill.corpus.readers.rows import RowReader
from tokenmill.corpus.records import Position
from tokenmill.corpus.streams import HEAD_BYTES, Stream
from tokenmill.errors import TokenmillError
from tokenmill.execution.reservations import current_reservation

MAX_FIELD = 2**31 - 1
ROW_COST = 12  # The memory that parsing takes for each byte of a row.
LINE_BYTES = 96  # And for each of its lines.
EVIDENCE_CHARACTERS = 1 << 20  # How far ahead a TSV is read to tell how it quotes.


def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    stream, position, options = content.stream, content.position, content.options
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    head = stream.peek().decode(errors="surrogateescape")
    if not head.strip():
        return
    layout = find_layout(head, position.file, options)
    rows = _Rows(stream, layout, position, options)
    yield from rows.chunks(rows.parse(), batch_bytes)
    rows.missing.finish(rows.rows)


class _Rows(RowReader):
    """The rows below the header, as lists of cells. A row's number is that of its first line.

    Many TSV files are just fields joined by tabs, whatever quotes the fields hold. So unless `--quotes` says, the first
    row whose text depends on it decides for the whole file.
    """

    has_cells = True

    def __init__(self, stream: Stream, layout: Layout, position: Position, options: ReadState) -> None:
        known: list[ColumnPath] = [(name.strip(),) for name in layout.header]
        paths = [] if options.convert else [known[at] for at in layout.columns]
        super().__init__(position.file.name, options, paths, [path for path in known if path[0]])
        refuse_duplicate_columns([name for (name,) in known], [(name,) for name in options.fields], self.name)
        self._layout, self._position, self.rows = layout, position, 0
        self._fields = {name: at for at, (name,) in enumerate(known) if name in options.fields}
        self._quotes = layout.quotes
        self._doubted = 0  # The line at which CSV quoting was chosen, if it could have been read without.
        self._number = layout.first_line + 1
        self._taken: list[str] = []  # The lines of the current row.
        self._returned: deque[str] = deque()
        utf8 = io.BufferedReader(Stream.of(self._within_budget(stream)))
        self._lines = islice(io.TextIOWrapper(utf8, "utf-8", "surrogateescape", newline=""), layout.first_line, None)

    def parse(self) -> Iterator[tuple[int, list[str] | BadRow]]:
        reader = self._reader(self._feed())
        while True:
            if self._quotes is None:
                self._returned.appendleft(line := self._returned.popleft() if self._returned else next(self._lines, ""))
                if '"' in line and self._decide(line):
                    reader = self._reader(self._feed())
            try:
                try:
                    row = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:  # A stray quote may have swallowed good rows: read those again.
                    self._returned.extendleft(reversed(self._taken[1:]))
                    del self._taken[1:]
                    reader = self._reader(self._feed())
                    raise self._misquoted(self._taken[0], error) from None
                if len(self._taken) > 1 or not self._is_blank(self._taken[0]):
                    self.rows += 1
                    yield self._number, row if self._fits(row) else self._misfit(row)
            except BadRow as bad:
                yield self._number, bad
            self._number += len(self._taken)
            self._taken.clear()

    def locate(self, number: int) -> str:
        return f"{self.name}, line {number:,}"

    @property
    def _place(self) -> str:
        return self.locate(self._number)

    def _within_budget(self, stream: Stream) -> Iterator[bytes]:
        """The stream in pieces, until one row has taken more of them than memory has room for."""
        number = size = quotes = 0
        while piece := stream.read(HEAD_BYTES):
            number, size = self._number, (size if number == self._number else 0) + len(piece)
            quotes += int(np.count_nonzero(np.frombuffer(piece, np.uint8) == ord('"')))
            if not self.options.fits(cost := ROW_COST * size + LINE_BYTES * len(self._taken)):
                cost += self._cost_of_rest(stream, quotes) + (ROW_COST + LINE_BYTES) * HEAD_BYTES  # And of this piece.
                problem = "a quoted field is never closed, or the row is too long for the memory allowed"
                remedy = ", close the quote, or pass --quotes none if quotes are ordinary text"
                self.options.require_room(cost, f"{self._place}: {problem}", remedy)
            current_reservation(self.options.memory).wait_if_large(cost)
            yield piece

    def _cost_of_rest(self, stream: Stream, quotes: int) -> int:
        """Reads on to the end of the row: the first line that ends after an even number of the file's `quotes`."""
        cost, lines = 0, io.BufferedReader(stream)
        while cost < MAX_FIELD * ROW_COST and (line := lines.readline(HEAD_BYTES)):
            cost, quotes = cost + ROW_COST * len(line) + LINE_BYTES, quotes + line.count(b'"')
            if line.endswith(b"\n") and (quotes % 2 == 0 or self._quotes == "none"):
                break
        return cost + ROW_COST * HEAD_BYTES

    def _feed(self) -> Iterator[str]:
        taken, returned, lines = self._taken, self._returned, self._lines
        while line := returned.popleft() if returned else next(lines, ""):
            taken.append(line)
            yield line

    def _reader(self, lines: Any, quotes: str | None = None) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if (quotes or self._quotes) == "csv" else csv.QUOTE_NONE
        layout = self._layout
        return csv.reader(
            lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, quoting=quoting, strict=True
        )

    def _is_blank(self, line: str) -> bool:
        return not line.replace(self._layout.delimiter, "").strip()

    def _fits(self, row: list[str]) -> bool:
        """Empty fields at the end of a row or of the header do not matter."""
        header = self._layout.header
        return len(row) == len(header) or not ("".join(row[len(header) :]) or "".join(header[len(row) :]).strip())

    def _fits_unquoted(self, line: str) -> bool:
        return self._is_blank(line) or self._fits(line.rstrip("\r\n").split(self._layout.delimiter))

    def _decide(self, line: str) -> bool:
        """Chooses the quoting if the two readings of `line` differ, by which fits the lines ahead. Says if it did."""
        unquoted = next(self._reader([line], "none"))
        quoted, error = self._quoted_rows([line])
        is_alike = not error and len(quoted[0]) == len(unquoted)
        read = (*self._layout.columns, *self._fields.values())
        if is_alike and all(quoted[0][at : at + 1] == unquoted[at : at + 1] for at in read):
            return False
        size = sum(map(len, self._returned))
        while size < EVIDENCE_CHARACTERS and (more := next(self._lines, "")):
            self._returned.append(more)
            size += len(more)
        lines, is_one_column = list(self._returned), len(self._layout.header) == 1
        rows, error = self._quoted_rows(lines)
        if "end of data" in error and size >= EVIDENCE_CHARACTERS and (rows or is_one_column):
            error = ""  # The look ahead ends inside a row.
        fits_unquoted = all(map(self._fits_unquoted, lines))
        fits_quoted = not error and all(self._fits(row) for row in rows if "".join(row).strip())
        if fits_unquoted and fits_quoted and not is_one_column and len(rows) < len(lines) and _swallows(rows):
            raise TokenmillError(
                f"{self._place}: from here on, quotes may be ordinary text or may enclose several lines, and both "
                "readings fit; pass --quotes none or --quotes csv"
            )
        first_fits = bool(rows) and self._fits(rows[0])
        is_quoted = fits_quoted or (not fits_unquoted and (first_fits or not self._fits_unquoted(line)))
        self._quotes = "csv" if is_quoted else "none"
        self._doubted = (
            self._number if is_quoted and (fits_unquoted or not fits_quoted) and self._fits_unquoted(line) else 0
        )
        message = f"quotes round a field, as on line {self._number:,}, are removed; to keep them, pass --quotes none"
        self.options.guess("quotes", self._quotes, message if self._doubted else "")
        return True

    def _quoted_rows(self, lines: list[str]) -> tuple[list[list[str]], str]:
        """The rows of some lines under CSV's quoting, as far as they parse, and the error that stopped them."""
        rows: list[list[str]] = []
        try:
            rows.extend(self._reader(lines, "csv"))
        except csv.Error as error:
            return rows, str(error)
        return rows, ""

    def _misquoted(self, line: str, error: csv.Error) -> Exception:
        if self._doubted and self._fits_unquoted(line):
            return TokenmillError(
                f"{self._place}: quotes are ordinary text here, but were removed from line {self._doubted:,} on; "
                "pass --quotes none or --quotes csv"
            )
        remedy = 'write a quote inside quotes as "", pass --quotes none if quotes are ordinary text'
        if "end of data" in str(error):
            return BadRow("a quoted field is never closed, so the file may be cut off", remedy)
        return BadRow("a quoted field has a stray quote in it or text after it", remedy)

    def _misfit(self, row: list[str]) -> BadRow:
        layout = self._layout
        if row[0].startswith("```"):
            return BadRow("this is a code fence, not a row", "remove it")
        remedy = f"put quotes round fields that hold {layout.delimiter!r} or a line end"
        remedy += " and pass --quotes csv" if self._quotes == "none" else ""
        first = "first row" if self.options.no_header else "header"
        return BadRow(f"the row has {len(row):,} fields where the {first} has {len(layout.header):,}", remedy)

    def documents_in(self, row: list[str] | BadRow) -> tuple[bytes]:
        if isinstance(row, BadRow):
            raise row
        errors = "surrogateescape" if self.options.replaces else "strict"
        try:
            if self.options.convert:
                "".join(row).encode()  # Fails at a byte that was not UTF-8.
                return (self.options.converted(dict(zip(map(str.strip, self._layout.header), row, strict=False))),)
            return (JOINT.join([row[at].encode(errors=errors) for at in self._layout.columns if row[at]]),)
        except UnicodeEncodeError as error:
            raise BadRow.undecodable(ord(error.object[error.start]) & 0xFF, self._position.encoding) from None

    def as_mapping(self, row: list[str]) -> dict[str, Any]:
        """An empty field is CSV's null."""
        return {name: row[at] or None for name, at in self._fields.items()}

    def count_empty(self, row: list[str]) -> None:
        cells = zip(map(str.strip, self._layout.header), row, strict=False)
        self.missing.add_empty_row({name: cell for name, cell in cells if any(map(str.isalpha, cell))})


def _swallows(rows: list[list[str]]) -> bool:
    """Whether a quoted field holds what could be other rows."""
    return any("\t" in cell and ("\n" in cell or "\r" in cell) for row in rows for cell in row)
