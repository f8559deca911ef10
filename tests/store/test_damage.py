"""A flipped bit in any file is found when it is read."""

# ruff: noqa: F811
import os
import random
import shutil
from pathlib import Path

import pytest
from support.chat import CHATML
from support.command import write_jsonl
from support.interrupted import tokenize
from support.stores import make_store, numbered, tokenizer_file  # noqa: F401

from tokenmill import TokenmillError, Tokens
from tokenmill.dataset.tokens import reader_of
from tokenmill.files.folders import folder_at
from tokenmill.store import store as store_module
from tokenmill.store.copy import copy_documents

RELEASED = Path(__file__).parents[1] / "released"


def flip(path, at, *, keep_time=True):
    content, status = bytearray(path.read_bytes()), path.stat()
    content[at] ^= 1 << at % 8
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + (0 if keep_time else 10**11)))


@pytest.mark.parametrize("how", ["local", "remote", "without preadv"])
def test_a_read_fails_just_if_it_touches_the_damaged_page(tmp_path, monkeypatch, how):
    rng, place = random.Random(0), f"memory://{tmp_path.name}" if how == "remote" else tmp_path
    if how == "without preadv":
        monkeypatch.delattr(os, "preadv", raising=False)
    reader, folder = reader_of(make_store(place, numbered([3000, 0, 7001]))), folder_at(place)
    sound = folder.read("000000-0000.bin")
    for at in [0, 4095, 4096, len(sound) - 1, *rng.sample(range(len(sound)), 4)]:
        folder.write("000000-0000.bin", sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        for start, stop in [(0, 2048), (2048, 10_001), *(sorted(rng.sample(range(10_002), 2)) for _ in range(30))]:
            if start // 2048 <= at // 4096 <= (stop - 1) // 2048:
                with pytest.raises(TokenmillError, match=r"0000\.bin is damaged: its checksum is wrong between bytes"):
                    reader.read([(start, stop - start)])
            else:
                assert reader.read([(start, stop - start)]).tolist() == list(range(start + 1, stop + 1))


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("bin", lambda tokens: tokens[0]),
        ("mask", lambda tokens: tokens.blocks(512)[0]),
        ("hash", lambda tokens: list(reader_of(tokens).hashes(9))),
        ("row", lambda tokens: tokens.origin(0)),
        ("parquet", lambda tokens: tokens.origin(0)),
        ("crc", lambda tokens: tokens[0]),
    ],
)
def test_each_column_is_checked(tokenizer_file, tmp_path, suffix, read):
    rows = [{"prompt": "1+1?", "completion": "2", "id": at} for at in range(4)]
    tokenize(rows, tokenizer_file, tmp_path / "out", chat=True, chat_template=CHATML, keep=["id"], where="id != 1")
    read(Tokens.open(tmp_path / "out"))
    flip(tmp_path / f"out/000000-0000.{suffix}", 9)
    for use in (read, lambda tokens: copy_documents(reader_of(tokens), tmp_path / "copy")):
        with pytest.raises(TokenmillError, match=rf"0000\.{suffix} is damaged.*tokenize again with --overwrite"):
            use(Tokens.open(tmp_path / "out"))


@pytest.mark.parametrize("append", [False, True])
def test_reusing_and_appending_find_damage(tokenizer_file, tmp_path, append):
    corpus, out = [write_jsonl(tmp_path / "a.jsonl", ["one", "two"])], tmp_path / "out"
    tokenize(corpus, tokenizer_file, out)
    corpus += [write_jsonl(tmp_path / "b.jsonl", ["three"])] * append
    shutil.copytree(out, tmp_path / "decayed")
    flip(out / "000000-0000.bin", 1, keep_time=False)
    with pytest.raises(TokenmillError, match=r"0000\.bin is damaged"):
        tokenize(corpus, tokenizer_file, out, append=append)
    flip(tmp_path / "decayed/000000-0000.bin", 1)  # Nothing gives this away until it is read.
    with pytest.raises(TokenmillError, match=r"0000\.bin is damaged"):
        tokenize(corpus, tokenizer_file, tmp_path / "decayed", append=append)[0]
    os.utime(corpus[0], (1, 1))
    with pytest.raises(TokenmillError, match=r"0000\.bin is damaged"):
        tokenize(corpus, tokenizer_file, tmp_path / "decayed", append=append)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize(("name", "suffix"), [("0.1/tokens", "bin"), ("0.2/conversations", "mask")])
def test_stores_1_and_2_are_checked_too(tmp_path, monkeypatch, name, suffix, is_large):
    if is_large:
        monkeypatch.setattr(store_module, "STEP", 8)
    used, unused = (shutil.copytree(RELEASED / name, tmp_path / each) for each in "ab")
    Tokens.open(used).blocks(64, last="pad")[0]
    assert bool(list(used.glob("cache/*.crc"))) == is_large
    for folder in (used, unused):
        flip(folder / f"000000-0000.{suffix}", 3)
        with pytest.raises(TokenmillError, match=rf"0000\.{suffix} is damaged: its checksum is wrong"):
            Tokens.open(folder).blocks(64, last="pad")[0]
