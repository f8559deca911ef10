"""Blocks and documents as Arrow streams, the format that `datasets` maps into memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from tokenmill import progress
from tokenmill.dataset.packing import Packing
from tokenmill.errors import TokenmillError
from tokenmill.store.cache import cached
from tokenmill.store.reader import Reader
from tokenmill.types import Array

BATCH_TOKENS = 1 << 20
MAX_ROW = 2**31 - 1 - BATCH_TOKENS  # A list column has 32-bit offsets.

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Column = tuple[Array, Array]  # All values, and where each row starts, with the end as well.


def write_documents(file: BinaryIO, reader: Reader, batch_tokens: int) -> None:
    def batches() -> Iterator[list[Column]]:
        position = 0
        for lengths in reader.lengths(batch_tokens):
            if lengths.max() > MAX_ROW:
                raise TokenmillError(f"a document of {lengths.max():,} tokens is too long for a row; give --block-size")
            offsets, first = np.concatenate([[0], lengths.cumsum()]), 0
            while first < len(lengths):
                stop = min(int(offsets.searchsorted(offsets[first] + batch_tokens)), len(lengths))
                ids = reader.read([(position, int(offsets[stop] - offsets[first]))])
                yield [(ids, offsets[first : stop + 1] - offsets[first])]
                position, first = position + len(ids), stop

    _write(file, ["input_ids"], batches(), reader.tokens)


def write_packed(file: BinaryIO, packing: Packing, batch_tokens: int) -> None:
    """`seq_lengths` is TRL's column. It must add up to the row, so padding counts as a sequence."""

    def columns(first: int, stop: int) -> list[Column]:
        rows = packing.rows(first, stop, np.int32, boundaries=True)
        offsets = rows.stretches.cumsum().searchsorted(np.arange(stop - first + 1) * packing.size, "right")
        return [_even(rows.input_ids), _even(rows.labels), (rows.stretches, offsets)]

    _write_blocks(file, ["input_ids", "labels", "seq_lengths"], packing, columns, batch_tokens)


def dataset_of(packing: Packing, boundaries: bool) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise TokenmillError("to_datasets() needs datasets; pip install 'tokenmill[datasets]'") from error

    def columns(first: int, stop: int) -> list[Column]:
        return list(map(_even, packing.columns(first, stop, np.int32, boundaries=boundaries).values()))

    names = ["input_ids", "labels", *(["position_ids", "lengths"] if boundaries else [])]
    name = f"{packing.packing}-{packing.last}-{packing.size}-{packing.pad_id}-{len(names)}-v1.arrow"
    write = partial(_write_blocks, names=names, packing=packing, columns=columns, tokens=BATCH_TOKENS)
    return datasets.Dataset.from_file(str(cached(packing.reader, name, write, _is_whole)))


def _write_blocks(
    file: BinaryIO, names: list[str], packing: Packing, columns: Callable[[int, int], list[Column]], tokens: int
) -> None:
    step = max(1, tokens // packing.size)
    batches = (columns(first, min(first + step, packing.blocks)) for first in range(0, packing.blocks, step))
    _write(file, names, batches, packing.blocks * packing.size)


def _write(file: BinaryIO, names: list[str], batches: Iterable[list[Column]], tokens: int) -> None:
    schema = pa.schema([(name, pa.list_(pa.int32())) for name in names])
    with progress.phase("writing Arrow", tokens, "tokens") as phase, pa.ipc.new_stream(file, schema) as stream:
        for columns in batches:
            lists = [pa.ListArray.from_arrays(_int32(offsets), _int32(values)) for values, offsets in columns]
            stream.write_batch(pa.record_batch(lists, schema=schema))
            phase.advance(len(columns[0][0]))


def _even(table: Array) -> Column:
    return table.ravel(), np.arange(0, table.size + 1, table.shape[1])


def _int32(values: Array) -> Any:
    """`pyarrow.array` would do, but it imports pandas."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values.astype(np.int32, copy=False))])


def _is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_END_OF_STREAM), 0))
        return file.read() == _END_OF_STREAM
