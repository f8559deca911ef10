"""Which characters a new vocabulary holds, and the roles that they play in words."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jit.kernels import inline, kernel
from tokenmill.models.algorithms import Recipe
from tokenmill.spec.models import Affixes
from tokenmill.text.strings import CODE_POINTS, Strings, read_character
from tokenmill.types import Bytes, Int64s

# A character's role in its word is a sum of these.
CONTINUES, ENDS = 1, 2
ROLES = 4


@inline
def get_role(position: int, width: int, begin: int, end: int) -> int:
    return CONTINUES * (position > begin) + ENDS * (position + width == end)


def add_affixes(affixes: Affixes, character: str, role: int) -> str:
    return (affixes.prefix if role & CONTINUES else "") + character + (affixes.suffix if role & ENDS else "")


def count_characters(words: Strings, counts: Int64s, *, by_role: bool = False) -> Int64s:
    """How often each code point occurs in the corpus; with `by_role`, each `code point * ROLES + role`."""
    totals = np.zeros(CODE_POINTS * (ROLES if by_role else 1), np.int64)
    _count_characters(words.text, words.offsets, counts, by_role, totals)
    return totals


def rank_characters(totals: Int64s) -> list[str]:
    """The characters that occur, the most frequent first."""
    codes = np.flatnonzero(totals > 0)  # Far quicker on booleans.
    return list(map(chr, codes[np.argsort(-totals[codes], kind="stable")].tolist()))


def choose_alphabet(totals: Int64s, recipe: Recipe, *, byte_fallback: bool) -> list[str]:
    """The characters to keep, by code point. Where some must go, the rarest do, and the higher code point of a tie.

    With byte fallback, rare characters give way as far as needed for the alphabet to fill at most half of the free ids.
    """
    required = set(recipe.initial_alphabet)
    ranked = sorted(required) + [character for character in rank_characters(totals) if character not in required]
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
def _count_characters(text: Bytes, offsets: Int64s, counts: Int64s, by_role: bool, totals: Int64s) -> None:
    """Adds `counts[word]` to `totals` for each character of `text[offsets[word] : offsets[word + 1]]`."""
    for word in range(len(counts)):
        position, end = offsets[word], offsets[word + 1]
        while position < end:
            code, width = read_character(text, position)
            totals[code * ROLES + get_role(position, width, offsets[word], end) if by_role else code] += counts[word]
            position += width
