"""For TRL, axolotl and LLaMA-Factory: a folder as `datasets` saves it."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from tokenmill import progress
from tokenmill.dataset.packing import IGNORED, labels_of
from tokenmill.errors import TokenmillError
from tokenmill.exports.blocks import Batch, BlockReader
from tokenmill.exports.writing import TRAIN, VALIDATION, Export, Staging, Text
from tokenmill.text.strings import offsets_of
from tokenmill.types import Array, Json

MAX_ROW = 2**31 - 2**24  # A list column has 32-bit offsets, and a batch has other rows too.
ROW_BYTES = 20  # For each token of the longest document: its columns, and the copies that they are made from.

# LLaMA-Factory and the padding collators of transformers would give a packed row a mask of ones, which joins its
# documents. They fail on this text in the mask's place. Collators that heed the boundaries pass over it.
NO_MASK = b"packed: heed seq_lengths, or export without --block-size"

Columns = dict[str, Any]


def write_documents(export: Export, split: str, text: Text) -> Json:
    """A row for each document that has a target. axolotl takes rows as tokenized only with all three columns."""
    longest = max(int(lengths.max()) for lengths in export.lengths(text))
    if longest > MAX_ROW:
        raise TokenmillError(f"a document of {longest:,} tokens is too long for a row; give --block-size")
    export.resources.reserve(ROW_BYTES * longest, f"without --block-size, a row of {longest:,} tokens")
    rows = _write_split(export, split, _document_columns(export, text))
    if left_out := text.documents - rows:
        progress.note(f"left out {progress.format_count(left_out, 'document')} with no token to train on")
    return {"documents": rows, "without_target": left_out}


def write_blocks(export: Export, split: str, blocks: BlockReader) -> Json:
    """A row for each block. TRL's `seq_lengths` fill the row, so the padding is one of them."""
    _write_split(export, split, blocks.map(_block_columns, padded=True))
    return {}


def _document_columns(export: Export, text: Text) -> Generator[Columns]:
    with closing(export.batches(text)) as batches:
        for lengths, runs, masks in batches:
            ids, starts = np.concatenate([*runs], dtype=np.int32), offsets_of(lengths)[:-1]
            labels = labels_of(ids, np.concatenate([*masks])) if export.has_masks else ids.copy()
            labels[starts] = IGNORED  # A trainer that packs rows would predict it from the document before.
            has_target = np.maximum.reduceat(labels, starts) != IGNORED
            if not has_target.all():
                kept = has_target.repeat(lengths)
                ids, labels, lengths = ids[kept], labels[kept], lengths[has_target]
            columns = {"input_ids": ids, "labels": labels, "attention_mask": np.ones(len(ids), np.int8)}
            yield {name: build_lists(values, offsets_of(lengths)) for name, values in columns.items()}


def _block_columns(batch: Batch) -> Columns:
    """The lists have a fixed size, since TRL's `packing=True` refuses such. It would join a row's documents."""
    ids, size = batch.ids.astype(np.int32, copy=False), len(batch.ids) // len(batch.filled)
    starts = np.union1d(batch.starts, (np.arange(0, len(ids), size) + batch.filled)[batch.filled < size])
    lengths = np.diff(starts, append=len(ids)).astype(np.int32)
    labels = labels_of(ids, batch.mask)
    labels[starts] = IGNORED
    positions = np.ones(len(ids), np.int32)  # Each is one more than the last, or else steps back to 0.
    positions[0], positions[starts[1:]] = 0, 1 - lengths[:-1]
    columns = {"input_ids": ids, "labels": labels, "position_ids": positions.cumsum(out=positions)}
    rows = np.arange(len(batch.filled) + 1, dtype=np.int32)
    no_mask = pa.py_buffer(rows * len(NO_MASK)), pa.py_buffer(NO_MASK * len(batch.filled))
    return {
        **{name: pa.FixedSizeListArray.from_arrays(_wrap(values), size) for name, values in columns.items()},
        "seq_lengths": build_lists(lengths, starts.searchsorted(rows * size)),
        "attention_mask": pa.StringArray.from_buffers(len(batch.filled), *no_mask),
    }


def _write_split(export: Export, split: str, batches: Generator[Columns]) -> int:
    """Writes a split's Arrow file and what `save_to_disk` would put beside it. Gives the number of rows."""
    folder, name = export.folder(split), "data-00000-of-00001.arrow"
    rows, checksum = 0, xxhash.xxh3_64()
    with export.target.create(folder + name) as file, closing(batches), ExitStack() as stack:
        stream = None
        for batch in map(pa.record_batch, batches):
            stream = stream or stack.enter_context(pa.ipc.new_stream(file, batch.schema))
            stream.write_batch(batch)
            rows += len(batch)
            for buffer in filter(None, chain(*(column.buffers() for column in batch.columns))):
                checksum.update(buffer)
            batch = buffer = None  # Or they would stay in memory while the next batch is made.
    if not rows:
        raise TokenmillError(f"no document of the {split} split has a token to train on, so there is nothing to export")
    state: Json = {
        "_data_files": [{"filename": name}],
        "_fingerprint": checksum.hexdigest(),  # `datasets` reuses the results of `map` by this.
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    export.target.write(f"{folder}dataset_info.json", b"{}")
    export.target.write(f"{folder}state.json", orjson.dumps(state, option=orjson.OPT_INDENT_2))
    if split == VALIDATION:
        write_dataset_dict(export.target, [TRAIN, VALIDATION])
    return rows


def write_dataset_dict(target: Staging, subfolders: list[str]) -> None:
    target.write("dataset_dict.json", orjson.dumps({"splits": subfolders}))


def build_lists(values: Array, offsets: Array) -> Any:
    return pa.ListArray.from_arrays(_wrap(offsets.astype(np.int32)), _wrap(values))


def _wrap(values: Array) -> Any:
    """`pyarrow.array` would do, but it imports pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])
