"""From a kernel's Python source to an object file. The only module that imports Numba."""

import re
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenmill.errors import TokenmillError
from tokenmill.jit.machine_code import Code, Signature, Source

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
_PARAMETER_CODES = {"double": "d", "i8": "?"}  # Any other is 64 bits wide.
_OUTSIDE_CALL = re.compile(r"^declare .*?@(?!llvm\.)([\w.]+)\(", re.MULTILINE)
_C_LIBRARY = {"ldexp", "memmove", "memset"}
_I8, _I64 = ir.IntType(8), ir.IntType(64)


class Memory:
    """An array argument of an operation, seen as bytes. With NUMBA_BOUNDSCHECK=1 every access is checked."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(array_type)(context, builder, value)

    def unchecked(self, position: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(self._array.data, _I8.as_pointer()), [position])

    def span(self, position: Any, length: Any) -> Any:
        builder = self._builder
        if self._context.enable_boundscheck:
            limit = builder.add(builder.mul(self._array.nitems, self._array.itemsize), _I64(1))
            for bound in (position, length, builder.add(position, length)):
                cgutils.do_boundscheck(self._context, builder, bound, limit)
        return self.unchecked(position)

    def pointer(self, position: Any, kind: Any, size: int) -> Any:
        return self._builder.bitcast(self.span(position, _I64(size)), kind.as_pointer())

    def load(self, position: Any, kind: Any, size: int) -> Any:
        return self._builder.load(self.pointer(position, kind, size), align=1)


def compile_kernel(source: Source, signature: Signature) -> Code:
    if numba.config.DISABLE_JIT:
        raise TokenmillError("NUMBA_DISABLE_JIT is set, and tokenmill cannot run without compiling; unset it")
    dispatcher, arguments = _for_numba(source), tuple(map(_type_of, signature[1:]))
    dispatcher.compile(arguments)
    result = dispatcher.overloads[arguments]
    # Either would point into this process, or into Numba, which the next process does not load.
    outside = set(_OUTSIDE_CALL.findall(result.library.get_llvm_str())) - _C_LIBRARY
    if outside or result.library.has_dynamic_globals:
        raise TypeError(f"{source.function.__qualname__} cannot stand alone: it needs {outside or 'a global'}")
    parameters = result.target_context.get_arg_packer(arguments).argument_types
    returned = result.signature.return_type
    returns_tuple = isinstance(returned, types.BaseTuple)
    results = returned.types if returns_tuple else [] if returned == types.none else [returned]
    _, _, (object_file, _) = result.library.serialize_using_object_code()
    return Code(
        result.fndesc.llvm_func_name,
        "".join(_PARAMETER_CODES.get(str(parameter), "q") for parameter in parameters),
        "".join(np.dtype(types.unliteral(kind).name).char for kind in results),
        returns_tuple,
        object_file,
    )


def _type_of(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return types.Array(numba.from_dtype(kind), 1, "C")
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types(list(map(_type_of, kind[1:])), kind[0])
    return _SCALARS[kind]


@cache
def _for_numba(source: Source) -> Any:
    """A twin of the function, in whose globals each subroutine and operation is Numba's own kind."""
    function = source.function
    if source.emits:
        return _intrinsic(function)
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    compiled = {name: _for_numba(value) for name, value in used.items() if isinstance(value, Source)}
    twin = FunctionType(function.__code__, function.__globals__ | compiled)
    return numba.njit(forceinline=source.inline, **_OPTIONS)(twin)


def _intrinsic(emit: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = [
            Memory(context, builder, kind, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        result = emit(builder, *arguments)
        return _I64(0) if result is None else result

    def typed(*kinds: Any) -> Any:
        taken = [kind if isinstance(kind, types.Array | types.Float) else types.int64 for kind in kinds]
        return (types.float64 if kinds[0] == types.float64 else types.int64)(*taken), generate

    by_arity = {
        1: lambda _, a: typed(a),
        2: lambda _, a, b: typed(a, b),
        3: lambda _, a, b, c: typed(a, b, c),
        4: lambda _, a, b, c, d: typed(a, b, c, d),
        5: lambda _, a, b, c, d, e: typed(a, b, c, d, e),
    }
    return intrinsic(by_arity[emit.__code__.co_argcount - 1])
