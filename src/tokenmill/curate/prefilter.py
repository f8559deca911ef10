"""Tells from the ids alone which documents cannot hold a phrase, so that a search need not decode them.

This is Shift-And, a token at a time, on up to 12 bytes of the phrase. Bit k of the state says that the text so far ends
with the first k of these. For "spin_lock":

    token     " spin"    "_"      "lock"
    state     {0, 4}     {0, 5}   found, since "lock" completes the state 5
"""

from collections.abc import Sequence

import numpy as np

from tokenmill.curate.texts import LENGTH_BITS, Table, look_up
from tokenmill.jit.intrinsics import load8, rarely
from tokenmill.jit.kernels import kernel, subroutine
from tokenmill.types import Array, Bytes, Ids, Int64s

WIDTH = 12
# A token's step holds, from the lowest bit: the states that it completes, those that it may lead to, and its length.
_STATES = (1 << WIDTH) - 1
_GROUP = 8
_ANYWHERE = 1  # The state 0, which always holds.


class Prefilter:
    def __init__(self, table: Table, forms: Sequence[str]) -> None:
        """`forms` has the characters that match at each place. One of an unusual width lets any document pass."""
        places, unusual = list[set[int]](), np.zeros(256, np.uint8)
        for some in forms:
            encoded = [each.encode() for each in some]
            width = min(map(len, encoded))
            places += map(set, zip(*(each for each in encoded if len(each) == width), strict=True))
            unusual[[each[0] for each in encoded if len(each) > width]] = 1
        while places[1:] and places[-1] == {ord(" ")}:  # Most tokens would complete a phrase that ends so.
            places.pop()
        stretches = [places[at : at + WIDTH] for at in range(max(len(places) - WIDTH, 0) + 1)]
        places = max(stretches, key=lambda stretch: len(set().union(*stretch)))  # Not the spaces of an indent.
        masks = np.array([sum(2 << at for at, some in enumerate(places) if byte in some) for byte in range(256)])
        self._steps = np.empty(len(table.rows), np.uint32)
        _build_steps(table, masks, unusual, len(places), self._steps)

    def __call__(self, ids: Ids, begins: Int64s, stops: Int64s) -> Array:
        """A mask of the ranges of ids that may hold the phrase."""
        passed = np.empty(len(begins), np.uint8)
        _run_steps(self._steps, ids, begins, stops, passed)
        return passed.view(bool)


@kernel
def _build_steps(table: Table, masks: Int64s, unusual: Bytes, width: int, steps: Ids) -> None:
    """Runs each token from all states at once. A match that ends at its nth byte came from the state `width` - n."""
    for token in range(len(steps)):
        begin, length = table.rows[token] >> LENGTH_BITS, table.rows[token] & ((1 << LENGTH_BITS) - 1)
        state, completed = _STATES, 0
        for at in range(length):
            byte = load8(table.text, begin + at)
            state = state << 1 & masks[byte] | _ANYWHERE
            completed |= (state >> width & 1) << max(width - at - 1, 0) | load8(unusual, byte)
        steps[token] = completed | (state & _STATES) << WIDTH | min(length, WIDTH) << 2 * WIDTH


@subroutine
def _completes(steps: Ids, ids: Ids, begin: int, stop: int) -> bool:
    """The state is kept inverted, so that shifting it lets in the states that begin inside the token."""
    excluded, found = ~_ANYWHERE, 0
    for at in range(begin, stop):
        step = look_up(steps, ids, at)
        found |= step & ~excluded
        excluded = excluded << (step >> 2 * WIDTH) | ~(step >> WIDTH)
    return found & _STATES != 0


@kernel
def _run_steps(steps: Ids, ids: Ids, begins: Int64s, stops: Int64s, passed: Bytes) -> None:
    """Few tokens complete any state. Only near those is the state worked out."""
    for document in range(len(begins)):
        begin, stop = begins[document], stops[document]
        rest = stop - (stop - begin) % _GROUP
        found = _completes(steps, ids, max(rest - WIDTH, begin), stop)
        for at in range(begin, rest, _GROUP):
            joined = 0
            for later in range(_GROUP):
                joined |= look_up(steps, ids, at + later)
            if rarely(joined & _STATES) and _completes(steps, ids, max(at - WIDTH, begin), at + _GROUP):
                found = True
                break
        passed[document] = found
