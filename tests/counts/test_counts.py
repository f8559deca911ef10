import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import pipelines as p
from support.counting import as_counter
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import Counts, TokenmillError
from tokenmill.counts import counts as counts_module
from tokenmill.counts import parquet, runs
from tokenmill.counts.runs import MemoryRun, RunFile, WordCounts, sum_runs
from tokenmill.counts.sampling import PrioritySample
from tokenmill.execution.resources import PROCESS_BYTES, THREAD_BYTES, Resources
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels

DOCUMENTS = [*messy_documents(1, 400), *stdlib_documents(300_000), "x" * 70_000, "word " * 9000]


def library_counts(documents, family):
    tokenizer = p.in_library(p.make_spec(*p.FAMILIES[family]))
    return Counter(word for text in documents for word in p.library_words(tokenizer, text))


def tally_of(counted):
    return WordCounts(Strings.of(counted), np.array([*counted.values()], np.int64))


@pytest.mark.parametrize("family", ["gpt2", "llama3", "bert", "unigram", "mistral"])
def test_counts_are_those_of_the_librarys_words(family):
    documents = [text for text in DOCUMENTS if "<unk>" not in text and "<s>" not in text]
    counts, expected = tokenmill.count(documents, like=family, split="pipeline"), library_counts(documents, family)
    assert as_counter(counts) == expected
    assert len(counts) == len(expected)
    assert counts.summary["words"] == expected.total()
    assert counts.summary["bytes"] == len("".join(documents).encode())


def test_added_tokens_are_cut_out():
    counts = tokenmill.count(["a<x>b<|endoftext|>a"], like="gpt2", special=["<x>"])
    assert as_counter(counts) == {"a": 2, "b": 1}
    assert counts.summary["cut_out"] == ["<|endoftext|>", "<x>"]


@pytest.mark.parametrize("like", ["gpt2", "mistral", "unigram"])
def test_the_file_is_the_same_for_any_threads_batch_size_and_spilling(tmp_path, monkeypatch, like):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 20_000)
    tokenmill.count(DOCUMENTS, like=like, output=tmp_path / "roomy.parquet", threads=1)
    spills, append = [], RunFile.append
    monkeypatch.setattr(RunFile, "append", lambda file, run: spills.append(1) or append(file, run))
    for threads, batch_bytes in [(1, 1000), (2, 7777), (3, 100_000)]:
        tight = Resources(threads, PROCESS_BYTES + threads * THREAD_BYTES + 100_000, batch_bytes)
        tokenmill.count(DOCUMENTS, like=like, output=tmp_path / "tight.parquet", memory=tight, overwrite=True)
        assert (tmp_path / "tight.parquet").read_bytes() == (tmp_path / "roomy.parquet").read_bytes()
    assert len(spills) > 10


def test_words_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(runs, "hash_strings", lambda words: words.lengths % 2)
    rng = random.Random(0)
    parts = [Counter("".join(rng.choices("ab", k=rng.randint(1, 5))) for _ in range(50)) for _ in range(3)]
    orders = [
        WordCounts.concatenate(list(sum_runs([MemoryRun.of(tally_of(part)) for part in order], 1)))
        for order in (parts, parts[::-1])
    ]
    assert dict(zip(orders[0].words.to_list(), orders[0].counts.tolist(), strict=True)) == sum(parts, Counter())
    assert orders[0].words.to_list() == orders[1].words.to_list()


def test_any_parquet_reader_sees_words_and_counts(tmp_path):
    tokenmill.count(["a b a", "", "a"], like="gpt2", output=tmp_path / "c.parquet")
    rows = pq.read_table(tmp_path / "c.parquet").to_pylist()
    assert {row["word"]: row["count"] for row in rows} == {"a": 2, "Ġb": 1, "Ġa": 1}
    described = json.loads(pq.read_metadata(tmp_path / "c.parquet").metadata[b"tokenmill.counts"])
    assert (described["version"], described["split"], described["rules"]) == (1, "auto", None)
    assert described["pipeline"]["pre_tokenizer"]["type"] == "ByteLevel"
    assert described["read"] == {"documents": 3, "bytes": 6, "empty": 1, "skipped": 0}


def test_added_counts_train_as_the_whole_corpus_does(tmp_path, monkeypatch):
    monkeypatch.setattr(counts_module, "_LOADED_IN_MEMORY", 1000)
    files = [tmp_path / "counts" / f"{part}.parquet" for part in range(3)]
    for part, file in enumerate(files):
        tokenmill.count(DOCUMENTS[part::3], like="mistral", output=file)
    total, whole = sum(map(Counts.load, files)), tokenmill.count(DOCUMENTS, like="mistral")
    assert (as_counter(total), total.summary) == (as_counter(whole), whole.summary)
    sources = [DOCUMENTS, total, tmp_path / "counts", tokenmill.Corpus(*files)]
    for number, source in enumerate(sources):
        tokenmill.train(source, like="mistral", vocab_size=1500, output=tmp_path / str(number))
    assert len({(tmp_path / str(number) / "tokenizer.json").read_bytes() for number in range(len(sources))}) == 1


def test_counts_stay_exact_past_32_bits():
    counts = tokenmill.count(["a a a b"], like="gpt2")
    for _ in range(32):
        counts = Counts(
            counts_module.get_settings(counts), counts_module.get_statistics(counts), [_merged(counts + counts)]
        )
    assert as_counter(counts) == {"a": 2**32, "Ġa": 2**33, "Ġb": 2**32}


def _merged(counts):
    return MemoryRun.of(tally_of(as_counter(counts)))


@pytest.mark.parametrize(
    ("other", "differing"),
    [
        ({"like": "llama2"}, "normalizer and pre-tokenizer"),
        ({"like": "mistral", "special": ["<x>"]}, "added and special tokens"),
        ({"like": "mistral", "split": "pipeline"}, "split rules"),
    ],
)
def test_counts_made_under_other_settings_are_refused(other, differing):
    ours = tokenmill.count(["a b"], like="mistral")
    with pytest.raises(TokenmillError, match=f"differ in {differing};"):
        ours + tokenmill.count(["a b"], **other)
    with pytest.raises(TokenmillError, match=f"differ in {differing};"):
        tokenmill.train(ours, **other)


def test_only_counts_are_ever_replaced(tmp_path):
    counts = tokenmill.count(["a"], output=tmp_path / "c.parquet")
    with pytest.raises(TokenmillError, match="--overwrite"):
        counts.save(tmp_path / "c.parquet")
    pq.write_table(pa.table({"text": ["precious"]}), tmp_path / "corpus.parquet")
    for path, message in [(tmp_path / "corpus.parquet", "left alone"), (tmp_path, "is a folder")]:
        with pytest.raises(TokenmillError, match=message):
            tokenmill.count(iter(lambda: 1 / 0, None), output=path, overwrite=True)
    with pytest.raises(TokenmillError, match="not a counts file"):
        Counts.load(tmp_path / "corpus.parquet")


def test_counts_never_pass_for_text(tmp_path):
    path, tokenizer = tmp_path / "c.parquet", tokenmill.train(["a b"], like="gpt2", vocab_size=300)
    for given in (tokenmill.count(["a b"], output=path), path):
        for job in (tokenmill.count, lambda corpus: tokenmill.tokenize(corpus, tokenizer, tmp_path / "out")):
            with pytest.raises(TokenmillError, match="holds counts"):
                job(given)


def test_a_newer_or_damaged_file_gets_a_clear_error(tmp_path, monkeypatch):
    path = tmp_path / "c.parquet"
    tokenmill.count(DOCUMENTS, output=path)
    content = path.read_bytes()
    for damaged in (content[:500] + bytes([content[500] ^ 1]) + content[501:], content[:-20], b""):
        path.write_bytes(damaged)
        with pytest.raises(TokenmillError, match=r"cannot read counts from .*c.parquet"):
            Counts.load(path)
    with monkeypatch.context() as future:
        future.setattr(parquet, "FORMAT_VERSION", 2)
        tokenmill.count(["a"], output=tmp_path / "new.parquet")
    with pytest.raises(TokenmillError, match=r"version 2.*upgrade"):
        tokenmill.train(tmp_path / "new.parquet")


ZIPF = {f"w{rank}": max(20_000 // rank, 1) for rank in range(1, 60_001)}


def selected(max_words, step, room):
    tally = WordCounts.concatenate(list(sum_runs([MemoryRun.of(tally_of(ZIPF))], 1)))
    parts = [tally.slice(start, min(start + step, len(ZIPF))) for start in range(0, len(ZIPF), step)]
    selection = PrioritySample(lambda: parts, max_words, room)
    words, weights = selection.take()
    assert (selection.words, selection.size) == (len(words), words.size)
    return selection.threshold, dict(zip(words.to_list(), weights.tolist(), strict=True))


def test_a_sample_keeps_frequent_words_and_stands_for_the_rest():
    threshold, sample = selected(8000, 60_000, 1 << 30)
    assert len(sample) == 8000
    assert all(sample[word] == count for word, count in ZIPF.items() if count > threshold + 1)
    rare = {word for word, count in ZIPF.items() if count <= threshold}
    stands_for = sum(weight for word, weight in sample.items() if word in rare)
    assert stands_for == pytest.approx(sum(map(ZIPF.get, rare)), rel=0.04)


def test_a_sample_does_not_depend_on_memory_or_on_how_words_arrive():
    assert selected(8000, 60_000, 1 << 30) == selected(8000, 700, 1 << 30) == selected(8000, 3000, 10)
    assert selected(60_000, 3000, 10) == (0, ZIPF)


def test_sampling_is_reported_and_recorded(capsys):
    summary = tokenmill.train(DOCUMENTS, like="gpt2", vocab_size=600, max_words=1000).summary
    assert summary["max_words"] == summary["trained_words"] == 1000 < summary["distinct_words"]
    assert f"training on 1,000 of the {summary['distinct_words']:,} distinct words" in capsys.readouterr().err
    assert tokenmill.train(DOCUMENTS, like="gpt2", vocab_size=600, split="pipeline").summary["max_words"] is None
