"""Between the compact text that steps work on and its spelling in a vocabulary: see `spec.spelling`."""

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import load8, load64, store64
from tokenmill.spec.spelling import AS_IS, BYTE_CHARACTERS, BYTE_LEVEL, Spelling
from tokenmill.split import unicode
from tokenmill.split.sections import Words
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bytes, Int64s

_SPACE = ord(" ")


class Speller:
    def __init__(self, spelling: Spelling) -> None:
        self._changes = spelling != AS_IS
        self._pieces = np.array([int.from_bytes(piece, "little") for piece in spelling], np.int64)
        self._lengths = np.array([len(piece) for piece in spelling], np.uint8)

    def strings(self, words: Strings) -> Strings:
        if not self._changes:
            return words
        spelled = Strings(padded(words.size * int(self._lengths.max())), np.zeros_like(words.offsets))
        _spell(words.text, words.offsets, self._pieces, self._lengths, spelled.text, spelled.offsets)
        return spelled

    def words(self, words: Words) -> Words:
        """A step that spells all text out, for a next step that cannot work on the compact form."""
        strings, firsts = words.to_strings()
        return Words.of_strings(words.sections, self.strings(strings), firsts)


def in_compact_text(spelling: Spelling, ranges: unicode.Ranges) -> unicode.Ranges:
    """What stands for a class of spelled characters. After ByteLevel, the byte B2 is "²", and so a number."""
    if spelling == AS_IS:
        return ranges
    if spelling == BYTE_LEVEL:
        return unicode.ranges_of(np.flatnonzero(unicode.holds(ranges, list(map(ord, BYTE_CHARACTERS)))))
    members, marker = unicode.table_of(ranges), ord(spelling[_SPACE].decode())
    members[_SPACE], members[marker] = members[marker], False
    return unicode.ranges_of(np.flatnonzero(members))


@kernel
def _spell(text: Bytes, offsets: Int64s, pieces: Int64s, lengths: Bytes, target: Bytes, new_offsets: Int64s) -> None:
    """Copies words to `target`, each byte as its `lengths[byte]` first bytes of `pieces[byte]`. Fills `new_offsets`."""
    size = 0
    for word in range(len(offsets) - 1):
        for position in range(offsets[word], offsets[word + 1]):
            byte = load8(text, position)
            store64(target, size, load64(pieces, byte * 8))
            size += load8(lengths, byte)
        new_offsets[word + 1] = size
