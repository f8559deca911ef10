import gc
import random
import time
import weakref

import numpy as np
import pyarrow as pa
import pytest
from support import pipelines as p

from tokenmill import Tokenizer
from tokenmill.encode.encoder import Encoder
from tokenmill.execution.resources import MIB
from tokenmill.execution.threads import ordered_map
from tokenmill.store.job import EncodedBatch
from tokenmill.text.batch import Batch
from tokenmill.text.buffers import new_buffer, reusing_buffers
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import get_spec


def marked(size, mark):
    buffer = new_buffer(size)
    buffer[:8] = mark
    return buffer


@pytest.mark.parametrize(
    "view_of",
    [
        lambda buffer: buffer,
        lambda buffer: buffer[:64].view(np.int32)[1:],
        lambda buffer: buffer[:64].data,
        lambda buffer: np.frombuffer(buffer[:64].data, np.uint16),
        lambda buffer: pa.py_buffer(buffer[:64]),
    ],
)
def test_a_buffer_is_used_again_once_its_last_view_is_gone(view_of):
    with reusing_buffers(4 * MIB, 8 * MIB):
        buffer = new_buffer(3 * MIB)
        address, view = buffer.ctypes.data, view_of(buffer)
        del buffer
        other = new_buffer(3 * MIB)
        assert other.ctypes.data != address
        del view
        assert new_buffer(4 * MIB).ctypes.data == address


def test_only_so_many_buffers_wait_for_a_user():
    with reusing_buffers(MIB, 2 * MIB):
        buffers = [new_buffer(MIB) for _ in range(5)]
        memories = [weakref.ref(buffer.base.obj) for buffer in buffers]
        del buffers
        assert sum(memory() is not None for memory in memories) == 2
    assert all(memory() is None for memory in memories)


def test_the_limit_holds_for_all_sizes_together():
    with reusing_buffers(4 * MIB, 6 * MIB):
        buffers = [new_buffer(size * MIB) for size in (1, 2, 4, 1, 2, 4)]
        memories = [weakref.ref(buffer.base.obj) for buffer in buffers]
        del buffers
        assert 0 < sum(len(memory()) for memory in memories if memory() is not None) <= 6 * MIB


def test_a_buffer_outlives_its_pool():
    with reusing_buffers(MIB, 8 * MIB):
        kept = marked(MIB, 1)[:8]
    gc.collect()
    with reusing_buffers(MIB, 8 * MIB):
        others = [marked(MIB, 2) for _ in range(4)]
    assert (kept.tolist(), others[0][0]) == ([1] * 8, 2)


def test_threads_never_get_one_buffer_at_once():
    def hold(mark):
        buffers = [marked(random.Random(mark).choice([MIB, 2 * MIB]), mark % 256) for _ in range(3)]
        time.sleep(0)
        return buffers[1][:8]

    with reusing_buffers(2 * MIB, 8 * MIB):
        assert [view[0] for view in ordered_map(hold, range(2000), 8)] == [mark % 256 for mark in range(2000)]


def test_a_result_that_waits_counts_the_whole_buffer_of_its_ids():
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    spec = get_spec(Tokenizer.load(p.in_library(p.make_spec(None, {"type": "WhitespaceSplit"}, model=model))))
    with reusing_buffers(8 * MIB, 8 * MIB):
        result = EncodedBatch.encode(Batch(Strings.of(["a".ljust(2 * MIB)])), Encoder(spec))
    assert result.lengths.tolist() == [1]
    assert result.nbytes >= 4 * MIB
