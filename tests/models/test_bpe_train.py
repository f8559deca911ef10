import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers
from support import naive_bpe
from support import pipelines as p
from support.pipelines import json_of
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill.models import wordpiece
from tokenmill.models.algorithms import Recipe
from tokenmill.models.bpe import train as bpe
from tokenmill.models.bpe.train import extend
from tokenmill.spec.models import BYTE_TOKENS, parse_model
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels

BPE_PRESETS = ["llama3", "gpt2", "o200k", "qwen2", "qwen3.5", "deepseek", "tekken", "llama2", "mistral", "gemma"]
EMPTY = {"type": "BPE", "vocab": {}, "merges": []}


def fit(counts, recipe, model=EMPTY, how=bpe.train):
    return how(parse_model(model), Strings.of(counts), np.array(list(counts.values()), np.int64), recipe, 1).to_json()


def random_counts(rng):
    letters = rng.choice(["a", "ab", "abc", "abé中😀"])
    words = ("".join(rng.choices(letters, k=rng.choice([1, 2, 3, 5, 9, 80]))) for _ in range(rng.randint(1, 25)))
    return {word: rng.choice([1, 1, 2, 3, 1000, 2**40]) for word in words}


@pytest.mark.parametrize("seed", range(4))
def test_merges_are_those_of_the_naive_trainer(seed):
    rng = random.Random(seed)
    for _ in range(60):
        counts, size = random_counts(rng), rng.randint(25, 90)
        prefix, suffix = rng.choice(["", "", "##"]), rng.choice(["", "", "</w>"])
        longest, rarest = rng.choice([None, None, 1, 2, 3, 7]), rng.choice([0, 0, 2, 4])
        model = {**EMPTY, "continuing_subword_prefix": prefix, "end_of_word_suffix": suffix}
        trained = fit(counts, Recipe(size, max_token_length=longest, min_frequency=rarest), model)
        expected = naive_bpe.train(counts, size, prefix=prefix, suffix=suffix, max_length=longest, min_frequency=rarest)
        assert (list(trained["vocab"]), trained["merges"]) == expected


def test_long_tokens_lose_occurrences_to_each_other_as_in_the_naive_trainer():
    rng = random.Random(0)
    for _ in range(10):
        blocks = [letter * 32 for letter in "abcd"]
        counts = {"".join(rng.choices(blocks, k=rng.randint(1, 5))): rng.randint(1, 9) for _ in range(12)}
        trained = fit(counts, Recipe(60))
        assert (list(trained["vocab"]), trained["merges"]) == naive_bpe.train(counts, 60)


@pytest.mark.parametrize("preset", BPE_PRESETS)
def test_pipeline_split_gives_the_vocabulary_and_merges_of_the_library(preset):
    documents = [*messy_documents(5, 300), *"".join(stdlib_documents(150_000)).split("\n\n")]
    ours = json_of(tokenmill.train(documents, like=preset, vocab_size=2500, split="pipeline", quiet=True))
    reserved = [token["content"] for token in ours["added_tokens"]]
    byte_fallback = ours["model"]["byte_fallback"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=2500,
        special_tokens=reserved + list(BYTE_TOKENS) * byte_fallback,
        initial_alphabet=[] if byte_fallback else tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    library = p.in_library(p.make_spec(ours["normalizer"], ours["pre_tokenizer"]))
    library.train_from_iterator(documents, trainer)
    theirs = json.loads(library.to_str())["model"]
    assert len(ours["model"]["vocab"]) == 2500
    assert ours["model"]["vocab"] == theirs["vocab"]
    assert ours["model"]["merges"] == theirs["merges"]


def test_a_word_counted_three_billion_times_wins_its_merges():
    trained = fit({"ab": 2_000_000_000, "xyz": 3_000_000_000, "cd": 2**32 + 1, "ef": 7}, Recipe(20))
    assert trained["merges"] == [["c", "d"], ["x", "y"], ["xy", "z"], ["a", "b"], ["e", "f"]]


def test_byte_token_spellings_and_reserved_tokens_are_never_learned():
    trained = fit({"<0x41>": 50, "<s>": 40, "<0x4G>": 1}, Recipe(300, reserved=("<s>",)))
    made = {left + right for left, right in trained["merges"]}
    assert "<0x4G>" in made and not made & {"<0x41>", "<s>"}


def test_rare_characters_give_way_to_byte_tokens_and_keep_their_neighbours_apart():
    counts = {"aab": 100, "bba": 90, **{f"c{chr(0x4E00 + index)}d": 1 for index in range(500)}}
    trained = fit(counts, Recipe(264, reserved=BYTE_TOKENS), {**EMPTY, "byte_fallback": True})
    assert list(trained["vocab"])[256:] == ["a", "b", "c", "d", "aa", "aab", "ba", "bba"]


def test_a_limited_alphabet_joins_the_neighbours_as_upstream_does():
    assert fit({"axb": 1, "a": 5, "b": 5}, Recipe(9, limit_alphabet=2))["merges"] == [["a", "b"]]


def test_a_vocabulary_that_cannot_be_filled_says_why(capsys):
    assert len(fit({"abc": 1}, Recipe(50))["vocab"]) == 5
    assert "5 tokens, not 50" in capsys.readouterr().err


def test_affixes_that_collide_with_the_text_still_give_the_size_asked_for():
    rng = random.Random(0)
    counts = Counter("".join(rng.choices("##a", k=rng.randint(1, 9))) for _ in range(400))
    trained = fit(counts, Recipe(60), {**EMPTY, "continuing_subword_prefix": "##"})
    assert sorted(trained["vocab"].values()) == list(range(60))
    assert p.in_library({"model": trained}).get_vocab_size() == 60


def test_wordpiece_is_as_good_as_the_librarys_and_the_same_every_time():
    train, held_out = stdlib_documents(600_000)[::2], stdlib_documents(600_000)[1::2]
    ours = [json_of(tokenmill.train(train, like="bert", vocab_size=2000, threads=n, quiet=True)) for n in (1, 2)]
    assert ours[0] == ours[1]
    library = p.in_library(ours[0])
    our_tokens = sum(map(len, p.library_ids(library, held_out)))
    specials = [token["content"] for token in ours[0]["added_tokens"]]
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=2000, special_tokens=specials, show_progress=False)
    library.train_from_iterator(train, trainer)
    assert our_tokens == pytest.approx(sum(map(len, p.library_ids(library, held_out))), rel=0.005)


@pytest.mark.parametrize("seed", range(20))
def test_extending_goes_on_exactly_where_training_stopped(seed):
    counts = random_counts(random.Random(seed))
    assert fit(counts, Recipe(40), fit(counts, Recipe(15)), extend) == fit(counts, Recipe(40))


def test_extending_wordpiece_adds_missing_characters_and_whole_words():
    old = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    old["vocab"] = {"[UNK]": 0, "a": 1, "##b": 2}
    extended = fit({"abя": 9, "ab": 1}, Recipe(6), old, wordpiece.extend)
    assert extended == {**old, "vocab": {**old["vocab"], "##я": 3, "ab": 4, "abя": 5}}


def test_too_much_text_is_refused_with_the_way_out():
    with pytest.raises(tokenmill.TokenmillError, match="--max-words"):
        fit({"abcdef": 1}, Recipe(10, max_cells=5))


def test_mistral_on_source_code_learns_indentation_and_no_token_across_words():
    spaces = stdlib_documents(1_000_000)
    code = [*spaces, *(document.replace("    ", "\t") for document in spaces[::3])]
    tokenizer = tokenmill.train(code, like="mistral", vocab_size=4000, quiet=True)
    learned = [left + right for left, right in json_of(tokenizer)["model"]["merges"]]
    assert {"▁▁▁▁", "\n▁▁▁▁▁▁▁", "\n\t\t", ":\n\t\t"} <= set(learned)
    assert max(len(token.replace("▁", " ").split()) for token in learned) == 1
    assert max(map(len, learned)) == 16
    assert not any(character.isdigit() for token in learned for character in token)
    unseen = "def 新しい(x):\n\treturn '🦊' + \"ᚠ\""
    assert tokenizer.decode(tokenizer.encode(unseen)) == unseen
