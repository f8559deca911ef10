"""The priority queue of the pairs that wait to be merged: a 4-ary max-heap. The caller keeps its size."""

from tokenmill.jit.intrinsics import prefetch, unsigned
from tokenmill.jit.kernels import inline, subroutine
from tokenmill.types import Int64s

COUNT, PAIR, SLICE, ENTRY = range(4)  # An entry is a count, two ids in one number, and a start and a length in one.
_ARITY = 4
_GRANDCHILDREN_BYTES = _ARITY * _ARITY * ENTRY * 8
_CACHE_LINE = 64


@inline
def _outranks(queue: Int64s, node: int, count: int, pair: int) -> bool:
    """The higher count wins, then the smaller left id, then the smaller right id."""
    own_count, own_pair = queue[unsigned(node * ENTRY + COUNT)], queue[unsigned(node * ENTRY + PAIR)]
    return bool((own_count > count) | (own_count == count) & (own_pair < pair))


@inline
def _put(queue: Int64s, node: int, count: int, pair: int, places: int) -> None:
    queue[node * ENTRY + COUNT], queue[node * ENTRY + PAIR], queue[node * ENTRY + SLICE] = count, pair, places


@inline
def _move(queue: Int64s, node: int, source: int) -> None:
    _put(queue, node, queue[source * ENTRY + COUNT], queue[source * ENTRY + PAIR], queue[source * ENTRY + SLICE])


@inline
def push(queue: Int64s, size: int, count: int, pair: int, places: int) -> None:
    node = size
    while node:
        parent = (node - 1) // _ARITY
        if _outranks(queue, parent, count, pair):
            break
        _move(queue, node, parent)
        node = parent
    _put(queue, node, count, pair, places)


@subroutine
def replace_head(queue: Int64s, size: int, count: int, pair: int, places: int) -> None:
    node = 0
    while node * _ARITY + 1 < size:
        best = first = node * _ARITY + 1
        for offset in range(0, _GRANDCHILDREN_BYTES + _CACHE_LINE, _CACHE_LINE):
            prefetch(queue, (first * _ARITY + 1) * ENTRY * 8 + offset)
        for child in range(first + 1, min(first + _ARITY, size)):
            if _outranks(queue, child, queue[best * ENTRY + COUNT], queue[best * ENTRY + PAIR]):
                best = child
        if not _outranks(queue, best, count, pair):
            break
        _move(queue, node, best)
        node = best
    _put(queue, node, count, pair, places)


@inline
def remove_head(queue: Int64s, size: int) -> None:
    last = (size - 1) * ENTRY
    replace_head(queue, size - 1, queue[last + COUNT], queue[last + PAIR], queue[last + SLICE])
