import importlib
import os
import sys
from typing import NamedTuple

import numpy as np
import pytest
from support.command import run

from tokenmill.jit import machine_code
from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import load64

SCRIPT = """
import sys, numpy as np
from tokenmill.text.strings import Strings
print(Strings.of(["a", "bc"]).take(np.array([1, 0])).to_list(), "numba" in sys.modules)
"""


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


def test_arguments_and_results_of_every_kind_cross_over():
    target, values = np.zeros(3), np.frombuffer(np.array([9, -1, 2, 3], np.int32).tobytes(), np.int32)[1:]
    assert mixed(target, Inner(1.5, True, values), np.int64(2**40)) == (3, 3.0, True, -1)
    assert (target - 2**40).tolist() == [1.5, -3, -4.5]
    assert mixed(target[:1], Inner(np.float64(2), np.False_, np.array([7], np.uint8)), -1) == (1, 4.0, False, 7)
    assert target[0] == 13


@pytest.mark.parametrize("array", [np.zeros(32, np.uint8)[::2], np.zeros((1, 16), np.uint8)])
def test_an_array_that_a_kernel_would_misread_is_refused(array):
    with pytest.raises(TypeError, match="flat contiguous"):
        read_at(array, 0)


def test_code_that_needs_numba_at_run_time_is_refused():
    with pytest.raises(TypeError, match="cannot stand alone"):
        allocates(3)


@pytest.mark.kernels
@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="needs NUMBA_BOUNDSCHECK=1")
def test_bounds_checks_reach_raw_loads():
    assert read_at(np.zeros(16, np.uint8), 8) == 0
    for position in (9, -1):
        with pytest.raises(IndexError):
            read_at(np.zeros(16, np.uint8), position)


def test_numba_is_needed_only_to_compile_and_a_damaged_cache_heals(tmp_path):
    def output(**variables):
        done = run("-c", SCRIPT, command=[sys.executable], env={"TOKENMILL_CACHE": str(tmp_path), **variables})
        assert ("compiling kernels" in done.stderr) == ("True" in done.stdout)
        return done.stdout

    compiled, cached = "['bc', 'a'] True\n", "['bc', 'a'] False\n"
    assert (output(), output()) == (compiled, cached)
    [path] = tmp_path.glob("kernels/*")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert (output(), output(), output(NUMBA_CPU_NAME="generic")) == (compiled, cached, compiled)


def test_an_edit_to_an_imported_file_changes_the_key(tmp_path, monkeypatch):
    monkeypatch.setattr(machine_code, "_PACKAGE", tmp_path)
    (tmp_path / "top.py").write_text("from tokenmill.middle import A")
    (tmp_path / "middle.py").write_text("from tokenmill.leaf import B")
    digests = set()
    for constant in (1, 2):
        (tmp_path / "leaf.py").write_text(f"B = {constant}")
        machine_code._scan.cache_clear()
        digests.add(machine_code._sources_digest.__wrapped__(str(tmp_path / "top.py")))
    machine_code._scan.cache_clear()
    assert len(digests) == 2


def test_kernels_take_no_constant_through_a_module_which_the_key_would_miss():
    package = machine_code._PACKAGE
    names = (".".join(path.relative_to(package.parent).with_suffix("").parts) for path in package.rglob("[a-z]*.py"))
    sources = [value for name in names for value in vars(importlib.import_module(name)).values()]
    functions = {source.function for source in sources if isinstance(source, machine_code.Source)}
    assert len(functions) > 100
    for function in functions:
        used = (function.__globals__.get(name) for name in function.__code__.co_names)
        assert not [value for value in used if type(value) is type(sys) and "tokenmill" in value.__name__], function
