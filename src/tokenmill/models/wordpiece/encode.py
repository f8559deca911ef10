"""WordPiece encoding: the longest token that fits, again and again."""

from typing import NamedTuple

import numpy as np

from tokenmill.errors import TextError
from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import load8
from tokenmill.models.algorithms import WordEncoder
from tokenmill.models.trie import NONE, ROOT, Trie, build_trie, find_node, longest_prefix
from tokenmill.spec.models import WordPiece
from tokenmill.text.strings import Strings
from tokenmill.text.utf8 import is_continuation
from tokenmill.types import Bytes, Ids, Int64s

_NO_LIMIT = 1 << 62


class _Rules(NamedTuple):
    ids: Ids  # Of the trie's pieces.
    prefix_node: int  # Where the search starts for every token but a word's first.
    prefix_length: int
    unknown: int
    max_characters: int


class WordPieceEncoder(WordEncoder):
    def __init__(self, model: WordPiece, hidden: frozenset[int]) -> None:
        visible = {token: id_ for token, id_ in model.vocab.items() if id_ not in hidden}
        prefix = Strings.of([model.continuing_subword_prefix])
        self._unk_token, self.stand_ins = model.unk_token, model.unknown_ids
        self._trie = build_trie(Strings.of(visible))
        ids, unknown = np.fromiter(visible.values(), np.uint32), model.vocab.get(model.unk_token, NONE)
        prefix_node = find_node(self._trie.nodes, prefix.text, prefix.size)
        self._rules = _Rules(ids, prefix_node, prefix.size, unknown, min(model.max_input_chars_per_word, _NO_LIMIT))

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        ids, ends = np.empty(words.size, np.uint32), np.zeros(len(words) + 1, np.int64)
        done = _encode(self._trie, self._rules, words.text, words.offsets, ids, ends)
        if done < len(words):
            raise TextError(
                f"cannot encode {words[done].decode()[:40]!r}: it needs the unknown token {self._unk_token!r}, "
                "which the WordPiece vocabulary lacks; add that token to the vocabulary"
            )
        return ids[: ends[-1]], ends


@kernel
def _encode(trie: Trie, rules: _Rules, text: Bytes, offsets: Int64s, ids: Ids, ends: Int64s) -> int:
    """Writes each word's ids to `ids[ends[word] : ends[word + 1]]`.

    Returns the number of words done: it stops at one that needs a missing unknown token.
    """
    for word in range(len(offsets) - 1):
        position, end, count = offsets[word], offsets[word + 1], ends[word]
        node = NONE if _is_too_long(text, position, end, rules.max_characters) else ROOT
        depth = 0
        while position < end and node != NONE:
            piece, position = longest_prefix(trie, node, depth, text, position, end)
            if piece == NONE:
                break
            ids[count] = rules.ids[piece]
            count += 1
            node, depth = rules.prefix_node, rules.prefix_length
        if position < end:
            if rules.unknown == NONE:
                return word
            ids[ends[word]] = rules.unknown
            count = ends[word] + 1
        ends[word + 1] = count
    return len(offsets) - 1


@inline
def _is_too_long(text: Bytes, begin: int, end: int, max_characters: int) -> bool:
    characters = end - begin
    if characters > max_characters:
        for position in range(begin, end):
            characters -= is_continuation(load8(text, position))
    return characters > max_characters
