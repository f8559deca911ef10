"""Shards in, parts out: on this machine's threads, or one shard at a time on a cluster's workers."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tokenmill.encode.encoder import BYTES_PER_BYTE, Encoder, Encoding
from tokenmill.errors import TokenmillError
from tokenmill.execution import scheduler
from tokenmill.execution.compiling import expecting
from tokenmill.execution.jobs import Advance, RemoteResults, Shards, WorkerTask
from tokenmill.execution.resources import MIB, Resources
from tokenmill.pretokenize.unicode_version import require_on_worker
from tokenmill.spec.spec import Spec
from tokenmill.store.columns import COLUMNS, HASH, ROW
from tokenmill.store.manifest import StoreSettings
from tokenmill.store.output import OutputFolder
from tokenmill.store.page_crcs import crc_pages_in_kernel
from tokenmill.store.reader import Stream
from tokenmill.store.text_hashes import Fragment, FragmentHasher, hash_texts
from tokenmill.store.token_counts import TokenCounter, require_shard_coverage
from tokenmill.store.writer import Checkpoint, ShardWriter, StoreWriter, read_checkpoint
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.buffers import held_bytes
from tokenmill.text.statistics import Statistics
from tokenmill.types import Int64s

CACHE_BYTES = 210 * MIB  # For every four threads, which share one cache.
CACHE_SHARE = 0.4  # Of the spare memory. A cache that grows holds its old table for a moment.

_building = threading.Lock()


def encoder_for(spec: Spec, settings: StoreSettings, resources: Resources, guarded: Sequence[str] = ()) -> Encoding:
    """`guarded` are the tokens that stay text inside conversations."""
    require_on_worker(spec, settings.unicode_tables)
    cache_bytes = min(int(resources.spare * CACHE_SHARE), CACHE_BYTES * -(-resources.threads // 4))
    if settings.chat:
        from tokenmill.chat.encoder import ChatEncoder

        with expecting(resources, ChatEncoder):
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
class EncodedBatch:
    """What a store takes of a batch. Documents that an earlier run stored are only read, and have no `lengths`."""

    read: Statistics
    source_bytes: int
    file_ends: list[list[int]]  # For each file that ends in it, its documents and rows up to there.
    schema: Any  # Of the kept columns.
    lengths: Int64s | None = None
    columns: dict[str, Any] = field(default_factory=dict)
    counts: Mapping[str, Int64s] = field(default_factory=dict)
    continues: bool = False
    example: bytes = b""

    @classmethod
    def unencoded(cls, batch: Batch, encoder: Encoding) -> "EncodedBatch":
        rows = list(batch.file_ends)
        documents = rows if batch.passed is None else np.flatnonzero(batch.passed).searchsorted(rows).tolist()
        schema = None if batch.columns is None else batch.columns.schema
        return cls(
            encoder.statistics(batch), batch.source_bytes, [*map(list, zip(documents, rows, strict=True))], schema
        )

    @classmethod
    def encode(cls, batch: Batch, encoder: Encoding, counter: TokenCounter | None = None) -> "EncodedBatch":
        encoded, result = encoder.encode(batch), cls.unencoded(batch, encoder)
        columns = {name: column.extract(batch, encoded) for name, column in COLUMNS.items()}
        result.columns = {name: values for name, values in columns.items() if values is not None}
        result.lengths, result.continues = encoded.lengths, batch.continues
        result.counts = counter.count(encoded, batch) if counter else {}
        return result

    @property
    def nbytes(self) -> int:
        arrays = (self.lengths, *self.columns.values(), *self.counts.values())
        return sum(held_bytes(array) for array in arrays if array is not None)


class ShardPosition:
    """Follows a shard's batches in order, and fills in what depends on those before."""

    def __init__(self) -> None:
        self.read, self._hasher = Statistics(), FragmentHasher()
        self.file_ends: list[list[int]] = []

    def advance(self, batch: EncodedBatch) -> None:
        documents, rows = self.read.documents, self.read.documents + self.read.filtered
        if batch.columns:
            batch.columns[ROW] += rows
            if isinstance(batch.columns[HASH], Fragment):
                batch.columns[HASH] = self._hasher.add(batch.columns[HASH])
        self.file_ends += [[documents + end[0], rows + end[1]] for end in batch.file_ends]
        self.read += batch.read


@dataclass
class StoreJob:
    """Writes the parts of shards, and brings `checkpoints` up to date for each. It pickles, until it has run."""

    task_bytes = 1
    round_shards = 1 << 30  # Each part has its own checkpoint, so one round takes all.

    output: OutputFolder
    spec: Spec
    checkpoints: dict[int, Checkpoint]
    guarded: Sequence[str] = ()
    accepts_loss: bool = False  # Whether the tokenizer may lose any share of the text.
    schema: Any = None  # The kept columns of all that has been seen, so that a clash stops the job early.
    show: Callable[[bytes], None] | None = None  # It gets the first document that is encoded, if one is found soon.
    _encoder: Encoding | None = None

    def encoder(self, shards: Iterable[Shard], resources: Resources) -> Encoding:
        """The first call builds it, and compiles all that is missing to read and encode such shards."""
        with _building, expecting(resources, list(shards), TokenCounter, hash_texts, crc_pages_in_kernel):
            self._encoder = self._encoder or encoder_for(self.spec, self.output.settings, resources, self.guarded)
        return self._encoder

    def run(self, shards: Shards, resources: Resources, advance: Advance) -> None:
        output, settings, encoder = self.output, self.output.settings, self.encoder(shards.values(), resources)
        counter = TokenCounter(settings, self.spec.model.unknown_ids, self.spec.is_byte_level)

        def work_on(number: int, shard: Shard) -> _ShardEncoding:
            stored, writer = self.checkpoints[number].documents, ShardWriter(store, number, self.checkpoints[number])
            show = self.show if number == min(shards) else None
            return _ShardEncoding(self, shard, stored, encoder, counter, writer, resources, advance, show)

        place = output.folder, output.job, settings.dtype
        with StoreWriter(*place, resources, output.first_shard, crc_pages_in_kernel) as store:
            scheduler.run_shards(shards, work_on, resources)

    def task(self) -> WorkerTask:
        return replace(self, checkpoints={})._run_on_worker

    def merge(self, results: RemoteResults) -> None:
        for checkpoints in results.map(dict):
            self.checkpoints |= checkpoints

    def _run_on_worker(self, shards: Shards, resources: Resources, advance: Advance) -> dict[int, Checkpoint]:
        """Reads the checkpoints afresh, since a worker that died may have done some or all of a shard."""
        output = self.output
        output.require_begun()
        for number, shard in shards.items():
            self.checkpoints[number] = read_checkpoint(output.folder, output.job, number, output.is_present)
            if self.checkpoints[number].read:
                advance(shard.size or 0)
            else:
                self.run({number: shard}, resources, advance)
        return {number: self.checkpoints[number] for number in shards}


@dataclass
class _ShardEncoding:
    job: StoreJob
    shard: Shard
    stored_documents: int
    encoder: Encoding
    counter: TokenCounter
    writer: ShardWriter
    resources: Resources
    advance: Advance
    show: Callable[[bytes], None] | None
    position: ShardPosition = field(default_factory=ShardPosition)
    schema: Any = None

    def pieces(self) -> list[Iterator[scheduler.Task]]:
        """Checkpoints count documents, not pieces, so a shard that was begun is read in order."""
        pieces = [self.shard] if self.stored_documents else self.shard.pieces()
        return [self._tasks(piece) for piece in pieces]

    def take(self, batch: EncodedBatch) -> None:
        self.position.advance(batch)
        if batch.schema is not None:
            self._unify(batch.schema)
        if batch.lengths is not None:
            columns = {name: Stream([values]) for name, values in batch.columns.items()}
            self.writer.add(batch.lengths, columns, batch.counts, batch.continues)
        if self.show and batch.example:
            self.show(batch.example)
            self.show = None
        self.advance(batch.source_bytes)

    def finish(self) -> None:
        found = Checkpoint(read=self.position.read.to_json(), file_ends=self.position.file_ends)
        if not self.job.accepts_loss:
            require_shard_coverage(self.writer.totals | (found.read or {}), self.shard.name)
        if self.schema is not None:
            from tokenmill.store.kept import encode_schema

            found.schema = encode_schema(self.schema)
        self.writer.end(found)

    def _unify(self, schema: Any) -> None:
        from tokenmill.text.columns import unify_schemas

        before, self.schema = self.schema, unify_schemas(self.schema, schema)
        if before is None or not before.equals(self.schema, check_metadata=True):
            with _building:
                self.job.schema = unify_schemas(self.job.schema, self.schema)

    def _encode(self, chunk: Chunk) -> EncodedBatch:
        result = EncodedBatch.encode(batch := chunk.parse(), self.encoder, self.counter)
        if self.show and result.lengths is not None and result.lengths.any():
            result.example = batch.documents[int((result.lengths > 0).argmax())]
        return result

    def _tasks(self, piece: Shard) -> Iterator[scheduler.Task]:
        """Stored documents are read again, for the statistics. That needs no seeking, so any input can resume."""
        left = self.stored_documents
        for chunk in self.encoder.chunks(piece, self.resources.batch_bytes, self.resources.memory):
            if left:
                batch = chunk.parse()
                documents = len(batch.documents) - batch.continues
                stored, rest = (batch, None) if documents <= left else batch.split_at(left)
                yield partial(EncodedBatch.unencoded, stored, self.encoder)
                left -= min(documents, left)
                if rest is None:
                    continue
                chunk = rest
            yield scheduler.weighed(partial(self._encode, chunk), chunk, BYTES_PER_BYTE, self.resources)
        if left:
            raise TokenmillError(
                f"{self.shard.name} is not what an earlier run began to store, as it has fewer documents; "
                "give it a new fingerprint= and use --overwrite"
            )
