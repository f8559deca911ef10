"""The layout of a JSON file: whether each line is a row, how to make it so, and which columns hold the text."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

from tokenmill.corpus import columns
from tokenmill.corpus.files import File
from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadState, parse_path, spelled
from tokenmill.corpus.readers.json_kernels import (
    BACKSLASH,
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COMMA,
    LOWER_CASE,
    NEWLINE,
    OPEN_OBJECT,
    QUOTE,
    RETURN,
    SPACE,
)
from tokenmill.corpus.records import line_end
from tokenmill.corpus.scanning import count_byte
from tokenmill.corpus.streams import HEAD_BYTES, PIECE_BYTES, POISON, Stream
from tokenmill.errors import TokenmillError
from tokenmill.jit.intrinsics import bytes_equal, copy64, load8, lowest_bit
from tokenmill.jit.kernels import kernel
from tokenmill.text.strings import padded
from tokenmill.types import Bytes

MAX_NESTING = 500
OUTSIDE, IN_STRING, AFTER_BACKSLASH = range(3)
SEARCHES = ((HEAD_BYTES, 1), (HEAD_BYTES, 20), (1 << 22, 1000))  # The bytes and rows to look for the column in.
BLANK = b" \t\r\n"

_STRING_OR_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|([][{},])', re.DOTALL)
_LIST_A_LINE = re.compile(rb"\s*\[[^\n]*\][ \t\r]*\n\s*\[")  # No array is followed by another, so these are rows.
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}
_decode_any_number = json.JSONDecoder(parse_int=float).decode  # int() refuses thousands of digits.


def is_json_lines(head: bytes, file: File, options: ReadState) -> bool:
    """Whether each line is a row, as opposed to an array or objects that span lines."""
    if options.convert and _LIST_A_LINE.match(head):
        return True
    first = head.lstrip(BLANK).partition(b"\n")[0].rstrip(BLANK)
    if first.startswith(b"[") or first == b"{" or line_end(head) != b"\n":
        return False
    return file.format == "jsonl" or b"\n" not in head or not first.endswith((b",", b"[", b"{", b":"))


def as_json_lines(stream: Stream, file: File, options: ReadState) -> Iterator[Any]:
    """The pieces of an array, or of a run of objects, with each row on a line of its own."""
    floor = depth = int(stream.peek().lstrip(BLANK).startswith(b"["))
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
    if floor and (depth or any(piece.strip(BLANK) for piece in stream.pieces())):
        problem = "the JSON array is cut off" if depth else "more follows the end of the JSON array"
        options.skip_rest(f"{file.name}, row {rows + 1:,}: {problem}", "fix it")
        yield POISON if quoted or depth > floor else b"\n" + POISON


@kernel
def one_value_a_line(
    raw: Bytes, size: int, floor: int, depth: int, quoted: int, lines: Bytes
) -> tuple[int, int, int, int]:
    """Rewrites a piece of an array (`floor` 1), or of a run of objects (`floor` 0), as JSON Lines in `lines[2 * size]`.

    `depth` counts the open brackets, and `quoted` starts as OUTSIDE. Stops after the array's end. Returns the bytes
    read and written, and the `depth` and `quoted` for the next piece. Any bytes may end this input.
    """
    position = at = 0
    while position < size and depth >= floor:
        if quoted == IN_STRING:
            marks = bytes_equal(raw, position, BACKSLASH) | bytes_equal(raw, position, QUOTE)
            run = min(lowest_bit(marks | bytes_equal(raw, position, NEWLINE)), size - position - 1)
            copy64(lines, at, raw, position)
            position, at = position + run, at + run
        byte = load8(raw, position)
        if quoted:
            if quoted == AFTER_BACKSLASH:
                quoted = IN_STRING
            else:
                quoted = OUTSIDE if byte == QUOTE else AFTER_BACKSLASH if byte == BACKSLASH else IN_STRING
            byte = RETURN if byte == NEWLINE else byte  # Just as illegal in a string, but it ends no row.
        elif byte == QUOTE:
            quoted = IN_STRING
        elif byte | LOWER_CASE == OPEN_OBJECT:
            depth += 1
        elif byte | LOWER_CASE == CLOSE_OBJECT and (depth > floor or (floor and byte == CLOSE_ARRAY)):
            depth -= 1
            if depth == 0:
                lines[at] = SPACE if floor else byte
                at, byte = at + 1, NEWLINE
        elif byte == COMMA and depth == floor:
            byte = NEWLINE if floor else SPACE
        elif byte == NEWLINE:
            byte = SPACE
        lines[at] = byte
        position, at = position + 1, at + 1
    return position, at, depth, quoted


def find_columns(
    stream: Stream, file: File, options: ReadState, mentions: Callable[[bytes], bool]
) -> tuple[list[ColumnPath], columns.Columns]:
    """The paths to read, and the columns of the first rows. The path `()` means rows of bare strings.

    It looks further only while a column with a wanted name is missing. Of columns that are joined, some may first
    appear late, if the file `mentions` their keys at all.
    """
    wanted = [column or "text" for column in options.columns]
    for size, count in SEARCHES:
        head = stream.peek(size)
        *lines, last = head.lstrip(BLANK).split(b"\n", count)
        is_glimpse = not lines and len(head) == size  # Not even one row is whole.
        if len(lines) < count:
            lines += _closed(last) if is_glimpse else [last]
        rows = list(_readable_rows(lines))
        found = columns.columns_of(row for row in rows if isinstance(row, dict))
        paths = [columns.named_column(filter(found.get, found), column) or () for column in options.columns]
        if all(paths) and ([*map(spelled, paths)] == wanted or (count > 1 and not is_glimpse)):
            break
    if options.column is None and not found and any(isinstance(row, str) for row in rows):
        return [()], found
    if is_glimpse and found and not all(paths) and options.column is None:
        raise TokenmillError(
            f"{file.name}: the first row is too long to search for the text column; "
            f"pass --column (the row starts with {columns.list_columns(found)})"
        )
    if any(paths):
        for late in (parse_path(name) for path, name in zip(paths, wanted, strict=True) if not path):
            key = json.dumps(spelled(late).removesuffix(EACH).rpartition(".")[2], ensure_ascii=False)
            found |= {late: 1} if late not in found and mentions(key.encode()) else {}
    if all(paths) or (found and not is_glimpse):
        return columns.with_lists(columns.choose_columns(found, options, file.name), options), found
    return [path or parse_path(name) for path, name in zip(paths, wanted, strict=True)], found  # The rows will tell.


def _readable_rows(lines: list[bytes]) -> Iterator[Any]:
    for line in lines:
        with suppress(BadRow):
            yield load_row(line.decode(errors="replace"))


def _closed(line: bytes) -> list[bytes]:
    """The start of a long row, ended in two ways that may parse: inside a string value, and at its last comma."""
    text = line.decode(errors="replace")
    if (escape := text.rfind("\\", -len("\\u0000"))) >= 0:
        text = text[:escape].rstrip("\\")
    closers, comma, closers_there = "", 0, ""
    for found in _STRING_OR_MARK.finditer(text):
        if found[1] == ",":
            comma, closers_there = found.start(), closers
        elif found[1]:
            closers = {"[": "]", "{": "}"}[found[1]] + closers if found[1] in "[{" else closers[1:]
        if len(closers) > MAX_NESTING:
            return []
    return [f'{text}"{closers}'.encode(), (text[:comma] + closers_there).encode()]


def load_row(line: str, decode: Callable[[str], Any] = _decode_any_number) -> Any:
    depths = accumulate(_STEPS.get(found[1], 0) for found in _STRING_OR_MARK.finditer(line))
    if line.count("[") + line.count("{") > MAX_NESTING and any(depth > MAX_NESTING for depth in depths):
        raise BadRow(f"the JSON is nested more than {MAX_NESTING} levels deep")
    try:
        return decode(line.removeprefix("\ufeff"))  # Joined files have a byte order mark at each seam.
    except json.JSONDecodeError as error:
        if line.lstrip().startswith(("```", "//", "#")):
            raise BadRow("this is a comment or a code fence, not JSON", "remove it") from None
        if error.msg.startswith("Unterminated") or error.pos >= len(line.rstrip()):
            raise BadRow("the JSON is cut off") from None
        reason = error.msg.removesuffix(" at").lower()
        excerpt = line[error.pos : error.pos + 20]
        raise BadRow(f"invalid JSON ({reason} at character {error.pos + 1:,}, {excerpt!r})") from None
