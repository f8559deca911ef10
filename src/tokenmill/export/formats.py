"""A token store in the layouts of other trainers. Each is streamed, so memory does not grow with the store."""

import pickle
import struct
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial

import numpy as np
import orjson

from tokenmill import progress
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.errors import TokenmillError, UsageError, require_choice
from tokenmill.execution.resources import Resources
from tokenmill.export.staging import Staging, staging
from tokenmill.storage.folders import Location
from tokenmill.store.manifest import TOKENIZER, digest
from tokenmill.store.megatron import index_bytes
from tokenmill.store.reader import Reader
from tokenmill.types import Array, Json

FORMATS = ("arrow", "megatron", "nanotron", "llmc", "nanogpt")

LLMC_SHARD_TOKENS = 10**8
_LLMC_HEADERS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # Magic and version: for GPT-2 and for Llama 3.
_LLMC_HEADER_BYTES = 1024


def export_tokens(
    tokens: Tokens,
    out: Location,
    *,
    to: str,
    block_size: int | None = None,
    packing: str = "concat",
    last: str = "drop",
    overwrite: bool = False,
    resources: Resources,
) -> Json:
    """Writes the folder `out`. Any export fits the smallest memory budget, and the disk sets its pace."""
    reader = reader_of(tokens)
    require_choice("--to", to, FORMATS)
    if to != "arrow" and (block_size, packing, last) != (None, "concat", "drop"):
        raise UsageError(f"{to} cuts its own blocks as it trains, so leave out --block-size, --packing and --last")
    if block_size is None and (packing, last) != ("concat", "drop"):
        raise UsageError("--packing and --last are about blocks, so give --block-size too")
    if to == "nanogpt" and reader.dtype != "uint16":
        raise TokenmillError(
            f"nanoGPT reads 16-bit ids, and this tokenizer's go up to {reader.manifest.settings.vocab_size - 1:,}; "
            "use a vocabulary of at most 65,536, or another format"
        )
    if not reader.tokens:
        raise TokenmillError(f"{reader.folder} holds no tokens, so there is nothing to export")
    blocks = None if block_size is None else Packing(reader, block_size, packing, last, None)
    if blocks:
        blocks.report()
        if not blocks.blocks:
            raise TokenmillError(f"no block of {blocks.size:,} tokens can be filled; use --last pad, or a smaller size")
    with staging(out, overwrite) as target, closing(_all_ids(reader, resources.batch_bytes)) as ids:
        details = _STREAMS.get(to, partial(_arrow, blocks=blocks))(reader, ids, target, resources)
    made = f"{blocks.blocks:,} blocks" if blocks else f"{reader.tokens:,} tokens"
    progress.note(f"wrote {made} for {to} in {target.path}")
    return {"path": str(target.path), "format": to, "tokens": reader.tokens, **details, "files": target.names}


def _arrow(reader: Reader, ids: Iterator[Array], target: Staging, resources: Resources, blocks: Packing | None) -> Json:
    from tokenmill.dataset.arrow import write_documents, write_packed

    for _ in ids:  # This verifies the checksums, which reading rows out of order cannot.
        pass
    name, details = "data-00000-of-00001.arrow", blocks.summary if blocks else {"documents": reader.documents}
    with target.create(name) as file:
        if blocks:
            write_packed(file, blocks, resources.batch_bytes // 2)
        else:
            write_documents(file, reader, resources.batch_bytes // 2)
    state: Json = {
        "_data_files": [{"filename": name}],
        "_fingerprint": digest(orjson.dumps([reader.identity, details])),
        "_format_columns": None,
        "_format_kwargs": {},
        "_format_type": None,
        "_output_all_columns": False,
        "_split": None,
    }
    target.write("dataset_info.json", b"{}")
    target.write("state.json", orjson.dumps(state, option=orjson.OPT_INDENT_2))
    return details


def _megatron(reader: Reader, ids: Iterator[Array], target: Staging, resources: Resources) -> Json:
    prefix = "data_text_document"
    with target.create(f"{prefix}.bin") as file:
        file.writelines(run.data for run in ids)
    with target.create(f"{prefix}.idx") as file, progress.phase("writing the index"):
        file.writelines(index_bytes(lambda: reader.lengths(resources.batch_bytes // 8), reader.dtype))
    return {"documents": reader.documents, "prefix": str(target.path / prefix)}


def _nanotron(reader: Reader, ids: Iterator[Array], target: Staging, resources: Resources) -> Json:
    tokenizer = target.path / TOKENIZER
    if "|" in str(tokenizer) or "\n" in str(tokenizer):
        raise UsageError(f"nanotron's metadata cannot name a folder with '|' or a line end in it: {str(tokenizer)!r}")
    for name in reader.manifest.settings.tokenizer:
        target.write(f"{TOKENIZER}/{name}", reader.tokenizer_file(name))
    with target.create("data.ds") as file:
        file.writelines(run.data for run in ids)
    documents = position = 0
    with target.create("data.ds.index") as file, progress.phase("writing the index"):
        for lengths in reader.lengths(resources.batch_bytes // 8):
            # The reader's positions go wrong if an end is repeated, so empty documents are left out.
            file.write((lengths[lengths > 0].cumsum() + position).astype("<u8").data)
            documents, position = documents + int(np.count_nonzero(lengths)), position + int(lengths.sum())
    lines = [f"{tokenizer}|{np.dtype(reader.dtype).itemsize}", str(reader.tokens), _metric(reader.tokens)]
    target.write("data.ds.metadata", "\n".join(lines).encode(errors="surrogateescape"))
    return {"documents": documents, "tokenizer": str(tokenizer)}


def _llmc(reader: Reader, ids: Iterator[Array], target: Staging, resources: Resources) -> Json:
    """Shards are of even size, since the loader needs a whole batch in every one."""
    dtype = "uint16" if reader.dtype == "uint16" else "uint32"
    if dtype != "uint16":
        progress.note("these ids need llm.c's 32-bit Llama 3 layout, which its C loader for GPT-2 does not read")
    shards = -(-reader.tokens // min(resources.part_tokens, LLMC_SHARD_TOKENS))
    held = np.empty(0, reader.dtype)
    for shard in range(shards):
        wanted = reader.tokens * (shard + 1) // shards - reader.tokens * shard // shards
        with target.create(f"data_train_{shard + 1:06d}.bin") as file:  # Number 0 is by custom the validation shard.
            file.write(struct.pack("<3i", *_LLMC_HEADERS[dtype], wanted).ljust(_LLMC_HEADER_BYTES, b"\0"))
            while wanted:
                held = held if len(held) else next(ids)
                file.write(held[:wanted].data)
                held, wanted = held[wanted:], max(wanted - len(held), 0)
    next(ids, None)  # Runs the last checksum.
    return {"dtype": dtype}


def _nanogpt(reader: Reader, ids: Iterator[Array], target: Staging, resources: Resources) -> Json:
    with target.create("train.bin") as file:
        file.writelines(run.data for run in ids)
    target.write("meta.pkl", pickle.dumps({"vocab_size": reader.manifest.settings.vocab_size}, protocol=4))
    progress.note("nanoGPT also wants a val.bin: export a store of held-out text, and rename its train.bin")
    return {}


_STREAMS: dict[str, Callable[[Reader, Iterator[Array], Staging, Resources], Json]] = {
    "megatron": _megatron,
    "nanotron": _nanotron,
    "llmc": _llmc,
    "nanogpt": _nanogpt,
}


def _all_ids(reader: Reader, batch_bytes: int) -> Generator[Array]:
    """Ids are never negative, so the store's int32 serve as uint32 too."""
    with progress.phase("reading the store", reader.tokens, "tokens") as phase:
        for ids in reader.stream(batch_bytes):
            yield ids
            phase.advance(len(ids))


def _metric(tokens: int) -> str:
    """As datatrove prints a count, with the unit T."""
    thousands = min((len(str(tokens)) - 1) // 3, 5)
    return f"{tokens / 1000**thousands:.3g} {' kMGTP'[thousands].strip()}T"
