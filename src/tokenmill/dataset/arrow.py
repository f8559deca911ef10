"""Blocks and documents as Arrow streams, the format that `datasets` maps into memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from tokenmill import progress
from tokenmill.dataset.packing import COLUMNS, Packing, labels_of
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.store.cache import cached
from tokenmill.store.reader import Stream
from tokenmill.types import Array, Int64s

BATCH_TOKENS = 1 << 20
MAX_BLOCKS = 1 << 12  # In a batch, however small they are.
MAX_ROW = 2**31 - 1 - BATCH_TOKENS  # A list column has 32-bit offsets.

Column = tuple[Array, Array]  # All values, and where each row starts, with the end as well.


def write_documents(
    file: BinaryIO, runs: Iterable[Int64s], ids: Stream, batch_tokens: int, masks: Stream | None = None
) -> None:
    """`runs` are the documents' lengths. With `masks`, there is a column of labels."""

    def batches() -> Iterator[list[Column]]:
        for lengths in runs:
            if lengths.max() > MAX_ROW:
                raise TokenmillError(f"a document of {lengths.max():,} tokens is too long for a row; give --block-size")
            offsets, first = np.concatenate([[0], lengths.cumsum()]), 0
            while first < len(lengths):
                stop = min(int(offsets.searchsorted(offsets[first] + batch_tokens)), len(lengths))
                count, starts = int(offsets[stop] - offsets[first]), offsets[first : stop + 1] - offsets[first]
                values, *mask = (np.concatenate([np.empty(0, np.int32), *each.take(count)]) for each in streams)
                yield [(values, starts), *((labels_of(values, each), starts) for each in mask)]
                first = stop
        for stream in streams:
            stream.finish()

    streams = [ids, masks] if masks else [ids]
    _write(file, list(COLUMNS[: len(streams)]), batches())


def write_packed(file: BinaryIO, blocks: Any, batch_tokens: int, threads: int) -> None:
    """Writes `Blocks` or a `Mix`, with boundaries. TRL's `seq_lengths` fill the row, so padding is one of them."""
    size = blocks.summary["block_size"]

    def columns(indices: range) -> list[Column]:
        items = blocks.__getitems__(indices)
        ids, labels, positions = (
            np.array([item[name] for item in items], np.int32) for name in ("input_ids", "labels", "position_ids")
        )
        starts = np.append(np.flatnonzero(positions == 0), positions.size)
        return [_even(ids), _even(labels), (np.diff(starts), starts.searchsorted(_even(positions)[1]))]

    _write_blocks(file, ["input_ids", "labels", "seq_lengths"], columns, len(blocks), batch_tokens // size, threads)


def dataset_of(packing: Packing, boundaries: bool) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise TokenmillError("to_datasets() needs datasets; pip install 'tokenmill[datasets]'") from error

    def columns(indices: range) -> list[Column]:
        return list(map(_even, packing.columns(indices, np.int32, boundaries=boundaries).values()))

    reader, names = packing.reader, list(COLUMNS if boundaries else COLUMNS[:2])
    how = f"{packing.packing}-{packing.last}" + ("" if packing.overlong == "split" else f"-{packing.overlong}")
    name = f"{reader.identity}-{how}-{packing.size}-{packing.pad_id}-{len(names)}-v2.arrow"
    write = partial(
        _write_blocks, names=names, columns=columns, blocks=packing.blocks, step=BATCH_TOKENS // packing.size
    )
    # Arrow stops at the stream's own end, and so never sees the cache's checksum.
    return datasets.Dataset.from_file(str(cached(reader.stores[0].folder, name, write)))


def _write_blocks(
    file: BinaryIO, names: list[str], columns: Callable[[range], list[Column]], blocks: int, step: int, threads: int = 1
) -> None:
    """Asks `columns` for about `step` blocks at a time."""
    step = min(max(step, 1), MAX_BLOCKS)
    with progress.phase("writing Arrow", blocks, "blocks") as phase:

        def batch(first: int) -> list[Column]:
            indices = range(first, min(first + step, blocks))
            phase.advance(len(indices))
            return columns(indices)

        _write(file, names, ordered_map(batch, range(0, blocks, step), threads))


def _write(file: BinaryIO, names: list[str], batches: Iterable[list[Column]]) -> None:
    schema = pa.schema([(name, pa.list_(pa.int32())) for name in names])
    with pa.ipc.new_stream(file, schema) as stream:
        for columns in batches:
            lists = [pa.ListArray.from_arrays(_int32(offsets), _int32(values)) for values, offsets in columns]
            stream.write_batch(pa.record_batch(lists, schema=schema))


def _even(table: Array) -> Column:
    return table.ravel(), np.arange(0, table.size + 1, table.shape[1])


def _int32(values: Array) -> Any:
    """`pyarrow.array` would do, but it imports pandas."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values.astype(np.int32, copy=False))])
