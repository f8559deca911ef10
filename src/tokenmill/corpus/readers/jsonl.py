"""JSON Lines. Arrays and indented objects are first rewritten as JSON Lines."""

import json
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np
import orjson

from tokenmill.corpus import columns
from tokenmill.corpus.chunks import AnyChunk, Deferred, Spool, invalid_rows, skipped_row
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.missing import named_like_text
from tokenmill.corpus.options import EACH, BadRow, ColumnPath, ReadState, parse_path
from tokenmill.corpus.readers.json_kernels import (
    NEWLINE,
    Keys,
    read_rows,
    read_rows_and_fields,
    read_values,
    unescape_string,
)
from tokenmill.corpus.readers.json_layout import (
    BLANK,
    MAX_NESTING,
    as_json_lines,
    find_columns,
    load_row,
    one_value_a_line,
)
from tokenmill.corpus.readers.json_outline import outline, restore_batch, restore_value
from tokenmill.corpus.readers.rows import RowReader, Waiting
from tokenmill.corpus.records import Position, Records, cut_records
from tokenmill.corpus.report import parse_all
from tokenmill.corpus.scanning import find_separators
from tokenmill.corpus.streams import Stream
from tokenmill.execution.reservations import current_reservation
from tokenmill.jit.kernels import uses
from tokenmill.text.batch import Batch
from tokenmill.text.strings import PADDING, Strings, padded
from tokenmill.types import Bytes, Int64s

KERNEL_COST, PYTHON_COST = 4, 16  # The memory that parsing takes for each byte of a long row's outline.
CONVERSATION_COST = 24  # And with rendering and encoding, for each byte of a conversation.
SHORT_STRING_BYTES = 1 << 12  # Such strings of a long row are parsed in place.

_EIGHT_DIGITS = 0x0101010101010101
_NO_ROW = object()

# The kernels that parse rows: for their text alone, and with `keep` or `where`.
TEXT_KERNELS = (read_rows,)
FIELD_KERNELS = (read_rows_and_fields, read_values)


@uses(find_separators, one_value_a_line, unescape_string)
def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    if content.format == "json":
        content.stream = Stream.of(as_json_lines(content.stream, content.file, content.options))
        content.position = replace(content.position, newline=b"\n", unit="row")
    rows = JsonRows(content.stream, content.file, content.options, content.mentions)
    content.narrow(b"\n")
    return rows.read(content.stream, content.position, batch_bytes)


def cut(content: Content, range_bytes: int) -> list[FileRange]:
    JsonRows(content.stream, content.file, content.options, content.mentions)  # Fails now, if it is going to.
    return content.cut_evenly(range_bytes)


class JsonRows(RowReader):
    """Reads JSON Lines: one plain column and any fields with the kernel; lists, joins and conversations in Python.

    A row's number is its `Records`, and where it begins in them.
    """

    def __init__(self, stream: Stream, file: File, options: ReadState, mentions: Callable[[bytes], bool]) -> None:
        paths, found = ([], {}) if options.convert else find_columns(stream, file, options, mentions)
        super().__init__(file.name, options, [path or ("text",) for path in paths], found)
        self._has_bare_strings = paths == [()]
        self._by_kernel = columns.is_one_value(paths) and not any(EACH in name for name in options.fields)
        self._text_keys, _ = _key_tree(*paths[:1])
        if options.selects:  # A key may hold a dot itself, and then it wins.
            spellings = [path for name in options.fields for path in ((name,), parse_path(name))]
            self._field_keys, self._field_nodes = _key_tree(*spellings)
        # An empty string needs a look in Python only where another column may hold the text.
        self._least = int(not options.skips and any(path not in paths for path in named_like_text(found)))

    def locate(self, number: tuple[Records, int]) -> object:
        records, begin = number
        return records.position.after(records.raw[:begin])

    def documents_in(self, row: Any) -> Sequence[bytes]:
        if isinstance(row, BadRow):
            raise row
        if self._has_bare_strings and not columns.named_column(columns.columns_of([row]), None):
            return (columns.text_of(row, self.options),)
        return super().documents_in(row)

    def read(self, stream: Stream, position: Position, batch_bytes: int) -> Iterator[AnyChunk]:
        long_rows = 0
        for records in cut_records(stream, b"\n", position, batch_bytes):
            if isinstance(records, Records) and not self._by_kernel:
                yield from self._blocks(records, batch_bytes)
            elif isinstance(records, Records):
                yield Deferred(self.missing.defer(partial(self._parse, records)), records.weight)
            elif self.options.convert:
                yield from self.chunks(self._rows(self._join(records)), batch_bytes)
            else:
                yield from self._long_row(next(records), records, batch_bytes)
                long_rows += 1
        self.missing.finish(long_rows)

    def chunks_in(self, block: Records) -> Iterator[AnyChunk]:
        return self.whole_chunks(self._rows(block))

    def _blocks(self, records: Records, batch_bytes: int) -> Iterator[AnyChunk]:
        raw, ends, position = records.raw, records.ends, records.position
        for start, stop, weight in self.find_blocks(ends, batch_bytes):
            begin = int(ends[start - 1]) + 1 if start else 0
            size = min(int(ends[stop - 1]) + 1, records.size) - begin
            yield self.defer(Records(raw[begin : begin + size], size, ends[start:stop] - begin, position), weight)
            position = position.after(raw[begin : begin + size]) if stop < len(ends) else position

    def _join(self, parts: Iterator[Records]) -> Records:
        first, line = next(parts), bytearray()
        for part in chain([first], parts):
            line += part.raw[: part.ends[0]].data
            if not self.options.fits(len(line) * CONVERSATION_COST):
                size = CONVERSATION_COST * (len(line) + sum(int(rest.ends[0]) for rest in parts))
                self.options.require_room(size, f"{first.position}: the row is too long for the memory allowed")
        row = Strings.of([memoryview(line)])
        return Records(row.text, row.size, row.offsets[1:], first.position)

    def _long_row(self, first: Records, others: Iterator[Records], batch_bytes: int) -> Iterator[AnyChunk]:
        is_valid, taken, cost = True, 0, KERNEL_COST if self._by_kernel else PYTHON_COST

        def pieces() -> Iterator[Any]:
            nonlocal is_valid, taken
            for part in chain([first], others):
                text = Strings(part.raw, np.array([0, part.ends[0]]))
                taken += text.size
                if not (is_valid := self.options.replaces or not invalid_rows(text)):
                    if self.options.skips:
                        return
                    raise part.undecodable()
                yield part.raw[: text.size]

        def check(size: int) -> None:
            if not self.options.fits(size * cost):
                whole = max(size, taken + sum(int(part.ends[0]) for part in others))
                problem = f"{first.position}: the row has too many short values to be parsed in the memory allowed"
                self.options.require_room(whole * cost, problem, ", or write one document on each line")
            current_reservation(self.options.memory).wait_if_large(size * cost)

        def check_field(size: int) -> None:
            problem = f"{first.position}: a value that --keep or --where names is too long for the memory allowed"
            self.options.require_room(size * PYTHON_COST, problem)

        # A key of a path has to stay in the outline, even if each of its bytes is spelled as an escape.
        keys = ascii([*self.paths, *self.options.fields])
        short_bytes = min(batch_bytes, SHORT_STRING_BYTES) + len(r"\u0000") * len(keys)
        with Spool(batch_bytes) as spool:
            row = Strings.of([memoryview(outline(Stream.of(pieces()), spool, short_bytes, batch_bytes, check))])
            reader = copy(self)  # Other threads are parsing with this one.
            if self.options.selects:
                reader.selector = copy(self.selector)
                reader.selector.restore = partial(restore_value, spool, self.options.errors, check_field)
            batch = reader._parse(Records(row.text, row.size, row.offsets[1:], first.position)) if is_valid else None
            if batch is None or batch.skipped:
                yield batch or skipped_row()
            elif self.options.selects:
                yield from reader.selector.selection_of(batch).attach(restore_batch(batch, spool, batch_bytes))
            else:
                yield from restore_batch(batch, spool, batch_bytes)

    def _parse(self, records: Records) -> Batch:
        raw, size = records.raw, int(records.ends[-1]) + 1
        raw[size - 1] = NEWLINE  # The file's last line may lack it.
        if not self._by_kernel:
            return parse_all(self.chunks(self._rows(records), size))
        text, offsets = padded(size), np.empty(len(records.ends) + 1, np.int64)
        offsets[0] = begin = count = skipped = 0
        starts = (
            np.zeros((len(records.ends), len(self._field_keys.parents)), np.int64) if self.options.selects else None
        )
        read: Callable[..., tuple[int, int]] = read_rows if starts is None else read_rows_and_fields
        fields, doubted = () if starts is None else (self._field_keys, starts.reshape(-1)), dict[int, Waiting]()
        while True:
            begin, count = read(raw, begin, size, self._text_keys, text, offsets, count, self._least, *fields)
            if begin == size:
                break
            end = int(records.ends[records.ends.searchsorted(begin)])
            row = self._load(records, begin, end)
            if self.options.selects:
                (doubted[count],) = self.take_apart((records, begin), row, self.options.fields)
                value = doubted[count].text
            else:
                (value,) = self.convert([((records, begin), row)])
            offsets[count + 1] = offsets[count] + len(found := value if isinstance(value, bytes) else b"")
            text[offsets[count] : offsets[count + 1]] = np.frombuffer(found, np.uint8)
            begin, count, skipped = end + 1, count + 1, skipped + (value is None)
        documents = Strings(text, offsets[: count + 1])
        if starts is not None:
            return self._select(documents, raw[: size + PADDING], starts[:count], doubted)
        return Batch(documents, skipped=skipped)

    def _select(self, documents: Strings, raw: Bytes, starts: Int64s, doubted: dict[int, Waiting]) -> Batch:
        """`starts` are the kernel's. The values that Python found in `doubted` rows are written as JSON after `raw`."""
        for node, parent in enumerate(self._field_keys.parents.tolist()):  # Of two equal keys, the last counts.
            if parent:
                starts[:, node] *= (starts[:, node] > starts[:, parent]) & (starts[:, parent] > 0)
        dotted, nested = starts[:, self._field_nodes[::2]], starts[:, self._field_nodes[1::2]]
        starts, added = np.where(dotted, dotted, nested).T.copy(), bytearray()
        for row, waiting in doubted.items():
            starts[:, row] = 0
            for at, value in enumerate(waiting.values or ()):
                starts[at, row] = len(raw) + len(added)
                added += json.dumps(value).encode() + b"\n"
        raw = np.concatenate([raw, np.frombuffer(added, np.uint8), padded(0)]) if added else raw
        selector, names = self.selector, self.options.fields
        fields = {name: selector.column_of_json(name, raw, own) for name, own in zip(names, starts, strict=True)}
        unreadable = [row for row, waiting in doubted.items() if waiting.values is None]
        selection = selector.select(fields, len(documents), unreadable)
        skipped = sum(self.settle(waiting) is None for row, waiting in doubted.items() if selection.passed[row])
        documents = documents if selection.passed.all() else documents.take(np.flatnonzero(selection.passed))
        return selection.annotate(Batch(documents, skipped=skipped))

    def _rows(self, records: Records) -> Iterator[tuple[Any, Any]]:
        """Python's own parser takes what orjson refuses or would change."""
        raw, begin, with_numbers = records.raw.data, 0, _lines_with_long_numbers(records)
        for number, end in enumerate(records.ends.tolist()):
            try:
                is_plain = number not in with_numbers and (self.options.convert or end - begin < 2 * MAX_NESTING)
                row = orjson.loads(raw[begin:end]) if is_plain else self._load(records, begin, end)
            except orjson.JSONDecodeError:
                row = self._load(records, begin, end)
            if row is not _NO_ROW:
                yield (records, begin), row
            begin = end + 1

    def _load(self, records: Records, begin: int, end: int) -> Any:
        """Parses a line in Python. Gives its value, its `BadRow`, or `_NO_ROW` if it is blank."""
        try:
            line = str(records.raw[begin:end].data, "utf-8", self.options.errors)
            return load_row(line, json.loads) if line.strip(BLANK.decode()) else _NO_ROW
        except UnicodeDecodeError as error:
            return BadRow.undecodable(records.raw[begin + error.start], records.position.encoding)
        except BadRow as bad:
            return bad
        except ValueError as error:  # A number has thousands of digits, which matters only where it is printed.
            if self.options.convert:
                return BadRow(f"the JSON cannot be read ({str(error)[:60]})")
        try:
            return load_row(line)
        except BadRow as bad:
            return bad


@lru_cache  # Each small file asks.
def _key_tree(*paths: ColumnPath) -> tuple[Keys, list[int]]:
    """Gives the tree of some paths, and the node at which each ends."""
    nodes = {(): 0} | dict.fromkeys((path[: at + 1] for path in paths for at in range(len(path))), 0)
    nodes = {path: number for number, path in enumerate(nodes)}
    names = Strings.of(path[-1].encode(errors="surrogatepass") if path else b"" for path in nodes)
    parents = np.array([nodes[path[:-1]] for path in nodes], np.int64)
    return Keys(names.text, names.offsets, parents), [nodes[path] for path in paths]


def _lines_with_long_numbers(records: Records) -> set[int]:
    """orjson turns an integer of over 64 bits into a float. Its 19 or more digits fill some aligned 8 bytes."""
    is_digit = records.raw[: records.size // 8 * 8] - np.uint8(ord("0")) < 10
    return set(records.ends.searchsorted(8 * np.flatnonzero(is_digit.view(np.int64) == _EIGHT_DIGITS)).tolist())
