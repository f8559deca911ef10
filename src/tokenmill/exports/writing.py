"""The table of formats, and what their writers share. They stream, and the files appear when all are whole."""

import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from tokenmill import progress
from tokenmill.dataset.saved_mix import holds_mix
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import Resources
from tokenmill.files.folders import LocalFolder, Location, folder_at
from tokenmill.files.local import exclusively, writing
from tokenmill.store.columns import IDS, MASK
from tokenmill.store.manifest import LOCK, holds_store, is_plain_name, seal, unseal
from tokenmill.store.reader import Stream
from tokenmill.store.saved_view import holds_view
from tokenmill.store.store import Store
from tokenmill.text.strings import offsets_of
from tokenmill.types import Array, Int64s

RECORD = ".tokenmill-export.json"  # Lists the files that `overwrite` may delete.
STAGE = ".tokenmill-staging"

TRAIN, VALIDATION = "train", "validation"


class Staging:
    def __init__(self, root: Path, owned: list[str]) -> None:
        self.root, self._owned, self._prefix = root, owned, ""
        self.names: list[str] = []  # From the root.

    @property
    def path(self) -> Path:
        return self.root / self._prefix

    def within(self, subfolder: str) -> "Staging":
        inner = copy(self)
        inner._prefix = f"{subfolder}/"
        return inner

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        if os.path.lexists(self.path / name) and self._prefix + name not in self._owned:
            raise TokenmillError(
                f"{self.path / name} is in the way, and no export wrote it; move it, or choose another folder"
            )
        self.names.append(self._prefix + name)
        return LocalFolder(self.root / STAGE).create(self._prefix + name)

    def scratch(self, name: str) -> Path:
        """A place for a file that goes when the export ends."""
        with writing(self.root / STAGE):
            (self.root / STAGE).mkdir(exist_ok=True)
        return self.root / STAGE / f".{name}"

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)


@contextmanager
def staging(out: Location, overwrite: bool) -> Iterator[Staging]:
    """A failure leaves an earlier export as it was. Files move into place in the order in which they were created."""
    folder = folder_at(out)
    if not isinstance(folder, LocalFolder):
        raise UsageError(f"an export is written to a local folder, not to {folder}; copy it there afterwards")
    if holds_store(folder) or holds_view(folder) or holds_mix(folder):
        raise TokenmillError(f"{folder} is a token store or a view of one, or a saved mix; export to another folder")
    with exclusively(folder.path / LOCK, folder):
        record = unseal(folder.read(RECORD), f"{folder}/{RECORD}") if folder.size(RECORD) else None
        owned = list(filter(is_plain_name, record["files"])) if record else []
        present = [name for name in sorted(folder.sizes()) if not name.startswith(".")]
        if present and not overwrite and (not record or record["finished"]):
            raise TokenmillError(f"{folder} already holds {present[0]}; use --overwrite, or choose another folder")
        stage = folder.path / STAGE
        shutil.rmtree(stage, ignore_errors=True)
        try:
            target = Staging(folder.path, owned)
            yield target
            folder.write(RECORD, seal({"files": [*owned, *target.names], "finished": False}))
            folder.remove(reversed(owned))
            for name in target.names:
                with writing(folder.path / name):
                    (folder.path / name).parent.mkdir(exist_ok=True)
                    (stage / name).replace(folder.path / name)
            folder.write(RECORD, seal({"files": target.names, "finished": True}))
        finally:
            shutil.rmtree(stage, ignore_errors=True)


class Format(NamedTuple):
    module: str  # In this package. It has `write_documents`, `write_blocks` or both, which give a split's summary.
    documents: bool = True  # It can hold whole documents, of which the trainer makes its own blocks.
    blocks: bool = False
    masks: bool = False
    splits_at_eos: bool = False  # The trainer takes each EOS, and nothing else, for the end of a document.
    keeps_order: bool = False  # The trainer does not shuffle.
    # Its samples are the blocks, if those lie end to end and its sequence length is their size plus this.
    sample_offset: int | None = 0
    names_tokenizer: bool = False
    text: bool = False  # It holds the text, not the ids.
    max_vocab_size: int | None = None


FORMATS = {
    "arrow": Format("arrow", blocks=True, masks=True),
    "megatron": Format("megatron", splits_at_eos=True),
    "megatron-bridge": Format("megatron_bridge", documents=False, blocks=True, masks=True),
    "olmo": Format("olmo", masks=True, splits_at_eos=True),
    "nanotron": Format("nanotron", splits_at_eos=True, keeps_order=True, sample_offset=-1, names_tokenizer=True),
    "llmc": Format("llmc"),
    "nanogpt": Format("nanogpt", sample_offset=None, max_vocab_size=1 << 16),
    "jsonl": Format("text", text=True),
    "parquet": Format("text", text=True),
}


class Text(Protocol):
    """Documents in the order in which they are written. The methods are those of `Documents`."""

    name: str
    documents: int

    @property
    def tokens(self) -> int: ...

    def lengths(self, run: int) -> Iterator[Int64s]: ...

    def stream(self, batch_bytes: int, threads: int = 1, *, column: str = IDS) -> Iterator[Array]: ...


class Eos(NamedTuple):
    """The token by which a trainer is to find the ends of documents."""

    id: int
    token: str
    is_added: bool  # The documents lack it, so the writer puts it after each.


@dataclass(frozen=True)
class Export:
    to: str
    target: Staging
    store: Store  # The first, for its tokenizer.
    resources: Resources
    has_masks: bool
    has_validation: bool
    tokenizer_name: str | None
    eos: Eos | None  # For the formats that split at it.
    on_error: str  # For those that hold text.

    @property
    def dtype(self) -> str:
        return self.store.manifest.settings.dtype

    def folder(self, split: str) -> str:
        return f"{split}/" if self.has_validation else ""

    def lengths(self, text: Text) -> Iterator[Int64s]:
        return text.lengths(max(self.resources.batch_bytes // 8, 1))

    def ids(self, text: Text) -> Generator[Array]:
        """Ids are never negative, so the store's int32 serve as uint32 too."""
        with progress.phase("exporting", text.tokens, "tokens") as phase:
            for ids in text.stream(self.resources.batch_bytes, self.resources.threads):
                yield ids
                phase.advance(len(ids))

    def write_ids(self, name: str, text: Text) -> None:
        with self.target.create(name) as file, closing(self.ids(text)) as ids:
            file.writelines(run.data for run in ids)

    def batches(self, text: Text) -> Generator[tuple[Int64s, Iterator[Array], Iterator[Array]]]:
        """Whole documents at a time, but for empty ones: their lengths, ids and masks, which the caller must use up.

        A batch ends with the document that fills it, which may be huge. So its ids and masks come in runs.
        """
        size = max(self.resources.batch_bytes // 2, 1)
        with closing(self.ids(text)) as runs:
            ids, masks = Stream(runs), Stream(text.stream(size, column=MASK) if self.has_masks else iter(()))
            for lengths in batch_lengths(text, size):
                tokens = int(lengths.sum())
                yield lengths, ids.take(tokens), masks.take(tokens * self.has_masks)
            ids.finish()
            masks.finish()


def batch_lengths(text: Text, tokens: int) -> Iterator[Int64s]:
    """The lengths of the documents that are not empty, in batches that each end as they reach so many `tokens`."""
    for run in text.lengths(max(tokens // 4, 1)):
        lengths = run[run > 0]
        offsets, first = offsets_of(lengths), 0
        while first < len(lengths):
            stop = min(int(offsets.searchsorted(offsets[first] + tokens)), len(lengths))
            yield lengths[first:stop]
            first = stop
