"""CSV and TSV. Python's `csv` parses them: PyArrow's reader lets stray and unclosed quotes pass without a word."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice

import numpy as np

from tokenmill.corpus.chunks import ROW_BYTES, AnyChunk
from tokenmill.corpus.content import Content
from tokenmill.corpus.options import BadRow
from tokenmill.corpus.readers.delimited_layout import DELIMITERS, Layout, find_layout
from tokenmill.corpus.readers.delimited_rows import MAX_FIELD, QUOTING, Block, CellRows, allow_long_fields, find_rows
from tokenmill.corpus.streams import END, HEAD_BYTES, Stream
from tokenmill.errors import TokenmillError
from tokenmill.execution.reservations import current_reservation
from tokenmill.jit.kernels import uses
from tokenmill.types import Int64s

ROW_COST = 12  # The memory that parsing takes for each byte of a row.
LINE_BYTES = 96  # And for each of its lines.
EVIDENCE_CHARACTERS = 1 << 20  # How far ahead a TSV is read to tell how it quotes.


@uses(find_rows)
def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    stream, position, options = content.stream, content.position, content.options
    allow_long_fields()
    head = stream.peek().decode(errors="surrogateescape")
    if not head.strip():
        return
    layout = find_layout(head, position.file, options)
    yield from _Parser(stream, layout, CellRows(layout, position, options)).chunks(batch_bytes)


class _Parser:
    """Cuts well-formed rows into blocks. From a row that is not, or is longer than a batch, it parses a few itself.

    Many TSV files are just fields joined by tabs, whatever quotes the fields hold. So unless `--quotes` says, the first
    row whose text depends on it decides for the whole file.
    """

    def __init__(self, stream: Stream, layout: Layout, rows: CellRows) -> None:
        self._stream, self._layout, self._rows, self.options = stream, layout, rows, rows.options
        self._quotes = layout.quotes
        self._doubted = 0  # The line at which CSV quoting was chosen, if it could have been read without.
        self._number = layout.first_line + 1
        self._parsed = 0  # The rows that were in no block.
        self._taken: list[str] = []  # The lines of the current row.
        self._returned: deque[str] = deque()
        self._lines: Iterator[str] = iter(())
        self._is_reading_lines = False

    def chunks(self, batch_bytes: int) -> Iterator[AnyChunk]:
        with self._reading_lines():
            deque(islice(self._lines, self._layout.first_line), 0)
        can_cut = self._layout.delimiter in DELIMITERS["csv"]
        scratch = np.empty((2, batch_bytes // ROW_BYTES + 1), np.int64)  # Its length bounds the rows of a batch.
        while self._stream.peek(1):
            if can_cut and (blocks := self._cut_blocks(batch_bytes, *scratch)):
                yield from blocks
            else:
                with self._reading_lines():
                    yield from self._rows.chunks(self._parse(batch_bytes // 8 if can_cut else END), batch_bytes)
        self._rows.missing.finish(self._parsed)

    def _cut_blocks(self, batch_bytes: int, ends: Int64s, lines: Int64s) -> list[AnyChunk]:
        raw, size = self._stream.take(batch_bytes)
        dialect = ord(self._layout.delimiter), self._layout.spaced, QUOTING.index(self._quotes)
        count, begin, first = find_rows(raw, size, *dialect, ends, lines), 0, self._number
        blocks: list[AnyChunk] = []
        for _, stop, weight in self._rows.find_blocks(ends[:count], batch_bytes):
            blocks.append(self._rows.defer(Block(raw[begin : ends[stop - 1]], self._number, self._quotes), weight))
            begin, self._number = int(ends[stop - 1]), first + int(lines[stop - 1])
        self._stream.put_back(raw[begin:size])
        return blocks

    @contextmanager
    def _reading_lines(self) -> Iterator[None]:
        """Afterwards, what was read ahead goes back into the stream."""
        utf8, self._is_reading_lines = io.BufferedReader(Stream.of(self._within_budget(self._stream))), True
        self._lines = io.TextIOWrapper(utf8, "utf-8", "surrogateescape", newline="")
        yield
        self._is_reading_lines = False
        ahead = "".join([*self._returned, *self._lines]).encode(errors="surrogateescape")
        self._returned.clear()
        self._stream.put_back(np.frombuffer(ahead, np.uint8))

    def _parse(self, characters: int) -> Iterator[tuple[int, list[str] | BadRow]]:
        """Parses rows until they have taken more than so many `characters`."""
        reader = self._rows.reader(self._feed(), self._quotes)
        while characters >= 0:
            if self._quotes is None:
                self._returned.appendleft(line := self._returned.popleft() if self._returned else next(self._lines, ""))
                if '"' in line and self._decide(line):
                    reader = self._rows.reader(self._feed(), self._quotes)
            try:
                try:
                    row = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:  # A stray quote may have swallowed good rows: read those again.
                    self._returned.extendleft(reversed(self._taken[1:]))
                    del self._taken[1:]
                    reader = self._rows.reader(self._feed(), self._quotes)
                    raise self._misquoted(self._taken[0], error) from None
                if len(self._taken) > 1 or not self._rows.is_blank(self._taken[0]):
                    self._parsed += 1
                    yield self._number, row if self._rows.fits(row) else self._rows.misfit(row, self._quotes)
            except BadRow as bad:
                yield self._number, bad
            self._number += len(self._taken)
            characters -= sum(map(len, self._taken))
            self._taken.clear()

    @property
    def _place(self) -> str:
        return self._rows.locate(self._number)

    def _within_budget(self, stream: Stream) -> Iterator[bytes]:
        """The stream in pieces, until one row has taken more of them than memory has room for."""
        number = size = quotes = 0
        while self._is_reading_lines and (piece := stream.read(HEAD_BYTES)):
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

    def _fits_unquoted(self, line: str) -> bool:
        return self._rows.is_blank(line) or self._rows.fits(line.rstrip("\r\n").split(self._layout.delimiter))

    def _decide(self, line: str) -> bool:
        """Chooses the quoting if the two readings of `line` differ, by which fits the lines ahead. Says if it did."""
        unquoted = next(self._rows.reader([line], "none"))
        quoted, error = self._quoted_rows([line])
        is_alike = not error and len(quoted[0]) == len(unquoted)
        read = (*self._layout.columns, *self._rows.fields.values())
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
        fits_quoted = not error and all(self._rows.fits(row) for row in rows if "".join(row).strip())
        if fits_unquoted and fits_quoted and not is_one_column and len(rows) < len(lines) and _swallows(rows):
            raise TokenmillError(
                f"{self._place}: from here on, quotes may be ordinary text or may enclose several lines, and both "
                "readings fit; pass --quotes none or --quotes csv"
            )
        first_fits = bool(rows) and self._rows.fits(rows[0])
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
            rows.extend(self._rows.reader(lines, "csv"))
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


def _swallows(rows: list[list[str]]) -> bool:
    """Whether a quoted field holds what could be other rows."""
    return any("\t" in cell and ("\n" in cell or "\r" in cell) for row in rows for cell in row)
