"""A store seen as blocks of one size."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.dataset.plan import WINDOW, Plan
from tokenmill.errors import require_choice, require_integer
from tokenmill.store.reader import Reader
from tokenmill.types import Array, Int64s, Json

PACKINGS = ("concat", "best-fit", "document")
MAX_SIZE = 1 << 28
MAX_ID = 2**31 - 1
IGNORED = -100  # The label that PyTorch's cross-entropy leaves out.
HIGH_LOSS = 0.05


class Rows(NamedTuple):
    """Consecutive blocks. A stretch is the part of one document that lies in one block."""

    input_ids: Array  # One row for each block, as is `labels`.
    labels: Array
    stretches: Int64s  # The lengths of all, in order. A block's padding counts as its last one.
    padding: Int64s  # Of each block.


class Packing:
    def __init__(self, reader: Reader, size: int, packing: str, last: str, pad_id: int | None, window: int = WINDOW):
        self.reader, self._window = reader, window
        self.size = require_integer("the block size", size, maximum=MAX_SIZE)
        self.packing = require_choice("packing", packing, PACKINGS)
        self.last = require_choice("last", last, ("drop", "pad"))
        given = reader.manifest.settings.pad_id if pad_id is None else pad_id
        self.pad_id = require_integer("pad_id", given, minimum=0, maximum=MAX_ID)
        self._plan: Plan | None = None
        if packing == "concat":
            self.blocks = (reader.tokens + (self.size - 1) * (last == "pad")) // self.size
            self.kept = min(self.blocks * self.size, reader.tokens)
        else:
            self.last = "pad" if packing == "best-fit" else last
            self._plan = Plan(reader, self.size, packing if packing == "best-fit" else f"{packing}-{last}", window)
            self.blocks, self.kept = self._plan.blocks, self._plan.kept
        self.padded, self.dropped = self.blocks * self.size - self.kept, reader.tokens - self.kept

    def __reduce__(self) -> tuple[Any, ...]:
        return Packing, (self.reader, self.size, self.packing, self.last, self.pad_id, self._window)

    @property
    def summary(self) -> Json:
        options = {"block_size": self.size, "packing": self.packing, "last": self.last, "pad_id": self.pad_id}
        counts = {"tokens": self.reader.tokens, "kept": self.kept, "padded": self.padded, "dropped": self.dropped}
        return {"blocks": self.blocks, **options, **counts}

    def report(self) -> None:
        """Speaks up if any token is dropped, or if much is padding."""
        hint = self._hint() if self.dropped + self.padded > HIGH_LOSS * self.reader.tokens else ""
        if self.dropped or hint:
            progress.note(
                f"{self.blocks:,} blocks of {self.size:,}: {self.kept:,} tokens kept, {self.dropped:,} dropped, "
                f"{self.padded:,} of padding{hint}"
            )

    def rows(self, first: int, stop: int, dtype: type[np.integer], *, boundaries: bool) -> Rows:
        """Fresh arrays of blocks `first` to `stop`. Without `boundaries`, the stretches may be left out."""
        if self._plan:
            blocks = [self._plan.spans(block) for block in range(first, stop)]
            ids = self.reader.read(span for spans in blocks for span in spans)
            stretches = np.array([length for spans in blocks for _, length in spans], np.int64)
            padding = np.array([self.size - sum(length for _, length in spans) for spans in blocks], np.int64)
        else:
            span = first * self.size, min(stop * self.size, self.kept) - first * self.size
            ids, stretches = self.reader.read([span]), np.empty(0, np.int64)
            padding = np.zeros(stop - first, np.int64)
            padding[-1] = len(padding) * self.size - len(ids)
            if boundaries:
                ends = np.union1d(self.reader.cuts(*span).cumsum(), np.arange(0, len(ids), self.size))
                stretches = ends[1:] - ends[:-1]
        if len(ids) == len(padding) * self.size:
            input_ids = ids.astype(dtype).reshape(-1, self.size)
            return Rows(input_ids, input_ids.copy(), stretches, padding)
        real = np.arange(self.size) < self.size - padding[:, None]
        input_ids, labels = np.full(real.shape, self.pad_id, dtype), np.full(real.shape, IGNORED, dtype)
        input_ids[real] = labels[real] = ids
        if boundaries:
            after = stretches.cumsum().searchsorted((self.size - padding).cumsum(), "right")
            stretches = np.insert(stretches, after[padding > 0], padding[padding > 0])
        return Rows(input_ids, labels, stretches, padding)

    def columns(self, first: int, stop: int, dtype: type[np.integer], *, boundaries: bool) -> dict[str, Array]:
        """What the items of `Blocks` hold, with a row for each block."""
        rows = self.rows(first, stop, dtype, boundaries=boundaries)
        columns = {"input_ids": rows.input_ids, "labels": rows.labels}
        if boundaries:
            shape, starts = rows.labels.shape, rows.stretches.cumsum() - rows.stretches
            positions = np.arange(rows.labels.size) - starts.repeat(rows.stretches)
            block, offset = np.divmod(starts, self.size)
            lengths = np.zeros(shape, dtype)
            is_text = offset < self.size - rows.padding[block]
            lengths[block, np.arange(len(block)) - block.searchsorted(block)] = rows.stretches * is_text
            columns |= {"position_ids": positions.astype(dtype, copy=False).reshape(shape), "lengths": lengths}
        return columns

    def _hint(self) -> str:
        if self.reader.tokens < self.size:
            return "; the corpus is shorter than one block, so choose a smaller size"
        if self.packing == "document":
            return '; packing="best-fit" drops nothing and pads little'
        return '; last="pad" drops nothing' if self.dropped else "; a smaller block size would pad less"
