"""Puts off building a thing until its kernels are compiled, for callers that have a slower way and must not wait.

A program that makes a few calls compiles nothing. One that makes many starts a process, which compiles into the cache
and ends with the program at the latest. Nothing is shared with it but the cache, so a fork waits only for its start.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import Generic, TypeVar

from tokenmill.execution.compiling import NotCompiled, lock_cache, refusing_to_compile, start_process
from tokenmill.execution.processes import runs_python
from tokenmill.jit.kernels import Kernel, is_plain

Thing = TypeVar("Thing")

CALLS_PER_ATTEMPT = 2000  # The slower ways take about a tenth of a second for so many.
_ITEMS_PER_CALL = 100  # So many more characters or ids count as one more call.

_requested: set[Kernel] = set()
_processes: list["subprocess.Popen[bytes]"] = []
_at_exit = ExitStack()
atexit.register(_at_exit.close)


class DeferredBuild(Generic[Thing]):
    """`build` must name its kernels to `prepare` before it calls any, and must bear being called by several threads."""

    def __init__(self, build: Callable[[], Thing]) -> None:
        self.built: Thing | None = None
        self._missing: set[Kernel] = set()
        self._build, self._calls, self._next_attempt = build, 0, 0

    def poll(self, items: int) -> Thing | None:
        """The thing, if it can be had without compiling. Otherwise the caller does its `items` the slower way."""
        self._calls += 1 + items // _ITEMS_PER_CALL
        if self._calls < self._next_attempt:
            return self.built
        is_first = not self._next_attempt
        self._missing = {kernel for kernel in self._missing if not kernel.find(kernel.signature or ())}
        try:
            with refusing_to_compile():
                self.built = self.built if self._missing else self._build()
        except NotCompiled as missing:
            self._missing = set(missing.args)
        self._next_attempt = self._calls + CALLS_PER_ATTEMPT  # Only now, so that other threads share a first build.
        if not is_first:
            _compile_in_background(self._missing)
        return self.built


def _compile_in_background(kernels: set[Kernel]) -> None:
    """Each kernel is tried once. If that fails, the slower way stays."""
    for process in _processes:
        process.poll()  # Collects one that has ended.
    if (new := kernels - _requested) and runs_python() and not is_plain():
        _requested.update(new)
        with suppress(OSError):
            _processes.append(process := _at_exit.enter_context(start_process(compile_named)))
            assert process.stdin
            os.write(process.stdin.fileno(), f"{' '.join(kernel.name for kernel in new)}\n".encode())


def compile_named() -> None:
    """Compiles the kernels that one line of input names. Ends early when the input does, as the program has ended."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A notebook goes on after an interrupt.
    names = sys.stdin.readline().split()

    def end_with_input() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=end_with_input, daemon=True).start()
    with lock_cache():
        for module, _, function in (name.partition(":") for name in names):
            kernel = getattr(import_module(module), function)
            if not kernel.find(kernel.signature):
                kernel.compile(kernel.signature)
