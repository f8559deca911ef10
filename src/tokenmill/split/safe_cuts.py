"""Moves the cuts in a long document to places where they cannot change its words."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, MIN_MEMORY, PROCESS_BYTES
from tokenmill.progress import format_size
from tokenmill.split.pipeline import Pipeline
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.strings import PADDING, Strings

# One whitespace character between two others. No compiled step carries its state across such a place, except by a
# literal that spans it, so what a cut there does can be seen in the text nearby.
_LONE_WHITESPACE = re.compile(rb"(?<=[!-~\x80-\xbf])(?:[ \t\n]|\r\n)(?=[!-~\xc2-\xf4])")
# The same holds for a mark of punctuation after a letter, which serves for Chinese, Japanese and minified text.
_PUNCTUATION = re.compile(rb'(?<=[A-Za-z\x80-\xbf])(?:[",.:;]|%b)(?=[!-~\xc2-\xf4])' % "、|。|\uff0c".encode())
_LIBRARY_COST = 240  # The memory that the library takes to split one byte.
_CONTEXT = 256
_TAIL_BYTES = 1 << 12
_TRIES = 16


def recut(pipeline: Pipeline, shard: Shard, batch_bytes: int, memory: int | None, cost: int) -> Iterator[Chunk]:
    """The shard's text, in chunks that `pipeline` can split one by one. A fragment with no safe cut joins the next.

    The caller takes up to `cost` bytes for each byte of a chunk. A chunk that would not fit in `memory` is refused.
    """
    cost = cost if pipeline.is_compiled else _LIBRARY_COST
    held = bytearray()
    source_bytes, continued = 0, False
    for chunk in shard.chunks(batch_bytes):
        if memory is not None and not pipeline.is_compiled:
            chunk = chunk.parse()
            _require_room(shard, int(chunk.documents.lengths.max(initial=0)), cost, memory)
        if not isinstance(chunk, Batch) or not (chunk.continues or held):
            yield chunk
            continue
        if not held:
            continued = chunk.continued
        held += chunk.documents.text[: chunk.documents.size].data
        source_bytes += chunk.source_bytes
        if memory is not None:
            _require_room(shard, len(held), cost, memory)
        cut = _last_safe_cut(pipeline, held, chunk.documents.size) if chunk.continues else len(held)
        if cut:
            whole, held = held, held[cut:]
            whole += bytes(PADDING)
            text = Strings(np.frombuffer(whole, np.uint8), np.array([0, cut]))
            yield Batch(text, source_bytes, continued=continued, continues=chunk.continues)
            source_bytes, continued = 0, True


def _require_room(shard: Shard, size: int, cost: int, memory: int) -> None:
    if PROCESS_BYTES + cost * size > max(memory, MIN_MEMORY):
        raise TokenmillError(
            f"a document in {shard.name} has {format_size(size)} or more that this pipeline must take in one piece, "
            f"at about {cost} times that in memory, and {memory // MIB}M are allowed; give a larger --memory, or make "
            "shorter documents, as --documents line and --separator do"
        )


def _last_safe_cut(pipeline: Pipeline, text: bytearray, fresh: int) -> int:
    """A safe place among the last `fresh` bytes or so, else 0."""
    if not pipeline.is_compiled:  # An unknown regex may look any distance.
        return 0
    reach = _CONTEXT + 4 * max(map(len, pipeline.literals), default=0)
    stop = max(len(text) - reach, 0)
    for span in sorted({min(_TAIL_BYTES, fresh), fresh}):
        searches = (gaps.finditer(text, max(stop - span, reach), stop) for gaps in (_LONE_WHITESPACE, _PUNCTUATION))
        for match in chain.from_iterable(islice(search, _TRIES) for search in searches):
            begin, end = match.span()
            # Decoding leaves out a character that the window cuts in two.
            left = text[begin - reach : begin].decode(errors="ignore")
            right = text[end : end + reach].decode(errors="ignore")
            spanned = any(_overlaps(literal, text, begin, end) for literal in pipeline.literals)
            if spanned or not (_is_solid(left[-1]) and _is_solid(right[0])):
                continue
            if match.re is _PUNCTUATION and not left[-1].isalpha():
                continue
            gap = match[0].decode()
            together = _words(pipeline, left + gap + right)
            for cut, head, tail in ((begin, left, gap + right), (end, left + gap, right)):
                if _words(pipeline, head, continues=True) + _words(pipeline, tail, continued=True) == together:
                    return cut
    return 0


def _is_solid(character: str) -> bool:
    """Whether it is sure to be neither whitespace nor removed."""
    return character.isascii() or unicodedata.category(character)[0] in "LNP"


def _overlaps(literal: bytes, text: bytearray, begin: int, end: int) -> bool:
    return len(literal) > 1 and text.find(literal, begin - len(literal) + 1, end + len(literal) - 1) >= 0


def _words(pipeline: Pipeline, text: str, *, continued: bool = False, continues: bool = False) -> list[bytes | int]:
    return pipeline.split(Batch(Strings.of([text]), continued=continued, continues=continues)).to_list()
