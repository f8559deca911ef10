"""Rows whose text is in another column are not lost as empty, and a job that would store nothing fails."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support.reading import read
from support.stores import small_tokenizer

import tokenmill
from tokenmill import TokenmillError

FILES = {
    "jsonl": lambda rows, file: file.write_text("".join(json.dumps(row) + "\n" for row in rows)),
    "json": lambda rows, file: file.write_text(json.dumps(rows, indent=1)),
    "parquet": lambda rows, file: pq.write_table(table(rows), file, row_group_size=7),
    "feather": lambda rows, file: pyarrow.feather.write_feather(table(rows), file, chunksize=7),
    "csv": lambda rows, file: pd.DataFrame(rows).to_csv(file, index=False),
}
OBJECTS = {
    "rows": list,
    "table": lambda rows: table(rows),
    "frame": pd.DataFrame,
    "dataset": lambda rows: datasets.Dataset(table(rows)).shuffle(0),
}


def table(rows):
    return pa.Table.from_struct_array(pa.array(rows))


@pytest.fixture(params=[*FILES, *OBJECTS])
def stored(request, tmp_path):
    def stored(rows):
        if request.param in OBJECTS:
            return OBJECTS[request.param](rows)
        FILES[request.param](rows, file := tmp_path / f"a.{request.param}")
        return file

    return stored


@pytest.mark.parametrize("lacking", [98, 11])
def test_over_a_tenth_of_the_rows_in_another_column_are_an_error(stored, lacking):
    source = stored([{"text": "a"}] * (100 - lacking) + [{"raw_content": "b"}] * lacking)
    with pytest.raises(TokenmillError, match=rf"{lacking} of 100 rows.*--column 'text' --column 'raw_content'"):
        read(source, 256)
    assert sorted(read(source, column=["text", "raw_content"])) == ["a"] * (100 - lacking) + ["b"] * lacking
    assert read(source, on_error="skip").count("") == lacking


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
def test_the_share_is_that_of_the_whole_file_however_it_is_cut(tmp_path, form):
    file, rows = tmp_path / f"a.{form}", [{"text": f"{number:050}", "raw_content": None} for number in range(900)]
    FILES[form](rows + [{"text": None, "raw_content": "b"}] * 100, file)
    assert read(file, shard_bytes=2000).count("") == 100
    FILES[form](rows + [{"text": None, "raw_content": "b"}] * 101, file)
    with pytest.raises(TokenmillError, match="101 of 1,001 rows"):
        read(file, shard_bytes=2000)


def test_a_tenth_is_accepted(stored):
    assert read(stored([{"text": "a"}] * 90 + [{"raw_content": "b"}] * 10), 256).count("") == 10


@pytest.mark.parametrize("nothing", [None, ""])
def test_an_unused_text_column_does_not_hide_the_filled_one(stored, nothing):
    source = stored([{"text": "a", "content": "b"}] + [{"text": nothing, "content": "b"}] * 9)
    with pytest.raises(TokenmillError, match="if their text is in 'content'"):
        read(source)
    assert read(source, column="content") == ["b"] * 10


def test_blank_lines_are_values(stored):
    assert sorted(read(stored([{"id": "1", "text": "a"}, {"id": "2", "text": ""}] * 5))) == [""] * 5 + ["a"] * 5


@pytest.mark.parametrize("content", ["", '{"text": null}\n', '{"text": ""}\n' * 3])
def test_a_job_with_no_tokens_fails_and_leaves_no_store(tmp_path, content):
    (file := tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(TokenmillError, match="the corpus gives no tokens"):
        tokenmill.tokenize(file, small_tokenizer(), tmp_path / "out")
    with pytest.raises(TokenmillError, match="the corpus has no text"):
        tokenmill.count(file)
    file.write_text('{"text": "a"}')
    assert len(tokenmill.tokenize(file, small_tokenizer(), tmp_path / "out")) == 1


@pytest.mark.parametrize("first", [0, 1])
def test_a_step_into_lists_takes_strings_too(tmp_path, first):
    rows = [{"text": "one"}, {"text": ["two", "three"]}][:: 1 - 2 * first]
    FILES["jsonl"](rows, file := tmp_path / "a.jsonl")
    with pytest.raises(TokenmillError, match=r"'text\[\]'"):
        read(file)
    assert sorted(read(file, column="text[]")) == sorted(read(rows, column="text[]")) == ["one", "three", "two"]
