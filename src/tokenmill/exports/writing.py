"""What the writers of all formats share. They stream, so memory does not grow with the store."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tokenmill import progress
from tokenmill.execution.resources import Resources
from tokenmill.exports.staging import Staging
from tokenmill.store.columns import IDS, MASK
from tokenmill.store.reader import Stream
from tokenmill.store.store import Store
from tokenmill.types import Array, Int64s

TRAIN, VALIDATION = "train", "validation"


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


def offsets_of(lengths: Array) -> Int64s:
    """Where each of several rows starts when they lie end to end, and where the last one stops."""
    return np.concatenate([[0], lengths.cumsum()])
