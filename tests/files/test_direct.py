import errno
import mmap
import os
import random
import sys

import numpy as np
import pytest
from support.stores import make_store

from tokenmill import TokenmillError
from tokenmill.execution.threads import Pool
from tokenmill.files import direct

BUFFER_BYTES = 2 * mmap.PAGESIZE


def check_writing(folder):
    rng = random.Random(0)
    ids = np.arange(5 * BUFFER_BYTES, dtype=np.int32)
    buffers = direct.Buffers(BUFFER_BYTES, queued=2)
    with Pool(1) as thread:
        for number, size in enumerate([len(ids), 0, 1, BUFFER_BYTES // 4, BUFFER_BYTES // 4 + 1, len(ids) - 1]):
            with (folder / str(number)).open("wb") as file:
                writer = direct.DirectWriter(file, buffers, thread.submit)
                for piece in np.split(ids[:size], sorted(rng.choices(range(size + 1), k=7))):
                    writer.append(piece)
                writer.finish()
            assert (folder / str(number)).read_bytes() == ids[:size].tobytes()


def test_files_of_any_number_of_buffers(tmp_path):
    check_writing(tmp_path)


def test_buffers_lie_apart_on_huge_pages_and_used_ones_are_taken_first():
    buffers = direct.Buffers(4 << 20, queued=2)
    taken = [buffers.take() for _ in range(11)]
    addresses = np.sort([buffer.ctypes.data for buffer in taken])
    assert {len(buffer) for buffer in taken} == {4 << 20}
    assert not (addresses % (2 << 20)).any()
    assert (np.diff(addresses) >= 4 << 20).all()
    buffers.idle.append(taken[3])
    assert buffers.take() is taken[3]


def test_short_writes_go_on(tmp_path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, content: write(descriptor, content[: mmap.PAGESIZE]))
    check_writing(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="writes are direct only on Linux")
@pytest.mark.parametrize("refused", ["the flag", "the write"])
def test_a_file_system_without_direct_writes(tmp_path, monkeypatch, refused):
    import fcntl

    control, write, flags, refusals = fcntl.fcntl, os.write, [0], []

    def refuse(what):
        if what == refused and flags[0] & os.O_DIRECT:
            refusals.append(what)
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    def picky_control(file, command, value=0):
        if command != fcntl.F_SETFL:
            return control(file, command)
        flags[0] = value
        return refuse("the flag")

    monkeypatch.setattr(fcntl, "fcntl", picky_control)
    monkeypatch.setattr(os, "write", lambda *arguments: refuse("the write") or write(*arguments))
    check_writing(tmp_path)
    assert refusals


@pytest.mark.parametrize("room", [0, 1, 4, 5])
def test_a_full_disk_is_reported_and_leaves_no_part(tmp_path, monkeypatch, room):
    """The ids fill five buffers, which the thread writes, and a sixth in part."""
    write, writes = os.write, iter(range(room))

    def until_full(descriptor, content):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, content)

    documents = [[7] * (5 * BUFFER_BYTES // 2), [8]]
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", until_full)
        with pytest.raises(TokenmillError, match=r"cannot write .*000000-0000\.bin: No space left"):
            make_store(tmp_path, documents, write_bytes=BUFFER_BYTES)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tokenizer", "unfinished"]
    assert [ids.tolist() for ids in make_store(tmp_path, documents)] == documents
