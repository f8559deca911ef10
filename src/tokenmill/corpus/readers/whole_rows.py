"""Whole rows, for a job that makes a document of several fields itself, as conversations need.

Each row goes to `ReadOptions.convert` as plain JSON data. What comes back is never cut into fragments.
"""

import json
import threading
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import orjson

from tokenmill.corpus.chunks import batches_of, row_documents
from tokenmill.corpus.options import BadRow, ReadState
from tokenmill.corpus.readers.jsonl import load_row
from tokenmill.corpus.records import Position, Records, cut_records
from tokenmill.corpus.streams import Stream
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

ROW_COST = 24  # The memory that parsing, rendering and encoding take for each byte of a row.

_EIGHT_DIGITS = 0x0101010101010101

_turn = threading.Lock()  # Parsing and converting hold the GIL, so two threads at it would only interrupt each other.


def converted_batches(
    rows: Iterable[Any], name: str, options: ReadState, batch_bytes: int, first: int = 0
) -> Iterator[Batch]:
    """`first` rows came before these. One that could not be read may stand there as its `BadRow`."""
    documents = row_documents(rows, lambda row: (options.converted(row),), name, options, first)
    return batches_of(documents, batch_bytes, whole=True)


def json_chunks(stream: Stream, position: Position, options: ReadState, batch_bytes: int) -> Iterator[Batch]:
    """Rows are converted as they are read, since only then is their size known: a template may add far more text."""
    for records in cut_records(stream, b"\n", position, batch_bytes):
        whole = records if isinstance(records, Records) else _joined(records, options)
        batches = batches_of(_convert_records(whole, options), batch_bytes, whole=True)
        while batch := _take_turn(batches):
            yield batch


def _take_turn(batches: Iterator[Batch]) -> Batch | None:
    with _turn:
        return next(batches, None)


def _joined(parts: Iterator[Records], options: ReadState) -> Records:
    first, line = next(parts), bytearray()
    for part in chain([first], parts):
        line += part.raw[: part.ends[0]].data
        if not options.fits(len(line) * ROW_COST):
            size = len(line) + sum(int(rest.ends[0]) for rest in parts)
            options.require_room(size * ROW_COST, f"{first.position}: the row is too long for the memory allowed")
    row = Strings.of([memoryview(line)])
    return Records(row.text, row.size, row.offsets[1:], first.position)


def _convert_records(records: Records, options: ReadState) -> Iterator[bytes | None]:
    """Yields None for each line that is skipped because it is not JSON."""
    raw, begin, with_numbers = records.raw.data, 0, _lines_with_long_numbers(records)
    for number, end in enumerate(records.ends.tolist()):
        try:
            yield from map(
                options.converted, _rows_in(raw[begin:end], number in with_numbers, records.position.encoding)
            )
        except BadRow as bad:
            if not options.skips:
                raise bad.at(records.position.after(records.raw[:begin])) from None
            yield None
        begin = end + 1


def _lines_with_long_numbers(records: Records) -> set[int]:
    """orjson turns an integer of over 64 bits into a float. Its 19 or more digits fill some aligned 8 bytes."""
    is_digit = records.raw[: records.size // 8 * 8] - np.uint8(ord("0")) < 10
    return set(records.ends.searchsorted(8 * np.flatnonzero(is_digit.view(np.int64) == _EIGHT_DIGITS)).tolist())


def _rows_in(line: memoryview, has_long_number: bool, encoding: str) -> list[Any]:
    """One, or none if the line is blank. Python's own parser takes what orjson refuses or would change."""
    if not has_long_number:
        try:
            return [orjson.loads(line)]
        except orjson.JSONDecodeError:
            pass
    try:
        text = str(line, "utf-8")
    except UnicodeDecodeError as error:
        raise BadRow.undecodable(line[error.start], encoding) from None
    try:
        return [json.loads(text.removeprefix("\ufeff"))] if text.strip(" \t\r") else []
    except (ValueError, RecursionError) as error:
        load_row(text)  # It words the usual faults.
        raise BadRow(f"the JSON cannot be read ({str(error)[:60]})") from None
