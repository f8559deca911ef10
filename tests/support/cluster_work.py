"""Work for the tests to send to a cluster."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.errors import UsageError
from tokenmill.text.batch import Shard


@dataclass
class Numbers(Shard):
    """A shard that is only a size."""

    size: int
    name = "numbers"
    portable = True

    def chunks(self, batch_bytes):
        return iter(())


@dataclass
class EachShard:
    """A job that calls `work(size, resources, advance)` for each shard, and takes the results through `look`."""

    work: Callable
    look: Callable = list
    round_shards: int = 100
    task_bytes: int = 1
    results: list = field(default_factory=list)

    def task(self):
        return self.run

    def run(self, shards, resources, advance):
        return [self.work(shard.size, resources, advance) for shard in shards.values()]

    def merge(self, results):
        [listed] = results.reduce([self.look], list)
        self.results += [result for task in listed for result in task]


def list_or_die(marker, results):
    die_once(marker)
    return results


def describe(item, resources, advance):
    advance(item)
    time.sleep(0.02)
    return item * item, os.getpid(), resources


def profile_beside_garbage(rounds, resources, advance):
    """Lists frames as Dask's profiler does, just when garbage is due that needs the list of threads to be freed."""
    faulthandler.dump_traceback_later(20, exit=True, file=sys.__stderr__)  # A frozen worker would never answer.
    thresholds = gc.get_threshold()
    for number in range(rounds):
        gc.collect(0)
        gc.set_threshold(number % 8 + 1)
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        frames = (lambda: sys._current_frames())()  # A new frame, which the call has to allocate.
    gc.set_threshold(*thresholds)
    faulthandler.cancel_dump_traceback_later()
    return threading.get_ident() in frames and gc.isenabled()


def die_once(marker):
    """Kills the first process that comes here."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def square_or_die(marker, item, resources, advance):
    if item == 5:
        die_once(marker)
    return item * item


def fail_or_linger(marker, item, resources, advance):
    """Item 0 fails once item 1 is under way, which then runs until it is told to stop."""
    if item == 0:
        while not marker.exists():
            time.sleep(0.01)
        raise UsageError("row 3 is bad")
    marker.touch()
    try:
        for _ in range(3000):
            time.sleep(0.01)
            advance(1)
    finally:
        marker.unlink()


@dataclass(frozen=True)
class DeadlyShard:
    """A shard that kills the first process to read as far as its chunk number `at`."""

    shard: object
    marker: Path
    at: int

    def __getattr__(self, name):
        if name in ("name", "size", "portable", "remote", "pinned") or name.endswith("_bytes"):
            return getattr(self.shard, name)
        raise AttributeError(name)

    def pieces(self):
        return [self]

    def within(self, memory):
        return self

    def chunks(self, batch_bytes):
        for number, chunk in enumerate(self.shard.chunks(min(batch_bytes, 2000))):
            if number == self.at:
                die_once(self.marker)
            yield chunk
