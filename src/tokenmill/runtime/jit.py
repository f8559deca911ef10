"""The compile policy.

Kernels take arrays, numbers and named tuples of these, and return nothing, a number or a tuple of numbers. They never
allocate or raise: their Python callers do both. Each is called with one set of types, so that it compiles once.
Numba cannot type `:=` in a condition.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from tokenmill.runtime import progress
from tokenmill.runtime.files import cache_folder

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(rb"^from tokenmill\.([\w.]+) import", re.MULTILINE)
_configuring = threading.Lock()


def kernel(function: Function) -> Function:
    """Compiles a function that Python calls. It releases the GIL, and is kept on disk after its first use."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    with _configuring:
        users_choice = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(cache_folder() / "kernels" / _source_key(function.__code__.co_filename))
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = users_choice
    return cast(Function, dispatcher)


def subroutine(function: Function) -> Function:
    """Compiles a function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A `subroutine` that is always inlined: for the leaves of hot loops."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


@cache
def _source_key(filename: str) -> str:
    """Numba's own cache misses edits to other files, so each file's kernels are keyed on all that it imports."""
    sources: dict[Path, bytes] = {}
    pending = [Path(filename)]
    while pending:
        path = pending.pop()
        if path not in sources and path.is_file():
            sources[path] = path.read_bytes()
            pending += [_PACKAGE / f"{name.decode().replace('.', '/')}.py" for name in _IMPORT.findall(sources[path])]
    checked = os.environ.get("NUMBA_BOUNDSCHECK", "").encode()
    return hashlib.sha256(checked + b"".join(sorted(sources.values()))).hexdigest()[:16]


class _CompileNotice(event.Listener):  # type: ignore[misc]
    said = False

    def on_start(self, started: Any) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith("tokenmill."):
            self.said = True
            progress.note("compiling kernels for this machine; this happens once, and takes up to half a minute")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
