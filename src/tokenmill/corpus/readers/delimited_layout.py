"""What the first lines of a CSV or TSV file tell: its delimiter, its header, and which columns hold the text."""

import csv
import io
import re
from itertools import islice
from typing import Any, NamedTuple

from tokenmill.corpus.columns import choose_columns, named_column, refuse_duplicate_columns
from tokenmill.corpus.files import File
from tokenmill.corpus.options import CONVERSATION_COLUMNS, ColumnPath, ReadState
from tokenmill.errors import TokenmillError

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # The likeliest first.
HEADER_ROWS = 30  # The header is among so many first rows.
SAMPLE_ROWS = 100

_NUMBER = re.compile(r"\s*([-+]?(\d[\d.,]*|\.\d+)([eE][-+]?\d+)?|true|false|nan|)\s*", re.IGNORECASE)
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[\r\n]')  # Excel's.


class Layout(NamedTuple):
    delimiter: str
    spaced: bool  # A space follows each delimiter.
    quotes: str | None  # As `--quotes`. None leaves it to the rows.
    header: list[str]
    first_line: int  # Of the data, from 0.
    columns: list[int]


class _Row(NamedTuple):
    cells: list[str]
    start: int  # Its lines, from 0.
    stop: int


def find_layout(head: str, file: File, options: ReadState) -> Layout:
    lines, declared = io.StringIO(head, newline="").readlines(), _SEPARATOR_LINE.match(head)
    delimiters = declared[1] if declared else DELIMITERS.get(file.extension, DELIMITERS["csv"])
    tables = {delimiter: _sample(lines, delimiter, int(bool(declared)), options) for delimiter in delimiters}
    delimiter = max(tables, key=lambda delimiter: _fit(tables[delimiter], options))
    if not tables[delimiter]:
        raise TokenmillError(f"{file.name}: there is no header row; add one that names the columns")
    first, *data = tables[delimiter]
    spaced = len(first.cells) > 1 and all(cell.startswith(" ") for cell in first.cells[1:])
    quotes = options.quotes or ("csv" if delimiter != "\t" else None)
    if options.no_header:
        header, data = [str(at + 1) for at in range(len(first.cells))], [first, *data]
    else:
        header = next(_reader(lines[first.start : first.stop], delimiter, options, spaced))
        quotes = quotes or ("csv" if lines[first.start].startswith('"') else None)
    paths: list[ColumnPath] = [(name.strip(),) for name in header]
    found = {path: int(not data or _holds_text(data, at)) for at, path in enumerate(paths) if path[0]}
    hint = "" if options.no_header else "; if the first row is data, pass --no-header, which numbers the columns from 1"
    if options.convert:
        columns = list(range(len(header)))
    else:
        chosen = choose_columns(found, options, file.name, hint)
        refuse_duplicate_columns([name for (name,) in paths], chosen, file.name)
        columns = [paths.index(path) for path in chosen]
    if delimiter != delimiters[0]:
        options.guess("delimiter", delimiter)
    if options.no_header:
        return Layout(delimiter, spaced, quotes, header, first.start, columns)
    if not options.convert:
        _check_header(first._replace(cells=header), data, columns, file, options)
    if any(line.strip() for line in lines[bool(declared) : first.start]):
        line = f"line {first.start + 1}"
        options.guess("header", line, f"the header is on {line}; what is above it is left out")
    return Layout(delimiter, spaced, quotes, header, first.stop, columns)


def _check_header(header: _Row, data: list[_Row], columns: list[int], file: File, options: ReadState) -> None:
    """Refuses a header that could just as well be data."""
    name, place = header.cells[columns[0]].strip(), f"{file.name}, line {header.start + 1}"
    if _names_text(header, options):
        numbers = [cell for cell in header.cells if cell]
        is_from_pandas = numbers == [str(at) for at in range(len(numbers))]
        if _NUMBER.fullmatch(name) and not (is_from_pandas or _holds_text(data, columns[0])):
            raise TokenmillError(
                f"{place}: the column {name!r} holds no text, so this is data and not a header; "
                "pass --no-header, which numbers the columns from 1"
            )
    elif _has_number(header) or any(len(cell.split()) > 1 for cell in header.cells):
        raise TokenmillError(
            f"{place}: cannot tell whether this is a header or data; "
            f"pass --column {name[:60]!r} if it is a header, or else --no-header"
        )
    elif len(header.cells) == 1:  # Beside other columns, names above numbers are plain evidence.
        message = "its first row is taken as a header; if it is data, pass --no-header"
        options.guess("header", f"line {header.start + 1}", message)


def _reader(lines: list[str], delimiter: str, options: ReadState, spaced: bool = False) -> Any:
    quoting: Any = csv.QUOTE_NONE if options.quotes == "none" else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced)


def _sample(lines: list[str], delimiter: str, skipped: int, options: ReadState) -> list[_Row]:
    """The header and the first rows below it, as a delimiter cuts them. Blank rows and a title are left out."""
    reader, rows, start = _reader(lines[skipped:], delimiter, options), [], skipped
    for cells in islice(reader, SAMPLE_ROWS):
        if "".join(cells).strip():
            rows.append(_Row(cells, start, skipped + reader.line_num))
        start = skipped + reader.line_num
    if options.no_header:
        return rows
    for index, row in enumerate(rows[:HEADER_ROWS]):
        if _names_text(row, options) and (index == 0 or _is_below_title(rows[:index], row)):
            return rows[index:]
    has_title = rows[1:] and len(rows[0].cells) == 1 < len(rows[1].cells) and rows[1].start > rows[0].stop
    return rows[1:] if has_title else rows


def _fit(table: list[_Row], options: ReadState) -> tuple[int, ...]:
    """Ranks a delimiter: by how early and wide a header names the text, else by the rows as wide as the first."""
    widths = [len(row.cells) for row in table]
    if table and not options.no_header and _names_text(table[0], options):
        return 1, -table[0].start, widths[0]
    return 0, widths.count(widths[0]) if table and widths[0] > 1 else 0


def _is_below_title(above: list[_Row], row: _Row) -> bool:
    """Whether `row` is a header, and not data that happens to say `text`.

    Each row of a title ends short of the header's last name, or is a label such as `Exported:`. Over a blank line it
    may also be a single cell.
    """
    follows_gap = row.start > above[-1].stop
    if _has_number(row) and not (follows_gap and _used(above[0]) == 1):
        return False
    width = max(_used(row), 1 + follows_gap)
    return all(_used(title) < width or title.cells[0].rstrip().endswith(":") for title in above)


def _used(row: _Row) -> int:
    """The cells up to the last one that is not empty."""
    return max(at + 1 for at, cell in enumerate(row.cells) if cell.strip())


def _names_text(row: _Row, options: ReadState) -> bool:
    if options.convert and not options.column:
        return any(cell.strip() in CONVERSATION_COLUMNS for cell in row.cells)
    return named_column([(cell,) for cell in row.cells], options.columns[0]) is not None


def _has_number(row: _Row) -> bool:
    return any(cell.strip() and _NUMBER.fullmatch(cell) for cell in row.cells)


def _holds_text(rows: list[_Row], column: int) -> bool:
    return any(not _NUMBER.fullmatch(row.cells[column]) for row in rows if column < len(row.cells))
