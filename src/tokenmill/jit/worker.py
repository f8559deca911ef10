"""A process that compiles kernels for another. It reads pickled requests, and ends when its input does."""

import gc
import os
import pickle
import signal
import sys
from importlib import import_module
from typing import Any

CHECKING, READY, UNFIT = "checking", "ready", "unfit"

_ALLOCATIONS_PER_COLLECTION = 500_000  # Compiling makes millions of objects, and little garbage.


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION, 1000, 1000)
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever a library prints must not pass for an answer.

    def answer(message: Any) -> None:
        pickle.dump(message, answers)
        answers.flush()

    from tokenmill.jit import backend, cache, compiler, convention

    compiler.skip_needless_work()
    answer(CHECKING)
    if not convention.convention_holds():
        answer(UNFIT)
        return
    answer(READY)
    while True:
        name, levels = pickle.load(sys.stdin.buffer)
        module, _, function = name.partition(":")
        try:
            kernel = getattr(import_module(module), function)
            lowered = compiler.lower(kernel, kernel.signature)
            codes = [backend.assemble(lowered, kernel.signature, level) for level in levels]
            # The names come from what this process imported, which may be newer than what the other did.
            names = [cache.file_name(kernel, kernel.signature, level) for level in levels]
            answer(dict(zip(names, codes, strict=True)))
        except Exception as error:
            answer(f"{type(error).__name__}: {error}")
