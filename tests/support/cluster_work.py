"""Work for the tests to send to a cluster."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import UsageError


def describe(item, resources, advance):
    advance(item)
    time.sleep(0.02)
    return item * item, os.getpid(), resources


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
        if name in ("name", "size", "portable"):
            return getattr(self.shard, name)
        raise AttributeError(name)

    def chunks(self, batch_bytes):
        for number, chunk in enumerate(self.shard.chunks(min(batch_bytes, 2000))):
            if number == self.at:
                die_once(self.marker)
            yield chunk
