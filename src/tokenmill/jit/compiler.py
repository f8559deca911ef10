"""From a kernel's Python source to an object file. The only module that imports Numba.

`lower` has Numba write LLVM code. `assemble` optimises that, and adds the entry that `machine_code.py` calls. The entry
rests on Numba's calling convention, which is private and may change, so `convention_holds` tests it first.
"""

import re
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
import xxhash
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from tokenmill.errors import TokenmillError
from tokenmill.jit.machine_code import MISSHAPEN, WORD, Code, Level, flatten, load, result_words, triple, usable_levels
from tokenmill.jit.source import Signature, Source, leaves, names_in
from tokenmill.types import Floats, Int32s

_I8, _I32, _I64, _DOUBLE = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
_C_LIBRARY = {"ldexp", "memcpy", "memmove", "memset", "pread"}
# Scanners shift bits from one mask into the next, and AMD emulates the instruction for that.
_X86_TUNING = ",+slow-shld"
_POINTER = re.compile(r".*\*|ptr")
# Where an array object keeps these. It is part of NumPy's binary interface, which every extension module compiles in.
_DATA, _DIMENSIONS, _SHAPE, _STRIDES = (object.__basicsize__ + WORD * field for field in range(4))

_PLAIN = {"error_model": "numpy", "nogil": True}
_DIRECT = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


class ConventionChanged(Exception):
    """Numba's function does not take the parameters that we would pass."""


class Lowered(NamedTuple):
    """A kernel as Numba leaves it."""

    name: str
    assembly: str
    symbol: str
    results: str
    returns_tuple: bool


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


def require_enabled() -> None:
    if numba.config.DISABLE_JIT:
        raise TokenmillError("NUMBA_DISABLE_JIT is set, and tokenmill cannot run without compiling; unset it")


def lower(source: Source, signature: Signature) -> Lowered:
    """The LLVM code of a kernel that we call directly."""
    dispatcher, arguments = _make_dispatcher(source, False), tuple(map(_to_numba_type, signature[1:]))
    dispatcher.compile(arguments)
    result = dispatcher.overloads[arguments]
    returned = result.signature.return_type
    returns_tuple = isinstance(returned, types.BaseTuple)
    results = returned.types if returns_tuple else [] if returned == types.none else [returned]
    codes = "".join(np.dtype(types.unliteral(kind).name).char for kind in results)
    return Lowered(source.name, result.library.get_llvm_str(), result.fndesc.llvm_func_name, codes, returns_tuple)


def compile_plain(source: Source, signature: Signature) -> Callable[..., Any]:
    """The kernel as an ordinary `numba.njit` function, which rests on no calling convention."""
    dispatcher: Callable[..., Any] = _make_dispatcher(source, True)
    dispatcher.compile(tuple(map(_to_numba_type, signature[1:])))  # type: ignore[attr-defined]
    return dispatcher


def _to_numba_type(kind: Any) -> Any:
    if isinstance(kind, np.dtype):
        return types.Array(numba.from_dtype(kind), 1, "C")
    if isinstance(kind, tuple):
        return types.BaseTuple.from_types(list(map(_to_numba_type, kind[1:])), kind[0])
    return _SCALARS[kind]


@cache
def _make_dispatcher(source: Source, is_plain: bool) -> Any:
    return numba.njit(**(_PLAIN if is_plain else _DIRECT))(_bind_callees(source.function, is_plain))


@cache
def _make_callee(source: Source, is_plain: bool) -> Any:
    """A subroutine or operation, for Numba. `njit` would compile a subroutine again for each constant argument."""
    if source.emits:
        return _make_intrinsic(source.function)
    register = register_jitable(forceinline=source.inline, **(_PLAIN if is_plain else _DIRECT))
    return register(_bind_callees(source.function, is_plain))


def _bind_callees(function: Callable[..., Any], is_plain: bool) -> FunctionType:
    """Copies a function, with globals in which each subroutine and operation is one that Numba can call."""
    used = {name: function.__globals__.get(name) for name in names_in(function.__code__)}
    callees = {name: _make_callee(value, is_plain) for name, value in used.items() if isinstance(value, Source)}
    return FunctionType(function.__code__, function.__globals__ | callees)


def _make_intrinsic(emit: Callable[..., Any]) -> Any:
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


def assemble(lowered: Lowered, signature: Signature, level: Level) -> Code:
    """Adds the entry, optimises, and makes machine code for `level`."""
    machine = llvm.Target.from_triple(triple()).create_target_machine(
        cpu=level.name,
        features=level.features + _X86_TUNING * triple().startswith("x86"),
        opt=3,
        reloc="static" if triple().startswith("x86") else "pic" if triple().startswith("powerpc") else "default",
        codemodel="jitdefault",
        jit=True,
    )
    module = llvm.parse_assembly(lowered.assembly)
    parameters = [str(argument.type) for argument in module.get_function(lowered.symbol).arguments]
    name = f"enter_{xxhash.xxh3_128_hexdigest(f'{level} {lowered.assembly}'.encode())}"
    entry = llvm.parse_assembly(str(_build_entry(name, lowered, signature, parameters)))
    entry.triple, entry.data_layout = module.triple, module.data_layout
    _optimize(module, machine)
    _require_standalone(module, lowered.name)
    module.link_in(entry)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    return Code(name, lowered.results, lowered.returns_tuple, machine.emit_object(module))


def _optimize(module: Any, machine: Any) -> None:
    """Each function is simplified before any is inlined, as Numba does it."""

    def passes() -> Any:
        tuning = llvm.create_pipeline_tuning_options()
        tuning.speed_level, tuning.loop_vectorization, tuning.slp_vectorization = 3, True, False
        return llvm.create_pass_builder(machine, tuning)

    for function in module.functions:
        if not function.is_declaration:
            builder = passes()
            builder.getFunctionPassManager().run(function, builder)
    builder = passes()
    builder.getModulePassManager().run(module, builder)


def _require_standalone(module: Any, name: str) -> None:
    """Anything else would point into this process, or into Numba, which the next process does not load."""
    declared = {function.name for function in module.functions if function.is_declaration}
    outside = {each for each in declared - _C_LIBRARY if not each.startswith("llvm.")}
    outside |= {each.name for each in module.global_variables if each.name.startswith("numba.dynamic.globals")}
    if outside:
        raise TypeError(f"{name} cannot stand alone: it needs {', '.join(sorted(outside))}")


def _build_entry(name: str, lowered: Lowered, signature: Signature, parameters: list[str]) -> Any:
    """A module with the function that unpacks a frame and calls Numba's, whose types are `parameters`.

    That one takes a place for the result, a place for an exception, and the arguments with all tuples taken apart.
    """
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(_I32, [_I64.as_pointer()]), name)
    builder, frame = ir.IRBuilder(function.append_basic_block()), function.args[0]
    arguments = [frame, builder.alloca(_I64)]
    for place, kind in enumerate(leaves(signature), result_words(lowered.results)):
        word = builder.load(builder.gep(frame, [_I64(place)]))
        if isinstance(kind, np.dtype):
            arguments += _read_array_fields(builder, word, kind.itemsize)
        elif kind is float:
            arguments.append(builder.bitcast(word, _DOUBLE))
        else:
            arguments.append(builder.trunc(word, _I8) if kind is bool else word)
    kinds = [argument.type for argument in arguments]
    if [_POINTER.sub("ptr", str(kind)) for kind in kinds] != [_POINTER.sub("ptr", kind) for kind in parameters]:
        raise ConventionChanged(f"{lowered.name} takes {', '.join(parameters)}")
    builder.ret(builder.call(ir.Function(module, ir.FunctionType(_I32, kinds), lowered.symbol), arguments))
    return module


def _read_array_fields(builder: Any, array: Any, width: int) -> list[Any]:
    """Numba's seven: two owners, which we leave null, the size, an item's width, the data, the shape and the stride."""

    def read(address: Any, offset: int = 0, kind: Any = _I64) -> Any:
        return builder.load(builder.inttoptr(builder.add(address, _I64(offset)), kind.as_pointer()))

    with builder.if_then(builder.icmp_signed("!=", read(array, _DIMENSIONS, _I32), _I32(1)), likely=False):
        builder.ret(_I32(MISSHAPEN))
    size, stride = read(read(array, _SHAPE)), read(read(array, _STRIDES))
    has_gaps = builder.and_(builder.icmp_signed(">", size, _I64(1)), builder.icmp_signed("!=", stride, _I64(width)))
    with builder.if_then(has_gaps, likely=False):
        builder.ret(_I32(MISSHAPEN))
    null = _I8.as_pointer()(None)
    return [null, null, size, _I64(width), read(array, _DATA, _I8.as_pointer()), size, _I64(width)]


class _Group(NamedTuple):
    scale: float
    negate: bool
    values: Int32s


def _times(number: int, scale: float) -> float:
    return number * scale


_scaled: Any = Source(_times)


def _probe(address: int, group: _Group, target: Floats) -> tuple[bool, int, float, int]:
    """Takes and returns each kind of value, uses each field of an array, and calls a subroutine."""
    values = group.values
    if values.ctypes.data == address:  # Or else the next line might crash.
        target[1] = _scaled(values[2], group.scale)
    return group.negate, 10 * values.size + values.itemsize, group.scale, 10 * len(target) + target.strides[0]


@cache
def convention_holds() -> bool:
    """Whether a small kernel gives the right results when it is called directly."""
    values, target = np.array([1, 2, -7], np.int32), np.zeros(2)
    arguments = (values.ctypes.data, _Group(0.5, True, values), target)
    words: list[float] = []
    signature = flatten(arguments, words)
    try:
        code = assemble(lower(Source(_probe), signature), signature, usable_levels()[0])
        results = load(code, signature, "the probe")(words)
    except Exception:  # Whatever changed in Numba, its public way is the answer.
        return False
    return bool(results == (True, 34, 0.5, 28) and target.tolist() == [0, -3.5])
