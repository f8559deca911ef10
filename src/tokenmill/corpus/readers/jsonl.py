"""JSON Lines. Arrays and indented objects are first rewritten as JSON Lines."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from tokenmill.corpus.chunks import AnyChunk, Deferred, Spool, encode_text, fragments, invalid_rows, skipped_row
from tokenmill.corpus.columns import ColumnPath, choose_column, columns_of, list_columns, named_column, value_at
from tokenmill.corpus.files import File
from tokenmill.corpus.options import BadRow, ReadOptions
from tokenmill.corpus.readers.json_kernels import NEWLINE, one_value_a_line, read_rows
from tokenmill.corpus.readers.json_outline import outline, restored
from tokenmill.corpus.records import Position, Records, cut_records, line_end
from tokenmill.corpus.scanning import count_byte
from tokenmill.corpus.streams import HEAD_BYTES, PIECE_BYTES, POISON, Stream
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

MAX_NESTING = 500
SHORT_STRING_BYTES = 1 << 12  # Such strings of a long row are parsed in place.
SEARCHES = ((HEAD_BYTES, 1), (HEAD_BYTES, 20), (1 << 22, 1000))  # The bytes and rows to look for the column in.

_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|([][{}])', re.DOTALL)
_BLANK = b" \t\r\n"
_KINDS = {bool: "true or false", float: "a number", list: "a list", dict: "an object"}
_decode = json.JSONDecoder(parse_int=float).decode  # int() refuses thousands of digits.


def is_json_lines(head: bytes, file: File) -> bool:
    """Whether each line is a row, as opposed to an array or objects that span lines."""
    first = head.lstrip(_BLANK).partition(b"\n")[0].rstrip(_BLANK)
    if first.startswith(b"[") or first == b"{" or line_end(head) != b"\n":
        return False
    return file.format == "jsonl" or b"\n" not in head or not first.endswith((b",", b"[", b"{", b":"))


def as_json_lines(stream: Stream, file: File, options: ReadOptions) -> Iterator[Any]:
    """The pieces of an array, or of a run of objects, with each row on a line of its own."""
    floor = depth = int(stream.peek().lstrip(_BLANK).startswith(b"["))
    if floor:
        stream.read(stream.peek().index(b"[") + 1)
    quoted = rows = 0
    while depth >= floor and stream.peek(1):
        raw, size = stream.take(PIECE_BYTES)
        lines = padded(2 * size)
        read, written, depth, quoted = one_value_a_line(raw, size, floor, depth, quoted, lines)
        stream.put_back(raw[read:size])
        rows += count_byte(lines[:written], NEWLINE)
        yield lines[:written]
    if floor and (depth or any(piece.strip(_BLANK) for piece in stream.pieces())):
        problem = "the JSON array is cut off" if depth else "more follows the end of the JSON array"
        options.skip_rest(f"{file.name}, row {rows + 1:,}: {problem}", "fix it")
        yield POISON if quoted or depth > floor else b"\n" + POISON


def find_column(stream: Stream, file: File, options: ReadOptions) -> ColumnPath:
    """Looks further only while no column has the wanted name. The path `()` means that the rows are bare strings."""
    wanted = options.column or "text"
    for size, count in SEARCHES:
        head = stream.peek(size)
        *lines, last = head.lstrip(_BLANK).split(b"\n", count)
        is_glimpse = not lines and len(head) == size  # Not even one row is whole.
        if len(lines) < count:
            lines.append(_closed(last) if is_glimpse else last)
        rows = list(_readable_rows(lines))
        columns = columns_of(row for row in rows if isinstance(row, dict))
        path = named_column((path for path, is_string in columns.items() if is_string), options.column)
        if path is not None and (".".join(path) == wanted or (count > 1 and not is_glimpse)):
            return path
    if options.column is None and not columns and any(isinstance(row, str) for row in rows):
        return ()
    if is_glimpse and columns and path is None and options.column is None:
        raise TokenmillError(
            f"{file.name}: the first row is too long to search for the text column; "
            f"pass --column (the row starts with {list_columns(columns)})"
        )
    if columns and not is_glimpse:
        return choose_column(columns, options.column, file.name)
    return path or tuple(wanted.split("."))  # With nothing to go by, the rows will say what is wrong.


def _readable_rows(lines: list[bytes]) -> Iterator[Any]:
    for line in lines:
        with suppress(BadRow):
            yield _load(line.decode(errors="replace"))


def _closed(line: bytes) -> bytes:
    """The start of a long row, ended so that it parses, as it does if it was cut inside a string value."""
    text = line.decode(errors="replace")
    if (escape := text.rfind("\\", -len("\\u0000"))) >= 0:
        text = text[:escape].rstrip("\\")
    closers: list[str] = []
    for bracket in _brackets(text):
        closers = ["]" if bracket == "[" else "}", *closers] if bracket in "[{" else closers[1:]
        if len(closers) > MAX_NESTING:
            return b""
    return (text + '"' + "".join(closers)).encode()


def _brackets(line: str) -> Iterator[str]:
    return (found[1] for found in _STRING_OR_BRACKET.finditer(line) if found[1])


def _load(line: str) -> Any:
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in _brackets(line))
    if line.count("[") + line.count("{") > MAX_NESTING and any(depth > MAX_NESTING for depth in depths):
        raise BadRow(f"the JSON is nested more than {MAX_NESTING} levels deep")
    try:
        return _decode(line.removeprefix("\ufeff"))  # Joined files have a byte order mark at each seam.
    except json.JSONDecodeError as error:
        if line.lstrip().startswith(("```", "//", "#")):
            raise BadRow("this is a comment or a code fence, not JSON", "remove it") from None
        if error.msg.startswith("Unterminated") or error.pos >= len(line.rstrip()):
            raise BadRow("the JSON is cut off") from None
        reason = error.msg.removesuffix(" at").lower()
        excerpt = line[error.pos : error.pos + 20]
        raise BadRow(f"invalid JSON ({reason} at character {error.pos + 1:,}, {excerpt!r})") from None


class JsonRows:
    """Reads the column `path` of JSON Lines."""

    def __init__(self, path: ColumnPath, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self._names = Strings.of(name.encode(errors="surrogatepass") for name in path)

    def chunks(self, stream: Stream, position: Position, batch_bytes: int) -> Iterator[AnyChunk]:
        for records in cut_records(stream, b"\n", position, batch_bytes):
            if isinstance(records, Records):
                yield Deferred(partial(self._parse, records), records.size)
            else:
                yield from self._long_row(next(records), records, batch_bytes)

    def _long_row(self, first: Records, others: Iterator[Records], batch_bytes: int) -> Iterator[Batch]:
        is_valid = True

        def pieces() -> Iterator[Any]:
            nonlocal is_valid
            for part in chain([first], others):
                text = Strings(part.raw, np.array([0, part.ends[0]]))
                if not (is_valid := not invalid_rows(text)):
                    if self.options.skips:
                        return
                    raise part.undecodable()
                yield part.raw[: text.size]

        # A key of the path has to stay in the outline, even if each of its bytes is spelled as an escape.
        short_bytes = min(batch_bytes, SHORT_STRING_BYTES) + len(r"\u0000") * len(ascii(self.path))
        with Spool(batch_bytes) as spool:
            row = Strings.of([memoryview(outline(Stream.of(pieces()), spool, short_bytes, batch_bytes))])
            batch = self._parse(Records(row.text, row.size, row.offsets[1:], first.position))
            if batch.skipped or not is_valid:
                yield skipped_row()
            elif len(batch.documents):
                yield from fragments(restored(batch.documents[0], spool, batch_bytes))

    def _parse(self, records: Records) -> Batch:
        raw, size, names = records.raw, int(records.ends[-1]) + 1, self._names
        raw[size - 1] = NEWLINE  # The file's last line may lack it.
        text, offsets = padded(size), np.empty(len(records.ends) + 1, np.int64)
        offsets[0] = begin = count = skipped = 0
        while True:
            begin, count = read_rows(raw, begin, size, names.text, names.offsets, text, offsets, count)
            if begin == size:
                return Batch(Strings(text, offsets[: count + 1]), skipped=skipped)
            end = int(records.ends[records.ends.searchsorted(begin)])
            try:
                value = self._decide(raw[begin:end].data, records.position.encoding)
            except BadRow as bad:
                if not self.options.skips:
                    raise bad.at(records.position.after(raw[:begin])) from None
                value, skipped = b"", skipped + 1
            offsets[count + 1] = offsets[count] + len(value)
            text[offsets[count] : offsets[count + 1]] = np.frombuffer(value, np.uint8)
            begin, count = end + 1, count + 1

    def _decide(self, line: memoryview, encoding: str) -> bytes:
        """The text of a row that the kernel doubts."""
        try:
            value = _load(str(line, "utf-8"))
        except UnicodeDecodeError as error:
            raise BadRow.undecodable(line[error.start], encoding) from None
        if isinstance(value, dict) and (self.path or named_column(columns_of([value]), None)):
            value = value_at(value, self.path or ("text",), self.options.column)
        if value is None or value != value:  # pandas writes NaN for a missing string.
            return b""
        if not isinstance(value, str):
            raise BadRow.not_text(_KINDS[type(value)])
        return encode_text(value)
