"""Builds a platform wheel that carries the machine code of every kernel, and the Unicode tables."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from operator import methodcaller
from pathlib import Path

import tokenmill
from tokenmill.execution.compiling import all_kernels, compile_everything
from tokenmill.files.cache_files import write_checked
from tokenmill.files.local import cache_folder
from tokenmill.jit import cache
from tokenmill.jit.machine_code import Level, common_levels

ROOT = Path(__file__).resolve().parents[1]


def gather(levels: list[Level], shipped: Path) -> None:
    """Fills a folder as a cache would be. Cached code is reused, since its name says what it was made of."""
    compile_everything(levels)
    (shipped / cache.KERNELS).mkdir()
    for kernel in all_kernels():
        if not kernel.signature:
            sys.exit(f"the annotations of {kernel.name} do not give its types exactly, so it cannot be shipped")
        for level in levels:
            name = cache.file_name(kernel, kernel.signature, level, shipped=True)
            code = cache.find(kernel, kernel.signature, level)
            write_checked(shipped / cache.KERNELS / name, methodcaller("write", cache.pack(code)))


def learn_tables(shipped: Path, python: str) -> None:
    """Adds the Unicode tables of the `tokenizers` that `python` has. Nothing else need be installed there."""
    find = [python, "-c", "import tokenizers; print(tokenizers.__path__[0])"]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tokenizers").symlink_to(subprocess.check_output(find, text=True).strip())
        Path(scratch, cache.KERNELS).symlink_to(cache_folder() / cache.KERNELS)  # Learning runs a few of them.
        variables = {"TOKENMILL_CACHE": scratch, "PYTHONPATH": os.pathsep.join([scratch, str(ROOT / "src")])}
        learn = "from tokenmill.api.compile import learn_unicode; learn_unicode()"
        subprocess.run([sys.executable, "-c", learn], env=os.environ | variables, check=True)
        shutil.copytree(Path(scratch, "unicode"), shipped / "unicode", dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="default: dist/")
    parser.add_argument("--level", action="append", help=f"default: {', '.join(each.name for each in common_levels())}")
    parser.add_argument(
        "--tables-of", action="append", default=[], metavar="PYTHON", help="a Python with another version of tokenizers"
    )
    options = parser.parse_args()
    if Path(tokenmill.__file__).resolve().parent != ROOT / "src" / "tokenmill":
        sys.exit(f"this Python imports tokenmill from {tokenmill.__file__}, not from {ROOT}; use `make wheel`")
    with tempfile.TemporaryDirectory() as shipped:
        gather([Level(name) for name in options.level] if options.level else common_levels(), Path(shipped))
        for python in [sys.executable, *options.tables_of]:
            learn_tables(Path(shipped), python)
        hook = {"HATCH_BUILD_HOOK_ENABLE_CUSTOM": "1", "TOKENMILL_SHIPPED": shipped}
        build = ["pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", options.output, ROOT]
        subprocess.run([sys.executable, "-m", *build], env=os.environ | hook, check=True)
    print(max(options.output.glob("tokenmill-*.whl"), key=os.path.getmtime))


if __name__ == "__main__":
    main()
