"""What the rest of tokenmill sees of a corpus: shards, that yield chunks, that parse to batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import Strings
from tokenmill.types import Array

LONG_BATCHES = 4  # A document longer than so many batches comes in fragments.


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive documents in valid UTF-8. A null, empty or skipped row keeps its place as an empty string.

    A document far longer than a batch comes in fragments: consecutive batches of one non-empty string each, cut between
    any two characters and linked by `continued` and `continues`.
    """

    documents: Strings
    source_bytes: int = 0  # The share of `Shard.size` that this batch stands for.
    skipped: int = 0  # Bad rows that `on_error="skip"` left empty.
    continued: bool = False  # The document began in the batch before.
    continues: bool = False  # The document goes on in the batch after.
    file_ends: tuple[int, ...] = ()  # For each file that ends in this batch, the batch's documents up to that end.
    replaced: int = 0  # Characters that `on_error="replace"` put in. A fragment's are in the batch after its document.
    guessed: frozenset[tuple[str, str]] = frozenset()  # What a reader guessed, and how: ("column", "body").
    # The values that `--keep` names, as a pyarrow.Table with a row for each document that ends here. None if none does.
    columns: Any = None
    upcoming_columns: Any = None  # In a fragment that `continues`, the row that its document will have.
    # For each document that was read and ends here, whether `--where` let it into the batch. None if it let in all.
    passed: Array | None = None  # `file_ends` count the rejected ones too.
    found: tuple[str, ...] = ()  # With `--keep` or `--where`, columns that the rows are known to have.

    @property
    def size(self) -> int:
        return self.documents.size

    @property
    def rows_read(self) -> int:
        """The documents that end here, and those that `--where` rejected."""
        return len(self.documents) - self.continues if self.passed is None else len(self.passed)

    @property
    def statistics(self) -> Statistics:
        documents = len(self.documents) - self.continues
        empty = len(self.documents) - int(np.count_nonzero(self.documents.lengths))
        counts = documents, self.size, empty - self.skipped, self.skipped, self.replaced
        return Statistics(*counts, self.guessed, filtered=self.rows_read - documents)

    def split_at(self, count: int) -> tuple["Batch", "Batch"]:
        """Cuts a batch of whole documents after `count` of them. Rows that were rejected at the cut go to the rest.

        Which empty rows were skipped is known only for the whole batch, so the rest has that and the other counts.
        """
        rows = count if self.passed is None or not count else int(np.flatnonzero(self.passed)[count - 1]) + 1
        columns = (None, None) if self.columns is None else (self.columns[:count], self.columns[count:])
        passed = (None, None) if self.passed is None else (self.passed[:rows], self.passed[rows:])
        ends = tuple(end for end in self.file_ends if end <= rows)
        head = Batch(self.documents.slice(0, count), file_ends=ends, columns=columns[0], passed=passed[0])
        documents = self.documents.slice(count, len(self.documents))
        ends = tuple(end - rows for end in self.file_ends if end > rows)
        return head, replace(self, documents=documents, file_ends=ends, columns=columns[1], passed=passed[1])

    def parse(self) -> "Batch":
        return self


class Chunk(Protocol):
    """Input whose parsing can wait for a worker thread. Fragments never wait: they are plain `Batch` objects."""

    @property
    def size(self) -> int:
        """About its bytes of text."""

    def parse(self) -> Batch: ...


class Shard:
    """Whole documents in input order: the unit of resuming and of distribution.

    How a corpus falls into shards and pieces depends on the corpus alone, never on threads, memory or cluster.
    """

    portable = False  # Whether it pickles as a description, which another process can read without this one.
    remote = False  # Whether reading it mostly waits for a network.
    pinned = False  # Whether it is the user's own iterable, which only the calling thread may read.
    window_bytes = 0  # What each of its open pieces holds for a large zstd window, beside the usual buffers.
    page_bytes = 0  # What each of its open pieces may hold for decoded pages. Unlike a window, it is an estimate.
    library_bytes = 0  # What the libraries for `--keep` and `--where` take, once for the process.
    process_bytes = 0  # If Python converts its rows, what a process takes to load the libraries for that.
    name: str  # Where it comes from, for messages.
    size: int | None  # Its bytes at the source, if known: the measure of progress.

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        """Its documents, about `batch_bytes` at a time. Threads may take turns to ask for the next chunk."""
        raise NotImplementedError

    def pieces(self) -> Sequence["Shard"]:
        """The same documents as smaller shards, which different threads may read at once."""
        return [self]

    def preview(self) -> "Shard | None":
        """A copy to look into before the job, or None if reading would use the shard up."""
        return None

    def within(self, memory: int | None) -> "Shard":
        """The same shard, which refuses to read what cannot fit in a budget of `memory` bytes."""
        return self
