"""Calls of kernels on input so short that passing the arguments would take most of the time."""

import ctypes
from collections.abc import Callable
from typing import Any, cast

from tokenmill.jit.kernels import Kernel
from tokenmill.jit.machine_code import WORD, argument_layout, check, flatten, link, result_words

_ENTRY_WITH_GIL = ctypes.PYFUNCTYPE(ctypes.c_int32)  # Its argument is not declared, so no call has to convert it.


def bind_with_gil(function: Callable[..., int], *fixed: Any) -> Callable[[int], int]:
    """Fixes all arguments of a kernel but the last, an `int`. One thread at a time may call it, and keeps the GIL."""
    bound, words = cast(Kernel, function), list[float]()
    signature, code = bound.code_for(flatten((*fixed, 0), words))
    if not code:
        return lambda last: function(*fixed, last)
    frame = bytearray(bytes(WORD * result_words(code.results)) + argument_layout(signature).pack(*words))
    enter, pointer = _ENTRY_WITH_GIL(link(code)), ctypes.byref(ctypes.c_char.from_buffer(frame))
    slots = memoryview(frame).cast("q")

    def call(last: int) -> int:
        slots[-1] = last
        if status := enter(pointer):
            check(status, bound.name)
        return slots[0]

    vars(call)["arguments"] = fixed  # The frame has only their addresses.
    return call
