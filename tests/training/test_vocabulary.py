"""Weights, parity, superwords and competing characters, each against a reference."""

import json
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import tokenizers
from support.command import run, write_jsonl
from support.counting import EAGER, as_counter
from support.pipelines import patterns_of
from support.text import messy_documents, stdlib_documents
from tokenizers import pre_tokenizers

import tokenmill
from tokenmill import Corpus, TokenmillError
from tokenmill.counts.counts import iter_tallies
from tokenmill.counts.sampling import PrioritySample
from tokenmill.counts.table import WordTable
from tokenmill.progress import Phase
from tokenmill.spec.steps import BYTE_CHARACTERS, O200K
from tokenmill.tokenizer.tokenizer import get_spec

pytestmark = pytest.mark.kernels


def language(seed, letters, documents=30):
    """Made-up words with Zipf's frequencies."""
    rng = random.Random(seed)
    words = ["".join(rng.choices(letters, k=rng.randint(1, 7))) for _ in range(300)]
    return [" ".join(rng.choices(words, [1 / rank for rank in range(1, 301)], k=60)) for _ in range(documents)]


LATIN, CYRILLIC, MIXED = language(0, "abcdefgh", 60), language(1, "абвгдежз"), language(2, "abcxyzж", 10)
CODE = [text for text in stdlib_documents(12_000) if "<|" not in text]


def size_of(documents):
    return len("".join(documents).encode())


def model_of(tokenizer):
    return get_spec(tokenizer).model


def tokens_in(tokenizer, documents):
    return sum(map(len, tokenizer.encode_batch(documents)))


@pytest.mark.parametrize("like", ["gpt2", "mistral", "bert", "unigram"])
def test_whole_weights_give_the_vocabulary_of_a_repeated_corpus(like):
    options = {"like": like, "vocab_size": 450}
    repeated = model_of(tokenmill.train(LATIN * 2 + CYRILLIC * 7, **options))
    weights = [2 * size_of(LATIN), 7 * size_of(CYRILLIC)]
    assert model_of(tokenmill.train(Corpus(LATIN, CYRILLIC), weights=weights, **options)) == repeated
    latin, cyrillic = (tokenmill.count(text, like=like) for text in (LATIN, CYRILLIC))
    assert model_of(tokenmill.train([latin, cyrillic], weights=weights, **options)) == repeated
    assert model_of(tokenmill.train(2 * latin + cyrillic * 7, **options)) == repeated
    assert model_of(tokenmill.train(LATIN + CYRILLIC, **options)) != repeated


def test_extend_takes_weights():
    old = tokenmill.train(MIXED, like="gpt2", vocab_size=300)
    weighted = tokenmill.extend(Corpus(LATIN, CYRILLIC), old, add=80, weights=[size_of(LATIN), 5 * size_of(CYRILLIC)])
    assert model_of(weighted) == model_of(tokenmill.extend(LATIN + CYRILLIC * 5, old, add=80))


def test_a_fraction_rounds_without_bias_whatever_the_runs(tmp_path):
    text = messy_documents(1, 300)
    counts, exact = tokenmill.count(text), as_counter(tokenmill.count(text))
    for factor in (2.5, 0.3):
        scaled = as_counter(counts * factor)
        assert all(abs(scaled[word] - count * factor) < 1 for word, count in exact.items()) and min(scaled.values()) > 0
        assert scaled.total() == pytest.approx(exact.total() * factor, rel=0.02)
        (tokenmill.count(text, memory=EAGER) * factor).save(tmp_path / f"{factor}.parquet")
        assert as_counter(tokenmill.Counts.load(tmp_path / f"{factor}.parquet")) == scaled
    assert (counts * 3).summary == (counts + counts + counts).summary
    for bad in (0, -1, float("nan"), 1e30):
        with pytest.raises(TokenmillError, match="number above 0"):
            counts * bad


def test_the_command_weighs_text_and_saved_counts_and_reports_each_source(tmp_path):
    latin, saved = write_jsonl(tmp_path / "latin.jsonl", LATIN), tmp_path / "cyrillic.parquet"
    tokenmill.count(CYRILLIC, like="gpt2", output=saved)
    done = run("train", latin, saved, "--weights", "1,3", "--vocab-size", "500", "-o", tmp_path / "tok", "--json")
    made = tokenmill.Tokenizer.load(tmp_path / "tok")
    assert json.loads(done.stdout)["sources"] == [
        {"name": name, "documents": len(text), "bytes": size_of(text), "share": pytest.approx(share)}
        | {"bytes_per_token": size_of(text) / tokens_in(made, text)}
        for name, text, share in (("latin.jsonl", LATIN, 0.25), ("cyrillic.parquet", CYRILLIC, 0.75))
    ]
    assert "75.0% of the mix" in done.stderr


def test_alpha_runs_from_equal_shares_to_shares_by_size():
    def train(**options):
        return tokenmill.train(Corpus(iter(LATIN), iter(MIXED)), vocab_size=400, **options)

    assert model_of(train(alpha=1)) == model_of(train())
    assert model_of(train(alpha=0)) == model_of(train(weights=[1, 1], memory=EAGER))
    larger, smaller = (source["share"] for source in train(alpha=0.5).summary["sources"])
    assert larger / smaller == pytest.approx((size_of(LATIN) / size_of(MIXED)) ** 0.5)


@pytest.mark.parametrize(
    ("ratios", "after", "least"), [([1, 1, 1], 0, 0), ([1, 1.8, 1.1], 0, 0), ([1, 2, 1], 40, 0), ([1, 1, 3], 5, 3)]
)
def test_parity_gives_the_merges_of_the_library(ratios, after, least):
    languages = [LATIN + CODE, CYRILLIC, MIXED]
    options = {"parity": ratios, "parity_after": after, "min_frequency": least}
    ours = tokenmill.train(Corpus(*languages), like="gpt2", vocab_size=257 + 900, **options)
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.ParityBpeTrainer(
        num_merges=900, variant="base", global_merges=after, min_frequency=least, show_progress=False
    )
    trainer.train_from_iterator(theirs, train_iterators=list(map(iter, languages)), ratio=ratios)
    assert model_of(ours).merges == json.loads(theirs.to_str())["model"]["merges"]


def test_a_language_without_pairs_leaves_its_turns_to_the_others():
    made = tokenmill.train(Corpus(["xy"], [""], LATIN), like="mistral", vocab_size=500, parity=[9, 1, 1], max_words=200)
    assert made.vocab_size == 500 and made.token_to_id("▁xy") and made.summary["trained_words"] == 200


def naive_superwords(documents, first_size, size):
    """Both stages as the textbook has them."""
    tokens, merges = sorted(BYTE_CHARACTERS), []

    def allowed(token):
        text = bytes(map(BYTE_CHARACTERS.index, token))
        return len(text.split()) <= 4 and b": " not in text and token not in tokens

    def merged(word, pair):
        result = []
        for symbol in word:
            if result and (result[-1], symbol) == pair:
                result[-1] += symbol
            else:
                result.append(symbol)
        return result

    for pattern, target in ((O200K, first_size), (patterns_of("superbpe")[0], size)):
        split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        steps = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
        counts = Counter(word for text in documents for word, _ in steps.pre_tokenize_str(text))
        words = list(map(list, counts))
        for pair in merges:
            words = [merged(word, pair) for word in words]
        while len(tokens) + 1 < target:
            pairs, ids = Counter(), {token: index for index, token in enumerate(tokens)}
            for word, count in zip(words, counts.values(), strict=True):
                for pair in pairwise(word):
                    pairs[pair] += count
            ranked = sorted(pairs, key=lambda pair: (-pairs[pair], ids[pair[0]], ids[pair[1]]))
            merges.append(next(pair for pair in ranked if allowed("".join(pair))))
            tokens.append("".join(merges[-1]))
            words = [merged(word, merges[-1]) for word in words]
    return list(map(list, merges))


PHRASES = ["so: one of the best of all of it, и ещё 12345\nof the\tbest" * 3] * 9 + [text[:2500] for text in CODE[:2]]


def test_superwords_are_those_of_a_naive_reference_and_load_everywhere(tmp_path):
    from transformers import AutoTokenizer

    made = tokenmill.train(PHRASES, like="o200k", vocab_size=500, superwords=0.3, output=tmp_path / "tok")
    assert model_of(made).merges == naive_superwords(PHRASES, 350, 500)
    assert max(len(made.decode([index]).split()) for index in range(500)) == 4
    assert made.summary["superwords"]["tokens"] == 150
    assert get_spec(made).pre_tokenizer.to_json()["pretokenizers"][0]["pattern"]["Regex"] == patterns_of("superbpe")[0]
    texts, automatic = PHRASES + messy_documents(4, 40), AutoTokenizer.from_pretrained(tmp_path / "tok")
    ids = [each.tolist() for each in made.encode_batch(texts, parse_special=True)]
    assert ids == [
        each.ids for each in tokenizers.Tokenizer.from_file(str(tmp_path / "tok/tokenizer.json")).encode_batch(texts)
    ]
    assert ids == automatic(texts)["input_ids"]


def test_superwords_take_weights():
    options = {"like": "o200k", "vocab_size": 500, "superwords": 0.3}
    made = tokenmill.train(Corpus(LATIN, PHRASES), weights=[size_of(LATIN), 3 * size_of(PHRASES)], **options)
    assert model_of(made) == model_of(tokenmill.train(LATIN + PHRASES * 3, **options))
    assert made.summary["sources"][1]["bytes_per_token"] == size_of(PHRASES) / tokens_in(made, PHRASES)


def test_sampled_superwords_resume_and_depend_on_the_options_alone(tmp_path, monkeypatch, capsys):
    corpus = write_jsonl(tmp_path / "corpus.jsonl", CODE + LATIN)
    options = {"like": "o200k", "vocab_size": 600, "superwords": 0.3, "max_words": 150}
    unbroken = tokenmill.train(corpus, **options)
    assert unbroken.summary["superwords"]["trained_words"] == 150 < unbroken.summary["superwords"]["distinct_words"]
    assert "distinct long words" in capsys.readouterr().err

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tokenmill.training.superwords.merge_more", interrupt)
        tokenmill.train(corpus, work_dir=tmp_path / "work", memory=EAGER, **options)
    monkeypatch.setattr(WordTable, "add", interrupt)  # Nothing is counted again.
    assert model_of(tokenmill.train(corpus, work_dir=tmp_path / "work", **options)) == model_of(unbroken)
    assert not list((tmp_path / "work").iterdir())


def test_a_sample_keeps_to_its_bytes_however_the_words_arrive():
    [tally] = iter_tallies(tokenmill.count(messy_documents(5, 300)), 1, Phase("", None, "", 0))
    count = len(tally.counts)
    parts = [tally.slice(start, min(start + 50, count)) for start in range(0, count, 50)]
    whole, streamed = (PrioritySample(lambda at=at: at, None, 0, 2000).take() for at in ([tally], parts))
    assert 2000 - tally.words.lengths.max() <= whole.words.size <= 2000 < tally.words.size
    assert (whole.words.to_list(), whole.counts.tolist()) == (streamed.words.to_list(), streamed.counts.tolist())


def test_competing_characters_save_the_most_that_any_number_of_merges_can():
    rng = random.Random(0)
    text = LATIN + [
        "".join(rng.choices([chr(0x4E00 + at) for at in range(200)], range(200, 0, -1), k=9)) for _ in range(150)
    ]
    text += ["Q~"]
    made = tokenmill.train(text, like="mistral", vocab_size=259 + 150, characters="compete")
    assert made.vocab_size == 259 + 150 and made.token_to_id("Q") is None
    assert [made.decode(ids) for ids in made.encode_batch(text)] == text
    assert tokens_in(made, text) < tokens_in(tokenmill.train(text, like="mistral", vocab_size=259 + 150), text)

    full, counts = (
        get_spec(tokenmill.train(text, like="mistral", vocab_size=900)),
        Counter("▁" + "▁".join(text).replace(" ", "▁")),
    )
    ranked, totals = sorted(counts, key=lambda at: -counts[at] * (len(at.encode()) - 1)), []
    for number in range(141):
        merges = full.model.merges[:number]
        characters = list(dict.fromkeys([*"".join(map("".join, merges)), *ranked]))[: 150 - number]
        tokens = [*list(full.model.vocab)[:259], *characters, *map("".join, merges)]
        if set("".join(map("".join, merges))) <= set(characters):
            model = replace(full.model, vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
            totals.append(
                sum(map(len, full.with_model(model).in_library().encode_batch(text, add_special_tokens=False)))
            )
    assert tokens_in(made, text) == min(totals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "1 values and the corpus has 2 sources"),
        ({"weights": [1, 0]}, "numbers above 0"),
        ({"weights": "1,2"}, "numbers above 0"),
        ({"weights": [1, 1e300]}, "too far apart"),
        ({"weights": [1, 1], "alpha": 0.5}, "only one"),
        ({"alpha": 2}, "from 0"),
        ({"parity": [1, 1, 1]}, "3 values"),
        ({"parity": [1, 1], "alpha": 0.5}, "leave out"),
        ({"parity": [1, 1], "like": "unigram"}, "this base is Unigram"),
        ({"parity_after": 5}, "give that too"),
        ({"superwords": 1}, "between 0 and 1"),
        ({"superwords": 0.9}, "smaller share"),
        ({"superwords": 0.1, "like": "mistral"}, "byte-level"),
        ({"characters": "compete"}, "byte fallback"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(TokenmillError, match=re.escape(message)):
        tokenmill.train(Corpus(LATIN, MIXED), vocab_size=400, **options)


def test_sources_that_cannot_serve_are_refused():
    with pytest.raises(TokenmillError, match="has no text"):
        tokenmill.train(Corpus(LATIN, [""]), vocab_size=400, alpha=0.3)
    with pytest.raises(TokenmillError, match="needs text"):
        tokenmill.train(tokenmill.count(LATIN), vocab_size=400, superwords=0.1)
    with pytest.raises(TokenmillError, match="reads the text twice"):
        tokenmill.train(iter(LATIN), vocab_size=400, superwords=0.1)
