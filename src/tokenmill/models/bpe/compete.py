"""With byte fallback, characters and merges compete for ids by the tokens that they save.

A character with a token of its own saves all but one of its bytes, each time that it occurs. A merge saves one token
each time that it applies, and needs the merges before it and its own characters. So merges are first learned over all
characters. Then each number of them is tried, with the best characters in the ids that are left.
"""

from dataclasses import replace

import numpy as np

from tokenmill import progress
from tokenmill.models.alphabet import by_frequency, count_characters
from tokenmill.models.bpe.encode import BpeEncoder
from tokenmill.models.bpe.train import fit, report_shortfall
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.spec.models import Bpe, numbered
from tokenmill.spec.steps import SPACE
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

_WORDS_AT_ONCE = 1 << 16


def train(model: Bpe, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Bpe:
    totals, reserved = count_characters(words, counts), set(recipe.reserved)
    characters = [character for character in by_frequency(totals) if character not in reserved]
    size = min(recipe.vocab_size + len(characters), MAX_VOCABULARY - 1)
    full = fit(model, words, counts, replace(recipe, vocab_size=size, initial_alphabet="".join(characters)))
    savings = {character: int(totals[ord(character)]) * (len(character.encode()) - 1) for character in characters}
    if SPACE in savings:  # A decoder would not turn its byte tokens back into a space.
        savings[SPACE] = 1 << 64
    with progress.phase("weighing characters against merges"):
        merges, kept = _best_split(full.merges, _uses(full, words, counts), savings, recipe.vocab_size - len(reserved))
    if dropped := [ord(character) for character in characters if character not in kept]:
        progress.note(
            f"{len(dropped):,} characters ({totals[dropped].sum() / totals.sum():.3%} of the text) save less than "
            "a merge would, and are left to byte tokens"
        )
    vocab = numbered(dict.fromkeys([*recipe.reserved, *sorted(kept), *map("".join, merges)]))
    return report_shortfall(replace(model, vocab=vocab, merges=merges), recipe)


def _uses(model: Bpe, words: Strings, counts: Int64s) -> list[int]:
    """How often each merge applies: its token occurs at the end, or goes into a later merge."""
    encoder, final = BpeEncoder(model, frozenset()), np.zeros(model.id_count, np.int64)
    for first in range(0, len(words), _WORDS_AT_ONCE):
        stop = min(first + _WORDS_AT_ONCE, len(words))
        ids, offsets = encoder.encode(words.slice(first, stop))
        np.add.at(final, ids, np.repeat(counts[first:stop], np.diff(offsets)))
    uses = dict(zip(model.vocab, final.tolist(), strict=True))
    for left, right in reversed(model.merges):
        uses[left] += uses[left + right]
        uses[right] += uses[left + right]
    return [uses[left + right] for left, right in model.merges]


def _best_split(
    merges: list[list[str]], uses: list[int], savings: dict[str, int], ids: int
) -> tuple[list[list[str]], set[str]]:
    """The first merges, and the characters, that together save most in so many `ids`."""
    ranked = sorted(savings, key=savings.__getitem__, reverse=True)
    needed: dict[str, None] = {}  # By the merges so far.
    chosen = dict.fromkeys(ranked[:ids])  # The best of the others, as far as ids are left.
    saved = best = number = best_needed = 0  # `saved` is counted from what the characters alone save.
    for taken, (merge, use) in enumerate(zip(merges, uses, strict=True), 1):
        saved += use
        for part in merge:
            if part in savings and part not in needed:
                saved += 0 if part in chosen else savings[part]
                needed[part] = chosen.pop(part, None)
        if taken + len(needed) > ids:
            break
        while taken + len(needed) + len(chosen) > ids:
            saved -= savings[chosen.popitem()[0]]
        if saved >= best:
            best, number, best_needed = saved, taken, len(needed)
    kept = set(list(needed)[:best_needed])
    others = [character for character in ranked if character not in kept]
    return merges[:number], kept.union(others[: ids - number - len(kept)])
