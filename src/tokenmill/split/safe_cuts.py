"""Moves the cuts in a long document to places where they cannot change its words.

A cut is tried out: the text around it is split with it and without. That is proof if nothing outside this window can
bear on the result, and each step says when that is so. Most steps forget all that came before at a *quiet place*, such
as one space between two letters. A `FarReaching` step, such as a regex, says for itself where it has forgotten.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import numpy as np

from tokenmill.jit.intrinsics import BLOCK
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.quiet_places import KINDS, quiet_places
from tokenmill.split.room import Demand, Room
from tokenmill.split.sections import CompiledStep, FarReaching, Sections, Words
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.strings import PADDING, Strings

_CONTEXT = 256  # On each side of a cut; four times as much if a step reaches far.
_TAIL_BYTES = 1 << 12
_LANDMARK_BYTES = 6
_TRIES = 16
_MOST_READ_ON = 64  # Times the text that is refused.
_LIBRARY_SHARE = 16  # The library's batches are so much smaller, for it takes much memory for each byte.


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
