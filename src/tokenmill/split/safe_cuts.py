"""Moves the cuts in a long document to places where they cannot change its words.

A cut is tried out: the text around it is split with it and without. That is proof if nothing outside this window can
bear on the result, and each step says when that is so. Most steps forget all that came before at a *quiet place*, such
as one space between two letters. A `FarReaching` step, such as a regex, says for itself where it has forgotten.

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
from tokenmill.progress import format_size
from tokenmill.split.normalize import LocalNormalizer
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.sections import CUT_PUNCTUATION, CompiledStep, FarReaching, Sections, Words
from tokenmill.text.batch import LONG_BATCHES, Batch, Chunk, Shard
from tokenmill.text.strings import PADDING, Strings

_CONTEXT = 256  # On each side of a cut; four times as much if a step reaches far.
_TAIL_BYTES = 1 << 12
_LANDMARK_BYTES = 6
_TRIES = 16
_MOST_READ_ON = 64  # Times the text that is refused.
_LIBRARY_SHARE = 16  # The library's batches are so much smaller, for it takes much memory for each byte.

# Unless a literal touches it, one whitespace character between two others is a quiet place.
_LONE_WHITESPACE = re.compile(rb"(?<=[!-~\x80-\xbf])(?:[ \t\n]|\r\n)(?=[!-~\xc2-\xf4])")
# So is a mark after a letter or a digit, which serves for Chinese, Japanese, minified text, numbers and base64.
_PUNCTUATION = re.compile(
    rb"(?<=[A-Za-z0-9\x80-\xbf])(?:%b)(?=[!-~\xc2-\xf4])" % "|".join(map(re.escape, CUT_PUNCTUATION)).encode()
)
# So is a run of whitespace that a trial sees whole, which serves for aligned tables and lists with blank lines.
_SHORT_RUN = re.compile(rb"(?<=[!-~\x80-\xbf])[ \t\r\n]{2,48}(?=[!-~\xc2-\xf4])")
KINDS = (_LONE_WHITESPACE, _PUNCTUATION, _SHORT_RUN)

_SOLID_CATEGORIES = ("L", "N", "P", "Sm", "Sc", "So")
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
    room = None if memory is None else Room(pipeline, shard.name, memory, cost)
    held, demand = bytearray(), Demand()  # The demand is of as much of `held` as had to be measured.
    source_bytes, continued = 0, False
    shard = shard.within(memory)
    batch_bytes = room.batch_bytes(batch_bytes) if room else batch_bytes
    chunks = shard.chunks(batch_bytes if pipeline.is_compiled else max(batch_bytes // _LIBRARY_SHARE, _TAIL_BYTES))
    for chunk in chunks:
        if not isinstance(chunk, Batch) or not (chunk.continues or held):
            yield room.guard(chunk) if room else chunk
            continue
        if not held:
            continued = chunk.continued
        held += chunk.documents.text[: chunk.documents.size].data
        source_bytes += chunk.source_bytes
        if room and not room.is_ample(len(held)):
            demand = demand.plus(room.measure(Batch(Strings.of([bytes(held[demand.size :])]))))
            room.require(demand, partial(_with_rest, len(held), chunk, chunks))
        cut = _last_safe_cut(pipeline, held, chunk.documents.size) if chunk.continues else len(held)
        if cut:
            whole, held, demand = held, held[cut:], Demand()
            whole += bytes(PADDING)
            text = Strings(np.frombuffer(whole, np.uint8), np.array([0, cut]))
            yield replace(chunk, documents=text, source_bytes=source_bytes, continued=continued)
            source_bytes, continued = 0, True


def _with_rest(held: int, last: Batch, chunks: Iterator[Chunk]) -> int | None:
    """The bytes that are `held` and those left of their document; None if that would take long to read."""
    size = held
    while last.continues:
        if size > _MOST_READ_ON * held:
            return None
        last = next(chunks).parse()
        size += last.documents.size
    return size


def _last_safe_cut(pipeline: Pipeline, text: bytearray, fresh: int) -> int:
    """A safe place among the last `fresh` bytes or so, else 0."""
    reach = _CONTEXT * (4 if pipeline.reaches_far else 1) + 4 * max(map(len, pipeline.literals), default=0)
    reach += -reach % BLOCK  # Which of a BPE model's cuts are made depends on where the blocks lie.
    stop = max(len(text) - reach, 0)
    for span in sorted({min(_TAIL_BYTES, fresh), fresh}):
        begin = max(stop - span, reach)
        quiet = (quiet_places(pipeline.literals, text, kind, begin, stop) for kind in KINDS)
        cuts = chain.from_iterable(chain.from_iterable(islice(places, _TRIES) for places in quiet))
        if pipeline.reaches_far:
            cuts = chain(islice(_word_starts(pipeline, text, begin, stop), _TRIES), cuts)
        for cut in cuts:
            # Decoding leaves out a character that the window cuts in two.
            head, tail = (
                text[cut - reach : cut].decode(errors="ignore"),
                text[cut : cut + reach].decode(errors="ignore"),
            )
            apart = _words(pipeline, head, continues=True) + _words(pipeline, tail, continued=True)
            if apart != _words(pipeline, head + tail):
                continue
            if not pipeline.reaches_far or (_forgets(pipeline, head) and _forgets(pipeline, tail)):
                return cut
    return 0


def _word_starts(pipeline: Pipeline, text: bytearray, begin: int, stop: int) -> Iterator[int]:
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


def _forgets(pipeline: Pipeline, text: str) -> bool:
    """Whether some part of `text` comes through all steps the same, whatever stands before and after `text`.

    Nothing on one side of that part can then bear on the other.
    """
    words = Words.whole(Sections.of(Batch(Strings.of([text]), continued=True, continues=True)))
    for step in pipeline.steps:
        words = step.settled(words) if isinstance(step, FarReaching) else _between_quiet_places(pipeline, step, words)
        if not (words.sections.ends > words.sections.begins).any():
            return False
    return True


def _between_quiet_places(pipeline: Pipeline, step: CompiledStep, words: Words) -> Words:
    """What `step` makes of the text between an early quiet place and a late one.

    A step takes each word on its own, so a start that an earlier step made is such a place too.
    """
    begin, end = int(words.sections.begins[0]), words.sections.size
    text = bytearray(words.sections.text[:end].data)
    starts = range(begin + 1, end, _CONTEXT // 4)  # One place in each such stretch is enough.
    found = (quiet_places(pipeline.literals, text, kind, at, at + starts.step) for at in starts for kind in KINDS)
    places = [place for places in found for place in islice(places, 1)]
    places = sorted(places + [(start, start) for start in words.inner_starts()])
    span = (places[0][1], places[-1][0]) if places else (0, 0)
    result = step(words)
    return result.narrowed(*span) if result.sections.text is words.sections.text else step(words.narrowed(*span))


def _words(pipeline: Pipeline, text: str, *, continued: bool = False, continues: bool = False) -> list[bytes | int]:
    return pipeline.split(Batch(Strings.of([text]), continued=continued, continues=continues)).to_list()


def quiet_places(
    literals: Collection[bytes], text: bytearray, kind: re.Pattern[bytes], start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """The begin and end of each place of one of the KINDS. `literals` are the strings that some step looks for.

    It searches a copy: while a search lives, as under Dask's profiler, the array that it searches cannot grow.
    """
    origin = max(start - _WIDEST_CHARACTER, 0)
    for match in islice(kind.finditer(text[origin:stop], start - origin), _MOST_LOOKED_AT):
        begin, end = origin + match.start(), origin + match.end()
        left = text[max(begin - _WIDEST_CHARACTER, 0) : begin].decode(errors="ignore")[-1:]
        right = text[end : end + _WIDEST_CHARACTER].decode(errors="ignore")[:1]
        if (
            _is_solid(left)
            and _is_solid(right)
            and (kind is not _PUNCTUATION or left.isalpha() or left.isascii())
            and not any(_touches(literal, text, begin, end) for literal in literals)
        ):
            yield begin, end


def _is_solid(character: str) -> bool:
    """Whether it is sure to be neither whitespace nor removed."""
    if not character or character in _VANISHING_SYMBOLS:
        return False
    return character.isascii() or unicodedata.category(character).startswith(_SOLID_CATEGORIES)


def _touches(literal: bytes, text: bytearray, begin: int, end: int) -> bool:
    """Whether `literal` overlaps the place or ends just before it.

    The second matters too: whether `aa` is found at the end of `aaa…a` depends on where that run began.
    """
    return len(literal) > 1 and text.find(literal, max(begin - len(literal), 0), end + len(literal) - 1) >= 0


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
