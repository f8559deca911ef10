"""BPE encoding of distinct words, with the ids of `tokenizers`."""

from operator import add, itemgetter
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jit.decorators import inline, kernel, subroutine
from tokenmill.jit.intrinsics import load8
from tokenmill.models.algorithms import WordEncoder
from tokenmill.models.alphabet import CONTINUES, ENDS, ROLES, role_of, spell
from tokenmill.models.bpe.apply import apply_merges
from tokenmill.models.bpe.cuts import add_safe_cuts, seams_of
from tokenmill.models.bpe.ranks import ranks_of
from tokenmill.models.recipe import MAX_VOCABULARY
from tokenmill.spec.models import BYTE_TOKENS, Affixes, Bpe
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.split.pipeline import Pipeline
from tokenmill.text.hashing import StringIndex
from tokenmill.text.strings import Strings
from tokenmill.text.utf8 import read_character
from tokenmill.types import Bytes, Ids, Int32s, Int64s

NO_ID = -1


class _Symbols(NamedTuple):
    character_ids: Int32s  # By `code point * ROLES + role`, up to the highest code point that has an id.
    byte_ids: Int32s  # All NO_ID without byte fallback.
    affixes: Bytes  # The prefix, then the suffix.
    prefix_length: int
    suffix_length: int
    unknown: int
    fuse_unknown: bool


class BpeEncoder(WordEncoder):
    def __init__(self, model: Bpe, hidden: frozenset[int]) -> None:
        self._unk_token, vocab, affixes = model.unk_token, model.vocab, model.affixes
        if max(len(model.merges), max(vocab.values(), default=0)) >= MAX_VOCABULARY:
            raise TokenmillError(f"this tokenizer is past tokenmill's limit of {MAX_VOCABULARY:,} ids or merges")
        merges = merge_ids(model, affixes, hidden)
        self._ranks = ranks_of(merges)
        fallback = vocab if model.byte_fallback else {}
        byte_ids = np.array([fallback.get(token, NO_ID) for token in BYTE_TOKENS], np.int32)
        unknown = (model.unknown_ids or [NO_ID])[0]
        self.stand_ins = [index for index in (*byte_ids.tolist(), unknown) if index != NO_ID]
        # Where nothing else could stand for it, a special token of one character has to stand for itself.
        replaceable = unknown != NO_ID or (byte_ids != NO_ID).all()
        self._symbols = _Symbols(
            character_ids(vocab, affixes, hidden if replaceable else frozenset()),
            byte_ids,
            Strings.of(affixes).text,
            len(affixes.prefix.encode()),
            len(affixes.suffix.encode()),
            unknown,
            model.fuse_unk,
        )
        self._whole_words = None
        if model.ignore_merges:
            ids = [NO_ID if index in hidden else index for index in vocab.values()]
            self._whole_words = StringIndex(Strings.of(vocab)), np.array([*ids, NO_ID], np.int32)
        self._said_dropped = False
        # No cut is safe where a word's edges matter, a character's stand-in may merge, or tokens share an id.
        is_unsafe = any(affixes) or model.ignore_merges or np.isin(merges[:, :2], self.stand_ins).any()
        self._seams = None if is_unsafe or len(set(vocab.values())) < len(vocab) else seams_of(vocab, merges)

    def add_cuts(self, pipeline: Pipeline) -> None:
        if self._seams is not None:
            known = np.array([self._knows(piece.decode(errors="ignore")) for piece in pipeline.spelling])
            add_safe_cuts(pipeline, self._seams, known | (self._symbols.byte_ids != NO_ID).all())

    def _knows(self, character: str) -> bool:
        """Whether `character` is one character, with a token of its own."""
        ids = self._symbols.character_ids
        return len(character) == 1 and ord(character) * ROLES < len(ids) and ids[ord(character) * ROLES] != NO_ID

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        whole = np.full(len(words), NO_ID, np.int32)
        if self._whole_words:
            whole = self._whole_words[1][self._whole_words[0].find(words)]
        per_byte = 1 + self._symbols.prefix_length + self._symbols.suffix_length
        ids, offsets = np.empty(words.size * per_byte + 1, np.int32), np.zeros(len(words) + 1, np.int64)
        dropped = _read_words(self._symbols, words.text, words.offsets, whole, ids, offsets)
        apply_merges(self._ranks, ids, offsets)
        if dropped and self._unk_token is not None:
            raise TokenmillError(
                f"cannot encode {_name(dropped - 1)}: it needs the unknown token {self._unk_token!r}, which the BPE "
                "vocabulary lacks; add that token to the vocabulary"
            )
        if dropped and not self._said_dropped:
            self._said_dropped = True
            progress.note(
                f"this tokenizer has no token for {_name(dropped - 1)}, no byte fallback for it and no unknown token; "
                "such characters are left out, as in the tokenizers library"
            )
        return ids[: offsets[-1]].view(np.uint32), offsets


def _name(code: int) -> str:
    byte = BYTE_CHARACTERS.index(chr(code)) if code > 0xFF and chr(code) in BYTE_CHARACTERS else None
    return f"U+{code:04X}" + ("" if byte is None else f" (in a byte-level vocabulary, the byte 0x{byte:02X})")


def merge_ids(model: Bpe, affixes: Affixes, hidden: frozenset[int]) -> Int32s:
    """Left id, right id and resulting id, by rank."""
    lefts, rights = (list(map(itemgetter(side), model.merges)) for side in (0, 1))
    columns = lefts, rights, map(affixes.join if affixes.prefix else add, lefts, rights)
    merges = np.stack([np.fromiter(map(model.vocab.__getitem__, column), np.int32) for column in columns], 1)
    return merges[~np.isin(merges[:, 2], list(hidden))]


def character_ids(vocab: dict[str, int], affixes: Affixes, hidden: frozenset[int]) -> Int32s:
    longest = len(spell(affixes, "x", CONTINUES + ENDS))
    short, places = [token for token in vocab if len(token) <= longest], {}
    for role in range(ROLES):
        start, length = len(spell(affixes, "", role & CONTINUES)), len(spell(affixes, "x", role))
        for token in (token for token in short if len(token) == length):
            if token == spell(affixes, token[start], role) and vocab[token] not in hidden:
                places[ord(token[start]) * ROLES + role] = vocab[token]
    table = np.full(max(places, default=0) + 1, NO_ID, np.int32)
    table[list(places)] = list(places.values())
    return table


@kernel
def _read_words(model: _Symbols, text: Bytes, offsets: Int64s, whole: Int32s, symbols: Int32s, ends: Int64s) -> int:
    """Writes each word's first symbols, or its id in `whole`, to `symbols[ends[word] : ends[word + 1]]`.

    Returns 0, or one more than a code point that was dropped.
    """
    count = dropped = 0
    for index in range(len(whole)):
        if whole[index] != NO_ID:
            symbols[count] = whole[index]
            count += 1
        else:
            count, lost = _read_symbols(model, text, offsets[index], offsets[index + 1], symbols, count)
            dropped = max(dropped, lost)
        ends[index + 1] = count
    return dropped


@inline
def _read_symbols(model: _Symbols, text: Bytes, begin: int, end: int, symbols: Int32s, count: int) -> tuple[int, int]:
    """As upstream, an unknown token is written only at the next known character, so after any byte tokens between."""
    position, dropped, owes_unknown = begin, 0, False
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
def _fall_back(model: _Symbols, text: Bytes, position: int, width: int, role: int, symbols: Int32s, count: int) -> int:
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
