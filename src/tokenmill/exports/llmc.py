"""For llm.c: shards of ids, each after a header."""

import struct
from contextlib import closing

from tokenmill import progress
from tokenmill.exports.blocks import Sequences
from tokenmill.exports.writing import TRAIN, Export, Text
from tokenmill.store.reader import Stream
from tokenmill.types import Json

SHARD_TOKENS = 10**8
_HEADERS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # Magic and version: for GPT-2 and for Llama 3.
_HEADER_BYTES = 1024


def write_documents(export: Export, split: str, text: Text) -> Json:
    """Shards are of even size, since the loader needs a whole batch in every one."""
    dtype = "uint16" if export.dtype == "uint16" else "uint32"
    if dtype != "uint16" and split == TRAIN:
        progress.note("these ids need llm.c's 32-bit Llama 3 layout, which its C loader for GPT-2 does not read")
    unit = text.size if isinstance(text, Sequences) else 1  # No block is split between shards.
    units = text.tokens // unit
    shards = min(-(-text.tokens // min(export.resources.part_tokens, SHARD_TOKENS)), units)
    with closing(export.ids(text)) as runs:
        ids = Stream(runs)
        for shard in range(shards):
            tokens = (units * (shard + 1) // shards - units * shard // shards) * unit
            name = f"data_train_{shard + 1:06d}.bin" if split == TRAIN else f"data_val_{shard:06d}.bin"
            with export.target.create(name) as file:
                file.write(struct.pack("<3i", *_HEADERS[dtype], tokens).ljust(_HEADER_BYTES, b"\0"))
                file.writelines(run.data for run in ids.take(tokens))
        ids.finish()
    return {"dtype": dtype}
