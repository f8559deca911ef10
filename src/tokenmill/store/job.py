"""Shards in, parts out: on this machine's threads, or one shard at a time on a cluster's workers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from tokenmill.encode.encoder import BYTES_PER_BYTE, Encoded, Encoder, Encoding
from tokenmill.errors import TokenmillError
from tokenmill.execution import scheduler
from tokenmill.execution.compiling import expecting
from tokenmill.execution.job import Advance, Held, Shards, Task
from tokenmill.execution.resources import MIB, Resources
from tokenmill.spec.spec import Spec
from tokenmill.store.builder import StoreBuilder
from tokenmill.store.losses import require_shard_coverage
from tokenmill.store.manifest import StoreSettings
from tokenmill.store.tally import Tally
from tokenmill.store.writer import ShardWriter, Stored, StoreWriter, stored_of
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.ledger import Ledger
from tokenmill.types import Int64s

CACHE_BYTES = 210 * MIB  # For every four threads, which share one cache.
CACHE_SHARE = 0.4  # Of the spare memory. A cache that grows holds its old table for a moment.

_building = threading.Lock()


class _Done(NamedTuple):
    ledger: Ledger
    source_bytes: int
    file_ends: Sequence[int]
    encoded: Encoded | None = None  # None for documents that an earlier run stored.
    tallies: Mapping[str, Int64s] = {}
    continues: bool = False
    example: bytes = b""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.encoded or () if array is not None)


def encoder_for(spec: Spec, settings: StoreSettings, resources: Resources, guarded: Sequence[str] = ()) -> Encoding:
    """`guarded` are the tokens whose spellings inside conversations stay text."""
    cache_bytes = min(int(resources.spare * CACHE_SHARE), CACHE_BYTES * -(-resources.threads // 4))
    if settings.chat:
        from tokenmill.encode.chat.encoder import ChatEncoder

        return ChatEncoder(spec, guarded, dtype=settings.dtype, cache_bytes=cache_bytes)
    return Encoder(
        spec,
        parse_special=settings.parse_special,
        prefix=settings.bos,
        suffix=settings.eos,
        dtype=settings.dtype,
        cache_bytes=cache_bytes,
    )


@dataclass
class StoreJob:
    """Writes the parts of shards, and brings `stored` up to date for each. It pickles, until it has run."""

    task_bytes = 1
    round_shards = 1 << 30  # Parts need no checkpoint, so one round takes all.

    builder: StoreBuilder
    spec: Spec
    stored: dict[int, Stored]
    guarded: Sequence[str] = ()
    show: Callable[[bytes], None] | None = (
        None  # It gets the first document that the job encodes, if one is found soon.
    )
    accepts_loss: bool = False  # Whether the tokenizer may lose any share of the text.
    _encoder: Encoding | None = None

    def encoder(self, shards: Iterable[Shard], resources: Resources) -> Encoding:
        """The first call builds it, and compiles all that is missing to read and encode such shards."""
        with _building, expecting(resources, list(shards), Tally):
            self._encoder = self._encoder or encoder_for(self.spec, self.builder.settings, resources, self.guarded)
        return self._encoder

    def run(self, shards: Shards, resources: Resources, advance: Advance) -> None:
        builder, settings, encoder = self.builder, self.builder.settings, self.encoder(shards.values(), resources)
        tally = Tally(settings, self.spec.model.unknown_ids, self.spec.is_byte_level)

        def work_on(number: int, shard: Shard) -> _ShardEncoding:
            stored = self.stored[number]
            documents = sum(part.documents for part in stored.parts)
            writer = ShardWriter(store, number, stored)
            show = self.show if number == min(shards) else None
            return _ShardEncoding(shard, documents, encoder, tally, writer, resources, advance, show, self.accepts_loss)

        with StoreWriter(builder.folder, builder.job, settings.dtype, resources, builder.first_shard) as store:
            scheduler.run_shards(shards, work_on, resources)

    def task(self) -> Task:
        return replace(self, stored={})._run_on_worker

    def merge(self, results: Held) -> None:
        for stored in results.map(dict):
            self.stored |= stored

    def _run_on_worker(self, shards: Shards, resources: Resources, advance: Advance) -> dict[int, Stored]:
        """Reads the receipts afresh, since a worker that died may have done some or all of a shard."""
        builder = self.builder
        builder.require_begun()
        for number, shard in shards.items():
            self.stored[number] = stored_of(builder.folder, builder.job, number, builder.is_present)
            if self.stored[number].ledger:
                advance(shard.size or 0)
            else:
                self.run({number: shard}, resources, advance)
        return {number: self.stored[number] for number in shards}


@dataclass
class _ShardEncoding:
    shard: Shard
    stored_documents: int
    encoder: Encoding
    tally: Tally
    writer: ShardWriter
    resources: Resources
    advance: Advance
    show: Callable[[bytes], None] | None
    accepts_loss: bool
    read: Ledger = field(default_factory=Ledger)
    file_ends: list[int] = field(default_factory=list)

    def pieces(self) -> list[Iterator[scheduler.Task]]:
        """Receipts count documents, not pieces, so a shard that was begun is read in order."""
        pieces = [self.shard] if self.stored_documents else self.shard.pieces()
        return [self._tasks(piece) for piece in pieces]

    def take(self, done: _Done) -> None:
        if done.encoded:
            self.writer.add(done.encoded.ids, done.encoded.lengths, done.tallies, done.continues, done.encoded.mask)
        if self.show and done.example:
            self.show(done.example)
            self.show = None
        self.file_ends += [self.read.documents + end for end in done.file_ends]
        self.read += done.ledger
        self.advance(done.source_bytes)

    def finish(self) -> None:
        if not self.accepts_loss:
            require_shard_coverage(self.writer.totals | self.read.to_json(), self.shard.name)
        self.writer.end(self.read.to_json(), self.file_ends)

    def _encode(self, chunk: Chunk) -> _Done:
        batch = chunk.parse()
        encoded = self.encoder.encode(batch)
        tallies = self.tally.of(encoded, batch)
        example = batch.documents[int((encoded.lengths > 0).argmax())] if self.show and len(encoded.ids) else b""
        ledger = self.encoder.ledger(batch)
        return _Done(ledger, batch.source_bytes, batch.file_ends, encoded, tallies, batch.continues, example)

    def _tasks(self, piece: Shard) -> Iterator[scheduler.Task]:
        """Stored documents are read again, for the ledger. That needs no seeking, so any input can resume."""
        left = self.stored_documents
        for chunk in self.encoder.chunks(piece, self.resources.batch_bytes, self.resources.memory):
            if left:
                batch = chunk.parse()
                if (ledger := self.encoder.ledger(batch)).documents <= left:
                    left -= ledger.documents
                    yield partial(_Done, ledger, batch.source_bytes, batch.file_ends)
                    continue
                # Which empty rows were skipped ones is known only for the whole batch, so the rest carries that count.
                yield partial(_Done, self.encoder.ledger(Batch(batch.documents.slice(0, left))), 0, batch.file_ends)
                rest = batch.documents.slice(left, len(batch.documents))
                chunk, left = replace(batch, documents=rest, file_ends=()), 0
            yield scheduler.weighed(partial(self._encode, chunk), chunk, BYTES_PER_BYTE, self.resources)
        if left:
            raise TokenmillError(
                f"{self.shard.name} is not what an earlier run began to store, as it has fewer documents; "
                "give it a new fingerprint= and use --overwrite"
            )
