"""The steps that change text by literal rules: a replacement, a prefix before words, and a map of single bytes."""

from typing import NamedTuple

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.calls import Call
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_equal,
    copy64,
    copy_bytes,
    load8,
    load64,
    low_bits,
    lowest_bit,
    store64,
)
from tokenmill.jit.kernels import inline, kernel, only_for
from tokenmill.jit.replay import replayable
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.sections import Words, new_text
from tokenmill.spec.steps import AS_IS, BYTE_CHARACTERS, BYTE_LEVEL, ByteMap
from tokenmill.text.bits import find_next_bit, has_bit, new_bits, set_bit
from tokenmill.text.hashing import same_bytes
from tokenmill.text.strings import NewWords, Strings, padded
from tokenmill.text.word_groups import WordLayout
from tokenmill.types import Bits, Bytes, Int64s

# Which words get the prefix. The last two pass over a word that starts with a space once the replacing is done.
NO_WORD, EVERY_WORD, BARE_WORDS, BARE_FIRST_WORD = range(4)

_SPACE = ord(" ")
_NEVER_IN_TEXT = b"\xff"


class _Rules(NamedTuple):
    literals: Bytes  # The pattern, its replacement and the prefix, back to back.
    pattern_end: int
    content_end: int
    prefix_end: int
    prefixed: int


@replayable
class Rewrite:
    def __init__(self, *, pattern: bytes = b"", content: bytes = b"", prefix: bytes = b"", on: int = NO_WORD) -> None:
        pattern = pattern or _NEVER_IN_TEXT
        literals = Strings.of([pattern, content, prefix])
        pattern_end, content_end, prefix_end = literals.offsets[1:].tolist()
        self._rules = _Rules(literals.text, pattern_end, content_end, prefix_end, on)
        self.growth = max(-(-len(content) // len(pattern)), 1)
        self._prefix_bytes = len(prefix)

    def __call__(self, words: Words) -> Words:
        """Gaps are left out of the new text."""
        sections = words.sections
        word_count = int(np.bitwise_count(words.starts.view(np.uint64)).sum())
        if is_recorded := replay.is_recording():  # Only a normalizer gives EVERY_WORD, while each section is one.
            word_count = sections.size if self._rules.prefixed == BARE_WORDS else len(sections.begins)
        capacity = sections.size * self.growth + word_count * self._prefix_bytes
        new, starts = new_text(sections, capacity), new_bits(capacity)
        size = _rewrite(self._rules, words.layout, sections.leading, sections.continued, new.text, starts, new.offsets)
        starts = starts if is_recorded else starts[: size // BLOCK + 2]
        return Words(sections.rewritten(new), starts, np.empty(0, np.int64))


@only_for(Rewrite)
@kernel
def _rewrite(
    rules: _Rules, words: WordLayout, leading: Bytes, continued: bool, target: Bytes, starts: Bits, offsets: Int64s
) -> int:
    """Writes the new text to `target`, its words to `starts` and its sections to `offsets` [sections + 1].

    `leading` [sections] marks those that begin a document. Returns the new size.
    """
    size = 0
    for section in range(len(words.begins)):
        position = begin = words.begins[section]
        while position < words.ends[section]:
            stop = find_next_bit(words.starts, position)
            if not (len(words.gaps) and has_bit(words.gaps, position)):
                set_bit(starts, size)
                begun_earlier = continued and section == 0 and position == begin
                first = leading[section] != 0 and position == begin
                if not begun_earlier and _takes_prefix(rules, words.text, position, stop, first):
                    size = _copy_literal(rules, rules.content_end, rules.prefix_end, target, size)
                size = _copy_replacing(rules, words.text, position, stop, target, size)
            position = stop
        offsets[section + 1] = size
    set_bit(starts, size)
    return size


@inline
def _takes_prefix(rules: _Rules, text: Bytes, begin: int, end: int, first: bool) -> bool:
    if rules.prefixed == BARE_WORDS or (rules.prefixed == BARE_FIRST_WORD and first):
        return load8(text, begin) != _SPACE and not _matches_at(rules, text, begin, end)
    return rules.prefixed == EVERY_WORD


@inline
def _matches_at(rules: _Rules, text: Bytes, position: int, end: int) -> bool:
    return position + rules.pattern_end <= end and same_bytes(text, position, rules.literals, 0, rules.pattern_end)


@inline
def _copy_literal(rules: _Rules, begin: int, end: int, target: Bytes, size: int) -> int:
    if end - begin <= BLOCK:
        copy64(target, size, rules.literals, begin)
    else:
        copy_bytes(target, size, rules.literals, begin, end - begin)
    return size + end - begin


@inline
def _copy_replacing(rules: _Rules, text: Bytes, position: int, end: int, target: Bytes, size: int) -> int:
    """Copies a block blindly, and keeps it up to the first byte that may begin the pattern."""
    first_byte = load8(rules.literals, 0)
    while position < end:
        copy64(target, size, text, position)
        kept = lowest_bit(bytes_equal(text, position, first_byte) | ~low_bits(end - position))
        if kept == 0 and _matches_at(rules, text, position, end):
            size = _copy_literal(rules, rules.pattern_end, rules.content_end, target, size)
            position += rules.pattern_end
        else:
            size += max(kept, 1)
            position += max(kept, 1)
    return size


class ByteMapper:
    def __init__(self, byte_map: ByteMap) -> None:
        self._changes = byte_map != AS_IS
        self._replacements = np.array([int.from_bytes(piece, "little") for piece in byte_map], np.int64)
        self._lengths = np.array([len(piece) for piece in byte_map], np.uint8)

    def strings(self, words: Strings) -> Strings:
        mapped, call = self.bind(NewWords.of(words))
        if call:
            call()
        return Strings(mapped.text, mapped.offsets)

    def bind(self, words: NewWords) -> tuple[NewWords, Call | None]:
        """A buffer for the mapped form of whatever `words` will hold, and the call that fills it, if any is needed."""
        if not self._changes:
            return words, None
        text = padded(len(words.text) * int(self._lengths.max()))
        mapped = NewWords(words.filled, text, np.zeros_like(words.offsets))
        return mapped, Call(_map_bytes, words, self._replacements, self._lengths, mapped)

    def words(self, words: Words) -> Words:
        """A step that applies the byte map to all text, for a next step that cannot work on the compact form."""
        strings, firsts = words.to_strings()
        return Words.of_strings(words.sections, self.strings(strings), firsts)


def to_compact_class(byte_map: ByteMap, ranges: unicode.Ranges) -> unicode.Ranges:
    """The compact text that the byte map turns into a class. After ByteLevel, the byte B2 is "²", and so a number."""
    if byte_map == AS_IS:
        return ranges
    if byte_map == BYTE_LEVEL:
        return unicode.to_ranges(np.flatnonzero(unicode.contains(ranges, list(map(ord, BYTE_CHARACTERS)))))
    members, marker = unicode.build_table(ranges), ord(byte_map[_SPACE].decode())
    members[_SPACE], members[marker] = members[marker], False
    return unicode.to_ranges(np.flatnonzero(members))


@kernel
def _map_bytes(words: NewWords, replacements: Int64s, lengths: Bytes, mapped: NewWords) -> bool:
    """Writes each byte to `mapped` as the first `lengths[byte]` bytes of `replacements[byte]`."""
    size = 0
    for word in range(words.filled[0]):
        for position in range(words.offsets[word], words.offsets[word + 1]):
            byte = load8(words.text, position)
            store64(mapped.text, size, load64(replacements, byte * 8))
            size += load8(lengths, byte)
        mapped.offsets[word + 1] = size
    return True
