"""Lets a job use the memory of its large buffers again, batch after batch.

The allocator gives such memory back to the system, which then clears each page at its next first touch. That cost a
tenth of tokenizing, and the system does it under locks that all threads share.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from tokenmill.types import Array, Bytes

_SMALLEST = 1 << 20  # The allocator itself reuses what is smaller.
_CACHE_LINE = 64


class _BufferPool:
    """Its sizes are powers of two. The end of a buffer that nothing has touched takes no memory."""

    def __init__(self, largest: int, idle_bytes: int) -> None:
        self.largest, self._room = largest, idle_bytes
        self._idle = defaultdict[int, list[Bytes]](list)
        self._lent: dict[int, tuple[Bytes, weakref.ref[Bytes]]] = {}

    def lend(self, size: int) -> Bytes:
        """The memory comes back when the last view of the result is gone."""
        capacity = 1 << (size - 1).bit_length()
        try:
            memory = self._idle[capacity].pop()
        except IndexError:
            memory = np.empty(capacity, np.uint8)
        lent = np.frombuffer(memory.data, np.uint8, size)  # Its base is no array, so its views refer to it.
        self._lent[id(memory)] = memory, weakref.ref(lent, partial(self._take_back, id(memory)))
        return lent

    def close(self) -> None:
        self._room = 0
        self._idle.clear()

    def _take_back(self, key: int, _: object) -> None:
        memory, _ = self._lent.pop(key)
        self._idle[len(memory)].append(memory)
        while (fullest := self._find_surplus()) is not None:
            del fullest[:1]

    def _find_surplus(self) -> list[Bytes] | None:
        """If too much is idle, the buffers of the size that takes most. The first of them was used longest ago."""
        held = [(capacity * len(idle), capacity, idle) for capacity, idle in self._idle.copy().items()]
        return max(held)[2] if sum(size for size, _, _ in held) > self._room else None


_pool = ContextVar[_BufferPool | None]("buffers", default=None)


@contextmanager
def reusing_buffers(largest: int, idle_bytes: int) -> Iterator[None]:
    """Within the block, and in the threads that it starts. At most `idle_bytes` wait for a user."""
    token = _pool.set(pool := _BufferPool(largest, idle_bytes))
    try:
        yield
    finally:
        _pool.reset(token)
        pool.close()


def new_buffer(size: int) -> Bytes:
    """`size` arbitrary bytes."""
    if size >= _SMALLEST and (pool := _pool.get()) and size <= pool.largest:
        return pool.lend(size)
    return np.empty(size, np.uint8)


def aligned_zeros(count: int, dtype: type) -> Array:
    """They start a cache line, so that no slot, row or vector straddles two."""
    spare: Array = np.zeros(count + _CACHE_LINE // np.dtype(dtype).itemsize, dtype)
    return spare[-spare.ctypes.data % _CACHE_LINE // spare.itemsize :][:count]


def held_bytes(view: Array) -> int:
    """The memory that a view keeps alive. All of a buffer counts, since an earlier user may have touched all of it."""
    owner: Any = view
    while isinstance(owner, np.ndarray) and owner.base is not None:
        owner = owner.base
    return int(getattr(owner, "nbytes", view.nbytes))
