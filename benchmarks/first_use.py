"""The rows on the first run in a new place."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import COMPILE_NOTICE, Bench, Failure, Result, Run, row

_ROOT = Path(__file__).parent.parent


def _jobs(bench: Bench) -> dict[str, tuple[object, ...]]:
    """On so little text that nearly all the time is for getting ready."""
    corpus = bench.inputs.head("multi", 0.5)
    jobs = {f"train like {like}": ("train", "--like", like, "--vocab-size", 4000) for like in ("mistral", "unigram")}
    jobs |= {f"tokenize, {name}": ("tokenize", "--tokenizer", bench.inputs.tokenizer(name)) for name in ("GPT-2", "T5")}
    return {name: (*job, corpus, "-o", "out") for name, job in jobs.items()}


def _run(bench: Bench, who: str, package: Path, job: tuple[object, ...], cache: Path | str = "cache") -> Run:
    """With the tokenmill in the folder `package`. Unless `cache` is given, it has an empty one."""
    variables = {"PYTHONPATH": str(package), "TOKENMILL_CACHE": str(cache)}
    return bench.run_once(who, sys.executable, "-m", "tokenmill", *job, **variables)


@row
def first_use_source(bench: Bench) -> Iterator[Result]:
    subprocess.run([sys.executable, "-m", "compileall", "-q", _ROOT / "src"], check=True)  # As pip would.
    for name, job in _jobs(bench).items():
        ours = _run(bench, "tokenmill", _ROOT / "src", job)
        if COMPILE_NOTICE not in ours.printed("stderr"):
            raise Failure("nothing was compiled")
        yield Result(f"first use from source: {name}", f"{ours.seconds:.1f} s", "15 s", ours.seconds <= 15, ours)


@row
def first_use_wheel(bench: Bench) -> Iterator[Result]:
    place = bench.work / "wheel"
    subprocess.run([sys.executable, _ROOT / "tools" / "make_wheel.py", "--output", place], check=True, stdout=2)
    install = ["pip", "install", "--quiet", "--no-deps", "--target", place / "installed", *place.glob("*.whl")]
    subprocess.run([sys.executable, "-m", *install], check=True)
    for name, job in _jobs(bench).items():
        first, second = (_run(bench, "tokenmill", place / "installed", job, place / "cache") for _ in range(2))
        shutil.rmtree(place / "cache", ignore_errors=True)
        if COMPILE_NOTICE in first.printed("stderr"):
            raise Failure("the wheel had to compile")
        extra, notes = first.seconds - second.seconds, [f"second run: {second.cost()}"]
        yield Result(
            f"first use from the wheel: {name}", f"{extra:+.2f} s", "within 1 s", extra <= 1, first, notes=notes
        )
