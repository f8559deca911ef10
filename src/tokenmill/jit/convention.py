"""Checks that calling Numba's code directly still works. Its calling convention is private, and so may change."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tokenmill.jit.backend import assemble
from tokenmill.jit.compiler import lower
from tokenmill.jit.machine_code import flatten, load
from tokenmill.jit.processors import usable_levels
from tokenmill.jit.source import Source
from tokenmill.types import Floats, Int32s


class _Group(NamedTuple):
    scale: float
    negate: bool
    values: Int32s


def _times(number: int, scale: float) -> float:
    return number * scale


_scaled: Any = Source(_times)


def _probe(address: int, group: _Group, target: Floats) -> tuple[bool, int, float, int]:
    """Takes and returns each kind of value, uses each field of an array, and calls a subroutine."""
    values = group.values
    if values.ctypes.data == address:  # Or else the next line might crash.
        target[1] = _scaled(values[2], group.scale)
    return group.negate, 10 * values.size + values.itemsize, group.scale, 10 * len(target) + target.strides[0]


@cache
def convention_holds() -> bool:
    values, target = np.array([1, 2, -7], np.int32), np.zeros(2)
    arguments = (values.ctypes.data, _Group(0.5, True, values), target)
    words: list[float] = []
    signature = flatten(arguments, words)
    try:
        code = assemble(lower(Source(_probe), signature), signature, usable_levels()[0])
        results = load(code, signature, "the probe")(words)
    except Exception:  # Whatever changed in Numba, its public way is the answer.
        return False
    return bool(results == (True, 34, 0.5, 28) and target.tolist() == [0, -3.5])
