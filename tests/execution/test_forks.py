"""A host that forks on one thread, as a `DataLoader` does, while tokenmill works on another."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from support.command import run

from tokenmill.execution import deferring, processes
from tokenmill.execution.resources import MIB, Resources
from tokenmill.jit import forks
from tokenmill.text.word_cache import translate_words

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")

# Forks while another thread is in the middle of binding a kernel, as each thread of a job does at its start.
BINDING = """
import os, signal, threading
import numpy as np
from tokenmill.jit import calls, replay

def bind():
    return calls.Call(replay.clear_past, np.zeros(1, np.uint8), np.zeros(1, np.int64)).frame

def pause(*given):
    calls.flatten = flatten
    paused.set()
    forked.wait()
    return flatten(*given)

paused, forked, flatten, calls.flatten = threading.Event(), threading.Event(), calls.flatten, pause
threading.Thread(target=bind).start()
paused.wait()
if not os.fork():
    signal.alarm(100)
    bind()
    os._exit(0)
forked.set()
print(os.wait()[1])
"""


def start_pool():
    with processes.process_pool(Resources(2, 2048 * MIB, processes=2, process_bytes=1), []):
        assert processes.run_python(os.getpid, 1, "") != os.getpid()


def start_compiler():
    deferring._compile_in_background({translate_words})


@pytest.mark.parametrize("start", [start_pool, start_compiler])
def test_a_fork_waits_while_a_process_starts(start, monkeypatch):
    """Or it would hold the pipe whose end tells `Popen` that the process runs, for as long as it lives."""
    waits, popen = [], subprocess.Popen
    monkeypatch.setattr(forks, "_gate", gate := forks._Gate())
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: waits.append(bool(gate.blocks)) or popen(*a, **k))
    monkeypatch.setattr(processes, "LEAST_SECONDS", 0)
    monkeypatch.setattr(deferring, "is_plain", lambda: False)
    with ExitStack() as at_exit:
        for name, value in {"_at_exit": at_exit, "_requested": set(), "_processes": []}.items():
            monkeypatch.setattr(deferring, name, value)
        start()
    assert waits == [True]


def test_a_fork_can_bind_kernels_though_another_thread_was_doing_so():
    assert run("-c", BINDING, command=[sys.executable], timeout=300).stdout == "0\n"
