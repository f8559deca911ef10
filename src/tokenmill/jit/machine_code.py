"""Compiled kernels: keeping them on disk, and loading them into this process."""

import ctypes
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import xxhash
from llvmlite import binding as llvm

from tokenmill.errors import TokenmillError
from tokenmill.storage.files import cache_folder, write_file

# The class of a tuple, then for each item a NumPy dtype (an array), `int`, `float`, `bool` or another signature.
Signature = tuple[Any, ...]
Routine = Callable[[list[float]], Any]

_PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(rb"^ *from tokenmill\.([\w.]+) import", re.MULTILINE)
_SETTINGS = ("NUMBA_BOUNDSCHECK", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX", "NUMBA_OPT")
_C_TYPES = {"q": ctypes.c_int64, "d": ctypes.c_double, "?": ctypes.c_bool}
_CHECKSUM_BYTES = 8
_engines: list[Any] = []  # Each owns the memory of one kernel's code.


class Source:
    """A Python function that is to be compiled, or that `emits` LLVM code itself."""

    def __init__(self, function: Callable[..., Any], *, inline: bool = False, emits: bool = False) -> None:
        self.function, self.inline, self.emits = function, inline, emits


class Code(NamedTuple):
    """Types are spelled as the `struct` module spells them."""

    symbol: str
    parameters: str
    results: str
    returns_tuple: bool
    object_file: bytes


def read(source: Source, signature: Signature) -> Code | None:
    """None unless the cache holds sound code for this machine."""
    with suppress(OSError):
        content = _path(source, signature).read_bytes()
        checksum, body = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum == xxhash.xxh3_64_digest(body):
            head, _, object_file = body.partition(b"\n")
            return Code._make([*orjson.loads(head), object_file])
    return None


def write(source: Source, signature: Signature, code: Code) -> None:
    path, body = _path(source, signature), orjson.dumps(code[:-1]) + b"\n" + code.object_file
    with suppress(OSError, TokenmillError):  # A full disk costs only the time to compile again.
        path.parent.mkdir(exist_ok=True)
        write_file(path, xxhash.xxh3_64_digest(body) + body)


def load(code: Code) -> Routine:
    """The routine takes its arguments as `jit` flattens them. ctypes releases the GIL while it runs."""
    target = llvm.Target.from_triple(_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
    engine.finalize_object()
    _engines.append(engine)
    # Numba's convention: a place for the result, a place for an exception, the arguments; a status comes back.
    prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *map(_C_TYPES.get, code.parameters))  # type: ignore[arg-type]
    function, results = prototype(engine.get_function_address(code.symbol)), struct.Struct(code.results)
    place = ctypes.c_int64 * max(len(code.results), 1)

    def routine(numbers: list[float]) -> Any:
        result = place()
        if function(result, place(), *numbers) > 0:
            raise IndexError(f"an index is out of bounds in {code.symbol}")
        values = results.unpack_from(result)
        return values if code.returns_tuple else values[0] if values else None

    return routine


@cache
def _triple() -> str:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return str(llvm.get_process_triple())


@cache
def _machine() -> str:
    """All that decides which instructions the code may hold. A cache folder may be shared by unlike machines."""
    features = ""
    with suppress(RuntimeError):  # Some systems do not say.
        features = llvm.get_host_cpu_features().flatten()
    return repr([_triple(), llvm.get_host_cpu_name(), features, *map(os.environ.get, _SETTINGS)])


def _path(source: Source, signature: Signature) -> Path:
    function = source.function
    described = f"{_machine()} {_sources_digest(function.__code__.co_filename)} {function.__qualname__} {signature}"
    return (
        cache_folder() / "kernels" / f"{function.__name__.strip('_')}-{xxhash.xxh3_128_hexdigest(described.encode())}"
    )


@cache
def _sources_digest(filename: str) -> str:
    """Covers all that a file imports, and so every constant and subroutine that its kernels can hold."""
    found: dict[Path, bytes] = {}
    pending = [Path(filename)]
    while pending:
        if (path := pending.pop()) not in found:
            found[path], imported = _scan(path)
            pending += imported
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(found.values())))


@cache
def _scan(path: Path) -> tuple[bytes, list[Path]]:
    """A module's digest, and the modules that it takes names from."""
    text = path.read_bytes() if path.is_file() else b""
    names = (name.decode().replace(".", "/") for name in _IMPORT.findall(text))
    return xxhash.xxh3_128_digest(text), [_PACKAGE / f"{name}.py" for name in names]
