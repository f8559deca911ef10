"""A store seen as blocks of one size."""

from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.dataset.overlong import OVERLONG, overlong_in
from tokenmill.dataset.plan import WINDOW, Plan
from tokenmill.errors import UsageError, require_choice, require_integer
from tokenmill.store.reader import Documents, Span
from tokenmill.types import Array, Int64s, Json

PACKINGS = ("concat", "best-fit", "document")
MAX_SIZE = 1 << 28
MAX_ID = 2**31 - 1
IGNORED = -100  # The label that PyTorch's cross-entropy leaves out.
HIGH_LOSS = 0.05
COLUMNS = ("input_ids", "labels", "position_ids", "lengths")  # The last two only with boundaries.

_LENGTH = itemgetter(1)  # Of a span.


class Packing:
    """A stretch is the part of one document that lies in one block. An option that is None takes its default."""

    def __init__(
        self,
        reader: Documents,
        size: int,
        packing: str | None,
        last: str | None,
        pad_id: int | None,
        window: int = WINDOW,
        overlong: str | None = None,
    ) -> None:
        self.reader, self._window = reader, window
        is_chat = reader.settings.chat is not None
        packing = ("best-fit" if is_chat else "concat") if packing is None else packing
        last = ("pad" if is_chat else "drop") if last is None else last
        overlong = ("truncate" if is_chat and packing != "concat" else "split") if overlong is None else overlong
        self.size = require_integer("the block size", size, maximum=MAX_SIZE)
        self.packing = require_choice("packing", packing, PACKINGS)
        self.last = require_choice("last", last, ("drop", "pad"))
        self.overlong = require_choice("overlong", overlong, OVERLONG)
        if packing == "concat" and overlong != "split":
            raise UsageError(
                f"--overlong {overlong} needs --packing best-fit or document, as concat splits any document"
            )
        given = reader.settings.pad_id if pad_id is None else pad_id
        self.pad_id = require_integer("pad_id", given, minimum=0, maximum=MAX_ID)
        self._plan: Plan | None = None
        if packing == "concat":
            self.blocks = (reader.tokens + (self.size - 1) * (last == "pad")) // self.size
            self.kept = min(self.blocks * self.size, reader.tokens)
        else:
            self.last = "pad" if packing == "best-fit" else last
            kind = packing if packing == "best-fit" else f"{packing}-{last}"
            self._plan = Plan(reader, self.size, kind, window, overlong)
            self.blocks, self.kept = self._plan.blocks, self._plan.kept
        self.padded, self.dropped = self.blocks * self.size - self.kept, reader.tokens - self.kept

    def __reduce__(self) -> tuple[Any, ...]:
        return Packing, (self.reader, self.size, self.packing, self.last, self.pad_id, self._window, self.overlong)

    @property
    def summary(self) -> Json:
        options = {"block_size": self.size, "packing": self.packing, "last": self.last, "pad_id": self.pad_id}
        counts = {"tokens": self.reader.tokens, "kept": self.kept, "padded": self.padded, "dropped": self.dropped}
        return {"blocks": self.blocks, **options, **counts, **self._losses}

    @cached_property
    def _losses(self) -> Json:
        """What became of the documents that are longer than a block, unless they are split."""
        if self.overlong == "split":
            return {}
        documents, without_target = overlong_in(self.reader, self.size)
        if self.overlong == "drop":
            return {"overlong": "drop", "dropped_documents": documents}
        targets = {"truncated_to_no_target": without_target} if self.reader.settings.chat else {}
        return {"overlong": "truncate", "truncated_documents": documents, **targets}

    def report(self) -> None:
        """Speaks up if any token is dropped, or if much is padding."""
        hint = self._hint() if self.dropped + self.padded > HIGH_LOSS * self.reader.tokens else ""
        if long := self._losses.get("truncated_documents") or self._losses.get("dropped_documents"):
            hint = (
                f"; {long:,} documents longer than a block are {'dropped' if self.overlong == 'drop' else 'truncated'}"
            )
            if bare := self._losses.get("truncated_to_no_target"):
                hint += f", {bare:,} of them before their first target (--overlong drop leaves all out)"
        if self.dropped or hint:
            progress.note(
                f"{self.blocks:,} blocks of {self.size:,} from {self.reader.name}: {self.kept:,} tokens kept, "
                f"{self.dropped:,} dropped, {self.padded:,} of padding{hint}"
            )

    def spans(self, block: int) -> list[Span]:
        """Where a block's ids lie. Under a plan, each span is one stretch."""
        if self._plan:
            return self._plan.spans(block)
        return [(block * self.size, min(self.size, self.kept - block * self.size))]

    def origin(self, block: int) -> list[Json]:
        stretches = []
        for position, length in self.spans(block):
            for taken in self.reader.cuts([(position, length)]).tolist():
                number = self.reader.document_at(position)
                start = position - self.reader.document(number)[0]
                stretches.append(
                    {"document": number, "start": start, "stop": start + taken} | self.reader.origin(number)
                )
                position += taken
        return stretches

    def columns(self, blocks: Sequence[int], dtype: type[np.integer], *, boundaries: bool) -> dict[str, Array]:
        """What the items of `Blocks` hold, in fresh arrays with a row for each of `blocks`."""
        spans, filled = [], []
        for block in blocks:
            spans += (some := self.spans(block))
            filled.append(sum(map(_LENGTH, some)))
        labels = ids = self.reader.read(merged := _merged(spans))
        if self.reader.settings.chat:
            labels = labels_of(ids, self.reader.read(merged, masks=True))
        # One allocation: glibc would give several back to the system after each batch, and fault them in again.
        table = np.empty((len(COLUMNS) if boundaries else 2, len(blocks), self.size), dtype)
        _deal(ids, filled, self.pad_id, table[0])
        _deal(labels, filled, IGNORED, table[1])
        if boundaries:
            stretches = np.array(list(map(_LENGTH, spans))) if self._plan else self.reader.cuts(spans)
            self._mark_boundaries(stretches, np.array(filled), table[2], table[3])
        return dict(zip(COLUMNS, table, strict=False))

    def _mark_boundaries(self, stretches: Int64s, filled: Int64s, position_ids: Array, lengths: Array) -> None:
        """For rows that the stretches fill in order. A row's padding has positions too, but no length."""
        row = filled.cumsum().searchsorted(stretches.cumsum())
        lengths[:] = 0
        lengths[row, np.arange(len(row)) - row.searchsorted(row)] = stretches
        runs = np.insert(stretches, row.searchsorted(np.arange(len(filled)), "right"), self.size - filled)
        starts = (runs.cumsum() - runs) % self.size  # Of each run, within its row.
        np.subtract(
            np.arange(self.size), starts.repeat(runs).reshape(-1, self.size), out=position_ids, casting="unsafe"
        )

    def _hint(self) -> str:
        if self.reader.tokens < self.size:
            return "; the corpus is shorter than one block, so choose a smaller size"
        if self.packing == "document":
            return '; packing="best-fit" drops nothing and pads little'
        return '; last="pad" drops nothing' if self.dropped else "; a smaller block size would pad less"


def labels_of(ids: Array, mask: Array) -> Array:
    return np.where(mask, ids, np.int32(IGNORED))


def _deal(values: Array, filled: list[int], padding: int, rows: Array) -> None:
    """Deals a value for each token out to rows that take so many each, and pads them."""
    if len(values) == rows.size:
        rows[:] = values.reshape(rows.shape)
        return
    start = 0
    for row, count in zip(rows, filled, strict=True):
        row[:count], row[count:] = values[start : start + count], padding
        start += count


def _merged(spans: list[Span]) -> list[Span]:
    """The same ids in fewer reads: a span that starts where the one before it stops is joined to it."""
    merged: list[Span] = []
    for start, length in spans:
        if merged and sum(merged[-1]) == start:
            merged[-1] = merged[-1][0], merged[-1][1] + length
        else:
            merged.append((start, length))
    return merged
