# ruff: noqa: F811
import gzip
import json
import os
import pickle
import signal
import struct
from itertools import count

import numpy as np
import pytest
from support.chat import CHATML
from support.command import run
from support.interrupted import SMALL, at_call, tokenize
from support.stores import files_in, make_store, numbered, tokenizer_file  # noqa: F401

import tokenmill
from tokenmill import TokenmillError, Tokens
from tokenmill.api.tokenize import import_files
from tokenmill.dataset.tokens import reader_of
from tokenmill.store import importing
from tokenmill.store.copy import copy_documents


def listed(tokens):
    return [ids.tolist() for ids in tokens]


@pytest.mark.parametrize("chat", [False, True])
def test_a_copy_has_every_column_and_no_trace_of_the_others(tokenizer_file, tmp_path, chat):
    for name, size in (("a", 50), ("secret", 3), ("z", 5)):
        rows = [
            {"text": f"{name} " * at, "prompt": name, "completion": "x" * (at + 1), "id": f"{name}{at}"}
            for at in range(size)
        ]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"chat": True, "chat_template": CHATML} if chat else {}
    whole = tokenize(sorted(tmp_path.glob("*.jsonl")), tokenizer_file, tmp_path / "all", keep=["id"], **options)
    view = whole[np.array([54, *range(48, 0, -1), 0, 54])]
    view.blocks(64, packing="best-fit")
    copy_documents(reader_of(view), tmp_path / "copy", resources=SMALL)
    copy = Tokens.open(tmp_path / "copy")
    assert listed(copy) == listed(view)
    assert list(map(copy.origin, range(51))) == list(map(view.origin, range(51)))
    assert copy.table() == view.table()
    assert np.array_equal(*(next(reader_of(each).hashes(99)) for each in (copy, view)))
    assert np.array_equal(*(each.blocks(999, packing="concat")[0]["labels"] for each in (copy, view)))
    manifest = json.loads((tmp_path / "copy/manifest.json").read_text())
    assert manifest["ledger"].keys() <= {"documents", "empty", "tokens", "target_tokens"}
    assert (manifest["corpus"], copy.summary["documents"], copy.summary["tokens"]) == (None, 51, view.lengths.sum())
    inputs = json.loads(gzip.decompress(next(tmp_path.glob("copy/inputs-*")).read_bytes()))
    assert (inputs["relative"], inputs["rows"], inputs["size"]) == (["../z.jsonl", "../a.jsonl"], [2, 49], [None, None])
    with pytest.raises(TokenmillError, match="was copied from another, not tokenized here"):
        tokenize(tmp_path / "a.jsonl", tokenizer_file, tmp_path / "copy", append=True, **options)
    with pytest.raises(TokenmillError, match="already holds a token store; use --overwrite"):
        copy_documents(reader_of(view), tmp_path / "copy")
    with pytest.raises(TokenmillError, match="is the store that is being copied"):
        copy_documents(reader_of(view), tmp_path / "all", overwrite=True)


def test_a_killed_copy_is_whole_or_does_not_open(tmp_path):
    source = reader_of(make_store(tmp_path / "source", new := numbered([3, 0, 5])))
    copy_documents(source, tmp_path / "unbroken")
    found = []
    for point in count():
        make_store(folder := tmp_path / str(point), old := [[7]])
        if not os.fork():
            at_call(point, [(os, "replace")], lambda: os.kill(os.getpid(), signal.SIGKILL))
            try:
                copy_documents(source, folder, overwrite=True)
            finally:
                os._exit(0)
        if not os.wait()[1]:
            break
        try:
            found.append(listed(Tokens.open(folder)))
        except TokenmillError as error:
            assert "unfinished" in str(error)
        copy_documents(source, folder, overwrite=(folder / "manifest.json").exists())
        assert files_in(folder) == files_in(tmp_path / "unbroken")
    assert old in found and all(each in (old, new) for each in found)


def build(prefix, documents, dtype=np.uint16, **options):
    """With Megatron's own builder. Each document is a list of sequences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, **options)
    for sequences in documents:
        modes = [0] * len(sequences) if options else None
        builder.add_document(np.array([at for each in sequences for at in each]), list(map(len, sequences)), modes)
    builder.finalize(f"{prefix}.idx")
    return prefix


DOCUMENTS = [[[5, 6], [7, 0]], [], [[9] * 3000, [], [8, 0]], [[]], [[0]], [[1, 2, 3, 0]], []]
FLAT = [[at for each in sequences for at in each] for sequences in DOCUMENTS]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "cache_folder", lambda: tmp_path / "cache")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_files_are_read_in_place(tokenizer_file, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(importing, "RUN", 2)
    monkeypatch.setattr(importing, "STEP", 1000)
    (tmp_path / "data").mkdir()
    prefixes = [
        build(tmp_path / "data/a", DOCUMENTS, dtype),
        build(tmp_path / "data/b", [[]]),
        build(tmp_path / "data/c", [[[499, 0]]]),
    ]
    before, expected = files_in(tmp_path / "data"), [*FLAT, [], [499, 0]]
    tokens = pickle.loads(pickle.dumps(Tokens.from_megatron(*prefixes, tokenizer=tokenizer_file)))
    assert (listed(tokens), files_in(tmp_path / "data")) == (expected, before)
    assert {name: tokens.summary[name] for name in ("bos", "eos", "empty")} == {"bos": [], "eos": [0], "empty": 4}
    assert tokens.origin(8) == {"file": f"{prefixes[2]}.bin", "row": 0}
    assert tokens.blocks(4000, last="pad", boundaries=True)[0]["lengths"][:6].tolist() == [4, 3002, 1, 4, 2, 0]
    monkeypatch.setattr("tokenmill.store.saved_view.cache_folder", importing.cache_folder)
    with pytest.raises(tokenmill.TokenmillError, match="recorded only in the cache"):
        tokens[::-1].save(tmp_path / "view")
    tokens[::-1].save(tmp_path / "copy", copy=True)
    assert listed(Tokens.open(tmp_path / "copy")) == expected[::-1]
    tokenmill.export(tokens, to="megatron", output=tmp_path / "out")
    assert np.fromfile(tmp_path / "out/data_text_document.bin", np.uint16).tolist() == sum(expected, [])  # noqa: RUF017


@pytest.mark.filterwarnings("ignore")
def test_an_import_moves_with_its_files_and_notices_a_change(tokenizer_file, tmp_path):
    (tmp_path / "here").mkdir()
    prefix = build(tmp_path / "here/web", [*DOCUMENTS, [[4, 4]]], np.int32)
    said = run("import", f"{prefix}.bin", "--tokenizer", tokenizer_file, "-o", tmp_path / "here/store").stderr
    assert "3,013 tokens of 8 documents" in said and "none is taken for EOS" in said
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert listed(Tokens.open(moved / "store")) == [*FLAT, [4, 4]]
    with pytest.raises(TokenmillError, match="already holds a token store"):
        import_files([build(tmp_path / "other", [[[1]]])], tokenizer_file, moved / "store")
    (moved / "web.bin").write_bytes((moved / "web.bin").read_bytes().replace(b"\5", b"\6"))
    with pytest.raises(TokenmillError, match=r"there/web.bin is damaged.*import again with --overwrite"):
        Tokens.open(moved / "store")[0]
    assert import_files([moved / "web"], tokenizer_file, moved / "store", overwrite=True)[0].tolist() == [6, 6, 7, 0]


def patch(path, at, content):
    old = path.read_bytes()
    path.write_bytes(old[:at] + content + old[at + len(content) :])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda at: build(at, [[[1]], [], [[2], [500]]]),
            r"id 500 in document 2, which is not among the tokenizer's 500",
        ),
        (lambda at: build(at, [[[-1]]], np.int32), "id -1 in document 0"),
        (lambda at: build(at, [[[1]]], np.float32), "type code 7"),
        (lambda at: build(at, [[[1]]], multimodal=True), "multimodal"),
        (lambda at: build(at, [[]]), "holds no tokens"),
        (lambda at: os.remove(f"{at}.idx"), r"there is no .*x.idx"),
        (lambda at: os.truncate(f"{at}.idx", 5), "not a Megatron index"),
        (lambda at: os.truncate(f"{at}.idx", 50), "where its header calls for 82"),
        (lambda at: os.truncate(f"{at}.bin", 2), "describes 6 bytes of ids, but the .bin file has 2"),
        (lambda at: patch(at.with_suffix(".idx"), 50, struct.pack("<q", 2)), "do not lie end to end"),
        (lambda at: patch(at.with_suffix(".idx"), 66, struct.pack("<q", 3)), "out of order"),
        (lambda at: patch(at.with_suffix(".idx"), 74, struct.pack("<q", 1)), "belong to no document"),
    ],
)
def test_what_cannot_be_imported_is_refused(tokenizer_file, tmp_path, spoil, message):
    spoil(prefix := build(tmp_path / "x", [[[1, 2]], [[3]]]))
    with pytest.raises(TokenmillError, match=message):
        import_files([prefix], tokenizer_file, tmp_path / "out")
    assert not files_in(tmp_path / "out")
