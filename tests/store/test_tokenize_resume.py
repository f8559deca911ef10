# ruff: noqa: F811
import gzip
from dataclasses import replace

import pytest
from support.command import write_jsonl
from support.interrupted import SMALL, break_runs, tokenize
from support.stores import expected_ids, files_in, sample_documents, tokenizer_file  # noqa: F401

from tokenmill import TokenmillError, Tokens
from tokenmill.store import job as encoding

DOCUMENTS = sample_documents()


@pytest.fixture
def corpus(tmp_path):
    """A file that falls into several shards, and an archive that is one shard of several parts."""
    folder = tmp_path / "corpus"
    folder.mkdir()
    rows = write_jsonl(folder / "a.jsonl", DOCUMENTS)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(rows.read_bytes()))
    return folder


@pytest.mark.parametrize("mishap", ["kill", "full"])
def test_a_broken_run_resumes_to_the_same_bytes(corpus, tokenizer_file, tmp_path, mishap):
    folders, errors = break_runs(mishap, corpus, tokenizer_file, tmp_path)
    assert len(folders) > 12
    if mishap == "full":
        assert "File too large" in errors[0]
        assert len(errors) == len(folders) - 1
        assert all(error.startswith("cannot write") and "No space left" in error for error in errors[1:])
    for point, folder in enumerate(folders):
        if not (folder / "manifest.json").exists():
            with pytest.raises(TokenmillError, match=r"unfinished|not a token store"):
                Tokens.open(folder)
        vouched = [folder / f"{checkpoint.stem}.bin" for checkpoint in folder.glob("unfinished/0*.json")]
        kept = {path: path.stat().st_ino for path in vouched if path.exists() and mishap == "kill"}
        tokenize(corpus, tokenizer_file, folder, threads=2 - point % 2, memory=replace(SMALL, batch_bytes=4000))
        assert files_in(folder) == files_in(tmp_path / "unbroken")
        assert kept == {path: path.stat().st_ino for path in kept}


def test_a_kill_while_overwriting_never_leaves_a_mixture(tokenizer_file, tmp_path):
    corpus, older = write_jsonl(tmp_path / "rows.jsonl", DOCUMENTS[:9]), DOCUMENTS[::-1]
    tokenize(older, tokenizer_file, tmp_path / "older")
    folders, _ = break_runs("kill", corpus, tokenizer_file, tmp_path, tmp_path / "older")
    assert len(folders) > 5
    for folder in folders:
        if (folder / "manifest.json").exists():
            assert [ids.tolist() for ids in Tokens.open(folder)] in (expected_ids(older), expected_ids(DOCUMENTS[:9]))
        tokenize(corpus, tokenizer_file, folder, overwrite=True)
        assert files_in(folder) == files_in(tmp_path / "unbroken")


def failing_after(count):
    yield from DOCUMENTS[:count]
    raise ConnectionError


@pytest.fixture
def unfinished(tokenizer_file, tmp_path):
    with pytest.raises(ConnectionError):
        tokenize(failing_after(65), tokenizer_file, tmp_path / "out", fingerprint="v1")
    tokenize(iter(DOCUMENTS), tokenizer_file, tmp_path / "unbroken", fingerprint="v1")
    return tmp_path / "out"


def test_stored_documents_are_not_encoded_again(unfinished, tokenizer_file, tmp_path, monkeypatch, capsys):
    sizes, encode = [], encoding.Encoder.encode
    monkeypatch.setattr(
        encoding.Encoder, "encode", lambda self, batch: sizes.append(batch.documents.size) or encode(self, batch)
    )
    tokens = tokenize(iter(DOCUMENTS), tokenizer_file, unfinished, fingerprint="v1")
    assert "resuming" in capsys.readouterr().err
    assert sum(sizes) < tokens.summary["bytes"] / 2
    assert files_in(unfinished) == files_in(tmp_path / "unbroken")


@pytest.mark.parametrize(
    "name", ["000000-0000.bin", "000000-0001.idx", "unfinished/000000-0000.json", "unfinished/job.json"]
)
def test_damage_between_runs_is_made_good(unfinished, tokenizer_file, tmp_path, name):
    content = (unfinished / name).read_bytes()
    (unfinished / name).write_bytes(content[:-9] + b"\xff" + content[-8:])
    tokenize(iter(DOCUMENTS), tokenizer_file, unfinished, fingerprint="v1")
    assert files_in(unfinished) == files_in(tmp_path / "unbroken")


def test_work_on_other_input_is_neither_used_nor_thrown_away_unasked(unfinished, tokenizer_file):
    with pytest.raises(TokenmillError, match=r"unfinished token store made from another corpus.*--overwrite"):
        tokenize(iter(["new"]), tokenizer_file, unfinished, fingerprint="v2")
    tokens = tokenize(iter(["new"]), tokenizer_file, unfinished, fingerprint="v2", overwrite=True)
    assert [ids.tolist() for ids in tokens] == expected_ids(["new"])
    assert len(list(unfinished.glob("*.bin"))) == 1


def test_a_corpus_shorter_than_what_was_stored_is_noticed(unfinished, tokenizer_file):
    with pytest.raises(TokenmillError, match="is not what an earlier run"):
        tokenize(iter(DOCUMENTS[:3]), tokenizer_file, unfinished, fingerprint="v1")
    assert len(tokenize(iter(DOCUMENTS[:3]), tokenizer_file, unfinished, fingerprint="v2", overwrite=True)) == 3


def test_a_generator_without_a_fingerprint_starts_again(tokenizer_file, tmp_path, capsys):
    with pytest.raises(ConnectionError):
        tokenize(failing_after(65), tokenizer_file, tmp_path)
    tokens = tokenize(iter(DOCUMENTS[::-1]), tokenizer_file, tmp_path)
    assert "starting again" in capsys.readouterr().err
    assert [ids.tolist() for ids in tokens] == expected_ids(DOCUMENTS[::-1])
