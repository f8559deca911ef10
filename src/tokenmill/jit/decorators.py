"""The compile policy.

Kernels take flat contiguous arrays, numbers and named tuples of these, and return nothing, a number or a tuple of
numbers. They never allocate or raise: their Python callers do both. Numba cannot type `:=` in a condition.

A kernel's annotations give its one set of types, so that it can be compiled before it is called. Importing Numba and
loading its cache would take longer than many whole jobs. So the machine code is kept on disk and called directly, and
Numba is imported only to compile.
"""

from collections.abc import Callable
from functools import update_wrapper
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
