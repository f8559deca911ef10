"""Makes `os.fork` wait for work that holds locks or starts processes: the child would keep those locks and pipes.

tokenmill never forks, but its hosts do: a `DataLoader`, or `datasets.map`.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

# The handlers that were registered last run first. These two modules' take locks that the awaited work may need.
with suppress(RuntimeError):  # Once the main thread has ended, nothing can import the second.
    import logging  # noqa: F401, I001
    import concurrent.futures.thread  # noqa: F401

_inside = ContextVar("inside", default=False)  # The threads that a block starts inherit it.


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.changed = threading.Condition()
        self.blocks: set[object] = set()
        self.forks = 0

    def close(self) -> None:
        """New blocks wait from here on, so that busy threads cannot put the fork off for ever."""
        with self.changed:
            self.forks += 1
            self.changed.wait_for(lambda: not self.blocks or _inside.get())

    def open(self) -> None:
        with self.changed:
            self.forks -= 1
            self.changed.notify_all()


_gate = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """No other thread forks during this block. Any number of threads may be in such blocks at once."""
    if _inside.get():
        yield
        return
    token, block = _inside.set(True), object()
    try:
        with _gate.changed:
            _gate.changed.wait_for(lambda: not _gate.forks)
            _gate.blocks.add(block)
        yield
    finally:
        _inside.reset(token)
        with _gate.changed:
            _gate.blocks.discard(block)
            _gate.changed.notify_all()
