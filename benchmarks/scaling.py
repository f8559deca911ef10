"""The rows on using many cores. Two cores cannot show that directly, so they measure what would hold many back."""

import re
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.encoding import AS_PEERS_DO
from benchmarks.harness import Bench, Failure, Result, Run, row
from benchmarks.inputs import FORMS

SAMPLES_PER_SECOND = 1000
MOST_GIL, LEAST_GAIN, MOST_WORK = 0.015, 1.8, 1.2
COPIES = 4
BUDGET_BYTES = 4 << 30

_IN_JOB = re.compile(r"scheduler\.py|_serve ")  # The stacks of the threads that read, work and write.


def require_same_output(one: Run, other: Run) -> None:
    """A manifest has the checksum of every file of its store."""
    name = "out.parquet" if (one.folder / "out.parquet").exists() else "out/manifest.json"
    if (one.folder / name).read_bytes() != (other.folder / name).read_bytes():
        raise Failure("the outputs of the two runs differ")


def _command(bench: Bench, job: str, corpus: Path, threads: int, *flags: str) -> list[object]:
    own = ["--like", "llama3", "-o", "out.parquet"]
    if job == "tokenize":
        own = ["--tokenizer", bench.inputs.tokenizer("Llama 3"), *AS_PEERS_DO, "-o", "out"]
    return [sys.executable, "-m", "tokenmill", job, corpus, *own, "--threads", threads, *flags]


def _gil_samples(bench: Bench, command: list[object]) -> int:
    """py-spy looks at the process without pausing it. A look that failed, as the stack changed, counts as holding."""
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "-f", "raw", "-o", "stacks"]
    run = bench.run_once("py-spy", *spy, "-r", SAMPLES_PER_SECOND, "--", *command, check=False)
    bench.discard(run)
    stacks = re.findall(r"(?m)^(.*) (\d+)$", (run.folder / "stacks").read_text(errors="replace"))  # Some are garbled.
    working = sum(int(count) for stack, count in stacks if _IN_JOB.search(stack) and "_find_and_load" not in stack)
    held, failed = map(int, re.search(r"Samples: (\d+) Errors: (\d+)", run.printed()).groups())
    return round(working * (1 + failed / held))


def _gil_share(bench: Bench, name: str, job: str, corpus: Path, start_up: Run) -> Result:
    """Of one thread's run, after start-up. Only Python runs under tokenmill's own locks, so that time is included."""
    command = _command(bench, job, corpus, 1)
    bench.discard(run := bench.run_once("tokenmill", *command))
    share = _gil_samples(bench, command) / SAMPLES_PER_SECOND / (run.processor_seconds - start_up.processor_seconds)
    return Result(f"{name}: processor time under the GIL", f"{share:.1%}", f"{MOST_GIL:.1%}", share <= MOST_GIL)


def _scaling_on(bench: Bench, corpus: Path, name: str) -> Iterator[Result]:
    for job in ("tokenize", "count"):
        command = partial(_command, bench, job, corpus)
        jobs = command(1), command(2), command(64, "--memory", "4G")
        one, two, many = bench.by_turns(*(partial(bench.run, "tokenmill", *each) for each in jobs))
        for run in (two, many):
            require_same_output(one, run)
            bench.discard(run)
        bench.discard(one)
        start_up = bench.run("tokenmill", *_command(bench, job, bench.inputs.crumb("code"), 1))
        yield _gil_share(bench, f"{job} {name}", job, corpus, start_up)
        ratio = (one.seconds - start_up.seconds) / (two.seconds - start_up.seconds)
        notes = [f"one thread: {one.cost()}", f"{one.seconds / two.seconds:.2f}× with start-up"]
        line = "the same: two threads against one, after start-up"
        yield Result(line, f"{ratio:.2f}×", f"{LEAST_GAIN}×", ratio >= LEAST_GAIN, two, notes=notes)
        work, line = (
            many.processor_seconds / two.processor_seconds,
            "the same: processor time of 64 threads against two",
        )
        met = work <= MOST_WORK and many.peak <= BUDGET_BYTES
        yield Result(line, f"{work:.2f}×", f"{MOST_WORK}× at most, under `--memory 4G`", met, many)


def _scaling(bench: Bench, form: str) -> Iterator[Result]:
    return _scaling_on(bench, bench.inputs.as_files(bench.inputs.whole("code"), form), f"code, {FORMS[form]}")


@row
def scaling_large(bench: Bench) -> Iterator[Result]:
    """A larger corpus gets larger batches. This one is the code, several times over, and each job runs once."""
    code, copies = bench.inputs.whole("code"), bench.work / "copies"
    copies.mkdir()
    for number in range(COPIES):
        shutil.copyfile(code, copies / f"{number}.jsonl")
    yield from _scaling_on(Bench(bench.inputs, bench.peers_python, bench.work, 1), copies, f"{COPIES} copies of code")
    shutil.rmtree(copies)


@row
def scaling_jsonl(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "jsonl")


@row
def scaling_zstd(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "zst")


@row
def scaling_gzip(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "gz")


@row
def scaling_parquet(bench: Bench) -> Iterator[Result]:
    return _scaling(bench, "parquet")
