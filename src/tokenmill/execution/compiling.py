"""Compiles the kernels that a job has declared, before it starts and within its threads and its memory.

Numba holds the GIL, so the work is shared among processes. They are new interpreters that run only `serve`:
`multiprocessing` would run the user's script again in each, and cannot start from a daemon such as a Dask worker.
"""

import gc
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from typing import IO, Any, cast

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.processes import python_command, runs_python
from tokenmill.execution.resources import MIB, PROCESS_BYTES, Resources
from tokenmill.files.local import cache_folder, exclusively
from tokenmill.jit import cache
from tokenmill.jit.cache import reached_from
from tokenmill.jit.forks import delaying_forks
from tokenmill.jit.kernels import (
    PHASE,
    PLAIN_SWITCH,
    Kernel,
    fall_back_to_plain,
    find_kernels,
    is_plain,
    kernels_in,
    preparing,
)
from tokenmill.jit.machine_code import Code, Level, usable_levels

Answer = dict[str, Code] | str  # Code by its file's name, or why there is none.

COMPILER_BYTES = 300 * MIB  # Of one compiling process.
CHECKING, READY, UNFIT = "checking", "ready", "unfit"  # What such a process says of its check of Numba.

_KILLED = (2, 9, 15)  # The signals that come from outside: SIGINT, SIGKILL and SIGTERM.
_BYTECODE_PER_PROCESS = 6000  # About the compiling that takes as long as a process takes to start.
_ALLOCATIONS_PER_COLLECTION = 500_000  # Compiling makes millions of objects, and little garbage.

_expected = ContextVar[tuple[Resources | None, tuple[Any, ...]]]("expected", default=(None, ()))
_refusing = ContextVar("refusing", default=False)


class NotCompiled(Exception):
    """Raised inside `refusing_to_compile`. Its arguments are the missing kernels."""


@contextmanager
def refusing_to_compile() -> Iterator[None]:
    """In this block, `prepare` raises `NotCompiled` where it would compile."""
    token = _refusing.set(True)
    try:
        yield
    finally:
        _refusing.reset(token)


@contextmanager
def expecting(resources: Resources | None, *parts: Any) -> Iterator[None]:
    """Adds `parts` to any `prepare` in this block, so that the later steps of a job need no phase of their own."""
    token = _expected.set((resources or _expected.get()[0], (*_expected.get()[1], *parts)))
    try:
        yield
    finally:
        _expected.reset(token)


def prepare(*parts: Any) -> None:
    """Compiles what is missing of the kernels that these functions, classes and objects declare."""
    resources, expected = _expected.get()
    compile_missing(find_kernels([*parts, *expected]), lambda: _count_processes(resources or Resources.of()))


def prepare_early(*parts: Any) -> None:
    """Compiles for a step that comes before the job, and so before its resources are known: in one process."""
    compile_missing(find_kernels(parts), lambda: 1)


def compile_everything(levels: Sequence[Level], resources: Resources | None = None) -> tuple[int, int]:
    """Puts every kernel into the cache for each of `levels`. Returns how many there are, and how many were missing."""
    kernels = [kernel for kernel in all_kernels() if kernel.signature]

    def missing() -> list[Any]:
        return [each for each in kernels if not all(cache.find(each, each.signature or (), at) for at in levels)]

    if is_plain():
        raise TokenmillError(f"with {PLAIN_SWITCH} set, no compiled code is kept; unset it")
    if wanted := missing():
        for kernel, reason in compile_kernels(wanted, levels, _count_processes(resources or Resources.of())).items():
            raise TokenmillError(f"cannot compile {kernel.name} ahead: {reason}; jobs will compile it as they run")
        if missing():
            raise TokenmillError(f"cannot write to {cache_folder()}; make room, or set TOKENMILL_CACHE, and rerun")
    return len(kernels), len(wanted)


def all_kernels() -> list[Kernel]:
    """Every kernel of the package. Only their modules are imported, since others may need an optional library."""
    found = []
    for module in pkgutil.walk_packages(import_module("tokenmill").__path__, "tokenmill."):
        spec: Any = module.module_finder.find_spec(module.name, None)
        if "\n@kernel\n" in spec.loader.get_source(module.name):
            found += kernels_in(import_module(module.name).__name__)
    return found


def _count_processes(resources: Resources) -> int:
    return max(1, min(resources.threads, (resources.memory - PROCESS_BYTES // 2) // COMPILER_BYTES))


def compile_missing(kernels: Sequence[Kernel], processes: Callable[[], int]) -> None:
    """Compiles those of `kernels` that this machine has no code for. Any that fails is left to its first call."""

    def missing() -> list[Kernel]:
        return [kernel for kernel in kernels if kernel.signature and not kernel.find(kernel.signature)]

    if _refusing.get() and (wanted := missing()):
        raise NotCompiled(*wanted)
    with delaying_forks(), preparing:
        if is_plain() or not missing():
            return
        with lock_cache():
            if wanted := missing():
                if cache.SHIPPED.is_dir():
                    progress.note("this wheel's code is for another processor, or for other settings of Numba")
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
        elif _store_codes(kernel, levels, answer):
            del failures[kernel]
        else:
            failures[kernel] = "its source has changed since it was imported"
        phase.advance()

    def drive(process: "subprocess.Popen[bytes]") -> None:
        statuses.append(_feed_process(process, pending, levels, take))

    count = min(processes, len(kernels), sum(sizes.values()) // _BYTECODE_PER_PROCESS + 1)
    with progress.phase(PHASE, len(kernels), "kernels", steady=False) as phase, ExitStack() as stack:
        workers = []
        with suppress(OSError):  # Fewer will do, even none.
            for _ in range(count if runs_python() else 0):
                workers.append(stack.enter_context(start_process(serve)))
        _run_on_threads(drive, workers)
    if statuses and not any(statuses):  # The same check would kill this process.
        fall_back_to_plain()
    return failures


def _store_codes(kernel: Kernel, levels: Sequence[Level], codes: dict[str, Code]) -> bool:
    """Caches `codes`, if they are those of `kernel` as this process has it. Returns whether they are."""
    signature = kernel.signature or ()
    if list(codes) != [cache.file_name(kernel, signature, level) for level in levels]:
        return False
    for level, (name, code) in zip(levels, codes.items(), strict=True):
        cache.write(name, code)
        if level in usable_levels():
            kernel.codes.setdefault(signature, code)
    return True


def _feed_process(
    process: "subprocess.Popen[bytes]",
    pending: deque[Kernel],
    levels: Sequence[Level],
    take: Callable[[Kernel, Answer], None],
) -> bool:
    """Feeds one process until nothing is pending, or it dies. False if the check of Numba killed it."""
    requests, answers = cast(IO[bytes], process.stdin), cast(IO[bytes], process.stdout)
    said = None
    with suppress(EOFError, OSError, ValueError, pickle.UnpicklingError):
        while said != READY:
            said = pickle.load(answers)
        while True:
            try:
                kernel = pending.popleft()
            except IndexError:
                break
            pickle.dump((kernel.name, levels), requests)
            requests.flush()
            take(kernel, pickle.load(answers))
    return said != CHECKING or -process.wait() in _KILLED


@contextmanager
def start_process(main: Callable[[], None]) -> Iterator["subprocess.Popen[bytes]"]:
    """Starts a compiling process. Of the user's Numba settings it gets only bounds checks, as the cache's keys do.

    Numba need not optimise each subroutine on its own, since `assemble` optimises the whole kernel.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_BOUNDSCHECK": os.environ.get("NUMBA_BOUNDSCHECK") or "0", "NUMBA_OPT": "0"}
    environment["OPENBLAS_NUM_THREADS"] = "1"
    command = python_command(main)
    pipe = subprocess.PIPE
    with delaying_forks():  # A fork would keep open a pipe whose end `Popen` waits for.
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
    try:
        yield process
    finally:
        process.kill()
        with suppress(OSError), process:  # Closes the pipes, and waits.
            pass


def _run_on_threads(work: Callable[[Any], None], items: Sequence[Any]) -> None:
    """Runs `work` on a thread for each item. This thread is one of them, and so can be interrupted."""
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
def lock_cache() -> Iterator[None]:
    """Of the ranks or workers that share a cache, one compiles while the others wait. Without locks, all compile."""
    with ExitStack() as stack:
        with suppress(TokenmillError):
            lock = cache_folder() / f"compiling-{cache.toolchain()}-{usable_levels()[0].name}.lock"
            stack.enter_context(exclusively(lock, "the kernels that it is compiling"))
        yield


def serve() -> None:
    """Compiles kernels for the process that started this one. Reads pickled requests, and ends when they do."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 1000, 1000)
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library prints must not pass for an answer.

    def answer(message: Any) -> None:
        pickle.dump(message, answers)
        answers.flush()

    from tokenmill.jit import compiler

    answer(CHECKING)
    if not compiler.convention_holds():
        answer(UNFIT)
        return
    answer(READY)
    while True:
        name, levels = pickle.load(sys.stdin.buffer)
        module, _, function = name.partition(":")
        try:
            kernel = getattr(import_module(module), function)
            lowered = compiler.lower(kernel, kernel.signature)
            codes = [compiler.assemble(lowered, kernel.signature, level) for level in levels]
            # The names come from what this process imported, which may be newer than what the other did.
            names = [cache.file_name(kernel, kernel.signature, level) for level in levels]
            answer(dict(zip(names, codes, strict=True)))
        except Exception as error:
            answer(f"{type(error).__name__}: {error}")
