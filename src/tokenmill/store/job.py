"""Shards in, parts out. A local run sends all its shards through here, and a cluster's worker one at a time."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import NamedTuple

from tokenmill.encode.encoder import Encoded, Encoder
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.spec.spec import Spec
from tokenmill.store.builder import StoreBuilder
from tokenmill.store.manifest import StoreSettings
from tokenmill.store.writer import PartLimits, Stored, Writer, stored_of
from tokenmill.text.batch import Batch, Chunk, Ledger, Shard

MAX_CACHE_BYTES = 192 * MIB
CACHE_SHARE = 0.6  # Of the spare memory. The rest is for the vocabulary's tables, the readers and the index.


class Task(NamedTuple):
    number: int
    shard: Shard
    stored: Stored


class _Passed(NamedTuple):
    """Documents that an earlier run stored. They are read again, for the ledger, but not encoded."""

    ledger: Ledger
    source_bytes: int


class _Done(NamedTuple):
    batch: Batch
    ledger: Ledger
    encoded: Encoded


class _End:
    pass


_building = threading.Lock()


class Encoding:
    """All that it takes to write the parts of any shard. It pickles, until it has run."""

    def __init__(self, builder: StoreBuilder, spec: Spec, limits: PartLimits) -> None:
        self._builder, self._spec, self._limits = builder, spec, limits
        self._encoder: Encoder | None = None

    def run(self, tasks: Iterable[Task], resources: Resources, advance: Callable[[int], None]) -> None:
        """Brings the `stored` of each task up to date."""
        builder = self._builder
        with _building:
            self._encoder = self._encoder or _encoder_for(self._spec, builder.settings, resources)
        with Writer(builder.folder, builder.job, builder.settings.dtype, self._limits) as writer:
            _encode_shards(tasks, self._encoder, writer, resources, advance)

    def run_on_worker(self, task: Task, resources: Resources, advance: Callable[[int], None]) -> Stored:
        """Reads the receipts afresh, since a worker that died may have done some or all of this shard."""
        builder = self._builder
        builder.require_begun()
        stored = stored_of(builder.folder, builder.job, task.number, builder.is_present)
        if stored.ledger is None:
            self.run([task._replace(stored=stored)], resources, advance)
        else:
            advance(task.shard.size or 0)
        return stored


def _encoder_for(spec: Spec, settings: StoreSettings, resources: Resources) -> Encoder:
    return Encoder(
        spec,
        parse_special=settings.parse_special,
        prefix=settings.bos,
        suffix=settings.eos,
        dtype=settings.dtype,
        cache_bytes=min(int(resources.spare * CACHE_SHARE), MAX_CACHE_BYTES),
    )


def _encode_shards(
    tasks: Iterable[Task], encoder: Encoder, writer: Writer, resources: Resources, advance: Callable[[int], None]
) -> None:
    """One stream of chunks runs through the threads, so that they do not drain between shards."""

    def steps() -> Iterator[Task | Chunk | _Passed | _End]:
        for task in tasks:
            yield task
            yield from _after_stored(task, encoder.chunks(task.shard, resources.batch_bytes, resources.memory))
            yield _End()

    def work(step: Task | Chunk | _Passed | _End) -> Task | _Done | _Passed | _End:
        if isinstance(step, Task | _Passed | _End):
            return step
        batch = step.parse()
        return _Done(batch, Ledger.of(batch), encoder.encode(batch))

    read = Ledger()
    with closing(ordered_map(work, steps(), resources.threads)) as results:
        for result in results:
            match result:
                case _Done(batch, ledger, encoded):
                    writer.add(encoded.ids, encoded.lengths, encoded.special_spellings, batch.continues)
                    read += ledger
                    advance(batch.source_bytes)
                case _Passed(ledger, source_bytes):
                    read += ledger
                    advance(source_bytes)
                case Task(number, _, stored):
                    writer.begin(number, stored)
                    read = Ledger()
                case _End():
                    writer.end(asdict(read))


def _after_stored(task: Task, chunks: Iterator[Chunk]) -> Iterator[Chunk | _Passed]:
    """The chunks, with the stored documents passed over. This needs no seeking, so any input can resume."""
    documents = sum(part.documents for part in task.stored.parts)
    while documents:
        if (chunk := next(chunks, None)) is None:
            raise TokenmillError(
                f"{task.shard.name} is not what an earlier run began to store, as it has fewer documents; "
                "give it a new fingerprint= and use --overwrite"
            )
        batch = chunk.parse()
        ledger = Ledger.of(batch)
        if ledger.documents <= documents:
            documents -= ledger.documents
            yield _Passed(ledger, batch.source_bytes)
        else:
            # Which empty rows were skipped ones is known only for the whole batch, so the rest carries that count.
            yield _Passed(Ledger.of(Batch(batch.documents.slice(0, documents))), 0)
            yield Batch(batch.documents.slice(documents, len(batch.documents)), batch.source_bytes, batch.skipped)
            documents = 0
    yield from chunks
