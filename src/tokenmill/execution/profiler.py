"""Keeps Dask's profiler from freezing a process under Python 3.11.

The profiler calls `sys._current_frames` many times a second. That holds the lock on the list of threads while it
allocates, and before Python 3.12 any allocation may start the garbage collector. If the collector then needs that lock,
or hands the GIL to a thread that is starting or ending, all threads wait for ever (CPython's issue 106883).
"""

import gc
import sys
import threading
from types import FrameType

_unguarded = sys._current_frames
_pausing = threading.RLock()  # Or one caller could switch the collector back on under another.


def guard_profiler() -> None:
    """From now on, this process collects no garbage while it lists its threads' frames."""
    if sys.version_info < (3, 12):
        sys._current_frames = _current_frames


def _current_frames() -> dict[int, FrameType]:
    with _pausing:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return _unguarded()
        finally:
            if was_enabled:
                gc.enable()
