"""The rows on using many cores. Two cores cannot show that directly, so they measure what would hold many back."""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.encoding import AS_PEERS_DO
from benchmarks.harness import Bench, Failure, Result, Run, row
from benchmarks.inputs import FORMS

SAMPLES_PER_SECOND = 500
BUDGET_BYTES = 4 << 30


def require_same_output(one: Run, other: Run) -> None:
    """A manifest has the checksum of every file of its store."""
    name = "out.parquet" if (one.folder / "out.parquet").exists() else "out/manifest.json"
    if (one.folder / name).read_bytes() != (other.folder / name).read_bytes():
        raise Failure("the outputs of the two runs differ")


def _command(bench: Bench, job: str, corpus: Path, threads: int, *flags: str) -> list[object]:
    own = ["--like", "gpt2", "-o", "out.parquet"]
    if job == "tokenize":
        own = ["--tokenizer", bench.inputs.tokenizer("GPT-2"), *AS_PEERS_DO, "-o", "out"]
    return [sys.executable, "-m", "tokenmill", job, corpus, *own, "--threads", threads, *flags]


def _gil_share(bench: Bench, command: list[object]) -> float:
    """py-spy looks at the process without pausing it. A look that failed, as the stack changed, counts as holding."""
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "-f", "raw", "-o", "stacks"]
    run = bench.run_once("py-spy", *spy, "-r", SAMPLES_PER_SECOND, "--", *command, check=False)
    bench.discard(run)
    stacks = re.findall(r"(?m)^(.*) (\d+)$", (run.folder / "stacks").read_text(errors="replace"))  # Some are garbled.
    importing = sum(int(count) for stack, count in stacks if "_find_and_load" in stack)
    held, failed = map(int, re.search(r"Samples: (\d+) Errors: (\d+)", run.printed()).groups())
    importing *= 1 + failed / held
    return (held + failed - importing) / (run.seconds * SAMPLES_PER_SECOND - importing)


def _scaling(bench: Bench, form: str) -> Iterator[Result]:
    corpus = bench.inputs.as_files(bench.inputs.whole("code"), form)
    for job in ("tokenize", "count"):
        command, name = partial(_command, bench, job, corpus), f"{job} code as {FORMS[form]}"
        jobs = command(1), command(2), command(64, "--memory", "4G")
        one, two, many = bench.by_turns(*(partial(bench.run, "tokenmill", *each) for each in jobs))
        sixteen = bench.run_once("tokenmill", *command(16), MEASURE_THREADS="16")
        for run in (two, sixteen, many):
            require_same_output(one, run)
            bench.discard(run)
        bench.discard(one)
        busiest = json.loads((sixteen.folder / "threads.json").read_text())
        share, gil = max(busiest) / sum(busiest), _gil_share(bench, command(1))
        yield Result(f"{name}: the busiest of 16 threads", f"{share:.1%}", "12% at most", share <= 0.12)
        yield Result("the same: one thread's run that holds the GIL", f"{gil:.1%}", "5% at most", gil <= 0.05)
        ratio, notes = one.seconds / two.seconds, [f"one thread: {one.cost()}"]
        yield Result("the same: two threads against one", f"{ratio:.2f}×", "1.7×", ratio >= 1.7, two, notes=notes)
        work = many.processor_seconds / two.processor_seconds
        yield Result(
            "the same: `--threads 64 --memory 4G`",
            f"{work:.2f} of two threads' processor time",
            "1.3 at most, inside the budget",
            work <= 1.3 and many.peak <= BUDGET_BYTES,
            many,
        )


@row
def scaling_zstd(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "zst")


@row
def scaling_gzip(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "gz")


@row
def scaling_parquet(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "parquet")
