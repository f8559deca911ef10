"""Moves the cuts in a long document to places where they cannot change its words.

A cut is tried out: the text around it is split with it and without. That is proof if nothing outside this window can
bear on the result, and each step says when that is so. Most steps *resynchronize* at a *cut candidate*, such as one
space between two letters: nothing before it changes their later words. An `UnboundedStep`, such as a regex, says for
itself where it has resynchronized.

Text that has no safe cut, and could not be split within the memory budget, is refused before the pipeline tries.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from math import prod
from typing import NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, MIN_MEMORY, PROCESS_BYTES
from tokenmill.jit.intrinsics import BLOCK
from tokenmill.pretokenize.normalize import LocalNormalizer
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.sections import CUT_PUNCTUATION, CompiledStep, Sections, UnboundedStep, Words
from tokenmill.progress import format_size
from tokenmill.text.batch import LONG_BATCHES, Batch, Chunk, Shard
from tokenmill.text.strings import PADDING, Strings

_CONTEXT = 256  # On each side of a cut; four times as much with an `UnboundedStep`.
_TAIL_BYTES = 1 << 12
_LANDMARK_BYTES = 6
_TRIES = 16
_MOST_READ_ON = 64  # Times the text that is refused.
_LIBRARY_SHARE = 16  # The library's batches are so much smaller, for it takes much memory for each byte.

# Unless a literal touches it, one whitespace character between two others is a cut candidate.
_LONE_WHITESPACE = re.compile(rb"(?<=[!-~\x80-\xbf])(?:[ \t\n]|\r\n)(?=[!-~\xc2-\xf4])")
# So is a mark after a letter or a digit, which serves for Chinese, Japanese, minified text, numbers and base64.
_PUNCTUATION = re.compile(
    rb"(?<=[A-Za-z0-9\x80-\xbf])(?:%b)(?=[!-~\xc2-\xf4])" % "|".join(map(re.escape, CUT_PUNCTUATION)).encode()
)
# So is a run of whitespace that a trial sees whole, which serves for aligned tables and lists with blank lines.
_SHORT_RUN = re.compile(rb"(?<=[!-~\x80-\xbf])[ \t\r\n]{2,48}(?=[!-~\xc2-\xf4])")
_CANDIDATE_PATTERNS = (_LONE_WHITESPACE, _PUNCTUATION, _SHORT_RUN)

_VISIBLE_CATEGORIES = ("L", "N", "P", "Sm", "Sc", "So")
_VANISHING_SYMBOLS = "\u2581\ufffd"  # Normalizers make spaces of these, or remove them.
_WIDEST_CHARACTER = 4
_MOST_LOOKED_AT = 1 << 12

_SPLIT_COST = 560  # The memory that the library takes to split one byte, if each becomes a word,
_NORMALIZE_COST = 80  # and to normalize one.
_TRIAL_BYTES = 1 << 18  # Of text that is normalized at a time, to see how it grows;
_TRIAL_RESULT_BYTES = 1 << 23  # fewer, if it might grow past this,
_LEAST_TRIAL_BYTES = 1 << 10  # but never fewer than this.
_USUAL_GROWTH = 4  # At most, of real text: NFD makes Korean nearly three times as long.
_CLOSE_ENOUGH = 1.25  # Text that cannot grow by more needs no trial.


def recut(pipeline: Pipeline, shard: Shard, batch_bytes: int, memory: int | None, cost: int) -> Iterator[Chunk]:
    """The shard's text, in chunks that `pipeline` can split one by one. A fragment with no safe cut joins the next.

    The caller takes up to `cost` bytes for each byte of a chunk. A chunk that would not fit in `memory` is refused.
    """
    guard = None if memory is None else MemoryGuard(pipeline, shard.name, memory, cost)
    pending, estimate = bytearray(), MemoryEstimate()  # The estimate is of as much of `pending` as had to be measured.
    source_bytes, continued = 0, False
    shard = shard.within(memory)
    batch_bytes = guard.batch_bytes(batch_bytes) if guard else batch_bytes
    chunks = shard.chunks(batch_bytes if pipeline.is_compiled else max(batch_bytes // _LIBRARY_SHARE, _TAIL_BYTES))
    for chunk in chunks:
        if not isinstance(chunk, Batch) or not (chunk.continues or pending):
            yield guard.wrap(chunk) if guard else chunk
            continue
        if not pending:
            continued = chunk.continued
        pending += chunk.documents.text[: chunk.documents.size].data
        source_bytes += chunk.source_bytes
        if guard and not guard.always_fits(len(pending)):
            estimate = estimate.plus(guard.measure(Batch(Strings.of([bytes(pending[estimate.size :])]))))
            guard.require(estimate, partial(_measure_document, len(pending), chunk, chunks))
        cut = _find_last_safe_cut(pipeline, pending, chunk.documents.size) if chunk.continues else len(pending)
        if cut:
            whole, pending, estimate = pending, pending[cut:], MemoryEstimate()
            whole += bytes(PADDING)
            text = Strings(np.frombuffer(whole, np.uint8), np.array([0, cut]))
            yield replace(chunk, documents=text, source_bytes=source_bytes, continued=continued)
            source_bytes, continued = 0, True


def _measure_document(pending: int, last: Batch, chunks: Iterator[Chunk]) -> int | None:
    """The bytes that are `pending` and those left of their document; None if that would take long to read."""
    size = pending
    while last.continues:
        if size > _MOST_READ_ON * pending:
            return None
        last = next(chunks).parse()
        size += last.documents.size
    return size


def _find_last_safe_cut(pipeline: Pipeline, text: bytearray, fresh: int) -> int:
    """A safe place among the last `fresh` bytes or so, else 0."""
    reach = _CONTEXT * (4 if pipeline.has_unbounded_context else 1) + 4 * max(map(len, pipeline.literals), default=0)
    reach += -reach % BLOCK  # Which of a BPE model's cuts are made depends on where the blocks lie.
    stop = max(len(text) - reach, 0)
    for span in sorted({min(_TAIL_BYTES, fresh), fresh}):
        begin = max(stop - span, reach)
        candidates = (find_cut_candidates(pipeline.literals, text, kind, begin, stop) for kind in _CANDIDATE_PATTERNS)
        cuts = chain.from_iterable(chain.from_iterable(islice(places, _TRIES) for places in candidates))
        if pipeline.has_unbounded_context:
            cuts = chain(islice(_guess_word_starts(pipeline, text, begin, stop), _TRIES), cuts)
        for cut in cuts:
            # Decoding leaves out a character that the window cuts in two.
            head, tail = (
                text[cut - reach : cut].decode(errors="ignore"),
                text[cut : cut + reach].decode(errors="ignore"),
            )
            apart = _split_text(pipeline, head, continues=True) + _split_text(pipeline, tail, continued=True)
            if apart != _split_text(pipeline, head + tail):
                continue
            if not pipeline.has_unbounded_context or (
                _resynchronizes(pipeline, head) and _resynchronizes(pipeline, tail)
            ):
                return cut
    return 0


def _guess_word_starts(pipeline: Pipeline, text: bytearray, begin: int, stop: int) -> Iterator[int]:
    """Places where words seem to start, which serve where they are rarely quiet, as between superwords.

    Steps may move the text, so each is found again by the bytes around it. A wrong guess only fails its trial.
    """
    excerpt = text[begin : min(begin + _TAIL_BYTES * (4 if pipeline.is_compiled else 1), stop)].decode(errors="ignore")
    words = pipeline.split(Batch(Strings.of([excerpt])))
    for start in words.start_positions().tolist():
        if _LANDMARK_BYTES <= start <= words.sections.size - _LANDMARK_BYTES:
            landmark = words.sections.text[start - _LANDMARK_BYTES : start + _LANDMARK_BYTES].tobytes()
            found = text.find(landmark, begin, begin + 2 * len(excerpt.encode()))
            if 0 <= found < stop - _LANDMARK_BYTES and not 0x80 <= text[found + _LANDMARK_BYTES] < 0xC0:
                yield found + _LANDMARK_BYTES


def _resynchronizes(pipeline: Pipeline, text: str) -> bool:
    """Whether some part of `text` comes through all steps the same, whatever stands before and after `text`.

    Nothing on one side of that part can then bear on the other.
    """
    words = Words.whole(Sections.of(Batch(Strings.of([text]), continued=True, continues=True)))
    for step in pipeline.steps:
        words = (
            step.apply_to_excerpt(words)
            if isinstance(step, UnboundedStep)
            else _apply_between_candidates(pipeline, step, words)
        )
        if not (words.sections.ends > words.sections.begins).any():
            return False
    return True


def _apply_between_candidates(pipeline: Pipeline, step: CompiledStep, words: Words) -> Words:
    """What `step` makes of the text between an early cut candidate and a late one.

    A step takes each word on its own, so a start that an earlier step made is such a place too.
    """
    begin, end = int(words.sections.begins[0]), words.sections.size
    text = bytearray(words.sections.text[:end].data)
    starts = range(begin + 1, end, _CONTEXT // 4)  # One place in each such window is enough.
    found = (
        find_cut_candidates(pipeline.literals, text, kind, at, at + starts.step)
        for at in starts
        for kind in _CANDIDATE_PATTERNS
    )
    places = [place for places in found for place in islice(places, 1)]
    places = sorted(places + [(start, start) for start in words.inner_starts()])
    span = (places[0][1], places[-1][0]) if places else (0, 0)
    result = step(words)
    return result.narrowed(*span) if result.sections.text is words.sections.text else step(words.narrowed(*span))


def _split_text(
    pipeline: Pipeline, text: str, *, continued: bool = False, continues: bool = False
) -> list[bytes | int]:
    return pipeline.split(Batch(Strings.of([text]), continued=continued, continues=continues)).to_list()


def find_cut_candidates(
    literals: Collection[bytes], text: bytearray, kind: re.Pattern[bytes], start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """The begin and end of each cut candidate of one `kind`. `literals` are the strings that some step looks for.

    It searches a copy: while a search lives, as under Dask's profiler, the array that it searches cannot grow.
    """
    origin = max(start - _WIDEST_CHARACTER, 0)
    for match in islice(kind.finditer(text[origin:stop], start - origin), _MOST_LOOKED_AT):
        begin, end = origin + match.start(), origin + match.end()
        left = text[max(begin - _WIDEST_CHARACTER, 0) : begin].decode(errors="ignore")[-1:]
        right = text[end : end + _WIDEST_CHARACTER].decode(errors="ignore")[:1]
        if (
            _is_visible(left)
            and _is_visible(right)
            and (kind is not _PUNCTUATION or left.isalpha() or left.isascii())
            and not any(_touches(literal, text, begin, end) for literal in literals)
        ):
            yield begin, end


def _is_visible(character: str) -> bool:
    """Whether it is sure to be neither whitespace nor removed."""
    if not character or character in _VANISHING_SYMBOLS:
        return False
    return character.isascii() or unicodedata.category(character).startswith(_VISIBLE_CATEGORIES)


def _touches(literal: bytes, text: bytearray, begin: int, end: int) -> bool:
    """Whether `literal` overlaps the place or ends just before it.

    The second matters too: whether `aa` is found at the end of `aaa…a` depends on where that run began.
    """
    return len(literal) > 1 and text.find(literal, max(begin - len(literal), 0), end + len(literal) - 1) >= 0


class MemoryEstimate(NamedTuple):
    """In bytes: some text, the most that it comes to as it is normalized, and its long units."""

    size: int = 0
    grown: int = 0
    in_long_units: int = 0

    def plus(self, other: "MemoryEstimate") -> "MemoryEstimate":
        return MemoryEstimate(*map(sum, zip(self, other, strict=True)))


class MemoryGuard:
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

    def wrap(self, chunk: Chunk) -> Chunk:
        """The same whole documents, which are checked as they are parsed."""
        return _GuardedChunk(chunk, self) if self._pipeline.normalizers or not self._pipeline.is_compiled else chunk

    def require_for_batch(self, batch: Batch) -> None:
        """A batch's own size is in every budget, so only what it may take beyond that counts."""
        if not self._pipeline.is_compiled:
            longest = int(batch.documents.lengths.max(initial=0))
            self.require(MemoryEstimate(longest, longest))
        size = batch.documents.size
        if not self.always_fits(size):
            estimate = self.measure(batch)
            self.require(estimate._replace(grown=estimate.grown - size))

    def always_fits(self, size: int) -> bool:
        """Whether any text of this size fits."""
        return self._fits(self._needed(MemoryEstimate(size, size * self._growth, size * bool(self._locals))))

    def measure(self, batch: Batch) -> MemoryEstimate:
        """Normalizes the batch in small excerpts. Their edges may be wrong, which does not matter for the sizes."""
        sections, total = Sections.of(batch), MemoryEstimate()
        bound = self._bound(sections)
        if bound.grown <= _CLOSE_ENOUGH * bound.size and bound.in_long_units <= _TRIAL_BYTES // 4:
            return bound._replace(in_long_units=0)
        step = min(_TRIAL_BYTES, max(_TRIAL_RESULT_BYTES // self._growth, _LEAST_TRIAL_BYTES))
        long = step // 4  # Such a unit may span many excerpts.
        for begin in range(0, sections.size, step):
            size = grown = min(step, sections.size - begin)
            excerpt = sections.narrowed(begin, begin + size)
            excerpt = replace(
                excerpt, text=excerpt.text[begin:], begins=excerpt.begins - begin, ends=excerpt.ends - begin
            )
            words, longest = Words.whole(excerpt), 0
            for normalizer in self._pipeline.normalizers:
                if isinstance(normalizer, LocalNormalizer) and (normalizer.run_lengths(words.sections) > long).any():
                    longest = max(longest, normalizer.longest_unit(words.sections))
                words = normalizer(words)
                grown = max(grown, int((words.sections.ends - words.sections.begins).sum()))
            total = total.plus(MemoryEstimate(size, grown, longest if longest > long else 0))
        return total

    def require(self, estimate: MemoryEstimate, with_rest: Callable[[], int | None] = lambda: None) -> None:
        """`with_rest` tells a refusal how large the text would be with all that is left of its document."""
        if self._fits(needed := self._needed(estimate)):
            return
        cause = "that has no safe place for a cut, and so is taken in one piece"
        if estimate.grown > 2 * estimate.size:
            cause = f"that the normalizer makes {estimate.grown // estimate.size} times as long"
        elif not self._pipeline.is_compiled:
            cause = "that a step with no compiled form hands to the tokenizers library in one piece"
        elif self._pipeline.has_unbounded_context:
            cause += " (a pattern of this tokenizer may look any distance)"
        enough = ""
        if size := with_rest():
            whole = self._needed(MemoryEstimate(*(part * size // estimate.size for part in estimate)))
            enough = f" ({whole // MIB + 1}M if the rest of the document is like that)"
        raise TokenmillError(
            f"{self._place} has {format_size(estimate.size)} or more of text {cause}; that needs at least "
            f"{needed // MIB + 1}M, and {self._memory // MIB}M are allowed; give a larger --memory{enough}, or make "
            "shorter documents, as --documents line and --separator do"
        )

    def _bound(self, sections: Sections) -> MemoryEstimate:
        """Far quicker than a trial, and close for most text: local normalizers grow only what is not plain."""
        size, runs = sections.size, np.concatenate([[0], *(step.run_lengths(sections) for step in self._locals)])
        plain_growth = self._growth // prod(step.growth for step in self._locals)
        return MemoryEstimate(
            size, size * plain_growth + int(runs.sum()) * self._growth, int(runs.max()) * self._growth
        )

    def _needed(self, estimate: MemoryEstimate) -> int:
        return PROCESS_BYTES + max(self._cost * estimate.grown, _NORMALIZE_COST * estimate.in_long_units)

    def _fits(self, needed: int) -> bool:
        return needed <= self._limit


@dataclass(frozen=True)
class _GuardedChunk:
    chunk: Chunk
    guard: MemoryGuard

    @property
    def size(self) -> int:
        return self.chunk.size

    def parse(self) -> Batch:
        batch = self.chunk.parse()
        self.guard.require_for_batch(batch)
        return batch
