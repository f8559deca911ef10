"""A store seen as blocks of one size."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill import progress
from tokenmill.dataset.overlong import OVERLONG
from tokenmill.dataset.plan import VERSION, WINDOW, Plan
from tokenmill.errors import UsageError, require_choice, require_integer
from tokenmill.progress import format_count
from tokenmill.store.columns import MASK
from tokenmill.store.reader import Documents, Span
from tokenmill.types import Array, Int64s, Json

if TYPE_CHECKING:
    from tokenmill.dataset.fim import Infilling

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
        fim: "Infilling | None" = None,
    ) -> None:
        self.reader, self._window, self.fim = reader, window, fim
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
        self.plan: Plan | None = None
        if packing == "concat" and not is_chat and not fim:
            self.blocks = (reader.tokens + (self.size - 1) * (last == "pad")) // self.size
            self.kept = min(self.blocks * self.size, reader.tokens)
        else:
            self.last = "pad" if packing == "best-fit" else last
            kind = packing if packing == "best-fit" else f"{packing}-{last}"
            longest, room = (fim.longest_stretch(self.size), fim.room) if fim else (self.size, 0)
            self.plan = Plan(reader, longest, kind, window, overlong, room)
            self.blocks, self.kept = self.plan.blocks, self.plan.kept
        self.padded, self.dropped = self.blocks * self.size - self.kept, reader.tokens - self.kept
        how = f"{packing}-{self.last}-{overlong}-{self.size}-{self.pad_id}" + (f"-{fim.identity}" if fim else "")
        self.identity = f"{reader.identity}-{how}-v{VERSION}"  # Stands for the blocks, in the names of cached files.

    def __reduce__(self) -> tuple[Any, ...]:
        options = self.size, self.packing, self.last, self.pad_id, self._window, self.overlong, self.fim
        return Packing, (self.reader, *options)

    @property
    def summary(self) -> Json:
        options = {"block_size": self.size, "packing": self.packing, "last": self.last, "pad_id": self.pad_id}
        counts = {"tokens": self.reader.tokens, "kept": self.kept, "padded": self.padded, "dropped": self.dropped}
        return {"blocks": self.blocks, **options, **counts, **self._losses}

    @property
    def _losses(self) -> Json:
        """What became of the documents that are longer than a block, and of conversations without a target."""
        if not self.plan:
            return {}
        long, emptied, bare = self.plan.losses
        is_chat, losses = self.reader.settings.chat is not None, dict[str, Any]()
        if self.overlong == "drop":
            losses = {"overlong": "drop", "dropped_documents": long}
        elif self.overlong == "truncate":
            losses = {"overlong": "truncate", "truncated_documents": long}
            losses |= {"truncated_to_no_target": emptied} if is_chat else {}
        return losses | ({"without_target": bare} if is_chat else {})

    def report(self) -> None:
        """Speaks up if any token is dropped, or if much is padding."""
        remarks = self._describe_losses()
        if not remarks and self.dropped + self.padded > HIGH_LOSS * self.reader.tokens:
            remarks = [self._hint()]
        if self.dropped or remarks:
            counts = (
                f"{format_count(self.blocks, 'block')} of {self.size:,} from {self.reader.name}: "
                f"{format_count(self.kept, 'token')} kept, {self.dropped:,} dropped, {self.padded:,} of padding"
            ) + " and markers" * bool(self.fim)
            progress.note("; ".join([counts, *remarks]))

    def _describe_losses(self) -> list[str]:
        long, emptied, bare = self.plan.losses if self.plan else (0, 0, 0)
        remarks = []
        if long > emptied:
            verb = "dropped" if self.overlong == "drop" else "truncated"
            remarks += [f"{verb} {format_count(long - emptied, 'document')} longer than a block"]
        if emptied:
            remarks += [f"left out {format_count(emptied, 'conversation')} whose first target does not fit in a block"]
        if bare:
            unit = "block" if self.packing == "concat" else "part" if self.overlong == "split" else "conversation"
            remarks += [f"left out {format_count(bare, unit)} without a target"]
        return remarks

    def spans(self, block: int) -> list[Span]:
        """Where a block's ids lie. Each span is one stretch, except under `concat`."""
        if self.plan:
            return [(start, length) for starts, length in self.plan.spans(block) for start in starts.tolist()]
        return [(block * self.size, min(self.size, self.kept - block * self.size))]

    def stretches(self, blocks: Sequence[int]) -> tuple[Int64s, Int64s, Int64s]:
        """The starts and lengths of all stretches in some blocks, and the tokens in each block."""
        if self.plan and self.packing != "concat":
            by_block = list(map(self.plan.spans, blocks))
            starts, lengths = zip(*chain(*by_block), strict=True)
            filled = [sum(len(some) * length for some, length in alike) for alike in by_block]
            return np.concatenate(starts), np.repeat(lengths, list(map(len, starts))), np.array(filled)
        spans = [span for block in blocks for span in self.spans(block)]
        (firsts, tokens), cuts = np.array(spans).T, self.reader.cuts(spans)
        before, block_ends = cuts.cumsum() - cuts, tokens.cumsum()
        return before + (firsts + tokens - block_ends)[block_ends.searchsorted(before, "right")], cuts, tokens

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

    def examples(self, blocks: Sequence[int], epoch: int) -> tuple[Array, Int64s, Int64s]:
        """The ids of some blocks without their padding, the length of each stretch, and the tokens in each block."""
        starts, lengths, filled = self.stretches(blocks)
        ids = self.reader.read(_merged(list(zip(starts.tolist(), lengths.tolist(), strict=True))))
        return self.fim.apply(ids, lengths, filled, blocks, self.size, epoch) if self.fim else (ids, lengths, filled)

    def columns(
        self, blocks: Sequence[int], dtype: type[np.integer], *, boundaries: bool, epoch: int = 0
    ) -> dict[str, Array]:
        """What the items of `Blocks` hold, in fresh arrays with a row for each of `blocks`."""
        spans: list[Span] = []
        filled: list[int] = []
        if self.fim:
            ids, stretches, counts = self.examples(blocks, epoch)
            filled = counts.tolist()
        else:
            for block in blocks:
                spans += (some := self.spans(block))
                filled.append(sum(map(_LENGTH, some)))
            ids = self.reader.read(merged := _merged(spans))
            if boundaries:
                is_concat = self.packing == "concat"
                stretches = self.reader.cuts(spans) if is_concat else np.array(list(map(_LENGTH, spans)))
        labels = ids
        if self.reader.settings.chat:
            labels = labels_of(ids, self.reader.read(merged, column=MASK))
        # One allocation: glibc would give several back to the system after each batch, and fault them in again.
        table = np.empty((len(COLUMNS) if boundaries else 2, len(blocks), self.size), dtype)
        _deal(ids, filled, self.pad_id, table[0])
        _deal(labels, filled, IGNORED, table[1])
        if boundaries:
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
        if self.reader.tokens < self.size and self.blocks <= 1:
            return "the corpus is shorter than one block, so choose a smaller size"
        if self.fim and self.packing != "document" and self.dropped < self.padded:
            return f"fim keeps room for {self.fim.room} tokens in each span, which is much in short documents or blocks"
        if self.packing == "document":
            return 'packing="best-fit" drops nothing and pads little'
        return 'last="pad" drops nothing' if self.dropped else "a smaller block size would pad less"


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
