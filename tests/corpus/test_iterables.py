import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.reading import read, read_with_statistics
from support.text import messy_documents

from tokenmill import Corpus, TokenmillError
from tokenmill.corpus.corpus import as_corpus, fingerprint_of, shards_of
from tokenmill.text.statistics import Statistics

TEXTS = [text + "." for text in messy_documents(4, 60)]  # NumPy drops trailing NULs.
BATCHES = [TEXTS[start : start + 20] for start in range(0, 60, 20)]
SOURCES = {
    "list": lambda: TEXTS,
    "generator": lambda: (text for text in TEXTS),
    "iterator of bytes": lambda: map(str.encode, TEXTS),
    "batches": lambda: iter(BATCHES),
    "lazy batches": lambda: [iter(batch) for batch in BATCHES],
    "array": lambda: np.array(TEXTS),
    "array of batches": lambda: np.array(BATCHES, object),
    "StringDType": lambda: np.array(TEXTS, np.dtypes.StringDType()),
    "NumPy strings": lambda: list(np.array(TEXTS)),
    "batches of all kinds": lambda: [np.array(BATCHES[0]), pd.Series(BATCHES[1]), pa.array(BATCHES[2])],
    "rows": lambda: ({"id": 1, "body": text} for text in TEXTS),
    "batches of rows": lambda: [[{"text": text} for text in batch] for batch in BATCHES],
    "rows of batches": lambda: ({"n": np.arange(20), "body": batch} for batch in BATCHES),
    "tables": lambda: (pa.table({"text": batch}) for batch in BATCHES),
    "mapping": lambda: {"id": list(map(str, range(60))), "content": TEXTS},
}


@pytest.mark.parametrize("batch_bytes", [16, 4096])
@pytest.mark.parametrize("kind", SOURCES)
def test_kinds_of_iterable(kind, batch_bytes):
    corpus = as_corpus(SOURCES[kind]())
    fingerprint_of(corpus)  # Must use nothing up.
    assert read(corpus, batch_bytes) == TEXTS


def test_null_and_empty_rows_are_counted():
    assert read_with_statistics(["a", None, "", float("nan"), pd.NA]) == (["a", "", "", "", ""], Statistics(5, 1, 4, 0))


@pytest.mark.parametrize(
    ("value", "cause"),
    [(7, "not text but a number"), ("x" * 99 + "\ud800", "lone surrogate"), (b"\xff", "invalid UTF-8")],
)
def test_a_bad_row_is_located_or_skipped(value, cause):
    rows = [["a", "b"], ["c", value], "d"]
    with pytest.raises(TokenmillError, match=f"the list, row 4: .*{cause}"):
        read(rows, 16)
    assert read_with_statistics(rows, 16, on_error="skip") == (["a", "b", "c", "", "d"], Statistics(5, 4, 0, 1))


@pytest.mark.parametrize("kind", ["generator", "batches"])
def test_a_second_reading_of_a_one_pass_source_is_an_error(kind):
    source = SOURCES[kind]()
    corpus = Corpus(source)
    assert fingerprint_of(corpus) is None
    shards_of(corpus)
    assert read(corpus) == TEXTS
    for again in (corpus, source):
        with pytest.raises(TokenmillError, match="make it anew"):
            read(again)


def test_a_generator_that_a_failed_job_began_is_not_read_on():
    rows = (row for row in ["a", 1, "b"])
    with pytest.raises(TokenmillError, match="row 2"):
        read(rows)
    with pytest.raises(TokenmillError, match="only once"):
        read(rows, on_error="skip")


def test_fingerprints_follow_content():
    sources = [["ab", "c"], ["a", "bc"], ["ab", "c", ""], np.array(["ab", "d"])]
    assert len({fingerprint_of(as_corpus(source)) for source in sources} - {None}) == len(sources)
    assert fingerprint_of(as_corpus(list(TEXTS))) == fingerprint_of(as_corpus(tuple(TEXTS)))


def test_paths_and_text_are_not_confused(tmp_path):
    (tmp_path / "a.txt").write_text("inside")
    name = str(tmp_path / "a.txt")
    with pytest.raises(TokenmillError, match=r"Corpus\(\*paths\)"):
        read([name, name])
    with pytest.raises(TokenmillError, match=r"Corpus\(\*paths\)"):
        read(["text", Path(name)], on_error="skip")
    assert read([name, "text"]) == [name, "text"]
    assert read(Corpus(name, [Path(name)], ["text"])) == ["inside", "inside", "text"]


def test_a_data_loader_has_forked_before_reading_begins():
    from torch.utils.data import DataLoader

    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    loader = DataLoader(
        [{"text": text, "n": 1} for text in TEXTS], batch_size=7, num_workers=2, multiprocessing_context="fork"
    )

    def wrapped():
        for batch in loader:
            yield batch["text"]

    for source in (loader, loader, wrapped()):
        forks.clear()
        corpus = as_corpus(source)
        shards_of(corpus)
        assert len(forks) == 2
        assert read(corpus) == TEXTS and len(forks) == 2
