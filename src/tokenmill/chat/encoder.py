"""From a batch of marked text to ids, and to a loss mask for each.

A conversation is encoded whole, as transformers does, since tokens may merge across the edge of a target. A token that
overlaps a target is one. Edges and tokens are compared by *width*: the bytes of the text as the vocabulary writes it.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.chat.marks import count_marks, read_endings, remove_marks
from tokenmill.chat.targets import MARKER
from tokenmill.encode.encoder import Encoded, Encoder, PreparedModel, measure_token_widths
from tokenmill.jit.intrinsics import load64, low_bits, unsigned
from tokenmill.jit.kernels import kernel, uses
from tokenmill.pretokenize.normalize import LocalNormalizer
from tokenmill.pretokenize.sections import Sections, Words
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import flatten
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.statistics import SKIPPED_FOR, Statistics
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Array, Bytes, Ids, Int32s, Int64s

CONTEXT_BYTES = 64  # Further than any normalizer, or any added token that strips white space, is taken to look.

_UNICODE_FORMS = ("NFC", "NFD", "NFKC", "NFKD")


@uses(read_endings)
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
        steps = flatten(spec.normalizer)
        is_form = len(steps) == 1 and steps[0].name in _UNICODE_FORMS
        self._normalizer = LocalNormalizer(steps[0]) if is_form else None
        self._never_grows = spec.is_byte_level and (is_form or not steps) and not (adds_space or spec.model.unknown_ids)

    def chunks(self, shard: Shard, batch_bytes: int, memory: int | None = None) -> Iterator[Chunk]:
        """A conversation never comes in fragments."""
        return shard.within(memory).chunks(batch_bytes)

    def statistics(self, batch: Batch) -> Statistics:
        (stops, _, figures), begins = read_endings(batch.documents), batch.documents.offsets[:-1]
        lengths, marks, read = stops - begins, count_marks(batch.documents.text, begins, stops), batch.statistics
        skipped = batch.skipped + sum(count for name, count in figures.items() if name.startswith(SKIPPED_FOR))
        empty = len(lengths) - int(np.count_nonzero(lengths)) - skipped
        return replace(read, bytes=int(lengths.sum()) - marks, empty=empty, skipped=skipped, figures=figures)

    def encode(self, batch: Batch) -> Encoded:
        marked, (stops, hashes, _) = batch.documents, read_endings(batch.documents)
        text = remove_marks(marked.text, marked.offsets[:-1], stops)
        encoded, offsets = self._encoder.encode(Batch(text.documents), text.as_text), text.documents.offsets
        ids = np.asarray(encoded.ids, np.uint32)
        starts = self._sum_widths(ids, encoded.lengths)
        owners = marked.offsets.searchsorted(text.marked_edges, "right") - 1
        edges = text.edges + (starts - offsets)[owners]
        if (is_unsure := ~self._has_byte_widths(text.documents, starts)[owners]).any():
            edges[is_unsure] = self._measure_edges(marked, text.marked_edges[is_unsure], starts)
        _mark_targets(ids, self._widths, edges, mask := np.zeros(len(ids), np.uint8))
        spellings = np.diff(text.as_text.searchsorted(offsets))
        return Encoded(encoded.ids, encoded.lengths, spellings, mask, encoded.dropped, hashes.view(np.uint64))

    def _sum_widths(self, ids: Array, lengths: Int64s) -> Int64s:
        """The width before each document, and that of all."""
        _sum_widths(np.asarray(ids, np.uint32), lengths, self._widths, starts := np.zeros(len(lengths) + 1, np.int64))
        return starts

    def _has_byte_widths(self, documents: Strings, starts: Int64s) -> Array:
        """For each document, whether nothing in it grew, and so, if its width is its size, nothing shrank either.

        A Unicode form that leaves a text as it is leaves every part of it so too.
        """
        is_same: Array = (np.diff(starts) == documents.lengths) & self._never_grows
        if self._normalizer and self._never_grows:
            normal = self._normalizer(Words.whole(Sections.of(Batch(documents)))).sections
            is_same &= normal.ends - normal.begins == documents.lengths
            if normal.text is not documents.text:
                _clear_changed(documents.text, documents.offsets, normal.text, normal.begins, is_same.view(np.uint8))
        return is_same

    def _measure_edges(self, marked: Strings, edges: Int64s, starts: Int64s) -> Int64s:
        """The width before all `edges` of some documents, where normalising may have changed it.

        Encoding all that comes before each edge would take quadratic time. So each stretch between two edges is
        encoded after a little of what precedes it, and the width of that context alone is taken off again.
        """
        documents = marked.offsets.searchsorted(edges, "right") - 1
        begins = marked.offsets[documents]
        previous = np.maximum(np.concatenate([[0], edges[:-1]]), begins)
        contexts = np.tile(_find_character_starts(marked.text, np.maximum(previous - CONTEXT_BYTES, begins)), 2)
        stops = np.concatenate([edges, previous])
        pieces = remove_marks(marked.text, contexts, stops)
        encoded = self._encoder.encode(Batch(pieces.documents), pieces.as_text)
        with_context, context = np.diff(self._sum_widths(encoded.ids, encoded.lengths)).reshape(2, -1)
        totals = offsets_of(with_context - context)
        widths: Int64s = totals[1:] - totals[documents.searchsorted(documents)] + starts[documents]
        return widths.clip(starts[documents], starts[documents + 1])


def _find_character_starts(text: Bytes, places: Int64s) -> Int64s:
    """Each place, moved back to the start of the character that it lies in."""
    for _ in range(3):
        places = places - (text[places] & 0xC0 == 0x80)
    return places


@kernel
def _sum_widths(ids: Ids, lengths: Int64s, widths: Int32s, starts: Int64s) -> None:
    total = token = 0
    for document in range(len(lengths)):
        for _ in range(lengths[document]):
            total += widths[ids[unsigned(token)]]
            token += 1
        starts[document + 1] = total


@kernel
def _clear_changed(text: Bytes, offsets: Int64s, normal: Bytes, begins: Int64s, is_same: Bytes) -> None:
    """Clears `is_same` [documents] where a document differs from the text of its size at `begins` in `normal`."""
    for document in range(len(is_same)):
        begin, size = offsets[document], offsets[document + 1] - offsets[document]
        for at in range(0, size if is_same[document] else 0, 8):
            if (load64(text, begin + at) ^ load64(normal, begins[document] + at)) & low_bits(8 * (size - at)):
                is_same[document] = 0
                break


@kernel
def _mark_targets(ids: Ids, widths: Int32s, edges: Int64s, mask: Bytes) -> None:
    """Sets `mask` [ids] for each token that overlaps a target. `edges` has the start and stop of each, in order."""
    token = before = 0  # The width before `token`.
    for target in range(0, len(edges) - 1, 2):
        start, stop = edges[target], edges[target + 1]
        while token < len(ids) and before + widths[ids[unsigned(token)]] <= start:
            before += widths[ids[unsigned(token)]]
            token += 1
        while token < len(ids) and before < stop:
            mask[unsigned(token)] = 1
            before += widths[ids[unsigned(token)]]
            token += 1
