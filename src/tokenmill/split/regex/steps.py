"""The steps Split and Replace, for any pattern."""

from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np

from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, copy64, copy_bytes, low_bits, lowest_bit, unsigned
from tokenmill.split.classes import Classifier, SplitAtClasses
from tokenmill.split.regex.families import find_scanner
from tokenmill.split.regex.matcher import Matcher, Matches
from tokenmill.split.regex.runs import find_run_scanner
from tokenmill.split.regex.syntax import Chars, Node, Repeat, shortest
from tokenmill.split.sections import CompiledStep, Sections, Words
from tokenmill.text.bits import after, before, has_bit
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bits, Bytes, Int64s


def split_step(tree: Node, behavior: str, invert: bool, *, bytewise: bool = False) -> CompiledStep:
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


class SplitAtMatches:
    """Matches are the delimiters; with `invert`, the text between them is."""

    def __init__(self, matcher: Matcher, behavior: str, invert: bool) -> None:
        self._matcher, self._removes, self._invert = matcher, behavior == "Removed", invert
        to_previous, to_next = behavior == "MergedWithPrevious", behavior == "MergedWithNext"
        into_match, out_of_match = (to_next, to_previous) if invert else (to_previous, to_next)
        self._joins = into_match, behavior == "Contiguous", out_of_match

    def __call__(self, words: Words) -> Words:
        found, starts, gaps = self._matcher.find(words), words.starts.copy(), words.gaps
        _start_pieces(found, *self._joins, starts)
        if self._removes:
            removed = ~found.inside if self._invert else found.inside
            gaps = gaps | removed if len(gaps) else removed
        return replace(words, starts=starts, gaps=gaps)

    def settled(self, words: Words) -> Words:
        return self(words).narrowed(*self._matcher.settled(words))


class ReplaceMatches:
    def __init__(self, tree: Node, content: str) -> None:
        self._matcher, self._content = Matcher(tree), Strings.of([content])
        self._find = self._matcher.find
        match tree:
            case Repeat(Chars(ranges), 1, None, False):
                self._find = partial(_runs_of_class, Classifier(ranges))
        length, least = self._content.size, shortest(tree)
        # Empty matches may lie on both sides of a character.
        self.growth = max(ceil(length / least), 1) if least else 1 + 2 * length

    def __call__(self, words: Words) -> Words:
        return self._replace(words.sections, self._find(words))

    def settled(self, words: Words) -> Words:
        return self._replace(words.sections.narrowed(*self._matcher.settled(words)), self._find(words))

    def _replace(self, sections: Sections, found: Matches) -> Words:
        content, length = self._content.text, self._content.size
        if length == 1:
            _forget_idle_matches(sections.text, sections.size, int(content[0]), found)
        count = int(np.bitwise_count(found.begins.view(np.uint64)).sum()) + len(sections.begins)
        result = Strings(padded(sections.size + count * length), np.zeros(len(sections.begins) + 1, np.int64))
        _replace(sections.text, sections.begins, sections.ends, found, content, length, result.text, result.offsets)
        return Words.whole(sections.rewritten(result))


def _runs_of_class(classifier: Classifier, words: Words) -> Matches:
    r"""The matches of a pattern such as `\s+`, which need no automaton."""
    planes = classifier.planes(words.sections)
    found = Matches(np.zeros_like(words.starts), planes.masks[planes.blocks :], np.zeros_like(words.starts))
    _begin_runs(words.starts, found)
    return found


@kernel
def _begin_runs(walls: Bits, found: Matches) -> None:
    """Fills `found.begins` from `found.inside`: a match is a whole run, as far as it lies in one word."""
    old_inside = 0
    for block in range(len(walls)):
        inside = found.inside[block]
        found.begins[block] = inside & (~after(inside, old_inside) | walls[block])
        old_inside = inside


@kernel
def _start_pieces(found: Matches, into_match: bool, between_matches: bool, out_of_match: bool, starts: Bits) -> None:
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


@kernel
def _forget_idle_matches(text: Bytes, size: int, content: int, found: Matches) -> None:
    r"""Drops the matches that are just the one byte `content`: most of them, where `\s+` becomes a space."""
    for block in range((size + BLOCK - 1) >> 6):
        begins, inside = found.begins[block], found.inside[block]
        goes_on = before(inside & ~begins, found.inside[block + 1] & ~found.begins[block + 1])
        idle = begins & inside & ~goes_on & bytes_equal(text, block * BLOCK, content)
        found.begins[block], found.inside[block] = begins & ~idle, inside & ~idle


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
            # A piece runs to the next edge of a match, or of the block. It is copied blindly, and a match not kept.
            block, bit = unsigned(position >> 6), position & 63
            is_match = (found.inside[block] >> bit) & 1
            edges = (found.begins[block] | found.inside[block] ^ -is_match) & ~low_bits(bit + 1)
            piece = min(lowest_bit(edges) - bit, end - position)
            copy64(target, size, text, position)
            size += piece * (1 - is_match)
            position += piece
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
