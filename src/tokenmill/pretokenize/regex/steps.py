"""The steps Split and Replace, for any pattern."""

import re
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_equal,
    clear_lowest,
    copy64,
    copy_bytes,
    low_bits,
    lowest_bit,
    unsigned,
)
from tokenmill.jit.kernels import inline, kernel, only_for, uses
from tokenmill.jit.replay import is_recording, replayable
from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.classes import Classifier, SplitAtClasses
from tokenmill.pretokenize.regex.families import find_scanner
from tokenmill.pretokenize.regex.matcher import Matcher, Matches
from tokenmill.pretokenize.regex.syntax import Chars, Choice, Node, Repeat, Series, find_min_length
from tokenmill.pretokenize.sections import CUT_PUNCTUATION, CUT_WHITESPACE, CompiledStep, Sections, Words, new_text
from tokenmill.text.bits import after, before, clear_bit, has_bit, set_bit
from tokenmill.text.hashing import same_bytes
from tokenmill.text.strings import Strings
from tokenmill.types import Bits, Bytes, Int64s

_FIXED_WORD = re.compile(f"(?:(?![{re.escape(CUT_PUNCTUATION)}])[!-~])+")  # Visible ASCII that spans no cut candidate.


def build_split_step(tree: Node, behavior: str, invert: bool, *, bytewise: bool = False) -> CompiledStep:
    """The fastest step that splits at this pattern. With `bytewise`, each byte counts as a character."""
    isolates, keeps_matches = behavior == "Isolated", behavior == "Removed" and invert
    match tree:
        case Chars(ranges) if isolates or not invert:
            return SplitAtClasses([(ranges, behavior)], bytewise=bytewise)
        case Repeat(Chars(ranges), 1, None, False) if isolates or (behavior == "Removed" and not invert):
            return SplitAtClasses([(ranges, "Contiguous" if isolates else behavior)], bytewise=bytewise)
    if (isolates or keeps_matches) and not bytewise:
        if (scanner := find_scanner(tree)) and (isolates or scanner.matches_all):
            return scanner.split
        if by_runs := find_run_scanner(tree, removes_rest=keeps_matches):
            return by_runs
    return SplitAtMatches(Matcher(tree, bytewise=bytewise), behavior, invert)


@uses(Matcher, Classifier)
class SplitAtMatches:
    """Matches are the delimiters; with `invert`, the text between them is."""

    def __init__(self, matcher: Matcher, behavior: str, invert: bool) -> None:
        self._matcher, self._removes, self._invert = matcher, behavior == "Removed", invert
        to_previous, to_next = behavior == "MergedWithPrevious", behavior == "MergedWithNext"
        into_match, out_of_match = (to_next, to_previous) if invert else (to_previous, to_next)
        self._joins = into_match, behavior == "Contiguous", out_of_match
        self.is_replayable = not self._removes

    def __call__(self, words: Words) -> Words:
        found, starts, gaps = self._matcher.find(words), replay.copy(words.starts), words.gaps
        _start_words(found, *self._joins, starts)
        if self._removes:
            removed = ~found.inside if self._invert else found.inside
            gaps = gaps | removed if len(gaps) else removed
        return replace(words, starts=starts, gaps=gaps)

    def apply_to_excerpt(self, words: Words) -> Words:
        return self(words).narrowed(*self._matcher.find_stable_span(words))


@replayable
@uses(Matcher, Classifier)
class ReplaceMatches:
    def __init__(self, tree: Node, content: str) -> None:
        self._matcher, self._content = Matcher(tree), Strings.of([content])
        self._find = self._matcher.find
        match tree:
            case Repeat(Chars(ranges), 1, None, False):
                self._find = partial(_find_class_runs, Classifier(ranges))
        length, least = self._content.size, find_min_length(tree)
        # Empty matches may lie on both sides of a character.
        self.growth = max(ceil(length / least), 1) if least else 1 + 2 * length

    def __call__(self, words: Words) -> Words:
        return self._replace(words.sections, self._find(words))

    def apply_to_excerpt(self, words: Words) -> Words:
        return self._replace(words.sections.narrowed(*self._matcher.find_stable_span(words)), self._find(words))

    def _replace(self, sections: Sections, found: Matches) -> Words:
        content, length = self._content.text, self._content.size
        if length == 1:
            _drop_no_op_matches(sections.text, sections.size, int(content[0]), found)
        count = int(np.bitwise_count(found.begins.view(np.uint64)).sum()) + len(sections.begins)
        result = new_text(sections, sections.size * self.growth if is_recording() else sections.size + count * length)
        _replace(sections.text, sections.begins, sections.ends, found, content, length, result.text, result.offsets)
        return Words.whole(sections.rewritten(result))


def _find_class_runs(classifier: Classifier, words: Words) -> Matches:
    r"""The matches of a pattern such as `\s+`, which need no automaton."""
    planes = classifier.planes(words.sections)
    found = Matches(replay.zeros(len(words.starts)), planes.masks[planes.blocks :], np.zeros_like(words.starts))
    _begin_runs(words.starts, found)
    return found


@only_for(ReplaceMatches)
@kernel
def _begin_runs(boundaries: Bits, found: Matches) -> None:
    """Fills `found.begins` from `found.inside`: a match is a whole run, as far as it lies in one word."""
    old_inside = 0
    for block in range(len(boundaries)):
        inside = found.inside[block]
        found.begins[block] = inside & (~after(inside, old_inside) | boundaries[block])
        old_inside = inside


@kernel
def _start_words(found: Matches, into_match: bool, between_matches: bool, out_of_match: bool, starts: Bits) -> None:
    """Adds to `starts` the edges of matches, but for the kinds of edge that the three flags say to join across.

    An empty match always parts the text: it can join one neighbour at most.
    """
    old_inside = 0
    for block in range(len(starts)):
        inside = found.inside[block]
        follows = after(inside, old_inside)
        joined = (
            (inside & ~follows if into_match else 0)
            | (inside & follows if between_matches else 0)
            | (~inside & follows if out_of_match else 0)
        )
        starts[block] |= (found.begins[block] | follows & ~inside) & ~joined
        old_inside = inside


@only_for(ReplaceMatches)
@kernel
def _drop_no_op_matches(text: Bytes, size: int, content: int, found: Matches) -> None:
    r"""Drops the matches that are just the one byte `content`: most of them, where `\s+` becomes a space."""
    for block in range((size + BLOCK - 1) >> 6):
        begins, inside = found.begins[block], found.inside[block]
        goes_on = before(inside & ~begins, found.inside[block + 1] & ~found.begins[block + 1])
        no_op = begins & inside & ~goes_on & bytes_equal(text, block * BLOCK, content)
        found.begins[block], found.inside[block] = begins & ~no_op, inside & ~no_op


@only_for(ReplaceMatches)
@kernel
def _replace(
    text: Bytes,
    begins: Int64s,
    ends: Int64s,
    found: Matches,
    content: Bytes,
    length: int,
    target: Bytes,
    offsets: Int64s,
) -> None:
    """Copies the sections to `target`, with `content[:length]` for each match. Fills `offsets` [sections + 1]."""
    size = 0
    for section in range(len(begins)):
        position, end = begins[section], ends[section]
        while position < end:
            if has_bit(found.begins, position):
                size = _append(content, length, target, size)
            # A run goes to the next edge of a match, or of the block. It is copied blindly, and a match not kept.
            block, bit = unsigned(position >> 6), position & 63
            is_match = (found.inside[block] >> bit) & 1
            edges = (found.begins[block] | found.inside[block] ^ -is_match) & ~low_bits(bit + 1)
            run = min(lowest_bit(edges) - bit, end - position)
            copy64(target, size, text, position)
            size += run * (1 - is_match)
            position += run
        if end > begins[section] and has_bit(found.ended_empty, end):
            size = _append(content, length, target, size)
        offsets[section + 1] = size


@inline
def _append(content: Bytes, length: int, target: Bytes, size: int) -> int:
    if length <= BLOCK:
        copy64(target, size, content, 0)
    else:
        copy_bytes(target, size, content, 0, length)
    return size + length


def find_run_scanner(tree: Node, *, removes_rest: bool) -> CompiledStep | None:
    r"""A step that isolates the matches of fixed words and then runs of classes, as CLIP's `'s|'t|\p{L}+|\p{N}`.

    None if the pattern has another shape, or its classes share a character.
    """
    fixed: list[str] = []
    rules = []
    for option in tree.options if isinstance(tree, Choice) else [tree]:
        match option:
            case Chars(ranges):
                rules.append((ranges, "Isolated"))
            case Repeat(Chars(ranges), 1, None, False):
                rules.append((ranges, "Contiguous"))
            case Series(parts) if not rules and _FIXED_WORD.fullmatch(word := "".join(map(_get_character, parts))):
                fixed.append(word)
            case _:
                return None
    firsts, members = unicode.partition([ranges for ranges, _ in rules])
    classes_each = members.sum(axis=0)
    rest = unicode.join_intervals(firsts, classes_each == 0)
    if classes_each.max() > 1 or unicode.contains(rest, list(map(ord, "".join(fixed)))).any():
        return None
    if any(_runs_into_cut_candidate(word[-1], ranges) for word in fixed for ranges, _ in rules):
        return None
    by_class = SplitAtClasses(rules + [(rest, "Removed")] * removes_rest)
    return _WithFixedWords(by_class, fixed) if fixed else by_class


def _runs_into_cut_candidate(last: str, ranges: unicode.Ranges) -> bool:
    r"""Whether one class holds both the `last` character of a fixed word and a cut candidate that can follow it.

    The step would not resynchronize there: under `ab|\S+`, the comma starts a word in `abab…ab,` but not in
    `xabab…ab,`.
    """
    held = unicode.contains(ranges, list(map(ord, last + CUT_WHITESPACE + CUT_PUNCTUATION * last.isalnum())))
    return bool(held[0] and held[1:].any())


def _get_character(node: Node) -> str:
    """A space, which no fixed word has, unless the node is one character."""
    match node:
        case Chars(((first, stop),)) if stop == first + 1:
            return chr(first)
    return " "


@replayable
@uses(SplitAtClasses)
class _WithFixedWords:
    def __init__(self, by_class: CompiledStep, fixed: list[str]) -> None:
        self._by_class, self._fixed = by_class, Strings.of(fixed)
        self._first_bytes = np.array(sorted({ord(word[0]) for word in fixed}), np.uint8)

    def __call__(self, words: Words) -> Words:
        split, sections, fixed = self._by_class(words), words.sections, self._fixed
        _take_fixed(
            sections.text, sections.size, words.starts, fixed.text, fixed.offsets, self._first_bytes, split.starts
        )
        return split


@only_for(_WithFixedWords)
@kernel
def _take_fixed(
    text: Bytes, size: int, boundaries: Bits, fixed: Bytes, offsets: Int64s, first_bytes: Bytes, starts: Bits
) -> None:
    """Mends `starts` for the `fixed` words at `offsets` [n + 1]: one that begins where a word starts is that word.

    The runs after it need no mending, as a run that is begun midway still ends where it did.
    """
    for base in range(0, size, BLOCK):
        candidates = 0
        for byte in first_bytes:
            candidates |= bytes_equal(text, base, byte)
        candidates &= low_bits(size - base)
        while candidates:
            position = base + lowest_bit(candidates)
            if has_bit(starts, position):
                end = position + _match_fixed(text, position, size, boundaries, fixed, offsets)
                for inner in range(position + 1, end):
                    clear_bit(starts, inner)
                set_bit(starts, end)
            candidates = clear_lowest(candidates)


@inline
def _match_fixed(text: Bytes, position: int, size: int, boundaries: Bits, fixed: Bytes, offsets: Int64s) -> int:
    """Of the first fixed word that stands at `position`, within one word of `boundaries`; else 0."""
    for word in range(len(offsets) - 1):
        length: int = offsets[word + 1] - offsets[word]
        if position + length <= size and same_bytes(text, position, fixed, offsets[word], length):
            inner = position + 1
            while inner < position + length and not has_bit(boundaries, inner):
                inner += 1
            if inner == position + length:
                return length
    return 0
