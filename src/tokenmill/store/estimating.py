"""Estimates what a job would read and store, from a sample that takes a fixed time.

Reading is several times as fast as encoding with an empty word cache, so there are two stages. As many regions are read
as time allows, which counts their documents and text. Of each batch, only evenly spread windows are encoded.
"""

import math
import threading
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.readers.iterables import Items
from tokenmill.corpus.regions import Region, Regions
from tokenmill.encode.encoder import Encoding
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.store.text_hashes import hash_texts
from tokenmill.store.token_counts import TokenCounter
from tokenmill.text.batch import Batch, Shard
from tokenmill.text.strings import Strings

SECONDS = 1.5
PATIENCE = 4  # It may take so many times as long to get the least sample that says anything.
MAX_HEADS = 128  # The time is shared among at most so many regions that are too long to read through.
MAX_WHOLE = 16  # But a region is read through if the time would do for so many like it.
GIANT = 4  # A record that so many points of the sample would hit stands only for itself.
MIN_REGIONS = 10  # With tokens, for a margin.
MAX_THREADS = 8
THREAD_BYTES = 512 * MIB  # Each may hold Parquet pages or a zstd window.

# In batches.
LEAST_READ = 2  # Whatever the time.
ENCODED = 8  # A corpus with no more text is encoded whole.
TIMED = 4
WINDOW = 1 / 512
SLOW_BATCH = 1 / 16  # Where Python converts the rows.

LEAST_SHARE = 1 / 64  # Of a batch that is encoded.
SPREAD = 0.5  # Of the tokens in one window, relative to their mean. Source code has about that, and prose far less.
DEVIATIONS = 2  # For a confidence of 95%.

# Beside a store's statistics, the figures have these.
SOURCE, READING, ENCODING, UNTIMED = "source_bytes", "reading_seconds", "encoding_seconds", "untimed_bytes"

Figures = dict[str, float]


class Estimate(NamedTuple):
    figures: Figures
    seconds: float
    margin: float | None  # Of the tokens, relative to them. 0 if all is exact, and None if there is no telling.
    read: float  # The share of the source.
    assumed: float  # The share that lies beyond where reading stopped, in files that can be read only from their start.
    is_open: bool  # Whether some input of unknown length goes on, so that the figures are too low.


@dataclass
class _Sample:
    """The figures of one region, which are scaled up if it was not read to its end."""

    region: Region
    figures: Figures = field(default_factory=dict)
    variance: float = 0  # Of the tokens.
    unread: float = 0  # A share of the region.
    is_open: bool = False


class Sampler:
    def __init__(self, encoder: Encoding, counter: TokenCounter, resources: Resources, *, is_slow: bool) -> None:
        self._encoder, self._counter, self._resources = encoder, counter, resources
        self._batch_bytes = batch_bytes_for(resources, is_slow=is_slow)
        self._threads = max(min(resources.threads, MAX_THREADS, resources.spare // THREAD_BYTES), 1)
        self._lock = threading.Lock()
        self._size = self._text = self._source = 0  # The corpus's source; the text and the source read so far.
        self._began, self._has_failed = perf_counter(), False
        self.first: tuple[float, Batch] | None = None  # The earliest batch that has text, after its region's start.
        self.latest: deque[Batch] = deque(maxlen=TIMED)

    def estimate(self, shards: Sequence[Shard]) -> Estimate:
        """Inputs of unknown size come first, on this thread, since they may be the user's own iterables."""
        regions = Regions([shard for shard in shards if shard.size is not None], self._batch_bytes)
        self._size, streams = regions.size, []
        seconds = SECONDS / (sum(shard.size is None for shard in shards) + bool(regions.size) or 1)
        for shard in shards:
            if shard.size is None:
                start = -1 if shard is shards[0] else math.inf
                streams.append(self._read(Region(shard, start, 0, 0), perf_counter() + seconds))
        deadline = perf_counter() + seconds

        def work(_: int) -> list[_Sample]:
            samples = []
            try:
                for region in regions:
                    share, every = max(region.weight / max(regions.weight, 1), 1 / MAX_HEADS), seconds * self._threads
                    samples.append(self._read(region, min(perf_counter() + share * every, deadline), every / MAX_WHOLE))
                    if self._is_late(deadline):
                        break
            except BaseException:
                self._has_failed = True
                raise
            return samples

        samples = [sample for some in ordered_map(work, range(self._threads), self._threads) for sample in some]
        return self._combine(samples, streams, regions)

    def _is_late(self, deadline: float, *, has_enough: bool = True) -> bool:
        has_enough &= self._text >= LEAST_READ * self._resources.batch_bytes
        return self._has_failed or perf_counter() > (deadline if has_enough else self._began + PATIENCE * SECONDS)

    def _read(self, region: Region, deadline: float, whole_seconds: float = 0) -> _Sample:
        """Past the `deadline` it stops, unless it is on course to take no more than `whole_seconds` in all.

        Readers take their source in steps, and ahead of what they give. So whole steps are compared with their text.

        source bytes   300   0   0 | 256   0   0 | 256   0 | 256
                       too many      these two count         the batch at which reading stops
        """
        shard, steps, variance, began, done = region.shard, [Counter[str]()], 0.0, perf_counter(), 0
        chunks, clock = self._encoder.chunks(shard, self._batch_bytes, self._resources.memory), perf_counter()
        for chunk in chunks:
            batch = chunk.parse()
            figures = {SOURCE: batch.source_bytes, READING: perf_counter() - clock}
            if batch.source_bytes and steps[-1][SOURCE]:
                steps.append(Counter())
            variance += self._measure(batch, region, figures)
            steps[-1].update(figures)
            done += batch.source_bytes
            ends_soon = done >= region.size or (perf_counter() - began) * region.size < whole_seconds * done
            if self._is_late(deadline, has_enough=not region.size or (len(steps) > 2 and not ends_soon)):
                return _extrapolate(region, steps, variance)
            clock = perf_counter()
        return _Sample(region, _add(steps), variance)

    def _measure(self, batch: Batch, region: Region, figures: Figures) -> float:
        """Adds a batch's figures. Gives the variance of its tokens."""
        read = self._encoder.statistics(batch)
        figures |= {name: count for name, count in read.to_json().items() if isinstance(count, int)}
        with self._lock:
            self._text, self._source = self._text + batch.size, self._source + batch.source_bytes
            if read.bytes:
                self.latest.append(batch)
                if not self.first or region.start < self.first[0]:
                    self.first = region.start, batch
            expected = max(self._size * self._text / max(self._source, 1), self._text, 1)
        settings, window = self._counter.settings, max(int(WINDOW * self._resources.batch_bytes), 16)
        windows = math.ceil(max(ENCODED * self._resources.batch_bytes / expected, LEAST_SHARE) * batch.size / window)
        if settings.chat or windows * window >= batch.size:
            clock = perf_counter()
            figures |= self._count(batch) | {ENCODING: perf_counter() - clock}
            return 0
        excerpts, framing = cut_windows(batch.documents, windows, window), len(settings.bos) + len(settings.eos)
        counts, scale = self._count(Batch(excerpts)), batch.size / max(excerpts.size, 1)
        counts["tokens"] -= framing * len(excerpts)
        figures |= {name: count * scale for name, count in counts.items()} | {UNTIMED: batch.size}
        figures["tokens"] += framing * (read.documents - read.empty - read.skipped)
        return (SPREAD * counts["tokens"] * scale) ** 2 / windows * max(1 - 1 / scale, 1 / batch.size)

    def _count(self, batch: Batch) -> Figures:
        if not len(batch.documents):
            return {}
        encoded = self._encoder.encode(batch)
        counts = self._counter.count(encoded, batch)
        return {"tokens": len(encoded.ids)} | {name: int(each.sum()) for name, each in counts.items()}

    def _combine(self, samples: list[_Sample], streams: list[_Sample], regions: Regions) -> Estimate:
        weights, rest, variance = _weigh(samples, regions)
        weights, every = weights + [1.0] * len(streams), samples + streams
        figures = _add([_scale(at.figures, weight) for at, weight in zip(every, weights, strict=True)])
        variance += np.square(weights) @ [at.variance for at in every]
        is_open, is_read = any(at.is_open for at in every), not rest and not any(at.unread for at in every)
        margin: float | None = DEVIATIONS * math.sqrt(variance) / max(figures.get("tokens", 0), 1)
        # The variance of a few values says little. Under a rare condition, few regions have any.
        if (
            is_open
            or (rest and sum(bool(at.figures.get("tokens")) for at in samples) < MIN_REGIONS)
            or not (is_read or margin)
        ):
            margin = None
        sizes = [at.region.weight / regions.weight if regions.weight else 1 / len(every) for at in every]
        read = sum(size * (1 - at.unread) for size, at in zip(sizes, every, strict=True))
        heads = (size * at.unread * weight for size, at, weight in zip(sizes, every, weights, strict=True))
        return Estimate(
            figures, self._predict_seconds(figures, every), margin, min(read, 1), min(sum(heads), 1), is_open
        )

    def _predict_seconds(self, figures: Figures, samples: list[_Sample]) -> float:
        """Some whole batches are timed now that the word cache is warm. One thread must read a whole region."""
        work = figures.get(READING, 0) + figures.get(ENCODING, 0)
        if figures.get(UNTIMED):
            clock = perf_counter()
            for batch in self.latest:
                self._count(batch)
                hash_texts(replace(batch, continued=False, continues=False))
            work += figures[UNTIMED] * (perf_counter() - clock) / sum(batch.size for batch in self.latest)
        return max([work / self._resources.threads, *(sample.figures.get(READING, 0) for sample in samples)])


def batch_bytes_for(resources: Resources, *, is_slow: bool) -> int:
    return max(int(resources.batch_bytes * SLOW_BATCH), 1 << 10) if is_slow else resources.batch_bytes


def cut_windows(documents: Strings, count: int, size: int) -> Strings:
    """The parts of documents that lie in `count` evenly spread windows of about `size` bytes, in whole characters."""
    stride = documents.size / count
    first = documents.size * 0x9E3779B9 % (1 << 32) / (1 << 32) * (stride - size)  # A document's start is not typical.
    edges = ((first + stride * np.arange(count))[:, None] + [0, size]).ravel().astype(np.int64).clip(0, documents.size)
    for _ in range(3):
        edges -= (documents.text[edges] & 0xC0 == 0x80) & (edges < documents.size)
    cuts = np.union1d(edges, documents.offsets)
    return Strings(documents.text, cuts).take(np.flatnonzero(edges.searchsorted(cuts[:-1], "right") % 2))


def _weigh(samples: Sequence[_Sample], regions: Regions) -> tuple[list[float], float, float]:
    """How often each sample counts, the weight that none of them has, and the variance of the tokens in that.

    Each counts for itself, and for more the less likely it was to be drawn. That is the Horvitz-Thompson estimator in
    its ratio form: all are scaled to add up to the source.
    """
    if sum(at.region.size for at in samples) == regions.size:
        return [1.0] * len(samples), 0, 0
    sizes, weights = np.array([(at.region.size, at.region.weight) for at in samples]).T
    sources, tokens = (np.array([at.figures.get(name, 0) for at in samples]) for name in (SOURCE, "tokens"))
    sources = sources * weights / sizes.clip(1)  # A region's last record may end far beyond it.
    rest = max(regions.weight - sources.sum(), 1)
    odds = (regions.weight / (regions.points * weights).clip(1) - 1).clip(1e-6)
    # Regions that lie inside a long record have nothing. Unless its start was drawn too, it may be unlike the others.
    unseen = max(min(odds @ (weights - sources), odds @ (weights * (sources == 0))), 0) / max(odds @ weights, 1e-9)
    odds[sources > np.maximum(GIANT * regions.weight / regions.points, 2 * weights)] = 1e-6
    odds *= rest / max(odds @ sources, 1e-9)
    residuals = tokens - sources * (odds @ tokens) / rest
    return (odds + 1).tolist(), rest, (odds * (odds + 1)) @ residuals**2 + (unseen * (odds @ tokens)) ** 2


def _extrapolate(region: Region, steps: Sequence[Mapping[str, float]], variance: float) -> _Sample:
    """For a region that was not read to its end. Its rest may differ from its start as one step does from another."""
    figures, inner, shard = _add(steps), steps[1:-1], region.shard
    if isinstance(shard, Items) and shard.is_stored:
        scale = max(shard.count_rows() / max(figures["documents"] + figures.get("filtered", 0), 1), 1)
        variance = (SPREAD * figures.get("tokens", 0) * (scale - 1)) ** 2 + variance * scale**2
        return _Sample(region, _scale(figures, scale), variance, 1 - 1 / scale)
    inner = inner or (steps if 0 < figures[SOURCE] < region.size else ())
    if not (region.size and inner):
        return _Sample(region, figures, variance, is_open=True)
    typical, unread = _add(inner), max(1 - figures[SOURCE] / region.size, 1 / region.size)
    ratios, sizes = np.array([(step.get("tokens", 0) / step[SOURCE], step[SOURCE]) for step in inner]).T
    mean = np.average(ratios, weights=sizes)
    spread = np.sqrt(np.average((ratios - mean) ** 2, weights=sizes)) if len(inner) > 2 else SPREAD * mean
    scale = region.size / typical[SOURCE]
    whole = _scale(typical, scale)
    whole["documents"] = max(whole["documents"], 1 if whole["bytes"] else 0)
    return _Sample(region, whole, variance * scale**2 + (spread * unread * region.size) ** 2, unread)


def _add(figures: Sequence[Mapping[str, float]]) -> Figures:
    return {name: sum(each.get(name, 0) for each in figures) for name in {name for each in figures for name in each}}


def _scale(figures: Mapping[str, float], factor: float) -> Figures:
    return {name: value * factor for name, value in figures.items()}
