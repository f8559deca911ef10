"""From a batch of marked text to ids, and to a loss mask for each.

A conversation is encoded whole, as transformers does, since tokens may merge across the edge of a target. A token that
overlaps a target is one. Edges and tokens are compared by *width*: the bytes of the text as the vocabulary writes it.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tokenmill.chat.renderer import AS_TEXT, COUNT, EDGE, HASH
from tokenmill.chat.targets import MARKER
from tokenmill.encode.encoder import Encoded, Encoder, PreparedModel, measure_token_widths
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import flatten
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.statistics import SKIPPED_FOR, Statistics
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Array, Bytes, Int64s

CONTEXT_BYTES = 64  # Further than any normalizer, or any added token that strips white space, is taken to look.


class _Unmarked(NamedTuple):
    """Text without its marks, and the places in it where they stood."""

    documents: Strings
    edges: Int64s
    as_text: Int64s  # The last byte of the first character of each escaped token.


class ChatEncoder:
    """Encodes batches on any number of threads. Special tokens are parsed, but for those that a mark protects."""

    def __init__(
        self, spec: Spec, guarded: Collection[str], *, dtype: DTypeLike = np.uint32, cache_bytes: int = 64 << 20
    ) -> None:
        if spec.normalizer is None:  # Then the flag means nothing, and marks protect only what is cut out of raw text.
            spec = replace(spec, added_tokens=tuple(replace(at, normalized=False) for at in spec.added_tokens))
        # Any marker may be guarded, and hiding them all lets one prepared model serve every template.
        kept, added = set(guarded), spec.added_tokens
        hidden = frozenset(
            at.id for at in added if (at.content in kept if at.special else MARKER.fullmatch(at.content))
        )
        self._widths = spec.model.widths if isinstance(spec.model, PreparedModel) else measure_token_widths(spec)
        self._encoder = Encoder(spec, parse_special=True, hidden=hidden, dtype=dtype, cache_bytes=cache_bytes)
        adds_space = any(getattr(step, "add_prefix_space", False) for step in flatten(spec.pre_tokenizer))
        self._never_grows = (
            spec.is_byte_level and spec.normalizer is None and not adds_space and not spec.model.unknown_ids
        )

    def chunks(self, shard: Shard, batch_bytes: int, memory: int | None = None) -> Iterator[Chunk]:
        """A conversation never comes in fragments."""
        return shard.within(memory).chunks(batch_bytes)

    def statistics(self, batch: Batch) -> Statistics:
        marked, figures = split_counts(batch.documents)
        skipped = batch.skipped + sum(count for name, count in figures.items() if name.startswith(SKIPPED_FOR))
        statistics = replace(batch, documents=marked, skipped=skipped).statistics
        return replace(statistics, bytes=statistics.bytes - len(_find_marks(marked)), figures=figures)

    def encode(self, batch: Batch) -> Encoded:
        marked, _ = split_counts(batch.documents)
        text = _remove_marks(marked)
        ids, lengths, _, _, dropped, _ = self._encoder.encode(Batch(text.documents), text.as_text)
        bounds = offsets_of(self._widths[ids])  # Token `i` runs from `bounds[i]` to `bounds[i + 1]`.
        if self._never_grows and bounds[-1] == text.documents.size:  # Nor did it shrink, so widths are bytes.
            edges = text.edges
        else:
            edges = self._measure_edges(marked, bounds[offsets_of(lengths)])
        firsts, stops = bounds[1:].searchsorted(edges[::2], "right"), bounds[:-1].searchsorted(edges[1::2], "left")
        spellings = np.diff(text.as_text.searchsorted(text.documents.offsets))
        return Encoded(
            ids, lengths, spellings, _build_mask(len(ids), firsts, stops), dropped, _read_hashes(batch.documents)
        )

    def _measure_edges(self, marked: Strings, starts: Int64s) -> Int64s:
        """The width before each edge, where normalising may have changed it. `starts` has that before each document.

        Encoding all that comes before each edge would take quadratic time. So each stretch between two edges is
        encoded after a little of what precedes it, and the width of that context alone is taken off again.
        """
        edges = np.flatnonzero(marked.text[: marked.size] == ord(EDGE))
        documents = marked.offsets.searchsorted(edges, "right") - 1
        begins = marked.offsets[documents]
        previous = np.maximum(np.concatenate([[0], edges[:-1]]), begins)
        contexts = _find_character_starts(marked.text, np.maximum(previous - CONTEXT_BYTES, begins))
        both = Strings.gather(
            marked.text, np.tile(contexts, 2), np.concatenate([edges, previous]) - np.tile(contexts, 2)
        )
        pieces = _remove_marks(both)
        ids, lengths, *_ = self._encoder.encode(Batch(pieces.documents), pieces.as_text)
        with_context, context = np.diff(offsets_of(self._widths[ids])[offsets_of(lengths)]).reshape(2, -1)
        totals = offsets_of(with_context - context)
        widths: Int64s = totals[1:] - totals[documents.searchsorted(documents)] + starts[documents]
        return widths.clip(starts[documents], starts[documents + 1])


def split_counts(documents: Strings) -> tuple[Strings, Counter[str]]:
    """Takes the counts off the ends of marked texts, and adds them up."""
    marks = np.flatnonzero(documents.text[: documents.size] == ord(COUNT))
    if not len(marks):
        return documents, Counter()
    counted, firsts = np.unique(documents.offsets.searchsorted(marks, "right") - 1, return_index=True)
    starts, lengths = documents.offsets[:-1], documents.lengths
    lengths[counted] = marks[firsts] - starts[counted]
    counts = Strings.gather(documents.text, marks[firsts], documents.offsets[counted + 1] - marks[firsts])
    names = counts.text[: counts.size].tobytes().split(COUNT)[1:]
    return Strings.gather(documents.text, starts, lengths), Counter(
        name.decode() for name in names if name[:1] != HASH[1:]
    )


def _read_hashes(marked: Strings) -> Array:
    """Those at the ends of marked texts. A row without messages has none, and gets that of no text."""
    hashes = np.full(len(marked), xxhash.xxh64_intdigest(b""), np.uint64)
    long = np.flatnonzero(marked.lengths >= len(HASH) + 16)
    endings = marked.text[marked.offsets[long + 1, None] + np.arange(-len(HASH) - 16, 0)]
    has_hash = (endings[:, : len(HASH)] == list(HASH)).all(axis=1)
    hashes[long[has_hash]] = np.frombuffer(bytes.fromhex(endings[has_hash, len(HASH) :].tobytes().decode()), ">u8")
    return hashes


def _find_marks(marked: Strings) -> Int64s:
    return np.flatnonzero(marked.text[: marked.size] >= ord(AS_TEXT))


def _remove_marks(marked: Strings) -> _Unmarked:
    marks = _find_marks(marked)
    begins = np.concatenate([[0], marks + 1])
    between = Strings.gather(marked.text, begins, np.append(marks, marked.size) - begins)
    places, is_edge = between.offsets[1:-1], marked.text[marks] == ord(EDGE)
    offsets = marked.offsets - marks.searchsorted(marked.offsets)
    as_text = marks[~is_edge]
    # A mark protects the character before it, unless that was cut off.
    is_first = marked.offsets[marked.offsets.searchsorted(as_text, "right") - 1] == as_text
    return _Unmarked(Strings(between.text, offsets), places[is_edge], places[~is_edge][~is_first] - 1)


def _find_character_starts(text: Bytes, places: Int64s) -> Int64s:
    """Each place, moved back to the start of the character that it lies in."""
    for _ in range(3):
        places = places - (text[places] & 0xC0 == 0x80)
    return places


def _build_mask(tokens: int, firsts: Int64s, stops: Int64s) -> Bytes:
    """1 for the tokens in some ascending ranges, which may overlap or be empty, and 0 for the others."""
    bounds = np.maximum.accumulate(np.concatenate([[0], np.column_stack([firsts, stops]).ravel(), [tokens]]))
    return np.repeat((np.arange(len(bounds) - 1) & 1).astype(np.uint8), np.diff(bounds))
