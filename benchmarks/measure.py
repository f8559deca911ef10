"""Runs one command, and writes what it cost as JSON. Usage: measure.py REPORT SECONDS COMMAND...

This is a small process of its own because Linux counts a parent's size into the peak of the child that it starts.
"""

import json
import os
import re
import select
import signal
import sys
import time
from contextlib import suppress

POLL_SECONDS = 0.05


def anonymous_bytes(pid: int) -> int:
    """The resident memory that is not mapped files."""
    with open(f"/proc/{pid}/status") as status:
        found = re.search(r"RssAnon:\s*(\d+)", status.read())
    return int(found[1]) * 1024 if found else 0


class ThreadTimes:
    """The processor time of each thread, from the moment that `count` of them exist: the end of start-up."""

    def __init__(self, count: int) -> None:
        self._count, self._before, self._last = count, None, {}

    def poll(self, pid: int) -> None:
        threads = os.listdir(f"/proc/{pid}/task")
        if self._before is None and len(threads) >= self._count:
            self._before = dict(self._last)
        for thread in threads:
            with suppress(OSError), open(f"/proc/{pid}/task/{thread}/schedstat") as figures:
                self._last[thread] = int(figures.read().split()[0]) / 1e9

    def seconds(self) -> list[float]:
        return [seconds - self._before.get(thread, 0) for thread, seconds in self._last.items()]


def measure(command: list[str], limit: float) -> dict[str, float]:
    """With MEASURE_THREADS set to their number, it also writes each thread's processor time to threads.json."""
    threads = ThreadTimes(int(os.environ["MEASURE_THREADS"])) if "MEASURE_THREADS" in os.environ else None
    started = time.perf_counter()
    pid = os.posix_spawn(command[0], command, os.environ)
    ended, anonymous, stopped = os.pidfd_open(pid), 0, False
    while not select.select([ended], [], [], POLL_SECONDS / 5 if threads else POLL_SECONDS)[0]:
        if threads:
            threads.poll(pid)
        anonymous = max(anonymous, anonymous_bytes(pid))
        if time.perf_counter() - started > limit:
            os.kill(pid, signal.SIGKILL)
            stopped = True
    seconds = limit if stopped else time.perf_counter() - started
    _, status, usage = os.wait4(pid, 0)
    if threads:
        with open("threads.json", "w") as report:
            json.dump(threads.seconds(), report)
    return {
        "status": os.waitstatus_to_exitcode(status),
        "seconds": seconds,
        "processor_seconds": usage.ru_utime + usage.ru_stime,
        "peak": usage.ru_maxrss * 1024,
        "anonymous": anonymous,
        "stopped": stopped,
    }


if __name__ == "__main__":
    with open(sys.argv[1], "w") as report:
        json.dump(measure(sys.argv[3:], float(sys.argv[2])), report)
