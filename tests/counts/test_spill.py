import itertools
import pickle
import random
import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.command import write_jsonl
from support.counting import EAGER, as_counter

import tokenmill
from tokenmill.counts.job import WorkFolder
from tokenmill.counts.runs import MAX_FILES, RunStore, TemporaryFiles, WordCounts, sum_runs, sum_tallies
from tokenmill.counts.table import WordTable
from tokenmill.text.hashing import hash_strings
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels

WORDS = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=4)]


def total_of(runs):
    words, counts = WordCounts.concatenate(list(sum_runs(runs, 1)))
    return dict(zip(words.to_list(), counts.tolist(), strict=True))


@pytest.mark.parametrize("size", [0, 1, 2, 3, 5000])
def test_a_sum_has_each_word_once_and_is_ordered_by_hash(size):
    given = random.Random(size).choices(WORDS, k=size)
    words, counts = sum_tallies([WordCounts(Strings.of(given), np.ones(size, np.int64))])
    assert list(zip(words.to_list(), counts.tolist(), strict=True)) == sorted(
        Counter(given).items(), key=lambda item: hash_strings(Strings.of([item[0]]))[0]
    )


@pytest.mark.parametrize("threads", [1, 4])
def test_spilled_bytes_stay_flat_over_a_hundred_checkpoints(tmp_path, monkeypatch, threads):
    sizes, checkpoint, taken = [], WorkFolder.checkpoint, threading.Semaphore(0)
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [" " + " ".join(WORDS)] * 110 * threads)

    def measured(work, position, files):
        checkpoint(work, position, files)
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("work/*/*")))
        taken.release(threads)

    def paced(table, words, add=WordTable.add):
        """Or the text would be counted before a hundred checkpoints are written."""
        taken.acquire(timeout=0.02)
        add(table, words)

    monkeypatch.setattr(WorkFolder, "checkpoint", measured)
    monkeypatch.setattr(WordTable, "add", paced)
    sized = replace(EAGER, threads=threads, batch_bytes=8000)
    counts = tokenmill.count(corpus, like="gpt2", work_dir=tmp_path / "work", memory=sized)
    assert as_counter(counts) == {f"Ġ{word}": 110 * threads for word in WORDS}
    assert len(sizes) >= (100 if threads == 1 else 10)
    assert max(sizes) <= 1.5 * sizes[0]


def test_other_threads_count_on_during_a_checkpoint(tmp_path, monkeypatch):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [" ".join(WORDS[:500])] * 100)
    batches, checkpoint, add, saving = threading.Semaphore(0), WorkFolder.checkpoint, WordTable.add, threading.Event()
    went_on = []

    def slow(*given):
        if not saving.is_set():
            saving.set()
            went_on.extend(batches.acquire(timeout=30) for _ in range(30))
        checkpoint(*given)

    def counted(table, words, calls=itertools.count()):  # noqa: B008
        if next(calls) > 20:
            saving.wait(1)
        add(table, words)
        if saving.is_set():
            batches.release()

    monkeypatch.setattr(WorkFolder, "checkpoint", slow)
    monkeypatch.setattr(WordTable, "add", counted)
    counts = tokenmill.count(corpus, like="gpt2", memory=replace(EAGER, shard_bytes=1 << 30))
    assert went_on == [True] * 30
    assert counts.summary["words"] == 500 * 100


@pytest.mark.parametrize("repeated", [True, False])
@pytest.mark.parametrize("room", [0, 300_000, 1 << 30])
def test_a_store_sums_to_what_was_added_in_few_files(tmp_path, room, repeated):
    rng, expected, store = random.Random(room), Counter(), RunStore(TemporaryFiles(tmp_path), room, 2)
    for step in range(MAX_FILES + 6):
        counted = {word + ("" if repeated else str(step)): rng.randint(1, 9) for word in rng.sample(WORDS, 3000)}
        expected.update(counted)
        store.add(WordCounts(Strings.of(counted), np.array([*counted.values()])))
        assert len(store.files) <= (2 if repeated else MAX_FILES)
    assert total_of(store.runs) == total_of(pickle.loads(pickle.dumps(store.runs))) == expected
