"""Machine code on disk: in the user's cache, and in a wheel that was built with `make wheel`."""

import os
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import llvmlite
import numpy as np
import orjson
import xxhash

from tokenmill.jit.fingerprint import fingerprint
from tokenmill.jit.machine_code import Code
from tokenmill.jit.processors import Level, triple
from tokenmill.jit.source import Signature, Source
from tokenmill.storage.cache_files import read_checked, try_write_checked
from tokenmill.storage.files import cache_folder, chosen_cache_folder
from tokenmill.version import __version__

SHIPPED = Path(__file__).with_name("shipped")  # Laid out as the cache is. Only a platform wheel has it.
KERNELS = "kernels"


def file_name(source: Source, signature: Signature, level: Level) -> str:
    """It holds a digest of all that the code depends on, so code that does not fit is never found."""
    key = xxhash.xxh3_128_hexdigest(f"{toolchain()} {level} {fingerprint(source, signature)}".encode())
    return f"{source.function.__name__.strip('_')}-{key}.code"


def folders_to_read() -> list[Path]:
    """A cache that is read-only, as in an image, still serves. Only the last folder is written to."""
    return [SHIPPED, *([chosen_cache_folder()] if chosen_cache_folder() != cache_folder() else []), cache_folder()]


def read(name: str) -> Code | None:
    """None unless there is sound code of this name."""
    for folder in folders_to_read():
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
    """A digest of what all kernels depend on alike."""
    python = sys.implementation.cache_tag, object.__basicsize__
    versions = __version__, llvmlite.__version__, np.__version__.partition(".")[0], _IMPORTED_COMPILER
    described = python, versions, triple(), os.environ.get("NUMBA_BOUNDSCHECK") or "0"
    return xxhash.xxh3_64_hexdigest(repr(described).encode())


def _compiler_digest() -> str:
    """Covers Numba's version and our own compiler. They are read as files, since most runs never import them."""
    numba = find_spec("numba")
    paths = [Path(__file__).with_name(name) for name in ("backend.py", "compiler.py", "machine_code.py")]
    paths += [Path(numba.origin).with_name("_version.py")] if numba and numba.origin else []
    digest = xxhash.xxh3_64()
    for path in paths:
        with suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()


_IMPORTED_COMPILER = _compiler_digest()
