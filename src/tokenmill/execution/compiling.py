"""Before a job starts, the kernels that it is going to need are compiled, within its threads and its memory."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, PROCESS_BYTES, Resources
from tokenmill.jit import cache
from tokenmill.jit.ahead import compile_kernels, compile_missing
from tokenmill.jit.decorators import find_kernels, kernels_in
from tokenmill.jit.kernels import PLAIN_SWITCH, Kernel, is_plain
from tokenmill.jit.processors import Level
from tokenmill.storage.files import cache_folder

COMPILER_BYTES = 300 * MIB  # Of one compiling process.

_expected = ContextVar[tuple[Resources | None, tuple[Any, ...]]]("expected", default=(None, ()))


@contextmanager
def expecting(resources: Resources, *roots: Any) -> Iterator[None]:
    """Adds `roots` to any `prepare` in this block, so that the later steps of a job need no phase of their own."""
    token = _expected.set((resources, (*_expected.get()[1], *roots)))
    try:
        yield
    finally:
        _expected.reset(token)


def prepare(*roots: Any) -> None:
    """Compiles what is missing of the kernels that these functions, classes and objects can call."""
    resources, expected = _expected.get()
    compile_missing(find_kernels([*roots, *expected]), lambda: _processes(resources or Resources.of()))


def prepare_early(*parts: Any) -> None:
    """Compiles for a check that comes before the job, and so before its resources are known: in one process."""
    compile_missing(find_kernels(parts), lambda: 1)


def all_kernels() -> list[Kernel]:
    """Imports only the modules that use the decorator, since others may need an optional library."""
    found = []
    for module in pkgutil.walk_packages(import_module("tokenmill").__path__, "tokenmill."):
        spec: Any = module.module_finder.find_spec(module.name, None)
        if "\n@kernel\n" in spec.loader.get_source(module.name):
            found += kernels_in(import_module(module.name).__name__)
    return found


def compile_everything(levels: Sequence[Level], resources: Resources | None = None) -> tuple[int, int]:
    """Puts every kernel into the cache for each of `levels`. Returns how many there are, and how many were missing."""
    kernels = [kernel for kernel in all_kernels() if kernel.signature]

    def missing() -> list[Any]:
        names = {each: [cache.file_name(each, each.signature or (), level) for level in levels] for each in kernels}
        return [kernel for kernel in kernels if not all(map(cache.read, names[kernel]))]

    if is_plain():
        raise TokenmillError(f"with {PLAIN_SWITCH} set, no compiled code is kept; unset it")
    if wanted := missing():
        for kernel, reason in compile_kernels(wanted, levels, _processes(resources or Resources.of())).items():
            raise TokenmillError(f"cannot compile {kernel.name} ahead: {reason}; jobs will compile it as they run")
        if missing():
            raise TokenmillError(f"cannot write to {cache_folder()}; make room, or set TOKENMILL_CACHE, and rerun")
    return len(kernels), len(wanted)


def _processes(resources: Resources) -> int:
    return max(1, min(resources.threads, (resources.memory - PROCESS_BYTES // 2) // COMPILER_BYTES))
