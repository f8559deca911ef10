"""Several columns, paths into lists, and `--on-error replace`, in every format."""

import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import read, read_with_statistics
from support.text import messy_text

from tokenmill import TokenmillError
from tokenmill.corpus.corpus import as_corpus, fingerprint_of
from tokenmill.errors import UsageError

FORMS = {
    "jsonl": lambda rows, file: file.write_text("".join(json.dumps(row) + "\n\n" for row in rows)),
    "json": lambda rows, file: file.write_text(json.dumps(rows, indent=1)),
    "parquet": lambda rows, file: pq.write_table(pa.Table.from_pylist(rows), file, row_group_size=2),
    "feather": lambda rows, file: pa.Table.from_pylist(rows).to_pandas().to_feather(file),
    "csv": lambda rows, file: pd.DataFrame(rows).to_csv(file),
}
OBJECTS = {
    "rows": list,
    "table": pa.Table.from_pylist,
    "tables": lambda rows: [pa.Table.from_pylist(rows)],
    "frame": pd.DataFrame,
    "dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    "columns": lambda rows: pa.Table.from_pylist(rows).to_pydict(),
}


def stored(form, rows, folder):
    if form in OBJECTS:
        return OBJECTS[form](rows)
    FORMS[form](rows, folder / f"a.{form}")
    return folder / f"a.{form}"


@pytest.mark.parametrize("form", [*FORMS, *OBJECTS])
@pytest.mark.parametrize("batch_bytes", [16, 4096])
def test_repeated_columns_are_joined_by_a_blank_line(tmp_path, form, batch_bytes):
    pairs = [("One", "é\n" * 400), (None, "b"), ("Three", ""), (None, None)]
    source = stored(form, [{"text": text, "n": 1, "title": title} for title, text in pairs], tmp_path)
    assert read(source, batch_bytes, column=["title", "text"]) == ["One\n\n" + "é\n" * 400, "b", "Three", ""]
    columns = ("text", ["text"], ["text", "title"])
    prints = [fingerprint_of(as_corpus(source, column=column, on_error="skip")) for column in columns]
    assert prints[0] == prints[1] != prints[2] or form == "tables"
    with pytest.raises(TokenmillError, match="no column 'body'"):
        read(source, column=["title", "body"])


@pytest.mark.parametrize("form", sorted({*FORMS, *OBJECTS} - {"csv", "columns"}))
@pytest.mark.parametrize("batch_bytes", [16, 4096])
def test_each_value_in_a_list_is_a_document(tmp_path, form, batch_bytes):
    long = "ü" * 900
    first = [{"paragraphs": [{"context": "a", "q": "?"}, {"context": long, "q": None}]}, {"paragraphs": []}]
    rows = [{"data": first}, {"data": None}, {"data": [{"paragraphs": [{"context": None, "q": "!"}]}]}]
    source, path = stored(form, rows, tmp_path), "data[].paragraphs[]"
    assert read(source, batch_bytes, column=f"{path}.context") == ["a", long, "", ""]
    assert read(source, batch_bytes, column=[f"{path}.context", f"{path}.q"]) == ["a\n\n?", long, "", "!"]


def test_columns_in_different_lists_cannot_be_joined():
    with pytest.raises(UsageError, match="same lists"):
        as_corpus(["a"], column=["title", "data[].text"])


def test_a_bad_value_in_a_list_costs_its_row(tmp_path):
    file = stored("jsonl", [{"a": ["x"]}, {"a": ["y", 1]}, {"a": 2}, {"a": ["w"]}], tmp_path)
    with pytest.raises(TokenmillError, match="line 3: the value is not text but a number"):
        read(file, column="a[]")
    assert read(file, column="a[]", on_error="skip") == ["x", "", "", "w"]


def test_one_object_longer_than_the_search_for_its_column(tmp_path):
    file, count = tmp_path / "a.json", 45_000
    file.write_text(json.dumps({"version": "1", "data": [{"id": 10**70, "context": "some text"}] * count}))
    assert file.stat().st_size > 1 << 22
    with pytest.raises(TokenmillError, match=r"--column.*'data\[\]\.context'"):
        read(file)
    assert read(file, 1 << 16, column="data[].context") == ["some text"] * count


@pytest.mark.parametrize("name", ["text", "body"])
def test_the_default_layout_of_pandas_json_names_its_way_out(tmp_path, name):
    pd.DataFrame({name: ["first", None, "third"], "n": [1, 2, 3]}).to_json(file := tmp_path / "a.json")
    with pytest.raises(TokenmillError, match=rf"--column.*'{name}\[\]'"):
        read(file)
    assert read(file, column=f"{name}[]") == ["first", "", "third"]


def test_a_parquet_column_of_json_type_is_text(tmp_path):
    table = pa.table({"body": ["a", "b"], "doc": pa.array(['{"k": 1}', None], pa.json_())})
    for store_schema in (True, False):
        pq.write_table(table, tmp_path / "a.parquet", store_schema=store_schema)
        assert (
            read(tmp_path, column="doc", on_error="skip")
            == read(table, column="doc", on_error="skip")
            == ['{"k": 1}', ""]
        )
        assert read(tmp_path, column=["body", "doc"]) == ['a\n\n{"k": 1}', "b"]


@pytest.mark.parametrize("batch_bytes", [16, 4096])
@pytest.mark.parametrize("seed", range(3))
def test_replacing_agrees_with_python(tmp_path, seed, batch_bytes):
    rng, rows = random.Random(seed), []
    for _ in range(40):
        row = bytearray(("x" + messy_text(rng, rng.choice([3, 80])).replace("\0", "")).encode())
        for _ in range(rng.randrange(3)):
            row.insert(rng.randint(1, len(row)), rng.choice(b"\x80\xc3\xe4\xf0\xff"))
        rows.append(bytes(row))
    expected = [row.decode(errors="replace") for row in rows]
    count = "".join(expected).count("\ufffd") - b"".join(rows).count("\ufffd".encode())
    (tmp_path / "a.txt").write_bytes(b"<~~>".join(rows))
    pq.write_table(table := pa.table({"text": pa.array(rows).view(pa.string())}), tmp_path / "a.parquet")
    for source in (tmp_path / "a.txt", tmp_path / "a.parquet", table, rows):
        documents, statistics = read_with_statistics(source, batch_bytes, separator="<~~>", on_error="replace")
        assert (documents, statistics.replaced, statistics.skipped) == (expected, count, 0)


@pytest.mark.parametrize("batch_bytes", [16, 4096])
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", b"%s\xe9!", {}),
        ("a.txt", b"%s\x81!", {"encoding": "cp1252"}),
        ("a.jsonl", b'{"text": "%s\xe9!"}', {}),
        ("a.jsonl", b'{"text": "%s\\ud800!"}', {}),
        ("a.json", b'[{"a": ["%s\\udc00!"]}]', {"column": "a[]"}),
        ("a.csv", b"id,text\n1,%s\xe9!\n", {}),
    ],
)
def test_one_bad_character_costs_only_itself(tmp_path, name, content, options, batch_bytes):
    (tmp_path / name).write_bytes(content % (b"x" * 500))
    with pytest.raises(TokenmillError, match="--on-error replace"):
        read(tmp_path, batch_bytes, **options)
    documents, statistics = read_with_statistics(tmp_path, batch_bytes, on_error="replace", **options)
    assert (documents, statistics.replaced) == (["x" * 500 + "\ufffd!"], 1)


def test_replacing_does_not_hide_other_faults(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "cut')
    with pytest.raises(TokenmillError, match="line 2: the JSON is cut off"):
        read(tmp_path, on_error="replace")
