"""What shuffled reading costs, counted in files opened and requests made."""

# ruff: noqa: F811
import builtins
import os
import random
import threading
from collections import Counter

import pytest
from support.s3 import S3Server, bucket, s3_server  # noqa: F401
from support.stores import make_store, numbered

from tokenmill import Tokens, mix
from tokenmill.dataset.blocks import Blocks
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.tokens import reader_of
from tokenmill.files.local import mapped_files


def ids_in(items):
    return [item["input_ids"].tolist() for item in items]


def test_no_index_or_plan_is_opened_twice(tmp_path, monkeypatch):
    mapped_before = mapped_files()
    tokens = make_store(tmp_path, numbered([3, 5] * 100), part_documents=2)
    planned = Blocks(Packing(reader_of(tokens), 8, "best-fit", "pad", None, window=4), boundaries=True)
    opened = Counter()

    def counting(real_open):
        return lambda path, *rest, **more: opened.update([path[-4:]]) or real_open(path, *rest, **more)

    for module in (builtins, os):
        monkeypatch.setattr(module, "open", counting(module.open))
    for path in tmp_path.glob("cache/*.plan"):
        path.unlink()
    for blocks in (tokens.blocks(4, boundaries=True), planned):
        order = random.Random(0).choices(range(len(blocks)), k=2000)
        assert ids_in(blocks.__getitems__(order)) == ids_in(blocks[index] for index in order)
    assert opened == {".idx": 100, ".crc": 100, ".bin": 2 * (100 + 2000)}  # A batch opens each part once.
    del tokens, planned, blocks
    assert mapped_files() <= mapped_before


@pytest.fixture
def remote(tmp_path, s3_server, bucket, monkeypatch):
    """A store of four parts in a bucket, and the same on disk."""
    monkeypatch.setattr("tokenmill.store.store.cache_folder", lambda: tmp_path / "cache")
    local = make_store(tmp_path / "store", numbered([3, 5] * 20), part_documents=10)
    for path in (tmp_path / "store").glob("[!.]*.*"):
        s3_server.put(f"{bucket}/{path.name}", path.read_bytes())
    return Tokens.open(bucket), local


def test_the_ranges_of_a_batch_are_requested_at_once(remote, monkeypatch):
    """The server answers only when it has four requests in hand."""
    together, answer = threading.Barrier(4, timeout=20), S3Server.__call__

    def waiting(server, environ, start_response):
        if environ["PATH_INFO"].endswith(".bin"):
            together.wait()
        return answer(server, environ, start_response)

    monkeypatch.setattr(S3Server, "__call__", waiting)
    far, near = (tokens.blocks(8) for tokens in remote)
    order = [19, 0, 7, 12, 2, 18]
    assert ids_in(far.__getitems__(order)) == ids_in(near.__getitems__(order))
    far, near = (mix(dict.fromkeys("abcd", blocks)) for blocks in (far, near))
    assert ids_in(far.__getitems__(range(4))) == ids_in(near.__getitems__(range(4)))
    assert not together.broken


def test_a_remote_index_is_downloaded_once_and_again_if_its_copy_is_damaged(remote, s3_server, bucket, tmp_path):
    def downloads():
        s3_server.requests.clear()
        blocks = Tokens.open(bucket).blocks(8, boundaries=True)
        assert [item["lengths"][:3].tolist() for item in blocks.__getitems__(range(20))] == [[3, 5, 0]] * 20
        return sum(method == "GET" and path.endswith(".idx") for method, path in s3_server.requests)

    assert 1 <= downloads() <= 4  # Equal indexes share a copy.
    assert downloads() == 0
    (copy,) = tmp_path.glob("cache/stores/*.idx")
    copy.write_bytes(copy.read_bytes().replace(b"\3", b"\4"))
    assert downloads() == 1
