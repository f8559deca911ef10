"""From a kernel's Python source to LLVM code. The only module that imports Numba."""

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
from tokenmill.jit.backend import Lowered
from tokenmill.jit.source import Signature, Source, names_in

_PLAIN = {"error_model": "numpy", "nogil": True}
_DIRECT = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}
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


def lower(source: Source, signature: Signature) -> Lowered:
    """The LLVM code of a kernel that we call directly."""
    dispatcher, arguments = _for_numba(source, False), tuple(map(_type_of, signature[1:]))
    dispatcher.compile(arguments)
    result = dispatcher.overloads[arguments]
    returned = result.signature.return_type
    returns_tuple = isinstance(returned, types.BaseTuple)
    results = returned.types if returns_tuple else [] if returned == types.none else [returned]
    spelled = "".join(np.dtype(types.unliteral(kind).name).char for kind in results)
    return Lowered(source.name, result.library.get_llvm_str(), result.fndesc.llvm_func_name, spelled, returns_tuple)


def plain(source: Source, signature: Signature) -> Callable[..., Any]:
    """The kernel as an ordinary `numba.njit` function, which rests on no calling convention."""
    dispatcher: Callable[..., Any] = _for_numba(source, True)
    dispatcher.compile(tuple(map(_type_of, signature[1:])))  # type: ignore[attr-defined]
    return dispatcher


def skip_needless_work() -> None:
    """Saves a third of Numba's time. Only for our own processes: what it compiles afterwards cannot run in them.

    Numba would optimise and assemble each subroutine on its own, which `backend.py` does once for the whole kernel.
    It would also compile a subroutine again for each constant argument, as for the `size = 0` before a loop.
    """
    from numba.core import codegen
    from numba.core.dispatcher import Dispatcher

    def without_constants(dispatcher: Any, kinds: Any, keywords: Any) -> Any:
        return template_for(dispatcher, tuple(map(types.unliteral, kinds)), keywords)

    def nothing(*_: object) -> int:
        return 0

    for step in ("_optimize_functions", "_optimize_final_module", "_finalize_specific"):
        setattr(codegen.JITCodeLibrary, step, nothing)
    codegen.JITCodeLibrary.get_pointer_to_function = lambda library, _: nothing(library._ensure_finalized())
    codegen.JITCPUCodegen._add_module = codegen.JITCPUCodegen.set_env = nothing
    template_for, Dispatcher.get_call_template = Dispatcher.get_call_template, without_constants


def require_enabled() -> None:
    if numba.config.DISABLE_JIT:
        raise TokenmillError("NUMBA_DISABLE_JIT is set, and tokenmill cannot run without compiling; unset it")


def _type_of(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return types.Array(numba.from_dtype(kind), 1, "C")
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types(list(map(_type_of, kind[1:])), kind[0])
    return _SCALARS[kind]


@cache
def _for_numba(source: Source, is_plain: bool) -> Any:
    """A twin of the function, in whose globals each subroutine and operation is Numba's own kind."""
    function = source.function
    if source.emits:
        return _intrinsic(function)
    used = {name: function.__globals__.get(name) for name in names_in(function.__code__)}
    compiled = {name: _for_numba(value, is_plain) for name, value in used.items() if isinstance(value, Source)}
    twin = FunctionType(function.__code__, function.__globals__ | compiled)
    return numba.njit(forceinline=source.inline, **(_PLAIN if is_plain else _DIRECT))(twin)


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
