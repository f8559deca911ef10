"""The layouts of other trainers. Each is streamed, so memory does not grow with the store."""

import pickle
import struct
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import orjson

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks
from tokenmill.dataset.mixing import Mix
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import Resources
from tokenmill.export.shuffling import Shuffled
from tokenmill.export.staging import Staging
from tokenmill.store.manifest import TOKENIZER, digest
from tokenmill.store.megatron import index_bytes
from tokenmill.store.reader import Documents, Stream
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.types import Array, Int64s, Json

TRAIN, VALIDATION = "train", "validation"

LLMC_SHARD_TOKENS = 10**8
_LLMC_HEADERS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}  # Magic and version: for GPT-2 and for Llama 3.
_LLMC_HEADER_BYTES = 1024

Text = Documents | Shuffled


@dataclass(frozen=True)
class Export:
    """Writes the splits of one export. Each method takes a split's name and content, and gives its summary."""

    target: Staging
    store: Store  # The first, for its tokenizer.
    resources: Resources
    has_validation: bool
    tokenizer_name: str | None

    def arrow(self, split: str, text: Text) -> Json:
        from tokenmill.dataset.arrow import write_documents

        size = self.resources.batch_bytes
        masks = Stream(text.stream(size // 2, masks=True)) if self.store.manifest.settings.chat else None
        with self.target.create(self._arrow_file(split, text.identity)) as file, closing(self._ids(text)) as ids:
            write_documents(file, self._lengths(text), Stream(ids), size // 2, masks)
        return {"documents": text.documents}

    def arrow_blocks(self, split: str, blocks: Blocks | Mix, identity: str) -> None:
        from tokenmill.dataset.arrow import write_packed

        with self.target.create(self._arrow_file(split, identity)) as file:
            write_packed(file, blocks, self.resources.batch_bytes // 8, self.resources.threads)

    def megatron(self, split: str, text: Text) -> Json:
        prefix = "data_text_document" if split == TRAIN else "valid_text_document"
        self._write_ids(f"{prefix}.bin", text)
        with self.target.create(f"{prefix}.idx") as file, progress.phase("writing the index"):
            file.writelines(index_bytes(lambda: self._lengths(text), self._dtype))
        return {"documents": text.documents, "prefix": str(self.target.path / prefix)}

    def nanotron(self, split: str, text: Text) -> Json:
        """The reader searches subfolders too, so neither split's folder may lie inside the other's."""
        name, tokenizer = f"{self._folder(split)}data.ds", self.tokenizer_name or str(self.target.path / TOKENIZER)
        if "|" in tokenizer or "\n" in tokenizer:
            raise UsageError(f"nanotron's metadata cannot name a tokenizer with '|' or a line end: {tokenizer!r}")
        self._write_ids(name, text)
        documents = position = 0
        with self.target.create(f"{name}.index") as file, progress.phase("writing the index"):
            for lengths in self._lengths(text):
                # The reader's positions go wrong if an end is repeated, so empty documents are left out.
                file.write((lengths[lengths > 0].cumsum() + position).astype("<u8").data)
                documents, position = documents + int(np.count_nonzero(lengths)), position + int(lengths.sum())
        lines = [f"{tokenizer}|{np.dtype(self._dtype).itemsize}", str(text.tokens), _metric(text.tokens)]
        self.target.write(f"{name}.metadata", "\n".join(lines).encode(errors="surrogateescape"))
        if split == TRAIN:
            for each in self.store.manifest.settings.tokenizer:
                self.target.write(f"{TOKENIZER}/{each}", self.store.tokenizer_file(each))
            if not self.tokenizer_name:
                progress.note(f"any other export for the same nanotron run needs --tokenizer-name {tokenizer}")
        return {"documents": documents, "tokenizer": tokenizer}

    def llmc(self, split: str, text: Text) -> Json:
        """Shards are of even size, since the loader needs a whole batch in every one."""
        dtype = "uint16" if self._dtype == "uint16" else "uint32"
        if dtype != "uint16" and split == TRAIN:
            progress.note("these ids need llm.c's 32-bit Llama 3 layout, which its C loader for GPT-2 does not read")
        shards = -(-text.tokens // min(self.resources.part_tokens, LLMC_SHARD_TOKENS))
        with closing(self._ids(text)) as runs:
            ids = Stream(runs)
            for shard in range(shards):
                tokens = text.tokens * (shard + 1) // shards - text.tokens * shard // shards
                name = f"data_train_{shard + 1:06d}.bin" if split == TRAIN else f"data_val_{shard:06d}.bin"
                with self.target.create(name) as file:
                    file.write(struct.pack("<3i", *_LLMC_HEADERS[dtype], tokens).ljust(_LLMC_HEADER_BYTES, b"\0"))
                    file.writelines(run.data for run in ids.take(tokens))
            ids.finish()
        return {"dtype": dtype}

    def nanogpt(self, split: str, text: Text) -> Json:
        self._write_ids("train.bin" if split == TRAIN else "val.bin", text)
        if split == TRAIN:
            self.target.write("meta.pkl", pickle.dumps(_nanogpt_meta(self.store), protocol=4))
            progress.note("nanoGPT's sample.py will encode a prompt by character, not as this tokenizer would")
        if not self.has_validation:
            progress.note("nanoGPT also wants a val.bin, which --validation 0.001 would write")
        return {}

    @property
    def _dtype(self) -> str:
        return self.store.manifest.settings.dtype

    def _folder(self, split: str) -> str:
        return f"{split}/" if self.has_validation else ""

    def _lengths(self, text: Text) -> Iterator[Int64s]:
        return text.lengths(self.resources.batch_bytes // 8)

    def _ids(self, text: Text) -> Generator[Array]:
        """Ids are never negative, so the store's int32 serve as uint32 too."""
        with progress.phase("exporting", text.tokens, "tokens") as phase:
            for ids in text.stream(self.resources.batch_bytes, self.resources.threads):
                yield ids
                phase.advance(len(ids))

    def _write_ids(self, name: str, text: Text) -> None:
        with self.target.create(name) as file, closing(self._ids(text)) as ids:
            file.writelines(run.data for run in ids)

    def _arrow_file(self, split: str, identity: str) -> str:
        """Writes what `save_to_disk` would put beside a split's Arrow file, and gives that file's name."""
        folder, name = self._folder(split), "data-00000-of-00001.arrow"
        state: Json = {
            "_data_files": [{"filename": name}],
            "_fingerprint": digest(identity.encode()),
            "_format_columns": None,
            "_format_kwargs": {},
            "_format_type": None,
            "_output_all_columns": False,
            "_split": None,
        }
        self.target.write(f"{folder}dataset_info.json", b"{}")
        self.target.write(f"{folder}state.json", orjson.dumps(state, option=orjson.OPT_INDENT_2))
        if split == VALIDATION:
            self.target.write("dataset_dict.json", orjson.dumps({"splits": [TRAIN, VALIDATION]}))
        return folder + name


def _nanogpt_meta(store: Store) -> Json:
    """`sample.py` joins `itos[id]` to decode, and looks each character of its prompt up in `stoi`."""
    tokenizer, settings = tokenizer_of(store), store.manifest.settings
    # A decoder drops the space before the first token and not before others, so each is decoded after another.
    before = tokenizer.encode("a").tolist()
    skipped, itos = len(tokenizer.decode(before)), dict.fromkeys(range(settings.vocab_size), "")
    for token in itos:
        with suppress(TokenmillError):  # An id that the vocabulary leaves out.
            itos[token] = tokenizer.decode([*before, token])[skipped:]
    # Later entries win. The default prompt is a line end, which some vocabularies have no token for.
    stoi = {"\n": (settings.eos or [settings.pad_id])[-1]}
    stoi |= {text[1]: token for token, text in itos.items() if len(text) == 2 and text[0] == " "}
    stoi |= {text: token for token, text in itos.items() if len(text) == 1 and text != "\N{REPLACEMENT CHARACTER}"}
    return {"vocab_size": settings.vocab_size, "itos": itos, "stoi": stoi}


def _metric(tokens: int) -> str:
    """As datatrove prints a count, with the unit T."""
    thousands = min((len(str(tokens)) - 1) // 3, 5)
    return f"{tokens / 1000**thousands:.3g} {' kMGTP'[thousands].strip()}T"
