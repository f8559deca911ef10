"""Loads a kernel's machine code into this process, without Numba.

The code has one entry, `int32 enter(int64 *frame)`. The frame has room for the results, and then a word for each
argument: a number itself, or the address of an array's Python object. `backend.py` writes the other side.
"""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding as llvm

from tokenmill.jit.processors import triple
from tokenmill.jit.source import Signature, leaves

Routine = Callable[[list[float]], Any]

WORD = 8
MISSHAPEN = -100  # The status for an array that is not flat and contiguous. One above 0 is for an exception.

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)  # ctypes releases the GIL for the call.
_addresses: dict[str, int] = {}


class Code(NamedTuple):
    entry: str  # The only symbol that the object file exports. Other code has another.
    results: str  # Their types, as the `struct` module spells them.
    returns_tuple: bool
    object_file: bytes


def flatten(values: tuple[Any, ...], words: list[float]) -> Signature:
    """Appends `values` to `words` as a frame holds them, and returns their types. The caller keeps them alive."""
    kinds: list[Any] = [type(values)]
    for value in values:
        if isinstance(value, np.ndarray):
            words.append(id(value))
            kinds.append(value.dtype)
        elif isinstance(value, tuple):
            kinds.append(flatten(value, words))
        else:
            number = value.item() if isinstance(value, np.generic) else value
            words.append(number)
            kinds.append(type(number))
    return tuple(kinds)


def load(code: Code, signature: Signature, name: str) -> Routine:
    """A function that runs `code` on flattened arguments."""
    if code.entry not in _addresses:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        _engine().finalize_object()
        _addresses[code.entry] = _engine().get_function_address(code.entry)
    enter = _ENTRY_TYPE(_addresses[code.entry])
    arguments = struct.Struct("".join("d" if kind is float else "q" for kind in leaves(signature)))
    results, returns_tuple, start = struct.Struct(code.results), code.returns_tuple, result_words(code.results) * WORD
    new_frame = ctypes.c_char * (start + arguments.size)

    def routine(words: list[float]) -> Any:
        frame = new_frame()
        arguments.pack_into(frame, start, *words)
        status = enter(frame)
        if status == MISSHAPEN:
            raise misshapen(name)
        if status > 0:
            raise IndexError(f"an index is out of bounds in {name}")
        values = results.unpack_from(frame)
        return values if returns_tuple else values[0] if values else None

    return routine


@cache
def _engine() -> Any:
    """It owns the memory of all loaded code."""
    target = llvm.Target.from_triple(triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)


def result_words(results: str) -> int:
    """Numba writes a word even for None."""
    return max(len(results), 1)


def misshapen(name: str) -> TypeError:
    return TypeError(f"kernels take flat contiguous arrays, and {name} was given another")
