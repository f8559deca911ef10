"""Finds added tokens in text, by the rules of `tokenizers`: leftmost, then longest, then each token's flags."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, clear_lowest, load8, low_bits, lowest_bit, read_ahead
from tokenmill.jit.kernels import inline, kernel, only_for, subroutine
from tokenmill.jit.replay import replayable
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.normalize import WHITESPACE, strip_back, strip_forward
from tokenmill.pretokenize.sections import NO_TOKEN, Sections, Words
from tokenmill.spec.spec import AddedToken
from tokenmill.text.strings import character_start, read_character
from tokenmill.types import Bytes, Int32s, Int64s

_SINGLE_WORD, _LSTRIP, _RSTRIP, _STAYS_TEXT = 1, 2, 4, 8
_WORD_CHARACTER = WHITESPACE + 1
_ROOT = 0
_SPARE_SECTIONS = 4
_BEGIN, _END, _FOLLOWER, _FIELDS = range(4)


class _Tokens(NamedTuple):
    """A trie over the tokens' bytes."""

    first_bytes: Bytes
    columns: Int32s  # A column for each byte that some token holds; the others share column 0, which leads nowhere.
    width: int
    children: Int32s  # By `node * width + column`; _ROOT where there is no child.
    ids: Int64s  # By node; NO_TOKEN where no token ends.
    flags: Bytes  # By node.
    classes: Bytes  # By code point; empty unless a flag needs them.


@replayable
class AddedTokens:
    """A step that cuts added tokens out of sections. A special token that stays text is counted instead."""

    def __init__(
        self, tokens: Sequence[tuple[bytes, AddedToken]], *, parse_special: bool, space_is_marker: bool
    ) -> None:
        nodes = {b"": _ROOT}
        for content, _ in tokens:
            for length in range(1, len(content) + 1):
                nodes.setdefault(content[:length], len(nodes))
        used = sorted({prefix[-1] for prefix in nodes if prefix})
        width = len(used) + 1
        columns = np.zeros(256, np.int32)
        columns[used] = range(1, width)
        children = np.full(len(nodes) * width, _ROOT, np.int32)
        for prefix, node in list(nodes.items())[1:]:
            children[nodes[prefix[:-1]] * width + int(columns[prefix[-1]])] = node
        ids, flags = np.full(len(nodes), NO_TOKEN), np.zeros(len(nodes), np.uint8)
        for content, token in tokens:
            ids[nodes[content]], flags[nodes[content]] = token.id, _pack_flags(token, parse_special)
        classes = np.empty(0, np.uint8)
        if (flags & (_SINGLE_WORD | _LSTRIP | _RSTRIP)).any():
            classes = unicode.build_table(unicode.whitespace(), unicode.word_characters())
            classes[ord(" ")] = 0 if space_is_marker else WHITESPACE
        first_bytes = np.array(sorted({content[0] for content, _ in tokens}), np.uint8)
        self._tokens = _Tokens(first_bytes, columns, width, children, ids, flags, classes)

    def __call__(self, words: Words) -> Words:
        sections = self._record_cut(words.sections) if replay.is_recording() else self.cut(words.sections)
        return words if sections is words.sections else Words.whole(sections)

    def cut(self, sections: Sections) -> Sections:
        firsts, as_text = np.empty((2, len(sections.begins) + 1), np.int64)
        count = len(firsts) + sections.size // 256
        while True:
            new_sections = np.empty((count, _FIELDS), np.int64)
            old = sections.begins, sections.ends, sections.followers
            count = _cut(self._tokens, sections.text, *old, new_sections.ravel(), firsts, as_text)
            if count <= len(new_sections):
                break
        if count == len(sections.begins) and not as_text.item(-1):  # As in most batches, no token was found.
            return sections
        begins, ends, followers = new_sections[:count].T.copy()
        return replace(
            sections,
            begins=begins,
            ends=ends,
            followers=followers,
            documents=firsts[sections.documents],
            special_spellings=sections.special_spellings + np.diff(as_text[sections.documents]),
        )

    def _record_cut(self, sections: Sections) -> Sections:
        """A recording has one document, and a fixed number of sections. Those that a text does not need are empty."""
        firsts, as_text = np.empty((2, len(sections.begins) + 1), np.int64)
        count = len(sections.begins) + _SPARE_SECTIONS + sections.size // BLOCK
        rows, (begins, ends, followers) = np.empty(count * _FIELDS, np.int64), np.full((_FIELDS, count), sections.size)
        _cut(self._tokens, sections.text, sections.begins, sections.ends, sections.followers, rows, firsts, as_text)
        fill_sections(rows, firsts[-1:], begins, ends, followers)
        replay.limit(0)
        return replace(sections, begins=begins, ends=ends, followers=followers, documents=np.array([0, count]))


@only_for(replay.bind_replay)
@kernel
def fill_sections(rows: Int64s, count: Int64s, begins: Int64s, ends: Int64s, followers: Int64s) -> int:
    """Copies `count[0]` of `_cut`'s rows to the columns, and adds empty sections. Returns how many do not fit."""
    for section in range(len(begins)):
        if section < count[0]:
            row = section * _FIELDS
            begins[section], ends[section] = rows[row + _BEGIN], rows[row + _END]
            followers[section] = rows[row + _FOLLOWER]
        else:
            begins[section] = ends[section] = ends[section - 1]
            followers[section] = NO_TOKEN
    return int(max(count[0] - len(begins), 0))


def _pack_flags(token: AddedToken, parse_special: bool) -> int:
    if token.special and not parse_special:
        return _STAYS_TEXT
    return token.single_word * _SINGLE_WORD | token.lstrip * _LSTRIP | token.rstrip * _RSTRIP


@kernel
def _cut(
    tokens: _Tokens,
    text: Bytes,
    begins: Int64s,
    ends: Int64s,
    followers: Int64s,
    new_sections: Int64s,
    firsts: Int64s,
    as_text: Int64s,
) -> int:
    """Writes the new sections that fit into `new_sections`, and counts them all.

    For each old section, `firsts` gets its first new one, and `as_text` the special tokens before it that stayed text.
    """
    count = left_as_text = 0
    for section in range(len(begins)):
        begin, end = begins[section], ends[section]
        firsts[section], as_text[section] = count, left_as_text
        uncut = searched = stripped_to = begin
        while True:
            start, searched, node = _find_next_match(tokens, text, searched, end)
            if node == _ROOT:
                break
            flags = tokens.flags[node]
            if flags & _STAYS_TEXT:
                left_as_text += 1
            elif flags & _LSTRIP and searched <= uncut:
                continue  # The token before stripped all of this one, which may not reach back into it.
            elif not (flags & _SINGLE_WORD and _touches_word(tokens, text, begin, start, searched, end)):
                if flags & _LSTRIP:
                    start = strip_back(tokens.classes, text, uncut, start)
                # A token may lie inside the whitespace that the one before it stripped, and then undoes the rest.
                count = _add_section(new_sections, count, min(uncut, start), start, tokens.ids[node])
                uncut = searched
                if flags & _RSTRIP:  # Whitespace that an earlier token crossed is not read again.
                    uncut = stripped_to = strip_forward(tokens.classes, text, max(searched, stripped_to), end)
        count = _add_section(new_sections, count, uncut, end, followers[section])
    firsts[len(begins)], as_text[len(begins)] = count, left_as_text
    return count


@inline
def _add_section(new_sections: Int64s, count: int, begin: int, end: int, follower: int) -> int:
    row = count * _FIELDS
    if row < len(new_sections):
        new_sections[row + _BEGIN], new_sections[row + _END], new_sections[row + _FOLLOWER] = begin, end, follower
    return count + 1


@inline
def _find_next_match(tokens: _Tokens, text: Bytes, position: int, end: int) -> tuple[int, int, int]:
    """The start, stop and node of the next token; the node is _ROOT if there is none."""
    while position < end:
        read_ahead(text, position)
        candidates = 0
        for byte in tokens.first_bytes:
            candidates |= bytes_equal(text, position, byte)
        candidates &= low_bits(end - position)
        while candidates:
            start = position + lowest_bit(candidates)
            stop, node = _match_longest(tokens, text, start, end)
            if node != _ROOT:
                return start, stop, node
            candidates = clear_lowest(candidates)
        position += BLOCK
    return end, end, _ROOT


@inline
def _match_longest(tokens: _Tokens, text: Bytes, position: int, end: int) -> tuple[int, int]:
    node = best = _ROOT
    stop = position
    while position < end:
        node = tokens.children[node * tokens.width + tokens.columns[load8(text, position)]]
        if node == _ROOT:
            break
        position += 1
        if tokens.ids[node] != NO_TOKEN:
            stop, best = position, node
    return stop, best


@subroutine
def _touches_word(tokens: _Tokens, text: Bytes, begin: int, start: int, stop: int, end: int) -> bool:
    if start > begin and tokens.classes[read_character(text, character_start(text, start - 1))[0]] == _WORD_CHARACTER:
        return True
    return bool(stop < end and tokens.classes[read_character(text, stop)[0]] == _WORD_CHARACTER)
