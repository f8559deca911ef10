"""From the LLVM code that Numba wrote to an object file. All that we assume of Numba's calling convention is here."""

import re
from typing import Any, NamedTuple

import numpy as np
import xxhash
from llvmlite import binding as llvm
from llvmlite import ir

from tokenmill.jit.machine_code import MISSHAPEN, WORD, Code, result_words
from tokenmill.jit.processors import Level, triple
from tokenmill.jit.source import Signature, leaves

_I8, _I32, _I64, _DOUBLE = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.DoubleType()
_C_LIBRARY = {"ldexp", "memcpy", "memmove", "memset"}
# Scanners shift bits from one mask into the next, and AMD emulates the instruction for that.
_X86_TUNING = ",+slow-shld"
_POINTER = re.compile(r".*\*|ptr")
# Where an array object keeps these. It is part of NumPy's binary interface, which every extension module compiles in.
_DATA, _DIMENSIONS, _SHAPE, _STRIDES = (object.__basicsize__ + WORD * field for field in range(4))


class ConventionChanged(Exception):
    """Numba's function does not take the parameters that we would pass."""


class Lowered(NamedTuple):
    """A kernel as Numba leaves it."""

    name: str
    assembly: str
    symbol: str
    results: str
    returns_tuple: bool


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
    entry = llvm.parse_assembly(str(_entry(name, lowered, signature, parameters)))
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


def _entry(name: str, lowered: Lowered, signature: Signature, parameters: list[str]) -> Any:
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
            arguments += _array_fields(builder, word, kind.itemsize)
        elif kind is float:
            arguments.append(builder.bitcast(word, _DOUBLE))
        else:
            arguments.append(builder.trunc(word, _I8) if kind is bool else word)
    kinds = [argument.type for argument in arguments]
    if [_POINTER.sub("ptr", str(kind)) for kind in kinds] != [_POINTER.sub("ptr", kind) for kind in parameters]:
        raise ConventionChanged(f"{lowered.name} takes {', '.join(parameters)}")
    builder.ret(builder.call(ir.Function(module, ir.FunctionType(_I32, kinds), lowered.symbol), arguments))
    return module


def _array_fields(builder: Any, array: Any, width: int) -> list[Any]:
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
