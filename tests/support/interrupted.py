"""Runs `tokenize` to a bad end at one point after another, each time into a new folder.

Usage: interrupted.py kill|full CORPUS TOKENIZER OUT [OLDER_STORE [overwrite|append]]

Each run is a fork of this process, so that only the first pays for loading the kernels.
"""

import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import tokenmill
from tokenmill.execution.resources import Resources
from tokenmill.store import writer

# Shards, batches and parts so small that a few pages of text make many.
SMALL = Resources(2, 2 << 30, batch_bytes=1500, shard_bytes=12_000, part_tokens=2500, part_documents=40)
tokenize = partial(tokenmill.tokenize, memory=SMALL)
FAILED = 3


def at_call(number, places, mishap):
    """Runs `mishap` before the call of that number to any of the functions."""
    calls = itertools.count()

    def wrap(function):
        def counted(*arguments, **options):
            if next(calls) == number:
                mishap()
            return function(*arguments, **options)

        return counted

    for owner, name in places:
        setattr(owner, name, wrap(getattr(owner, name)))


def kill(point):
    places = [(os, "fsync"), (os, "replace"), (os, "unlink"), (writer.ShardWriter, "add")]
    at_call(5 * point, places, lambda: os.kill(os.getpid(), signal.SIGKILL))


def fill_disk(point):
    """First the system itself refuses a write. Then each flush in turn finds no space."""

    def no_space():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if point == 0:
        at_call(0, [(writer.ShardWriter, "add")], lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)))
    else:
        at_call(2 * (point - 1), [(os, "fsync")], no_space)


def break_runs(*arguments):
    """Runs this program, and gives the folders that it left and the errors that it met."""
    done = subprocess.run([sys.executable, "-P", __file__, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    folders = sorted(arguments[3].glob("broken-*"), key=lambda path: int(path.name.partition("-")[2]))
    return folders, done.stdout.splitlines()


def main(mishap, source, tokenizer, out, older=None, how="overwrite"):
    options = {how: bool(older), "quiet": True}
    if how == "append":
        shutil.copytree(older, f"{out}/unbroken")
    tokenize(source, tokenizer, f"{out}/unbroken", threads=1, **options)
    for point in itertools.count():
        folder = Path(out, f"broken-{point}")
        if older:
            shutil.copytree(older, folder)
        if not os.fork():
            {"kill": kill, "full": fill_disk}[mishap](point)
            try:
                tokenize(source, tokenizer, folder, threads=1 + 3 * (point % 2), **options)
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
