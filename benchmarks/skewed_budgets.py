"""Runs a job that must stay inside `--memory` or refuse first, and then follows each way out that a refusal names."""

import re
import sys
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import COMPILE_NOTICE, Bench, Failure, Result

MIB = 1 << 20
LEAST_BUDGET_MIB = 400


def _run_within(bench: Bench, job: str, budget: int, *arguments: object) -> tuple[Result, str]:
    """The line for one run, and its error if it refused."""
    command = sys.executable, "-m", "tokenmill", *arguments, "--memory", f"{budget}M", "-o", "out"
    run = bench.run_once("tokenmill", *command, check=False)
    if COMPILE_NOTICE in run.printed("stderr"):
        bench.discard(run)
        run = bench.run_once("tokenmill", *command, check=False)
    error, is_done = run.printed("stderr").partition("tokenmill: error: ")[2].strip(), run.out.exists()
    bench.discard(run)
    if run.stopped or not ("--memory" in error if error else is_done):
        raise Failure(f"{job}: {error or 'it did not finish'}")
    figure = f"{run.peak / MIB:.0f} MiB" + ", and refused" * bool(error)
    return Result(f"`--memory {budget}M`: {job}", figure, f"{budget} at most", run.peak <= budget * MIB, run), error


def follow_refusals(bench: Bench, job: str, *arguments: object, budget: int = LEAST_BUDGET_MIB) -> Iterator[Result]:
    """A second refusal misses the target."""
    result, error = _run_within(bench, job, budget, *arguments)
    yield result
    ways = [(job, int(memory), *arguments) for memory in re.findall(r"give --memory (\d+)M", error)]
    for words in re.findall(r"or --max-words (\d+)", error):
        ways.append((f"{job}, `--max-words {words}`", budget, *arguments, "--max-words", words))
    for way in ways:
        result, error = _run_within(bench, *way)
        yield replace(result, met=False, notes=[error]) if error else result
