"""The general matcher: runs the two automata of any pattern over a batch, with no branch for a byte or a word.

A step of an automaton must wait for the step before. So the text is read a tile at a time, and a tile as eight lanes
side by side. Each lane starts from a guessed state, and is then read again from the true one until the two runs agree,
which is usually within a word. At worst every byte is read twice.

To a pattern such as `\\d{3}`, most characters are *inert*: they are in no match, and put both automata in one known
state. Where the others are few, only their runs are read.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from llvmlite import ir

from tokenmill.jit import replay
from tokenmill.jit.intrinsics import (
    BLOCK,
    broadcast,
    clear_lowest,
    count_bits,
    load8,
    lowest_bit,
    shift_right,
    unsigned,
)
from tokenmill.jit.kernels import inline, kernel, operation, subroutine
from tokenmill.pretokenize.classes import Classifier, Planes, get_plane, is_in_class
from tokenmill.pretokenize.regex.automata import BEGINS, ENDED_EMPTY, FIRST_CLASS, INSIDE, Shorts, build_tables
from tokenmill.pretokenize.regex.syntax import Node, find_min_length
from tokenmill.pretokenize.sections import Words
from tokenmill.text.bits import after, has_bit, mask_multibyte_leads
from tokenmill.text.strings import character_start, read_character
from tokenmill.types import Bits, Bytes

if TYPE_CHECKING:
    from tokenmill.jit.compiler import Memory

_LANES = 8
_LANE = 1048  # Far from a power of two, at which the lanes would compete for the same places in the cache.
TILE = _LANES * _LANE
_RUN_COST = 24  # Reading a run takes about as long as so many bytes take in tiles,
_RUN_BYTE_COST = 4  # and each of its bytes as so many more.
_FIRST_LEAD = 0xC0
_LIVE = 1  # The class of the characters that are not inert.
_END_SYMBOL = 1  # Stands past the end of the text: a byte that starts a word.
_SHORTS = ir.VectorType(ir.IntType(16), BLOCK)


class Matches(NamedTuple):
    """The flags of `automata`, as bitmaps."""

    begins: Bits
    inside: Bits
    ended_empty: Bits


class _Automaton(NamedTuple):
    table: Shorts  # [inputs, width], flat.
    width: int


class _Text(NamedTuple):
    text: Bytes
    size: int
    boundaries: Bits  # The starts of the words, each of which is matched on its own.
    classes: Shorts  # [CODE_POINTS]; empty if each byte is a character.
    first_state: int  # Of the forward automaton.


class Matcher:
    """Finds a pattern's matches in each word, as the library's `find_iter` does. Thread-safe."""

    def __init__(self, tree: Node, *, bytewise: bool = False) -> None:
        self._tables = build_tables(tree, bytewise=bytewise)
        self._classes = self._tables.classes[:0] if bytewise else self._tables.classes
        self._automata = [_Automaton(table.ravel(), table.shape[1]) for table in self._tables[1:3]]
        self._live = Classifier(self._tables.live, bytewise=bytewise) if self._tables.live is not None else None
        self._shortest = min(max(find_min_length(tree), 1), BLOCK)

    def find(self, words: Words) -> Matches:
        text, (backward, forward), tiles = self._text(words), self._automata, words.sections.size // TILE + 1
        found = replay.zeros(len(Matches._fields) * (tiles * TILE // BLOCK + 1)).reshape(len(Matches._fields), -1)
        futures = np.empty(tiles * TILE, np.uint16)
        live = self._live.planes(words.sections) if self._live else None
        if live and _estimate_run_cost(live, self._shortest) < text.size:
            _find_in_runs(text, backward, forward, live, self._shortest, futures, Matches(*found))
        else:
            _find(text, backward, forward, futures, np.empty(TILE, np.uint16), Matches(*found))
        return Matches(*found[:, : len(words.starts)])

    def find_stable_span(self, words: Words) -> tuple[int, int]:
        """If `words` are an excerpt: the span in which no text around it could change the matches. It may be empty.

        Each automaton is run from all its states at once. From where one is left, it does not matter what came before.
        """
        begin, end = int(words.sections.begins[0]) + 1, words.sections.size  # The first word start is not a real one.
        symbols = np.empty(end + BLOCK, np.uint16)
        _list_symbols(self._text(words), symbols)
        futures = _find_synchronized_states(self._tables.backward, symbols[begin:end][::-1].tolist())[::-1]
        states = _find_synchronized_states(self._tables.forward, futures)
        return begin + len(futures) - len(states), begin + len(futures)

    def _text(self, words: Words) -> _Text:
        """Text that began in an earlier batch is matched as if after a letter, so that `\\A` does not stop all cuts."""
        sections, boundaries, state = words.sections, words.starts, 0
        if sections.continued and len(sections.begins) and sections.begins[0] == 0 < sections.ends[0]:
            boundaries, state = boundaries.copy(), self._tables.after_letter
            boundaries[0] &= ~1
        return _Text(sections.text, sections.size, boundaries, self._classes, state)


def _find_synchronized_states(table: Shorts, inputs: list[int]) -> list[int]:
    """The states after the last of `inputs`, as many as do not depend on the state before the first."""
    possible = set(range(table.shape[1]))
    certain: list[int] = []
    for symbol in inputs:
        possible = {table.item(symbol, state) for state in possible}
        if len(possible) == 1:
            certain += possible
    return certain


@operation
def _store_symbols(builder: Any, symbols: "Memory", at: Any, text: "Memory", position: Any, boundaries: Any) -> None:
    """Stores 64 `uint16`: twice each byte, plus its bit of `boundaries`."""
    values = builder.zext(text.load(position, ir.VectorType(ir.IntType(8), BLOCK), BLOCK), _SHORTS)
    bits = builder.zext(builder.bitcast(boundaries, ir.VectorType(ir.IntType(1), BLOCK)), _SHORTS)
    builder.store(builder.or_(builder.add(values, values), bits), symbols.pointer(at, _SHORTS, 2 * BLOCK), align=1)


@operation
def _mask_flag(builder: Any, states: "Memory", position: Any, flag: Any) -> Any:
    """A mask of the 64 `uint16` from `position` that have the bit `flag`."""
    flags = broadcast(builder, builder.trunc(flag, _SHORTS.element), BLOCK)
    found = builder.and_(states.load(position, _SHORTS, 2 * BLOCK), flags)
    return builder.bitcast(builder.icmp_unsigned("==", found, flags), ir.IntType(BLOCK))


@kernel
def _find(
    text: _Text, backward: _Automaton, forward: _Automaton, futures: Shorts, scratch: Shorts, found: Matches
) -> None:
    """Fills `found`, by way of `futures` [whole tiles, past the text's end]. `scratch` [TILE] stays in the cache."""
    state = 0
    for tile in range(len(futures) - TILE, -1, -TILE):
        _write_symbols(text, tile, scratch)
        state = _run_tile(backward, scratch, futures[tile:], state, -1)
    state = text.first_state
    for tile in range(0, len(futures), TILE):
        state = _run_tile(forward, futures[tile:], scratch, state, 1)
        for base in range(0, TILE, BLOCK):
            block = unsigned((tile + base) >> 6)
            found.begins[block] = _mask_flag(scratch, 2 * base, BEGINS)
            found.inside[block] = _mask_flag(scratch, 2 * base, INSIDE)
            found.ended_empty[block] = _mask_flag(scratch, 2 * base, ENDED_EMPTY)


@kernel
def _find_in_runs(
    text: _Text, backward: _Automaton, forward: _Automaton, live: Planes, shortest: int, futures: Shorts, found: Matches
) -> None:
    """Fills the zeroed `found` by reading each run of `live` characters, with the inert one on either side."""
    for block in range(live.blocks - 1):
        firsts = _mask_run_starts(live, block, shortest)
        while firsts:
            end = first = block * BLOCK + lowest_bit(firsts)
            while is_in_class(live, end, _LIVE):
                end += 1
            begin = max(first - 1, 0)
            begin = character_start(text.text, begin) if len(text.classes) else begin
            state = 0
            for position in range(end, begin - 1, -1):
                state = backward.table[unsigned(_read_symbol(text, position) * backward.width + state)]
                futures[unsigned(position - begin)] = state
            state = text.first_state
            for position in range(begin, end):
                state = forward.table[unsigned(futures[unsigned(position - begin)] * forward.width + state)]
                found.begins[unsigned(position >> 6)] |= ((state & BEGINS) != 0) << (position & 63)
                found.inside[unsigned(position >> 6)] |= ((state & INSIDE) != 0) << (position & 63)
            firsts = clear_lowest(firsts)


@kernel
def _estimate_run_cost(live: Planes, shortest: int) -> int:
    """About how long `_find_in_runs` would take, in the time that `_find` takes for a byte."""
    cost = 0
    for block in range(live.blocks - 1):
        cost += _RUN_COST * count_bits(_mask_run_starts(live, block, shortest))
        cost += _RUN_BYTE_COST * count_bits(get_plane(live, block, _LIVE))
    return cost


@inline
def _mask_run_starts(live: Planes, block: int, shortest: int) -> int:
    """The first byte of each run, unless the run is seen to end before a match of `shortest` bytes could."""
    here = get_plane(live, block, _LIVE)
    return here & ~after(here, get_plane(live, block - 1, _LIVE) if block else 0) & ~shift_right(~here, shortest - 1)


@inline
def _read_symbol(text: _Text, position: int) -> int:
    if position >= text.size:
        return _END_SYMBOL
    value = load8(text.text, position)
    if value >= _FIRST_LEAD and len(text.classes):
        value = FIRST_CLASS + text.classes[unsigned(read_character(text.text, position)[0])]
    return 2 * value + has_bit(text.boundaries, position)


@kernel
def _list_symbols(text: _Text, symbols: Shorts) -> None:
    """Fills `symbols` [size + BLOCK] for the whole text."""
    _write_symbols(text, 0, symbols)


@subroutine
def _write_symbols(text: _Text, begin: int, symbols: Shorts) -> None:
    """Fills the whole blocks of `symbols` for the text from `begin` on. Past its end, each byte starts a word."""
    for at in range(0, len(symbols) - BLOCK + 1, BLOCK):
        base = begin + at
        if base < text.size:
            _store_symbols(symbols, 2 * at, text.text, base, text.boundaries[unsigned(base >> 6)])
            leads = mask_multibyte_leads(text.text, base, text.size) if len(text.classes) else 0
            while leads:
                bit = lowest_bit(leads)
                symbols[unsigned(at + bit)] = _read_symbol(text, base + bit)
                leads = clear_lowest(leads)
        for past_end in range(max(text.size - base, 0), BLOCK):
            symbols[unsigned(at + past_end)] = _END_SYMBOL


@subroutine
def _run_tile(automaton: _Automaton, inputs: Shorts, states: Shorts, state: int, direction: int) -> int:
    """Fills `states` [TILE] from `inputs` [TILE], going on from `state` in `direction` (1 or -1). Returns the last."""
    first = 0 if direction > 0 else _LANE - 1
    a = b = c = d = e = f = g = h = 0
    at = first
    for _ in range(_LANE):
        a = _step(automaton, inputs, states, at, a)
        b = _step(automaton, inputs, states, at + _LANE, b)
        c = _step(automaton, inputs, states, at + 2 * _LANE, c)
        d = _step(automaton, inputs, states, at + 3 * _LANE, d)
        e = _step(automaton, inputs, states, at + 4 * _LANE, e)
        f = _step(automaton, inputs, states, at + 5 * _LANE, f)
        g = _step(automaton, inputs, states, at + 6 * _LANE, g)
        h = _step(automaton, inputs, states, at + 7 * _LANE, h)
        at += direction
    begin = 0 if direction > 0 else TILE - 1
    for _ in range(_LANES):
        for at in range(begin, begin + direction * _LANE, direction):
            guessed = states[unsigned(at)]
            state = _step(automaton, inputs, states, at, state)
            if state == guessed:
                break
        begin += direction * _LANE
        state = states[unsigned(begin - direction)]
    return state


@inline
def _step(automaton: _Automaton, inputs: Shorts, states: Shorts, at: int, state: int) -> int:
    following: int = automaton.table[unsigned(inputs[unsigned(at)] * automaton.width + state)]
    states[unsigned(at)] = following
    return following
