"""The real tokens and the targets of every block. Only conversations have to be read for them."""

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, numbers_of, options_of, packing_of
from tokenmill.dataset.packing import IGNORED, Packing
from tokenmill.store.store import cached, content_of
from tokenmill.types import Array, Int64s

RUN_TOKENS = 1 << 20  # In the blocks that are counted together.


def count_block_tokens(blocks: Blocks) -> Array | None:
    """A row for each block: its tokens that are not padding, and its labels that are not -100. None if all are full."""
    packing, boundaries = packing_of(blocks), options_of(blocks)["boundaries"]
    if not blocks or not (packing.padded or boundaries or packing.reader.settings.chat):
        return None

    def write(file: BinaryIO) -> None:
        count = _count_conversations if packing.reader.settings.chat else _count_text
        with progress.phase("counting tokens", packing.blocks, "blocks") as phase:
            for real, targets in count(packing, boundaries):
                file.write(np.column_stack([real, targets]).astype("<i4").data)
                phase.advance(len(real))

    path = cached(packing.reader.stores[0].folder, f"{packing.identity}-{boundaries:d}-v1.counts", write)
    numbers = numbers_of(blocks)
    return content_of(path).view("<i4").reshape(-1, 2)[numbers.start :: numbers.step][: len(numbers)]


def _count_conversations(packing: Packing, boundaries: bool) -> Iterator[tuple[Int64s, Int64s]]:
    everything, step = range(packing.blocks), max(RUN_TOKENS // packing.size, 1)
    for first in everything[::step]:
        columns = packing.columns(everything[first : first + step], np.int32, boundaries=True)
        is_target = columns["labels"] != IGNORED
        if boundaries:
            is_target &= columns["position_ids"] != 0
        yield columns["lengths"].sum(axis=1), is_target.sum(axis=1)


def _count_text(packing: Packing, boundaries: bool) -> Iterator[tuple[Int64s, Int64s]]:
    """With boundaries, the first token of each stretch is no target."""
    if not boundaries or packing.packing != "concat":
        yield from ((filled, filled - spans * boundaries) for filled, spans in _count_spans(packing))
        return
    from tokenmill.store.view import map_offsets

    offsets, position, step = map_offsets(packing.reader), 0, max(RUN_TOKENS // packing.size, 1)
    for run, _ in _count_spans(packing):
        for filled in (run[first : first + step] for first in range(0, len(run), step)):
            edges = np.append(0, filled.cumsum()) + position
            cuts = np.union1d(edges, offsets[offsets.searchsorted(position) : offsets.searchsorted(edges[-1])])
            yield filled, filled - np.diff(cuts.searchsorted(edges))
            position = edges.item(-1)


def _count_spans(packing: Packing) -> Iterator[tuple[Int64s, Int64s]]:
    """As `Plan.count_spans`."""
    if packing.plan:
        yield from packing.plan.count_spans()
        return
    for first in range(0, packing.blocks, RUN_TOKENS):
        starts = np.arange(first, min(first + RUN_TOKENS, packing.blocks)) * packing.size
        yield np.minimum(packing.kept - starts, packing.size), np.ones_like(starts)
