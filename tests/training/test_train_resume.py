"""Counting is never lost: not to a kill, a full disk, or a training that fails."""

import gzip
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import counting
from support import pipelines as p
from support.command import write_jsonl
from support.counting import EAGER, TRAINING, as_counter
from support.stores import files_in
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import TokenmillError
from tokenmill.counts.table import WordTable
from tokenmill.models.bpe import train as bpe
from tokenmill.spec.steps import GPT2

DOCUMENTS = [*messy_documents(2, 60), *stdlib_documents(45_000), "", "the end"]


@pytest.fixture
def corpus(tmp_path):
    """A file that falls into shards, and an archive that cannot. Both have documents of many batches."""
    folder = tmp_path / "corpus"
    folder.mkdir()
    rows = write_jsonl(folder / "a.jsonl", DOCUMENTS)
    (folder / "b.jsonl.gz").write_bytes(gzip.compress(rows.read_bytes()))
    return folder


@pytest.fixture
def counted_bytes(monkeypatch):
    sizes, add = [], WordTable.add
    monkeypatch.setattr(WordTable, "add", lambda table, words: sizes.append(sum(words.ends[-1:])) or add(table, words))
    return sizes


@pytest.mark.parametrize("mishap", ["kill", "full"])
def test_a_broken_run_resumes_to_the_same_bytes(corpus, tmp_path, counted_bytes, mishap):
    command = [sys.executable, "-m", "support.counting", mishap, corpus, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(counting.__file__).parents[1])
    assert done.returncode == 0, done.stderr
    folders = sorted(tmp_path.glob("broken-*"), key=lambda path: int(path.name.partition("-")[2]))[:-1]
    assert len(folders) > 12
    assert mishap == "kill" or all("No space left" in (folder / "error").read_text() for folder in folders)
    left, sizes = [], replace(EAGER, batch_bytes=7000)
    for point, folder in enumerate([*folders, *tmp_path.glob("threads-*")]):
        counted_bytes.clear()
        options = {"work_dir": folder / "work", "threads": 2 - point % 2, "memory": sizes, "overwrite": True}
        tokenmill.train(corpus, output=folder / "tok", **options, **TRAINING)
        assert files_in(folder / "tok") == files_in(tmp_path / "unbroken")
        assert not list((folder / "work").iterdir())
        left.append(sum(counted_bytes))
    left = left[: len(folders)]  # Where one thread was stopped, the point of stopping is sure.
    assert left == sorted(left, reverse=True) and len(set(left)) > 10 and left[-1] < left[0] / 10


def stop_counting(corpus, work, monkeypatch, batches=15):
    calls, add = iter(range(batches)), WordTable.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WordTable, "add", lambda *given: add(*given) if next(calls, None) is not None else interrupt())
        tokenmill.count(corpus, work_dir=work, threads=1, memory=EAGER)


def interrupt(*_):
    raise KeyboardInterrupt


def test_changed_input_is_counted_afresh(corpus, tmp_path, monkeypatch, capsys):
    stop_counting(corpus, tmp_path / "work", monkeypatch)
    rows = corpus / "a.jsonl"
    rows.write_bytes(rows.read_bytes().replace(b"import", b"export"))
    os.utime(rows, (1, 1))
    assert as_counter(tokenmill.count(corpus, work_dir=tmp_path / "work", memory=EAGER)) == as_counter(
        tokenmill.count(corpus)
    )
    assert "going on" not in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["cut runs*", "flip runs*", "cut progress.json", "flip progress.json"])
def test_damaged_progress_is_not_trusted(corpus, tmp_path, monkeypatch, capsys, damage):
    stop_counting(corpus, tmp_path / "work", monkeypatch)
    path = max(tmp_path.glob(f"work/*/{damage.split()[1]}"), key=os.path.getsize)
    content = path.read_bytes()
    place = re.search(rb'(?<="begun":\[\[)\d|import', content).start()
    path.write_bytes(content[:-5] if "cut" in damage else content[:place] + b"7" + content[place + 1 :])
    resumed = tokenmill.count(corpus, work_dir=tmp_path / "work", memory=EAGER)
    assert "is damaged, so the count starts again" in capsys.readouterr().err
    assert as_counter(resumed) == as_counter(tokenmill.count(corpus))


def test_damaged_saved_counts_are_made_again(corpus, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bpe, "train", interrupt)
        tokenmill.train(corpus, work_dir=tmp_path / "work", **TRAINING)
    [path] = tmp_path.glob("work/*/counts.parquet")
    path.write_bytes(path.read_bytes()[:-100])
    tokenmill.train(corpus, work_dir=tmp_path / "work", output=tmp_path / "again", **TRAINING)
    assert "are damaged, so they are made again" in capsys.readouterr().err
    tokenmill.train(corpus, output=tmp_path / "unbroken", **TRAINING)
    assert files_in(tmp_path / "again") == files_in(tmp_path / "unbroken")


def test_counts_left_under_another_split_do_not_lend_it_to_this_run(corpus, tmp_path, monkeypatch):
    options = {"like": "gpt2", "vocab_size": 300, "work_dir": tmp_path / "work"}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bpe, "train", interrupt)
        tokenmill.train(corpus, **options)
    assert tokenmill.train(corpus, split="pipeline", **options).summary["split"] == "pipeline"


def test_a_generators_counts_outlive_the_training_step(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(bpe, "train", interrupt)
        tokenmill.train(iter(DOCUMENTS), memory=EAGER, **TRAINING)
    saved = Path(re.search(r"counts are saved in (\S+)", capsys.readouterr().err)[1])
    tokenmill.train(saved, memory=EAGER, output=tmp_path / "again", **TRAINING)
    tokenmill.train(iter(DOCUMENTS), memory=EAGER, output=tmp_path / "unbroken", **TRAINING)
    assert files_in(tmp_path / "again") == files_in(tmp_path / "unbroken")
    assert not Path(re.search(r"counts are saved in (\S+)", capsys.readouterr().err)[1]).parent.exists()
    saved.unlink()


def test_too_little_memory_names_what_would_fit_and_keeps_the_counts(corpus, tmp_path, monkeypatch, counted_bytes):
    monkeypatch.setattr(bpe, "estimate_memory", lambda words, size, recipe: words << 20)
    options = {"memory": "600M", "work_dir": tmp_path / "work", **TRAINING}
    with pytest.raises(TokenmillError, match=r"--memory \d+M, or --max-words \d+; the counts are kept in") as caught:
        tokenmill.train(corpus, **options)
    memory, max_words, kept = re.search(r"--memory (\S+),.* (\d+); .* in (\S+),", str(caught.value)).groups()
    counted_bytes.clear()
    assert tokenmill.train(kept, **options | {"memory": memory}).vocab_size == 900
    assert tokenmill.train(corpus, max_words=int(max_words), **options).summary["trained_words"] == int(max_words)
    assert not counted_bytes


def test_an_alphabet_that_cannot_fit_stops_the_count_at_once():
    def documents():
        yield " ".join(map(chr, range(0x4E00, 0x5000)))
        for _ in range(3000):
            yield "more of the same " * 20
        raise AssertionError("all was read")

    with pytest.raises(TokenmillError, match="raise --vocab-size"):
        tokenmill.train(documents(), like="unigram", vocab_size=300, memory=replace(EAGER, checkpoint_seconds=60))


@pytest.mark.parametrize(
    ("pattern", "size"),
    [(GPT2, 21_000_000), (r"\w{2}", 21_000_000), (r"(\w)\1", 1_000_000), (r"(\w)\1", 9_000_000)],
)
def test_a_document_that_can_be_neither_cut_nor_held_is_refused(pattern, size, tmp_path):
    (tmp_path / "dna.txt").write_text("ACGT" * (size // 4))
    like = p.in_library(p.make_spec(None, p.regex_bytes(pattern)))
    with pytest.raises(TokenmillError, match=r"dna\.txt.* in one piece.* 400M are allowed; give a larger --memory"):
        tokenmill.count(tmp_path / "dna.txt", like=like, split="pipeline", memory="400M")
