"""Which characters a new vocabulary holds."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jit.decorators import kernel
from tokenmill.models.recipe import Recipe
from tokenmill.text.strings import Strings
from tokenmill.text.utf8 import CODE_POINTS, read_character
from tokenmill.types import Bytes, Int64s


def count_characters(words: Strings, counts: Int64s) -> Int64s:
    """How often each code point occurs in the corpus."""
    totals = np.zeros(CODE_POINTS, np.int64)
    _count_characters(words.text, words.offsets, counts, totals)
    return totals


def by_frequency(totals: Int64s) -> list[str]:
    """The characters that occur, the most frequent first."""
    codes = np.flatnonzero(totals)
    return list(map(chr, codes[np.argsort(-totals[codes], kind="stable")].tolist()))


def choose_alphabet(totals: Int64s, recipe: Recipe, *, byte_fallback: bool) -> list[str]:
    """The characters to keep, by code point. Where some must go, the rarest do, and the higher code point of a tie.

    With byte fallback, rare characters give way as far as needed for the alphabet to fill at most half of the free ids.
    """
    required = set(recipe.initial_alphabet)
    ranked = sorted(required) + [character for character in by_frequency(totals) if character not in required]
    kept = ranked[: recipe.limit_alphabet]
    if byte_fallback:
        kept = kept[: max((recipe.vocab_size - len(recipe.reserved)) // 2, len(required))]
    needed = len({*recipe.reserved, *kept})
    if needed > recipe.vocab_size:
        raise TokenmillError(
            f"a vocabulary of {recipe.vocab_size:,} cannot hold the {len(kept):,} characters and "
            f"{len(recipe.reserved):,} reserved tokens that it needs; raise --vocab-size to at least {needed:,}"
        )
    if dropped := ranked[len(kept) :]:
        share = totals[[ord(character) for character in dropped]].sum() / max(totals.sum(), 1)
        fate = "are left to byte tokens" if byte_fallback else "get no token"
        progress.note(f"the {len(dropped):,} rarest characters ({share:.3%} of the text) {fate}")
    return sorted(kept)


@kernel
def _count_characters(text: Bytes, offsets: Int64s, counts: Int64s, totals: Int64s) -> None:
    """Adds `counts[word]` to `totals[code point]` for each character of each word."""
    for word in range(len(counts)):
        position = offsets[word]
        while position < offsets[word + 1]:
            code, width = read_character(text, position)
            totals[code] += counts[word]
            position += width
