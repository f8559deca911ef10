"""What the rest of tokenmill sees of a corpus: shards, that yield chunks, that parse to batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:  # Reading a store needs `Ledger`, and must not load the compiler for it.
    from tokenmill.text.strings import Strings


@dataclass(frozen=True, eq=False)
class Batch:
    """Consecutive documents in valid UTF-8. A null, empty or skipped row keeps its place as an empty string.

    A document far longer than a batch comes in fragments: consecutive batches of one non-empty string each, cut between
    any two characters and linked by `continued` and `continues`.
    """

    documents: "Strings"
    source_bytes: int = 0  # The share of `Shard.size` that this batch stands for.
    skipped: int = 0  # Bad rows that `on_error="skip"` left empty.
    continued: bool = False  # The document began in the batch before.
    continues: bool = False  # The document goes on in the batch after.
    file_ends: tuple[int, ...] = ()  # For each file that ends in this batch, the batch's documents up to that end.
    replaced: int = 0  # Characters that `on_error="replace"` put in. A fragment's are in the batch after its document.
    guessed: frozenset[tuple[str, str]] = frozenset()  # What a reader guessed, and how: ("column", "body").

    @property
    def size(self) -> int:
        return self.documents.size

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
    name: str  # Where it comes from, for messages.
    size: int | None  # Its bytes at the source, if known: the measure of progress.

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        """Its documents, about `batch_bytes` at a time. Threads may take turns to ask for the next chunk."""
        raise NotImplementedError

    def pieces(self) -> Sequence["Shard"]:
        """The same documents as smaller shards, which different threads may read at once."""
        return [self]

    def within(self, memory: int | None) -> "Shard":
        """The same shard, which refuses to read what cannot fit in a budget of `memory` bytes."""
        return self


@dataclass(frozen=True)
class Ledger:
    """What was read. `documents` counts every row, the empty and the skipped ones too."""

    documents: int = 0
    bytes: int = 0
    empty: int = 0
    skipped: int = 0
    replaced: int = 0
    guessed: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def of(cls, batch: Batch) -> "Ledger":
        documents, empty = len(batch.documents) - batch.continues, int((batch.documents.lengths == 0).sum())
        return cls(documents, batch.documents.size, empty - batch.skipped, batch.skipped, batch.replaced, batch.guessed)

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "Ledger":
        guessed = frozenset((what, value) for what, values in record.get("guessed", {}).items() for value in values)
        replaced = record.get("replaced", 0)
        return cls(record["documents"], record["bytes"], record["empty"], record["skipped"], replaced, guessed)

    def to_json(self) -> dict[str, Any]:
        """For summaries and stored files. `replaced` and `guessed` are there only if something was."""
        guessed: dict[str, list[str]] = {}
        for what, value in sorted(self.guessed):
            guessed.setdefault(what, []).append(value)
        counts = {"documents": self.documents, "bytes": self.bytes, "empty": self.empty, "skipped": self.skipped}
        return counts | {name: value for name, value in (("replaced", self.replaced), ("guessed", guessed)) if value}

    def __add__(self, other: "Ledger") -> "Ledger":
        return Ledger(
            self.documents + other.documents,
            self.bytes + other.bytes,
            self.empty + other.empty,
            self.skipped + other.skipped,
            self.replaced + other.replaced,
            self.guessed | other.guessed,
        )
