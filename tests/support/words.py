"""Random words and vocabularies over a few letters, and the ids that encoders give them."""

from itertools import pairwise

import numpy as np

from tokenmill.spec import library
from tokenmill.text.strings import Strings

LETTERS = "ab\x00#é▁中😀"


def random_words(rng, letters, count, longest):
    return ["".join(rng.choices(letters, k=rng.randint(1, longest))) for _ in range(count)]


def as_arrays(counted):
    return Strings.of(counted), np.array([*counted.values()], np.int64)


def word_ids(encoder, words):
    ids, offsets = encoder.encode(Strings.of(words))
    assert len(offsets) == len(words) + 1
    assert offsets[-1] == len(ids)
    return [ids[begin:end].tolist() for begin, end in pairwise(offsets)]


def library_word_ids(model, words):
    """None stands for a word that the library refuses."""
    tokenize = library.load({"version": "1.0", "model": model.to_json()}).model.tokenize

    def ids(word):
        try:
            return [token.id for token in tokenize(word)]
        except Exception:
            return None

    return [ids(word) for word in words]
