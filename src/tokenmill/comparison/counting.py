"""The two counts that a comparison takes over every byte and every id."""

import numpy as np

from tokenmill.jit.decorators import kernel
from tokenmill.jit.intrinsics import BLOCK, bytes_between, bytes_equal, count_bits, low_bits, shift_right
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Ids, Int64s

_TAB, _RETURN, _SPACE = b"\t\r "


def count_words(documents: Strings) -> int:
    """The runs of characters between ASCII white space, as `bytes.split` finds them."""
    return _count_words(documents.text, documents.offsets)


def count_ids(ids: Ids, vocab_size: int) -> Int64s:
    """As `np.bincount`, which would first copy the ids to a wider type, and holds the GIL meanwhile."""
    uses = np.zeros(vocab_size, np.int64)
    _count_ids(ids, uses)
    return uses


@kernel
def _count_words(text: Bytes, offsets: Int64s) -> int:
    """A word starts at each filled byte that follows a blank one.

    Lowest bit first:  filled       0110 0111
                       filled << 1  0011 0011     `in_word` carries the last bit into the next block.
                       starts       0100 0100
    """
    words = 0
    for document in range(len(offsets) - 1):
        end, in_word = offsets[document + 1], 0
        for position in range(offsets[document], end, BLOCK):
            blank = bytes_between(text, position, _TAB, _RETURN) | bytes_equal(text, position, _SPACE)
            filled = ~blank & low_bits(min(end - position, BLOCK))
            words += count_bits(filled & ~(filled << 1 | in_word))
            in_word = shift_right(filled, BLOCK - 1)
    return words


@kernel
def _count_ids(ids: Ids, uses: Int64s) -> None:
    """Adds to `uses[id]` how often each id occurs."""
    for token in ids:
        uses[token] += 1
