import random

import orjson
import pytest
from support.real import T5, XLMR, hub_file
from support.text import messy_documents, stdlib_documents
from support.words import LETTERS, library_word_ids, random_words, word_ids

from tokenmill.errors import TokenmillError
from tokenmill.models.unigram.encode import UnigramEncoder
from tokenmill.spec.models import BYTE_TOKENS, Unigram, parse_model

pytestmark = pytest.mark.kernels


def unigram(vocab, unk_id=0, byte_fallback=False):
    return Unigram(unk_id, list(vocab), byte_fallback)


def random_model(rng, letters):
    """Duplicates, ties, positive scores, missing characters and missing byte tokens are all likely."""
    pieces = random_words(rng, letters, rng.randint(1, 30), 4) + [""] * rng.randint(0, 1)
    pieces += [token for token in BYTE_TOKENS if rng.random() < 0.9] * rng.randint(0, 1)
    rng.shuffle(pieces)
    scores = rng.choice([[-1.0, -2.0, -3.0], [-0.1, -0.2, -0.3, -0.7], [0.0, 5.0, -20.0], [30.0, 31.0]])
    unk_id = rng.randrange(len(pieces)) if rng.random() < 0.85 else None
    return unigram([(piece, rng.choice(scores)) for piece in pieces], unk_id, rng.random() < 0.5)


def test_random_models_give_the_ids_of_the_library():
    rng = random.Random(0)
    for _ in range(600):
        letters = rng.sample(LETTERS, rng.randint(1, 4))
        model = random_model(rng, letters)
        words = random_words(rng, [*letters * 8, "z", "<0x61>"], 30, 14)
        encoder = UnigramEncoder(model, frozenset())
        expected = dict(zip(words, library_word_ids(model, words), strict=True))
        accepted = [word for word in words if expected[word] is not None]
        assert word_ids(encoder, accepted) == [expected[word] for word in accepted]
        for word in set(words) - set(accepted):
            with pytest.raises(TokenmillError, match="unk_id"):
                word_ids(encoder, [word])


def test_a_wide_vocabulary_gives_the_ids_of_the_library():
    rng = random.Random(1)
    letters = [chr(code) for code in [*range(128), *range(0x400, 0x440), *range(0x4E00, 0x4E80)]]
    pieces = random_words(rng, letters, 20_000, 3)
    model = unigram([(piece, -rng.randint(1, 999) / 64) for piece in pieces])
    words = random_words(rng, pieces, 2000, 5)
    assert word_ids(UnigramEncoder(model, frozenset()), words) == library_word_ids(model, words)


def test_hidden_pieces_never_match_text():
    model = unigram([("<unk>", 0.0), ("</s>", 0.0), ("xy", 0.0), *((letter, -5.0) for letter in "</s>unk")])
    words = ["</s>", "<unk>", "xy"]
    assert word_ids(UnigramEncoder(model, frozenset()), words) == [[1], [0], [2]]
    assert word_ids(UnigramEncoder(model, frozenset({0, 1, 2, 99})), words) == [[3, 4, 5, 6], [3, 7, 8, 9, 6], [0]]


def test_a_long_word_that_almost_matches_a_long_piece_everywhere():
    model = unigram([("<unk>", 0.0), ("a", -1.0), ("a" * 200_000 + "b", -1.0)])
    assert word_ids(UnigramEncoder(model, frozenset()), ["a" * 1_000_000 + "b"]) == [[1] * 800_000 + [2]]


def test_no_words():
    assert word_ids(UnigramEncoder(unigram([], None), frozenset()), []) == []


@pytest.mark.parametrize("repo", [T5, XLMR])
def test_real_models_break_ties_as_the_library_does(repo):
    model = parse_model(orjson.loads(hub_file(repo).read_bytes())["model"])
    words = [f"▁{word}" for text in [*messy_documents(0, 300), *stdlib_documents(200_000)] for word in text.split()]
    words += [f"{start}{mark * count}" for start in ("▁", "▁a", "x") for mark in "-.0=_*" for count in range(1, 40)]
    assert word_ids(UnigramEncoder(model, frozenset()), words) == library_word_ids(model, words)
