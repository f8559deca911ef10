# ruff: noqa: F811
"""Dry runs, against the real runs. A clock that ticks once for each look at it stands in for time."""

import csv
import gzip
import json
import os
import random
from functools import cache
from itertools import count

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support.command import run, summary_of, write_jsonl
from support.s3 import bucket, s3_server  # noqa: F401
from support.stores import EOS, expected_ids, files_in, sample_documents, small_tokenizer, tokenizer_file  # noqa: F401
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import TokenmillError
from tokenmill.execution.resources import Resources
from tokenmill.store import estimating
from tokenmill.text.strings import Strings

SMALL = Resources(1, 1 << 30, batch_bytes=1 << 15)
COUNTS = ("documents", "tokens", "bytes", "empty", "skipped")
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + EOS + "{% endfor %}"


@pytest.fixture(autouse=True)
def ticks(monkeypatch):
    """Sets the looks at the clock that sampling may take: about five for each batch."""

    def allow(looks):
        monkeypatch.setattr(estimating, "perf_counter", count(0, estimating.SECONDS / looks).__next__)

    allow(1e9)
    return allow


@pytest.fixture
def both(tokenizer_file, tmp_path):
    """The summaries of a dry run, and of the real one after it."""

    def tokenize(corpus, **options):
        before = files_in(tmp_path)
        dry = tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", dry_run=True, memory=SMALL, **options)
        assert files_in(tmp_path) == before and (tmp_path / "out").exists() == ("out/manifest.json" in before)
        json.dumps(dry, allow_nan=False)
        return dry, tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", **options).summary

    return tokenize


@cache
def skewed_documents():
    """4 MB: short code, then long code, then short Chinese, which has far more tokens for each byte."""
    rng, code = random.Random(0), "".join(stdlib_documents(1_000_000))
    sizes = [rng.randrange(600) for _ in range(5000)] + [rng.randrange(100_000) for _ in range(30)]
    documents = [code[(start := rng.randrange(900_000)) : start + size] for size in sizes]
    return documents + ["".join(chr(rng.randrange(0x4E00, 0x5E00)) for _ in range(300)) for _ in range(1000)]


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write(form, folder, documents):
    folder.mkdir(exist_ok=True)
    rows = [{"id": at, "text": text} for at, text in enumerate(documents)]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
    path, table = folder / f"rows.{form}", pa.Table.from_pylist(rows)
    if form in ("table", "list"):
        return table if form == "table" else documents
    if form == "parquet":
        pq.write_table(table, path, row_group_size=20)
    elif form == "arrow":
        with pa.ipc.new_stream(path, table.schema) as stream:
            stream.write_table(table, 20)
    elif form == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(documents)])
    elif form in ("gz", "zst", "texts"):
        step, each = 20 if form == "gz" else 50, lines.splitlines(keepends=True)
        for first in range(0, len(documents), step):
            some = b"".join(each[first : first + step])
            packed = gzip.compress(some, 1) if form == "gz" else zstandard.compress(some, 1) if form == "zst" else some
            (folder / f"{first:05}.{'txt' if form == 'texts' else f'jsonl.{form}'}").write_bytes(packed)
        return folder
    elif form == "remote":
        fsspec.filesystem("memory").pipe(name := f"/{folder.parent.name}/rows.jsonl", lines)
        return f"memory://{name}"
    else:
        path.write_bytes(json.dumps(rows).encode() if form == "json" else lines)
    return path


@pytest.mark.parametrize(
    "form", ["jsonl", "json", "csv", "parquet", "arrow", "gz", "zst", "texts", "remote", "table", "list"]
)
def test_a_small_corpus_is_counted_exactly(both, tmp_path, form):
    documents = sample_documents(200)
    dry, real = both(write(form, tmp_path / "corpus", documents))
    assert [dry[name] for name in COUNTS] == [real[name] for name in COUNTS]
    assert (dry["margin"], dry["at_least"], dry["action"]) == (0, False, "write")
    assert dry["read_share"] == pytest.approx(1)
    assert dry["disk_bytes"] == pytest.approx(size_of(tmp_path / "out"), rel=0.05)
    if form != "texts":
        first = next(filter(None, expected_ids(documents)))
        assert (dry["first_document"]["ids"], dry["first_document"]["tokens"]) == (first[:100], len(first))


@pytest.mark.parametrize("form", ["jsonl", "parquet", "zst", "remote", "table"])
def test_a_sample_of_a_skewed_corpus_is_within_its_margin(both, tmp_path, ticks, form):
    ticks(350)
    dry, real = both(write(form, tmp_path / "corpus", skewed_documents()))
    assert 0.1 < dry["read_share"] < 0.8
    assert abs(dry["tokens"] / real["tokens"] - 1) < min(dry["margin"], 0.08)
    assert dry["margin"] < 0.25
    assert dry["documents"] == pytest.approx(real["documents"], rel=0.2)


@pytest.mark.parametrize("place", [0, 1000, 2000, 3000])
def test_one_giant_document_is_neither_counted_twice_nor_overlooked(both, tmp_path, ticks, place):
    documents = skewed_documents()[:5000]
    documents.insert(place, "".join(skewed_documents()[-1000:]))
    ticks(250)
    dry, real = both(write("jsonl", tmp_path / "corpus", documents))
    assert dry["read_share"] < 0.9 and dry["bytes"] == pytest.approx(real["bytes"], rel=0.05)
    assert dry["margin"] is None or abs(dry["tokens"] / real["tokens"] - 1) < dry["margin"]


def test_object_storage_is_sampled_and_not_written_to(tokenizer_file, tmp_path, ticks, bucket):
    system, documents = fsspec.filesystem("s3"), skewed_documents()[:5000]
    system.put(str(write("parquet", tmp_path / "corpus", documents)), f"{bucket}/rows.parquet")
    ticks(200)
    dry = tokenmill.tokenize(f"{bucket}/rows.parquet", tokenizer_file, f"{bucket}/out", dry_run=True, memory=SMALL)
    assert dry["read_share"] < 0.9 and dry["free_bytes"] is None and len(system.find(bucket)) == 1
    assert dry["tokens"] == pytest.approx(sum(map(len, expected_ids(documents))), rel=0.05)


def test_a_file_that_cannot_be_entered_is_judged_by_its_start_and_says_so(both, tmp_path, ticks, capsys):
    documents = random.Random(0).sample(skewed_documents()[:5000] * 6, 30_000)
    rows = write_jsonl(tmp_path / "plain", documents)
    (corpus := tmp_path / "rows.jsonl.zst").write_bytes(zstandard.compress(rows.read_bytes(), -5))
    ticks(700)
    dry, real = both(corpus)
    assert 0.2 < dry["assumed_share"] == pytest.approx(1 - dry["read_share"])
    assert dry["tokens"] == pytest.approx(real["tokens"], rel=0.05)
    assert "if files go on as they begin" in capsys.readouterr().err


def test_a_file_that_is_too_slow_for_a_fair_sample_gets_a_wide_margin(both, tmp_path, ticks):
    corpus = write("csv", tmp_path / "corpus", skewed_documents()[:5000])
    ticks(1)
    dry, real = both(corpus)
    assert not dry["at_least"] and abs(dry["tokens"] / real["tokens"] - 1) < 0.9 < dry["margin"]


def test_a_long_list_is_judged_by_its_start(both, ticks):
    ticks(100)
    dry, real = both(skewed_documents()[:5000])
    assert dry["documents"] == 5000 and dry["assumed_share"] > 0.2
    assert dry["tokens"] == pytest.approx(real["tokens"], rel=0.1)


def test_a_condition_and_kept_columns_are_estimated(both, tmp_path, ticks):
    ticks(300)
    dry, real = both(write("jsonl", tmp_path / "corpus", skewed_documents()[:5000] * 3), where="id % 4 = 1", keep="id")
    assert dry["read_share"] < 0.6 and dry["first_document"]["columns"] == {"id": 1}
    assert [dry[name] / real[name] for name in ("tokens", "documents", "filtered")] == pytest.approx([1] * 3, rel=0.06)


def test_a_rare_condition_gives_no_margin(both, tmp_path, ticks, capsys):
    ticks(100)
    dry, _ = both(write("jsonl", tmp_path / "corpus", skewed_documents()), where="id = 4000")
    assert dry["margin"] is None and "may be far off" in capsys.readouterr().err


@pytest.mark.parametrize(("rows", "looks"), [(20, 1e9), (4000, 400)])
def test_conversations_are_estimated_and_shown_with_their_targets(both, tmp_path, ticks, rows, looks):
    texts = ["Why?", *skewed_documents()[1:rows]]
    turns = ([{"role": "user", "content": text}, {"role": "assistant", "content": text[:99] + "."}] for text in texts)
    (corpus := tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    ticks(looks)
    dry, real = both(corpus, chat=True, chat_template=TEMPLATE)
    assert dry["first_document"]["text"] == f"user: Why?{EOS}assistant: ⟦Why?.{EOS}⟧"
    assert (dry["margin"] == 0) == (rows == 20)
    for name in ("tokens", "target_tokens", "documents"):
        assert dry[name] == pytest.approx(real[name], rel=0.08 if dry["margin"] else 0)


def test_a_store_that_is_there_is_reused_appended_to_or_refused(both, tmp_path):
    first, second = (write_jsonl(tmp_path / f"{name}.jsonl", sample_documents(name)) for name in (70, 90))
    fresh, before = both(first)
    assert [(dry := both(first)[0])["action"], dry["tokens"]] == ["reuse", before["tokens"]]
    assert dry.keys() >= fresh.keys() and dry["disk_bytes"] == pytest.approx(fresh["disk_bytes"], rel=0.05)
    with pytest.raises(TokenmillError, match="holds a token store") as error:
        both([first, second])
    assert "dry_run=True" in str(error.traceback[1].statement)
    dry, real = both([first, second], append=True)
    assert (dry["action"], dry["stored"]["tokens"], dry["tokens"]) == ("append", before["tokens"], real["tokens"])
    assert dry["disk_bytes"] == pytest.approx(size_of(tmp_path / "out"), rel=0.05)
    dry, real = both(second, overwrite=True)
    assert (dry["action"], dry["tokens"]) == ("overwrite", real["tokens"])


def test_a_stopped_run_is_resumed_or_refused(tokenizer_file, tmp_path):
    corpus, out = write_jsonl(tmp_path / "rows.jsonl", sample_documents()), tmp_path / "out"
    with corpus.open("a") as file:
        file.write("{broken\n")
    small = Resources(1, 1 << 30, batch_bytes=2000, shard_bytes=5000)
    with pytest.raises(TokenmillError, match="line 71"):
        tokenmill.tokenize(corpus, tokenizer_file, out, memory=small)
    before = files_in(out)
    with pytest.raises(TokenmillError, match="holds an unfinished token store"):
        tokenmill.tokenize(corpus, tokenizer_file, out, memory=small, eos=False, dry_run=True)
    with pytest.raises(TokenmillError, match="line 71"):
        tokenmill.tokenize(corpus, tokenizer_file, out, memory=small, dry_run=True)
    assert files_in(out) == before


@pytest.mark.parametrize(
    ("rows", "out", "options"),
    [
        ('{"a": "x", "b": "y"}', "out", {}),
        ('{"text": "x"}', "out", {"keep": "url"}),
        ('{"text": "x"}', "out", {"where": "text = 'y'"}),
        ('{"text": "x"}', "out", {"eos": "<end>"}),
        ('{"text": "x"}', "out", {"chat": True}),
        ('{"text": "x"}', ".", {}),
        ('{"text": ""}', "out", {}),
        ('{"text": "x"}\n{"text": 5}', "out", {}),
    ],
)
def test_it_fails_as_the_job_would(tokenizer_file, tmp_path, rows, out, options):
    (corpus := tmp_path / "rows.jsonl").write_text(rows)
    with pytest.raises(TokenmillError) as dry:
        tokenmill.tokenize(corpus, tokenizer_file, tmp_path / out, dry_run=True, **options)
    assert os.listdir(tmp_path) == ["rows.jsonl"]
    with pytest.raises(TokenmillError) as real:
        tokenmill.tokenize(corpus, tokenizer_file, tmp_path / out, **options)
    assert str(dry.value) == str(real.value)


def test_an_output_below_a_file_is_refused(tokenizer_file):
    with pytest.raises(TokenmillError, match="is not a folder"):
        tokenmill.tokenize(["text"], tokenizer_file, tokenizer_file / "out", dry_run=True)


def test_an_iterator_is_refused_untouched(tokenizer_file, tmp_path):
    rows = iter(["a", "b"])
    with pytest.raises(TokenmillError, match="can be read only once"):
        tokenmill.tokenize(rows, tokenizer_file, tmp_path / "out", dry_run=True)
    assert list(rows) == ["a", "b"]


def test_an_endless_input_gives_a_lower_bound(tokenizer_file, tmp_path, ticks, capsys):
    class Endless:
        def __iter__(self):
            return (f"row {number}" for number in count())

    ticks(50)
    dry = tokenmill.tokenize(Endless(), tokenizer_file, tmp_path / "out", dry_run=True, memory=SMALL)
    assert dry["at_least"] and dry["margin"] is None and dry["documents"] > 1000
    assert "too low" in capsys.readouterr().err


@pytest.mark.parametrize("column", ["text", "content", "body"])
@pytest.mark.parametrize("form", ["jsonl", "jsonl.gz", "parquet", "csv", "table", "rows"])
def test_the_column_is_named_though_no_file_is_read_to_its_end(tokenizer_file, tmp_path, ticks, form, column):
    rows = [{"id": at, column: text} for at, text in enumerate(skewed_documents()[:3000])]
    corpus = {"table": pa.Table.from_pylist(rows), "rows": rows}.get(form, tmp_path / f"rows.{form}")
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), corpus)
    elif form == "csv":
        with corpus.open("w", newline="", encoding="utf-16") as file:
            csv.writer(file).writerows([("id", column), *(row.values() for row in rows)])
    elif form.startswith("jsonl"):
        lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
        corpus.write_bytes(gzip.compress(lines, 1) if form.endswith("gz") else lines)
    ticks(5)
    dry = tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", dry_run=True, memory=SMALL)
    assert dry["column"] == column and dry["read_share"] != 1


def test_the_command_names_the_files_the_column_and_the_first_document(tokenizer_file, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    (folder / "a.jsonl").write_text('{"body": ""}\n{"body": "caf\\u00e9\\u001b[2J"}\n')
    (folder / "README.md").write_text("About these files.")
    arguments = "tokenize", folder, "--tokenizer", tokenizer_file, "-o", tmp_path / "out", "--dry-run"
    dry = summary_of(*arguments)
    assert (dry["files"], dry["left_out"], dry["column"]) == ([str(folder / "a.jsonl")], ["corpus/README.md"], "body")
    assert dry["first_document"]["text"] == f"café\x1b[2J{EOS}"
    piped = run(*arguments[:1], "-", *arguments[2:], input=(folder / "a.jsonl").read_text())
    assert f"café\\x1b[2J{EOS}" in piped.stdout and not (tmp_path / "out").exists()


def test_windows_are_whole_characters_of_single_documents():
    for seed in range(30):
        documents = ["é" * 40, *messy_documents(seed, 20)]
        strings = Strings.of(documents)
        excerpts = estimating.cut_windows(strings, windows := strings.size // 50, 16)
        assert all(excerpt and any(excerpt in text for text in documents) for excerpt in excerpts.to_list())
        assert abs(excerpts.size - 16 * windows) <= 3 * windows
