"""Refuses text that a pipeline could not split within the memory budget, before it tries."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, MIN_MEMORY, PROCESS_BYTES
from tokenmill.progress import format_size
from tokenmill.split.normalize import LocalNormalizer
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.sections import Sections, Words
from tokenmill.text.batch import LONG_BATCHES, Batch, Chunk

_SPLIT_COST = 560  # The memory that the library takes to split one byte, if each becomes a word,
_NORMALIZE_COST = 80  # and to normalize one.
_TRIAL_BYTES = 1 << 18  # Of text that is normalized at a time, to see how it grows;
_TRIAL_RESULT_BYTES = 1 << 23  # fewer, if it might grow past this,
_LEAST_TRIAL_BYTES = 1 << 10  # but never fewer than this.
_USUAL_GROWTH = 4  # At most, of real text: NFD makes Korean nearly three times as long.
_CLOSE_ENOUGH = 1.25  # Text that cannot grow by more needs no trial.


class Demand(NamedTuple):
    """In bytes: some text, the most that it comes to as it is normalized, and its long units."""

    size: int = 0
    grown: int = 0
    in_long_units: int = 0

    def plus(self, other: "Demand") -> "Demand":
        return Demand(*map(sum, zip(self, other, strict=True)))


class Room:
    """The caller takes up to `cost` bytes for each byte of normalized text, and all must fit in `memory`."""

    def __init__(self, pipeline: Pipeline, place: str, memory: int, cost: int) -> None:
        self._pipeline, self._place, self._memory = pipeline, place, memory
        self._limit = max(memory, MIN_MEMORY)
        self._cost = cost if pipeline.is_compiled else _SPLIT_COST
        self._growth = prod(step.growth for step in pipeline.normalizers)
        self._locals = [step for step in pipeline.normalizers if isinstance(step, LocalNormalizer)]

    def batch_bytes(self, wanted: int) -> int:
        """Fewer if a document that is just too short to come in fragments would, as usual text grows, be refused."""
        added = LONG_BATCHES * (min(self._growth, _USUAL_GROWTH) - 1) * self._cost
        return min(wanted, (self._limit - PROCESS_BYTES) // added) if added and self._pipeline.is_compiled else wanted

    def guard(self, chunk: Chunk) -> Chunk:
        """The same whole documents, which are checked as they are parsed."""
        return _Guarded(chunk, self) if self._pipeline.normalizers or not self._pipeline.is_compiled else chunk

    def require_for_batch(self, batch: Batch) -> None:
        """A batch's own size is in every budget, so only what it may take beyond that counts."""
        if not self._pipeline.is_compiled:
            longest = int(batch.documents.lengths.max(initial=0))
            self.require(Demand(longest, longest))
        size = batch.documents.size
        if not self.is_ample(size):
            demand = self.measure(batch)
            self.require(demand._replace(grown=demand.grown - size))

    def is_ample(self, size: int) -> bool:
        """Whether any text of this size fits."""
        return self._fits(self._needed(Demand(size, size * self._growth, size * bool(self._locals))))

    def measure(self, batch: Batch) -> Demand:
        """Normalizes the batch in small pieces. Their edges may be wrong, which does not matter for the sizes."""
        sections, total = Sections.of(batch), Demand()
        bound = self._bound(sections)
        if bound.grown <= _CLOSE_ENOUGH * bound.size and bound.in_long_units <= _TRIAL_BYTES // 4:
            return bound._replace(in_long_units=0)
        step = min(_TRIAL_BYTES, max(_TRIAL_RESULT_BYTES // self._growth, _LEAST_TRIAL_BYTES))
        long = step // 4  # Such a unit may span many pieces.
        for begin in range(0, sections.size, step):
            size = grown = min(step, sections.size - begin)
            piece = sections.narrowed(begin, begin + size)
            piece = replace(piece, text=piece.text[begin:], begins=piece.begins - begin, ends=piece.ends - begin)
            words, longest = Words.whole(piece), 0
            for normalizer in self._pipeline.normalizers:
                if isinstance(normalizer, LocalNormalizer) and (normalizer.run_lengths(words.sections) > long).any():
                    longest = max(longest, normalizer.longest_unit(words.sections))
                words = normalizer(words)
                grown = max(grown, int((words.sections.ends - words.sections.begins).sum()))
            total = total.plus(Demand(size, grown, longest if longest > long else 0))
        return total

    def require(self, demand: Demand, with_rest: Callable[[], int | None] = lambda: None) -> None:
        """`with_rest` tells a refusal how large the text would be with all that is left of its document."""
        if self._fits(needed := self._needed(demand)):
            return
        cause = "that has no safe place for a cut, and so is taken in one piece"
        if demand.grown > 2 * demand.size:
            cause = f"that the normalizer makes {demand.grown // demand.size} times as long"
        elif not self._pipeline.is_compiled:
            cause = "that a step with no compiled form hands to the tokenizers library in one piece"
        elif self._pipeline.reaches_far:
            cause += " (a pattern of this tokenizer may look any distance)"
        enough = ""
        if size := with_rest():
            whole = self._needed(Demand(*(part * size // demand.size for part in demand)))
            enough = f" ({whole // MIB + 1}M if the rest of the document is like that)"
        raise TokenmillError(
            f"{self._place} has {format_size(demand.size)} or more of text {cause}; that needs at least "
            f"{needed // MIB + 1}M, and {self._memory // MIB}M are allowed; give a larger --memory{enough}, or make "
            "shorter documents, as --documents line and --separator do"
        )

    def _bound(self, sections: Sections) -> Demand:
        """Far quicker than a trial, and close for most text: local normalizers grow only what is not plain."""
        size, runs = sections.size, np.concatenate([[0], *(step.run_lengths(sections) for step in self._locals)])
        plain_growth = self._growth // prod(step.growth for step in self._locals)
        return Demand(size, size * plain_growth + int(runs.sum()) * self._growth, int(runs.max()) * self._growth)

    def _needed(self, demand: Demand) -> int:
        return PROCESS_BYTES + max(self._cost * demand.grown, _NORMALIZE_COST * demand.in_long_units)

    def _fits(self, needed: int) -> bool:
        return needed <= self._limit


@dataclass(frozen=True)
class _Guarded:
    chunk: Chunk
    room: Room

    @property
    def size(self) -> int:
        return self.chunk.size

    def parse(self) -> Batch:
        batch = self.chunk.parse()
        self.room.require_for_batch(batch)
        return batch
