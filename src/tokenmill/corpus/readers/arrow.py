"""Arrow files and streams, which `save_to_disk` and Feather write."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from tokenmill.corpus.chunks import AnyChunk
from tokenmill.corpus.columns import is_one_value
from tokenmill.corpus.content import Content
from tokenmill.corpus.files import FileRange
from tokenmill.corpus.readers.arrow_columns import column_at, field_paths, text_paths
from tokenmill.corpus.readers.arrow_messages import batch_sizes, is_file
from tokenmill.corpus.readers.table_file import PAGES, TableReader
from tokenmill.execution.reservations import current_reservation
from tokenmill.progress import format_size

SAMPLED_BATCHES = 8

_BINARY = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


def read(content: Content, batch_bytes: int) -> Iterator[AnyChunk]:
    return ArrowReader(content).chunks(batch_bytes)


def cut(content: Content, range_bytes: int) -> list[FileRange]:
    """A file stays whole. A local one says what reading it takes, by the headers of its first batches."""
    if content.file.is_remote:
        return [content.part]
    with pa.OSFile(os.fsencode(content.file.path)) as source:
        return [replace(content.part, pages=max(islice(batch_sizes(source), SAMPLED_BATCHES), default=0))]


class ArrowReader(TableReader):
    format = "Arrow"
    read_ahead = 1 << 23

    def batches(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        has_footer = is_file(source)
        reader = pa.ipc.open_file(source) if has_footer else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else iter(reader)
        batches = self._reserving(batches, batch_sizes(source))
        self.schema, first = reader.schema, list[Any]()

        def sample(names: list[str]) -> Any:
            first.extend(islice(batches, 1))
            table = pa.Table.from_batches(first, self.schema).select(names)
            table.validate(full=True)
            return table

        self.paths = text_paths(self.schema, self.options, self.part.file.name, sample)
        for index, batch in enumerate(chain((first.pop() for _ in range(len(first))), batches)):
            self.consumed = source.size() * (index + 1) // reader.num_record_batches if has_footer else source.tell()
            # Arrow trusts a file's offsets, so they are checked. As bytes: bad UTF-8 is left to be found by its row.
            for path in self.paths:
                column_at(batch, path[:1]).validate(full=not is_one_value(self.paths))
            if is_one_value(self.paths):
                _as_binary(column_at(batch, self.paths[0])).validate(full=True)
            for path in field_paths(self.schema, self.options):
                _as_binary(column_at(batch, path[:1])).validate(full=True)
            yield batch
        if not has_footer and source.read(1):
            raise pa.ArrowInvalid("more follows the end of its stream")

    def _reserving(self, batches: Iterator[Any], sizes: Iterator[int]) -> Iterator[Any]:
        """Sets each batch's memory aside before it is read. A refusal names a budget for the largest that is left."""
        for size in sizes:
            reservation = current_reservation(self.options.memory)
            size = max([size, *sizes]) if size > reservation.room_for(PAGES) else size
            problem = f"{self.part.file.name} has record batches that take {format_size(size)} to read"
            reservation.reserve(PAGES, size, problem, ", or write it with fewer rows in each")
            yield from islice(batches, 1)
        yield from batches


def _as_binary(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _as_binary(array.dictionary), safe=False)
    return array.view(_BINARY[array.type]) if array.type in _BINARY else array
