"""Several sources of blocks as one shuffled dataset."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from numbers import Number
from typing import overload

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, Item, at_epoch, is_later_rank, packing_of
from tokenmill.dataset.guards import OrderGuard
from tokenmill.dataset.mix_summary import Summary, summarize
from tokenmill.dataset.order import MAX_SEED
from tokenmill.dataset.schedule import ENDLESS, Phase, Schedule
from tokenmill.errors import UsageError, require_count, require_integer
from tokenmill.files.folders import Location, folder_at
from tokenmill.progress import format_count
from tokenmill.store.reader import REQUESTS, overlapped, position_of
from tokenmill.store.vocabulary import note_other_framing, require_one_tokenizer
from tokenmill.types import Json

Weights = Mapping[str, float | Fraction]


class Mix:
    """A map-style dataset of the blocks of several sources, shuffled and interleaved. Make one with `tokenmill.mix`.

    It is already in the order for training, so read it without a shuffling sampler; one with phases refuses such a
    sampler. A slice is another `Mix`, a view of the same items: `data[step * global_batch :]` resumes a run.
    """

    def __init__(self, sources: Mapping[str, Blocks], schedule: Schedule, items: range) -> None:
        self._names, self._sources, self._schedule, self._items = list(sources), list(sources.values()), schedule, items
        stores = (store for blocks in self._sources for store in packing_of(blocks).reader.stores)
        self._requests = REQUESTS if any(store.is_remote for store in stores) else 1
        self._order = OrderGuard(len(items)) if len(schedule.split_phases(items)) > 1 else None
        self._path: str | None = None  # Of a saved mix.

    @classmethod
    def load(cls, path: Location) -> "Mix":
        """Opens the folder or URL of a saved mix. It has the items that it had, whatever was appended to its stores."""
        from tokenmill.dataset.saved_mix import open_mix

        data = cls(*open_mix(folder := folder_at(path)))
        data._path = str(folder)
        return data

    def save(self, path: Location, *, overwrite: bool = False) -> "Mix":
        """Saves this mix in a folder for `Mix.load`, and gives it as loaded from there. No id is copied.

        The folder refers to the stores by relative paths. If it holds this very mix, nothing is written, so every rank
        and every restart may call this. If it holds another, the error names the difference.
        """
        from tokenmill.dataset.saved_mix import save_mix

        save_mix(*parts_of(self), folder_at(path), overwrite)
        return self.load(path)

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Mix": ...
    def __getitem__(self, index: int | slice) -> "Item | Mix":
        if isinstance(index, slice):
            return Mix(sources_of(self), self._schedule, self._items[index])
        source, block, epoch = self._locate(index)
        return at_epoch(self._sources[source], epoch)[block]

    def __getitems__(self, indices: Iterable[int]) -> list[Item]:
        """Several items, read together. A `DataLoader` calls this for each batch."""
        indices = [position_of(index, len(self), "item") for index in indices]
        if self._order:
            self._order.check(indices)
        places = list(map(self._locate, indices))
        wanted: dict[tuple[int, int], list[int]] = {}
        for source, block, epoch in places:
            wanted.setdefault((source, epoch), []).append(block)

        def read(key: tuple[int, int]) -> Iterator[Item]:
            return iter(at_epoch(self._sources[key[0]], key[1]).__getitems__(wanted[key]))

        items = dict(zip(wanted, overlapped(read, list(wanted), self._requests), strict=True))
        return [next(items[source, epoch]) for source, _, epoch in places]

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
        return f"{format_origin(self.origin(index))}\n{at_epoch(self._sources[source], epoch).show(block)}"

    @property
    def summary(self) -> Json:
        """What each source gives to these items, in all and in each phase. It is ready for JSON, and prints as a table.

        `tokens` counts whole blocks: `real_tokens` and `padding_tokens`. `target_tokens` are the labels that are not
        -100. For blocks with padding, boundaries or masks, the first call counts those of every block, into the cache.
        """
        with progress.quietly(is_later_rank()):
            return Summary(({"path": self._path} if self._path else {}) | summarize(*parts_of(self)))

    def _locate(self, index: int) -> tuple[int, int, int]:
        return self._schedule.locate(self._items[position_of(index, len(self._items), "item")])


def mix(
    sources: Mapping[str, Blocks],
    *,
    weights: Weights | Sequence[tuple[int | str, Weights]] | None = None,
    tokens: int | str | None = None,
    length: int | None = None,
    seed: int = 0,
    max_epochs: float | Mapping[str, float] = 1,
) -> Mix:
    """Shuffles and interleaves blocks. Item `i` depends only on the sources' lengths and order, these options and `i`.

    Each source is shuffled anew in each of its epochs, and none of its blocks repeats before all were seen.

    Args:
        sources: The result of `Tokens.blocks` for each name. All have one tokenizer, size and `boundaries`.
        weights: Each source's share of the items, in any unit; by default its size. For phases, a list of
            `(start, weights)`: an `int` is an item, and a string such as `"16B"` a count of tokens. A source that a
            phase leaves out pauses, and later goes on from where it was.
        tokens: The size of the run, such as `"20B"`. Counts of tokens include padding, and round up to whole blocks.
        length: The number of items, in place of `tokens`. By default the mix ends when a source would pass its epochs.
        max_epochs: How often a source may be gone through: one number for all, or a dict, in which a source that is
            left out has 1. A size that needs more is an error.
    """
    _require_alike(sources)
    seed = require_integer("seed", seed, minimum=0, maximum=MAX_SEED)
    lengths = {name: len(blocks) for name, blocks in sources.items()}
    size = packing_of(next(iter(sources.values()))).size
    schedule = Schedule(list(lengths.values()), _phases(weights, lengths, size), seed)
    limits = _find_limits(max_epochs, lengths)
    if tokens is not None:
        if length is not None:
            raise UsageError("tokens and length both give the size of the mix; give one of them")
        length = -(-require_count("tokens", tokens) // size)
    if length is None:
        if (length := schedule.longest(limits)) == ENDLESS:
            raise UsageError(f"with max_epochs={max_epochs} the mix would never end; give a length, or tokens")
        _report_end(list(sources), schedule, length, size)
    else:
        length = require_integer("length", length, minimum=0, maximum=sys.maxsize)
        _require_enough(list(sources), schedule, limits, length, size)
    if late := [first for first, _ in schedule.phases[1:] if first >= length]:
        _note_end(length, size, f"before the phase that starts at item {late[0]:,}")
    return Mix(sources, schedule, range(length))


def parts_of(data: Mix) -> tuple[dict[str, Blocks], Schedule, range]:
    """The arguments that make it."""
    return sources_of(data), data._schedule, data._items


def format_origin(origin: Json) -> str:
    return f"block {origin['index']} of {origin['source']!r}, in epoch {origin['epoch']}"


def sources_of(data: Mix) -> dict[str, Blocks]:
    return dict(zip(data._names, data._sources, strict=True))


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


def _phases(weights: object, lengths: dict[str, int], size: int) -> list[Phase]:
    given = [(0, lengths if weights is None else weights)] if isinstance(weights, Mapping | None) else weights
    if not (isinstance(given, list | tuple) and given and all(map(_is_phase, given))):
        raise UsageError("weights must be a dict with a number for each source, or a list of (start, such a dict)")
    phases: list[Phase] = []
    for start, shares in given:
        earliest, latest = (phases[-1].first + 1, sys.maxsize) if phases else (0, 0)
        if not earliest <= (first := _find_first_item(start, size)) <= latest:
            counted = f", which is where {start!r} tokens end in blocks of {size:,}" if isinstance(start, str) else ""
            raise UsageError(
                f"phases must start at item 0 and go upwards, so one cannot start at item {first:,}{counted}"
            )
        _require_known("weights", shares, lengths)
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


def _find_first_item(start: object, size: int) -> int:
    if isinstance(start, float):
        raise UsageError(f"a phase starts at an item, as an int, or at tokens, as a string like '16B'; not at {start}")
    if not isinstance(start, str):
        return require_integer("the first item of a phase", start, minimum=0)
    is_zero = start.strip().upper().rstrip("KMBT ") == "0"
    return 0 if is_zero else -(-require_count("the start of a phase", start) // size)


def _find_limits(max_epochs: object, lengths: dict[str, int]) -> list[int]:
    """The most items that each source may give."""
    given = max_epochs if isinstance(max_epochs, Mapping) else dict.fromkeys(lengths, max_epochs)
    _require_known("max_epochs", given, lengths)
    limits = []
    for name, blocks in lengths.items():
        option, value = f"max_epochs[{name!r}]" if given is max_epochs else "max_epochs", given.get(name, 1)
        if not (epochs := sys.maxsize if value == math.inf else exact(option, value)):
            raise UsageError(f"{option} must be more than 0")
        limits.append(math.floor(epochs * blocks))
    return limits


def _require_known(option: str, names: Iterable[str], sources: Mapping[str, int]) -> None:
    if unknown := [name for name in names if name not in sources]:
        raise UsageError(f"{option} names {unknown[0]!r}, which is not one of the sources; check its spelling")


def _is_phase(phase: object) -> bool:
    return isinstance(phase, list | tuple) and len(phase) == 2 and isinstance(phase[1], Mapping)


def _require_enough(names: list[str], schedule: Schedule, limits: list[int], length: int, size: int) -> None:
    rows = zip(names, schedule.counts(length), schedule.lengths, limits, strict=True)
    if over := [(Fraction(items, blocks), name, blocks) for name, items, blocks, limit in rows if items > limit]:
        epochs, name, blocks = max(over)
        raise UsageError(
            f"a mix of {_format_size(length, size)} needs {math.ceil(epochs * 100) / 100:,.10g} epochs of the source "
            f"{name!r}, which has {format_count(blocks, 'block')}; raise max_epochs to that, lower its weight, or take "
            f"at most {_format_size(schedule.longest(limits), size)}"
        )


def _report_end(names: list[str], schedule: Schedule, length: int, size: int) -> None:
    """Speaks up if the mix ends before all blocks were seen."""
    counts = schedule.counts(length)
    if unseen := sum(max(blocks - items, 0) for blocks, items in zip(schedule.lengths, counts, strict=True)):
        name = names[schedule.locate(length)[0]]
        unread = "1 block is" if unseen == 1 else f"{unseen:,} blocks are"
        _note_end(length, size, f"when {name!r} reaches max_epochs; {unread} never read")


def _note_end(length: int, size: int, when: str) -> None:
    if not is_later_rank():
        progress.note(f"the mix ends after {_format_size(length, size)}, {when}")


def _format_size(items: int, size: int) -> str:
    return f"{format_count(items, 'item')} ({format_count(items * size, 'token')})"
