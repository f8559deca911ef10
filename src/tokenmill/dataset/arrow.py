"""Blocks and documents as Arrow streams, the format that `datasets` maps into memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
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

_LIST = pa.list_(pa.int32())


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
    _write(file, dict.fromkeys(COLUMNS[: len(streams)], _LIST), batches())


def write_packed(file: BinaryIO, blocks: Any, batch_tokens: int, threads: int) -> None:
    """Writes `Blocks` or a `Mix`, with boundaries: `position_ids` for `Trainer`, and `seq_lengths` for TRL.

    The other columns are lists of a fixed size, which TRL refuses to pack again. It would drop their boundaries.
    """
    size, names = blocks.summary["block_size"], COLUMNS[:3]

    def columns(indices: range) -> list[Column]:
        items = blocks.__getitems__(indices)
        tables = [np.array([item[name] for item in items], np.int32) for name in names]
        return [*map(_even, tables), _measure_sequences(tables[-1])]

    types = dict.fromkeys(names, pa.list_(pa.int32(), size)) | {"seq_lengths": _LIST}
    _write_blocks(file, types, columns, len(blocks), batch_tokens // size, threads)


def cache_blocks(packing: Packing, boundaries: bool, read: Callable[[range], dict[str, Array]]) -> Path:
    """The Arrow file of the columns that `read` gives, which is written once."""

    def columns(indices: range) -> list[Column]:
        tables = read(indices)
        return [*map(_even, tables.values()), *([_measure_sequences(tables["position_ids"])] if boundaries else [])]

    names = [*COLUMNS, "seq_lengths"] if boundaries else list(COLUMNS[:2])
    name = f"{packing.identity}-{len(names)}-v3.arrow"
    types, step = dict.fromkeys(names, _LIST), BATCH_TOKENS // packing.size
    write = partial(_write_blocks, types=types, columns=columns, blocks=packing.blocks, step=step)
    return cached(packing.reader.stores[0].folder, name, write)


def _measure_sequences(positions: Array) -> Column:
    """TRL's `seq_lengths`. They fill the row, so padding is one of them: the positions 0 1 2 0 1 give 3 2."""
    starts = np.append(np.flatnonzero(positions == 0), positions.size)
    return np.diff(starts), starts.searchsorted(_even(positions)[1])


def _write_blocks(
    file: BinaryIO,
    types: dict[str, Any],
    columns: Callable[[range], list[Column]],
    blocks: int,
    step: int,
    threads: int = 1,
) -> None:
    """Asks `columns` for about `step` blocks at a time."""
    step = min(max(step, 1), MAX_BLOCKS)
    with progress.phase("writing Arrow", blocks, "blocks") as phase:

        def batch(first: int) -> list[Column]:
            indices = range(first, min(first + step, blocks))
            phase.advance(len(indices))
            return columns(indices)

        _write(file, types, ordered_map(batch, range(0, blocks, step), threads))


def _write(file: BinaryIO, types: dict[str, Any], batches: Iterable[list[Column]]) -> None:
    schema = pa.schema(types)
    with pa.ipc.new_stream(file, schema) as stream:
        for columns in batches:
            lists = [pa.ListArray.from_arrays(_int32(offsets), _int32(values)) for values, offsets in columns]
            stream.write_batch(pa.record_batch(lists, names=schema.names).cast(schema))


def _even(table: Array) -> Column:
    return table.ravel(), np.arange(0, table.size + 1, table.shape[1])


def _int32(values: Array) -> Any:
    """`pyarrow.array` would do, but it imports pandas."""
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values.astype(np.int32, copy=False))])
