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
from glob import glob
from pathlib import Path

POLL_SECONDS = 0.05


def anonymous_bytes(pid: int) -> int:
    """The resident memory that is not mapped files."""
    with open(f"/proc/{pid}/status") as status:
        found = re.search(r"RssAnon:\s*(\d+)", status.read())
    return int(found[1]) * 1024 if found else 0


def children_peaks(pid: int) -> dict[str, int]:
    """The peak so far of each process that it has started. Libraries that they share count for each."""
    peaks = {}
    for path in glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError):
            for child in Path(path).read_text().split():
                status = Path(f"/proc/{child}/status").read_text()
                if found := re.search(r"VmHWM:\s*(\d+)", status):
                    peaks[child] = int(found[1]) * 1024
    return peaks


def measure(command: list[str], limit: float) -> dict[str, float]:
    started = time.perf_counter()
    pid = os.posix_spawn(command[0], command, os.environ)
    ended, anonymous, stopped = os.pidfd_open(pid), 0, False
    children: dict[str, int] = {}
    while not select.select([ended], [], [], POLL_SECONDS)[0]:
        anonymous = max(anonymous, anonymous_bytes(pid))
        children |= children_peaks(pid)
        if time.perf_counter() - started > limit:
            os.kill(pid, signal.SIGKILL)
            stopped = True
    seconds = limit if stopped else time.perf_counter() - started
    _, status, usage = os.wait4(pid, 0)
    return {
        "status": os.waitstatus_to_exitcode(status),
        "seconds": seconds,
        "processor_seconds": usage.ru_utime + usage.ru_stime,
        "peak": usage.ru_maxrss * 1024,
        "anonymous": anonymous,
        "stopped": stopped,
        "children": sum(children.values()),
    }


if __name__ == "__main__":
    with open(sys.argv[1], "w") as report:
        json.dump(measure(sys.argv[3:], float(sys.argv[2])), report)
