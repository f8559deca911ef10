"""WordLevel: encodes distinct words by looking them up, and trains by taking the commonest."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import TextError, TokenmillError
from tokenmill.jit.kernels import uses
from tokenmill.models.algorithms import Recipe, WordEncoder
from tokenmill.spec.models import WordLevel
from tokenmill.text.hashing import ABSENT, StringIndex
from tokenmill.text.strings import Strings
from tokenmill.types import Ids, Int64s

MAX_WORDS = {"auto": 4_000_000}
BYTES_PER_TOKEN = 800  # The finished vocabulary is checked in tokenmill's encoder and in the library's at once.

_BYTES_PER_WORD = 200


@uses(StringIndex)
class WordLevelEncoder(WordEncoder):
    def __init__(self, model: WordLevel, hidden: frozenset[int]) -> None:
        vocab = {token: index for token, index in model.vocab.items() if index not in hidden}
        self._index = StringIndex(Strings.of(vocab))
        self._ids = np.array([*vocab.values(), model.vocab.get(model.unk_token, ABSENT)])  # ABSENT is the last.

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        ids = self._ids[self._index.find(words)]
        if len(unknown := np.flatnonzero(ids == ABSENT)):
            raise TextError(
                f"this tokenizer has no token for {words[int(unknown[0])].decode()[:40]!r}, and its unknown token is "
                "not in its vocabulary; add that token to it"
            )
        return ids.astype(np.uint32), np.arange(len(words) + 1)


def estimate_memory(words: int, size: int, recipe: Recipe) -> int:
    return words * _BYTES_PER_WORD + 4 * size + min(recipe.vocab_size, words) * BYTES_PER_TOKEN


def train(model: WordLevel, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> WordLevel:
    """The commonest words, and of equally common ones the first in code point order."""
    if len(recipe.reserved) > recipe.vocab_size:
        raise TokenmillError(f"the added tokens do not fit; raise --vocab-size to at least {len(recipe.reserved):,}")
    vocab, longest = dict.fromkeys(recipe.reserved), recipe.max_token_length or words.size
    frequent = np.flatnonzero(counts >= recipe.min_frequency)
    ranked = sorted(zip((-counts[frequent]).tolist(), words.take(frequent).to_list(), strict=True))
    new = [word for _, word in ranked if word not in vocab and len(word) <= longest][: recipe.vocab_size - len(vocab)]
    if (size := len(vocab) + len(new)) < recipe.vocab_size:
        progress.note(f"the vocabulary has {size:,} tokens, not {recipe.vocab_size:,}: the text has no more words")
    return model.blank([*vocab, *new], model.unk_token)
