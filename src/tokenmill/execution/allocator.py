"""When freed memory goes back to the system: not after every batch, but between the steps of a job."""

import ctypes
import os
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # The parameters of glibc's mallopt.
_USUAL_BYTES = 128 << 10
_KEPT_BYTES = 32 << 20  # The highest that glibc would go if left alone.


def keep_freed_memory(keep: bool) -> None:
    """Dask tells its workers' allocator to return freed memory at once. Then every batch pays for its pages afresh.

    This lifts that setting for the whole process, or puts it back. It does nothing where the setting was not made.
    """
    given = os.environ.get("MALLOC_TRIM_THRESHOLD_", "")
    if sys.platform == "linux" and given.isdigit() and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_TRIM_THRESHOLD, 2 * _KEPT_BYTES if keep else int(given))
        mallopt(_MMAP_THRESHOLD, _KEPT_BYTES if keep else _USUAL_BYTES)


def release_freed_memory() -> None:
    """Each thread's heap, and Arrow's, keep what was freed in them, where the next step of a job could not use it."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
