import gzip
import io
import os
import pickle
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import fill, read

from tokenmill import Corpus, TokenmillError
from tokenmill.corpus.corpus import as_corpus, fingerprint_of, parts_of, shards_of
from tokenmill.errors import UsageError


def test_a_mixed_folder(tmp_path, capsys):
    files = {
        "d.CSV": "text\nfive",
        "b/z.jsonl.gz": gzip.compress(b'{"content": "three"}'),
        "b/a.json": '[{"text": "two"}]',
        "b-c.md": "four",
        "a.txt": "one",
        **dict.fromkeys([".hidden.txt", ".git/x.txt", "README.md", "b/logo.png"], "no"),
    }
    folder = fill(tmp_path / "my [files] é", files)
    (folder / "b" / "loop").symlink_to(folder)
    assert read(folder) == ["one", "two", "three", "four", "five"]
    assert "left out README.md, b/logo.png;" in capsys.readouterr().err
    (folder / "b" / "loop").unlink()
    assert [name for name, _ in parts_of(Corpus(folder / "b", ["x"]))] == ["a.json", "z.jsonl.gz", "the list"]
    assert [read(part) for _, part in parts_of(Corpus(folder / "b", ["x"]))] == [["two"], ["three"], ["x"]]


def test_globs_and_source_code(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "[a]", {"a.py": "a", "b/c.py": "c", "b/.d.py": "no", "e.c": "e"}))
    relative = Corpus("**/*.py")
    assert read(".") == read("*") == read("**") == ["a", "c", "e"]
    monkeypatch.chdir(tmp_path)
    assert read(relative) == ["a", "c"]


@pytest.mark.parametrize(
    ("location", "message"), [("nothing.txt", "does not exist"), ("*.txt", "matches no file"), ("", "holds no file")]
)
def test_missing_input_fails_early(tmp_path, location, message):
    with pytest.raises(TokenmillError, match=message):
        as_corpus(tmp_path / location)


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "ignore"},
        {"documents": "paragraph"},
        {"documents": "line", "separator": "x"},
        {"separator": ""},
        {"separator": "\ud800"},
        {"column": 3},
        {"encoding": "klingon"},
        {"encoding": "hex"},
        {"colum": "text"},
    ],
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        as_corpus(["a"], **options)


@pytest.mark.parametrize("source", [None, 3, b"a.txt"])
def test_things_that_are_no_corpus(source):
    with pytest.raises(UsageError, match="a corpus is"):
        as_corpus(source)


def test_options_stay_with_their_corpus_unless_a_job_gives_others(tmp_path):
    fill(tmp_path, {"a.jsonl": '{"x": "1", "y": "2"}', "b.txt": "3\n4"})
    inner = Corpus(tmp_path / "a.jsonl", column="x")
    assert read(Corpus(inner, Corpus(tmp_path / "b.txt", documents="line")), column=None) == ["1", "3", "4"]
    assert read(as_corpus(inner), column="y") == ["2"]


def test_small_files_share_shards_and_batches(tmp_path):
    fill(tmp_path, {f"{number:02}.txt": "x" * 100 for number in range(25)} | {"big.jsonl": '{"text": "y"}\n' * 300})
    shards = shards_of(as_corpus(tmp_path), 1000)
    assert [shard.size for shard in shards] == [1000, 1000, 500, 1050, 1050, 1050, 1050]
    assert [len(chunk.parse().documents) for chunk in shards[0].chunks(4096)] == [10]
    assert all(shard.portable for shard in shards) and len(pickle.dumps(shards[-1])) < 1000
    assert len(shards_of(as_corpus(tmp_path), 1000, max_shards=2)) == 2


def test_the_first_error_is_the_one_reported(tmp_path):
    fill(tmp_path, {"a.txt": b"\xff", "b.csv": "x,y\na,b"})
    with pytest.raises(TokenmillError, match=r"a\.txt, line 1"):
        read(Corpus(tmp_path / "a.txt", tmp_path / "b.csv"))


def test_changes_are_noticed(tmp_path):
    file = fill(tmp_path, {"a.txt": "one"}) / "a.txt"
    given = Corpus(tmp_path)
    listed = as_corpus(given)
    before = fingerprint_of(listed)
    assert before == fingerprint_of(given) != fingerprint_of(as_corpus(given, documents="line"))
    file.write_text("two")
    os.utime(file, (1, 1))
    assert fingerprint_of(given) != before and read(given) == ["two"]
    with pytest.raises(TokenmillError, match=r"a\.txt changed after the job began"):
        read(listed)
    file.unlink()
    with pytest.raises(TokenmillError, match=r"a\.txt.*cannot see it"):
        read(listed)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (b'{"body": "a"}\n{"body": "b"}\n', {}),
        (gzip.compress(b'[{"text": "a"}, {"text": "b"}]', mtime=0), {}),
        (b"a\nb\n", {"documents": "line"}),
        (b"x,y\n1,a\n2,b\n", {"column": "y"}),
    ],
)
def test_standard_input(monkeypatch, content, options):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    piped = Corpus("-", **options)
    assert fingerprint_of(piped) is None and not shards_of(piped)[0].portable
    assert read(piped) == ["a", "b"]
    with pytest.raises(TokenmillError, match="only once"):
        read(piped)


def test_json_lines_from_a_pipe_needs_no_heavy_library():
    script = """if True:
        import sys
        from tokenmill.corpus.corpus import as_corpus, shards_of
        (shard,) = shards_of(as_corpus("-"))
        print([chunk.parse().documents.to_list() for chunk in shard.chunks(1 << 20)])
        print({"pyarrow", "fsspec", "pandas", "datasets"} & sys.modules.keys())
    """
    done = subprocess.run([sys.executable, "-c", script], input='{"text": "a"}', capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[['a']]", "set()"], done.stderr


@pytest.mark.parametrize("batch_bytes", [16, 4096])
@pytest.mark.parametrize("shard_bytes", [50, 1 << 20])
def test_batches_say_where_each_file_ends(tmp_path, batch_bytes, shard_bytes):
    fill(tmp_path, {"a.jsonl": '{"text": "a"}\n' * 30, "b.jsonl": "", "c.txt": "c" * 500, "d.csv": "text\n1\n2"})
    pq.write_table(pa.table({"text": list("abcdefg")}), tmp_path / "e.parquet", row_group_size=2)
    ends, documents = [], 0
    for shard in shards_of(as_corpus(tmp_path), shard_bytes):
        for batch in (chunk.parse() for chunk in shard.chunks(batch_bytes)):
            ends += [documents + end for end in batch.file_ends]
            documents += len(batch.documents) - batch.continues
    assert ends == [30, 30, 31, 33, 40]
