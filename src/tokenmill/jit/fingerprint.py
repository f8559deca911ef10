"""A digest of all that decides a kernel's machine code.

It is taken from the objects in memory, which are what Numba compiles. So a file that changes after it was imported
cannot give old code a new key, and an edit to a comment or to another function costs no compiling.
"""

from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import xxhash

from tokenmill.jit.source import Signature, Source, names_in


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
