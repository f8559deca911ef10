r"""Turns a pattern's tree into two tables, which find what a backtracking matcher would, in linear time.

A backtracking matcher tries a branch to learn whether it leads to a match. That depends only on the text to the right,
so a first automaton reads the text backwards, and its state at each place, the *future*, answers the question for every
branch at once. A second automaton reads those futures forwards, and at each fork takes the first branch that will
succeed. It never goes back. (Such a pair is called a bimachine.) For `\d{1,3}(?=(?:\d{3})*\b)`, the future counts
the digits to come, modulo three:

    text     1 2 3 4 5 _
    future   2 1 0 2 1 -      found right to left
    match    B i B i i -      found left to right: B begins one, i is inside one
"""

from collections.abc import Hashable
from enum import Enum, auto
from graphlib import TopologicalSorter
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.pretokenize import unicode
from tokenmill.pretokenize.regex.syntax import (
    Ahead,
    Atomic,
    Behind,
    Chars,
    Choice,
    Node,
    Repeat,
    Series,
    UnsupportedPatternError,
)
from tokenmill.pretokenize.unicode import Ranges
from tokenmill.text.strings import CODE_POINTS

Shorts = NDArray[np.uint16]

# The low bits of a forward state say what it found at the byte just read.
BEGINS = 1  # A match begins here, perhaps an empty one.
INSIDE = 2  # This byte is part of a match.
ENDED_EMPTY = 4  # The word before this one has an empty match at its very end.
_FLAG_VALUES = 8

# A symbol is `2 * value + 1` for the first byte of a word, else `2 * value`. The value is the byte itself, but for the
# first byte of a character outside ASCII it is FIRST_CLASS plus the character's class.
FIRST_CLASS = 256

_USUAL_LETTER = ord("e")
_MAX_INSTRUCTIONS = 1000
_MAX_WORK = 200_000  # Futures times instructions: about the size of the tables, and the steps to make them.
_MAX_STATES = 4000  # Sixteen bits must hold eight times as many.
_MATCHES = 0  # The outcome that is no failure.
_SEARCHING = -1  # In place of an instruction, between matches.


class Tables(NamedTuple):
    """Both automata step by `state = table[input, state]`, and start in state 0."""

    classes: Shorts  # [CODE_POINTS]: characters that the pattern cannot tell apart share a class.
    backward: Shorts  # [symbols, futures]
    forward: Shorts  # [futures, forward states]
    live: Ranges | None  # The characters that are not inert; None if the usual letter is among them.
    after_letter: int  # The forward state after the usual letter, outside a match.


def build_tables(tree: Node, *, bytewise: bool) -> Tables:
    """With `bytewise`, each byte of the text counts as a character."""
    program = _Program(tree)
    edges, members = unicode.partition(program.sets)
    rows = list(map(tuple, members.T.tolist()))  # Intervales that lie in the same sets form a class.
    number = _Numbering(rows[0])
    class_of_range = np.array(list(map(number, rows)), np.uint16)
    classes = np.repeat(class_of_range, np.diff(edges, append=CODE_POINTS))
    sets_of_class = [frozenset(np.flatnonzero(row).tolist()) for row in number.found]
    usual = int(classes[_USUAL_LETTER])
    futures, earlier = _find_futures(program, sets_of_class)
    forward, after_letter = _build_forward_table(program, futures, sets_of_class[usual] & program.looked_back)
    is_live = np.array([not _is_inert(row, forward) for row in earlier])
    live = None if is_live[usual] else unicode.join_intervals(edges, is_live[class_of_range])
    return Tables(classes, _build_backward_table(earlier, classes, bytewise), forward, live, after_letter)


def _is_inert(earlier: Shorts, forward: Shorts) -> bool:
    """Whether a class leads each automaton from every state to one, with no flags. `earlier` is its backward row."""
    states = forward[earlier[0]]
    is_reset = (earlier == earlier[0]).all() and (states == states[0]).all() and states[0] % _FLAG_VALUES == 0
    return bool(is_reset and not (forward & ENDED_EMPTY).any())


class _Op(Enum):
    ACCEPT = auto()
    READ = auto()  # A character of the set `operand`.
    FORK = auto()  # To `then`, or if that fails to `operand`.
    COMMIT = auto()  # Enters an atomic group.
    AHEAD = auto()  # Asks whether the instruction `operand` leads to a match.
    BEHIND = auto()  # Asks whether the last character was in the set `operand`.


class _Instruction(NamedTuple):
    op: _Op
    depth: int  # 1, and one more for each atomic group around it.
    then: int = 0
    operand: int = 0
    negated: bool = False


_Context = frozenset[int]  # The sets that hold a character, among those that the pattern looks back at.


class _Future(NamedTuple):
    outcomes: bytes  # Of each READ, if it is tried on the character here.
    context: _Context  # What this character will be to the next.


class _Program:
    """A pattern as the instructions of a backtracking matcher. Instruction 0 accepts.

    The *outcome* of an instruction is _MATCHES, or else the depth at which the path from it fails. A failure after an
    atomic group has a lower depth than the forks inside it, which tells them not to try their second branch.
    """

    def __init__(self, tree: Node) -> None:
        self.sets: list[Ranges] = []
        self.code = [_Instruction(_Op.ACCEPT, 1)]
        self.start = self._compile(tree, 0, 1)
        self.reads = [place for place, each in enumerate(self.code) if each.op is _Op.READ]
        self.looked_back = frozenset(each.operand for each in self.code if each.op is _Op.BEHIND)
        needs = {
            place: (each.then, each.operand) if each.op in (_Op.FORK, _Op.AHEAD) else (each.then,)
            for place, each in enumerate(self.code)
            if each.op not in (_Op.READ, _Op.ACCEPT)
        }
        # Every loop reads a character, so the other instructions form no circle.
        self._order = [place for place in TopologicalSorter(needs).static_order() if place in needs]
        self._known: dict[tuple[bytes, _Context], tuple[list[int], list[int]]] = {}

    def evaluate(self, future: _Future, context: _Context) -> tuple[list[int], list[int]]:
        """For each instruction at one place in the text: its outcome, and the READ or ACCEPT that it comes to."""
        if (future.outcomes, context) in self._known:
            return self._known[future.outcomes, context]
        if len(self._known) * len(self.code) > _MAX_WORK:
            raise UnsupportedPatternError("too many states")
        outcomes, targets = [_MATCHES] * len(self.code), list(range(len(self.code)))
        for place, outcome in zip(self.reads, future.outcomes, strict=True):
            outcomes[place] = outcome
        for place in self._order:
            op, depth, then, operand, negated = self.code[place]
            if op is _Op.FORK and outcomes[then] >= depth:
                then = operand
            outcomes[place], targets[place] = min(outcomes[then], depth), targets[then]
            if op is _Op.AHEAD or op is _Op.BEHIND:
                seen = outcomes[operand] == _MATCHES if op is _Op.AHEAD else operand in context
                outcomes[place] = depth if seen == negated else outcomes[place]
        self._known[future.outcomes, context] = outcomes, targets
        return outcomes, targets

    def _compile(self, node: Node, then: int, depth: int) -> int:
        """Adds instructions that match `node` and go on to `then`. Returns the first."""
        match node:
            case Chars(ranges):
                return self._add(_Op.READ, depth, then, self._set(ranges))
            case Series(parts):
                for part in reversed(parts):
                    then = self._compile(part, then, depth)
                return then
            case Choice(options):
                *firsts, rest = (self._compile(option, then, depth) for option in options)
                for first in reversed(firsts):
                    rest = self._add(_Op.FORK, depth, first, rest)
                return rest
            case Atomic(body):
                return self._add(_Op.COMMIT, depth, self._compile(body, then, depth + 1))
            case Ahead(body, negated):
                return self._add(_Op.AHEAD, depth, then, self._compile(body, 0, 1), negated)
            case Behind(body, negated):
                return self._add(_Op.BEHIND, depth, then, self._set(body.ranges), negated)
        return self._compile_repeat(node, then, depth)

    def _compile_repeat(self, repeat: Repeat, after: int, depth: int) -> int:
        """`a{2,4}` becomes `aa(?:a(?:a)?)?`, and `a{2,}` becomes `aa` and a loop."""
        first = after
        for _ in range(1 if repeat.most is None else repeat.most - repeat.least):
            fork = self._add(_Op.FORK, depth)
            again = self._compile(repeat.body, fork if repeat.most is None else first, depth)
            branches = (after, again) if repeat.lazy else (again, after)
            self.code[fork], first = _Instruction(_Op.FORK, depth, *branches), fork
        for _ in range(repeat.least):
            first = self._compile(repeat.body, first, depth)
        return first

    def _add(self, op: _Op, depth: int, then: int = 0, operand: int = 0, negated: bool = False) -> int:
        if len(self.code) == _MAX_INSTRUCTIONS:
            raise UnsupportedPatternError("too many states")
        self.code.append(_Instruction(op, depth, then, operand, negated))
        return len(self.code) - 1

    def _set(self, ranges: Ranges) -> int:
        if ranges not in self.sets:
            self.sets.append(ranges)
        return self.sets.index(ranges)


_State = TypeVar("_State", bound=Hashable)


class _Numbering(Generic[_State]):
    """Numbers states as they are found. A loop over `found` reaches those that are added meanwhile."""

    def __init__(self, first: _State) -> None:
        self.found, self._numbers = [first], {first: 0}

    def __call__(self, state: _State) -> int:
        if state not in self._numbers:
            if len(self.found) == _MAX_STATES:
                raise UnsupportedPatternError("too many states")
            self._numbers[state] = len(self.found)
            self.found.append(state)
        return self._numbers[state]


def _find_futures(program: _Program, classes: list[frozenset[int]]) -> tuple[list[_Future], Shorts]:
    """All futures, from that at the end of a word; and by [class, future], the future one character earlier."""
    reads = [program.code[place] for place in program.reads]
    number = _Numbering(_Future(bytes(read.depth for read in reads), frozenset()))
    earlier = []
    for future in number.found:
        for sets in classes:
            context = sets & program.looked_back
            outcomes, _ = program.evaluate(future, context)
            tried = bytes([outcomes[read.then] if read.operand in sets else read.depth for read in reads])
            earlier.append(number(_Future(tried, context)))
    return number.found, np.array(earlier, np.uint16).reshape(-1, len(classes)).T


def _build_backward_table(earlier: Shorts, classes: Shorts, bytewise: bool) -> Shorts:
    """Each future comes in three kinds: plain, at the first byte of a word, and at a character's later bytes."""
    count = earlier.shape[1]
    same = np.arange(count, dtype=np.uint16)
    seen_from_left = np.concatenate([same, np.zeros_like(same), same])  # Where a word starts, the one before ends.
    rows = earlier[:, seen_from_left]
    rows = np.concatenate([rows[classes[:FIRST_CLASS]], rows])
    table = np.stack([rows, rows + np.uint16(count)], axis=1)
    if not bytewise:
        table[0x80:0xC0] = seen_from_left + np.uint16(2 * count)
    return table.reshape(-1, 3 * count)


def _build_forward_table(program: _Program, futures: list[_Future], midway: _Context) -> tuple[Shorts, int]:
    """The table, and the state that searches in the context `midway`.

    A state is the instruction to go on with, and the context that the last character left.
    """
    number = _Numbering[tuple[int, _Context]]((_SEARCHING, frozenset()))
    midway_state = number((_SEARCHING, midway)) * _FLAG_VALUES
    columns: list[list[int]] = []
    for state, (place, context) in enumerate(number.found):
        plain = []
        for future in futures:
            then, flags = _advance(program, place, *program.evaluate(future, context))
            plain.append(number((then, future.context)) * _FLAG_VALUES | flags)
        ends_empty = place == _SEARCHING and program.evaluate(futures[0], context)[0][program.start] == _MATCHES
        at_word_start = [first | ENDED_EMPTY * ends_empty for first in (columns[0] if state else plain)[: len(futures)]]
        in_character = [state * _FLAG_VALUES | INSIDE * (place != _SEARCHING)] * len(futures)
        columns.append(plain + at_word_start + in_character)
    return np.repeat(np.array(columns, np.uint16).T, _FLAG_VALUES, axis=1), midway_state


def _advance(program: _Program, place: int, outcomes: list[int], targets: list[int]) -> tuple[int, int]:
    """The instruction after one more character, and that character's flags.

    As in the library, an empty match right after another match does not count, and the search moves on.
    """
    if place != _SEARCHING and outcomes[place] == _MATCHES and targets[place]:
        return program.code[targets[place]].then, INSIDE
    if outcomes[program.start] != _MATCHES:
        return _SEARCHING, 0
    if targets[program.start]:
        return program.code[targets[program.start]].then, BEGINS | INSIDE
    return _SEARCHING, BEGINS if place == _SEARCHING else 0
