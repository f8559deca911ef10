"""The counts file: Parquet with the columns `word` and `count`, and a JSON description in its metadata."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import orjson

from tokenmill.corpus.files import File
from tokenmill.corpus.listing import file_named
from tokenmill.corpus.streams import END, open_file
from tokenmill.counts.runs import WORD_OVERHEAD, WordCounts
from tokenmill.errors import TokenmillError
from tokenmill.files.folders import Location
from tokenmill.files.remote import shown
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Json

FORMAT_VERSION = 1

_KEY = b"tokenmill.counts"
_ROW_GROUP_BYTES = 16 << 20


class DamagedCounts(TokenmillError):
    """The file is there, and cannot be read."""


def write(file: BinaryIO, tallies: Iterable[WordCounts], describe: Callable[[], Json]) -> None:
    """`describe` is called once the tallies are used up."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([("word", pa.large_string(), False), ("count", pa.int64(), False)])
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    with pq.ParquetWriter(file, schema, write_page_checksum=True, **options) as writer:
        for words, counts in _cut_row_groups(tallies):
            column = pa.LargeStringArray.from_buffers(len(words), pa.py_buffer(words.offsets), pa.py_buffer(words.text))
            numbers = pa.Array.from_buffers(pa.int64(), len(counts), [None, pa.py_buffer(counts)])
            writer.write_table(pa.Table.from_arrays([column, numbers], schema=schema), row_group_size=len(counts))
        writer.add_key_value_metadata({_KEY: orjson.dumps({"version": FORMAT_VERSION, **describe()})})


def _cut_row_groups(tallies: Iterable[WordCounts]) -> Iterator[WordCounts]:
    """Cut by running size alone, so that the file's bytes do not depend on how the words arrive."""
    pending: list[WordCounts] = []
    capacity = _ROW_GROUP_BYTES
    for tally in tallies:
        while tally.nbytes >= capacity:
            sizes = tally.words.offsets + WORD_OVERHEAD * np.arange(len(tally.counts) + 1)
            cut = int(np.searchsorted(sizes, capacity))
            yield WordCounts.concatenate([*pending, tally.slice(0, cut)])
            pending, capacity, tally = [], _ROW_GROUP_BYTES, tally.slice(cut, len(tally.counts))
        pending.append(tally)
        capacity -= tally.nbytes
    if capacity < _ROW_GROUP_BYTES:
        yield WordCounts.concatenate(pending)


def read_description(location: Location) -> Json | None:
    """None if the file is Parquet, but not tokenmill's counts."""
    with _open_parquet(location) as file:
        described = (file.metadata.metadata or {}).get(_KEY)
        if described is None:
            return None
        description: Json = orjson.loads(described)
    if description.get("version") != FORMAT_VERSION:
        raise TokenmillError(
            f"{shown(os.fspath(location))} holds counts of format version {description.get('version')}, and this "
            f"tokenmill reads {FORMAT_VERSION}; upgrade tokenmill"
        )
    return description


def is_counts_file(location: Location | File) -> bool:
    """Whether there is a file that holds counts. A failure to read it is raised, since it tells nothing."""
    file = location if isinstance(location, File) else file_named(os.fspath(location))
    if file is None or file.is_pipe or (file.is_remote and file.format not in (None, "parquet")):
        return False
    with open_file(file) as read_range:
        if read_range(0, 4).peek(4) != b"PAR1":  # Then Arrow need not be imported.
            return False
    try:
        with _open_parquet(file) as parquet:
            return _KEY in (parquet.metadata.metadata or {})
    except DamagedCounts:
        return False  # Whoever reads it as a corpus finds the damage.


def read(location: Location) -> Iterator[WordCounts]:
    import pyarrow as pa

    with _open_parquet(location) as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, columns=["word", "count"], use_threads=False)
            column = table["word"].cast(pa.large_string()).combine_chunks()
            column.validate(full=True)
            numbers = table["count"].cast(pa.int64()).combine_chunks()
            if column.null_count or numbers.null_count:
                raise ValueError("a word or a count is null")
            offsets = np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, 8 * column.offset)
            words = Strings(padded(int(offsets[-1] - offsets[0])), offsets - offsets[0])
            words.text[: words.size] = np.frombuffer(column.buffers()[2], np.uint8, words.size, offsets[0])
            counts = np.frombuffer(numbers.buffers()[1], np.int64, len(numbers), 8 * numbers.offset).copy()
            if (counts <= 0).any() or (words.lengths == 0).any():
                raise ValueError("a word is empty, or a count is below 1")
            yield WordCounts(words, counts)


def _require_file(location: Location) -> File:
    if (file := file_named(os.fspath(location))) is None:
        raise TokenmillError(f"there is no counts file at {shown(os.fspath(location))}; check the path")
    return file


@contextmanager
def _open_parquet(location: Location | File) -> Iterator[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tokenmill.corpus.readers.table_file import is_damage, open_table

    file = location if isinstance(location, File) else _require_file(location)
    with open_file(file) as read_range, open_table(file, None if file.seekable else read_range(0, END)) as source:
        try:
            yield pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
        except (OSError, ValueError, KeyError, pa.ArrowException) as error:
            if not is_damage(error):
                raise
            cause = " ".join(str(error).split())
            raise DamagedCounts(
                f"cannot read counts from {file.name} ({cause}); count again if it is damaged"
            ) from error
