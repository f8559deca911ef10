"""Unigram encoding: the split of a word whose pieces have the highest total score."""

from typing import NamedTuple

import numpy as np

from tokenmill.errors import TextError
from tokenmill.jit.calls import Call
from tokenmill.jit.intrinsics import load8, unsigned
from tokenmill.jit.kernels import inline, kernel, subroutine, uses
from tokenmill.models.algorithms import BoundEncoder, WordEncoder
from tokenmill.models.trie import NONE, ROOT, Trie, advance, build_trie, find_longest_prefix, get_last_piece
from tokenmill.spec import library
from tokenmill.spec.models import BYTE_TOKENS, Unigram
from tokenmill.spec.spec import Spec
from tokenmill.text.strings import NewWords, Strings, character_start, character_width
from tokenmill.types import Bytes, Floats, Ids, Int32s, Int64s

UNKNOWN_PENALTY = 10.0  # An unknown character scores this much less than the worst piece.


class _Rules(NamedTuple):
    scores: Floats
    byte_ids: Int32s  # NONE for a byte that has no token, and for all without byte fallback.
    unknown: int
    unknown_score: float


class _Paths(NamedTuple):
    """The best split of each prefix of a word, by the prefix's length in bytes."""

    scores: Floats
    pieces: Int32s  # The last piece, or NONE for an unknown character.


@uses(build_trie)
class UnigramEncoder(WordEncoder):
    def __init__(self, model: Unigram, hidden: frozenset[int]) -> None:
        pieces = ["" if index in hidden else piece for index, (piece, _) in enumerate(model.vocab)]
        scores = _read_scores([score for _, score in model.vocab])
        byte_ids = np.full(256, NONE, np.int32)
        if model.byte_fallback:
            found = {piece: index for index, (piece, _) in enumerate(model.vocab) if piece.startswith("<0x")}
            byte_ids[:] = [found.get(token, NONE) for token in BYTE_TOKENS]
        unknown = NONE if model.unk_id is None else model.unk_id
        self._trie = build_trie(Strings.of(pieces))
        self._rules = _Rules(scores, byte_ids, unknown, float(scores.min(initial=np.inf)) - UNKNOWN_PENALTY)

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        call, ids, ends = self.bind(NewWords.of(words), int(words.lengths.max(initial=0)))
        if not call():
            done = int(np.argmax(ends[1:] == NONE))
            raise TextError(
                f"cannot encode {words[done].decode()[:40]!r}: it has a character that the Unigram vocabulary lacks, "
                "and the model has no unknown token; set the model's unk_id"
            )
        return ids[: ends[-1]], ends

    def bind(self, words: NewWords, longest: int) -> BoundEncoder:
        ids, ends = np.empty(len(words.text), np.uint32), np.zeros_like(words.offsets)
        paths = _Paths(np.zeros(longest + 1), np.empty(longest + 1, np.int32))
        return BoundEncoder(Call(_encode, self._trie, self._rules, paths, words, ids, ends), ids, ends)


def _read_scores(scores: list[float]) -> Floats:
    """The values that the library reads. Its parser is one bit off for a quarter of T5's, and that breaks ties."""
    distinct, places = np.unique(np.array(scores, np.float64), return_inverse=True)
    read = library.describe(Spec(Unigram(None, [("", score) for score in distinct.tolist()])).in_library())
    return np.array([score for _, score in read["model"]["vocab"]], np.float64)[places]


@kernel
def _encode(trie: Trie, rules: _Rules, paths: _Paths, words: NewWords, ids: Ids, ends: Int64s) -> bool:
    """Writes each word's ids to `ids[ends[word] : ends[word + 1]]`.

    It stops at a word that needs a missing unknown token, and gives that the end NONE.
    """
    text, offsets = words.text, words.offsets
    for word in range(words.filled[0]):
        begin, end = offsets[word], offsets[word + 1]
        if not _run_viterbi(trie, rules, paths, text, begin, end):
            ends[word + 1] = NONE
            return False
        # Ids come out last first. A word has no more ids than bytes, so they fit in the word's own range.
        first = _backtrack(trie, rules, paths, text, begin, end, ids)
        count = ends[word]
        for index in range(first, end):
            ids[unsigned(count)] = ids[unsigned(index)]
            count += 1
        ends[word + 1] = count
    return True


@inline
def _run_viterbi(trie: Trie, rules: _Rules, paths: _Paths, text: Bytes, begin: int, end: int) -> bool:
    """Fills `paths` for one word. Of a tie the library keeps the earliest start: here that is the longest piece."""
    node, position = ROOT, begin
    while position < end:
        width = character_width(load8(text, position))
        for _ in range(width):
            node = advance(trie.nodes, node, load8(text, position))
            position += 1
        size, length = position - begin, 0
        piece = best = get_last_piece(trie.nodes, node)
        best_score = -np.inf
        while piece != NONE:
            length = trie.lengths[unsigned(piece)]
            score = paths.scores[unsigned(size - length)] + rules.scores[unsigned(piece)]
            if score > best_score:
                best, best_score = piece, score
            piece = trie.shorter[unsigned(piece)]
        if length != width:
            score = paths.scores[size - width] + rules.unknown_score
            if score > best_score or best == NONE:
                if rules.unknown == NONE:
                    return False
                best, best_score = NONE, score
        paths.scores[unsigned(size)], paths.pieces[unsigned(size)] = best_score, best
    return True


@inline
def _backtrack(trie: Trie, rules: _Rules, paths: _Paths, text: Bytes, begin: int, end: int, ids: Ids) -> int:
    """Writes the ids of the best path so that they stop at `ids[end]`, and returns where they start."""
    first = position = end
    while position > begin:
        stop = position
        piece = paths.pieces[unsigned(position - begin)]
        while position > begin and (piece == NONE or piece == rules.unknown):
            position = character_start(text, position - 1) if piece == NONE else position - trie.lengths[piece]
            piece = paths.pieces[position - begin]
        if position < stop:
            first = _encode_unknown(trie, rules, text, position, stop, ids, first)
        else:
            first -= 1
            ids[unsigned(first)] = piece
            position -= trie.lengths[unsigned(piece)]
    return first


@subroutine
def _encode_unknown(trie: Trie, rules: _Rules, text: Bytes, begin: int, end: int, ids: Ids, first: int) -> int:
    """A run of unknowns is one token if it spells a piece, else bytes if all have tokens, else the unknown token."""
    piece, stop = find_longest_prefix(trie, ROOT, 0, text, begin, end)
    if stop < end:
        piece = rules.unknown
        position = end
        while position > begin and rules.byte_ids[text[position - 1]] != NONE:
            position -= 1
            ids[first - end + position] = rules.byte_ids[text[position]]
        if position == begin:
            return first - (end - begin)
    ids[first - 1] = piece
    return first - 1
