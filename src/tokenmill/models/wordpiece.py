"""WordPiece: encodes by greedy longest match, and trains, extends and prunes its vocabulary."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.errors import TextError
from tokenmill.jit.calls import Call
from tokenmill.jit.intrinsics import load8
from tokenmill.jit.kernels import inline, kernel, uses
from tokenmill.models.algorithms import BoundEncoder, Decomposer, Recipe, WordEncoder
from tokenmill.models.bpe import train as bpe
from tokenmill.models.pruning import prune_in_rounds
from tokenmill.models.trie import NONE, ROOT, Trie, build_trie, find_longest_prefix, find_node
from tokenmill.spec.models import Bpe, WordPiece
from tokenmill.text.strings import NewWords, Strings, is_continuation
from tokenmill.types import Array, Bytes, Ids, Int64s

MAX_WORDS = bpe.MAX_WORDS
BYTES_PER_TOKEN = bpe.BYTES_PER_TOKEN
estimate_memory = bpe.estimate_memory

_NO_LIMIT = 1 << 62


class _Rules(NamedTuple):
    ids: Ids  # Of the trie's pieces.
    prefix_node: int  # Where the search starts for every token but a word's first.
    prefix_length: int
    unknown: int
    max_characters: int


@uses(build_trie)
class WordPieceEncoder(WordEncoder):
    def __init__(self, model: WordPiece, hidden: frozenset[int]) -> None:
        visible = {token: id_ for token, id_ in model.vocab.items() if id_ not in hidden}
        prefix = Strings.of([model.continuing_subword_prefix])
        self._unk_token, self.fallback_ids = model.unk_token, model.unknown_ids
        self._trie = build_trie(Strings.of(visible))
        ids, unknown = np.fromiter(visible.values(), np.uint32), model.vocab.get(model.unk_token, NONE)
        prefix_node = find_node(self._trie.nodes, prefix.text, prefix.size)
        self._rules = _Rules(ids, prefix_node, prefix.size, unknown, min(model.max_input_chars_per_word, _NO_LIMIT))

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        call, ids, ends = self.bind(NewWords.of(words), words.size)
        if not call():
            done = int(np.argmax(ends[1:] == NONE))
            raise TextError(
                f"cannot encode {words[done].decode()[:40]!r}: it needs the unknown token {self._unk_token!r}, "
                "which the WordPiece vocabulary lacks; add that token to the vocabulary"
            )
        return ids[: ends[-1]], ends

    def bind(self, words: NewWords, longest: int) -> BoundEncoder:
        ids, ends = np.empty(len(words.text), np.uint32), np.zeros_like(words.offsets)
        return BoundEncoder(Call(_encode, self._trie, self._rules, words, ids, ends), ids, ends)


@kernel
def _encode(trie: Trie, rules: _Rules, words: NewWords, ids: Ids, ends: Int64s) -> bool:
    """Writes each word's ids to `ids[ends[word] : ends[word + 1]]`.

    It stops at a word that needs a missing unknown token, and gives that the end NONE.
    """
    text, offsets = words.text, words.offsets
    for word in range(words.filled[0]):
        position, end, count = offsets[word], offsets[word + 1], ends[word]
        node = NONE if _is_too_long(text, position, end, rules.max_characters) else ROOT
        depth = 0
        while position < end and node != NONE:
            piece, position = find_longest_prefix(trie, node, depth, text, position, end)
            if piece == NONE:
                break
            ids[count] = rules.ids[piece]
            count += 1
            node, depth = rules.prefix_node, rules.prefix_length
        if position < end:
            if rules.unknown == NONE:
                ends[word + 1] = NONE
                return False
            ids[ends[word]] = rules.unknown
            count = ends[word] + 1
        ends[word + 1] = count
    return True


@inline
def _is_too_long(text: Bytes, begin: int, end: int, max_characters: int) -> bool:
    characters = end - begin
    if characters > max_characters:
        for position in range(begin, end):
            characters -= is_continuation(load8(text, position))
    return characters > max_characters


@uses(bpe.fit)
def train(model: WordPiece, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> WordPiece:
    """As in `tokenizers`: BPE with a subword prefix, of which only the vocabulary is kept."""
    merging = Bpe().with_affixes(model.continuing_subword_prefix, recipe.end_of_word_suffix)
    return replace(model, vocab=bpe.train(merging, words, counts, recipe, threads).vocab)


@uses(bpe.fit)
def extend(model: WordPiece, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> WordPiece:
    """Adds tokens by merging those that the model gives each word."""
    model = model.with_tokens(bpe.choose_new_characters(model, words, counts, recipe))
    merging, encoder = Bpe(vocab=model.vocab).with_affixes(*model.affixes), WordPieceEncoder(model, frozenset())
    return replace(model, vocab=bpe.merge_more(merging, encoder, words, counts, recipe, threads).vocab)


def build_decomposer(old: WordPiece, new: WordPiece) -> Decomposer:
    """Longest pieces first, as WordPiece does, but an unknown character does not make the whole token unknown."""
    known, prefix = old.vocab, old.continuing_subword_prefix

    def decompose(token: str) -> list[int]:
        lead = prefix if token.startswith(prefix) and token != prefix else ""
        rest = token.removeprefix(lead)
        pieces: list[int] = []
        while rest:
            length = next((n for n in range(len(rest), 0, -1) if lead + rest[:n] in known), 0)
            pieces += [known[lead + rest[:length]]] if length else old.unknown_ids
            lead, rest = prefix, rest[max(length, 1) :]
        return pieces

    return decompose


def prune(model: WordPiece, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
    """A word whose tokens all stay is split as before.

    Tokens that the corpus does not use are preferred in the order of their ids, which is roughly by frequency.
    """
    return prune_in_rounds(
        model, words, counts, fixed, size, threads, _count_split_tokens, lambda: list(model.vocab.items())
    )


def _count_split_tokens(model: WordPiece) -> Int64s:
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
