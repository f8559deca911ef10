"""Splits words further, wherever no merge of a BPE model can reach across. Short words repeat, and so are cached."""

from dataclasses import replace
from operator import itemgetter

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import BLOCK, load8, load64
from tokenmill.spec import spelling
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.sections import Words
from tokenmill.text.bits import multibyte_leads
from tokenmill.types import Array, Bits, Bytes, Int32s


def add_safe_cuts(pipeline: Pipeline, vocab: dict[str, int], merges: Int32s, sure: Array) -> None:
    """Has `pipeline` cut between any two bytes that are `sure` to become symbols, and that no merge joins.

    Two symbols end up in one token only through a merge whose left part ends with the one and whose right part
    starts with the other. Without such a merge, both sides encode on their own.
    """
    compact = {piece.decode(errors="ignore"): bytes([byte]) for byte, piece in enumerate(pipeline.spelling)}
    first, last = (_bytes_at(edge, vocab, compact) for edge in (0, -1))
    cuts = np.outer(sure, sure).astype(np.uint8)  # By the byte after, then the byte before.
    cuts[first[merges[:, 1]], last[merges[:, 0]]] = False
    if pipeline.spelling != spelling.BYTE_LEVEL:
        cuts[0x80:0xC0] = False  # Never inside a character.

    def cut(words: Words) -> Words:
        starts = words.starts.copy()
        _cut(words.sections.text, words.sections.size, cuts.ravel(), pipeline.splits, starts)
        return replace(words, starts=starts)

    pipeline.refine(cut)


def _bytes_at(edge: int, vocab: dict[str, int], compact: dict[str, bytes]) -> Bytes:
    """By id, the first or the last byte of each token, as scanners see it."""
    characters = list(map(itemgetter(slice(edge, edge + 1 or None)), vocab))
    byte_of = {each: (compact.get(each) or each.encode() or b"\0")[edge] for each in set(characters)}
    found = np.zeros(max(vocab.values(), default=0) + 1, np.uint8)
    found[np.fromiter(vocab.values(), np.int64)] = np.fromiter(map(byte_of.__getitem__, characters), np.uint8)
    return found


@kernel
def _cut(text: Bytes, size: int, cuts: Bytes, skip_ascii: bool, starts: Bits) -> None:
    """Sets the bit of `starts` at each cut. Two bytes read as one little-endian number index `cuts[after, before]`.

    A pipeline that splits leaves ASCII words short enough; Chinese and Japanese ones are whole clauses.
    """
    for base in range(0, size, BLOCK):
        if skip_ascii and not multibyte_leads(text, base, size):
            continue
        mask = load8(cuts, load64(text, base - 1) & 0xFFFF) if base else 0
        for bit in range(1, BLOCK):
            mask |= load8(cuts, load64(text, base + bit - 1) & 0xFFFF) << bit
        starts[base >> 6] |= mask
