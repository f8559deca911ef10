"""Text without its case, accents, punctuation and spacing: only its letters and digits, and where its words start.

    text      Don't pay $3,000!
    letters   dontpay3000\\n
    edges     4..44..44..4

Matching goes by the letters, so "dont pay 3000" is the same. An edge is not 0 where a word starts, and gives its length
in quarters of a word: in a script without spaces, each character is a word or a part of one.
"""

import unicodedata
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tokenmill.curate.texts import read_any_character
from tokenmill.files.cache_files import read_checked, try_write_checked
from tokenmill.files.local import cache_folder
from tokenmill.jit.intrinsics import (
    BLOCK,
    bytes_between,
    clear_lowest,
    copy16,
    load8,
    low_bits,
    lowest_bit,
    store64,
    unsigned,
)
from tokenmill.jit.kernels import inline, kernel, operation
from tokenmill.text.bits import after, before
from tokenmill.text.strings import Strings, padded
from tokenmill.types import Bytes, Int64s

WORD = 4  # The edge of a whole word.
END = ord("\n")  # Follows the letters of each document, so that no match goes on into the next.

# The scripts without spaces, and the edge of each character.
_HAN = (0x3005, 0x3008), (0x3400, 0xA4D0), (0xF900, 0xFB00), (0x20000, 0x32400)  # With Yi.
_KANA = (0x3040, 0x3130), (0x31F0, 0x3200)  # With Bopomofo.
_SOUTHEAST_ASIAN = (
    (0xE00, 0xF00),
    (0x1000, 0x10A0),
    (0x1780, 0x1800),
    (0x1950, 0x1AB0),
    (0x1B00, 0x1B80),
    (0xA980, 0xAAE0),
)
_UNSPACED = {WORD: _HAN, WORD // 2: _KANA, WORD // 4: _SOUTHEAST_ASIAN}

# The table has a row for each character: its letters in UTF-8, then their bytes, and its edge or `_GAP`.
_ROW, _LENGTH, _KIND = 16, 14, 15
_GAP = 0x80  # Parts words. Accents and invisible characters do not, and have no letters either.
_CHARACTERS = _HAN[-1][1] + 1  # The last row serves all later ones, of which none is a letter.
_LOWER = 0x20
_GROWTH = 5  # The most bytes of letters for a byte of text.


class Letters(NamedTuple):
    letters: Bytes
    edges: Bytes  # One more than the letters: that of the next letter, if one follows.
    offsets: Int64s  # Of the documents, each with its `END`.

    @property
    def size(self) -> int:
        return self.offsets.item(-1)


def fold(texts: Strings, earlier: Letters | None = None, kept: int = 0, continues: bool = False) -> Letters:
    """For a fragment of a document, the result starts with the last `kept` letters of the `earlier` one."""
    kept = min(kept, earlier.size) if earlier else 0
    room = kept + _GROWTH * texts.size + len(texts)
    folded = Letters(padded(room), padded(room), np.zeros(len(texts) + 1, np.int64))
    folded.edges[0] = WORD
    if earlier:
        last = slice(earlier.size - kept, earlier.size + 1)
        folded.letters[: kept + 1], folded.edges[: kept + 1] = earlier.letters[last], earlier.edges[last]
    _fold(_get_table(), texts.text, texts.offsets, folded, kept, continues)
    return folded


def fold_character(character: str) -> str:
    """ "É" gives "e", "ß" gives "ss", and "²" gives "2". Upper case comes first, since "ı" and "i" share theirs."""
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).upper().casefold())
    return "".join(each for each in plain if unicodedata.category(each)[0] in "LNM" and not _is_ignored(each))


def _is_ignored(character: str) -> bool:
    """Accents, variation selectors, and characters that only format, but for the space of no width."""
    if unicodedata.combining(character) or "\ufe00" <= character <= "\ufe0f":
        return True
    return unicodedata.category(character) == "Cf" and character != "\u200b"


@cache
def _get_table() -> Bytes:
    path = cache_folder() / "unicode" / f"letters-{unicodedata.unidata_version}-v1"
    content: memoryview | bytes | None = read_checked(path)
    if not content:
        try_write_checked(path, content := _build_table())
    return np.frombuffer(content, np.uint8)


def _build_table() -> bytes:
    edges = np.zeros(0x110000, np.uint8)
    for edge, ranges in _UNSPACED.items():
        for first, stop in ranges:
            edges[first:stop] = edge
    rows = bytearray()
    for code, character in enumerate(map(chr, range(_CHARACTERS))):
        if unicodedata.category(character) in ("Cn", "Cs", "Co"):  # Han that is newer than this Python still counts.
            letters = character * bool(edges[code] == WORD)
        else:
            letters = fold_character(character)
        kind = edges.item(ord(letters[0])) if letters else _GAP * (not _is_ignored(character))
        content = letters.encode()[:_LENGTH].decode(errors="ignore").encode()
        rows += content.ljust(_LENGTH, b"\0") + bytes([len(content), kind])
    return bytes(rows)


@operation
def _copy_lowered(builder: Any, target: Any, at: Any, source: Any, position: Any) -> None:
    """Copies a block, with the bit of lower case set. Digits have it already."""
    kind = ir.VectorType(ir.IntType(8), BLOCK)
    lowered = builder.or_(source.load(position, kind, BLOCK), kind([_LOWER] * BLOCK))
    builder.store(lowered, target.pointer(at, kind, BLOCK), align=1)


@inline
def _fold_ascii(text: Bytes, at: int, count: int, out: Letters, size: int, edge: int) -> tuple[int, int]:
    """Folds up to a block, a word at a time. Gives the new `size` and `edge`."""
    mask = (
        bytes_between(text, at, 0x30, 0x39) | bytes_between(text, at, 0x41, 0x5A) | bytes_between(text, at, 0x61, 0x7A)
    )
    mask &= low_bits(count)
    firsts, lasts = mask & ~after(mask, 0), mask & ~before(mask, 0)
    for step in range(0, BLOCK, 8):
        store64(out.edges, size + step, 0)
    while firsts:
        first = lowest_bit(firsts)
        _copy_lowered(out.letters, size, text, at + first)
        out.edges[unsigned(size)] = WORD if first else edge
        size += lowest_bit(lasts) + 1 - first
        firsts, lasts = clear_lowest(firsts), clear_lowest(lasts)
    return size, 0 if mask >> (count - 1) & 1 else WORD


@kernel
def _fold(rows: Bytes, text: Bytes, offsets: Int64s, out: Letters, size: int, continues: bool) -> None:
    """Writes after the `size` letters that `out` has. `edge` is what the next letter gets."""
    edge = load8(out.edges, size)
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            if load8(text, at) < 0x80:
                count = min(lowest_bit(bytes_between(text, at, 0x80, 0xFF)), stop - at)
                size, edge = _fold_ascii(text, at, count, out, size, edge)
                at += count
                continue
            code, width = read_any_character(text, at, stop)
            row, at = min(code, _CHARACTERS - 1) * _ROW, at + width
            length, kind = load8(rows, row + _LENGTH), load8(rows, row + _KIND)
            if length:
                copy16(out.letters, size, rows, row)
                store64(out.edges, size, kind if kind else edge)
                store64(out.edges, size + 8, 0)
                size, edge = size + length, 0
            if kind:
                edge = WORD
        if not continues:
            out.letters[size], out.edges[size] = END, WORD
            size, edge = size + 1, WORD
        out.offsets[document + 1] = size
    out.edges[size] = edge
