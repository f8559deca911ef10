"""How the command lives and ends as a process: a quick start, an early sign of life, Ctrl-C, and a quick exit."""

import atexit
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import redirect_stderr, suppress
from typing import Any, NoReturn, TextIO, TypeVar, cast

from tokenmill.errors import use_flags

Result = TypeVar("Result")

INTERRUPTED = 128 + signal.SIGINT
STDERR = 2
SILENCE_SECONDS = 1.4
POLL_SECONDS = 0.1  # A signal that lands on another thread does not wake the main one.
ALLOCATIONS_PER_COLLECTION = 100_000  # Importing and compiling make millions of objects, and next to no garbage.


def prepare() -> None:
    """Settings that suit a process of our own, and that a library must leave to its host."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a pool of spinning threads, unused here.
    use_flags()
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _interrupt)
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, so the next file to be opened would take its number.
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")


def supervise(job: Callable[[], Result], *, quiet: bool) -> Result:
    """Runs `job` on another thread, so that this one can answer Ctrl-C while a kernel runs or compiles."""
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    stderr, started = _Watched(sys.stderr), time.monotonic()
    with redirect_stderr(cast(TextIO, stderr)):
        try:
            threading.Thread(target=work, name="tokenmill-job", daemon=True).start()
        except RuntimeError:  # The system allows no more threads.
            work()
        while not wait([outcome], POLL_SECONDS).done:
            if not quiet and not stderr.used and time.monotonic() - started > SILENCE_SECONDS:
                stderr.used = True
                _say("starting")
    return outcome.result()


def leave(status: int) -> NoReturn:
    """Exits without waiting for threads or taking the interpreter apart. Every output is already whole on disk."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _interrupt(*_: object) -> None:
    """Every job is safe to kill at any moment, so there is nothing to wind down."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        _say("interrupted; the same command goes on from the work that was saved")
    finally:
        signal.raise_signal(signal.SIGINT)  # Dying of the signal tells a shell to stop its script or loop too.
        os._exit(INTERRUPTED)  # The first process of a container cannot die that way.


def _say(message: str) -> None:
    """Takes no lock, unlike `progress.note`, since a signal handler may run while this thread holds one."""
    wipe = "\r\x1b[K" if os.isatty(STDERR) else ""
    os.write(STDERR, f"{wipe}tokenmill: {message}\n".encode())


class _Watched:
    """A stream that knows whether anything was written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.used = False

    def write(self, text: str) -> int:
        self.used = True
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
