"""`keep` and `where`, from every format, against plain Python."""

import csv
import io
import json
import subprocess
import sys
import tarfile
from datetime import datetime

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reading import fill

from tokenmill import Corpus, TokenmillError
from tokenmill.corpus import checking
from tokenmill.corpus.corpus import as_corpus, as_rows, fingerprint_of, shards_of
from tokenmill.corpus.options import BadRow
from tokenmill.corpus.readers import tables
from tokenmill.corpus.readers.fields import Selector
from tokenmill.text.columns import concatenate_tables, without_labels
from tokenmill.text.statistics import Statistics


def select(source, batch_bytes=4096, shard_bytes=1 << 27, **reading):
    """The true row, the text and the kept values of each document; the statistics; and the types of the columns."""
    texts, passed, kept, statistics, ends = [], [], [], Statistics(), []
    for shard in shards_of(as_corpus(source, **reading), shard_bytes):
        progress = 0
        for batch in (chunk.parse() for piece in shard.pieces() for chunk in piece.chunks(batch_bytes)):
            own, ended = batch.documents.to_list(), len(batch.documents) - batch.continues
            texts += [texts.pop() + own[0]] if batch.continued else own
            ends += [len(passed) + end for end in batch.file_ends]
            passed += [True] * ended if batch.passed is None else batch.passed.tolist()
            assert batch.passed is None or batch.passed.sum() == ended
            assert batch.columns is None or len(batch.columns) == ended > 0
            kept.append(batch.columns)
            statistics, progress = statistics + batch.statistics, progress + batch.source_bytes
        assert shard.size in (None, progress)
    assert (statistics.documents, statistics.filtered) == (len(texts), passed.count(False))
    assert not ends or ends[-1] <= len(passed)
    table = concatenate_tables(kept)
    if table is not None:
        pq.write_table(table, io.BytesIO())
    values = [{}] * len(texts) if table is None else table.to_pylist()
    documents = list(zip(np.flatnonzero(passed).tolist(), texts, values, strict=True))
    return documents, statistics, None if table is None else without_labels(table.schema)


def lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


ROWS = [
    {
        "id": number,
        "text": f"é{number} " * (3000 if number % 50 in (8, 9) else number % 7),
        "lang": ["en", "de", None][number % 3],
        "meta": {"score": [0.5, 2, 3, 4.25, None][number % 5], "date": "2020-01-01"},
    }
    for number in range(200)
]
KEEP, WHERE = ["id", "meta.score", "meta.date"], "lang = 'en' or meta.score >= 3"


def expected(rows, text=lambda row: row["text"]):
    return [
        (number, text(row), {"id": row["id"], "meta.score": row["meta"]["score"], "meta.date": "2020-01-01"})
        for number, row in enumerate(rows)
        if row["lang"] == "en" or (row["meta"]["score"] or 0) >= 3
    ]


def flat(row):
    return {name: row[name] for name in row if name != "meta"} | {f"meta.{at}": row["meta"][at] for at in row["meta"]}


def write_csv(rows, path):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, flat(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(map(flat, rows))


def write_tar(rows, path):
    with tarfile.open(path, "w") as archive:
        for at in range(0, len(rows), 70):
            member = tarfile.TarInfo(f"{at:03}.jsonl")
            member.size = len(content := lines(rows[at : at + 70]).encode())
            archive.addfile(member, io.BytesIO(content))


def columns_of(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


FILES = {
    "a.jsonl": lambda rows, path: path.write_text(lines(rows)),
    "dotted.jsonl": lambda rows, path: path.write_text(lines(map(flat, rows))),
    "a.json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "a.csv": write_csv,
    "a.tsv": write_csv,
    "a.tar": write_tar,
    "a.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=60),
    "dotted.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(list(map(flat, rows))), path),
    "a.arrow": lambda rows, path: pa.feather.write_feather(pa.Table.from_pylist(rows), path, chunksize=33),
    "folder": lambda rows, path: fill(path, {f"{at:03}.jsonl": lines(rows[at : at + 20]) for at in range(0, 200, 20)}),
}
OBJECTS = {
    "list": list,
    "generator": iter,
    "table": pa.Table.from_pylist,
    "frame": pd.DataFrame,
    "shuffled dataset": lambda rows: datasets.concatenate_datasets(
        [datasets.Dataset.from_list(rows[1::2]), datasets.Dataset.from_list(rows[::2])]
    ).select([at // 2 + (len(rows) // 2) * (1 - at % 2) for at in range(len(rows))]),
}


class Echo:
    """Stands for a chat template."""

    columns, growth = ("messages",), (1, 0)

    def __call__(self, row, columns):
        if not row.get("label", True):
            raise BadRow("the answer was rejected")
        return row["messages"].encode()

    def skip(self, bad):
        return b""


def make(kind, rows, folder):
    if kind in OBJECTS:
        return OBJECTS[kind](rows)
    FILES[kind](rows, folder / kind)
    return folder / kind


@pytest.mark.parametrize("kind", [*FILES, *OBJECTS])
def test_every_format(tmp_path, kind):
    for batch_bytes, shard_bytes in ((3000, 20_000), (1 << 21, 1 << 27)):
        documents, _, schema = select(make(kind, ROWS, tmp_path), batch_bytes, shard_bytes, keep=KEEP, where=WHERE)
        assert documents == expected(ROWS)
        assert schema.types == [pa.int64(), pa.float64(), pa.string()]
    joined = select(make(kind, ROWS, tmp_path), 3000, keep=KEEP, where=WHERE, column=["text", "lang"])[0]
    assert joined == expected(ROWS, lambda row: "\n\n".join(filter(None, [row["text"], row["lang"]])))
    rows = [{"messages": f"{row['text']}!"} | {at: row[at] for at in ("id", "lang", "meta")} for row in ROWS]
    conversations = as_rows(make(kind, rows, tmp_path), Echo(), keep=KEEP, where=WHERE)
    assert select(conversations)[0] == expected(rows, lambda row: row["messages"])


def test_batches_of_an_iterable():
    batches = [columns_of(ROWS[at : at + 16]) for at in range(0, 200, 16)]
    for batch in batches:
        batch |= {"id": np.array(batch["id"]), "meta": columns_of(batch["meta"])}
    assert select(iter(batches), keep=KEEP, where=WHERE)[0] == expected(ROWS)


@pytest.mark.parametrize("kind", ["a.jsonl", "a.csv", "a.parquet", "list", "shuffled dataset"])
def test_the_text_is_a_column_too(tmp_path, kind):
    documents = select(make(kind, ROWS, tmp_path), 500, keep="text", where="length(text) > 100")[0]
    assert documents == [(at, row["text"], {"text": row["text"]}) for at, row in enumerate(ROWS) if at % 50 in (8, 9)]


@pytest.mark.parametrize("kind", ["a.jsonl", "a.parquet", "list", "table"])
def test_paths_into_lists(tmp_path, kind):
    def article(title, *texts):
        return {"title": title, "parts": [{"text": text, "n": len(text), "qas": [{"q": text[:1]}]} for text in texts]}

    long = "b" * 9000
    rows = [{"v": 1, "data": [article("A", "a", long), article("B", "cc", "ddd")]}, {"v": 2, "data": []}]
    rows.append({"v": 3, "data": [article("C", "eee")]})
    keep = ["v", "data[].title", "data[].parts[].qas[].q"]
    for batch_bytes in (100, 1 << 20):
        reading = {"column": "data[].parts[].text", "keep": keep, "where": '"data[].parts[].n" != 2'}
        documents = select(make(kind, rows, tmp_path), batch_bytes, **reading)[0]
        assert [(row, text, *values.values()) for row, text, values in documents] == [
            (0, "a", 1, "A", ["a"]),
            (1, long, 1, "A", ["b"]),
            (3, "ddd", 1, "B", ["d"]),
            (4, "eee", 3, "C", ["e"]),
        ]
    rows = [row | {"text": "t"} for row in rows]
    documents = select(make(kind, rows, tmp_path), keep="data[].title", where="'B' in \"data[].title\"")[0]
    assert documents == [(0, "t", {"data[].title": ["A", "B"]})]


TEXTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=80)
VALUES = [
    TEXTS,
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1) | st.sampled_from([2**63 - 1, 2**63, -(2**63), 2**64, 10**37]),
    st.floats(allow_nan=False) | st.integers(-(2**53), 2**53),
    st.lists(TEXTS | st.none(), max_size=2),
]


@pytest.mark.kernels
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_the_kernel_agrees_with_json(tmp_path_factory, data):
    """Keys repeat, come in any order and at any depth, and rows are long, short or without text."""
    value = data.draw(st.sampled_from(VALUES)) | st.none()
    spelled = st.builds(json.dumps, value, ensure_ascii=st.booleans())

    def objects(keys, values):
        pairs = st.builds("{} : {}".format, st.sampled_from(keys), values)
        return st.lists(pairs, max_size=3).map(lambda some: f"{{{','.join(some)}}}")

    inner = objects(['"b"', '"\\u0062"', '"a"', '"bb"'], spelled)
    member = st.one_of(
        st.builds('"m":{}'.format, inner | inner.map("[{}]".format) | spelled),
        st.builds('"a":{}'.format, spelled),
        st.builds('"x":{}'.format, objects(['"m"'], inner)),
        st.builds('"text":{}'.format, st.builds(json.dumps, TEXTS | st.none())),
    )
    texts = data.draw(st.lists(st.lists(member, max_size=5).map(lambda some: f"{{{', '.join(some)}}}"), max_size=6))
    texts.insert(0, '{"text": "t", "a": null, "m": {"b": null}}')
    (file := tmp_path_factory.mktemp("json") / "a.jsonl").write_bytes("\n".join(texts).encode())
    wanted = [
        (
            at,
            row.get("text") or "",
            {"a": row.get("a"), "m.b": m.get("b") if isinstance(m := row.get("m"), dict) else None},
        )
        for at, row in enumerate(map(json.loads, texts))
    ]
    small, large = (select(file, batch_bytes, keep="a,m.b", on_error="skip") for batch_bytes in (24, 1 << 16))
    assert small[0] == large[0] == wanted
    assert small[2] == large[2]


@pytest.mark.kernels
def test_plain_values_never_become_python_objects(tmp_path, monkeypatch):
    rows = [row | {"text": "t", "hash": 2**64 - row["id"], "post": 1234567890123456789, "ok": True} for row in ROWS]
    monkeypatch.setattr(Selector, "copy_value", None)
    documents = select(make("a.jsonl", rows, tmp_path), keep=[*KEEP, "lang", "hash", "post", "ok"], where=WHERE)[0]
    assert [(values["hash"], values["post"]) for _, _, values in documents] == [
        (2**64 - row, 1234567890123456789) for row, _, _ in expected(rows)
    ]


def test_a_row_is_judged_by_its_own_types(tmp_path):
    fill(
        tmp_path, {"a.jsonl": lines({"text": "t", "x": x} for x in [3, 3.0, "3", None, 2**60 + 1, float("nan"), True])}
    )
    for batch_bytes in (20, 4096):
        for where, rows in [("x::text = '3'", [0, 2]), (f"x::text = '{2**60 + 1}'", [4]), ("x is null", [3, 5])]:
            assert [row for row, _, _ in select(tmp_path, batch_bytes, where=where)[0]] == rows


def test_arrow_types_are_made_plain(tmp_path):
    table = pa.table(
        {
            "text": ["a", "b"],
            "kind": pa.array(["x", None]).dictionary_encode(),
            "view": pa.array([None, "v"], pa.string_view()),
            "tags": pa.array([["p"], []], pa.large_list(pa.large_string())),
            "time": [datetime(2020, 1, 2), None],
            "score": pa.array([float("nan"), 1.5], pa.float32()),
            "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
            "json": pa.array(['{"k": [1]}', None], pa.json_()),
        }
    )
    pq.write_table(table, tmp_path / "a.parquet")
    pa.feather.write_feather(table, tmp_path / "a.arrow")
    for source in (table, tmp_path / "a.parquet", tmp_path / "a.arrow"):
        keep = "kind,view,tags,time,score,map.k,json.k"
        documents, _, schema = select(source, keep=keep, where="year(time) = 2020 or score > 1")
        assert [list(values.values()) for _, _, values in documents] == [
            ["x", None, ["p"], datetime(2020, 1, 2), None, 1, [1]],
            [None, "v", [], None, 1.5, None, None],
        ]
        assert schema.types[:3] == [pa.string(), pa.string(), pa.list_(pa.string())]


def test_cells_of_csv_keep_their_spelling(tmp_path):
    fill(tmp_path, {"a.csv": "text,zip,title,n,ok\n1 a,007,1984,1,True\nb,123,NA,NA,false\nc,,Emma, 2e1,\n"})
    assert [list(values.values()) for _, _, values in select(tmp_path, keep="zip,title,n,ok")[0]] == [
        ["007", "1984", "1", "True"],
        ["123", "NA", "NA", "false"],
        [None, "Emma", " 2e1", None],
    ]


CELLS = [
    "",
    "NA",
    "nan",
    "inf",
    "0",
    "-0",
    "7",
    "007",
    "+7",
    "2.5",
    "3.0",
    "3.10",
    "12e3",
    "1e+16",
    "0x1",
    "true",
    "True",
]
CELLS += map(str, [10**15, 2**53, 2**53 + 1, 2**64, 10**40])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(CELLS), min_size=1, max_size=5))
def test_cells_of_csv_come_back_whatever_the_batches(tmp_path_factory, cells):
    (path := tmp_path_factory.mktemp("cells") / "a.csv").write_text("text,v\n" + "".join(f"a,{at}\n" for at in cells))
    (documents, _, schema), (others, _, other_schema) = (select(path, size, keep="v") for size in (1, 4096))
    assert (documents, schema) == (others, other_schema)
    values = [kept["v"] for _, _, kept in documents]
    spelled = [at if isinstance(at, str) else "" if at is None else str(at).lower().removesuffix(".0") for at in values]
    assert spelled == cells
    assert (schema.types != [pa.string()]) or not set(cells) <= {"", "0", "7", "2.5", str(10**15)}


def wet(url, language, text):
    head = f"WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Target-URI: {url}\r\n"
    head += f"WARC-Identified-Content-Language: {language}\r\nContent-Length: {len(text.encode())}\r\n\r\n"
    return f"{head}{text}\r\n\r\n"


@pytest.mark.parametrize(
    ("name", "content", "where", "values"),
    [
        ("a.wet", wet("u0", "eng", "x") + wet("u1", "deu", 'é"\\\n' * 999), "language = 'deu'", {"url": "u1"}),
        ("a.fasta", '>a\nAC\n>b é "x"\n' + "GT\n" * 999, "id != 'a'", {"description": 'é "x"'}),
        (
            "wiki_00",
            '<doc id="1" url="u" title="A">\nx\n</doc>\n<doc id="2" url="v" title="The "B"">\ny\n\nz\n</doc>\n',
            "id = 2",
            {"title": 'The "B"', "url": "v"},
        ),
    ],
    ids=["wet", "fasta", "wikiextractor"],
)
def test_the_headers_of_records(tmp_path, name, content, where, values):
    source = fill(tmp_path, {name: content}) / name
    assert select(source, 100, keep=list(values), where=where)[0] == [(1, select(source)[0][1][1], values)]


def test_a_bad_row_counts_only_if_it_passes_or_cannot_be_judged(tmp_path):
    rows = [{"text": "a", "k": 1}, {"text": 5, "k": 0}, {"text": None, "body": "x", "k": 0}, {"text": 5, "k": 2}]
    file = fill(tmp_path, {"a.jsonl": lines(rows[:3]), "b.jsonl": lines(rows) + '{"text": "cut'}) / "b.jsonl"
    for source in (tmp_path / "a.jsonl", rows[:3], pa.Table.from_pylist([rows[0] | {"body": ""}, rows[2]])):
        assert select(source, where="k > 0")[0] == [(0, "a", {})]
    with pytest.raises(TokenmillError, match="line 4: the value is not text"):
        select(file, where="k > 0")
    for batch_bytes, column in ((4096, None), (2, None), (4096, ["text", "body"])):
        documents, statistics, _ = select(file, batch_bytes, keep="k", where="k > 0", on_error="skip", column=column)
        assert documents == [(0, "a", {"k": 1}), (3, "", {"k": 2}), (4, "", {"k": None})]
        assert (statistics.skipped, statistics.filtered) == (2, 2)
    answers = [{"messages": "good", "label": True}, {"messages": "bad", "label": False}]
    assert select(as_rows(answers, Echo(), where="label"))[0] == [(0, "good", {})]


def test_a_bad_string_is_found_by_its_true_row():
    table = pa.table({"text": pa.array([b"\xff", b"a", b"\xff"]), "k": [0, 1, 1]})
    with pytest.raises(TokenmillError, match="row 3: invalid UTF-8"):
        select(table, column="text", where="k = 1")


def test_a_kept_string_that_is_not_unicode(tmp_path, capsys):
    fill(tmp_path, {"a.jsonl": '{"text": "a", "title": "cut \\ud83d"}'})
    with pytest.raises(TokenmillError, match=r"'title' .* not valid Unicode"):
        select(tmp_path, keep="title")
    assert select(tmp_path, keep="title", on_error="skip")[0] == [(0, "a", {"title": "cut \ufffd"})]
    assert "U+FFFD" in capsys.readouterr().err


@pytest.mark.parametrize("batch_bytes", [20, 4096])
def test_types_between_files(tmp_path, batch_bytes):
    values = {"a": {}, "b": {"x": 1}, "c": {"x": 1.5}}
    fill(tmp_path, {f"{name}.jsonl": lines([{"text": "t"} | row]) for name, row in values.items()} | {"d.txt": "t"})
    files = Corpus(*sorted(tmp_path.iterdir()))
    assert [values["x"] for _, _, values in select(files, batch_bytes, keep="x")[0]] == [None, 1, 1.5, None]
    with pytest.raises(TokenmillError, match=r"d\.txt is plain text, which has no columns"):
        select(files, where="x = 1")
    fill(
        tmp_path,
        {"e.jsonl": lines([{"text": "t", "x": "1"}]), "f.jsonl": lines([{"text": "t", "x": x} for x in (1, [])])},
    )
    with pytest.raises(TokenmillError, match=r"'x' has numbers in \S+/[bc]\.jsonl, but strings in \S+/e\.jsonl"):
        select(tmp_path / "[a-e].jsonl", batch_bytes, keep="x")
    with pytest.raises(TokenmillError, match=r"both numbers and lists in \S+/f\.jsonl"):
        select(tmp_path / "f.jsonl", batch_bytes, keep="x")


@pytest.mark.parametrize("kind", ["a.jsonl", "a.csv", "a.parquet", "a.tar", "table", "list", "generator"])
@pytest.mark.parametrize(
    ("reading", "problem"),
    [
        ({"keep": "id,url"}, "no row has the column 'url'"),
        ({"where": "id > 5 or meta.scor > 1"}, "no row has the column 'meta.scor'"),
        ({"where": 'lang = "en"'}, "single quotes"),
        ({"where": "lang = 'eng'"}, "no row meets"),
        ({"where": "lang > 3"}, "Cannot compare"),
    ],
)
def test_a_mistake_gets_one_line_with_the_columns(tmp_path, kind, reading, problem):
    source = make(kind, ROWS[1:6], tmp_path)
    with pytest.raises(TokenmillError, match=problem) as caught:
        select(source, **reading) if kind == "generator" else shards_of(as_corpus(source, **reading))
    assert "\n" not in str(caught.value)
    assert "the columns are 'id', 'text', 'lang'" in str(caught.value)


def test_bad_sql_lists_the_columns_of_what_can_be_read_twice(tmp_path):
    rows = iter(chats := [{"messages": "Hi", "id": 1}])
    with pytest.raises(TokenmillError, match=r"not one expression .*; the columns are 'id', 'text', 'lang'"):
        Corpus(make("folder", ROWS, tmp_path), where="id >")
    with pytest.raises(TokenmillError, match=r"changes from run to run.*; the columns are 'messages', 'id'"):
        as_rows(chats, Echo(), where="random() < 0.5")
    with pytest.raises(TokenmillError, match="not one expression"):
        as_rows(rows, Echo(), where="id >")
    assert list(rows) == chats


def test_a_column_or_a_passing_row_may_come_late(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checking, "SEARCHED_BYTES", 1000)
    rows = [{"text": "t" * 1000}] * 3000 + [{"text": "last", "x": 1}]
    fill(tmp_path, {"a.jsonl": lines(rows)})
    for source in (tmp_path, iter(rows), Corpus(iter(rows[:1]), iter(rows[1:])), Corpus(iter(rows[:-1]), rows[-1:])):
        assert select(source, 1 << 18, where="x = 1")[0] == [(3000, "last", {})]
    assert "so far, no row has the column 'x'" in capsys.readouterr().err


@pytest.mark.parametrize("reading", [{"keep": "row"}, {"keep": "a,,b"}, {"keep": 5}, {"where": "a ="}, {"where": 1}])
def test_bad_options_fail_before_anything_is_read(reading):
    with pytest.raises(ValueError, match=r"keep|where"):
        Corpus("no such file", **reading)


def test_the_conditions_of_nested_corpora_both_hold():
    inner = Corpus(pd.DataFrame(ROWS[:9]), column="lang", where="id < 4 -- few", on_error="skip")
    assert select(inner, where="id > 0")[0] == [(1, "de", {}), (2, "", {}), (3, "en", {})]
    assert select(Corpus(pd.DataFrame(ROWS[:9]), column="meta.date"), where="id = 1")[0] == [(1, "2020-01-01", {})]


@pytest.mark.parametrize("kind", ["list", "table", "frame", "shuffled dataset"])
def test_a_fingerprint_covers_the_fields(kind):
    def fingerprint(rows, **reading):
        return fingerprint_of(Corpus(OBJECTS[kind](rows), **reading))

    rows, changed = ROWS[:6], [*ROWS[:5], ROWS[5] | {"lang": "fr"}]
    assert fingerprint(rows) == fingerprint(changed)
    for reading in ({"keep": "lang"}, {"where": "lang != 'fr'"}):
        assert fingerprint(rows, **reading) == fingerprint(rows, **reading) != fingerprint(changed, **reading)


@pytest.mark.parametrize("convert", [None, Echo()])
def test_a_large_dataset_is_known_by_its_files_or_all_its_content(tmp_path, monkeypatch, convert):
    monkeypatch.setattr(tables, "MAX_DIGEST_BYTES", 0)
    monkeypatch.setattr(tables, "MAX_PYTHON_DIGEST_BYTES", 0)

    def fingerprint(dataset):
        dataset._fingerprint = "the same recipe"
        return fingerprint_of(as_rows(dataset, convert) if convert else Corpus(dataset))

    def dataset(changed):
        texts = ["b" if number == changed else "a" for number in range(5000)]
        return datasets.Dataset.from_dict({"messages" if convert else "text": texts})

    assert fingerprint(dataset(1)) == fingerprint(dataset(1)) != fingerprint(dataset(2))
    seen = []
    for changed in (1, 2):
        dataset(changed).save_to_disk(tmp_path, num_shards=2)
        with monkeypatch.context() as patch:
            patch.setattr(tables.Table, "_digest_text", None)
            seen.append(fingerprint(saved := datasets.load_from_disk(tmp_path)))
            assert fingerprint(datasets.load_from_disk(tmp_path)) == seen[-1]
            seen += [fingerprint(saved.select(rows)) for rows in ([2, 1], [1, 3], range(2), range(1, 3))]
    assert len(set(seen)) == len(seen)


def test_a_batch_splits_with_its_columns(tmp_path):
    fill(tmp_path, {f"{at}.jsonl": lines({"text": f"{n}", "n": n} for n in range(at, at + 3)) for at in (0, 3, 6)})
    (shard,) = shards_of(as_corpus(tmp_path, keep="n", where="n in (1, 4, 5, 7)"))
    head, rest = next(shard.chunks(4096)).parse().split_at(2)
    assert (head.documents.to_list(), head.columns["n"].to_pylist()) == (["1", "4"], [1, 4])
    assert (rest.documents.to_list(), rest.columns["n"].to_pylist()) == (["5", "7"], [5, 7])
    assert (head.file_ends, head.statistics.filtered, rest.file_ends, rest.statistics.filtered) == ((3,), 3, (1, 4), 2)


def test_reading_imports_only_what_it_needs(tmp_path):
    script = """if 1:
        import sys
        from tokenmill.corpus.corpus import as_corpus, shards_of
        for reading in ({}, {"keep": "id,lang,meta.score"}, {"where": "id > 190"}):
            [chunk.parse() for shard in shards_of(as_corpus(sys.argv[1], **reading)) for chunk in shard.chunks(2000)]
            print(*sorted({"pyarrow", "duckdb", "pandas"} & sys.modules.keys()), end=";")
    """
    printed = subprocess.check_output([sys.executable, "-c", script, make("a.jsonl", ROWS, tmp_path)], text=True)
    assert printed == ";pyarrow;duckdb pyarrow;"
