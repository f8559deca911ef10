"""Compiles many kernels before they are called: in one phase, and in several processes, since Numba holds the GIL.

They are new interpreters that run only `worker.py`. `multiprocessing` would run the user's script again in each, and
cannot start from a daemon such as a Dask worker.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, cast

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jit import cache, worker
from tokenmill.jit.fingerprint import reached_from
from tokenmill.jit.forks import delaying_forks
from tokenmill.jit.kernels import PHASE, Kernel, fall_back_to_plain, is_plain, preparing
from tokenmill.jit.machine_code import Code
from tokenmill.jit.processors import Level, usable_levels
from tokenmill.storage.files import cache_folder
from tokenmill.storage.locks import exclusively

Answer = dict[str, Code] | str  # Code by its file's name, or why there is none.

_START = "import sys; sys.path[:] = sys.argv[1:]; from tokenmill.jit.worker import serve; serve()"
_KILLED = (2, 9, 15)  # The signals that come from outside: SIGINT, SIGKILL and SIGTERM.
_BYTECODE_PER_PROCESS = 6000  # About the compiling that takes as long as a process takes to start.


def compile_missing(kernels: Sequence[Kernel], processes: Callable[[], int]) -> None:
    """Readies those of `kernels` that this machine has no code for. Any that fails is left to its first call."""

    def missing() -> list[Kernel]:
        return [kernel for kernel in kernels if kernel.signature and not kernel.find(kernel.signature)]

    with delaying_forks(), preparing:
        if is_plain() or not missing():
            return
        with _taking_turns():
            if wanted := missing():
                if cache.SHIPPED.is_dir():
                    progress.note("this wheel's code is for another processor, or other versions of Numba and llvmlite")
                progress.note(
                    f"compiling {len(wanted)} of its kernels for this kind of job, and keeping them in "
                    f"{cache_folder()}; `tokenmill compile` prepares every kind at once"
                )
                compile_kernels(wanted, usable_levels()[:1], processes())


def compile_kernels(kernels: Sequence[Kernel], levels: Sequence[Level], processes: int) -> dict[Kernel, str]:
    """Compiles each kernel for each level, into the cache. Returns those that failed, with the reason."""
    sizes = {kernel: sum(len(each.__code__.co_code) for each in reached_from(kernel)) for kernel in kernels}
    pending = deque(sorted(kernels, key=sizes.__getitem__, reverse=True))  # So that the processes end together.
    failures = dict.fromkeys(kernels, "no process could compile it")
    statuses: list[bool] = []

    def take(kernel: Kernel, answer: Answer) -> None:
        if isinstance(answer, str):
            failures[kernel] = answer
        elif _keep(kernel, levels, answer):
            del failures[kernel]
        else:
            failures[kernel] = "its source has changed since it was imported"
        phase.advance()

    def drive(process: "subprocess.Popen[bytes]") -> None:
        statuses.append(_drive(process, pending, levels, take))

    count = min(processes, len(kernels), sum(sizes.values()) // _BYTECODE_PER_PROCESS + 1)
    with progress.phase(PHASE, len(kernels), "kernels", steady=False) as phase, ExitStack() as stack:
        workers = []
        with suppress(OSError):  # Fewer will do, even none.
            for _ in range(count if _runs_python() else 0):
                workers.append(stack.enter_context(_started()))
        _on_threads(drive, workers)
    if statuses and not any(statuses):  # The same check would kill this process.
        fall_back_to_plain()
    return failures


def _keep(kernel: Kernel, levels: Sequence[Level], codes: dict[str, Code]) -> bool:
    """Whether `codes` are those of `kernel` as this process has it."""
    signature = kernel.signature or ()
    if list(codes) != [cache.file_name(kernel, signature, level) for level in levels]:
        return False
    for level, (name, code) in zip(levels, codes.items(), strict=True):
        cache.write(name, code)
        if level in usable_levels():
            kernel.codes.setdefault(signature, code)
    return True


def _drive(
    process: "subprocess.Popen[bytes]",
    pending: deque[Kernel],
    levels: Sequence[Level],
    take: Callable[[Kernel, Answer], None],
) -> bool:
    """Feeds one process until nothing is pending, or it dies. False if the check of Numba killed it."""
    requests, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
    said = None
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while said != worker.READY:
            said = pickle.load(answers)
        while True:
            try:
                kernel = pending.popleft()
            except IndexError:
                break
            pickle.dump((kernel.name, levels), requests)
            requests.flush()
            take(kernel, pickle.load(answers))
    return said != worker.CHECKING or -process.wait() in _KILLED


def _runs_python() -> bool:
    """In a program that embeds Python, `sys.executable` may be that program."""
    return os.path.basename(sys.executable or "").lower().startswith("python") and not hasattr(sys, "frozen")


@contextmanager
def _started() -> Iterator["subprocess.Popen[bytes]"]:
    """Numba's settings are left out, but for bounds checks: they would change the code, and are not in its key."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_BOUNDSCHECK": os.environ.get("NUMBA_BOUNDSCHECK") or "0", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _START, *map(str, sys.path)]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
    try:
        yield process
    finally:
        process.kill()
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass


def _on_threads(work: Callable[[Any], None], items: Sequence[Any]) -> None:
    """One for each item. This thread is one of them, and so can be interrupted."""
    threads = []
    with suppress(RuntimeError):  # No more threads may start.
        for item in items[1:]:
            thread = threading.Thread(target=work, args=(item,), daemon=True)
            thread.start()
            threads.append(thread)
    for item in items[:1]:
        work(item)
    for thread in threads:
        thread.join()


@contextmanager
def _taking_turns() -> Iterator[None]:
    """Of the ranks or workers that share a cache, one compiles while the others wait. Without locks, all compile."""
    with ExitStack() as stack:
        with suppress(TokenmillError):
            lock = cache_folder() / f"compiling-{cache.toolchain()}-{usable_levels()[0].name}.lock"
            stack.enter_context(exclusively(lock, "the kernels that it is compiling"))
        yield
