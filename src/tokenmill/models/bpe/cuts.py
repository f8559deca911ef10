"""Splits words further, wherever no merge of a BPE model can reach across. Short words repeat, and so are cached."""

from dataclasses import replace
from itertools import chain
from operator import itemgetter

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import BLOCK, load8, load64
from tokenmill.spec import spelling
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.sections import Words
from tokenmill.text.bits import multibyte_leads
from tokenmill.types import Array, Bits, Bytes, Int32s


def seams_of(vocab: dict[str, int], merges: Int32s) -> set[tuple[str, str]]:
    """The pairs of characters that some merge joins: `th` + `ere` joins `h` and `e`."""
    firsts, lasts = np.full((2, max(vocab.values(), default=0) + 1), "", object)
    ids = np.fromiter(vocab.values(), np.int64)
    firsts[ids], lasts[ids] = (list(map(itemgetter(edge), vocab)) for edge in (slice(1), slice(-1, None)))
    return set(zip(lasts[merges[:, 0]].tolist(), firsts[merges[:, 1]].tolist(), strict=True))


def add_safe_cuts(pipeline: Pipeline, seams: set[tuple[str, str]], sure: Array) -> None:
    """Has `pipeline` cut between any two bytes that are `sure` to become symbols, and that no merge joins.

    Two symbols end up in one token only through a merge whose left part ends with the one and whose right part
    starts with the other. Without such a merge, both sides encode on their own.
    """
    compact = {piece.decode(errors="ignore"): bytes([byte]) for byte, piece in enumerate(pipeline.spelling)}
    seen = {each: compact.get(each) or each.encode() or b"\0" for each in set(chain.from_iterable(seams))}
    cuts = np.outer(sure, sure).astype(np.uint8)  # By the byte after, then the byte before.
    cuts[[seen[after][0] for _, after in seams], [seen[before][-1] for before, _ in seams]] = False
    if pipeline.spelling != spelling.BYTE_LEVEL:
        cuts[0x80:0xC0] = False  # Never inside a character.

    def cut(words: Words) -> Words:
        starts = words.starts.copy()
        _cut(words.sections.text, words.sections.size, cuts.ravel(), pipeline.splits, starts)
        return replace(words, starts=starts)

    pipeline.refine(cut)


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
