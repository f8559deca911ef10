"""Prepares a machine, an image or a shared cache, so that no job has to compile."""

import inspect

from tokenmill import progress
from tokenmill.execution.compiling import compile_everything
from tokenmill.execution.resources import Resources
from tokenmill.files.local import cache_folder
from tokenmill.jit.machine_code import usable_levels
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.spec.presets import PRESETS, preset
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.types import Json

_SAMPLE = "Déjà vu, 中文 1"


def compile(*, threads: int | None = None, memory: int | str | None = None, quiet: bool = False) -> Json:
    """Compiles every kernel for this machine's level of processor, and learns the Unicode tables."""
    with progress.quietly(quiet):
        levels = usable_levels()
        kernels, compiled = compile_everything(levels, Resources.of(threads, memory))
        with progress.phase("learning Unicode tables"):
            learn_unicode()
        names = [level.name for level in levels]
        done = f"{compiled} were compiled into {cache_folder()}" if compiled else "none had to be compiled"
        progress.note(f"all {kernels} kernels are ready for {' and '.join(names)}; {done}")
        return {"kind": "cache", "path": str(cache_folder()), "levels": names, "kernels": kernels, "compiled": compiled}


def learn_unicode() -> None:
    """Asks for each table that has a name of its own, and for those that the presets' pipelines use."""
    for name, table in vars(unicode).items():
        if hasattr(table, "cache_info") and not name.startswith("_") and not inspect.signature(table).parameters:
            table()
    for name in PRESETS:
        spec = preset(name).spec
        Pipeline(spec, parse_special=True, word_rules=True).split(Batch(Strings.of([_SAMPLE])))
