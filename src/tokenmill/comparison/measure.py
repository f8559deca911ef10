"""Streams a corpus once through all the tokenizers, and works out the figures."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee, zip_longest
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.comparison.counting import FALLBACK, UNKNOWN, Usage, count_ids, count_words
from tokenmill.comparison.grouping import MAX_VALUES, Grouping, Stretch
from tokenmill.comparison.health import health_of
from tokenmill.comparison.sample import Sample
from tokenmill.comparison.totals import Totals, fairness
from tokenmill.encode.encoder import Encoder
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.ledger import Ledger
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.tokenizer.tokenizer import Tokenizer, spec_of
from tokenmill.types import Int64s, Json

SAMPLED_PASSAGES = 1000  # Over all sources.
CACHE_BYTES = 128 * MIB


class Compared:
    """A tokenizer under comparison."""

    def __init__(self, name: str, tokenizer: Tokenizer, cache_bytes: int) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.encoder = Encoder(spec_of(tokenizer), cache_bytes=cache_bytes)
        model, self.kinds = spec_of(tokenizer).model, np.zeros(tokenizer.vocab_size, np.uint8)
        ids = model.ids if model.byte_fallback else {}
        self.kinds[[ids[token] for token in BYTE_TOKENS if token in ids]] = FALLBACK
        self.kinds[model.unknown_ids] = UNKNOWN

    def usage(self, batch: Batch, edges: Int64s) -> Usage:
        encoded = self.encoder.encode(batch)
        usage = count_ids(encoded.ids, offsets_of(encoded.lengths)[edges], self.kinds)
        return usage if encoded.dropped is None else usage._replace(dropped=np.diff(offsets_of(encoded.dropped)[edges]))

    def fail_round_trip(self, passages: list[str]) -> list[bool]:
        encoded = self.encoder.encode(Batch(Strings.of(passages)))
        each = np.split(encoded.ids, encoded.lengths.cumsum()[:-1])
        decode = spec_of(self.tokenizer).in_library().decode  # `Tokenizer.decode` would keep this large object.
        return [
            decode(ids.tolist(), skip_special_tokens=False) != text for ids, text in zip(each, passages, strict=False)
        ]


@dataclass(frozen=True)
class _Task:
    stretch: Stretch
    chunk: Chunk
    tokenizers: Sequence[int]  # Those that encode it.
    original: bool  # Whether it counts as text read, and is not a piece cut anew for one tokenizer.
    joined: bool = False  # Whether its first word began in the fragment before.


class _Measured(NamedTuple):
    stretch: Stretch
    batch: Batch | None  # If it is original.
    edges: Int64s
    text: Int64s  # For each segment, a row of its documents, bytes, empty documents and words.
    usages: dict[int, Usage]  # By the number of the tokenizer.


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

    def __init__(self, tokenizers: list[tuple[str, Tokenizer]], grouping: Grouping, resources: Resources) -> None:
        self._grouping, self._resources = grouping, resources
        cache_bytes = min(CACHE_BYTES, max(resources.spare // (2 * len(tokenizers)), MIB))
        with progress.phase("preparing the tokenizers"):
            self._compared = [Compared(name, tokenizer, cache_bytes) for name, tokenizer in tokenizers]
        sources, open_sources = (MAX_VALUES, MAX_VALUES) if grouping.interleaved else (len(grouping.names), 1)
        self._totals = [Totals(len(each.kinds), sources, open_sources) for each in self._compared]
        self._text, self._ledger = np.zeros((sources, 4), np.int64), Ledger()
        self._ledgers = defaultdict[int, Ledger](Ledger)  # Of the sources that have batches to themselves.
        self._samples: dict[int, Sample] = {}
        self.passages: dict[str, list[str]] = {}

    def run(self) -> Json:
        sizes = [shard.size for stretch in self._grouping.stretches for shard in stretch.shards]
        size, sources = None if None in sizes else sum(filter(None, sizes)), np.zeros(1, np.int64)
        with progress.phase("comparing", size) as phase:
            for measured in ordered_map(self._measure, self._tasks(), self._resources.threads):
                if batch := measured.batch:  # Any other piece is of the same document as the batch before it.
                    sources = self._grouping.sources(measured.stretch, batch)
                    self._add_text(measured, batch, sources)
                    phase.advance(batch.source_bytes if size else batch.documents.size)
                for number, usage in measured.usages.items():
                    self._totals[number].add(usage, sources)
            self._grouping.finish(self._ledger)
        with progress.phase("examining the vocabularies"):
            return self._summary(self._try_round_trips())

    def _tasks(self) -> Iterator[_Task]:
        everyone, resources = range(len(self._compared)), self._resources
        for stretch in self._grouping.stretches:
            for shard in stretch.shards:
                chunks = shard.within(resources.memory).chunks(resources.batch_bytes)
                for chunk in chunks:
                    if _continues(chunk):
                        yield from self._fragment_tasks(stretch, shard.name, _one_document(chunk, chunks))
                    else:
                        yield _Task(stretch, chunk, everyone, original=True)

    def _fragment_tasks(self, stretch: Stretch, name: str, fragments: Iterator[Chunk]) -> Iterator[_Task]:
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
                yield _Task(stretch, batch, (), True, joined=in_word and not text[:1].isspace())
                in_word = not text[-1:].isspace()
            yield from (_Task(stretch, piece, [number], False) for number, piece in enumerate(pieces) if piece)

    def _measure(self, task: _Task) -> _Measured:
        batch = task.chunk.parse()
        edges, lengths = self._grouping.edges(task.stretch, batch), batch.documents.lengths
        usages = {number: self._compared[number].usage(batch, edges) for number in task.tokenizers}
        each = [
            np.full(len(lengths), not batch.continues),
            lengths,
            lengths == 0,
            count_words(batch.documents) - task.joined,
        ]
        text = np.stack([np.diff(offsets_of(figure)[edges]) for figure in each], axis=1)
        return _Measured(task.stretch, batch if task.original else None, edges, text, usages)

    def _add_text(self, measured: _Measured, batch: Batch, sources: Int64s) -> None:
        np.add.at(self._text, sources, measured.text)
        self._ledger += (ledger := batch.ledger)
        if not measured.stretch.many and not self._grouping.interleaved:
            self._ledgers[measured.stretch.first] += ledger
        count, owners = max(len(self._grouping.names), 1), np.repeat(sources, np.diff(measured.edges))
        for source in np.unique(owners).tolist():
            # Where there are more sources than passages, this picks evenly spaced ones.
            if source * SAMPLED_PASSAGES % count < SAMPLED_PASSAGES:
                sample = self._samples.setdefault(source, Sample(SAMPLED_PASSAGES))
                sample.shrink(self._passages_each())
                own = np.flatnonzero(owners == source)
                sample.offer(batch if len(own) == len(owners) else replace(batch, documents=batch.documents.take(own)))

    def _passages_each(self) -> int:
        """It only falls, as more of a column's values are met."""
        return max(SAMPLED_PASSAGES // max(len(self._grouping.names), 1), 1)

    def _try_round_trips(self) -> Int64s:
        """Returns the number of passages of each source."""
        sampled, passages = np.zeros(len(self._text), np.int64), list[str]()
        for source, sample in sorted(self._samples.items()):
            sample.shrink(self._passages_each())
            if sample.passages:
                self.passages[self._grouping.names[source]] = sample.passages
                passages += sample.passages
                sampled[source] = len(sample.passages)
        owners = np.repeat(np.arange(len(sampled)), sampled)
        for each, totals in zip(self._compared, self._totals, strict=True):
            np.add.at(totals.failures, owners, each.fail_round_trip(passages))
        return sampled

    def _summary(self, sampled: Int64s) -> Json:
        names, words = self._grouping.names, int(self._text[:, -1].sum())
        total = {
            "name": "all sources",
            **self._ledger.to_json(),
            "words": words,
            "sampled_passages": int(sampled.sum()),
        }
        sources = []
        for number, (name, (documents, size, empty, words)) in enumerate(zip(names, self._text.tolist(), strict=False)):
            ledger = self._ledgers.get(number) or Ledger(documents, size, empty)
            sources.append({"name": name, **ledger.to_json(), "words": words, "sampled_passages": int(sampled[number])})
        counted = zip(*(totals.rows(len(names)) for totals in self._totals), strict=True)
        for source, rows in zip([total, *sources], counted, strict=True):
            source["tokenizers"] = [
                {"name": each.name, **totals.figures(row, rows[0][0], source)}
                for each, totals, row in zip(self._compared, self._totals, rows, strict=True)
            ]
        vocabularies = [
            {"name": each.name, **fairness(sources, number), **health_of(spec_of(each.tokenizer), totals.seen)}
            for number, (each, totals) in enumerate(zip(self._compared, self._totals, strict=True))
        ]
        return {"kind": "comparison", "total": total, "sources": sources, "tokenizers": vocabularies}


def _continues(chunk: Chunk) -> bool:
    return isinstance(chunk, Batch) and chunk.continues


def _one_document(fragment: Chunk, following: Iterator[Chunk]) -> Iterator[Chunk]:
    while _continues(fragment):
        yield fragment
        fragment = next(following)
    yield fragment
