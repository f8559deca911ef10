"""For Megatron-Bridge's fine-tuning: Parquet files with one block in each row, unpadded."""

from contextlib import closing
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.exports.arrow import build_lists
from tokenmill.exports.blocks import Batch, BlockReader
from tokenmill.exports.writing import Export
from tokenmill.text.strings import offsets_of
from tokenmill.types import Json

ROW_GROUPS = 1024  # In one file. The writer keeps a record of each in memory.
PARQUET_BYTES = 28  # That the writer needs for each token of a row.


def write_blocks(export: Export, split: str, blocks: BlockReader) -> Json:
    """Each batch is a row group, which the reader loads whole to get at one row."""
    with closing(blocks.map(_build_table, padded=False, token_bytes=PARQUET_BYTES)) as tables:
        for shard, first in enumerate(tables):
            with (
                export.target.create(f"{split}-{shard:05d}.idx.parquet") as file,
                pq.ParquetWriter(file, first.schema, use_dictionary=["loss_mask"], write_statistics=False) as writer,
            ):
                for table in chain([first], islice(tables, ROW_GROUPS - 1)):
                    writer.write_table(table)
    return {"pattern": str(export.target.path / f"{split}-*.idx.parquet")}


def _build_table(batch: Batch) -> Any:
    """The trainer's mask is shifted: entry `i` says whether token `i + 1` of the same document is a target.

    ids        a b c | d e
    targets    0 1 1 | 1 1
    loss_mask  1 1 0 | 1 0
    """
    batch.mask[batch.starts] = 0
    rows = offsets_of(batch.filled)
    firsts = batch.starts.searchsorted(rows)
    starts_in_row = batch.starts - rows[:-1].repeat(np.diff(firsts))
    return pa.table(
        {
            "input_ids": build_lists(batch.ids.astype(np.int32, copy=False), rows),
            "loss_mask": build_lists(np.roll(batch.mask, -1).view(np.int8), rows),
            "seq_start_id": build_lists(starts_in_row.astype(np.int32), firsts),
        }
    )
