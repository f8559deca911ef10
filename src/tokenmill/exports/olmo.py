"""For OLMo-core: shards of bare ids, named `.npy` though they have no header, with their masks and documents."""

import gzip
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np
import orjson

from tokenmill.exports.writing import TRAIN, Export, Text
from tokenmill.store.manifest import TOKENIZER
from tokenmill.text.strings import offsets_of
from tokenmill.types import Array, Int64s, Json

TOKENIZER_CONFIG = "olmo_tokenizer.json"  # The fields of OLMo-core's `TokenizerConfig`.


def write_documents(export: Export, split: str, text: Text) -> Json:
    """The names are those that OLMo's fine-tuning scripts look for."""
    assert export.eos
    settings, eos, folder = export.store.manifest.settings, export.eos, export.folder(split)
    dtype = np.min_scalar_type(settings.vocab_size - 1)  # As the reader infers it.
    documents = 0
    with closing(export.batches(text)) as batches:
        for shard, first in enumerate(batches):
            documents += _write_shard(export, folder, f"part_{shard:04d}", chain([first], batches), dtype)
    if split == TRAIN:
        config = {"vocab_size": settings.vocab_size, "eos_token_id": eos.id, "pad_token_id": settings.pad_id}
        config_bytes = orjson.dumps({**config, "identifier": str(export.target.root / TOKENIZER)})
        export.target.write(TOKENIZER_CONFIG, config_bytes)
    return {"documents": documents, "dtype": dtype.name}


def _write_shard(
    export: Export,
    folder: str,
    part: str,
    batches: Iterator[tuple[Int64s, Iterator[Array], Iterator[Array]]],
    dtype: np.dtype[np.generic],
) -> int:
    """Takes batches until the shard is full, and gives the number of its documents. The reader's offsets are 32-bit."""
    added = [export.eos.id] if export.eos and export.eos.is_added else []
    documents = position = 0
    with ExitStack() as files:
        ids_file = files.enter_context(export.target.create(f"{folder}token_ids_{part}.npy"))
        index_file = files.enter_context(export.target.create(f"{folder}token_ids_{part}.csv.gz"))
        index = files.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=index_file, mtime=0))
        if export.has_masks:
            mask_file = files.enter_context(export.target.create(f"{folder}labels_mask_{part}.npy"))
        for lengths, ids, masks in batches:
            if export.has_masks:
                offsets, mask = offsets_of(lengths), np.concatenate([*masks])
                mask[offsets[:-1]] = 0  # It would be predicted from the document before.
                if added:
                    ids = iter([np.insert(np.concatenate([*ids]), offsets[1:], added)])
                    mask = np.insert(mask, offsets[1:], 0)
                mask_file.write(mask.data)
            ids_file.writelines(run.astype(dtype, copy=False).data for run in ids)
            bounds = offsets_of(lengths + len(added)) + position
            index.write(b"%d,%d\n" * len(lengths) % tuple(bounds.repeat(2)[1:-1].tolist()))
            documents, position = documents + len(lengths), bounds.item(-1)
            if position >= export.resources.part_tokens:
                break
    return documents
