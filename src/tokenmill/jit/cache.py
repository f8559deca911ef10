"""Machine code on disk: in the user's cache, and in a wheel that was built with `make wheel`.

A file's name holds a fingerprint of all that decides its code. That is taken from the objects in memory, which are what
Numba compiles. So a file that changes after it was imported cannot give old code a new key, and an edit to a comment or
to another function costs no compiling.

The code stands alone, so a wheel's serves beside any Numba and llvmlite. Only the cache's names depend on those: an
upgrade that mends the compiler must reach what it compiled.
"""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numpy as np
import orjson
import xxhash

from tokenmill.files.cache_files import read_checked, try_write_checked
from tokenmill.files.local import cache_folder, chosen_cache_folder
from tokenmill.jit.machine_code import Code, Level, triple
from tokenmill.jit.source import Signature, Source, names_in
from tokenmill.version import __version__

SHIPPED = Path(__file__).with_name("shipped")  # Laid out as the cache is. Only a platform wheel has it.
KERNELS = "kernels"


def file_name(source: Source, signature: Signature, level: Level, *, shipped: bool = False) -> str:
    """The name of a kernel's file. Code that does not fit has another, and so is never found."""
    context = _runtime() if shipped else toolchain()
    key = xxhash.xxh3_128_hexdigest(f"{context} {level} {fingerprint(source, signature)}".encode())
    return f"{source.function.__name__.strip('_')}-{key}.code"


def folders_to_read() -> list[Path]:
    """A cache that is read-only, as in an image, still serves. Only the last folder is written to."""
    return [SHIPPED, *([chosen_cache_folder()] if chosen_cache_folder() != cache_folder() else []), cache_folder()]


def find(source: Source, signature: Signature, level: Level) -> Code | None:
    """None unless the wheel or the cache has sound code."""
    for folder in filter(os.path.isdir, folders_to_read()):
        name = file_name(source, signature, level, shipped=folder == SHIPPED)
        if content := read_checked(folder / KERNELS / name):
            head, _, object_file = bytes(content).partition(b"\n")
            return Code._make([*orjson.loads(head), object_file])
    return None


def write(name: str, code: Code) -> None:
    """After an upgrade while this process runs, the code would not be what its name says."""
    if _compiler_digest() == _IMPORTED_COMPILER:
        try_write_checked(cache_folder() / KERNELS / name, pack(code))


def pack(code: Code) -> bytes:
    return orjson.dumps(code[:-1]) + b"\n" + code.object_file


@cache
def toolchain() -> str:
    """A digest of what all cached kernels depend on alike."""
    return xxhash.xxh3_64_hexdigest(f"{_runtime()} {triple()} {llvmlite.__version__} {_IMPORTED_COMPILER}".encode())


@cache
def _runtime() -> str:
    """What code needs of the process that runs it. The rest of the triple tells only who built LLVM."""
    python = sys.implementation.cache_tag, object.__basicsize__
    versions = __version__, np.__version__.partition(".")[0]
    system = triple().partition("-")[0], sys.platform
    return repr((python, versions, system, os.environ.get("NUMBA_BOUNDSCHECK") or "0"))


def _compiler_digest() -> str:
    """Covers Numba's version and our own compiler. They are read as files, since most runs never import them."""
    numba = find_spec("numba")
    paths = [Path(__file__).with_name(name) for name in ("compiler.py", "machine_code.py")]
    paths += [Path(numba.origin).with_name("_version.py")] if numba and numba.origin else []
    digest = xxhash.xxh3_64()
    for path in paths:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def fingerprint(source: Source, signature: Signature) -> str:
    """Covers the function's bytecode, and every constant, subroutine and operation that it can reach."""
    parts = [_describe(signature), *map(_own_digest, reached_from(source))]
    return xxhash.xxh3_128_hexdigest(" ".join(parts).encode())


def reached_from(source: Source) -> list[FunctionType]:
    """The kernel's function, and those that go into its code."""
    found: list[Any] = [source.function]
    for function in found:  # It grows meanwhile.
        for value in _named_by(function).values():
            called = value.function if isinstance(value, Source) else value
            if _is_followed(called, function) and called not in found:
                found.append(called)
    return found


def _is_followed(value: Any, caller: FunctionType) -> bool:
    """Another library's function is known by its name alone."""
    packages = ("tokenmill", caller.__module__.partition(".")[0])
    return isinstance(value, FunctionType) and value.__module__.partition(".")[0] in packages


@cache
def _named_by(function: FunctionType) -> dict[str, Any]:
    """The values that a function takes from outside: globals, attributes of our modules, and closed-over ones."""
    code, names = function.__code__, names_in(function.__code__)
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for prefix, module in list(values.items()):
        if isinstance(module, ModuleType) and module.__name__.startswith("tokenmill."):
            values |= {f"{prefix}.{name}": vars(module)[name] for name in names if name in vars(module)}
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return values | dict(zip(code.co_freevars, cells, strict=True))


@cache
def _own_digest(function: FunctionType) -> str:
    code = function.__code__
    if function.__doc__ is not None:
        code = code.replace(co_consts=tuple(None if each is function.__doc__ else each for each in code.co_consts))
    described = _describe((function, code, function.__defaults__, *_named_by(function).items()))
    return xxhash.xxh3_128_hexdigest(described.encode())


def _describe(value: Any) -> str:
    """The same text for the same value, in any process."""
    match value:
        case Source():
            return _describe((value.function, value.inline, value.emits))
        case CodeType():
            return _describe((value.co_code, value.co_consts, value.co_names, value.co_argcount))
        case tuple() | list():
            return f"{_describe(type(value))}({', '.join(map(_describe, value))})"
        case frozenset() | set():
            return repr(sorted(map(_describe, value)))
        case np.ndarray():
            return f"{value.dtype} {value.shape} {xxhash.xxh3_128_hexdigest(value.tobytes())}"
        case ModuleType():
            return value.__name__
        case FunctionType() | type():
            return f"{value.__module__}.{value.__qualname__}{getattr(value, '_fields', '')}"
    return f"{type(value).__name__} {value}"


_IMPORTED_COMPILER = _compiler_digest()
