"""BPE encoding of distinct words, as `tokenizers` does it: the lowest-ranked merge first, the leftmost of equals."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.models.bpe.symbols import CONTINUES, ENDS, ROLES, Affixes, role_of
from tokenmill.models.recipe import BYTE_TOKENS, MAX_VOCABULARY
from tokenmill.runtime import progress
from tokenmill.runtime.hashing import StringIndex
from tokenmill.runtime.intrinsics import load8, shift_right, wrapping_multiply
from tokenmill.runtime.jit import inline, kernel, subroutine
from tokenmill.runtime.strings import Strings
from tokenmill.runtime.types import Bytes, Ids, Int32s, Int64s, Json
from tokenmill.runtime.utf8 import read_character

NO_ID = -1

_ID_BITS = MAX_VOCABULARY.bit_length()
_NO_RANK = MAX_VOCABULARY
_EMPTY = -1
_GOLDEN = 0x61C8864680B583EB  # Spreads a pair over the high bits of a product.
_PLACE_BITS = 40
_NO_MERGE = _NO_RANK << _PLACE_BITS
_SCAN_LIMIT = 24  # Up to this many symbols, looking at every pair is quicker than keeping a tournament.


class _Model(NamedTuple):
    character_ids: Int32s  # By `code point * ROLES + role`, up to the highest code point that has an id.
    byte_ids: Int32s  # All NO_ID without byte fallback.
    affixes: Bytes  # The prefix, then the suffix.
    prefix_length: int
    suffix_length: int
    unknown: int
    fuse_unknown: bool
    pairs: Int64s  # Open addressing: left id, right id and rank in one number.
    results: Int32s  # By rank.


class _Word(NamedTuple):
    """Scratch space. A token covers a stretch of cells, and its first and last both hold its id and its span."""

    symbols: Int32s
    spans: Int32s
    merges: Int64s  # From `count` on, the rank and place of each pair; below, the least of each two.


class WordEncoder:
    def __init__(self, model: Json, hidden: frozenset[int]) -> None:
        vocab: dict[str, int] = model["vocab"]
        affixes = Affixes.of(model)
        if max(len(model["merges"]), max(vocab.values(), default=0)) >= MAX_VOCABULARY:
            raise TokenmillError(
                f"this tokenizer has over {MAX_VOCABULARY:,} ids or merges, which is tokenmill's limit"
            )
        self.merges = _merge_ids(model, affixes, hidden)
        pairs = np.full(2 << len(self.merges).bit_length(), _EMPTY, np.int64)
        _index_pairs(self.merges.ravel(), pairs)
        fallback = vocab if model.get("byte_fallback") else {}
        self.byte_ids = np.array([fallback.get(token, NO_ID) for token in BYTE_TOKENS], np.int32)
        self.unknown: int = vocab.get(model.get("unk_token"), NO_ID)  # type: ignore[arg-type]
        # Where nothing else could stand for it, a special token of one character has to stand for itself.
        replaceable = self.unknown != NO_ID or (self.byte_ids != NO_ID).all()
        self._model = _Model(
            _character_ids(vocab, affixes, hidden if replaceable else frozenset()),
            self.byte_ids,
            Strings.of(affixes).text,
            len(affixes.prefix.encode()),
            len(affixes.suffix.encode()),
            self.unknown,
            bool(model.get("fuse_unk")),
            pairs,
            self.merges[:, 2].copy(),
        )
        self._whole_words = None
        if model.get("ignore_merges"):
            ids = [NO_ID if index in hidden else index for index in vocab.values()]
            self._whole_words = StringIndex(Strings.of(vocab)), np.array([*ids, NO_ID], np.int32)
        self._said_dropped = False

    def knows(self, character: str) -> bool:
        """Whether `character` is one character, with a token of its own."""
        ids = self._model.character_ids
        return len(character) == 1 and ord(character) * ROLES < len(ids) and ids[ord(character) * ROLES] != NO_ID

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        whole = np.full(len(words), NO_ID, np.int32)
        if self._whole_words:
            whole = self._whole_words[1][self._whole_words[0].find(words)]
        per_byte = 1 + self._model.prefix_length + self._model.suffix_length
        room = int(words.lengths.max(initial=0)) * per_byte + 1
        scratch = _Word(np.empty(room, np.int32), np.empty(room, np.int32), np.empty(2 * room, np.int64))
        ids, offsets = np.empty(words.size * per_byte, np.uint32), np.zeros(len(words) + 1, np.int64)
        dropped = _encode(self._model, words.text, words.offsets, whole, scratch, ids, offsets)
        if dropped and not self._said_dropped:
            self._said_dropped = True
            progress.note(
                f"this tokenizer has no token for U+{dropped - 1:04X}, no byte fallback for it and no unknown token; "
                "such characters are left out, as in the tokenizers library"
            )
        return ids[: offsets[-1]], offsets


def _merge_ids(model: Json, affixes: Affixes, hidden: frozenset[int]) -> Int32s:
    """Left id, right id and resulting id, by rank."""
    vocab = model["vocab"]
    tokens = chain.from_iterable((left, right, affixes.join(left, right)) for left, right in model["merges"])
    try:
        merges = np.fromiter(map(vocab.__getitem__, tokens), np.int32).reshape(-1, 3)
    except KeyError as missing:
        raise TokenmillError(
            f"this tokenizer is damaged: a merge needs {missing}, which its vocabulary lacks"
        ) from None
    return merges[~np.isin(merges[:, 2], list(hidden))]


def _character_ids(vocab: dict[str, int], affixes: Affixes, hidden: frozenset[int]) -> Int32s:
    places = {}
    for role in range(ROLES):
        start, length = len(affixes.spell("", role & CONTINUES)), len(affixes.spell("x", role))
        for token in (token for token in vocab if len(token) == length):
            if token == affixes.spell(token[start], role) and vocab[token] not in hidden:
                places[ord(token[start]) * ROLES + role] = vocab[token]
    table = np.full(max(places, default=0) + 1, NO_ID, np.int32)
    table[list(places)] = list(places.values())
    return table


@inline
def _find_pair(pairs: Int64s, pair: int) -> int:
    """The slot that holds `pair`, or the empty one where it belongs."""
    slot = shift_right(wrapping_multiply(pair, _GOLDEN), 40) & len(pairs) - 1
    while pairs[np.uint64(slot)] >> _ID_BITS != pair and pairs[np.uint64(slot)] != _EMPTY:
        slot = slot + 1 & len(pairs) - 1
    return slot


@kernel
def _index_pairs(merges: Int32s, pairs: Int64s) -> None:
    for rank in range(len(merges) // 3):
        pair = merges[3 * rank] << _ID_BITS | merges[3 * rank + 1]
        pairs[_find_pair(pairs, pair)] = pair << _ID_BITS | rank


@inline
def _merge_at(pairs: Int64s, left: int, right: int, place: int) -> int:
    """An empty slot is all ones, so it reads as _NO_RANK."""
    rank: int = pairs[np.uint64(_find_pair(pairs, left << _ID_BITS | right))] & _NO_RANK
    return rank << _PLACE_BITS | place


@kernel
def _encode(model: _Model, text: Bytes, offsets: Int64s, whole: Int32s, word: _Word, ids: Ids, ends: Int64s) -> int:
    """Returns 0, or one more than a code point that was dropped."""
    size = dropped = 0
    for index in range(len(whole)):
        if whole[index] != NO_ID:
            ids[size] = whole[index]
            size += 1
        else:
            count, lost = _read_symbols(model, text, offsets[index], offsets[index + 1], word.symbols)
            dropped = max(dropped, lost)
            _merge_all(model.pairs, model.results, word, count)
            place = 0
            while place < count:
                ids[size] = word.symbols[place]
                size += 1
                place += word.spans[place]
        ends[index + 1] = size
    return dropped


@inline
def _read_symbols(model: _Model, text: Bytes, begin: int, end: int, symbols: Int32s) -> tuple[int, int]:
    """As upstream, an unknown token is written only at the next known character, so after any byte tokens between."""
    position, count, dropped, owes_unknown = begin, 0, 0, False
    while position < end:
        code, width = read_character(text, position)
        role = role_of(position, width, begin, end)
        place = code * ROLES + role
        if place < len(model.character_ids) and model.character_ids[place] != NO_ID:
            if owes_unknown:
                symbols[count] = model.unknown
                count += 1
                owes_unknown = False
            symbols[count] = model.character_ids[place]
            count += 1
        else:
            written = _fall_back(model, text, position, width, role, symbols, count)
            if written:
                count += written
            elif model.unknown == NO_ID:
                dropped = code + 1
            else:
                symbols[count] = model.unknown
                count += owes_unknown and not model.fuse_unknown
                owes_unknown = True
        position += width
    symbols[count] = model.unknown
    return count + owes_unknown, dropped


@subroutine
def _fall_back(model: _Model, text: Bytes, position: int, width: int, role: int, symbols: Int32s, count: int) -> int:
    """Writes the byte tokens of a character with its affixes, and returns their number; 0 if one is missing."""
    prefix, suffix = model.prefix_length if role & CONTINUES else 0, model.suffix_length if role & ENDS else 0
    for step in range(prefix + width + suffix):
        if step < prefix:
            byte = load8(model.affixes, step)
        elif step < prefix + width:
            byte = load8(text, position + step - prefix)
        else:
            byte = load8(model.affixes, model.prefix_length + step - prefix - width)
        symbols[count + step] = model.byte_ids[byte]
        if model.byte_ids[byte] == NO_ID:
            return 0
    return prefix + width + suffix


@inline
def _merge_all(pairs: Int64s, results: Int32s, word: _Word, count: int) -> None:
    symbols, spans, merges = word
    for place in range(count):
        spans[place] = 1
        last = place + 1 == count
        merges[count + place] = _NO_MERGE if last else _merge_at(pairs, symbols[place], symbols[place + 1], place)
    if count > _SCAN_LIMIT:
        for node in range(count - 1, 0, -1):
            merges[node] = min(merges[2 * node], merges[2 * node + 1])
    while True:
        best = _best_merge(merges, count)
        if best >= _NO_MERGE:
            break
        place, token = best & (1 << _PLACE_BITS) - 1, results[best >> _PLACE_BITS]
        right = place + spans[place]
        stop = right + spans[right]
        symbols[place] = symbols[stop - 1] = token
        spans[place] = spans[stop - 1] = stop - place
        _set_merge(merges, count, right, _NO_MERGE)
        _set_merge(merges, count, place, _merge_at(pairs, token, symbols[stop], place) if stop < count else _NO_MERGE)
        if place:
            left = place - spans[place - 1]
            _set_merge(merges, count, left, _merge_at(pairs, symbols[place - 1], token, left))


@inline
def _best_merge(merges: Int64s, count: int) -> int:
    if count > _SCAN_LIMIT:
        return int(merges[1])
    best = _NO_MERGE
    for place in range(count):
        best = min(best, merges[np.uint64(count + place)])
    return best


@inline
def _set_merge(merges: Int64s, count: int, place: int, merge: int) -> None:
    node = count + place
    merges[np.uint64(node)] = merge
    while count > _SCAN_LIMIT and node > 1:
        merge = min(merge, merges[np.uint64(node ^ 1)])
        node >>= 1
        if merges[np.uint64(node)] == merge:
            break
        merges[np.uint64(node)] = merge
