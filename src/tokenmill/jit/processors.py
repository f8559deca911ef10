"""The levels of processor that kernels are compiled for.

Code is made for a level, not for one model, so that a wheel, an image or a shared cache serves unlike machines.
"""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from llvmlite import binding as llvm


class Level(NamedTuple):
    """As LLVM names them."""

    name: str
    features: str = ""


# What each level of the x86-64 ABI adds to the one before.
_X86_LEVELS = {
    "x86-64": "",
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
}


@cache
def triple() -> str:
    """The architecture and the system. Asking also readies LLVM."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return str(llvm.get_process_triple())


@cache
def usable_levels() -> list[Level]:
    """The levels whose code this machine takes, the best first. Numba's settings for the processor are heeded."""
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return [Level(name, os.environ.get("NUMBA_CPU_FEATURES", ""))]
    if not triple().startswith("x86_64"):
        return common_levels()
    features: set[str] = set()
    with suppress(RuntimeError):  # Some systems do not say.
        features = {feature for feature, present in llvm.get_host_cpu_features().items() if present}
    if (chosen := os.environ.get("NUMBA_CPU_FEATURES")) is not None:
        features = {feature[1:] for feature in chosen.split(",") if feature.startswith("+")}
    return x86_levels(features - {"avx"} if os.environ.get("NUMBA_ENABLE_AVX") == "0" else features)


def x86_levels(features: Collection[str]) -> list[Level]:
    """The best level that has only these features. AVX-512 machines also take AVX2 code, which is nearly as fast."""
    best = ""
    for name, added in _X86_LEVELS.items():
        if not all(feature in features for feature in added.split()):
            break
        best = name
    return [Level(best), Level("x86-64-v3")] if best == "x86-64-v4" else [Level(best)]


def common_levels() -> list[Level]:
    """Those that a wheel for this platform carries."""
    return [Level(name) for name in list(_X86_LEVELS)[1:]] if triple().startswith("x86_64") else [Level("generic")]
