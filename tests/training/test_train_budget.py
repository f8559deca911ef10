"""What a refusal names is enough, and the budget changes no result. The benchmark measures the peaks."""

import json
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.counting import EAGER, as_counter

import tokenmill
from tokenmill import Corpus, TokenmillError
from tokenmill.corpus.corpus import as_corpus
from tokenmill.counts.counter import cut_documents
from tokenmill.counts.job import count_corpus
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import PrioritySample
from tokenmill.execution.resources import MIB, RunOptions
from tokenmill.models.bpe import parity
from tokenmill.models.bpe import train as bpe
from tokenmill.spec.presets import preset
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import get_spec
from tokenmill.training import selection, superwords

pytestmark = pytest.mark.kernels


def sentences(seed, letters, words):
    """Text in which the loose pattern of superwords finds nowhere to split."""
    rng = random.Random(seed)
    vocabulary = ["".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(300)]
    return " ".join(rng.choices(vocabulary, [1 / rank for rank in range(1, 301)], k=words))


DOCUMENTS = [sentences(seed % 3, "abcdefgh", 40 + seed) for seed in range(120)]


def ways_out(job, **options):
    with pytest.raises(TokenmillError, match="needs more memory") as caught:
        job(**options)
    memory, max_words = re.search(r"--memory (\d+M)(?:, or --max-words (\d+))?", str(caught.value)).groups()
    return memory, max_words and int(max_words)


def test_a_refusal_of_superwords_speaks_for_both_stages(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe, "estimate_memory", lambda words, size, recipe: size << 16)

    def train(**options):
        return tokenmill.train(DOCUMENTS, like="o200k", vocab_size=400, superwords=0.2, work_dir=tmp_path, **options)

    memory, max_words = ways_out(train, memory="400M")
    assert train(memory=memory).vocab_size == 400
    assert train(memory="400M", max_words=max_words).summary["superwords"]["trained_words"] == max_words


def test_no_number_of_words_is_named_when_the_vocabulary_alone_is_too_large(tmp_path, monkeypatch):
    old = tokenmill.train(DOCUMENTS, like="gpt2", vocab_size=500)
    monkeypatch.setattr(bpe, "BYTES_PER_TOKEN", MIB)

    def prune(**options):
        return tokenmill.prune(DOCUMENTS, tokenizer=old, vocab_size=400, work_dir=tmp_path, **options)

    memory, max_words = ways_out(prune, memory="400M")
    assert max_words is None and prune(memory=memory).vocab_size == 400


@pytest.mark.parametrize(
    "job",
    [
        lambda old: tokenmill.train(DOCUMENTS, like=old, memory="400M"),
        lambda old: tokenmill.count(DOCUMENTS, like=old, memory="400M"),
        lambda old: tokenmill.prune(DOCUMENTS, tokenizer=old, vocab_size=400, memory="400M"),
        lambda old: tokenmill.extend(DOCUMENTS, tokenizer=old, add=10, memory="400M"),
    ],
)
def test_an_old_vocabulary_that_is_too_large_is_refused_unparsed(tmp_path, job):
    (tmp_path / "tokenizer.json").write_text("," * 3_000_000)
    with pytest.raises(TokenmillError, match=r"the tokenizer .* needs more memory than the 400M"):
        job(tmp_path)


@pytest.mark.parametrize("options", [{}, {"max_words": 150}, {"parity": [1, 1, 1]}])
def test_words_that_are_too_many_to_rank_are_refused_and_never_sampled(tmp_path, monkeypatch, options):
    corpus = Corpus(DOCUMENTS[::3], DOCUMENTS[1::3], DOCUMENTS[2::3])

    def train(**more):
        return tokenmill.train(corpus, like="gpt2", vocab_size=400, work_dir=tmp_path, **options | more)

    expected = get_spec(train()).model
    monkeypatch.setattr(selection, "_LEAST_BYTES_PER_WORD", 2 * MIB)
    memory, max_words = ways_out(train, memory="400M")
    assert get_spec(train(memory=memory)).model == expected
    assert train(memory="400M", max_words=max_words).summary["trained_words"] <= max_words


def test_a_selection_knows_the_size_of_another():
    words = sorted({word for text in DOCUMENTS for word in text.split()})
    tally = WordCounts(Strings.of(words), np.arange(len(words)) % 7 + 1)
    chosen = PrioritySample(lambda: [tally], 300, 0)
    for other in (1, 100, 300, 500, None):
        real = PrioritySample(lambda: [tally], other, 0)
        count, size = chosen.size_under(other)
        assert count == real.words and real.size <= size <= real.size * (1.25 if other == 500 else 1)


def test_queues_of_languages_that_grow_at_every_push_give_the_same_merges(monkeypatch):
    corpus = Corpus(*([sentences(seed, "abcdefgh", 200)] for seed in range(6)))
    options = {"like": "gpt2", "vocab_size": 400, "parity": [1, 2, 1, 3, 1, 1], "parity_after": 20}
    expected = get_spec(tokenmill.train(corpus, **options)).model
    monkeypatch.setattr(parity, "_MORE_ENTRIES", 1)
    assert get_spec(tokenmill.train(corpus, **options)).model == expected


def test_documents_are_cut_before_a_space_or_between_characters():
    parts = cut_documents(Strings.of(["to be or not to be", "", "short", "中文中文中"]), 8).to_list()
    assert parts == ["to be or", " not to", " be", "", "short", "中文", "中文", "中"]


@pytest.mark.parametrize("batch_bytes", [300, 3000, MIB])
def test_long_documents_are_cut_alike_however_they_are_read(tmp_path, batch_bytes):
    texts = [sentences(0, "abcж", 9000), "short", "中" * 7000 + " a " + "😀" * 3000]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    settings = replace(superwords.build_long_word_settings(preset("o200k")), max_document_bytes=500)
    run = RunOptions.of(None, replace(EAGER, batch_bytes=batch_bytes, checkpoint_seconds=60), None, tmp_path / "work")
    with count_corpus(as_corpus(tmp_path / "a.jsonl"), settings, run) as counted:
        found, summary = as_counter(counted.counts), counted.counts.summary
    split = settings.spec.text_steps().in_library().pre_tokenizer.pre_tokenize_str
    assert found == Counter(word for part in cut_documents(Strings.of(texts), 500).to_list() for word, _ in split(part))
    assert (summary["documents"], summary["bytes"]) == (3, len("".join(texts).encode()))


def test_superwords_come_from_a_document_that_is_longer_than_their_sample(monkeypatch):
    monkeypatch.setattr(superwords, "SAMPLE_BYTES", 200_000)
    corpus = [sentences(0, "abcdefgh", 100_000), sentences(1, "stuvwxyz", 300)]
    made = tokenmill.train(corpus, like="o200k", vocab_size=700, superwords=0.1)
    spanning = [text for index in range(700) if len((text := made.decode([index])).split()) > 1]
    assert sum(set(text) <= set("abcdefgh ") for text in spanning) > 0.9 * len(spanning) > 30
