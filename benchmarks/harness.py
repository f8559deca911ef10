"""Running and timing processes, and the shape of a result."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.inputs import Inputs
from tokenmill.progress import format_size

GB = 1e9
REPEAT_SECONDS = 30  # A job runs again while its runs have taken less than this in all.
TURNS = 5
LIMIT_SECONDS = 600
LOST = 1.25  # A peer that has taken this many times the best peer's time is stopped.
COMPILE_NOTICE = "compiling kernels"

_ROOT = Path(__file__).parent.parent
# Taken now, since starting a Dask cluster puts settings into the environment that slow the allocator.
_ENVIRONMENT = os.environ | {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PYTHONDONTWRITEBYTECODE": "",  # An installed package has its bytecode.
}


class Failure(Exception):
    """A process failed, or its output is wrong."""


@dataclass(frozen=True)
class Run:
    who: str
    seconds: float
    processor_seconds: float
    peak: int
    anonymous: int  # The peak without mapped files, as far as polling sees it.
    stopped: bool
    folder: Path  # Its working folder, which holds `stdout`, `stderr` and its output, `out`.
    children: int = 0  # The sum of the peaks of the processes that it started.

    @property
    def out(self) -> Path:
        return self.folder / "out"

    def printed(self, stream: str = "stdout") -> str:
        return (self.folder / stream).read_text()

    def after(self, first: "Run") -> "Run":
        """This run, with the costs of both."""
        seconds, processor_seconds = first.seconds + self.seconds, first.processor_seconds + self.processor_seconds
        return replace(self, seconds=seconds, processor_seconds=processor_seconds, peak=max(first.peak, self.peak))

    def cost(self) -> str:
        if self.stopped:
            return f"over {self.seconds:.1f} s"
        return f"{self.seconds:.{2 if self.seconds < 10 else 1}f} s, {format_size(self.peak)}"


@dataclass(frozen=True)
class Result:
    """A line of the table. `met` is None where there is no target."""

    job: str
    figure: str
    target: str = ""
    met: bool | None = None
    ours: Run | None = None
    peer: Run | None = None
    notes: list[str] = field(default_factory=list)


Entrants = dict[str, tuple[object, ...]]  # For each peer, its function in peers.py and the arguments.
Row = Callable[["Bench"], Iterator[Result]]
ROWS: dict[str, Row] = {}


def row(function: Row) -> Row:
    """Makes a function selectable by its name."""
    ROWS[function.__name__.replace("_", "-")] = function
    return function


def speedup(
    job: str, ours: Run, peer: Run, times: float | None, notes: list[str], under: float | None = None
) -> Result:
    """The line for a job that must be `times` as fast as `peer`, and peak at `under` bytes if given."""
    ratio = peer.seconds / ours.seconds
    figure = f"{'over ' if peer.stopped else ''}{ratio:.2f}×"
    if times is None:
        return Result(job, figure, ours=ours, peer=peer, notes=notes)
    target = f"{times:g}×" + (f", under {under / GB:g} GB" if under else "")
    return Result(job, figure, target, ratio >= times and (not under or ours.peak < under), ours, peer, notes)


class Bench:
    """Runs each distinct command once, however many rows ask for it."""

    def __init__(self, inputs: Inputs, peers_python: Path, work: Path, repeats: int) -> None:
        self.inputs, self.peers_python, self.work, self.repeats = inputs, peers_python, work, repeats
        self._runs: dict[tuple[str, ...], list[Run]] = {}  # The best comes first, and only its folder is kept.

    def tokenmill(self, *arguments: object, keep: bool = True) -> Run:
        """The command, with its output in `Run.out`; unless `keep`, that is deleted."""
        output = "out.parquet" if arguments[0] == "count" else "out"
        run = self.run("tokenmill", sys.executable, "-m", "tokenmill", *arguments, "-o", output, "--json")
        if not keep:
            self.discard(run)
        return run

    def discard(self, run: Run) -> None:
        """Frees the disk of its output."""
        shutil.rmtree(run.out, ignore_errors=True)

    def library(self, job: str, *arguments: object) -> Run:
        """A function of library_jobs.py."""
        return self.run("tokenmill", sys.executable, "-m", "benchmarks.library_jobs", job, *arguments)

    def peer(self, who: str, job: str, *arguments: object, limit: float = LIMIT_SECONDS) -> Run:
        """A function of peers.py, in the environment that has its package."""
        apart = who.partition(" (")[0] in ("gigabpe", "gigatoken", "rustbpe", "snaptokens", "tokie", "tokenizers 1.0")
        python = self.peers_python if apart else sys.executable
        return self.run(who, python, "-m", "benchmarks.peers", job, *arguments, limit=limit)

    def race(
        self, job: Callable[[], Run], entrants: Callable[[Run], Entrants], limit: Callable[[Run], float]
    ) -> tuple[Run, list[Run], list[str]]:
        """tokenmill's run, those of several peers with the fastest first, and a note on each peer.

        `entrants` and the peers' `limit` in seconds follow from tokenmill's run. Each round runs every job once more,
        so that a slow spell of the machine meets both sides.
        """
        repeats = self.repeats
        try:
            for rounds in range(1, repeats + 1):
                self.repeats = rounds
                ours = job()
                peers, notes = self._run_peers(entrants(ours), limit(ours))
        finally:
            self.repeats = repeats
        return ours, peers, notes

    def _run_peers(self, entrants: Entrants, limit: float) -> tuple[list[Run], list[str]]:
        """Some peer must be able to do the job."""
        runs, notes = [], []
        for who, job in entrants.items():
            best = min((run.seconds for run in runs), default=limit)
            try:
                runs.append(self.peer(who, *job, limit=min(limit, max(best * LOST, best + 1))))
                notes.append(f"{who}: {runs[-1].cost()}")
            except Failure as failure:
                notes.append(str(failure))
        if not runs:
            raise Failure("; ".join(notes))
        return sorted(runs, key=lambda run: (run.stopped, run.seconds)), notes

    def by_turns(self, *jobs: Callable[[], Run]) -> list[Run]:
        """The best run of each job. They take turns, so that a slow spell of the machine meets all."""
        kept, repeats, best = self._runs, self.repeats, []
        try:
            self.repeats = 1
            for _ in range(min(TURNS, 2 * repeats - 1)):
                runs = []
                for job in jobs:
                    self._runs = {}  # Two jobs may be the same command.
                    runs.append(job())
                pairs = [sorted(pair, key=lambda run: run.seconds) for pair in zip(runs, best, strict=False)]
                for _, slower in pairs:
                    shutil.rmtree(slower.folder)
                best = [faster for faster, _ in pairs] or runs
        finally:
            self._runs, self.repeats = kept, repeats
        return best

    def run(self, who: str, *command: object, limit: float = LIMIT_SECONDS) -> Run:
        """The best of a few runs. One that had to compile kernels does not count."""
        key = tuple(map(str, command))
        if key not in self._runs:
            first = self.run_once(who, *key, limit=limit)
            if COMPILE_NOTICE in first.printed("stderr"):
                shutil.rmtree(first.folder)
                first = self.run_once(who, *key, limit=limit)
            self._runs[key] = [first]
        runs = self._runs[key]
        while len(runs) < self.repeats and sum(run.seconds for run in runs) < REPEAT_SECONDS:
            if any(run.stopped for run in runs):
                break
            latest = self.run_once(who, *key, limit=limit)
            runs[0], slower = sorted((runs[0], latest), key=lambda run: (run.stopped, run.seconds))
            runs.append(slower)
            shutil.rmtree(slower.folder)
        return runs[0]

    def run_once(
        self, who: str, *command: object, limit: float = LIMIT_SECONDS, check: bool = True, **variables: str
    ) -> Run:
        os.sync()  # Or this job would share the disk with what the one before it wrote and deleted.
        folder = Path(tempfile.mkdtemp(dir=self.work))
        launcher = [sys.executable, "-I", "-S", Path(__file__).with_name("measure.py"), "cost.json", limit]
        environment = _ENVIRONMENT | {"PYTHONPATH": str(_ROOT)} | variables
        with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
            arguments = [str(argument) for argument in (*launcher, *command)]
            subprocess.run(arguments, cwd=folder, env=environment, stdout=stdout, stderr=stderr, check=True)
        cost = json.loads((folder / "cost.json").read_text())
        status = cost.pop("status")
        run = Run(who, folder=folder, **cost)
        if check and status and not run.stopped:
            reasons = re.findall(r"(?im)^.*(?:error|exception): .*", run.printed("stderr")) or [f"status {status}"]
            raise Failure(f"{who} failed ({reasons[-1][:120]})")
        shown = " ".join(Path(str(argument)).name for argument in command[3:])
        print(f"  {who}: {shown}: {run.cost()}", file=sys.stderr, flush=True)
        return run
