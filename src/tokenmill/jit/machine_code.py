"""Loads a kernel's machine code into this process, without Numba.

The code has one entry, `int32 enter(int64 *frame)`. The frame has room for the results, and then a word for each
argument: a number itself, or the address of an array's Python object. `compiler.py` writes the other side.

Code is made for a level of processor, not for one model, so that a wheel, an image or a cache serves unlike machines.
"""

import ctypes
import os
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding as llvm

from tokenmill.jit.source import Signature, leaves

Routine = Callable[[list[float]], Any]

WORD = 8
MISSHAPEN = -100  # The status for an array that is not flat and contiguous. One above 0 is for an exception.

_ENTRY_TYPE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)  # ctypes releases the GIL for the call.
_addresses: dict[str, int] = {}


class Level(NamedTuple):
    """A level of processor, as LLVM names it."""

    name: str
    features: str = ""


# What each level of the x86-64 ABI adds to the one before.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}


@cache
def triple() -> str:
    """The architecture and the system. Asking also readies LLVM."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return str(llvm.get_process_triple())


@cache
def usable_levels() -> list[Level]:
    """The levels whose code this machine takes, the best first. Numba's settings for the processor are heeded."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return [Level(name, os.environ.get("NUMBA_CPU_FEATURES", ""))]
    if not triple().startswith("x86_64"):
        return common_levels()
    features: set[str] = set()
    with suppress(RuntimeError):  # Some systems do not say.
        features = {feature for feature, present in llvm.get_host_cpu_features().items() if present}
    if (chosen := os.environ.get("NUMBA_CPU_FEATURES")) is not None:
        features = {feature[1:] for feature in chosen.split(",") if feature.startswith("+")}
    return x86_levels(features - {"avx"} if os.environ.get("NUMBA_ENABLE_AVX") == "0" else features)


def x86_levels(features: Collection[str]) -> list[Level]:
    """The best level that has only these features. AVX-512 machines also take AVX2 code, which is nearly as fast."""
    best = ""
    for name, added in _X86_LEVELS.items():
        if not all(feature in features for feature in added.split()):
            break
        best = name
    return [Level(best), Level("x86-64-v3")] if best == "x86-64-v4" else [Level(best)]


def common_levels() -> list[Level]:
    """Those that a wheel for this platform carries."""
    return [Level(name) for name in list(_X86_LEVELS)[1:]] if triple().startswith("x86_64") else [Level("generic")]


class Code(NamedTuple):
    entry: str  # The only symbol that the object file exports. Other code has another.
    results: str  # Their types, as format characters of the `struct` module.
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
    enter, arguments = _ENTRY_TYPE(link(code)), argument_layout(signature)
    results, returns_tuple, start = struct.Struct(code.results), code.returns_tuple, result_words(code.results) * WORD
    new_frame = ctypes.c_char * (start + arguments.size)

    def routine(words: list[float]) -> Any:
        frame = new_frame()
        arguments.pack_into(frame, start, *words)
        check(enter(frame), name)
        values = results.unpack_from(frame)
        return values if returns_tuple else values[0] if values else None

    return routine


def link(code: Code) -> int:
    """The address of the entry in this process."""
    if code.entry not in _addresses:
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        _engine().finalize_object()
        _addresses[code.entry] = _engine().get_function_address(code.entry)
    return _addresses[code.entry]


def argument_layout(signature: Signature) -> struct.Struct:
    return struct.Struct("".join("d" if kind is float else "q" for kind in leaves(signature)))


@cache
def _engine() -> Any:
    """It owns the memory of all loaded code."""
    target = llvm.Target.from_triple(triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)


def result_words(results: str) -> int:
    """Numba writes a word even for None."""
    return max(len(results), 1)


def check(status: int, name: str) -> None:
    if status == MISSHAPEN:
        raise misshapen(name)
    if status > 0:
        raise IndexError(f"an index is out of bounds in {name}")


def misshapen(name: str) -> TypeError:
    return TypeError(f"kernels take flat contiguous arrays, and {name} was given another")
