"""Keeping machine code, and compiling it, in real processes with caches of their own."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.command import run

import tokenmill

MODULE = """
import numpy as np
from tokenmill.jit.kernels import inline, kernel
from tokenmill.jit.intrinsics import load8
from tokenmill.types import Bytes
from constants import STEP

@inline
def stepped(number: int) -> int:
    return number + STEP

@kernel
def add(text: Bytes, at: int) -> int:
    return stepped(load8(text, at))

@kernel
def subtract(text: Bytes, at: int) -> int:
    return load8(text, at) - STEP

def job():
    text = np.array([0, 10], np.uint8)
    return add(text, 1), subtract(text, 1)
"""
CALL = "import sys, sums; print(*sums.job(), 'numba' in sys.modules)"
AHEAD = f"import sums; from tokenmill.execution.compiling import prepare; prepare(sums.add, sums.subtract); {CALL}"
COMPILED, CACHED = "11 9 True", "11 9 False"


@pytest.fixture
def output(tmp_path):
    """Runs a script, which has no `__main__` guard, beside the module `sums`."""
    (tmp_path / "sums.py").write_text(MODULE)
    (tmp_path / "constants.py").write_text("STEP = 1")

    def output(script, **variables):
        (tmp_path / "script.py").write_text(script)
        path = os.pathsep.join([str(tmp_path), str(Path(tokenmill.__file__).parents[1])])
        own = {"TOKENMILL_CACHE": str(tmp_path / "cache"), "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
        done = run(tmp_path / "script.py", command=[sys.executable], env=own | variables)
        output.said = done.stderr
        return done.stdout.strip()

    return output


def test_a_cache_heals_when_a_file_is_damaged_or_is_another_kernels(output, tmp_path):
    assert (output(CALL, NUMBA_OPT="0"), output(CALL), output.said) == (COMPILED, CACHED, "")
    add, subtract = sorted(tmp_path.glob("cache/kernels/*"))
    shutil.copy(add, subtract)
    add.write_bytes(add.read_bytes()[:-1] + b"?")
    assert (output(CALL), output(CALL)) == (COMPILED, CACHED)


def test_a_read_only_cache_serves(output, tmp_path):
    assert output(AHEAD) == CACHED
    refusing = f"import os; os.access = lambda path, _: str(path) != {str(tmp_path / 'cache')!r}; "  # Even for root.
    (tmp_path / "temporary").mkdir()
    assert output(refusing + CALL, TMPDIR=str(tmp_path / "temporary")) == CACHED
    assert list(tmp_path.glob("temporary/tokenmill-*"))


def test_code_is_kept_under_what_was_imported(output):
    edit_after_import = "import sums, constants; open(constants.__file__, 'w').write('STEP = 2'); "
    assert output(edit_after_import + AHEAD) == COMPILED  # The other process saw the new file, so its code is refused.
    assert output(CALL) == "12 8 True"


def test_the_name_of_a_file_changes_with_all_that_its_code_depends_on(output, tmp_path):
    name = (
        "import sums; from tokenmill.jit import cache, machine_code;"
        "print(cache.file_name(sums.add, sums.add.signature, machine_code.usable_levels()[0]))"
    )
    names = [output(name), output(name, NUMBA_BOUNDSCHECK="1"), output(name, NUMBA_CPU_NAME="other")]
    names += [output(f"import {of}; {of}.__version__ = '9'; {name}") for of in ("llvmlite", "tokenmill.version")]
    (tmp_path / "sums.py").write_text(f"# A remark.\n{MODULE.replace('- STEP', '- 5')}")
    assert output(name) == names[0]
    (tmp_path / "sums.py").write_text(MODULE.replace("+ STEP", "* STEP"))
    names.append(output(name))

    version = Path(find_spec("numba").origin).with_name("_version.py").read_text()
    (tmp_path / "numba").mkdir()
    (tmp_path / "numba" / "__init__.py").touch()
    (tmp_path / "numba" / "_version.py").write_text(version)
    assert output(name) == names[-1]
    (tmp_path / "numba" / "_version.py").write_text(version.replace('"version": "', '"version": "9'))
    names.append(output(name))
    assert len(set(names)) == len(names)


def test_a_wheels_code_serves_beside_another_numba(output, tmp_path):
    ship = """
from tokenmill.files.cache_files import try_write_checked
from tokenmill.jit.machine_code import usable_levels
cache.SHIPPED.mkdir()
for each in (sums.add, sums.subtract):
    name = cache.file_name(each, each.signature, usable_levels()[0], shipped=True)
    try_write_checked(cache.SHIPPED / cache.KERNELS / name, cache.pack(each.find(each.signature)))
"""
    wheel = f"from tokenmill.jit import cache; cache.SHIPPED = cache.Path({str(tmp_path / 'shipped')!r}); "
    assert output(wheel + CALL + ship, NUMBA_OPT="0") == COMPILED
    (tmp_path / "numba").mkdir()
    (tmp_path / "numba" / "__init__.py").write_text("raise ImportError")
    assert output(f"import llvmlite; llvmlite.__version__ = '9'; {wheel}{CALL}") == CACHED


def test_other_processes_compile_ahead_and_two_jobs_take_turns(output, tmp_path):
    variables = {"TOKENMILL_CACHE": str(tmp_path / "cache"), "NUMBA_OPT": "0"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", f"import sys; sys.path.append({str(tmp_path)!r}); {AHEAD}"]
    jobs = [subprocess.Popen(command, env=os.environ | variables, **pipes) for _ in range(2)]
    printed, said = zip(*(job.communicate() for job in jobs), strict=True)
    assert printed == (f"{CACHED}\n",) * 2
    assert "".join(said).count("compiling 2 of its kernels") == 1


def test_a_process_that_cannot_start_others_compiles_for_itself(output):
    assert output(f"import sys; sys.executable = '/no/such/python'; {AHEAD}") == COMPILED


def test_the_switch_selects_plain_numba(output, tmp_path):
    assert output(AHEAD, TOKENMILL_PLAIN_NUMBA="1") == COMPILED
    assert not list(tmp_path.glob("cache/kernels/*"))
    said = run("compile", status=1, env={"TOKENMILL_PLAIN_NUMBA": "1"}).stderr
    assert "TOKENMILL_PLAIN_NUMBA" in said


# Numba's own callers follow such a change, as they would in a new release.
SWAPPED_FIELDS = """
from numba.core.datamodel.models import ArrayModel as Model, StructModel as Base
def swapped(fields, a={}, b={}):
    fields = list(fields)
    fields[a], fields[b] = fields[b], fields[a]
    return tuple(fields)
Model.get_argument_type = lambda self: swapped(Base.get_argument_type(self))
Model.as_argument = lambda self, builder, value: swapped(Base.as_argument(self, builder, value))
Model.from_argument = lambda self, builder, value: Base.from_argument(self, builder, swapped(value))
"""
CHANGES = {
    "two numbers swap": SWAPPED_FIELDS.format(2, 3),
    "two pointers swap": SWAPPED_FIELDS.format(1, 4),
    "the types change": SWAPPED_FIELDS.format(3, 4),
    "the check crashes": "import os, numba.core.codegen as c; c.JITCodeLibrary.get_llvm_str = lambda _: os._exit(139)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_numba_is_noticed_and_used_the_plain_way(output, tmp_path, change):
    (tmp_path / "sitecustomize.py").write_text(CHANGES[change])
    assert output(AHEAD if change in ("two numbers swap", "the check crashes") else CALL) == COMPILED
    assert output.said.count("this version of Numba") == 1
    assert not list(tmp_path.glob("cache/kernels/*"))
