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

import sys
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any, TypeVar, cast

from tokenmill.jit.kernels import Kernel
from tokenmill.jit.source import Source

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
