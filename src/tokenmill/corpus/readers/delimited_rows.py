"""Blocks of well-formed CSV or TSV: a kernel finds where their rows end, and any process can then parse them."""

import csv
import io
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.columns import JOINT, refuse_duplicate_columns
from tokenmill.corpus.options import BadRow, ColumnPath, ReadState
from tokenmill.corpus.readers.delimited_layout import Layout
from tokenmill.corpus.readers.rows import RowReader
from tokenmill.corpus.records import Position
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, clear_lowest, load8, low_bits, lowest_bit, read_ahead
from tokenmill.jit.kernels import inline, kernel
from tokenmill.types import Bytes, Int64s

MAX_FIELD = 2**31 - 1
QUOTING = ("none", "csv", None)  # The kernel takes an index into these.

_NO_QUOTING, _UNDECIDED = 0, 2
_QUOTE, _RETURN, _NEWLINE, _SPACE = b'"\r\n '


@kernel
def find_rows(raw: Bytes, size: int, delimiter: int, spaced: bool, quoting: int, ends: Int64s, lines: Int64s) -> int:
    """Lists where each row of `raw[:size]` stops, and the lines up to there, until `ends` is full. Returns how many.

    It reads quotes as Python's `csv` does, and stops before a row that has text after a closing quote, or that has a
    quoted field while the quoting is undecided. The last byte ends no row, since its meaning may hang on the next.
    """
    count = line = free = 0  # What lies before `free` is the second quote of a pair.
    is_quoted = False
    for position in range(0, size - 1, BLOCK):
        read_ahead(raw, position)
        marks = bytes_equal(raw, position, _NEWLINE) | bytes_equal(raw, position, _RETURN)
        if quoting != _NO_QUOTING:
            marks |= bytes_equal(raw, position, _QUOTE)
        marks &= low_bits(size - 1 - position)
        while marks:
            at = position + lowest_bit(marks)
            marks = clear_lowest(marks)
            byte, following = load8(raw, at), load8(raw, at + 1)
            if at < free or (byte == _RETURN and following == _NEWLINE):
                continue
            if byte != _QUOTE:
                line += 1
                if not is_quoted:
                    ends[count], lines[count] = at + 1, line
                    count += 1
            elif not is_quoted:
                is_quoted = _starts_field(raw, at, delimiter, spaced)
            elif following == _QUOTE:
                free = at + 2
            elif _ends_field(following, delimiter):
                is_quoted = False
            else:
                return count
            if count == len(ends) or (is_quoted and quoting == _UNDECIDED):
                return count
    return count


@inline
def _ends_field(byte: int, delimiter: int) -> bool:
    return (byte == delimiter) | (byte == _NEWLINE) | (byte == _RETURN)


@inline
def _starts_field(raw: Bytes, at: int, delimiter: int, spaced: bool) -> bool:
    while spaced and at > 0 and load8(raw, at - 1) == _SPACE:
        at -= 1
    return at == 0 or _ends_field(load8(raw, at - 1), delimiter)


class Block(NamedTuple):
    raw: Bytes
    line: int  # The number of its first.
    quotes: str | None


class CellRows(RowReader):
    """The rows below the header, as lists of cells. A row's number is that of its first line."""

    has_cells = True

    def __init__(self, layout: Layout, position: Position, options: ReadState) -> None:
        known: list[ColumnPath] = [(name.strip(),) for name in layout.header]
        paths = [] if options.convert else [known[at] for at in layout.columns]
        super().__init__(position.file.name, options, paths, [path for path in known if path[0]])
        refuse_duplicate_columns([name for (name,) in known], [(name,) for name in options.fields], self.name)
        self._layout, self._encoding = layout, position.encoding
        self.fields = {name: at for at, (name,) in enumerate(known) if name in options.fields}

    def locate(self, number: int) -> str:
        return f"{self.name}, line {number:,}"

    def chunks_in(self, block: Block) -> Iterator[AnyChunk]:
        return self.whole_chunks(self._rows(block))

    def _rows(self, block: Block) -> Iterator[tuple[int, list[str] | BadRow]]:
        allow_long_fields()
        lines = io.TextIOWrapper(io.BytesIO(block.raw.data), "utf-8", "surrogateescape", newline="").readlines()
        reader, start = self.reader(lines, block.quotes), 0
        for row in reader:
            if not self.is_blank(lines[start]):  # The first line of a longer row has a quote.
                yield block.line + start, row if self.fits(row) else self.misfit(row, block.quotes)
            start = reader.line_num

    def reader(self, lines: Any, quotes: str | None) -> Any:
        quoting: Any = csv.QUOTE_MINIMAL if quotes == "csv" else csv.QUOTE_NONE
        layout = self._layout
        return csv.reader(
            lines, delimiter=layout.delimiter, skipinitialspace=layout.spaced, quoting=quoting, strict=True
        )

    def is_blank(self, line: str) -> bool:
        return not line.replace(self._layout.delimiter, "").strip()

    def fits(self, row: list[str]) -> bool:
        """Empty fields at the end of a row or of the header do not matter."""
        header = self._layout.header
        return len(row) == len(header) or not ("".join(row[len(header) :]) or "".join(header[len(row) :]).strip())

    def misfit(self, row: list[str], quotes: str | None) -> BadRow:
        layout = self._layout
        if row[0].startswith("```"):
            return BadRow("this is a code fence, not a row", "remove it")
        remedy = f"put quotes round fields that hold {layout.delimiter!r} or a line end"
        remedy += " and pass --quotes csv" if quotes == "none" else ""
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
            raise BadRow.undecodable(ord(error.object[error.start]) & 0xFF, self._encoding) from None

    def as_mapping(self, row: list[str]) -> dict[str, Any]:
        """An empty field is CSV's null."""
        return {name: row[at] or None for name, at in self.fields.items()}

    def count_empty(self, row: list[str]) -> None:
        cells = zip(map(str.strip, self._layout.header), row, strict=False)
        self.missing.add_empty_row({name: cell for name, cell in cells if any(map(str.isalpha, cell))})


def allow_long_fields() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
