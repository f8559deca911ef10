"""Lets one kernel call another that is chosen at run time, so that the two need no Python between them.

A word cache calls the model that way. Each is compiled once, on its own, whichever way they are paired.
"""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from llvmlite import ir

from tokenmill.jit.intrinsics import load64
from tokenmill.jit.kernels import Kernel, inline, operation
from tokenmill.jit.machine_code import WORD, argument_layout, flatten, link, result_words
from tokenmill.types import Int64s

NO_CALL = np.empty(0, np.int64)


class Call:
    """A kernel with its arguments, which stay alive as long as this object does."""

    def __init__(self, kernel: Callable[..., Any], *arguments: Any) -> None:
        self._kernel, self._arguments = cast(Kernel, kernel), arguments

    def __call__(self) -> Any:
        return self._kernel(*self._arguments)

    @property  # In Python 3.11 a `cached_property` takes a lock, which a fork could leave held.
    def frame(self) -> Int64s:
        """A new one for `run_call`: the kernel's address, results and arguments. NO_CALL under plain Numba."""
        words: list[float] = []
        signature, code = self._kernel.code_for(flatten(self._arguments, words))
        if code is None:
            return NO_CALL
        arguments = np.frombuffer(argument_layout(signature).pack(*words), np.int64)
        return np.concatenate([[link(code)], np.zeros(result_words(code.results), np.int64), arguments])


@operation
def enter(builder: Any, frame: Any) -> Any:
    """Gives the status, which is 0 unless a bounds check failed."""
    word = ir.IntType(8 * WORD)
    entry = ir.FunctionType(ir.IntType(32), [word.as_pointer()]).as_pointer()
    address = builder.inttoptr(frame.load(word(0), word, WORD), entry)
    return builder.sext(builder.call(address, [frame.pointer(word(WORD), word, WORD)]), word)


@inline
def run_call(frame: Int64s) -> bool:
    """Runs a `Call` whose kernel returns a `bool`. False too if it cannot run, so that Python does that work."""
    return len(frame) > 0 and enter(frame) == 0 and load64(frame, WORD) & 1 == 1
