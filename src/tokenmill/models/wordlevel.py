"""WordLevel: encodes distinct words by looking them up, and trains by taking the commonest."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import TextError, TokenmillError
from tokenmill.jit.calls import Call
from tokenmill.jit.kernels import kernel, uses
from tokenmill.models.algorithms import BoundEncoder, Recipe, WordEncoder
from tokenmill.spec.models import WordLevel
from tokenmill.text.hashing import ABSENT, StringIndex, StringTable, find_string
from tokenmill.text.strings import NewWords, Strings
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
        call, ids, ends = self.bind(NewWords.of(words), words.size)
        if not call():
            unknown = np.flatnonzero(self._index.find(words) == ABSENT)
            raise TextError(
                f"this tokenizer has no token for {words[int(unknown[0])].decode()[:40]!r}, and its unknown token is "
                "not in its vocabulary; add that token to it"
            )
        return ids, ends

    def bind(self, words: NewWords, longest: int) -> BoundEncoder:
        ids, ends = np.empty(len(words.offsets) - 1, np.uint32), np.arange(len(words.offsets))
        return BoundEncoder(Call(_encode, self._index.table, self._ids, words, ids), ids, ends)


@kernel
def _encode(table: StringTable, known_ids: Int64s, words: NewWords, ids: Ids) -> bool:
    """Fills `ids` [words]. It stops at a word that needs a missing unknown token."""
    for word in range(words.filled[0]):
        begin = words.offsets[word]
        found = known_ids[find_string(table, words.text, begin, words.offsets[word + 1] - begin)]
        if found == ABSENT:
            return False
        ids[word] = found
    return True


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
