"""A kernel as Python calls it: its code is found, or else compiled, at the first call."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.jit import cache
from tokenmill.jit.forks import delaying_forks
from tokenmill.jit.machine_code import Code, Routine, flatten, load, misshapen, usable_levels
from tokenmill.jit.source import Signature, Source, declared_signature, fits

PHASE = "compiling kernels"
PLAIN_SWITCH = "TOKENMILL_PLAIN_NUMBA"

preparing = threading.RLock()  # Held, inside `delaying_forks`, to compile or load.
_plain = os.environ.get(PLAIN_SWITCH, "0") not in ("", "0")


class Kernel(Source):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self.only_for: Any = None  # See the decorator of this name.
        self.codes: dict[Signature, Code] = {}
        self.called_with: set[Signature] = set()
        self._routines: dict[Signature, Routine] = {}
        self._dispatchers: dict[Signature, Callable[..., Any]] = {}

    @cached_property
    def signature(self) -> Signature | None:
        """The types that its annotations declare. Without them, it can be compiled only when it is called."""
        return declared_signature(self.function)

    def __call__(self, *arguments: Any) -> Any:
        words: list[float] = []
        given = flatten(arguments, words)
        if routine := self._routines.get(given):
            return routine(words)
        if given not in self._dispatchers:
            with delaying_forks(), preparing:
                self._prepare(given)
        if given in self._routines:
            return self._routines[given](words)
        return self._dispatchers[given](*self._convert_argument(arguments, self._choose_signature(given)))

    def find(self, signature: Signature) -> Code | None:
        """Code that this machine can run, from memory or from disk."""
        for level in usable_levels():
            if signature not in self.codes and (code := cache.read(cache.file_name(self, signature, level))):
                self.codes[signature] = code
        return self.codes.get(signature)

    def _choose_signature(self, given: Signature) -> Signature:
        return self.signature if self.signature and fits(given, self.signature) else given

    def _prepare(self, given: Signature) -> None:
        if given in self._routines or given in self._dispatchers:  # Another thread was first.
            return
        signature = self._choose_signature(given)
        self.called_with.add(signature)
        if not _plain and (code := self.find(signature) or self._compile(signature)):
            self._routines[given] = load(code, signature, self.name)
            return
        with progress.phase(PHASE):
            from tokenmill.jit import compiler

            compiler.require_enabled()
            self._dispatchers[given] = compiler.compile_plain(self, signature)

    def _compile(self, signature: Signature) -> Code | None:
        """Compiles in this process, for a kernel that no job declared. None if its code cannot be called directly."""
        with progress.phase(PHASE):
            from tokenmill.jit import compiler

            compiler.require_enabled()
            level = usable_levels()[0]
            if compiler.convention_holds():
                with suppress(compiler.ConventionChanged):
                    code = compiler.assemble(compiler.lower(self, signature), signature, level)
                    cache.write(cache.file_name(self, signature, level), code)
                    return self.codes.setdefault(signature, code)
        fall_back_to_plain()
        return None

    def _convert_argument(self, value: Any, kind: Any) -> Any:
        """Gives the value exactly the type that was compiled, since Numba would compile again for any other."""
        if isinstance(value, tuple):
            items = map(self._convert_argument, value, kind[1:])
            return tuple(items) if kind[0] is tuple else kind[0](*items)
        if not isinstance(value, np.ndarray):
            return kind(value)
        if value.ndim != 1 or not value.flags.c_contiguous:
            raise misshapen(self.name)
        return np.asarray(value if value.flags.writeable else _Writable(value))


class _Writable:
    """The memory of a read-only array, without that flag, which Numba takes for part of the type."""

    def __init__(self, array: Any) -> None:
        self._owner = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def is_plain() -> bool:
    """Whether kernels run as ordinary `numba.njit` functions, which each process compiles for itself."""
    return _plain


def fall_back_to_plain() -> None:
    global _plain
    if not _plain:
        _plain = True
        progress.note(
            "this version of Numba calls its code in a way that tokenmill does not know, so every run compiles its "
            "kernels anew; upgrade tokenmill, or install an older Numba"
        )
