"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from tokenmill import progress
from tokenmill.corpus.chunks import batches_of
from tokenmill.corpus.columns import ColumnPath, choose_column, named_column
from tokenmill.corpus.options import BadRow, ReadOptions
from tokenmill.corpus.records import Position
from tokenmill.corpus.streams import HEAD_BYTES, Stream
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import Batch

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # The likeliest first.
MAX_FIELD = 2**31 - 1
HEADER_ROWS = 30  # The header is among so many first rows.
SAMPLE_ROWS = 100

_NUMBER = re.compile(r"\s*([-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?|true|false|nan|)\s*", re.IGNORECASE)
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\r\n]')


class _Row(NamedTuple):
    cells: list[str]
    start: int  # Its lines, from 0.
    stop: int


class _Layout(NamedTuple):
    delimiter: str
    spaced: bool  # A space follows each delimiter.
    header: _Row
    column: int


def delimited_chunks(stream: Stream, position: Position, options: ReadOptions, batch_bytes: int) -> Iterator[Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD))
    head = stream.peek().decode(errors="surrogateescape")
    if not head.strip():
        return iter(())
    layout = _find_layout(head, position, options)
    if layout.header.start and not _SEPARATOR_LINE.match(head):
        progress.note(
            f"{position.file.name}: the header is on line {layout.header.start + 1}; what is above it is left out"
        )
    lines = io.TextIOWrapper(io.BufferedReader(stream, HEAD_BYTES), "utf-8", "surrogateescape", newline="")
    return batches_of(_texts(islice(lines, layout.header.stop, None), layout, position, options), batch_bytes)


def _find_layout(head: str, position: Position, options: ReadOptions) -> _Layout:
    declared = _SEPARATOR_LINE.match(head)
    delimiters = declared[1] if declared else DELIMITERS.get(position.file.extension, DELIMITERS["csv"])
    samples = {delimiter: _sample(head, delimiter, int(bool(declared))) for delimiter in delimiters}
    named = _header_by_name(samples, options.column)
    delimiter, index = named or _header_by_shape(samples)
    if not samples[delimiter]:
        raise TokenmillError(f"{position.file.name}: there is no header row; add one that names the columns")
    header, *data = samples[delimiter][index:]
    spaced = len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:])
    cells = next(csv.reader(_lines(head)[header.start : header.stop], delimiter=delimiter, skipinitialspace=spaced))
    names: list[ColumnPath] = [(name.strip(),) for name in cells]
    columns = {name: _holds_text(data, at) for at, name in enumerate(names) if name[0]}
    column = names.index(choose_column(columns, options.column, position.file.name))
    if not named and not _looks_like_header(cells):
        raise TokenmillError(
            f"{position.file.name}, line {header.start + 1}: cannot tell whether this is a header or data; "
            f"pass --column {names[column][0][:60]!r} if it is a header, or else add one"
        )
    return _Layout(delimiter, spaced, header._replace(cells=cells), column)


def _header_by_name(samples: dict[str, list[_Row]], column: str | None) -> tuple[str, int] | None:
    """The delimiter and index of the first row that names the text column."""
    found = [
        (row.start, -len(row.cells), rank, delimiter, index)
        for rank, (delimiter, sample) in enumerate(samples.items())
        for index, row in enumerate(sample[:HEADER_ROWS])
        if named_column([(name,) for name in row.cells], column) and (index == 0 or _is_below_title(sample, index))
    ]
    return min(found)[-2:] if found else None


def _header_by_shape(samples: dict[str, list[_Row]]) -> tuple[str, int]:
    """The first row, unless it is a lone title. The delimiter is the one that cuts it and most rows alike."""
    best, choice = 0, (next(iter(samples)), 0)
    for delimiter, sample in samples.items():
        index = int(len(sample) > 1 and len(sample[0].cells) == 1 and sample[1].start > sample[0].stop)
        widths = [len(row.cells) for row in sample[index:]]
        if widths and widths[0] > 1 and widths.count(widths[0]) > best:
            best, choice = widths.count(widths[0]), (delimiter, index)
    return choice


def _holds_text(rows: list[_Row], column: int) -> bool:
    return not rows or any(not _NUMBER.fullmatch(row.cells[column]) for row in rows if column < len(row.cells))


def _lines(head: str) -> list[str]:
    return io.StringIO(head, newline="").readlines()


def _sample(head: str, delimiter: str, skipped: int) -> list[_Row]:
    """The first rows that are not blank."""
    reader = csv.reader(_lines(head)[skipped:], delimiter=delimiter)
    sample, start = [], skipped
    for cells in islice(reader, SAMPLE_ROWS):
        if "".join(cells).strip():
            sample.append(_Row(cells, start, skipped + reader.line_num))
        start = skipped + reader.line_num
    return sample


def _is_below_title(sample: list[_Row], index: int) -> bool:
    """Whether the row is a header, and not data that happens to say `text` under a header of the same shape."""
    filled = [sum(bool(cell.strip()) for cell in row.cells) for row in sample[: index + 1]]
    follows_gap = sample[index].start > sample[index - 1].stop
    return follows_gap or filled[index] > max(filled[:index]) or len(sample[index].cells) > len(sample[0].cells)


def _looks_like_header(row: list[str]) -> bool:
    return all(len(name.split()) <= 1 and not (name.strip() and _NUMBER.fullmatch(name)) for name in row)


def _texts(lines: Iterator[str], layout: _Layout, position: Position, options: ReadOptions) -> Iterator[bytes | None]:
    """The text of each row, or None for a skipped one."""
    taken: list[str] = []  # The lines of the current row.
    returned: deque[str] = deque()

    def feed() -> Iterator[str]:
        while line := returned.popleft() if returned else next(lines, ""):
            taken.append(line)
            yield line

    def new_reader() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=layout.delimiter, skipinitialspace=layout.spaced, strict=True)

    reader, number = new_reader(), layout.header.stop + 1
    while True:
        try:
            try:
                row = next(reader)
            except StopIteration:
                return
            except csv.Error as error:  # A stray quote may have swallowed good rows: read those again.
                returned.extendleft(reversed(taken[1:]))
                del taken[1:]
                reader = new_reader()
                row = _without_quoting(taken[0], layout, error)
            if row and (len(taken) > 1 or taken[0].replace(layout.delimiter, "").strip()):
                yield _text(row, layout, position)
        except BadRow as bad:
            if not options.skips:
                raise bad.at(f"{position.file.name}, line {number:,}") from None
            yield None
        number += len(taken)
        taken.clear()


def _without_quoting(line: str, layout: _Layout, error: csv.Error) -> list[str]:
    """Many TSV files are just fields joined by tabs, whatever quotes the fields hold."""
    row = line.rstrip("\r\n").split(layout.delimiter)
    if layout.delimiter == "\t" and len(row) == len(layout.header.cells):
        return row
    if "end of data" in str(error):
        raise BadRow("a quoted field is never closed, so the file may be cut off")
    raise BadRow("a quoted field has a stray quote in it or text after it", 'write a quote inside quotes as ""')


def _text(row: list[str], layout: _Layout, position: Position) -> bytes:
    width = len(layout.header.cells)
    if len(row) != width and ("".join(row[width:]) or "".join(layout.header.cells[len(row) :]).strip()):
        if row[0].startswith("```"):
            raise BadRow("this is a code fence, not a row", "remove it")
        remedy = f"put quotes round fields that hold {layout.delimiter!r} or a line end"
        raise BadRow(f"the row has {len(row):,} fields where the header has {width:,}", remedy)
    try:
        return row[layout.column].encode()
    except UnicodeEncodeError as error:
        raise BadRow.undecodable(ord(error.object[error.start]) & 0xFF, position.encoding) from None
