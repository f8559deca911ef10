"""Calling kernels. These run directly, and again as plain Numba functions."""

import os
from typing import NamedTuple

import numpy as np
import pytest

from tokenmill.execution.compiling import all_kernels
from tokenmill.jit.intrinsics import load64
from tokenmill.jit.kernels import is_plain, kernel
from tokenmill.jit.machine_code import x86_levels
from tokenmill.types import Array, Floats

pytestmark = pytest.mark.kernels


class Inner(NamedTuple):
    scale: float
    negate: bool
    values: np.ndarray


@kernel
def mixed(target, inner, offset):
    for index in range(len(target)):
        target[index] = (-1 if inner.negate else 1) * inner.scale * inner.values[index] + offset
    return len(target), inner.scale * 2, inner.negate, inner.values[0]


@kernel
def read_at(text, position):
    return load64(text, position)


@kernel
def allocates(size):
    return np.random.randint(size)


@kernel
def scaled(values: Floats, by: tuple[float, int]) -> float:
    return values[0] * by[0] + by[1]


@kernel
def first_of(values: Array) -> int:
    return values[0]


def test_arguments_and_results_of_every_kind_cross_over():
    target, values = np.zeros(3), np.frombuffer(np.array([9, -1, 2, 3], np.int32).tobytes(), np.int32)[1:]
    assert mixed(target, Inner(1.5, True, values), np.int64(2**40)) == (3, 3.0, True, -1)
    assert (target - 2**40).tolist() == [1.5, -3, -4.5]
    assert mixed(target[:1], Inner(np.float64(2), np.False_, np.array([7], np.uint8)), -1) == (1, 4.0, False, 7)
    assert target[0] == 13


@pytest.mark.parametrize("array", [np.zeros(32, np.uint8)[::2], np.zeros((1, 16), np.uint8), np.zeros((), np.uint8)])
def test_an_array_that_a_kernel_would_misread_is_refused(array):
    with pytest.raises(TypeError, match="flat contiguous"):
        read_at(array, 0)


@pytest.mark.skipif(is_plain(), reason="Numba is there at run time")
def test_code_that_needs_numba_at_run_time_is_refused():
    with pytest.raises(TypeError, match="cannot stand alone"):
        allocates(3)


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="needs NUMBA_BOUNDSCHECK=1")
def test_bounds_checks_reach_raw_loads():
    assert read_at(np.zeros(16, np.uint8), 8) == 0
    for position in (9, -1):
        with pytest.raises(IndexError):
            read_at(np.zeros(16, np.uint8), position)


def test_annotations_give_one_signature_which_narrower_numbers_fit():
    values = np.array([2.0])
    assert [scaled(values, by) for by in [(1.5, 1), (2, True), (np.float32(3), np.int32(0))]] == [4, 5, 6]
    assert scaled.called_with == {scaled.signature} == {(tuple, np.dtype(float), (tuple, float, int))}


def test_a_loose_or_wrong_annotation_compiles_at_the_call():
    assert first_of.signature is None
    assert [first_of(np.array([7], kind)) for kind in (np.uint16, np.int64)] == [7, 7]
    assert scaled.function.__annotations__["values"] is Floats
    assert kernel(scaled.function)(np.array([3], np.int32), (0.5, 0)) == 1.5


def test_every_kernel_of_the_package_can_be_compiled_ahead():
    """`conftest.py` checks that the whole suite calls them with no other types."""
    kernels = all_kernels()
    assert len(kernels) > 40
    assert [each.name for each in kernels if each.signature is None] == []


V2 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
V3 = f"{V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"


@pytest.mark.parametrize(
    ("features", "levels"),
    [
        ("", ["x86-64"]),
        (f"{V2} avx", ["x86-64-v2"]),
        (V3.replace("popcnt", ""), ["x86-64"]),
        (f"{V3} avx512f avx512cd", ["x86-64-v3"]),
        (f"{V3} avx512f avx512cd avx512bw avx512dq avx512vl", ["x86-64-v4", "x86-64-v3"]),
    ],
)
def test_a_processor_takes_only_code_whose_instructions_it_has(features, levels):
    assert [level.name for level in x86_levels(features.split())] == levels
