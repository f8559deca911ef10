"""Kept values stay as they were, and mean the same to `--where`, views, copies and exports."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.stores import tokenizer_file  # noqa: F401
from support.views import write_rows

import tokenmill
from tokenmill import Corpus, TokenmillError, Tokens
from tokenmill.text.statistics import Statistics

CELLS = """text,score,zip,country,ok,id
a,10.0,12345,NA,True,1234567890123456789
b,2.50,00501,1,False,1234567890123456788
c,NA,501,DE,NA,7
d,3,,None,true,8
"""


@pytest.fixture
def store(tmp_path, tokenizer_file):  # noqa: F811
    def make(*sources, name="tokens", **options):
        return tokenmill.tokenize(Corpus(*sources), tokenizer_file, tmp_path / name, overwrite=True, **options)

    return make


def rows_of(tokens):
    return tokens.table()["source_row"].to_pylist()


def test_conditions_and_sorting_read_cells_as_numbers(tmp_path, store):
    (path := tmp_path / "a.csv").write_text(CELLS)
    whole = store(path, name="whole", keep="score,zip,country,ok,id")
    assert whole.table()["score"].to_pylist() == ["10.0", "2.50", "NA", "3"]
    for condition, rows in {
        "score >= 3": [0, 3],
        "score in (3, 2.5)": [1, 3],
        "round(coalesce(score, 0)) * 2 between 0 and 6": [1, 2, 3],
        "score < zip": [0, 1],
        "zip > 500 and zip like '00%'": [1],
        "zip = '501'": [2],
        "country = 'NA' or country = lower('1')": [0, 1],
        "ok": [0, 3],
        "not ok": [1],
        "id = 1234567890123456788": [1],
    }.items():
        assert rows_of(whole.where(condition)) == rows_of(store(path, where=condition)) == rows, condition
    assert rows_of(whole.sort("score")) == [1, 3, 0, 2]
    assert rows_of(whole.sort("country")) == [1, 2, 0, 3]
    for condition, message in {
        "country > 0": "country",
        "ZIP = 1": "no column",
        "list_filter([1], x -> x)": "lambda x",
    }.items():
        with pytest.raises(TokenmillError, match=message):
            whole.where(condition)


def test_cells_that_would_clash_are_strings_in_jobs_appends_and_joins(tmp_path, store, tokenizer_file):  # noqa: F811
    (first := tmp_path / "a.csv").write_text("text,sha\na,1234\n")
    (second := tmp_path / "b.csv").write_text("text,sha\nb,12ab\n")
    assert store(first, name="a", keep="sha").table()["sha"].to_pylist() == [1234]
    Tokens.open(tmp_path / "a").save(tmp_path / "copy", copy=True)
    store(second, name="b", keep="sha").save(tmp_path / "other", copy=True)
    joined = Tokens.open(tmp_path / "copy", tmp_path / "other")
    appended = tokenmill.tokenize(Corpus(first, second), tokenizer_file, tmp_path / "a", keep="sha", append=True)
    for tokens in (joined, appended, store(first, second, keep="sha")):
        assert tokens.table()["sha"].to_pylist() == ["1234", "12ab"]


def test_a_copy_has_no_key_of_a_removed_document(tmp_path, store):
    kept = [{"k": 1, "list": [{"a": 1}, None], "empty": [{"a": None}]}, None]
    removed = {"SECRET": 2, "list": [{"SECRET": {"a": 1}}], "empty": [{"SECRET": 1}]}
    rows = [{"text": "a", "m": removed, "o": {"SECRET": 1}}, *({"text": "b", "m": at} for at in kept)]
    store(write_rows(tmp_path / "a.jsonl", rows), keep="m,o")[1:].save(tmp_path / "copy", copy=True)
    assert not any(b"SECRET" in path.read_bytes() for path in (tmp_path / "copy").rglob("*") if path.is_file())
    assert Tokens.open(tmp_path / "copy").table()["m"].to_pylist() == [kept[0] | {"empty": [None]}, None]


def test_a_copy_has_no_key_of_a_removed_document_inside_a_map(tmp_path, store):
    kind = pa.map_(pa.string(), pa.struct({"SECRET": pa.int64(), "k": pa.int64()}))
    maps = pa.array([[("x", {"SECRET": 2})], [("y", {"k": 1})], None, [("z", None)]], kind)
    pq.write_table(pa.table({"text": list("abcd"), "m": maps}), tmp_path / "a.parquet")
    tokens = store(tmp_path / "a.parquet", keep="m")
    for first, expected in ((1, [[("y", {"k": 1})], None, [("z", None)]]), (2, [None, [("z", None)]])):
        tokens[first:].save(copy := tmp_path / f"copy{first}", copy=True)
        assert not any(b"SECRET" in path.read_bytes() for path in copy.rglob("*") if path.is_file())
        assert Tokens.open(copy).table()["m"].to_pylist() == expected


def test_a_float32_beside_a_float64_keeps_its_digits(tmp_path, store):
    lists = pa.array([[0.1], [0.7]], pa.list_(pa.float32()))
    pq.write_table(pa.table({"text": ["a", "b"], "v": lists.flatten(), "l": lists}), tmp_path / "a.parquet")
    other = write_rows(tmp_path / "b.jsonl", [{"text": "c", "v": 0.7, "l": [0.7]}])
    tokens = store(tmp_path / "a.parquet", other, keep="v,l")
    assert tokens.where("v >= 0.7").table()["l"].to_pylist() == [[0.7], [0.7]]


def test_views_reach_inside_objects_and_pass_over_columns_that_clash(tmp_path, store):
    rows = [{"text": "a", "g": 1, "meta": {"n": n % 5}} for n in range(4, 24)] + [{"text": "a"}]
    flat = store(write_rows(tmp_path / "a.jsonl", rows), name="flat", keep="meta.n")
    store(tmp_path / "a.jsonl", name="a", keep="meta,g")
    store(write_rows(tmp_path / "b.jsonl", [{"text": "a", "g": "x"}]), name="b", keep="g")
    nested = Tokens.open(tmp_path / "a", tmp_path / "b")[:-1].where("n_tokens > 0")
    orders = [(at.sort("meta.n"), at.split(0.5, by="meta.n")[0]) for at in (flat, nested)]
    numbers = [[[view.origin(at)["row"] for at in range(len(view))] for view in pair] for pair in orders]
    assert numbers[0] == numbers[1]
    with pytest.raises(TokenmillError, match=r"has no column 'meta\.x'"):
        nested.sort("meta.x")


def test_json_lines_has_nanoseconds(tmp_path, store):
    kinds = {"t": pa.timestamp("ns"), "z": pa.timestamp("ns", "UTC"), "c": pa.time64("ns")}
    table = pa.table({"text": ["a"]} | {name: pa.array([5], kind) for name, kind in kinds.items()})
    tokenmill.export(store(table, keep=list(kinds)), tmp_path / "out", to="jsonl")
    time = "00:00:00.000000005"
    row = json.loads((tmp_path / "out" / "train.jsonl").read_text())
    assert row == {"text": "a", "t": f"1970-01-01T{time}", "z": f"1970-01-01T{time}+00:00", "c": time}


def test_numeric_groups_and_long_lists_are_in_order(tokenizer_file):  # noqa: F811
    summary = tokenmill.compare(tokenizer_file, on=[{"text": "a", "n": n} for n in (10, None, 9)], by="n")
    assert [source["name"] for source in summary["sources"]] == ["9", "10", "(none)"]
    names = ["x/a", "x/z", "x/and 5 more"]
    assert Statistics(guessed=frozenset(("left_out", name) for name in names)).to_json()["left_out"] == names


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_no_thread_of_arrow_is_left_holding_python_objects(tmp_path, store):
    """One that lets go of them while the interpreter exits aborts the process."""
    store(write_rows(tmp_path / "a.jsonl", [{"text": "a", "n": 1}]), keep="n")
    script = """
import os, sys, pyarrow.compute, tokenmill
from tokenmill.execution.sql import Condition
Condition("true")
tokens, before = tokenmill.Tokens.open(sys.argv[1]), set(os.listdir("/proc/self/task"))
tokens.where("n = 1", threads=1).sort("n", threads=1).table()
assert set(os.listdir("/proc/self/task")) <= before
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "tokens"], check=True)
