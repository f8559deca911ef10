"""`Blocks` or a `Mix`, read in large batches."""

from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, packing_of
from tokenmill.dataset.mixing import Mix, sources_of
from tokenmill.errors import UsageError
from tokenmill.execution.resources import Resources
from tokenmill.exports.gathering import MAX_SPANS, Gatherer, Spans, group_by, tokens_per_read
from tokenmill.exports.shuffling import Rows
from tokenmill.exports.writing import offsets_of
from tokenmill.types import Array, Bytes, Int64s

MAX_BLOCKS = 1 << 12  # In a batch, however small they are.
TOKEN_BYTES = 16  # For each token of a batch: its id and mask, and three columns made of them.
STRETCH_BYTES = 80  # For each document of a batch.

Result = TypeVar("Result")


class Batch(NamedTuple):
    """Some blocks, end to end."""

    ids: Array
    mask: Bytes  # 1 for each target.
    starts: Int64s  # Of each stretch of a document, in `ids`.
    filled: Int64s  # The tokens in each block, without its padding.

    def split(self, blocks: int, room: Int64s) -> Iterator["Batch"]:
        """Views of so many blocks each. `room` is what each block takes up in `ids`."""
        offsets = offsets_of(room)
        for first in range(0, len(room), blocks):
            start, stop = offsets[first], offsets[min(first + blocks, len(room))]
            starts = self.starts[self.starts.searchsorted(start) : self.starts.searchsorted(stop)] - start
            yield Batch(self.ids[start:stop], self.mask[start:stop], starts, self.filled[first : first + blocks])


class BlockReader:
    def __init__(self, data: Blocks | Mix, resources: Resources) -> None:
        named = sources_of(data) if isinstance(data, Mix) else {"": data}
        self.packings = list(map(packing_of, named.values()))
        self.sources, self.size = [packing.reader for packing in self.packings], self.packings[0].size
        self._data, self._resources = data, resources
        self._numbers = {name: number for number, name in enumerate(named)}
        self._step = min(max(resources.batch_bytes // self.size, 1), MAX_BLOCKS)

    def map(self, convert: Callable[[Batch], Result], *, padded: bool, token_bytes: int = 0) -> Generator[Result]:
        """Converts each batch in turn, or refuses if the budget cannot hold one and `token_bytes` for each token."""
        stretches = min(self.size, sum(source.documents for source in self.sources))
        needed = (TOKEN_BYTES + token_bytes) * self.size + STRETCH_BYTES * stretches
        resources = self._resources.holding(needed, f"a block of {self.size:,} tokens")
        gatherer = Gatherer(self.sources, resources.threads)
        with progress.phase("exporting", len(self._data), "blocks") as phase:
            for rows, items in self._locate_reads(tokens_per_read(resources)):
                yield from map(convert, self._read(gatherer, rows, items, padded))
                phase.advance(items.item(-1) + 1)

    def stretches(self) -> Iterator[Rows]:
        """Those of all blocks, in order."""
        return (self._locate(indices)[0] for indices in self._batch_indices())

    def _batch_indices(self) -> Iterator[range]:
        everything = range(len(self._data))
        return (everything[first : first + self._step] for first in everything[:: self._step])

    def _locate(self, indices: range) -> tuple[Rows, Int64s]:
        """The stretches of some items in order, and for each the item that it is in, counted from the first."""
        sources, blocks = np.zeros(len(indices), np.int64), np.array(indices)
        if isinstance(self._data, Mix):
            origins = map(self._data.origin, indices)
            sources, blocks = np.array([(self._numbers[each["source"]], each["index"]) for each in origins]).T
        rows, items = [], []
        for source, places in group_by(sources):
            starts, lengths, filled = self.packings[source].stretches(blocks[places].tolist())
            rows.append(np.column_stack([np.full_like(starts, source), starts, lengths]))
            items.append(places[filled.cumsum().searchsorted(lengths.cumsum())])
        order = (joined := np.concatenate(items)).argsort(kind="stable")
        return np.concatenate(rows)[order], joined[order]

    def _locate_reads(self, tokens: int) -> Iterator[tuple[Rows, Int64s]]:
        """As `_locate`, for as many batches at a time as have so many `tokens`, or `MAX_SPANS` stretches."""
        located, blocks, stretches = [], 0, 0
        for indices in self._batch_indices():
            rows, items = self._locate(indices)
            located.append((rows, items + blocks))
            blocks, stretches = blocks + len(indices), stretches + len(rows)
            if (blocks + self._step) * self.size > tokens or stretches >= MAX_SPANS or indices.stop == len(self._data):
                rows, items = map(np.concatenate, zip(*located, strict=True))
                located, blocks, stretches = [], 0, 0
                yield rows, items

    def _read(self, gatherer: Gatherer, rows: Rows, items: Int64s, padded: bool) -> Iterator[Batch]:
        sources, starts, lengths = rows.T
        numbers = np.arange(items[-1] + 1)
        firsts = items.searchsorted(numbers)
        targets, filled = lengths.cumsum() - lengths, np.add.reduceat(lengths, firsts)
        if padded:
            targets += (numbers * self.size - targets[firsts])[items]
            pad_ids = np.array([packing.pad_id for packing in self.packings])[sources[firsts]]
            if pad_ids.max() > np.iinfo(gatherer.dtype).max:
                raise UsageError(f"pad_id={pad_ids.max()} is not a token of the tokenizer; export blocks without it")
            ids = pad_ids.astype(gatherer.dtype).repeat(self.size)
        else:
            ids = np.empty(filled.sum(), gatherer.dtype)
        spans, mask = Spans(starts, lengths, targets), np.zeros(len(ids), np.uint8)
        gatherer.copy(sources, spans, ids)
        gatherer.copy(sources, spans, mask, masks=True)
        return Batch(ids, mask, targets, filled).split(
            self._step, np.full_like(filled, self.size) if padded else filled
        )
