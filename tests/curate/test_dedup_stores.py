# ruff: noqa: F811
"""`dedup` on tokenized text: the command, saved results, kept signatures, conversations and clusters."""

import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tokenizers
from support.chat import CHATML, exchange, say, trl_templates
from support.cluster import cluster  # noqa: F401
from support.command import run, summary_of, write_jsonl
from support.duplicates import rows_of, similarity
from support.s3 import bucket, s3_server  # noqa: F401
from support.stores import PartLimits, make_store, small_tokenizer

import tokenmill
from tokenmill import TokenmillError, Tokens
from tokenmill.curate import signatures
from tokenmill.curate.scan import scan
from tokenmill.dataset.tokens import reader_of
from tokenmill.execution.resources import Resources, RunOptions
from tokenmill.files.local import cache_folder
from tokenmill.store import store

RELEASED = Path(__file__).parents[1] / "released"
SMALL = Resources(2, 2 << 30, batch_bytes=4000, part_tokens=4000)


def page(seed, letters="abcdefghij  ", size=300):
    return "".join(random.Random(seed).choices(letters, k=size))


UNSPACED = page(0, [chr(0x4E00 + at) for at in range(500)])
TEXTS = [*map(page, range(40)), page(3), page(5) + "!", UNSPACED, UNSPACED[:150] + UNSPACED[151:], "a", "b", "a"]
REMOVED = [(40, "exact", 3), (41, "near", 5), (43, "near", 42), (46, "exact", 44)]


def tokenize(corpus, out, **options):
    return tokenmill.tokenize(corpus, small_tokenizer(), out, memory=SMALL, quiet=True, **options)


def pairs(clean):
    return [row[:3] for row in rows_of(clean)]


@pytest.fixture
def signed(monkeypatch):
    """The number of documents in each batch whose signatures were computed."""
    counts, sign = [], signatures._sign_batch
    monkeypatch.setattr(
        signatures, "_sign_batch", lambda content, batch: counts.append(len(batch)) or sign(content, batch)
    )
    return counts


def test_bos_and_eos_do_not_count(tmp_path):
    plain, framed = tokenize(TEXTS, tmp_path / "a", eos=False), tokenize(TEXTS, tmp_path / "b", bos="<eos>")
    assert rows_of(tokenmill.dedup(framed, near=0.8))[1] == (
        41,
        "near",
        5,
        similarity(*(plain[at].tolist() for at in (5, 41))),
    )
    both = tokenmill.dedup({"plain": plain, "framed": framed}, near=0.8)
    assert (pairs(both["plain"]), len(both["framed"])) == (REMOVED, 0)


def test_texts_that_a_tokenizer_makes_equal_are_not_exact_duplicates(tmp_path):
    lossy = tokenizers.Tokenizer.from_str(small_tokenizer().to_str())
    lossy.normalizer = tokenizers.normalizers.Lowercase()
    tokens = tokenmill.tokenize(["One", "one", "One"], lossy, tmp_path)
    assert pairs(tokenmill.dedup(tokens)) == [(2, "exact", 0)]


@pytest.mark.parametrize("is_copy", [False, True])
def test_unknown_tokens_make_no_texts_similar(tmp_path, is_copy):
    words = [f"w{at}" for at in range(1000)]
    lossy = tokenizers.Tokenizer(tokenizers.models.WordLevel({at: i for i, at in enumerate([*words, "?"])}, "?"))
    lossy.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    whole, header = " ".join(words), " ".join(words[:80])
    texts = [f"{whole} 甲", f"{whole} 乙", "😀", "😁", "😀", f"{header}{' 甲' * 40}", f"{header}{' 乙' * 40}"]
    tokens = tokenmill.tokenize(texts, lossy, tmp_path / "a", eos=False)
    tokens = tokens.save(tmp_path / "b", copy=True) if is_copy else tokens
    assert rows_of(tokenmill.dedup(tokens, near=0.8)) == [(1, "near", 0, 996 / 998), (4, "exact", 2, 1.0)]


def test_the_command(tmp_path):
    for name, texts in {"books": TEXTS[:9], "web": TEXTS}.items():
        write_jsonl(tmp_path / f"{name}\x1b[2J.jsonl", texts)
        tokenize(tmp_path / f"{name}\x1b[2J.jsonl", tmp_path / name)
    said = run("dedup", "web", "--near", "0.8", "-o", "clean", cwd=tmp_path).stderr
    assert "removed 4 of 47 documents (2 exact, 2 near)" in said
    assert f"document 40 (row 40 of {tmp_path}/web\\x1b[2J.jsonl) matches document 3 (row 3 of" in said
    assert "\x1b" not in said
    assert "over half" not in said
    clean = Tokens.open(tmp_path / "clean")
    assert (pairs(clean), clean.summary["near"]) == (REMOVED, 0.8)
    assert pq.read_table(tmp_path / "clean/removed.parquet") == clean.removed()
    assert "already holds a view" in run("dedup", "web", "-o", "clean", cwd=tmp_path, status=1).stderr
    sources = summary_of("dedup", "books/", "web", "-o", "both", cwd=tmp_path)["sources"]
    assert {name: each["removed"]["documents"] for name, each in sources.items()} == {"books": 0, "web": 11}
    assert Tokens.open(tmp_path / "both/books").removed().schema == clean.removed().schema
    assert "two stores are named 'web'" in run("dedup", "web", "both/web", "-o", "x", cwd=tmp_path, status=2).stderr


def test_a_saved_view_guards_its_removals(tmp_path):
    clean = tokenmill.dedup(tokens := tokenize(TEXTS, tmp_path / "tokens"))
    saved = clean.save(tmp_path / "view")
    for same in (pickle.loads(pickle.dumps(clean)), pickle.loads(pickle.dumps(saved)), saved.save(tmp_path / "again")):
        assert same.removed() == clean.removed()
    (tmp_path / "view/view.json").unlink()  # As a kill leaves it.
    clean.save(tmp_path / "view")
    tokenmill.dedup(tokens, near=0.8).save(tmp_path / "view", overwrite=True)
    with pytest.raises(TokenmillError, match=r"removed\.parquet is missing, damaged or replaced"):
        saved.removed()
    tokens[:3].save(tmp_path / "view", overwrite=True)
    clean.save(tmp_path / "copy", copy=True)
    assert [path.parent.name for path in tmp_path.glob("*/removed.parquet")] == ["again"]


def test_signatures_serve_another_threshold_a_view_and_an_append(tmp_path, signed):
    write_jsonl(tmp_path / "a.jsonl", TEXTS[:41])
    write_jsonl(tmp_path / "b.jsonl", TEXTS[41:])
    tokens = tokenize(tmp_path / "a.jsonl", tmp_path / "tokens")
    tokenmill.dedup(tokens[:2], near=0.8)
    assert sum(signed) == 2
    for source, near in ((tokens, 0.8), (tokens, 0.6), (tokens.shuffle(), 0.8), (tokens[5:7], 0.8)):
        tokenmill.dedup(source, near=near)
    assert sum(signed) == 2 + 41
    grown = tokenize(str(tmp_path / "*.jsonl"), tmp_path / "tokens", append=True)
    assert pairs(tokenmill.dedup(grown, near=0.8)) == REMOVED
    assert sum(signed) == 2 + len(TEXTS)
    for path in (tmp_path / "tokens/cache").glob("*.minhash"):
        path.write_bytes(np.random.default_rng(0).bytes(path.stat().st_size))
    assert pairs(tokenmill.dedup(grown, near=0.8)) == REMOVED


@pytest.mark.parametrize("kind", ["read-only", "remote"])
def test_signatures_of_a_store_that_cannot_take_them(tmp_path, monkeypatch, signed, kind, request):
    monkeypatch.setattr(store, "cache_folder", lambda: tmp_path / "cache")
    place = f"{request.getfixturevalue('bucket')}/tokens" if kind == "remote" else tmp_path / "tokens"
    tokens = tokenize(TEXTS, place)
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert pairs(tokenmill.dedup(tokens, near=0.7)) == pairs(clean := tokenmill.dedup(place, near=0.8)) == REMOVED
    assert sum(signed) == len(TEXTS)
    assert {path.parent for path in tmp_path.rglob("*.minhash")} == {tmp_path / "cache/stores"}
    assert pairs(clean.save(f"{place}-clean")) == REMOVED


def test_a_stopped_job_keeps_the_signatures_that_it_finished(tmp_path, monkeypatch, signed):
    tokens = make_store(tmp_path, [[1, 2, 3, 4, at // 2] for at in range(100)], limits=PartLimits(1000, 10))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        sign = signatures._sign_batch
        patch.setattr(signatures, "_sign_batch", lambda own, batch: sign(own, batch) if batch.first < 70 else 1 / 0)
        tokenmill.dedup(tokens, near=0.8, threads=1)
    assert len(tokenmill.dedup(tokens, near=0.8)) == 50
    assert sum(signed) == 100


def test_a_scan_goes_on_from_its_checkpoint_under_another_budget(tmp_path):
    documents, calls = reader_of(make_store(tmp_path, [[at] * (at % 90) for at in range(300)])), []

    def start(batch_bytes, **options):
        def work(batch):
            calls.append(batch.first)
            return batch.read()

        running = RunOptions(Resources(1, 1 << 30, batch_bytes=batch_bytes))
        return scan(documents, work, np.uint32, running, "testing", str(tmp_path), **options)

    before, stopped = set((cache_folder() / "scans").glob("*")), start(2000)
    assert all(len(next(stopped)) for _ in range(9))
    stopped.close()
    (path,) = (
        at
        for at in set((cache_folder() / "scans").glob("*")) - before
        if at.suffix != ".lock" and b"\x09\0\0\0" * 9 in at.read_bytes()
    )
    path.write_bytes(path.read_bytes()[:-1])
    ninth, calls[:] = calls[8], []
    assert np.concatenate(list(start(5000))).tolist() == [at for at in range(300) for _ in range(at % 90)]
    assert calls[0] == ninth
    assert len(list(start(2000, until=len))) == 1
    assert not path.exists()


def test_on_a_cluster(tmp_path, cluster):
    tokens = tokenize(TEXTS, tmp_path / "tokens")
    assert pairs(tokenmill.dedup(tokens[:], near=0.8, cluster=cluster)) == REMOVED
    assert any(cluster.run(lambda: "tokenmill.curate.signatures" in __import__("sys").modules).values())
    unhashed = make_store(tmp_path / "unhashed", [[1], [2], [3], [1]])[::-1]
    assert pairs(tokenmill.dedup(unhashed, cluster=cluster.scheduler.address, memory=SMALL)) == [(3, "exact", 0)]


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["long", "llama3_1", "qwen3"])
def test_what_a_chat_template_adds_does_not_count(tmp_path, name):
    template = page(99, size=3000) + "{{ strftime_now('%Y') }}\n" + CHATML if name == "long" else trl_templates()[name]
    tokenizer = tokenizers.Tokenizer.from_str(small_tokenizer().to_str())
    tokenizer.add_special_tokens(
        ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"]
    )
    rows = [exchange(f"{at}+{at}", str(2 * at)) for at in range(20)] + [exchange(page(1), page(2), "more", page(3))]
    rows += [
        rows[4],
        exchange(page(1), page(2), "less", page(3)),
        {"messages": [say("system", "4+4"), *rows[5]["messages"]]},
    ]
    options = {"chat": True, "chat_template": template.replace("bos_token", "'<eos>'")}
    tokens = tokenmill.tokenize(rows, tokenizer, tmp_path / "a", **options)
    assert similarity(tokens[1].tolist(), tokens[2].tolist()) > 0.4
    assert pairs(tokenmill.dedup(tokens, near=0.5)) == [(21, "exact", 4), (22, "near", 20)]
    if name == "long":
        older = tokenmill.tokenize(rows, tokenizer, tmp_path / "b", template_args={"date": "1999-01-01"}, **options)
        assert len(tokenmill.dedup({"new": tokens, "old": older})["old"]) == 0


def test_what_was_released_opens_and_its_signatures_serve(tmp_path, signed):
    folder = shutil.copytree(RELEASED / "0.4/dedup", tmp_path / "copy")
    assert rows_of(Tokens.open(folder / "clean")) == [(1, "near", 0, 15 / 16), (3, "exact", 2, 1.0)]
    assert tokenmill.dedup(folder / "tokens", near=0.8).removed() == Tokens.open(folder / "clean").removed()
    assert not signed
    (kept,) = (folder / "tokens/cache").glob("*.minhash")
    content = kept.read_bytes()
    kept.unlink()
    tokenmill.dedup(folder / "tokens", near=0.8)
    assert kept.read_bytes() == content


@pytest.mark.parametrize("name", ["0.1/tokens", "0.2/conversations", "0.3/conversations", "0.3/view"])
def test_stores_of_earlier_releases(tmp_path, name):
    tokens = Tokens.open(shutil.copytree(RELEASED, tmp_path / "copy") / name)
    both = tokenmill.dedup({"one": tokens, "again": tokens}, near=0.8)
    assert (len(both["one"]), len(both["again"])) == (len({ids.tobytes() for ids in tokens}), 0)
