import math
import random
from collections import Counter
from dataclasses import replace
from functools import cache

import orjson
import pytest
from support.real import T5, hub_file
from support.text import every_character, messy_documents, stdlib_documents
from support.words import as_arrays, library_word_ids, word_ids
from tokenizers import Tokenizer, models, trainers

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.models.algorithms import Recipe
from tokenmill.models.unigram.encode import UnigramEncoder
from tokenmill.models.unigram.train import extend, train
from tokenmill.spec.models import BYTE_TOKENS, Unigram, parse_model

pytestmark = pytest.mark.kernels

SPECIAL = ("<pad>", "</s>", "<unk>")
CYRILLIC = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопщрстувшжыз")


def count_words(documents):
    return Counter(f"▁{word}" for document in documents for word in document.split())


@cache
def code(half):
    return count_words(stdlib_documents(1_000_000)[half::2])


def trained(counted, size, reserved=SPECIAL, threads=2, byte_fallback=False, **options):
    base = Unigram(0, [("<unk>", 0.0)], byte_fallback)
    model = train(base, *as_arrays(counted), Recipe(size, reserved, **options), threads)
    check(model)
    assert pieces_of(model)[: len(reserved)] == list(reserved)
    assert pieces_of(model)[model.unk_id] == "<unk>"
    return model


def check(model):
    assert all(math.isfinite(score) for _, score in model.vocab)
    assert len(set(pieces_of(model))) == len(model.vocab)
    assert library_word_ids(model, ["\U000e0100"]) != [None]


def pieces_of(model):
    return [piece for piece, _ in model.vocab]


def tokens(model, counted):
    """How often each id is used."""
    used = Counter()
    for ids, count in zip(word_ids(UnigramEncoder(model, frozenset()), counted), counted.values(), strict=True):
        for id_ in ids:
            used[id_] += count
    return used


def test_the_model_is_the_same_for_any_number_of_threads():
    one = trained(code(0), 2000, threads=1)
    assert one == trained(code(0), 2000, threads=2) == trained(code(0), 2000, threads=5)
    assert len(one.vocab) == 2000
    scores = [score for _, score in one.vocab[3:]]
    assert scores == sorted(scores, reverse=True)
    assert sum(map(math.exp, scores)) == pytest.approx(1, abs=0.02)
    assert library_word_ids(one, pieces_of(one)) == [[id_] for id_ in range(2000)]
    assert word_ids(UnigramEncoder(one, frozenset()), code(1)) == library_word_ids(one, code(1))


def test_held_out_text_needs_fewer_tokens_than_with_the_library():
    counted = count_words(document[:8000] for document in stdlib_documents(1_000_000)[::2])
    theirs = Tokenizer(models.Unigram())
    trainer = trainers.UnigramTrainer(
        vocab_size=1000, special_tokens=[*SPECIAL], unk_token="<unk>", show_progress=False
    )
    theirs.train_from_iterator(counted.elements(), trainer)
    model = parse_model(orjson.loads(theirs.to_str())["model"])
    assert tokens(trained(counted, 1000), code(1)).total() < tokens(model, code(1)).total()


@pytest.mark.parametrize("size", [600, 1500, 5000])
def test_awkward_text_gives_exactly_the_size_asked(size):
    counted = count_words(messy_documents(size, 300, extra=["<unk>", "<UNK>", "</s>", "<0x41>"]))
    model = trained(counted, size)
    assert len(model.vocab) == size
    assert not set(BYTE_TOKENS) & set(pieces_of(model))
    assert max(map(len, pieces_of(model))) == 16


def test_counts_above_32_bits_weigh_what_they_should():
    model = trained({"▁abc": 2**32, "▁bca": 2**55 + 1, "▁cab": 2**32 - 1, "▁x": 1}, 10)
    assert [piece for piece in pieces_of(model)[3:] if len(piece) > 1] == ["▁bca", "▁abc"]
    assert dict(model.vocab)["▁abc"] == pytest.approx(-23 * math.log(2), abs=0.01)


def test_byte_fallback_is_kept_and_the_spelling_of_a_byte_token_stays_text():
    counted = {"<0x41>": 1000, **{chr(code) * 2: 1 for code in range(0x4E00, 0x4F00)}}
    model = trained(counted, 300, (*SPECIAL, *BYTE_TOKENS), byte_fallback=True)
    pieces = pieces_of(model)
    assert model.byte_fallback and len(pieces) == 300
    spelled, unseen = library_word_ids(model, ["<0x41>", "é"])
    assert len(spelled) > 1 and "".join(pieces[id_] for id_ in spelled) == "<0x41>"
    assert [pieces[id_] for id_ in unseen] == ["<0xC3>", "<0xA9>"]


def test_a_reserved_character_is_not_repeated_and_is_scored_by_its_count():
    model = trained({"a\nb": 5, "\n": 5}, 5, ("<unk>", "\n"))
    assert sorted(pieces_of(model)) == ["\n", "<unk>", "a", "a\nb", "b"]
    assert model.vocab[1][1] < 0


def test_more_characters_than_have_a_symbol_of_their_own():
    counted = {character * 2: 2 for character in every_character()[:70_000]}
    assert len(trained(counted, 70_100).vocab) == 70_100


def test_options_shape_the_vocabulary():
    assert max(map(len, pieces_of(trained(code(0), 500, max_token_length=3))[3:])) == 3
    assert "ab" * 20 in pieces_of(trained({"ab" * 20: 9}, 6, max_token_length=10**9))
    limited = pieces_of(trained(code(0), 300, limit_alphabet=20, initial_alphabet="Ж"))[3:]
    assert len(limited) == 297 and "Ж" in limited
    assert len({*"".join(limited)}) == sum(len(piece) == 1 for piece in limited) == 20
    usual = trained(code(0), 500)
    assert usual != trained(code(0), 500, shrinking_factor=0.1)
    assert usual != trained(code(0), 500, n_sub_iterations=1)


@pytest.mark.parametrize(
    ("options", "size", "cause"),
    [
        ({}, 12, "the text has no more pieces of up to 16 characters"),
        ({"min_frequency": 5}, 11, "that occur 5 times or more"),
        ({"max_token_length": 1}, 8, "up to 1 characters"),
        ({"seed_size": 2}, 10, "seed_size"),
    ],
)
def test_a_smaller_vocabulary_says_why(options, size, cause, capsys):
    assert len(trained({"abc": 5, "de": 1}, 100, **options).vocab) == size
    said = capsys.readouterr().err
    assert f"has {size} tokens, not 100" in said and cause in said


def test_no_room_no_text_and_no_unknown_token():
    assert len(trained({}, 10).vocab) == 3
    bare = train(Unigram(None, []), *as_arrays({"abc": 1}), Recipe(3), 1)
    assert pieces_of(bare) == ["a", "b", "c"] and bare.unk_id is None
    with pytest.raises(TokenmillError, match="at least 6"):
        trained({"abc": 1}, 3)


@pytest.mark.parametrize("option", [{"shrinking_factor": 1.0}, {"n_sub_iterations": 0}, {"seed_size": 0}])
def test_options_that_cannot_work_are_refused(option):
    with pytest.raises(UsageError, match=next(iter(option))):
        trained({"abc": 1}, 10, **option)


def in_cyrillic(counted):
    return Counter({word.lower().translate(CYRILLIC): count for word, count in counted.items()})


def extended(model, counted, add, threads=2):
    size = len(model.vocab)
    result = extend(model, *as_arrays(counted), Recipe(size + add), threads)
    check(result)
    assert replace(result, vocab=result.vocab[:size]) == model
    assert len(result.vocab) == size + add
    return result


def test_extending_t5_serves_the_new_language_and_spares_the_old():
    t5 = parse_model(orjson.loads(hub_file(T5).read_bytes())["model"])
    model = extended(t5, in_cyrillic(code(0)), 500)
    assert model == extended(t5, in_cyrillic(code(0)), 500, threads=1)
    assert sum(id_ >= len(t5.vocab) for id_ in tokens(model, in_cyrillic(code(0)))) >= 495
    assert tokens(model, in_cyrillic(code(1))).total() < 0.6 * tokens(t5, in_cyrillic(code(1))).total()
    english = {word: count for word, count in code(1).items() if word[1:].isalpha()}
    assert tokens(model, english).total() <= tokens(t5, english).total()


def test_extending_in_the_same_script_adds_pieces_that_are_used():
    old = trained(code(0), 1000)
    model = extended(old, code(1), 200)
    assert set(range(1000, 1200)) <= set(tokens(model, code(1)))
    assert tokens(model, code(1)).total() < 0.92 * tokens(old, code(1)).total()
    assert tokens(model, code(0)).total() < tokens(old, code(0)).total()


@pytest.mark.parametrize(("byte_fallback", "characters"), [(False, 10), (True, 5)])
def test_extending_by_fewer_tokens_than_new_characters_says_so(byte_fallback, characters, capsys):
    old = trained({"abc": 3}, 266, (*SPECIAL, *BYTE_TOKENS), byte_fallback=byte_fallback)
    rng = random.Random(0)
    counted = Counter("".join(rng.choices("абвгдежзиклмноп", k=3)) for _ in range(500))
    added = pieces_of(extended(old, counted, 10))[-10:]
    assert sum(len(piece) == 1 for piece in added) == characters
    assert f"the {15 - characters} rarest new characters" in capsys.readouterr().err
