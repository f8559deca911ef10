"""Arrow files and streams, which `save_to_disk` and Feather write."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from heapq import nlargest
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from tokenmill.corpus.columns import is_one_value
from tokenmill.corpus.readers.arrow_columns import column_at, text_paths
from tokenmill.corpus.readers.table_file import FAILURES, TableReader
from tokenmill.progress import format_size

SAMPLED_BATCHES = 8

_FILE_MARK, _STREAM_IN_FILE = b"ARROW1", 8  # A file begins with the mark, and has a stream from that byte on.
_BINARY = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


def batch_memory(path: str, batches: int | None = None) -> int:
    """What reading a local file takes, judged by its first `batches`: one is still in use while the next is read.

    The file is mapped, so only the batches' headers are touched. A compressed batch counts by its stored size.
    """
    sizes = []
    with suppress(*FAILURES), pa.memory_map(os.fsencode(path)) as source:  # Reading will report any damage.
        source.seek(_STREAM_IN_FILE if _is_file(source) else 0)
        for message in islice(pa.ipc.MessageReader.open_stream(source), batches):
            sizes.append(message.body.size if message.body else 0)
    return sum(nlargest(2, sizes))


class ArrowReader(TableReader):
    format = "Arrow"
    read_ahead = 1 << 23

    def batches(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        if isinstance(source, pa.OSFile) and not self.options.fits(source.size()):
            size = batch_memory(self.part.file.path)
            problem = f"{self.part.file.name} has record batches that take {format_size(size)} to read"
            self.options.require_room(size, problem, ", or write it with fewer rows in each")
        is_file = _is_file(source)
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else iter(reader)
        first = list(islice(batches, 1))
        self.paths = text_paths(
            reader.schema, self.options, self.part.file.name, partial(_sample, first, reader.schema)
        )
        for index, batch in enumerate(chain((first.pop() for _ in range(len(first))), batches)):
            self.consumed = source.size() * (index + 1) // reader.num_record_batches if is_file else source.tell()
            # Arrow trusts a file's offsets, so they are checked. As bytes: bad UTF-8 is left to be found by its row.
            for path in self.paths:
                column_at(batch, path[:1]).validate(full=not is_one_value(self.paths))
            if is_one_value(self.paths):
                _as_binary(column_at(batch, self.paths[0])).validate(full=True)
            yield batch
        if not is_file and source.read(1):
            raise pa.ArrowInvalid("more follows the end of its stream")


def _is_file(source: Any) -> bool:
    """As opposed to a bare stream. It reads the first bytes."""
    return bool(source.read(len(_FILE_MARK)) == _FILE_MARK)


def _sample(batches: list[Any], schema: Any, names: list[str]) -> Any:
    table = pa.Table.from_batches(batches, schema).select(names)
    table.validate(full=True)
    return table


def _as_binary(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _as_binary(array.dictionary), safe=False)
    return array.view(_BINARY[array.type]) if array.type in _BINARY else array
