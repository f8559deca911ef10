"""Functions that are to be compiled, and the types that they take."""

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

# The class of a tuple, then for each item a NumPy dtype (an array), `int`, `float`, `bool` or another signature.
Signature = tuple[Any, ...]

_WIDENINGS = ((bool, int), (bool, float), (int, float))


class Source:
    """A Python function that is to be compiled, or that `emits` LLVM code itself."""

    def __init__(self, function: Callable[..., Any], *, inline: bool = False, emits: bool = False) -> None:
        self.function, self.inline, self.emits = function, inline, emits

    @property
    def name(self) -> str:
        return f"{self.function.__module__}:{self.function.__qualname__}"


def declared_signature(function: Callable[..., Any]) -> Signature | None:
    """The types that the annotations give, or None if one of them is missing or too loose.

    For `(text: Bytes, size: int)` that is `(tuple, dtype("uint8"), int)`.
    """
    code, hints = function.__code__, get_type_hints(function)
    return _signature_of(tuple, [hints.get(name) for name in code.co_varnames[: code.co_argcount]])


def fits(given: Any, declared: Any) -> bool:
    """Whether arguments of the `given` types may stand for the `declared` ones, as an `int` may for a `float`."""
    if isinstance(given, tuple) and isinstance(declared, tuple):
        return len(given) == len(declared) and all(map(fits, given, declared))
    if isinstance(given, np.dtype) and isinstance(declared, np.dtype):
        return bool(given == declared)
    return given is declared or any(given is narrow and declared is wide for narrow, wide in _WIDENINGS)


def leaves(signature: Signature) -> Iterator[Any]:
    """The types of the arrays and numbers, in order, however they are grouped."""
    for kind in signature[1:]:
        yield from leaves(kind) if isinstance(kind, tuple) else [kind]


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that a function names, in its comprehensions and inner functions too."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return names


def _signature_of(group: type, hints: Any) -> Signature | None:
    kinds = [_kind_of(hint) for hint in hints]
    return None if any(kind is None for kind in kinds) else (group, *kinds)


def _kind_of(hint: Any) -> Any:
    if hint in (int, float, bool):
        return hint
    if get_origin(hint) is tuple:
        return _signature_of(tuple, get_args(hint))
    if hasattr(hint, "_fields"):
        return _signature_of(hint, map(get_type_hints(hint).get, hint._fields))
    while get_args(hint):  # `NDArray[np.uint8]` is short for `np.ndarray[shape, np.dtype[np.uint8]]`.
        hint = get_args(hint)[-1]
    return np.dtype(hint) if hint in np.sctypeDict.values() else None
