"""Streams a corpus once through all the tokenizers, and works out the figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, tee, zip_longest
from operator import itemgetter

import numpy as np

from tokenmill import progress
from tokenmill.comparison.counting import count_ids, count_words
from tokenmill.comparison.sample import Sample
from tokenmill.encode.encoder import Encoder
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.text.batch import Batch, Chunk, Ledger, Shard
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import Tokenizer, spec_of
from tokenmill.types import Int64s, Json

SAMPLED_PASSAGES = 1000  # Over all sources, though each gets at least one.
CACHE_BYTES = 128 * MIB


class Compared:
    """A tokenizer under comparison."""

    def __init__(self, name: str, tokenizer: Tokenizer, cache_bytes: int) -> None:
        self.name, self.tokenizer, self.vocab_size = name, tokenizer, tokenizer.vocab_size
        self.encoder = Encoder(spec_of(tokenizer), cache_bytes=cache_bytes)
        model = spec_of(tokenizer).model
        ids = model.ids if model.byte_fallback else {}
        self.unknown_ids, self.byte_ids = model.unknown_ids, [ids[token] for token in BYTE_TOKENS if token in ids]

    def round_trip_failures(self, passages: list[str]) -> int:
        encoded = self.encoder.encode(Batch(Strings.of(passages)))
        each = np.split(encoded.ids, encoded.lengths.cumsum()[:-1])
        return sum(self.tokenizer.decode(ids) != passage for ids, passage in zip(each, passages, strict=False))


@dataclass
class Totals:
    """What adds up over batches and sources. `uses` and `failures` go by the number of the tokenizer."""

    ledger: Ledger = field(default_factory=Ledger)
    words: int = 0
    sampled: int = 0
    uses: dict[int, Int64s] = field(default_factory=dict)  # How often each id occurs.
    failures: dict[int, int] = field(default_factory=dict)

    def add(self, other: "Totals") -> None:
        self.ledger += other.ledger
        self.words += other.words
        self.sampled += other.sampled
        self.uses |= {number: self.uses.get(number, 0) + uses for number, uses in other.uses.items()}
        self.failures |= {number: self.failures.get(number, 0) + count for number, count in other.failures.items()}


@dataclass(frozen=True)
class _Task:
    source: int
    chunk: Chunk
    tokenizers: Sequence[int]  # Those that encode it.
    original: bool  # Whether it counts as text read, and is not a piece cut anew for one tokenizer.
    joined: bool = False  # Whether its first word began in the fragment before.


@dataclass(frozen=True)
class _Fragments(Shard):
    """Part of a shard as a shard of its own, for an `Encoder` to cut anew."""

    name: str
    fragments: Iterator[Chunk]
    size: None = None

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        return self.fragments


class Comparison:
    """Measures tokenizers on sources. After `run`, `passages` holds sampled text, by the name of its source."""

    def __init__(self, tokenizers: list[tuple[str, Tokenizer]], resources: Resources) -> None:
        self._resources = resources
        cache_bytes = min(CACHE_BYTES, max(resources.spare // (2 * len(tokenizers)), MIB))
        with progress.phase("preparing the tokenizers"):
            self._compared = [Compared(name, tokenizer, cache_bytes) for name, tokenizer in tokenizers]
        self.passages: dict[str, list[str]] = {}

    def run(self, sources: list[tuple[str, list[Shard]]]) -> Json:
        sizes = [shard.size for _, shards in sources for shard in shards]
        size = None if None in sizes else sum(filter(None, sizes))
        total, figures = Totals(), []
        with progress.phase("comparing", size) as phase:
            done = ordered_map(self._measure, self._tasks(sources), self._resources.threads)
            for source, results in groupby(done, itemgetter(0)):
                totals, sample = Totals(), Sample(max(SAMPLED_PASSAGES // len(sources), 1))
                for _, batch, measured in results:
                    if batch:
                        sample.offer(batch)
                        phase.advance(batch.source_bytes if size else batch.documents.size)
                    totals.add(measured)
                totals.add(self._try_round_trips(sample.passages))
                total.add(totals)
                name = sources[source][0]
                figures.append(self._figures(name, totals))
                if sample.passages and len(self.passages) < SAMPLED_PASSAGES:
                    self.passages[name] = sample.passages
        return {"kind": "comparison", "total": self._figures("all sources", total), "sources": figures}

    def _tasks(self, sources: list[tuple[str, list[Shard]]]) -> Iterator[_Task]:
        everyone = range(len(self._compared))
        for source, (_, shards) in enumerate(sources):
            yield _Task(source, Batch(Strings.of([])), (), original=True)  # An empty source is listed too.
            for shard in shards:
                chunks = shard.within(self._resources.memory).chunks(self._resources.batch_bytes)
                for chunk in chunks:
                    if _continues(chunk):
                        yield from self._fragment_tasks(source, shard.name, _one_document(chunk, chunks))
                    else:
                        yield _Task(source, chunk, everyone, original=True)

    def _fragment_tasks(self, source: int, name: str, fragments: Iterator[Chunk]) -> Iterator[_Task]:
        """Each tokenizer has its own safe places to cut a long document. They keep in step, so that little is held."""
        originals, *copies = tee(fragments, 1 + len(self._compared))
        recut = [
            each.encoder.chunks(_Fragments(name, copy), self._resources.batch_bytes, self._resources.memory)
            for each, copy in zip(self._compared, copies, strict=True)
        ]
        in_word = False
        for original, *pieces in zip_longest(originals, *recut):
            if original:
                batch = original.parse()
                text = batch.documents[0]
                yield _Task(source, batch, (), True, joined=in_word and not text[:1].isspace())
                in_word = not text[-1:].isspace()
            yield from (_Task(source, piece, [number], False) for number, piece in enumerate(pieces) if piece)

    def _measure(self, task: _Task) -> tuple[int, Batch | None, Totals]:
        batch = task.chunk.parse()
        totals = Totals(Ledger.of(batch), count_words(batch.documents) - task.joined) if task.original else Totals()
        for number in task.tokenizers:
            each = self._compared[number]
            totals.uses[number] = count_ids(each.encoder.encode(batch).ids, each.vocab_size)
        return task.source, batch if task.original else None, totals

    def _try_round_trips(self, passages: list[str]) -> Totals:
        failures = (each.round_trip_failures(passages) for each in self._compared)
        return Totals(sampled=len(passages), failures=dict(enumerate(failures)))

    def _figures(self, name: str, totals: Totals) -> Json:
        rows: list[Json] = []
        for number, each in enumerate(self._compared):
            uses = totals.uses.get(number, np.zeros(each.vocab_size, np.int64))
            tokens = int(uses.sum())
            baseline = rows[0]["tokens"] if rows else tokens
            rows.append(
                {
                    "name": each.name,
                    "vocab_size": each.vocab_size,
                    "tokens": tokens,
                    "tokens_saved": _ratio(baseline - tokens, baseline),
                    "bytes_per_token": _ratio(totals.ledger.bytes, tokens),
                    "tokens_per_word": _ratio(tokens, totals.words),
                    "unknown_rate": _ratio(int(uses[each.unknown_ids].sum()), tokens),
                    "byte_fallback_rate": _ratio(int(uses[each.byte_ids].sum()), tokens),
                    "vocabulary_used": _ratio(int(np.count_nonzero(uses)), each.vocab_size),
                    "round_trip_failures": totals.failures.get(number, 0),
                }
            )
        counts = {**totals.ledger.to_json(), "words": totals.words, "sampled_passages": totals.sampled}
        return {"name": name, **counts, "tokenizers": rows}


def _continues(chunk: Chunk) -> bool:
    return isinstance(chunk, Batch) and chunk.continues


def _one_document(fragment: Chunk, following: Iterator[Chunk]) -> Iterator[Chunk]:
    while _continues(fragment):
        yield fragment
        fragment = next(following)
    yield fragment


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
