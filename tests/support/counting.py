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

import tokenmill
from tokenmill.corpus import corpus
from tokenmill.counts import counter
from tokenmill.counts.counts import tallies_of
from tokenmill.counts.table import WordTable
from tokenmill.execution import resources
from tokenmill.progress import Phase

EAGER = [(corpus, "SHARD_BYTES", 30_000), (resources, "BATCH_BYTES", 3000), (counter, "CHECKPOINT_SECONDS", 0)]
TRAINING = {"like": "mistral", "vocab_size": 900}
FAILED = 3


def as_counter(counts):
    found = Counter()
    for words, numbers in tallies_of(counts, 1, Phase("", None, "", 0)):
        listed = words.to_list()
        assert found.keys().isdisjoint(listed) and len(set(listed)) == len(listed)
        found.update(dict(zip(listed, numbers.tolist(), strict=True)))
    return found


def no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def main(mishap, source, out):
    from support.interrupted import at_call

    for owner, name, value in EAGER:
        setattr(owner, name, value)
    tokenmill.train(source, output=f"{out}/unbroken", threads=1, quiet=True, **TRAINING)
    for point in itertools.count():
        folder = Path(out, f"broken-{point}")
        if not os.fork():
            if mishap == "kill":
                places = [(os, "fsync"), (os, "replace"), (os, "unlink"), (WordTable, "add")]
                at_call(7 * point, places, lambda: os.kill(os.getpid(), signal.SIGKILL))
            else:
                at_call(3 * point, [(os, "fsync")], no_space)
            options = {"work_dir": folder / "work", "threads": 1 + point % 2, "quiet": True, **TRAINING}
            try:
                tokenmill.train(source, output=folder / "tok", **options)
            except tokenmill.TokenmillError as error:
                print(error, flush=True)
                os._exit(FAILED)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status == 0:
            return
        assert status == (-signal.SIGKILL if mishap == "kill" else FAILED)


if __name__ == "__main__":
    main(*sys.argv[1:])
