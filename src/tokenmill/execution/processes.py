"""A pool of processes for the work that holds the GIL: rendering conversations, parsing CSV, joining columns.

A thread hands a call to an idle process and waits for the answer, so a job has no more busy cores than threads.
The processes are new interpreters that run only `serve`: `multiprocessing` would run the user's script again in each,
and cannot start from a daemon such as a Dask worker.
"""

import ctypes
import gc
import locale
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.threads import Pool
from tokenmill.jit.forks import delaying_forks
from tokenmill.text.batch import Shard
from tokenmill.version import __version__

Result = TypeVar("Result")

LEAST_SECONDS = 0.6  # A job with less Python than this would lose more by starting processes than it gains.
SECONDS_PER_PROCESS = 0.1
WATCH_SECONDS = 0.2
EXIT_SECONDS = 2.0  # For a process whose socket has failed to end by itself.

_START = "import sys; sys.path[:] = sys.argv[1:]; from {0} import {1}; {1}()"
_ENVIRONMENT = {  # No idle threads, and an allocator that keeps a batch's pages for the next.
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 * MIB),
    "MALLOC_TRIM_THRESHOLD_": str(32 * MIB),
}
_SET_PARENT_DEATH_SIGNAL = 1  # For Linux's prctl.
_ALLOCATIONS_PER_COLLECTION = 100_000
_LENGTH_BYTES = 8

_current = ContextVar["ProcessPool | None"]("processes", default=None)
_is_serving = False


def run_python(call: Callable[[], Result], size: int, place: str) -> Result:
    """Makes a call that pickles and has no side effects, in a process of the job's pool if that pays.

    It works on `size` bytes from `place`. If it fails there it is made again here, so errors are as without a pool.
    """
    pool = _current.get()
    return pool.run(call, size, place) if pool else call()


def make_room(size: int) -> None:
    """Ends as many processes as it takes for this one to hold `size` more bytes."""
    if pool := _current.get():
        pool.shrink(size)


def is_serving() -> bool:
    """Whether this process belongs to a pool."""
    return _is_serving


def runs_python() -> bool:
    """In a program that embeds Python, `sys.executable` may be that program."""
    return os.path.basename(sys.executable or "").lower().startswith("python") and not hasattr(sys, "frozen")


def python_command(main: Callable[[], None]) -> list[str]:
    """The command that calls `main` in a new interpreter, which imports from nowhere that this one would not.

    Nor from the working folder, for which a notebook's path has ``""``. That folder may be a corpus of code by now,
    and a new interpreter would take even `pickle` from there.
    """
    home, path = str(Path(__file__).parents[2]), [str(folder) for folder in sys.path if folder not in ("", ".")]
    flags = ["-P", *["-E"] * sys.flags.ignore_environment, *["-s"] * sys.flags.no_user_site]
    start = _START.format(main.__module__, main.__name__)
    return [sys.executable, *flags, "-c", start, *[home] * (home not in map(os.path.normpath, path)), *path]


@contextmanager
def process_pool(resources: Resources, shards: Iterable[Shard]) -> Iterator["ProcessPool"]:
    """The pool of this block and of the threads that it starts. No process outlives it."""
    source_bytes = sum(shard.size or 0 for shard in shards if shard.process_bytes)
    with Pool(min(resources.processes, 1)) as starter:
        token = _current.set(pool := ProcessPool(resources, source_bytes, starter))
        try:
            yield pool
        finally:
            _current.reset(token)
            pool.close()


class ProcessPool:
    """Makes its first calls in this process, and from their time tells how many processes the whole source is worth.

    One thread, the `starter`, starts them all, because Linux kills each when the thread that started it ends.
    """

    def __init__(self, resources: Resources, source_bytes: int, starter: Pool) -> None:
        self._resources, self._source_bytes, self._starter = resources, source_bytes, starter
        self._limit = resources.processes if runs_python() and os.name == "posix" else 0
        self._seconds, self._done_bytes = 0.0, 0
        self._processes: list[_Process] = []
        self._idle: list[_Process] = []
        self._is_running_here = False  # Two threads in Python would only interrupt each other.
        self._changed = threading.Condition()

    def run(self, call: Callable[[], Result], size: int, place: str) -> Result:
        if size > 2 * self._resources.batch_bytes:  # One long row. Only the scheduler can find memory for that.
            return call()
        process, timed = self._acquire(), partial(_time_call, call)
        try:
            result, seconds = (process and self._run_in(process, timed, place)) or timed()
            with self._changed:
                self._seconds, self._done_bytes = self._seconds + seconds, self._done_bytes + size
            return cast(Result, result)
        finally:
            self._release(process)

    def shrink(self, size: int) -> None:
        resources = self._resources
        if self._limit and (lacking := size - resources.spare // 2) > 0:
            with self._changed:
                self._limit = min(self._limit, max(resources.processes + -lacking // resources.process_bytes, 0))
                while self._idle and len(self._processes) > self._limit:
                    self._end(self._idle.pop())
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._limit = 0
            for process in self._processes:  # Side by side, they take less time to go.
                process.kill()
            while self._idle:
                self._end(self._idle.pop())

    def _count_wanted(self) -> int:
        seconds = self._seconds * max(self._source_bytes / max(self._done_bytes, MIB), 1)
        return min(self._limit, max(int(seconds / SECONDS_PER_PROCESS), 2)) if seconds >= LEAST_SECONDS else 0

    def _acquire(self) -> "_Process | None":
        """Waits for a process, which may be yet to start. None is the turn to run in this one."""
        with self._changed:
            while not self._idle:
                if len(self._processes) < self._count_wanted():
                    self._processes.append(process := _Process())
                    self._changed.notify()  # The next thread may start one too.
                    return process
                if not self._processes and not self._is_running_here:
                    self._is_running_here = True
                    return None
                self._changed.wait()
            return self._idle.pop()

    def _release(self, process: "_Process | None") -> None:
        with self._changed:
            if process is None:
                self._is_running_here = False
            elif process.is_ready and len(self._processes) <= self._limit:
                self._idle.append(process)
            else:
                self._end(process)
            self._changed.notify()

    def _end(self, process: "_Process") -> None:
        self._processes.remove(process)
        process.end()

    def _run_in(self, process: "_Process", call: Callable[[], Any], place: str) -> Any:
        """Gives None if the call has to be made here."""
        if not process.is_ready and (cause := process.start(self._starter)):
            with self._changed:
                is_first, self._limit = self._limit >= len(self._processes), 0
            if is_first:
                progress.note(f"cannot start a process to convert rows ({cause}), so they are converted on one core")
            return None
        try:
            return process.ask(call)
        except (EOFError, OSError) as error:
            raise TokenmillError(
                f"{place}: the process that was converting its rows {process.describe_end(error)}; rerun to go on, "
                "with a lower --memory if the machine ran out of memory"
            ) from None


def _time_call(call: Callable[[], Result]) -> tuple[Result, float]:
    started = time.thread_time()
    return call(), time.thread_time() - started


class _Process:
    """One thread at a time may use it. Its standard input is a socket, which carries the calls and the answers."""

    def __init__(self) -> None:
        self.is_ready = False  # Whether it waits for a call.
        self._child: subprocess.Popen[bytes] | None = None
        self._socket: socket.socket | None = None

    def start(self, starter: Pool) -> str:
        """Gives the reason if it cannot."""
        try:
            with delaying_forks():  # A fork would keep their end open, and a pipe whose end `Popen` waits for.
                self._socket, theirs = socket.socketpair()
                self._socket.settimeout(None)
                theirs.settimeout(None)
                with theirs:
                    self._child = starter.submit(partial(_spawn, theirs)).result()
            settings = locale.setlocale(locale.LC_TIME), sys.get_int_max_str_digits(), sys.getrecursionlimit()
            version = self.ask(partial(_attach, os.getpid(), *settings))
        except (EOFError, OSError) as error:
            return f"it {self.describe_end(error)}" if self._child else str(error)
        self.is_ready = version == __version__
        return "" if self.is_ready else "tokenmill has been replaced since this process imported it"

    def ask(self, call: Callable[[], Any]) -> Any:
        """Gives None if the call raised."""
        self.is_ready, connection = False, cast(socket.socket, self._socket)
        _send(connection, call)
        answer, self.is_ready = _receive(connection)(), True
        return answer

    def describe_end(self, error: Exception) -> str:
        try:
            status = cast("subprocess.Popen[bytes]", self._child).wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # The fault is on this side, such as no memory for the socket's buffers.
            return f"could not be reached ({error})"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"

    def kill(self) -> None:
        if self._child:
            self._child.kill()

    def end(self) -> None:
        self.kill()
        if self._child:
            self._child.wait()
        if self._socket:
            self._socket.close()


def _spawn(connection: socket.socket) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C reaches only the job."""
    return subprocess.Popen(
        python_command(serve),
        stdin=connection.fileno(),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ENVIRONMENT,
        start_new_session=True,
    )


def _send(connection: socket.socket, value: Any) -> None:
    """Arrays travel beside the pickle, so that only the system copies them, and without the GIL."""
    buffers: list[pickle.PickleBuffer] = []
    content = pickle.dumps(value, 5, buffer_callback=buffers.append)
    arrays = [buffer.raw() for buffer in buffers]
    header = pickle.dumps((content, list(map(len, arrays))))
    for part in (memoryview(len(header).to_bytes(_LENGTH_BYTES) + header), *arrays):
        connection.sendall(part, getattr(socket, "MSG_NOSIGNAL", 0))


def _receive(connection: socket.socket) -> Callable[[], Any]:
    """Reads a whole message, and gives the function that unpickles it."""

    def read(size: int) -> Any:
        content, done = np.empty(size, np.uint8).data, 0
        while done < size:
            done += (count := connection.recv_into(content[done:], 0, socket.MSG_WAITALL))
            if not count:
                raise EOFError
        return content

    content, sizes = pickle.loads(read(int.from_bytes(read(_LENGTH_BYTES))))
    return partial(pickle.loads, content, buffers=list(map(read, sizes)))


def serve() -> None:
    """Makes calls for the process that started this one, until that closes the socket."""
    global _is_serving
    _is_serving = True
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    connection = socket.socket(fileno=sys.stdin.fileno())
    while True:
        load_call, answer = _receive(connection), None
        with suppress(Exception):
            answer = load_call()()
        del load_call
        _send(connection, answer)


def _attach(parent: int, time_locale: str, max_digits: int, max_depth: int) -> str:
    """Ties this process's life to its parent's, and takes those of its settings that can change a row's text.

    The end of the socket would not do: a call may never return, and a fork of the parent keeps the socket open.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(WATCH_SECONDS)
        os._exit(1)

    if sys.platform != "linux" or ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0):
        threading.Thread(target=watch, daemon=True).start()
    elif os.getppid() != parent:  # It died before the signal was set.
        os._exit(1)
    locale.setlocale(locale.LC_TIME, time_locale)
    sys.set_int_max_str_digits(max_digits)
    sys.setrecursionlimit(max_depth)
    return __version__
