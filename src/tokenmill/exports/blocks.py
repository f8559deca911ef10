"""`Blocks` or a `Mix`, read in large batches: as they are, as one row of ids, or as their documents."""

from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, has_fim, numbers_of, packing_of
from tokenmill.dataset.mixing import Mix, sources_of
from tokenmill.dataset.packing import COLUMNS, IGNORED
from tokenmill.errors import UsageError
from tokenmill.execution.resources import MIB, Resources
from tokenmill.files.local import writing
from tokenmill.store.columns import IDS, MASK
from tokenmill.store.gathering import MAX_SPANS, Gatherer, Spans, group_by
from tokenmill.store.reader import Documents
from tokenmill.store.view import GATHERED_BATCHES, View, base_of, map_offsets
from tokenmill.text.strings import offsets_of
from tokenmill.types import Array, Bytes, Int64s

MAX_BLOCKS = 1 << 12  # In a batch, however small they are.
TOKEN_BYTES = 16  # For each token of a batch: its id and mask, and three columns made of them.
EXAMPLE_BYTES = 48  # More, where fill-in-the-middle gives the columns of items.
STRETCH_BYTES = 80  # For each document of a batch.
SPARE_PER_BATCH = 64 * MIB  # Of the budget, for each batch that is read at once.

Result = TypeVar("Result")
Rows = Int64s  # One for each span: the number of its source, and its start and length there.
_ROW = np.dtype((np.int64, 3))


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


class _Sources:
    """Reads from several sources that have one tokenizer."""

    def __init__(self, sources: Sequence[Documents], threads: int) -> None:
        self.dtype = np.dtype(sources[0].settings.dtype)
        self._sources = [(source, Gatherer(base_of(source), threads)) for source in sources]

    def copy(self, sources: Int64s, spans: Spans, out: Array, *, column: str = IDS) -> None:
        """Copies a column of spans that each lie in one of the `sources`."""
        for first in range(0, len(sources), MAX_SPANS):
            for at, places in group_by(sources[first : first + MAX_SPANS]):
                (source, gatherer), some = self._sources[at], spans.select(places + first)
                gatherer.copy(source.locate(some) if isinstance(source, View) else some, out, column)


class BlockReader:
    def __init__(self, data: Blocks | Mix, resources: Resources) -> None:
        named = sources_of(data) if isinstance(data, Mix) else {"": data}
        self.packings = list(map(packing_of, named.values()))
        self.sources, self.size = [packing.reader for packing in self.packings], self.packings[0].size
        self._blocks = list(map(numbers_of, named.values()))
        self._data, self._resources = data, resources
        self._numbers = {name: number for number, name in enumerate(named)}
        self.blocks, self.has_fim = len(data), any(map(has_fim, named.values()))
        tokens = resources.batch_bytes // (1 + self.has_fim * EXAMPLE_BYTES // TOKEN_BYTES)
        self._step = min(max(tokens // self.size, 1), MAX_BLOCKS)

    def map(self, convert: Callable[[Batch], Result], *, padded: bool, token_bytes: int = 0) -> Generator[Result]:
        """Converts each batch in turn, or refuses if the budget cannot hold one and `token_bytes` for each token."""
        with progress.phase("exporting", self.blocks, "blocks") as phase:
            for batch in self.read(padded=padded, token_bytes=token_bytes):
                phase.advance(len(batch.filled))
                yield convert(batch)
                del batch  # Or it would stay in memory while the next is read.

    def read(self, *, padded: bool, token_bytes: int = 0) -> Iterator[Batch]:
        stretches = min(self.size, sum(source.documents for source in self.sources))
        needed = (TOKEN_BYTES + EXAMPLE_BYTES * self.has_fim + token_bytes) * self.size + STRETCH_BYTES * stretches
        resources = self._resources.reserve(needed, f"a block of {self.size:,} tokens")
        gatherer = _Sources(self.sources, resources.threads)
        pad_id = max(packing.pad_id for packing in self.packings)
        if padded and pad_id > np.iinfo(gatherer.dtype).max:
            raise UsageError(f"pad_id={pad_id} is not a token of the tokenizer; export blocks without it")
        if self.has_fim:
            yield from (self._read_examples(indices, gatherer.dtype, padded) for indices in self._batch_indices())
            return
        batches = min(max(resources.spare // SPARE_PER_BATCH, 1), GATHERED_BATCHES)
        for rows, items in self._locate_reads(batches * resources.batch_bytes):
            yield from self._read(gatherer, rows, items, padded)

    def stretches(self) -> Iterator[Rows]:
        """Those of all blocks, in order."""
        return (self._locate(indices)[0] for indices in self._batch_indices())

    def _batch_indices(self) -> Iterator[range]:
        everything = range(len(self._data))
        return (everything[first : first + self._step] for first in everything[:: self._step])

    def _find_blocks(self, indices: range) -> Iterator[tuple[int, int, Int64s, list[int]]]:
        """For each source and epoch: where its items stand among `indices`, and their numbers in its packing."""
        (sources, epochs), blocks = np.zeros((2, len(indices)), np.int64), np.array(indices)
        if isinstance(self._data, Mix):
            origins = map(self._data.origin, indices)
            sources, blocks, epochs = np.array(
                [(self._numbers[at["source"]], at["index"], at["epoch"]) for at in origins]
            ).T
        for key, places in group_by(epochs * self.has_fim * len(self.sources) + sources):
            epoch, source = divmod(key, len(self.sources))
            yield source, epoch, places, list(map(self._blocks[source].__getitem__, blocks[places].tolist()))

    def _read_examples(self, indices: range, dtype: np.dtype[np.integer], padded: bool) -> Batch:
        """From the columns of the items, since the examples of fill-in-the-middle lie in no store."""
        ids, labels, positions, lengths = table = np.empty((len(COLUMNS), len(indices), self.size), np.int32)
        for source, epoch, places, numbers in self._find_blocks(indices):
            columns = self.packings[source].columns(numbers, np.int32, boundaries=True, epoch=epoch)
            for rows, name in zip(table, COLUMNS, strict=True):
                rows[places] = columns[name]
        filled = lengths.sum(axis=1)
        is_real = np.arange(self.size) < filled[:, None]
        kept = np.full_like(is_real, padded) | is_real
        starts = np.flatnonzero(((positions == 0) & is_real)[kept])
        return Batch(ids[kept].astype(dtype), (labels != IGNORED)[kept].view(np.uint8), starts, filled)

    def _locate(self, indices: range) -> tuple[Rows, Int64s]:
        """The stretches of some items in order, and for each the item that it is in, counted from the first."""
        rows, items = [], []
        for source, _, places, numbers in self._find_blocks(indices):
            starts, lengths, filled = self.packings[source].stretches(numbers)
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

    def _read(self, gatherer: _Sources, rows: Rows, items: Int64s, padded: bool) -> Iterator[Batch]:
        sources, starts, lengths = rows.T
        numbers = np.arange(items[-1] + 1)
        firsts = items.searchsorted(numbers)
        targets, filled = lengths.cumsum() - lengths, np.add.reduceat(lengths, firsts)
        if padded:
            targets += (numbers * self.size - targets[firsts])[items]
            pad_ids = np.array([packing.pad_id for packing in self.packings])[sources[firsts]]
            ids = pad_ids.astype(gatherer.dtype).repeat(self.size)
        else:
            ids = np.empty(filled.sum(), gatherer.dtype)
        spans, mask = Spans(starts, lengths, targets), np.zeros(len(ids), np.uint8)
        gatherer.copy(sources, spans, ids)
        gatherer.copy(sources, spans, mask, column=MASK)
        return Batch(ids, mask, targets, filled).split(
            self._step, np.full_like(filled, self.size) if padded else filled
        )


class Sequences:
    """A `Text` in which each block, with its padding, stands for a document."""

    def __init__(self, blocks: BlockReader) -> None:
        self._blocks, self.size = blocks, blocks.size
        self.name, self.documents, self.tokens = "the export", blocks.blocks, blocks.blocks * blocks.size

    def lengths(self, run: int) -> Iterator[Int64s]:
        return (np.full(min(run, self.documents - at), self.size) for at in range(0, self.documents, run))

    def stream(self, batch_bytes: int, threads: int = 1, *, column: str = IDS) -> Iterator[Array]:
        return (batch.ids if column == IDS else batch.mask for batch in self._blocks.read(padded=True))


class Unpacked:
    """A `Text` of the documents of some blocks. It is no view, since a truncated document stays so.

    A document that the blocks split comes whole, where they begin it. The order waits in the file `scratch`.
    """

    def __init__(self, blocks: BlockReader, scratch: Path) -> None:
        self._sources, self._scratch = blocks.sources, scratch
        self.name, self.documents, self.tokens = "the export", 0, 0
        # The tokens of each source: in the blocks, and here.
        self.held, self.taken = np.zeros((2, len(blocks.sources)), np.int64)
        offsets = {at: map_offsets(each.reader) for at, each in enumerate(blocks.packings) if each.overlong == "split"}
        with progress.phase("ordering", unit="documents") as phase, writing(scratch), scratch.open("wb") as file:
            for rows in blocks.stretches():
                for source, places in group_by(rows[:, 0]):
                    self.held[source] += rows[places, 2].sum()
                    if (bounds := offsets.get(source)) is not None:
                        starts = rows[places, 1]
                        numbers = bounds.searchsorted(starts, "right") - 1
                        rows[places, 2] = np.where(bounds[numbers] == starts, bounds[numbers + 1] - starts, 0)
                    self.taken[source] += rows[places, 2].sum()
                file.write((whole := rows[rows[:, 2] > 0]).tobytes())
                self.documents, self.tokens = self.documents + len(whole), self.tokens + int(whole[:, 2].sum())
                phase.advance(len(whole))

    def lengths(self, run: int) -> Iterator[Int64s]:
        return (rows[:, 2].copy() for rows in self._read_rows(run))

    def stream(self, batch_bytes: int, threads: int = 1, *, column: str = IDS) -> Iterator[Array]:
        """A batch may end inside a document."""
        gatherer = _Sources(self._sources, threads)
        step = max(batch_bytes * GATHERED_BATCHES // gatherer.dtype.itemsize, 1)
        for sources, starts, lengths in (rows.T for rows in self._read_rows(MAX_SPANS)):
            ends, total = lengths.cumsum(), int(lengths.sum())
            for first in range(0, total, step):
                stop = min(first + step, total)
                some = slice(ends.searchsorted(first, "right"), ends.searchsorted(stop) + 1)
                offsets = ends[some] - lengths[some]
                targets = np.maximum(offsets, first)
                spans = Spans(starts[some] + targets - offsets, np.minimum(ends[some], stop) - targets, targets - first)
                values = np.empty(stop - first, self._sources[0].stores[0].dtype_of(column))
                gatherer.copy(sources[some], spans, values, column=column)
                yield values

    def _read_rows(self, run: int) -> Iterator[Rows]:
        with self._scratch.open("rb") as file:
            while content := file.read(run * _ROW.itemsize):
                yield np.frombuffer(content, _ROW)
