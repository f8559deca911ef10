"""Streams a corpus once through all the tokenizers, tries round trips on a sample, and examines the vocabularies."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee, zip_longest
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.comparison.counting import FALLBACK, UNKNOWN, Totals, Usage, count_ids, count_words, measure_fairness
from tokenmill.comparison.grouping import MAX_VALUES, Grouping, ShardGroup
from tokenmill.encode.encoder import Encoder
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.kernels import uses
from tokenmill.models.algorithms import build_word_encoder
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Unigram
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import TO_LATIN_1
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.tokenizer.tokenizer import Tokenizer, get_spec
from tokenmill.types import Bytes, Int64s, Json

SAMPLED_PASSAGES = 1000  # Over all sources.
CACHE_BYTES = 128 * MIB

PASSAGE_BYTES = 2000

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Multiples of it fall evenly over 2**64, however many are taken.

EXAMPLES = 10


class ComparedTokenizer:
    """A tokenizer under comparison."""

    def __init__(self, name: str, tokenizer: Tokenizer, cache_bytes: int) -> None:
        self.name, self.tokenizer = name, tokenizer
        self.encoder = Encoder(get_spec(tokenizer), cache_bytes=cache_bytes)
        model, self.kinds = get_spec(tokenizer).model, np.zeros(tokenizer.vocab_size, np.uint8)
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
        decode = get_spec(self.tokenizer).in_library().decode  # `Tokenizer.decode` would keep this large object.
        return [
            decode(ids.tolist(), skip_special_tokens=False) != text for ids, text in zip(each, passages, strict=False)
        ]


@dataclass(frozen=True)
class _Task:
    group: ShardGroup
    chunk: Chunk
    tokenizers: Sequence[int]  # Those that encode it.
    original: bool  # Whether it counts as text read, and is not a fragment cut anew for one tokenizer.
    joined: bool = False  # Whether its first word began in the fragment before.


class _Measured(NamedTuple):
    group: ShardGroup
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


@uses(count_words)
class Comparison:
    """Measures tokenizers on sources. After `run`, `passages` holds sampled text, by the name of its source."""

    def __init__(self, tokenizers: list[tuple[str, Tokenizer]], grouping: Grouping, resources: Resources) -> None:
        self._grouping, self._resources = grouping, resources
        cache_bytes = min(CACHE_BYTES, max(resources.spare // (2 * len(tokenizers)), MIB))
        with progress.phase("preparing the tokenizers"):
            self._compared = [ComparedTokenizer(name, tokenizer, cache_bytes) for name, tokenizer in tokenizers]
        sources, open_sources = (MAX_VALUES, MAX_VALUES) if grouping.interleaved else (len(grouping.names), 1)
        self._totals = [Totals(len(each.kinds), sources, open_sources) for each in self._compared]
        self._text, self._statistics = np.zeros((sources, 4), np.int64), Statistics()
        self._ledgers = defaultdict[int, Statistics](Statistics)  # Of the sources that have batches to themselves.
        self._samples: dict[int, Sample] = {}
        self.passages: dict[str, list[str]] = {}

    def run(self) -> Json:
        sizes = [shard.size for group in self._grouping.groups for shard in group.shards]
        size, sources = None if None in sizes else sum(filter(None, sizes)), np.zeros(1, np.int64)
        with progress.phase("comparing", size) as phase:
            for measured in ordered_map(self._measure, self._tasks(), self._resources.threads):
                if batch := measured.batch:  # Any other fragment is of the same document as the batch before it.
                    sources = self._grouping.sources(measured.group, batch)
                    self._add_text(measured, batch, sources)
                    phase.advance(batch.source_bytes if size else batch.documents.size)
                for number, usage in measured.usages.items():
                    self._totals[number].add(usage, sources)
            self._grouping.finish(self._statistics)
        with progress.phase("examining the vocabularies"):
            return self._summary(self._try_round_trips())

    def _tasks(self) -> Iterator[_Task]:
        everyone, resources = range(len(self._compared)), self._resources
        for group in self._grouping.groups:
            for shard in group.shards:
                chunks = shard.within(resources.memory).chunks(resources.batch_bytes)
                for chunk in chunks:
                    if _continues(chunk):
                        yield from self._fragment_tasks(group, shard.name, _iter_fragments(chunk, chunks))
                    else:
                        yield _Task(group, chunk, everyone, original=True)

    def _fragment_tasks(self, group: ShardGroup, name: str, fragments: Iterator[Chunk]) -> Iterator[_Task]:
        """Each tokenizer has its own safe places to cut a long document. They keep in step, so that little is held."""
        originals, *copies = tee(fragments, 1 + len(self._compared))
        recut = [
            each.encoder.chunks(_Fragments(name, copy), self._resources.batch_bytes, self._resources.memory)
            for each, copy in zip(self._compared, copies, strict=True)
        ]
        in_word = False
        for original, *recut_fragments in zip_longest(originals, *recut):
            if original:
                batch = original.parse()
                text = batch.documents[0]
                yield _Task(group, batch, (), True, joined=in_word and not text[:1].isspace())
                in_word = not text[-1:].isspace()
            yield from (
                _Task(group, fragment, [number], False) for number, fragment in enumerate(recut_fragments) if fragment
            )

    def _measure(self, task: _Task) -> _Measured:
        batch = task.chunk.parse()
        edges, lengths = self._grouping.edges(task.group, batch), batch.documents.lengths
        usages = {number: self._compared[number].usage(batch, edges) for number in task.tokenizers}
        each = [
            np.full(len(lengths), not batch.continues),
            lengths,
            lengths == 0,
            count_words(batch.documents) - task.joined,
        ]
        text = np.stack([np.diff(offsets_of(figure)[edges]) for figure in each], axis=1)
        return _Measured(task.group, batch if task.original else None, edges, text, usages)

    def _add_text(self, measured: _Measured, batch: Batch, sources: Int64s) -> None:
        np.add.at(self._text, sources, measured.text)
        self._statistics += (statistics := batch.statistics)
        if not measured.group.many and not self._grouping.interleaved:
            self._ledgers[measured.group.first] += statistics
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
            **self._statistics.to_json(),
            "words": words,
            "sampled_passages": int(sampled.sum()),
        }
        sources = []
        for number, (name, (documents, size, empty, words)) in enumerate(zip(names, self._text.tolist(), strict=False)):
            statistics = self._ledgers.get(number) or Statistics(documents, size, empty)
            sources.append(
                {"name": name, **statistics.to_json(), "words": words, "sampled_passages": int(sampled[number])}
            )
        counted = zip(*(totals.rows(len(names)) for totals in self._totals), strict=True)
        for source, rows in zip([total, *sources], counted, strict=True):
            source["tokenizers"] = [
                {"name": each.name, **totals.figures(row, rows[0][0], source)}
                for each, totals, row in zip(self._compared, self._totals, rows, strict=True)
            ]
        sources = self._grouping.arrange(sources)
        vocabularies = [
            {
                "name": each.name,
                **measure_fairness(sources, number),
                **examine_vocabulary(get_spec(each.tokenizer), totals.seen),
            }
            for number, (each, totals) in enumerate(zip(self._compared, self._totals, strict=True))
        ]
        return {"kind": "comparison", "total": total, "sources": sources, "tokenizers": vocabularies}


def _continues(chunk: Chunk) -> bool:
    return isinstance(chunk, Batch) and chunk.continues


def _iter_fragments(fragment: Chunk, following: Iterator[Chunk]) -> Iterator[Chunk]:
    while _continues(fragment):
        yield fragment
        fragment = next(following)
    yield fragment


class Sample:
    """Passages from all over a source, for what is too slow to do on the whole of it.

    It keeps `size` of them, picked by their numbers alone, and so the same ones whatever the batches.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: list[tuple[int, str]] = []
        self._numbered = 0
        self._unfinished = b""  # The start of a passage that goes on in the next fragment.
        self._begun = False  # Whether an earlier fragment of this document gave a passage.

    @property
    def passages(self) -> list[str]:
        return [passage for _, passage in self._kept if passage]

    def shrink(self, size: int) -> None:
        """Keeps what a sample of this smaller size would have."""
        self._size, self._kept = size, self._kept[:size]

    def offer(self, batch: Batch) -> None:
        if not batch.continued and not batch.continues:
            self._choose(batch.documents, begun=False)
            return
        text = self._unfinished + batch.documents[0]
        whole = len(text) - len(text) % PASSAGE_BYTES * batch.continues
        self._choose(Strings.of([text[:whole]]), begun=self._begun)
        self._unfinished, self._begun = text[whole:], batch.continues and (self._begun or whole > 0)

    def _choose(self, documents: Strings, *, begun: bool) -> None:
        firsts = np.append(0, np.cumsum(-(-documents.lengths // PASSAGE_BYTES)))  # Each document's first passage.
        places = np.arange(firsts[-1])
        ranks = (places + self._numbered + 1).astype(np.uint64) * _GOLDEN
        self._numbered += len(places)
        if len(self._kept) == self._size:
            better = ranks < np.uint64(self._kept[-1][0])
            places, ranks = places[better], ranks[better]
        for best in np.argsort(ranks)[: self._size]:
            document = np.searchsorted(firsts, places[best], side="right") - 1
            skipped = int(places[best] - firsts[document]) * PASSAGE_BYTES
            excerpt = documents.text[documents.offsets[document] + skipped : documents.offsets[document + 1]]
            passage = _trim_passage(excerpt[:PASSAGE_BYTES].tobytes(), inside=begun or skipped > 0)
            self._kept.append((int(ranks[best]), passage))
        self._kept = sorted(self._kept)[: self._size]


def _trim_passage(excerpt: bytes, *, inside: bool) -> str:
    """Some tokenizers lose white space at a text's ends, so none is left where the document does not end."""
    passage = excerpt.decode(errors="ignore")  # Only a cut character is dropped.
    if inside:
        passage = passage[passage.find("\n", 0, len(passage) // 2) + 1 :].lstrip()
    return passage.rstrip() if len(excerpt) == PASSAGE_BYTES else passage


def examine_vocabulary(spec: Spec, seen: Bytes) -> Json:
    """Figures and examples for the learned tokens. `seen` is not 0 for each id that occurred in the corpus."""
    given = {*spec.added, *BYTE_TOKENS * spec.model.byte_fallback, spec.model.unk_token}
    learned = {index: token for token, index in spec.model.ids.items() if token and token not in given}
    ids, to_bytes = np.fromiter(learned, np.int64), _decode_byte_level if spec.is_byte_level else str.encode
    texts = dict(zip(learned, map(to_bytes, learned.values()), strict=True))
    unused = ids[seen[ids] == 0].tolist()

    def listed(some: list[int]) -> list[Json]:
        return [{"id": index, "text": texts[index].decode(errors="backslashreplace")} for index in some[:EXAMPLES]]

    def finding(found: list[int] | None) -> Json | None:
        return None if found is None else {"count": len(found), "examples": listed(found)}

    lengths = np.fromiter(map(len, texts.values()), np.int64)
    longest = ids[np.argsort(-lengths, kind="stable")[:EXAMPLES]].tolist()
    return {
        "unreachable": finding(_find_unreachable(spec, {index: learned[index] for index in unused})),
        "unused": finding(unused),
        "broken_utf8": finding([index for index, text in texts.items() if len(text) > 1 and not _is_utf8(text)]),
        "longest": [token | {"bytes": len(texts[token["id"]])} for token in listed(longest)],
    }


def _find_unreachable(spec: Spec, tokens: dict[int, str]) -> list[int] | None:
    """The tokens that the model does not make of their own text. It then makes them of no longer word either.

    WordPiece and WordLevel find any token by looking it up. In a BPE with affixes, it is not known.
    """
    if not isinstance(spec.model, Bpe | Unigram) or not tokens:
        return []
    if any(spec.model.affixes):
        return None
    with progress.quietly(True):
        encoded, offsets = build_word_encoder(spec.model, frozenset()).encode(Strings.of(tokens.values()))
    ids = np.fromiter(tokens, np.int64)
    reached = (np.diff(offsets) == 1) & (np.append(encoded, 0)[offsets[:-1]] == ids)
    unreached: list[int] = ids[~reached].tolist()
    return unreached


def _decode_byte_level(token: str) -> bytes:
    try:
        return token.translate(TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # It was put in as plain text.
        return token.encode()


def _is_utf8(text: bytes) -> bool:
    return text.isascii() or len(text.decode(errors="ignore").encode()) == len(text)
