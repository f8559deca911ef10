import random

import pytest
from support.words import LETTERS, library_word_ids, random_words, word_ids

from tokenmill.errors import TokenmillError
from tokenmill.models.wordpiece import WordPieceEncoder
from tokenmill.spec.models import WordPiece

pytestmark = pytest.mark.kernels


def wordpiece(tokens, prefix="##", max_characters=100):
    vocab = {token: 2 * index for index, token in enumerate(dict.fromkeys(tokens))}
    return WordPiece(vocab=vocab, continuing_subword_prefix=prefix, max_input_chars_per_word=max_characters)


def test_random_models_give_the_ids_of_the_library():
    rng = random.Random(0)
    for _ in range(600):
        letters = rng.sample(LETTERS, rng.randint(1, 4))
        prefix = rng.choice(["##", "##", "", "a", "▁"])
        tokens = [rng.choice(["", prefix]) + word for word in random_words(rng, letters, rng.randint(0, 60), 3)]
        tokens += [token for token in ("[UNK]", "[UNK]", prefix, "") if rng.random() < 0.6]
        model = wordpiece(tokens, prefix, rng.choice([0, 5, 100, 2**64 - 1]))
        words = random_words(rng, [*letters * 8, "#", "[UNK]"], 30, 9)
        encoder = WordPieceEncoder(model, frozenset())
        expected = dict(zip(words, library_word_ids(model, words), strict=True))
        accepted = [word for word in words if expected[word] is not None]
        assert word_ids(encoder, accepted) == [expected[word] for word in accepted]
        for word in set(words) - set(accepted):
            with pytest.raises(TokenmillError, match=r"\[UNK\]"):
                word_ids(encoder, [word])


def test_hidden_tokens_never_match_text():
    model = wordpiece(["[UNK]", "[SEP]", "[", "##SEP]"])
    assert word_ids(WordPieceEncoder(model, frozenset()), ["[SEP]", "?"]) == [[2], [0]]
    assert word_ids(WordPieceEncoder(model, frozenset({0, 2})), ["[SEP]", "?"]) == [[4, 6], [0]]


def test_a_long_word_with_no_limit():
    model = wordpiece(["[UNK]", "a", "##a", "##aa"], max_characters=10**9)
    assert word_ids(WordPieceEncoder(model, frozenset()), ["a" * 1_000_000]) == [[2, *[6] * 499_999, 4]]
