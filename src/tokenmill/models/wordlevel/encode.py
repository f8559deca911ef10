"""WordLevel encoding of distinct words."""

import numpy as np

from tokenmill.errors import TextError
from tokenmill.models.algorithms import WordEncoder
from tokenmill.spec.models import WordLevel
from tokenmill.text.hashing import ABSENT, StringIndex
from tokenmill.text.strings import Strings
from tokenmill.types import Ids, Int64s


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
