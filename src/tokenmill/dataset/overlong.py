"""What blocks keep of each document: of one that is longer than a block, and of a conversation by its loss mask."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenmill.store.columns import MASK
from tokenmill.store.reader import Documents
from tokenmill.types import Array, Int64s

OVERLONG = ("split", "truncate", "drop")
READ_TOKENS = 1 << 20  # Of masks, at a time.


class Losses(NamedTuple):
    overlong: int  # The documents longer than a block, unless they are split.
    truncated_to_no_target: int  # Of those, the ones of which no whole target fits.
    without_target: int  # Other conversations, or parts of split ones, that have no target.


def fit_to_blocks(
    reader: Documents, starts: Int64s, lengths: Int64s, size: int, overlong: str
) -> tuple[Int64s, Int64s, Losses]:
    """The spans that are kept of some documents; one that is left out gets the length 0. Uses up its arguments."""
    is_chat = reader.settings.chat is not None
    if overlong == "split" and is_chat:
        starts, lengths = _split(starts, lengths, size)
    long = np.flatnonzero(lengths > size) if overlong != "split" else np.empty(0, np.int64)
    lengths[long] = size if overlong == "truncate" else 0
    if not is_chat:
        return starts, lengths, Losses(len(long), 0, 0)
    emptied = 0
    if overlong == "truncate" and reader.settings.chat and reader.settings.chat.loss != "all":
        lengths[long] = _measure_whole_turns(reader, starts[long], size)
        emptied = len(long) - int(np.count_nonzero(lengths[long]))
    bare = (lengths > 0) & ~have_targets(reader, starts, lengths)
    lengths[bare] = 0
    return starts, lengths, Losses(len(long), emptied, int(bare.sum()))


def have_targets(reader: Documents, starts: Int64s, lengths: Int64s) -> Array:
    """Whether each of the ascending spans has a target after its first token, which nothing before it predicts."""
    found = lengths > 1
    candidates = np.flatnonzero(found)
    for some, offsets, mask in _read_masks(reader, starts[candidates], lengths[candidates]):
        bounds = np.column_stack([offsets + 1, offsets + lengths[candidates[some]]]).ravel()
        found[candidates[some]] = np.maximum.reduceat(mask, bounds[:-1])[::2]
    return found


def _measure_whole_turns(reader: Documents, starts: Int64s, size: int) -> Int64s:
    """The tokens up to the last end of a run of targets that fits, for conversations that are longer than `size`.

    mask  0 0 1 1 0 0 1 1 0 1 | 1 0     The third turn goes on past the size of 10, so 8 tokens are kept.
    """
    kept = np.empty(len(starts), np.int64)
    for some, offsets, mask in _read_masks(reader, starts, np.full(len(starts), size + 1)):
        ends = np.append(0, np.flatnonzero(mask[:-1] > mask[1:]) + 1)
        kept[some] = np.maximum(ends[ends.searchsorted(offsets + size, "right") - 1] - offsets, 0)
    return kept


def _read_masks(reader: Documents, starts: Int64s, lengths: Int64s) -> Iterator[tuple[slice, Int64s, Array]]:
    """Neighbouring spans at a time: which they are, where they start in the mask, and the mask up to the last's end."""
    first = 0
    while first < len(starts):
        base = starts.item(first)
        stop = int(starts.searchsorted(base + READ_TOKENS))
        mask = reader.read([(base, starts.item(stop - 1) + lengths.item(stop - 1) - base)], column=MASK)
        yield slice(first, stop), starts[first:stop] - base, mask
        first = stop


def _split(starts: Int64s, lengths: Int64s, size: int) -> tuple[Int64s, Int64s]:
    """Each span in parts of `size`, and a rest."""
    parts = (lengths + (size - 1)) // size
    skipped = (np.arange(parts.sum()) - (parts.cumsum() - parts).repeat(parts)) * size
    return starts.repeat(parts) + skipped, np.minimum(lengths.repeat(parts) - skipped, size)
