"""A guess needs plain evidence, holds for a whole file, and is recorded. Else an error names the way out."""

import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import read, read_with_statistics

from tokenmill import TokenmillError, progress

CHAT = {"id": "c1", "messages": [{"role": "user", "content": "hello"}]}
NESTED = {"version": "2.1", "data": [{"text": "first"}]}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write


def guessed(source, **options):
    documents, statistics = read_with_statistics(source, **options)
    return documents, statistics.to_json().get("guessed", {})


@pytest.mark.parametrize("form", ["a.jsonl", "a.json", "a.parquet", "a.feather", "table", "rows", "frame"])
@pytest.mark.parametrize(("row", "text"), [(CHAT, "hello"), ({**CHAT, "id": "c" * 99}, "hello"), (NESTED, "first")])
def test_a_column_that_holds_little_of_the_text_is_not_guessed(write, tmp_path, form, row, text):
    table = pa.Table.from_pylist([row])
    source = {"table": table, "rows": [row], "frame": table.to_pandas()}.get(form)
    if source is None:
        source = write(form, json.dumps(row, indent=2 if form == "a.json" else None))
    if form in ("a.parquet", "a.feather"):
        getattr(table.to_pandas(), f"to_{form[2:]}")(source)
    path = "data[].text" if row is NESTED else "messages[].content"
    with pytest.raises(TokenmillError, match=rf"cannot tell which column.*--column.*'{re.escape(path)}'"):
        read(source)
    assert read(source, column=path) == [text]


def test_a_guessed_column_is_recorded_and_said_once_in_each_job(write, tmp_path, capsys):
    for name in "ab":
        write(f"{name}.jsonl", '{"n": 1, "body": "most of the text", "tags": ["x"]}')
    pq.write_table(pa.table({"body": ["most of the text"], "tags": [["x"]]}), tmp_path / "c.parquet")
    with progress.quietly(True):
        read(tmp_path)
    for _ in range(2):
        assert guessed(tmp_path) == (["most of the text"] * 3, {"column": ["body"]})
        assert capsys.readouterr().err.count("so 'body' is read") == 1
    for source in ([{"body": "a"}], pa.table({"body": ["a"]}), pd.DataFrame({"body": ["a"]})):
        assert guessed(source) == (["a"], {"column": ["body"]})
    assert guessed(write("d", '{"content": "a"}')) == (["a"], {"column": ["content"], "format": ["json"]})
    assert guessed(write("e.jsonl", '{"text": "a"}')) == guessed(tmp_path / "e.jsonl", column="text") == (["a"], {})


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("end", ["\n", "\r\r\n"])
def test_a_row_that_says_text_is_not_the_header(tmp_path, index, end):
    file = tmp_path / "a.csv"
    frame = pd.DataFrame({"message": ["hello", "bye"], "type": ["text", "image"]})
    frame.to_csv(file, index=index, lineterminator=end)
    with pytest.raises(TokenmillError, match="--column with one of: 'message', 'type'"):
        read(file)
    assert read(file, column="message") == ["hello", "bye"]


def test_a_title_and_another_delimiter_are_recorded(write):
    file = write("a.csv", "My export\n\nid;text\n1;a\n")
    assert guessed(file) == (["a"], {"delimiter": [";"], "header": ["line 3"]})


def test_a_table_without_a_header(write):
    file = write("a.csv", "CCO,0\nCCN,1\n")
    for column in ("0", "1", None):
        with pytest.raises(TokenmillError, match="--no-header"):
            read(file, column=column)
    assert read(file, no_header=True) == read(file, no_header=True, column="1") == ["CCO", "CCN"]
    assert read(file, no_header=True, column=["2", "1"]) == ["0\n\nCCO", "1\n\nCCN"]
    assert read(write("b.csv", pd.DataFrame([["a", 1]]).to_csv()), column="0") == ["a"]


def tsv(texts):
    return "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))


def test_quotes_that_may_enclose_rows_need_the_option(write):
    texts = ['"Wait, she said', "middle", 'the pipe is 12"']
    file = write("a.tsv", tsv(texts))
    for on_error in ("fail", "skip"):
        with pytest.raises(TokenmillError, match=r"line 2: .*--quotes none or --quotes csv"):
            read(file, on_error=on_error)
    assert read(file, quotes="none") == texts
    assert read(file, quotes="csv") == ["Wait, she said\n1\tmiddle\n2\tthe pipe is 12"]


def test_one_rule_for_quotes_holds_in_a_whole_file(write, capsys):
    texts = ['"Hello"', '"Stop," she said', '"Bye"']
    assert guessed(write("a.tsv", tsv(texts))) == (texts, {"quotes": ["none"]})
    assert guessed(write("a.tsv", tsv(['"two\nlines"', '"a ""b"""']))) == (["two\nlines", 'a "b"'], {"quotes": ["csv"]})
    assert guessed(write("a.tsv", tsv(['a "b" c']))) == (['a "b" c'], {})
    assert not capsys.readouterr().err
    assert guessed(write("a.tsv", tsv(['"Hello"']))) == (["Hello"], {"quotes": ["csv"]})
    assert "pass --quotes none" in capsys.readouterr().err
    far_apart = write("a.tsv", tsv([texts[0], *["x" * 100_000] * 12, texts[1]]))
    with pytest.raises(TokenmillError, match=r"line 15: .*from line 2 on; pass --quotes none"):
        read(far_apart, 1 << 20, on_error="skip")
    assert read(write("a.csv", 'id,text\n1,"a\n2,b\n'), quotes="none") == ['"a', "b"]


@pytest.mark.parametrize("location", ["out", "out/**/*.jsonl", "out/*"])
def test_work_folders_of_other_tools_are_passed_over(write, tmp_path, location, capsys):
    for name in ("part-0.jsonl", "_temporary/0/attempt_1/part-0.jsonl", "_delta_log/0.jsonl"):
        write(f"out/{name}", '{"text": "once"}')
    assert read(tmp_path / location) == ["once"]
    assert re.search("left out .*_delta_log", capsys.readouterr().err)
    assert read(tmp_path / "out/_temporary") == read(tmp_path / "out/_temporary/**/*.jsonl") == ["once"]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("word,count\nthe,100\nof,50\nand,7\n", "word counts"),
        ("".join(f"w{number}\t{number}\n" for number in range(900)), "word counts"),
        ("> a quote\nand its answer\n", None),
        ("chapter 1\nIt was 1984\n", None),
    ],
    ids=range(4),
)
def test_plain_text_that_looks_like_word_counts_gets_one_line(write, tmp_path, content, said, capsys):
    write("a", content), write("b", content)
    assert read(tmp_path) == [content] * 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == bool(said) and all(said in line for line in lines)


def test_a_csv_of_word_counts_is_refused(write):
    file = write("a.csv", "word,count\nthe,100\nof,50\n")
    with pytest.raises(TokenmillError, match=r"word counts.*--column 'word'"):
        read(file)
    assert read(file, column="word") == ["the", "of"]


def test_a_line_end_after_the_last_separator_is_no_document(write):
    file = write("a.txt", "a<|end|>\nb<|end|>\n")
    assert read(file, separator="<|end|>\n") == ["a", "b"]
    assert read(file, separator="<|end|>") == ["a", "\nb"]


@pytest.mark.parametrize(
    "given",
    [
        {"ru": "data/ru.txt"},
        {"train": ["data/ru.txt"], "test": "data/"},
        ["data/"],
    ],
)
def test_locations_are_not_taken_for_text(write, tmp_path, monkeypatch, given):
    write("data/ru.txt", "one")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TokenmillError, match=r"these all name files.*Corpus\(\*paths\)"):
        read(given)


@pytest.mark.parametrize("texts", [["misspelled.jsonl"], ["data/*.parquet", "memory://bucket/a.jsonl.zst"]])
def test_names_of_missing_files_are_not_taken_for_text(texts):
    with pytest.raises(TokenmillError, match=r"look like names of files.*iter\(strings\)"):
        read(texts)
    assert read(iter(texts)) == texts


@pytest.mark.parametrize("texts", [["data"], ["/", "."], ["see a.json"], ["a.json", "word"], ["a\0b"], [""]])
def test_text_is_not_taken_for_locations(write, tmp_path, monkeypatch, texts):
    write("data/ru.txt", "one")
    monkeypatch.chdir(tmp_path)
    assert read(texts) == read({"text": texts}) == texts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_column_is_found_in_the_tab_delimited_text_of_excel(tmp_path, encoding):
    (file := tmp_path / "a.txt").write_bytes('id\tText\r\n1\t"a, ""b""\nc"\r\n2\tnaïve\r\n'.encode(encoding))
    documents, guesses = guessed(file, column="text")
    assert documents == ['a, "b"\nc', "naïve"] and guesses["format"] == ["tsv"]


@pytest.mark.parametrize(
    ("name", "content", "options", "documents", "message"),
    [
        ("a.txt", "text\none", {"column": "text"}, ["text\none"], "plain text has no columns"),
        ("a.jsonl", '{"text": "a\\nb"}', {"documents": "line"}, ["a\nb"], "applies only to plain text"),
        ("a.csv", "text\na-b", {"separator": "-"}, ["a-b"], "applies only to plain text"),
    ],
)
def test_what_has_no_effect_is_said_once(write, capsys, name, content, options, documents, message):
    write(f"in/1{name}", content)
    assert read(write(f"in/2{name}", content).parent, **options) == 2 * documents
    assert capsys.readouterr().err.count(message) == 1


def test_two_columns_of_the_name_to_read_are_refused(write, tmp_path):
    pq.write_table(table := pa.table([["a"], ["b"], ["c"]], names=["text", "text", "x"]), tmp_path / "a.parquet")
    for source in (table, tmp_path / "a.parquet", write("a.csv", "text,text,x\na,b,c")):
        with pytest.raises(TokenmillError, match="2 columns are named 'text'"):
            read(source)
        assert read(source, column="x") == ["c"]


@pytest.mark.parametrize(
    ("row", "column", "is_chat"),
    [
        ({"messages": [{"role": "user", "content": "Hi"}]}, None, True),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "messages", True),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, None, True),
        ({"prompt": "Hi", "completion": "Hello"}, None, True),
        ({"instruction": "Hi", "output": "Hello"}, None, True),
        ({"title": "Hi", "body": "Hello"}, None, False),
    ],
)
def test_conversations_that_are_read_as_text_are_pointed_to_chat(write, row, column, is_chat):
    with pytest.raises(TokenmillError) as error:
        read(write("a.jsonl", json.dumps(row)), column=column)
    assert ("with --chat" in str(error.value) or "with chat=True" in str(error.value)) == is_chat
