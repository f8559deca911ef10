"""Several sources of blocks as one shuffled dataset."""

import math
import operator
import sys
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from numbers import Number
from typing import Any, NamedTuple, overload

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, Item, is_later_rank, packing_of
from tokenmill.dataset.guards import OrderGuard
from tokenmill.dataset.order import INTERLEAVING, MAX_SEED, SHUFFLING, Interleaving, draw, key_of, shuffled
from tokenmill.errors import UsageError, require_integer
from tokenmill.progress import format_count
from tokenmill.store.reader import REQUESTS, overlapped, position_of
from tokenmill.store.vocabulary import note_other_framing, require_one_tokenizer
from tokenmill.types import Json

Weights = Mapping[str, float | Fraction]


class Phase(NamedTuple):
    first: int  # Its first item.
    weights: Sequence[Fraction]  # One for each source.


class Schedule:
    """An endless order. Phases interleave the sources, and each source runs through one shuffle after another."""

    def __init__(self, lengths: Sequence[int], phases: Sequence[Phase], seed: int) -> None:
        self.lengths, self.phases, self.seed = lengths, phases, seed
        self._firsts = [phase.first for phase in phases]
        self._interleavings = [Interleaving(weights, key_of(seed, INTERLEAVING, first)) for first, weights in phases]
        self._keys = [key_of(seed, SHUFFLING, source) for source in range(len(lengths))]
        self._earlier = [[0] * len(lengths)]  # For each phase, the items that each source gave before it.
        for at, first in enumerate(self._firsts[1:]):
            self._earlier.append(self._counts_in(at, first))

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self.lengths, self.phases, self.seed)

    def locate(self, item: int) -> tuple[int, int, int]:
        """An item's source, its block in that source, and the source's epoch."""
        at = bisect_right(self._firsts, item) - 1
        source, taken = self._interleavings[at].locate(item - self._firsts[at])
        epoch, position = divmod(self._earlier[at][source] + taken, self.lengths[source])
        return source, shuffled(position, self.lengths[source], draw(self._keys[source], epoch)), epoch

    def counts(self, items: int) -> list[int]:
        """How many of the first so many items each source gives."""
        return self._counts_in(bisect_right(self._firsts, items) - 1, items)

    def longest(self, limits: Sequence[int]) -> int:
        """The most items for which no source gives more than its limit."""

        def passes_a_limit(items: int) -> bool:
            return any(map(operator.gt, self.counts(items), limits))

        return bisect_left(range(sum(limits) + 1), True, key=passes_a_limit) - 1

    def _counts_in(self, at: int, items: int) -> list[int]:
        return list(map(operator.add, self._earlier[at], self._interleavings[at].counts(items - self._firsts[at])))


class Mix:
    """A map-style dataset of the blocks of several sources, shuffled and interleaved. Make one with `tokenmill.mix`.

    It is already in the order for training, so read it without a shuffling sampler; one with phases refuses such a
    sampler. A slice is another `Mix`, a view of the same items: `data[step * global_batch :]` resumes a run.
    """

    def __init__(self, sources: Mapping[str, Blocks], schedule: Schedule, items: range) -> None:
        self._names, self._sources, self._schedule, self._items = list(sources), list(sources.values()), schedule, items
        stores = (store for blocks in self._sources for store in packing_of(blocks).reader.stores)
        self._requests = REQUESTS if any(store.is_remote for store in stores) else 1
        ends = sorted((items[0], items[-1])) if items else (0, 0)
        changes_weights = any(ends[0] < phase.first <= ends[1] for phase in schedule.phases)
        self._order = OrderGuard(len(items)) if changes_weights else None

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Mix": ...
    def __getitem__(self, index: int | slice) -> "Item | Mix":
        if isinstance(index, slice):
            return Mix(sources_of(self), self._schedule, self._items[index])
        source, block, _ = self._locate(index)
        return self._sources[source][block]

    def __getitems__(self, indices: Iterable[int]) -> list[Item]:
        """Several items, read together. A `DataLoader` calls this for each batch."""
        indices = [position_of(index, len(self), "item") for index in indices]
        if self._order:
            self._order.check(indices)
        places = list(map(self._locate, indices))
        wanted: dict[int, list[int]] = {}
        for source, block, _ in places:
            wanted.setdefault(source, []).append(block)
        found = overlapped(lambda at: iter(self._sources[at].__getitems__(wanted[at])), list(wanted), self._requests)
        items = dict(zip(wanted, found, strict=True))
        return [next(items[source]) for source, _, _ in places]

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        size = packing_of(self._sources[0]).size
        sources, blocks = format_count(len(self._sources), "source"), format_count(len(self), "block")
        return f"<Mix of {sources}: {blocks} of {format_count(size, 'token')}>"

    def origin(self, index: int) -> Json:
        """An item's `source`, its `index` among that source's blocks, and the source's `epoch`, from 0."""
        source, block, epoch = self._locate(index)
        return {"source": self._names[source], "index": block, "epoch": epoch}

    def show(self, index: int) -> str:
        """An item as text for a terminal: its source, and what `Blocks.show` gives."""
        source, block, epoch = self._locate(index)
        return f"block {block} of {self._names[source]!r}, in epoch {epoch}\n{self._sources[source].show(block)}"

    @property
    def summary(self) -> Json:
        """What each source gives to these items, ready for JSON. `tokens` counts whole blocks, with their padding.

        It takes no time, except for a slice with a step, whose items are counted one by one.
        """
        size, sources = packing_of(self._sources[0]).size, {}
        for name, blocks, items in zip(self._names, self._schedule.lengths, self._counts(), strict=True):
            given = {"items": items, "tokens": items * size, "share": items / max(len(self), 1)}
            sources[name] = {"blocks": blocks, **given, "epochs": items / max(blocks, 1)}
        totals = {"items": len(self), "block_size": size, "tokens": len(self) * size}
        return {**totals, "seed": self._schedule.seed, "sources": sources}

    def _locate(self, index: int) -> tuple[int, int, int]:
        return self._schedule.locate(self._items[position_of(index, len(self._items), "item")])

    def _counts(self) -> list[int]:
        items, schedule = self._items, self._schedule
        if items and abs(items.step) == 1:
            first, last = sorted((items[0], items[-1]))
            return [end - start for start, end in zip(schedule.counts(first), schedule.counts(last + 1), strict=True)]
        counts = Counter(schedule.locate(item)[0] for item in items)
        return [counts[source] for source in range(len(self._sources))]


def mix(
    sources: Mapping[str, Blocks],
    *,
    weights: Weights | Sequence[tuple[int, Weights]] | None = None,
    length: int | None = None,
    seed: int = 0,
    max_epochs: float = 1,
) -> Mix:
    """Shuffles and interleaves blocks. Item `i` depends only on the sources' lengths and order, these options and `i`.

    Each source is shuffled anew in each of its epochs, and none of its blocks repeats before all were seen.

    Args:
        sources: The result of `Tokens.blocks` for each name. All have one tokenizer, size and `boundaries`.
        weights: Each source's share of the items, in any unit; by default its size. For phases, a list of
            `(first item, weights)`. A source that a phase leaves out pauses, and later goes on from where it was.
        length: The number of items. By default the mix ends when a source would pass `max_epochs`.
        max_epochs: How often any source may be gone through. A `length` that needs more is an error.
    """
    _require_alike(sources)
    seed = require_integer("seed", seed, minimum=0, maximum=MAX_SEED)
    lengths = [len(blocks) for blocks in sources.values()]
    schedule = Schedule(lengths, _phases(weights, dict(zip(sources, lengths, strict=True))), seed)
    if max_epochs == math.inf and length is None:
        raise UsageError("with no limit on epochs the mix would never end; give a length")
    epochs = Fraction(sys.maxsize) if max_epochs == math.inf else exact("max_epochs", max_epochs)
    if not epochs:
        raise UsageError("max_epochs must be more than 0")
    limits = [math.floor(epochs * blocks) for blocks in lengths]
    if length is None:
        if sum(limits) >= sys.maxsize:
            raise UsageError(f"max_epochs={max_epochs} makes more items than Python can count; give a length")
        length = schedule.longest(limits)
        _report_end(list(sources), schedule, length)
    else:
        length = require_integer("length", length, minimum=0, maximum=sys.maxsize)
        _require_enough(list(sources), schedule, limits, length)
    if late := [first for first, _ in schedule.phases[1:] if first >= length]:
        _note_end(length, f"before the phase that starts at item {late[0]:,}")
    return Mix(sources, schedule, range(length))


def sources_of(data: Mix) -> dict[str, Blocks]:
    return dict(zip(data._names, data._sources, strict=True))


def has_phases(data: Mix) -> bool:
    """Whether the weights change within these items, so that shuffling them would undo something."""
    return data._order is not None


def exact(name: str, value: object) -> Fraction:
    """A number that is not negative, as it is written: so weights of 0.7 and 0.3 give the very mix of 7 and 3."""
    if isinstance(value, Number):
        with suppress(ValueError):
            if (number := Fraction(str(value))) >= 0:
                return number
    raise UsageError(f"{name} must be a finite number that is not negative, not {value!r}")


def _require_alike(sources: Mapping[str, Blocks]) -> None:
    if not isinstance(sources, Mapping) or not sources:
        raise UsageError('mix takes a dict of names and blocks, such as {"web": tokens.blocks(8192)}')
    first_name, first = next(iter(sources.items()))
    for name, blocks in sources.items():
        if not isinstance(name, str):
            raise UsageError(f"the name of a source must be a string, not {name!r}")
        if not isinstance(blocks, Blocks):
            raise UsageError(f"the source {name!r} is a {type(blocks).__name__}; give the result of Tokens.blocks")
        for option in ("block_size", "boundaries"):
            if (found := blocks.summary[option]) != (wanted := first.summary[option]):
                raise UsageError(
                    f"the source {first_name!r} has {option}={wanted} and {name!r} has {option}={found}, "
                    f"so their items do not fit in one batch; give all sources' blocks the same {option}"
                )
    stores = {repr(name): packing_of(blocks).reader.stores[0] for name, blocks in sources.items()}
    require_one_tokenizer(stores)
    note_other_framing(list(stores.values()))


def _phases(weights: object, lengths: dict[str, int]) -> list[Phase]:
    given = [(0, lengths if weights is None else weights)] if isinstance(weights, Mapping | None) else weights
    if not (isinstance(given, list | tuple) and given and all(map(_is_phase, given))):
        raise UsageError("weights must be a dict with a number for each source, or a list of (first item, such a dict)")
    phases: list[Phase] = []
    for first, shares in given:
        earliest, latest = (phases[-1].first + 1, sys.maxsize) if phases else (0, 0)
        if not earliest <= (first := require_integer("the first item of a phase", first, minimum=0)) <= latest:
            raise UsageError(f"phases must start at item 0 and go upwards, so one cannot start at item {first:,}")
        if unknown := [name for name in shares if name not in lengths]:
            raise UsageError(f"weights names {unknown[0]!r}, which is not one of the sources; check its spelling")
        numbers = [exact(f"the weight of {name!r}", shares.get(name, 0)) for name in lengths]
        for (name, blocks), number in zip(lengths.items(), numbers, strict=True):
            if not blocks and (number or not any(lengths.values())):
                raise UsageError(f"the source {name!r} has no blocks; choose a smaller block size, or leave it out")
        if not any(numbers):
            raise UsageError(f"all weights are 0 from item {first:,}; give some source a weight")
        phases.append(Phase(first, numbers))
    if missing := [name for name in lengths if not any(name in shares for _, shares in given)]:
        raise UsageError(f"weights leaves out the source {missing[0]!r}; give it a weight, which may be 0")
    return phases


def _is_phase(phase: object) -> bool:
    return isinstance(phase, list | tuple) and len(phase) == 2 and isinstance(phase[1], Mapping)


def _require_enough(names: list[str], schedule: Schedule, limits: list[int], length: int) -> None:
    rows = zip(names, schedule.counts(length), schedule.lengths, limits, strict=True)
    if over := [(Fraction(items, blocks), name, blocks) for name, items, blocks, limit in rows if items > limit]:
        epochs, name, blocks = max(over)
        raise UsageError(
            f"a length of {length:,} needs {math.ceil(epochs * 100) / 100:,.10g} epochs of the source {name!r}, "
            f"which has {format_count(blocks, 'block')}; raise max_epochs to that, lower its weight, or take at most "
            f"{format_count(schedule.longest(limits), 'item')}"
        )


def _report_end(names: list[str], schedule: Schedule, length: int) -> None:
    """Speaks up if the mix ends before all blocks were seen."""
    counts = schedule.counts(length)
    if unseen := sum(max(blocks - items, 0) for blocks, items in zip(schedule.lengths, counts, strict=True)):
        name = names[schedule.locate(length)[0]]
        unread = "1 block is" if unseen == 1 else f"{unseen:,} blocks are"
        _note_end(length, f"when {name!r} reaches max_epochs; {unread} never read")


def _note_end(length: int, when: str) -> None:
    if not is_later_rank():
        progress.note(f"the mix ends after {format_count(length, 'item')}, {when}")
