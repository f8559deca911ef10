"""How to write a kernel, and how to declare which code needs it.

Kernels take flat contiguous arrays, numbers and named tuples of these, and return nothing, a number or a tuple of
numbers. They never allocate or raise: their Python callers do both. Numba cannot type `:=` in a condition.

A kernel's annotations give its one set of types, so that it can be compiled before it is called. Importing Numba and
loading its cache would take longer than many whole jobs. So the machine code is kept on disk and called directly, and
Numba is imported only to compile.

A job names its main functions, classes and objects, and the kernels that they need are compiled before it starts. Each
needs the kernels of its own module, and whatever it declares with `uses`:

    @uses(count_characters, Merger)
    def fit(...): ...     # The kernels of this module, and of the two that define those names.

A kernel that nothing declared is compiled at its first call, which is slower but gives the same result.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

import numpy as np

from tokenmill import progress
from tokenmill.jit import cache
from tokenmill.jit.forks import delaying_forks
from tokenmill.jit.machine_code import Code, Routine, flatten, load, misshapen, usable_levels
from tokenmill.jit.source import Signature, Source, declared_signature, fits

PHASE = "compiling kernels"
PLAIN_SWITCH = "TOKENMILL_PLAIN_NUMBA"

preparing = threading.RLock()  # Held, inside `delaying_forks`, to compile or load.
recorded = ContextVar[list[tuple[Any, ...]] | None]("recorded", default=None)  # See `replay.py`.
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
        if (calls := recorded.get()) is not None:
            calls.append((self, *arguments))
            return 0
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

    def code_for(self, given: Signature) -> tuple[Signature, Code | None]:
        """The compiled types and the code for arguments of these types. It has no code under plain Numba."""
        if given not in self._routines:
            with delaying_forks(), preparing:
                self._prepare(given)
        signature = self._choose_signature(given)
        return signature, self.codes[signature] if given in self._routines else None

    def find(self, signature: Signature) -> Code | None:
        """Code that this machine can run, from memory or from disk."""
        for level in usable_levels():
            if signature not in self.codes and (code := cache.find(self, signature, level)):
                self.codes[signature] = code
        return self.codes.get(signature)

    def _choose_signature(self, given: Signature) -> Signature:
        return self.signature if self.signature and fits(given, self.signature) else given

    def _prepare(self, given: Signature) -> None:
        if given in self._routines or given in self._dispatchers:  # Another thread was first.
            return
        signature = self._choose_signature(given)
        self.called_with.add(signature)
        if not _plain and (code := self.find(signature) or self.compile(signature)):
            self._routines[given] = load(code, signature, self.name)
            return
        with progress.phase(PHASE):
            from tokenmill.jit import compiler

            compiler.require_enabled()
            self._dispatchers[given] = compiler.compile_plain(self, signature)

    def compile(self, signature: Signature) -> Code | None:
        """Compiles in this process, and into the cache. None if its code cannot be called directly."""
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


Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """A function that Python calls. It runs without the GIL."""
    return cast(Function, update_wrapper(Kernel(function), function, updated=()))


def subroutine(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, Source(function))


def inline(function: Function) -> Function:
    """A `subroutine` that is always inlined: for the leaves of hot loops."""
    return cast(Function, Source(function, inline=True))


def operation(emit: Callable[..., Any]) -> Callable[..., int]:
    """An instruction for kernels. `emit(builder, *arguments)` writes its LLVM code, and sees arrays as `Memory`.

    Whole numbers are `i64`. So is the result, unless the first argument is a float.
    """
    return cast(Callable[..., int], Source(emit, emits=True))


def uses(*parts: Any) -> Callable[[Function], Function]:
    """Declares the kernels, functions and classes of other modules that a function or class needs compiled.

    Where that differs between the objects of a class, as a pipeline's steps do, give them an attribute `uses` instead.
    """

    def declare(user: Any) -> Any:
        user.uses = parts
        return user

    return declare


def only_for(user: Any) -> Callable[[Function], Function]:
    """Declares that of all in a kernel's module, only this function or class needs it."""

    def declare(declared: Any) -> Any:
        declared.only_for = user
        return declared

    return declare


def find_kernels(parts: Iterable[Any]) -> list[Kernel]:
    """The kernels that these parts need. They may lie in lists, tuples and dicts; None and False need nothing."""
    found: dict[Kernel, None] = {}
    pending, seen = list(parts), dict[int, Any]()  # It holds each part, so that no other can take its id.
    while pending:
        part = pending.pop()
        if id(part) in seen:
            continue
        seen[id(part)] = part
        match part:
            case Kernel():
                found[part] = None
            case list() | tuple():
                pending += part
            case dict():
                pending += part.values()
            case partial():
                pending += [part.func, part.args]
            case MethodType():
                pending.append(part.__self__)
            case FunctionType() | type():
                pending += [each for each in kernels_in(part.__module__) if each.only_for in (None, part)]
                pending += [getattr(part, "uses", ()), getattr(part, "__bases__", ())]
            case _:
                pending += [type(part), getattr(part, "uses", ())]
    return list(found)


def kernels_in(module: str) -> list[Kernel]:
    """The kernels that an imported module defines."""
    values = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    return [value for value in values if isinstance(value, Kernel) and value.function.__module__ == module]
