"""Stops a data loader that would misread packed blocks or a mix, at its first batches.

A `DataLoader` calls `__getitems__` with its sampler's indices, and gives the result to its collator. So a dataset sees
how it is sampled, and its arrays see how they are collated.
"""

import sys
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NoReturn

import numpy as np

from tokenmill.errors import UsageError

MIN_STRIDE = 8  # So many ranks may share even a tiny mix.
MIN_STEPS = 32  # More ranks are plausible only if the mix lasts them for so many steps.
MIN_EVEN = 0.75  # The share of a batch that has one stride. A sampler may skip a few items.
HISTORY = 8  # The single items that are remembered.

ONE_DOCUMENT_EACH = 'make the blocks with packing="document", which gives each document a block of its own'


def guard_batch(items: Sequence[Mapping[str, Any]], *, has_neighbours: bool) -> list[dict[str, Any]]:
    """The items that a collator is about to get. `has_neighbours` says that one may keep several documents apart."""
    parallelism = has_neighbours and find_parallelism()
    if getattr(parallelism, "cp_enabled", False):  # It drops the attention mask, so no collator could be right.
        require_whole_rows(parallelism)
    return [_guard_item(item, has_neighbours) for item in items]


def find_parallelism() -> Any:
    """Accelerate's `ParallelismConfig`, if one is in use."""
    state = sys.modules.get("accelerate.state")
    return state and state.is_initialized() and getattr(state.AcceleratorState(), "parallelism_config", None)


def require_whole_rows(parallelism: Any) -> None:
    """Refuses a `ParallelismConfig` that deals each row out to several ranks."""
    if getattr(parallelism, "cp_enabled", False) or getattr(parallelism, "sp_enabled", False):
        raise UsageError(
            "context or sequence parallelism is on, under which the documents of a block would see each other; "
            f"turn it off, or {ONE_DOCUMENT_EACH}"
        )


def refuse_cut_blocks(size: int, kept: int) -> NoReturn:
    raise UsageError(
        f"blocks of {size:,} tokens are being cut to {kept:,}, which loses the rest; "
        "give SFTConfig max_length=None, or make smaller blocks"
    )


def _guard_item(item: Mapping[str, Any], has_neighbours: bool) -> dict[str, Any]:
    """The same item, which refuses a collator that would pad it, or join it to others, as if it were one text.

    Such collators in `transformers` add an `attention_mask`, or make new positions or labels, which undoes a block's
    boundaries or its loss mask. Each turns `input_ids` and another column into lists, and then takes the length of the
    ids, to pad or join them. That last step raises. Collators that stack arrays, as the default ones do, never get
    there. The check lives in the arrays, since `Trainer` copies them into a plain dict.
    """
    listed: set[str] = set()
    guarded = dict(item)
    for name in item.keys() & {"input_ids", "labels", "position_ids"}:
        values = item[name] if hasattr(item[name], "tolist") else np.array(item[name])
        guarded[name] = view = values.view(_Column) if isinstance(values, np.ndarray) else values.detach()
        vars(view).update(tolist=partial(_list_column, values, name, listed), has_neighbours=has_neighbours)
    return guarded


def has_neighbours(item: Mapping[str, Any]) -> bool | None:
    """Whether an item's blocks keep several documents apart. None unless it came through `guard_batch`."""
    return getattr(item["input_ids"], "has_neighbours", None)


class _Column(np.ndarray[Any, Any]):
    """An array that takes attributes. Its slices and copies do not inherit them."""


class _ListedIds(list[int]):
    listed: set[str]  # The columns of the item that have been turned into lists.

    def __len__(self) -> int:
        if len(self.listed) > 1:
            raise UsageError(
                "this collator treats a block as one text to pad or join, which loses its document boundaries or its "
                "loss mask; call tokenmill.prepare(trainer), or give the loader tokenmill.collate_for(model)"
            )
        return super().__len__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


def _list_column(values: Any, name: str, listed: set[str]) -> Any:
    listed.add(name)
    if name != "input_ids":
        return values.tolist()
    ids = _ListedIds(values.tolist())
    ids.listed = listed
    return ids


class OrderGuard:
    """Tells a sampler that shuffles from one that reads in order, on any number of ranks and from any step."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._max_stride = max(MIN_STRIDE, length // (2 * MIN_STEPS))
        self._recent: deque[int] = deque(maxlen=HISTORY)

    def check(self, batch: Sequence[int]) -> None:
        if self._is_shuffled(batch):
            raise UsageError(
                "this mix has phases, but its items are being read out of order, which undoes them; call "
                "tokenmill.prepare(trainer), or give the DataLoader or DistributedSampler shuffle=False"
            )

    def _is_shuffled(self, batch: Sequence[int]) -> bool:
        """In order, a batch has one stride: 4 5 6, or 1 5 9 on one of four ranks. The last may wrap around.

        Two items always have one stride, so it must be a plausible number of ranks. Single items are judged by those
        before them: a restart jumps back once, or to items that were just read, but a shuffle keeps jumping.
        """
        if len(batch) == 1:
            self._recent.extend(batch)
            jumps = sum(earlier - later > self._max_stride for earlier, later in pairwise(self._recent))
            return jumps > 1 and len(set(self._recent)) == len(self._recent)
        strides = [(later - earlier) % self._length for earlier, later in pairwise(batch)]
        if len(batch) == 2:
            return strides[0] > self._max_stride
        return max(Counter(strides).values(), default=0) < MIN_EVEN * len(strides)
