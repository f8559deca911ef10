import json
import os
import pickle
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
from support.stores import PartLimits, make_store, numbered

from tokenmill import TokenmillError, Tokens
from tokenmill.files.folders import folder_at
from tokenmill.store import megatron
from tokenmill.store.manifest import digest, seal, unseal
from tokenmill.store.reader import Reader
from tokenmill.store.store import Store
from tokenmill.version import __version__


@pytest.mark.parametrize("seed", range(8))
def test_documents_come_back_whatever_the_parts(tmp_path, seed):
    rng = random.Random(seed)
    documents = numbered([rng.choice([0, 0, 1, 2, 7, 40]) for _ in range(rng.randrange(40))])
    limits = PartLimits(rng.choice([1, 10, 100]), rng.choice([1, 3, 100]))
    tokens = make_store(tmp_path, documents, limits=limits, shard_documents=rng.choice([5, 100]))
    assert [ids.tolist() for ids in tokens] == documents
    assert [tokens[index - len(tokens)].tolist() for index in range(len(tokens))] == documents
    assert (tokens.summary["documents"], tokens.summary["tokens"]) == (len(documents), sum(map(len, documents)))


def test_a_part_ends_with_the_document_that_reaches_a_limit(tmp_path):
    make_store(tmp_path, numbered([4, 6, 0, 30, 1, 0, 1, 9]), limits=PartLimits(tokens=10, documents=3))
    parts = json.loads((tmp_path / "manifest.json").read_text())["shards"]
    assert [(part["documents"], part["tokens"]) for part in parts] == [(2, 10), (2, 30), (3, 2), (1, 9)]


@pytest.mark.parametrize(("vocab_size", "dtype"), [(65_536, "uint16"), (65_537, "int32")])
def test_ids_are_as_narrow_as_the_highest_allows(tmp_path, vocab_size, dtype):
    ids = make_store(tmp_path, [[vocab_size - 1]], vocab_size=vocab_size)[0]
    assert (ids.tolist(), ids.dtype) == ([vocab_size - 1], dtype)


def test_a_document_too_long_for_a_sequence_stays_one_document(tmp_path):
    lengths = np.array([7, 0, 5, 10, 1, 11])
    make_store(tmp_path, documents := numbered(lengths))
    index = b"".join(megatron.index_bytes(lambda: [lengths], "uint16", longest=5))
    record = unseal((tmp_path / "manifest.json").read_bytes(), "")
    record["shards"][0] |= {"idx_bytes": len(index), "idx_xxh3": digest(index)}
    (tmp_path / "000000-0000.idx").write_bytes(index)
    (tmp_path / "manifest.json").write_bytes(seal(record))
    tokens = Tokens.open(tmp_path)
    assert [ids.tolist() for ids in tokens] == documents
    assert tokens.blocks(34, boundaries=True)[0]["lengths"][:6].tolist() == [7, 5, 10, 1, 11, 0]
    assert np.fromfile(tmp_path / "000000-0000.idx", "<i4", 9, offset=34).tolist() == [5, 2, 5, 5, 5, 1, 5, 5, 1]


def test_an_index_of_real_size_does_not_wrap():
    lengths = np.array([3, 2**32 + 5, 0, 2**31 - 1, 4])
    content = b"".join(megatron.index_bytes(lambda: [lengths[:2], lengths[2:]], "int32"))
    index = megatron.Index(content, "int32", int(lengths.sum()))
    assert index.lengths(0, 5).tolist() == lengths.tolist()
    assert [index.start(document) for document in range(6)] == [0, *lengths.cumsum()]


def test_bad_indices(tmp_path):
    tokens = make_store(tmp_path, numbered([2, 2]))
    assert tokens[np.int32(1)].tolist() == [3, 4]
    for sequence in (tokens, tokens.blocks(2)):
        for index in (2, -3):
            with pytest.raises(IndexError):
                sequence[index]
        with pytest.raises(TypeError):
            sequence[0.5]


def flip(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "opened", [Tokens.open, lambda path: Tokens(Reader(Store(folder_at(path))))], ids=["open", "use"]
)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path / "000000-0000.bin", 4), r"0000.bin is damaged: it has 4 bytes instead of 10"),
        (lambda path: os.truncate(path / "000000-0000.idx", 0), r"0000.idx is damaged: it has 0 bytes"),
        (lambda path: os.remove(path / "000000-0000.bin"), r"0000.bin is damaged: it is missing"),
        (lambda path: flip(path / "000000-0000.idx", 34), r"0000.idx is damaged: its checksum"),
        (lambda path: os.truncate(path / "manifest.json", 100), r"manifest.json is damaged"),
        (lambda path: edit(path, '"tokens": 5', '"tokens": 4'), r"manifest.json is damaged"),
        (lambda path: edit(path, '"version": 3', '"version": 4'), r"format version 4.*upgrade tokenmill"),
        (lambda path: os.remove(path / "manifest.json"), r"is not a token store"),
    ],
)
def test_damage_gets_a_clear_error(tmp_path, damage, message, opened):
    make_store(tmp_path, numbered([2, 3]))
    damage(tmp_path)
    with pytest.raises(TokenmillError, match=message):
        opened(tmp_path)[0]


def edit(store, old, new):
    (store / "manifest.json").write_text((store / "manifest.json").read_text().replace(old, new))


def test_a_reader_notices_that_its_store_was_replaced(tmp_path):
    tokens = make_store(tmp_path, [[1, 2]])
    blocks, pickled = tokens.blocks(2), pickle.dumps(tokens)
    os.utime(tmp_path / "manifest.json")
    assert tokens[0].tolist() == [1, 2]
    make_store(tmp_path, [[3, 4]])
    for read in (lambda: tokens[0], lambda: blocks[0], lambda: pickle.loads(pickled)):
        with pytest.raises(TokenmillError, match="was replaced"):
            read()


def test_reading_needs_few_file_handles_and_no_heavy_library(tmp_path):
    make_store(tmp_path, numbered([3] * 150), limits=PartLimits(1, 1))
    script = """if True:
        import resource, sys, tokenmill
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        tokens = tokenmill.Tokens.open(sys.argv[1])
        kept = [*tokens, *tokens.blocks(5, boundaries=True), *tokens.blocks(6, packing="best-fit")]
        print(len(kept), *{"numba", "torch", "pyarrow", "fsspec", "tokenizers"} & set(sys.modules))
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout.split() == [str(150 + 90 + 75)], done.stderr


def test_a_later_release_may_add_keys_to_the_manifest(tmp_path):
    make_store(tmp_path, [[1, 2], [3]])
    record = unseal((tmp_path / "manifest.json").read_bytes(), "")
    assert record["written_by"] == f"tokenmill {__version__}"
    record["new"] = record["shards"][0]["new"] = 1
    (tmp_path / "manifest.json").write_bytes(seal(record))
    assert [ids.tolist() for ids in Tokens.open(tmp_path)] == [[1, 2], [3]]


def test_a_store_of_format_1_opens(tmp_path):
    """Every release must read these very bytes."""
    manifest = """{
        "format": "tokenmill.tokens", "version": 1, "written_by": "tokenmill 0.1.0", "dtype": "uint16",
        "corpus": "8ab0f3c0f2819eed", "tokenizer": {"tokenizer.json": "1349cde127705c16"},
        "bos": [], "eos": [], "parse_special": false, "vocab_size": 65536, "pad_id": 0,
        "ledger": {"documents": 3, "bytes": 0, "empty": 1, "skipped": 0, "tokens": 3, "special_spellings": 0},
        "shards": [{"name": "000000-0000", "documents": 3, "tokens": 3, "idx_bytes": 90,
                    "bin_xxh3": "c416cfbf9546d233", "idx_xxh3": "d897cb20ce119987"}],
        "xxh3": "28f293b73f7d021d"
    }"""
    index = struct.pack("<9sQBQQ2i2q4q", b"MMIDIDX", 1, 8, 2, 4, *[2, 1], *[0, 4], *[0, 1, 1, 2])
    (tmp_path / "manifest.json").write_text(manifest)
    (tmp_path / "000000-0000.idx").write_bytes(index)
    (tmp_path / "000000-0000.bin").write_bytes(struct.pack("<3H", 1, 2, 3))
    assert [ids.tolist() for ids in Tokens.open(tmp_path)] == [[1, 2], [], [3]]
