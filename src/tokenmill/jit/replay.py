"""Calls of kernels on input so short that Python's work between them would take most of the time.

Code that calls kernels runs once while it is recorded, on buffers of a fixed size. No kernel runs then: each call is
noted with its arguments, and gives 0. A replay makes all those calls from one kernel, on what the buffers hold by then.

So the code must leave all work on the buffers' content to kernels, and to `zeros` and `copy`. Where it would act on a
kernel's result, it gives a `limit` for it. A greater one ends the replay, and its caller takes the ordinary way.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import numpy as np

from tokenmill.jit.calls import Call, enter
from tokenmill.jit.intrinsics import copy_bytes
from tokenmill.jit.kernels import Kernel, kernel, recorded
from tokenmill.jit.machine_code import WORD, argument_layout, check, flatten, link, result_words
from tokenmill.types import Bytes, Int64s

Code = TypeVar("Code")
Calls = list[tuple[Any, ...]]

STOPPED = -1

# A program has these for each call, and then its frame.
_LENGTH, _LIMIT, _FRAME = range(3)
_RESULT = _FRAME + 1
_NO_LIMIT = np.iinfo(np.int64).max
_ENTRY_WITH_GIL = ctypes.PYFUNCTYPE(ctypes.c_int32)  # Its argument is not declared, so no call has to convert it.


def replayable(code: Code) -> Code:
    """Declares that a function, or calling an object of this class, keeps to the rules above."""
    cast(Any, code).is_replayable = True
    return code


def is_replayable(code: object) -> bool:
    return getattr(getattr(code, "func", code), "is_replayable", False)


def is_recording() -> bool:
    return recorded.get() is not None


def zeros(count: int) -> Int64s:
    """Zeros, in each replay too."""
    numbers = np.zeros(count, np.int64)
    return copy(numbers) if is_recording() else numbers


def copy(numbers: Int64s) -> Int64s:
    """A copy, which each replay makes again."""
    copied = numbers.copy()
    if is_recording():
        _copy(numbers, copied)
    return copied


def limit(result: int, keeping: object = None) -> None:
    """A replay goes on only if the last kernel gives at most this `int`. `keeping` lives as long as the recording."""
    if calls := recorded.get():
        calls.append((None, result, keeping))


@contextmanager
def recording(calls: Calls | None) -> Iterator[None]:
    """In this block, calls of kernels are added to `calls`. With None they run."""
    token = recorded.set(calls)
    try:
        yield
    finally:
        recorded.reset(token)


def bind_replay(calls: Calls, given: Int64s, result: Int64s) -> Callable[[int], int]:
    """A function that puts its argument in `given[0]`, replays, and returns `result[0]` or STOPPED.

    One thread at a time may call it. Kernels must not be running as plain Numba.
    """
    parts: list[Any] = []
    for called, *arguments in calls:
        if called is None:
            parts[-1][_LIMIT] = arguments[0]
        else:
            frame = Call(called, *arguments).frame
            parts.append(np.concatenate([[_FRAME + len(frame), _NO_LIMIT], frame]))
    replay = bind_with_gil(_replay, np.concatenate(parts), given, result)
    vars(replay)["calls"] = calls  # The frames have only the addresses of their arguments.
    return replay


@kernel
def _replay(program: Int64s, given: Int64s, result: Int64s, value: int) -> int:
    given[0], at = value, 0
    while at < len(program):
        if enter(program[at + _FRAME : at + program[at + _LENGTH]]):
            return STOPPED
        if program[at + _RESULT] > program[at + _LIMIT]:
            return STOPPED
        at += program[at + _LENGTH]
    return int(result[0])


@kernel
def _copy(source: Int64s, target: Int64s) -> None:
    copy_bytes(target, 0, source, 0, WORD * len(source))


@kernel
def clear_past(text: Bytes, ends: Int64s) -> None:
    """Zeroes `text` from `ends[0]` on, so that all of a buffer is valid UTF-8, whatever it held before."""
    text[ends[0] :] = 0


def bind_with_gil(function: Callable[..., int], *fixed: Any) -> Callable[[int], int]:
    """Fixes all arguments of a kernel but the last, an `int`. One thread at a time may call it, and keeps the GIL."""
    bound, words = cast(Kernel, function), list[float]()
    signature, code = bound.code_for(flatten((*fixed, 0), words))
    if not code:
        return lambda last: function(*fixed, last)
    frame = bytearray(bytes(WORD * result_words(code.results)) + argument_layout(signature).pack(*words))
    entry, pointer = _ENTRY_WITH_GIL(link(code)), ctypes.byref(ctypes.c_char.from_buffer(frame))
    slots = memoryview(frame).cast("q")

    def call(last: int) -> int:
        slots[-1] = last
        if status := entry(pointer):
            check(status, bound.name)
        return slots[0]

    vars(call)["arguments"] = fixed  # The frame has only their addresses.
    return call
