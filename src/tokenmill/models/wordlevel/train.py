"""WordLevel training: the commonest words, and of equally common ones the first in code point order."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.models.recipe import Recipe
from tokenmill.spec.models import WordLevel
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

MAX_WORDS = {"auto": 4_000_000}
BYTES_PER_TOKEN = 800  # The finished vocabulary is checked in tokenmill's encoder and in the library's at once.

_BYTES_PER_WORD = 200


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    return words * _BYTES_PER_WORD + 4 * size + min(recipe.vocab_size, words) * BYTES_PER_TOKEN


def train(model: WordLevel, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> WordLevel:
    if len(recipe.reserved) > recipe.vocab_size:
        raise TokenmillError(f"the added tokens do not fit; raise --vocab-size to at least {len(recipe.reserved):,}")
    vocab, longest = dict.fromkeys(recipe.reserved), recipe.max_token_length or words.size
    frequent = np.flatnonzero(counts >= recipe.min_frequency)
    ranked = sorted(zip((-counts[frequent]).tolist(), words.take(frequent).to_list(), strict=True))
    new = [word for _, word in ranked if word not in vocab and len(word) <= longest][: recipe.vocab_size - len(vocab)]
    if (size := len(vocab) + len(new)) < recipe.vocab_size:
        progress.note(f"the vocabulary has {size:,} tokens, not {recipe.vocab_size:,}: the text has no more words")
    return model.blank([*vocab, *new], model.unk_token)
