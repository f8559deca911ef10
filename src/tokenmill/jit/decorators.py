"""The compile policy.

Kernels take flat contiguous arrays, numbers and named tuples of these, and return nothing, a number or a tuple of
numbers. They never allocate or raise: their Python callers do both. Each is called with one set of types, so that it
compiles once. Numba cannot type `:=` in a condition.

Importing Numba and loading its cache would take longer than many whole jobs. So a kernel's machine code is kept on disk
and called directly, and Numba is imported only to compile.
"""

import ctypes
import threading
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, TypeVar, cast

import numpy as np

from tokenmill import progress
from tokenmill.jit import machine_code
from tokenmill.jit.machine_code import Routine, Signature, Source

Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's C interface promises that an array's address comes first. Asking `array.ctypes` takes five times as long.
_ADDRESS_OFFSET = object.__basicsize__
_number_at = ctypes.c_int64.from_address
_compiling = threading.Lock()
_said_compiling = False


def kernel(function: Function) -> Function:
    """A function that Python calls. It is compiled at its first use on a machine, and runs without the GIL."""
    return cast(Function, update_wrapper(_Kernel(function), function, updated=()))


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


class _Kernel(Source):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._routines: dict[Signature, Routine] = {}

    def __call__(self, *arguments: Any) -> Any:
        numbers: list[float] = []
        signature = _flatten(arguments, numbers)
        return (self._routines.get(signature) or self._prepare(signature))(numbers)

    def _prepare(self, signature: Signature) -> Routine:
        with _compiling:
            if signature not in self._routines:
                code = machine_code.read(self, signature) or self._compile(signature)
                self._routines[signature] = machine_code.load(code)
        return self._routines[signature]

    def _compile(self, signature: Signature) -> machine_code.Code:
        global _said_compiling
        if not _said_compiling:
            _said_compiling = True
            progress.note("compiling kernels for this machine; this happens once, and takes up to half a minute")
        from tokenmill.jit.compiler import compile_kernel

        code = compile_kernel(self, signature)
        machine_code.write(self, signature, code)
        return code


def _flatten(values: tuple[Any, ...], numbers: list[float]) -> Signature:
    """Appends `values` to `numbers` as Numba's calling convention passes them, and returns their types."""
    kinds: list[Any] = [type(values)]
    for value in values:
        if isinstance(value, np.ndarray):
            size, width = len(value), value.itemsize
            if value.strides != (width,) and (size > 1 or value.ndim > 1):
                raise TypeError(f"kernels take flat contiguous arrays, not one with strides {value.strides}")
            numbers += (0, 0, size, width, _number_at(id(value) + _ADDRESS_OFFSET).value, size, width)
            kinds.append(value.dtype)
        elif isinstance(value, tuple):
            kinds.append(_flatten(value, numbers))
        else:
            number = value.item() if isinstance(value, np.generic) else value
            numbers.append(number)
            kinds.append(type(number))
    return tuple(kinds)
