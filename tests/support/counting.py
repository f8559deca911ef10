"""Counts as plain dictionaries, and a count that comes to a bad end.

Usage: counting.py kill|full CORPUS OUT, which runs `train` to that end at one point after another, each into a folder
of its own. Each run is a fork of this process.
"""

import errno
import itertools
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from support.interrupted import at_call

import tokenmill
from tokenmill.counts.counts import iter_tallies
from tokenmill.counts.table import WordTable
from tokenmill.execution.resources import Resources
from tokenmill.progress import Phase

EAGER = Resources(2, 2 << 30, batch_bytes=3000, shard_bytes=30_000, checkpoint_seconds=0)
TRAINING = {"like": "mistral", "vocab_size": 900}
FAILED = 3


def as_counter(counts):
    found = Counter()
    for words, numbers in iter_tallies(counts, 1, Phase("", None, "", 0)):
        listed = words.to_list()
        assert found.keys().isdisjoint(listed) and len(set(listed)) == len(listed)
        found.update(dict(zip(listed, numbers.tolist(), strict=True)))
    return found


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def main(mishap, source, out):
    tokenmill.train(source, output=f"{out}/unbroken", threads=1, memory=EAGER, quiet=True, **TRAINING)
    for point in itertools.count():
        if point % 3 == 1:
            run_to_its_end(mishap, point, source, Path(out, f"threads-{point}"), threads=4)
        if run_to_its_end(mishap, point, source, Path(out, f"broken-{point}"), threads=1) == 0:
            return


def run_to_its_end(mishap, point, source, folder, threads):
    if not os.fork():
        if mishap == "kill":
            places = [(os, "fsync"), (os, "replace"), (os, "unlink"), (WordTable, "add")]
            at_call(13 * point, places, lambda: os.kill(os.getpid(), signal.SIGKILL))
        else:
            at_call(7 * point, [(os, "fsync")], no_space)
        options = {"work_dir": folder / "work", "threads": threads, "memory": EAGER, "quiet": True, **TRAINING}
        try:
            tokenmill.train(source, output=folder / "tok", **options)
        except tokenmill.TokenmillError as error:
            (folder / "error").write_text(str(error))
            os._exit(FAILED)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    assert status in (0, -signal.SIGKILL if mishap == "kill" else FAILED)
    return status


if __name__ == "__main__":
    main(*sys.argv[1:])
