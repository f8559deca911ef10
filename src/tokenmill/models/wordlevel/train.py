"""WordLevel training: the commonest words, and of equally common ones the first in code point order."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.models.recipe import Recipe
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s, Json

MAX_WORDS = 4_000_000

_BYTES_PER_WORD = 200


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    return words * _BYTES_PER_WORD + 4 * size


def train(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    if len(recipe.reserved) > recipe.vocab_size:
        raise TokenmillError(f"the added tokens do not fit; raise --vocab-size to at least {len(recipe.reserved):,}")
    reserved = {token: index for index, token in enumerate(recipe.reserved)}
    return extend({**model, "vocab": reserved}, words, counts, recipe, threads)


def extend(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    vocab, longest = model["vocab"], recipe.max_token_length or words.size
    frequent = np.flatnonzero(counts >= recipe.min_frequency)
    ranked = sorted(zip((-counts[frequent]).tolist(), words.take(frequent).to_list(), strict=True))
    new = [word for _, word in ranked if word not in vocab and len(word) <= longest][: recipe.vocab_size - len(vocab)]
    if (size := len(vocab) + len(new)) < recipe.vocab_size:
        progress.note(f"the vocabulary has {size:,} tokens, not {recipe.vocab_size:,}: the text has no more words")
    numbered = enumerate(new, max(vocab.values(), default=-1) + 1)
    return {**model, "vocab": vocab | {word: index for index, word in numbered}}
