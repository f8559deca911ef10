"""Shrinks a WordPiece vocabulary. A word whose tokens all stay is split as before."""

import numpy as np

from tokenmill.models.pruning import prune_in_rounds
from tokenmill.spec.models import WordPiece
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Int64s


def prune(model: WordPiece, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
    """Tokens that the corpus does not use are preferred in the order of their ids, which is roughly by frequency."""
    return prune_in_rounds(model, words, counts, fixed, size, threads, _split_sizes, lambda: list(model.vocab.items()))


def _split_sizes(model: WordPiece) -> Int64s:
    """The tokens that longest-first matching would give for each token's text, were that token gone."""
    vocab, prefix = model.vocab, model.continuing_subword_prefix

    def split_size(token: str) -> int:
        lead = prefix if token.startswith(prefix) else ""
        rest, size = token[len(lead) :], 0
        longest = len(rest) - 1
        while rest:
            length = next((n for n in range(longest, 1, -1) if lead + rest[:n] in vocab), 1)
            lead, rest, size = prefix, rest[length:], size + 1
            longest = len(rest)
        return size

    return np.fromiter(map(split_size, vocab), np.int64)
