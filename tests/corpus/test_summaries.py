"""The reading options on the command line, and what jobs report of guesses and repairs."""

# ruff: noqa: F811
import errno
import json

import pytest
from support.command import run
from support.stores import tokenizer_file  # noqa: F401

import tokenmill
from tokenmill import Counts, Tokenizer, TokenmillError, Tokens
from tokenmill.execution.resources import Resources


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"n;body\n1;caf\xe9 au lait\n2;" + b"long " * 2_000_000 + b"\xff\n")
    return tmp_path / "a.csv"


def test_every_job_reports_what_was_guessed_and_replaced(corpus, tmp_path, tokenizer_file):
    counts = tokenmill.count(corpus, like="gpt2", output=tmp_path / "counts.parquet", on_error="replace")
    summaries = [
        counts.summary,
        Counts.load(tmp_path / "counts.parquet").summary,
        tokenmill.train(counts, like="gpt2", vocab_size=260).summary,
        tokenmill.tokenize(corpus, tokenizer_file, tmp_path / "out", on_error="replace").summary,
        tokenmill.compare(tokenizer_file, on=corpus, on_error="replace")["total"],
    ]
    for summary in summaries:
        assert (summary["guessed"], summary["replaced"]) == ({"column": ["body"], "delimiter": [";"]}, 2)
    both = tokenmill.Corpus(corpus, [{"other": "a"}], on_error="replace")
    grown = tokenmill.tokenize(both, tokenizer_file, tmp_path / "out", append=True).summary
    assert (grown["guessed"]["column"], grown["replaced"], grown["documents"]) == (["body", "other"], 2, 3)


def test_a_job_gives_its_budget_to_the_readers(tmp_path, tokenizer_file):
    (file := tmp_path / "a.csv").write_bytes(b'id,text\n1,"open\n' + b"2,x\n" * 2_000_000)
    with pytest.raises(TokenmillError, match=r"line 2: a quoted field is never closed, or .*memory"):
        tokenmill.tokenize(file, tokenizer_file, tmp_path / "out", memory="400M")


def test_the_flags(tmp_path, tokenizer_file):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_bytes(b'"one,caf\xe9\n')
    flags = "--no-header", "--quotes", "none", "--column", "2", "--column", "1", "--on-error", "replace", "--no-eos"
    files, out = (tmp_path / "a.csv", tmp_path / "b.csv"), tmp_path / "out"
    done = run("tokenize", *files, "--tokenizer", tokenizer_file, "-o", out, "--json", *flags)
    assert json.loads(done.stdout)["replaced"] == 2 and "replaced: 2" in done.stderr
    assert Tokens.open(out)[1].tolist() == list(Tokenizer.load(tokenizer_file).encode('caf\ufffd\n\n"one'))


def test_counting_goes_on_without_flock(tmp_path, monkeypatch, capsys):
    def flock(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    (file := tmp_path / "a.txt").write_text("one two")
    resources = Resources(1, 1 << 30, checkpoint_seconds=0)
    assert len(tokenmill.count(file, like="gpt2", work_dir=tmp_path / "work", memory=resources)) == 2
    assert "cannot be locked" in capsys.readouterr().err


def test_a_folder_is_no_counts_file(tmp_path, tokenizer_file):
    tokenmill.tokenize([{"body": "a"}], tokenizer_file, tmp_path / "out")
    assert "body" in run("info", tmp_path / "out").stdout
