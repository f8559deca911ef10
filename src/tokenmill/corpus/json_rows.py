"""JSON Lines. Arrays and indented objects are first rewritten as JSON Lines."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, islice
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from tokenmill.corpus.chunks import AnyChunk, Deferred, fragments, linked, skipped_row, whole_characters
from tokenmill.corpus.columns import ColumnPath, choose_column, columns_of, list_columns, named_column, value_at
from tokenmill.corpus.files import File
from tokenmill.corpus.json_scanning import NEWLINE, one_value_a_line, read_rows
from tokenmill.corpus.json_spooling import SpooledRow
from tokenmill.corpus.options import BadRow, Options, encode_text
from tokenmill.corpus.records import Block, LongRecord, Place, Records, line_end
from tokenmill.corpus.scanning import count_byte
from tokenmill.corpus.streams import HEAD_BYTES, POISON, Stream
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import cache_folder, writing
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

MAX_NESTING = 500
HELD_BYTES = 28 << 20  # A longer row keeps its long strings on disk.
SEARCHES = ((HEAD_BYTES, 1), (HEAD_BYTES, 20), (1 << 22, 1000))  # The bytes and rows to look for the column in.

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")
_LINE_END = re.compile(rb"\n")
_BLANK = b" \t\r\n"
_KINDS = {bool: "true or false", float: "a number", list: "a list", dict: "an object"}
_decode = json.JSONDecoder(parse_int=float).decode  # int() refuses thousands of digits.


def is_json_lines(head: bytes, file: File) -> bool:
    """Whether each line is a row, as opposed to an array or objects that span lines."""
    first = head.lstrip(_BLANK).partition(b"\n")[0].rstrip(_BLANK)
    if first.startswith(b"[") or first == b"{" or line_end(head) != b"\n":
        return False
    return file.format == "jsonl" or b"\n" not in head or not first.endswith((b",", b"[", b"{", b":"))


def as_json_lines(stream: Stream, file: File, options: Options) -> Iterator[bytes]:
    is_array = stream.peek().lstrip(_BLANK).startswith(b"[")
    if is_array:
        stream.read(stream.peek().index(b"[") + 1)
    floor = depth = int(is_array)
    quoted = rows = 0
    problem = None
    for piece in stream.pieces():
        lines = padded(2 * len(piece))
        read, size, depth, quoted = one_value_a_line(Strings.of([piece]).text, len(piece), floor, depth, quoted, lines)
        yield (rewritten := lines[:size].tobytes())
        rows += rewritten.count(b"\n")
        if piece[read:].strip(_BLANK):
            problem = "more follows the end of the JSON array"
            break
    if is_array and depth:
        problem = "the JSON array is cut off"
    if problem and not options.skips:
        raise BadRow(problem).at(f"{file.name}, row {rows + 1:,}")
    if problem:
        yield POISON if quoted or depth > floor else b"\n" + POISON


def find_column(stream: Stream, file: File, options: Options) -> ColumnPath:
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
    opened: list[str] = []
    for bracket in _BRACKET.findall(_STRING.sub("", text)):
        opened = [*opened[-MAX_NESTING:], bracket] if bracket in "[{" else opened[:-1]
    return (text + '"' + "".join("]" if bracket == "[" else "}" for bracket in reversed(opened))).encode()


def _load(line: str) -> Any:
    if line.count("[") + line.count("{") > MAX_NESTING:
        steps = (1 if bracket in "[{" else -1 for bracket in _BRACKET.findall(_STRING.sub("", line)))
        if any(depth > MAX_NESTING for depth in accumulate(steps)):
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


@dataclass(frozen=True)
class JsonRows:
    """Reads the column `path` of JSON Lines."""

    path: ColumnPath
    options: Options

    def chunks(self, stream: Stream, place: Place, batch_bytes: int) -> Iterator[AnyChunk]:
        for record in Records(stream, b"\n", place, batch_bytes):
            if isinstance(record, Block):
                yield Deferred(partial(self._parse, record), record.size)
            else:
                yield from self._long_row(record, batch_bytes)

    def _long_row(self, record: LongRecord, batch_bytes: int) -> Iterator[Batch]:
        held = deque(islice(record.pieces, HELD_BYTES // batch_bytes))
        pieces = chain((held.popleft() for _ in range(len(held))), record.pieces)
        with ExitStack() as stack:
            row = None
            if len(held) == HELD_BYTES // batch_bytes:
                with writing(cache_folder()):
                    row = SpooledRow(stack.enter_context(TemporaryFile(dir=cache_folder())))
            batch = self._parse(replace(record, pieces=row.shortened(pieces) if row else pieces).whole())
            value = batch.documents.text[: batch.documents.size]
            if batch.skipped:
                yield skipped_row()
            elif len(batch.documents) and row:
                yield from linked(whole_characters(row.restored(value, batch_bytes)))
            elif len(batch.documents):
                yield from fragments(value.data, batch_bytes)

    def _parse(self, block: Block) -> Batch:
        raw, size = block.raw, block.size
        if raw[size - 1] != NEWLINE:
            raw[size] = NEWLINE
            size += 1
        names = Strings.of(name.encode(errors="surrogatepass") for name in self.path)
        text, offsets = padded(size), np.empty(count_byte(raw, size, NEWLINE) + 2, np.int64)
        offsets[0] = position = count = skipped = 0
        while True:
            position, count = read_rows(raw, position, size, names.text, names.offsets, text, offsets, count)
            if position == size:
                return Batch(Strings(text, offsets[: count + 1]), skipped=skipped)
            end = next(_LINE_END.finditer(raw.data, position)).start()
            try:
                value = self._decide(raw[position:end].data, block.place.encoding)
            except BadRow as bad:
                if not self.options.skips:
                    raise bad.at(str(block.place.after(raw, position))) from None
                value, skipped = b"", skipped + 1
            offsets[count + 1] = offsets[count] + len(value)
            text[offsets[count] : offsets[count + 1]] = np.frombuffer(value, np.uint8)
            position, count = end + 1, count + 1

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
