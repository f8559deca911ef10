"""The symbols that a word starts from: its characters' ids, or what stands in for a character that has none."""

from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import load8
from tokenmill.jit.kernels import inline, kernel, subroutine
from tokenmill.models.alphabet import CONTINUES, ENDS, ROLES, add_affixes, get_role
from tokenmill.spec.models import BYTE_TOKENS, Affixes, Bpe
from tokenmill.text.strings import Strings, read_character
from tokenmill.types import Bytes, Int32s, Int64s

NO_ID = -1


class Symbols(NamedTuple):
    character_ids: Int32s  # By `code point * ROLES + role`, up to the highest code point that has an id.
    byte_ids: Int32s  # All NO_ID without byte fallback.
    affixes: Bytes  # The prefix, then the suffix.
    prefix_length: int
    suffix_length: int
    unknown: int
    fuse_unknown: bool

    @classmethod
    def of(cls, model: Bpe, hidden: frozenset[int]) -> "Symbols":
        fallback, affixes = model.vocab if model.byte_fallback else {}, model.affixes
        byte_ids = np.array([fallback.get(token, NO_ID) for token in BYTE_TOKENS], np.int32)
        unknown = (model.unknown_ids or [NO_ID])[0]
        # Where nothing else could stand for it, a special token of one character has to stand for itself.
        replaceable = unknown != NO_ID or (byte_ids != NO_ID).all()
        characters = index_characters(model.vocab, affixes, hidden if replaceable else frozenset())
        lengths = len(affixes.prefix.encode()), len(affixes.suffix.encode())
        return cls(characters, byte_ids, Strings.of(affixes).text, *lengths, unknown, model.fuse_unk)

    @property
    def fallback_ids(self) -> list[int]:
        return [index for index in (*self.byte_ids.tolist(), self.unknown) if index != NO_ID]

    def id_of(self, character: str) -> int:
        """NO_ID unless `character` is one character, with a token of its own."""
        is_listed = len(character) == 1 and ord(character) * ROLES < len(self.character_ids)
        return int(self.character_ids[ord(character) * ROLES]) if is_listed else NO_ID

    @property
    def per_byte(self) -> int:
        """The most symbols that a byte of text becomes."""
        return 1 + self.prefix_length + self.suffix_length

    def read(self, words: Strings, whole: Int32s) -> tuple[Int32s, Int64s]:
        """The symbols of all words, and their offsets. A word with an id in `whole` is that one symbol."""
        symbols, offsets = np.empty(words.size * self.per_byte + 1, np.int32), np.zeros(len(words) + 1, np.int64)
        _read_words(self, words.text, words.offsets, whole, symbols, offsets)
        return symbols, offsets


def index_characters(vocab: dict[str, int], affixes: Affixes, hidden: frozenset[int]) -> Int32s:
    longest = len(add_affixes(affixes, "x", CONTINUES + ENDS))
    short, places = [token for token in vocab if len(token) <= longest], {}
    for role in range(ROLES):
        start, length = len(add_affixes(affixes, "", role & CONTINUES)), len(add_affixes(affixes, "x", role))
        for token in (token for token in short if len(token) == length):
            if token == add_affixes(affixes, token[start], role) and vocab[token] not in hidden:
                places[ord(token[start]) * ROLES + role] = vocab[token]
    table = np.full(max(places, default=0) + 1, NO_ID, np.int32)
    table[list(places)] = list(places.values())
    return table


@kernel
def _read_words(model: Symbols, text: Bytes, offsets: Int64s, whole: Int32s, symbols: Int32s, ends: Int64s) -> None:
    """Writes each word's first symbols, or its id in `whole`, to `symbols[ends[word] : ends[word + 1]]`."""
    for index in range(len(whole)):
        symbols[ends[index]], ends[index + 1] = whole[index], ends[index] + 1
        if whole[index] == NO_ID:
            ends[index + 1] = read_symbols(model, text, offsets[index], offsets[index + 1], symbols, ends[index])[0]


@inline
def read_symbols(
    model: Symbols, text: Bytes, begin: int, end: int, symbols: Int32s, count: int
) -> tuple[int, int, int]:
    """Writes one word's symbols. Returns the new count, the number of dropped characters, and the last of those.

    As upstream, an unknown token is written only at the next known character, so after any byte tokens between.
    """
    position, dropped, example, owes_unknown = begin, 0, 0, False
    while position < end:
        code, width = read_character(text, position)
        role = get_role(position, width, begin, end)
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
                dropped, example = dropped + 1, code
            else:
                symbols[count] = model.unknown
                count += owes_unknown and not model.fuse_unknown
                owes_unknown = True
        position += width
    symbols[count] = model.unknown
    return count + owes_unknown, dropped, example


@subroutine
def _fall_back(model: Symbols, text: Bytes, position: int, width: int, role: int, symbols: Int32s, count: int) -> int:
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
