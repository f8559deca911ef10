"""JSON Lines. Arrays and indented objects are first rewritten as JSON Lines."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np

from tokenmill.corpus import columns
from tokenmill.corpus.chunks import AnyChunk, Deferred, Spool, batches_of, fragments, invalid_rows, skipped_row
from tokenmill.corpus.files import File
from tokenmill.corpus.missing import MissingText, named_like_text
from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadState, parse_path, spelled
from tokenmill.corpus.readers.json_kernels import NEWLINE, one_value_a_line, read_rows
from tokenmill.corpus.readers.json_outline import has_stand_in, outline, restored
from tokenmill.corpus.records import Position, Records, cut_records, line_end
from tokenmill.corpus.scanning import count_byte
from tokenmill.corpus.streams import HEAD_BYTES, PIECE_BYTES, POISON, Stream
from tokenmill.errors import TokenmillError
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded

MAX_NESTING = 500
KERNEL_COST, PYTHON_COST = 4, 16  # The memory that parsing takes for each byte of a long row's outline.
SHORT_STRING_BYTES = 1 << 12  # Such strings of a long row are parsed in place.
SEARCHES = ((HEAD_BYTES, 1), (HEAD_BYTES, 20), (1 << 22, 1000))  # The bytes and rows to look for the column in.

_STRING_OR_MARK = re.compile(r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|([][{},])', re.DOTALL)
_LIST_A_LINE = re.compile(rb"\s*\[[^\n]*\][ \t\r]*\n\s*\[")  # No array is followed by another, so these are rows.
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}
_BLANK = b" \t\r\n"
_decode = json.JSONDecoder(parse_int=float).decode  # int() refuses thousands of digits.


def is_json_lines(head: bytes, file: File, options: ReadState) -> bool:
    """Whether each line is a row, as opposed to an array or objects that span lines."""
    if options.convert and _LIST_A_LINE.match(head):
        return True
    first = head.lstrip(_BLANK).partition(b"\n")[0].rstrip(_BLANK)
    if first.startswith(b"[") or first == b"{" or line_end(head) != b"\n":
        return False
    return file.format == "jsonl" or b"\n" not in head or not first.endswith((b",", b"[", b"{", b":"))


def as_json_lines(stream: Stream, file: File, options: ReadState) -> Iterator[Any]:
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
        *lines, last = head.lstrip(_BLANK).split(b"\n", count)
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


def load_row(line: str) -> Any:
    depths = accumulate(_STEPS.get(found[1], 0) for found in _STRING_OR_MARK.finditer(line))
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
    """Reads some columns of JSON Lines: one plain column with the kernel, and lists or several columns in Python."""

    def __init__(self, stream: Stream, file: File, options: ReadState, mentions: Callable[[bytes], bool]) -> None:
        paths, found = find_columns(stream, file, options, mentions)
        self.paths, self.options, self._by_kernel = paths, options, columns.is_one_value(paths)
        self._names = Strings.of(name.encode(errors="surrogatepass") for name in paths[0])
        self._missing = MissingText(file.name, [path or ("text",) for path in paths], options)
        # An empty string needs a look in Python only where another column may hold the text.
        self._least = int(not options.skips and any(path not in paths for path in named_like_text(found)))

    def chunks(self, stream: Stream, position: Position, batch_bytes: int) -> Iterator[AnyChunk]:
        long_rows = 0
        for records in cut_records(stream, b"\n", position, batch_bytes):
            if isinstance(records, Records):
                yield Deferred(self._missing.defer(partial(self._parse, records)), records.weight)
            else:
                yield from self._long_row(next(records), records, batch_bytes)
                long_rows += 1
        self._missing.finish(long_rows)

    def _long_row(self, first: Records, others: Iterator[Records], batch_bytes: int) -> Iterator[Batch]:
        is_valid = True

        def pieces() -> Iterator[Any]:
            nonlocal is_valid
            for part in chain([first], others):
                text = Strings(part.raw, np.array([0, part.ends[0]]))
                if not (is_valid := self.options.replaces or not invalid_rows(text)):
                    if self.options.skips:
                        return
                    raise part.undecodable()
                yield part.raw[: text.size]

        def check(size: int) -> None:
            if not self.options.fits(size := size * (KERNEL_COST if self._by_kernel else PYTHON_COST)):
                problem = f"{first.position}: the row has too many short values to be parsed in the memory allowed"
                self.options.require_room(2 * size, problem, ", or write one document on each line")

        # A key of a path has to stay in the outline, even if each of its bytes is spelled as an escape.
        short_bytes = min(batch_bytes, SHORT_STRING_BYTES) + len(r"\u0000") * len(ascii(self.paths))
        with Spool(batch_bytes) as spool:
            row = Strings.of([memoryview(outline(Stream.of(pieces()), spool, short_bytes, batch_bytes, check))])
            batch = self._parse(Records(row.text, row.size, row.offsets[1:], first.position))
            if batch.skipped or not is_valid:
                yield skipped_row()
                return
            values = map(batch.documents.__getitem__, range(len(batch.documents)))
            for is_long, some in groupby(values, has_stand_in):
                if is_long:
                    yield from (part for value in some for part in fragments(restored(value, spool, batch_bytes)))
                else:
                    yield from batches_of(some, batch_bytes)

    def _parse(self, records: Records) -> Batch:
        raw, size, names = records.raw, int(records.ends[-1]) + 1, self._names
        raw[size - 1] = NEWLINE  # The file's last line may lack it.
        if not self._by_kernel:
            ends = records.ends.tolist()
            lines = zip([0, *(end + 1 for end in ends)], ends, strict=False)
            values = [value for begin, end in lines for value in self._decide(records, begin, end)]
            return Batch(Strings.of(value or b"" for value in values), skipped=values.count(None))
        text, offsets = padded(size), np.empty(len(records.ends) + 1, np.int64)
        offsets[0] = begin = count = skipped = 0
        while True:
            begin, count = read_rows(raw, begin, size, names.text, names.offsets, text, offsets, count, self._least)
            if begin == size:
                return Batch(Strings(text, offsets[: count + 1]), skipped=skipped)
            end = int(records.ends[records.ends.searchsorted(begin)])
            (value,) = self._decide(records, begin, end)
            offsets[count + 1] = offsets[count] + len(value or b"")
            text[offsets[count] : offsets[count + 1]] = np.frombuffer(value or b"", np.uint8)
            begin, count, skipped = end + 1, count + 1, skipped + (value is None)

    def _decide(self, records: Records, begin: int, end: int) -> Sequence[bytes | None]:
        """The documents of a line that the kernel doubts or cannot read, or one None if it is skipped."""
        try:
            try:
                line = str(records.raw[begin:end].data, "utf-8", self.options.errors)
            except UnicodeDecodeError as error:
                raise BadRow.undecodable(records.raw[begin + error.start], records.position.encoding) from None
            if not line.strip(_BLANK.decode()):
                return []
            row = load_row(line)
            if isinstance(row, dict) and (self.paths[0] or columns.named_column(columns.columns_of([row]), None)):
                documents = columns.documents_in(row, [path or ("text",) for path in self.paths], self.options)
                if not any(documents):
                    self._missing.add_empty_row(row)
                return documents
            return [columns.text_of(row, self.options)]
        except BadRow as bad:
            if not self.options.skips:
                raise bad.at(records.position.after(records.raw[:begin])) from None
            return [None]
