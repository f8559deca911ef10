"""Unigram training: find many candidate pieces, then keep the most useful."""

from collections.abc import Collection
from functools import partial
from itertools import islice

import numpy as np

from tokenmill import progress
from tokenmill.models.alphabet import by_frequency, choose_alphabet, count_characters
from tokenmill.models.recipe import Recipe
from tokenmill.models.unigram.fit import fit
from tokenmill.models.unigram.seeds import find_seeds
from tokenmill.models.unigram.stretches import Stretches, cut_words
from tokenmill.spec.models import BYTE_TOKENS, Unigram
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s

MAX_WORDS = {"auto": 1_000_000, "pipeline": 1_000_000}

DEFAULT_LENGTH = 16
MAX_LENGTH = 255  # A thread's scratch space grows with the longest piece.
SEEDS_PER_PIECE = 7  # More are slower and compress no better: rare candidates crowd out pieces that generalise.
MIN_SEEDS = 1000

_BYTES_PER_TEXT_BYTE = 10
_BYTES_PER_WORD = 64
_BYTES_PER_SEED = 700


def train(model: Unigram, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Unigram:
    """A model like `model`: the reserved tokens, and then the pieces by falling score."""
    totals = count_characters(words, counts)
    alphabet = choose_alphabet(totals, recipe, byte_fallback=model.byte_fallback)
    wanted = recipe.vocab_size - len({*recipe.reserved, *alphabet})
    stretches = cut_words(words, counts)
    candidates = find_candidates(stretches, totals, alphabet, recipe.reserved, wanted, recipe, threads)
    # Characters that get no id still take part, so that every word has a split.
    characters = {character: float(totals[ord(character)]) for character in [*alphabet, *by_frequency(totals)]}
    scores = fit(stretches, {}, characters, candidates, wanted, recipe, threads)
    dropped = characters.keys() - alphabet
    learned = {piece: score for piece, score in ranked(scores) if piece not in dropped}
    # So low that the text "<0x41>" is spelled out, and does not come back as "A".
    byte_score = len(BYTE_TOKENS[0]) * min(learned.values(), default=0.0) - 1.0
    reserved = {token: learned.get(token, byte_score if token in BYTE_TOKENS else 0.0) for token in recipe.reserved}
    unk_id = None if model.unk_token is None else recipe.reserved.index(model.unk_token)
    return Unigram(unk_id, list((reserved | learned).items()), model.byte_fallback)


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    seeds = min(_seed_limit(recipe.vocab_size, recipe), size * DEFAULT_LENGTH)
    return size * _BYTES_PER_TEXT_BYTE + words * _BYTES_PER_WORD + seeds * _BYTES_PER_SEED


def _seed_limit(pieces: int, recipe: Recipe) -> int:
    return min(max(SEEDS_PER_PIECE * pieces, MIN_SEEDS), recipe.seed_size)


def find_candidates(
    stretches: Stretches,
    totals: Int64s,
    alphabet: list[str],
    taken: Collection[str],
    wanted: int,
    recipe: Recipe,
    threads: int,
) -> dict[str, float]:
    """Substrings over `alphabet` with their counts. Says why, if there are fewer than `wanted`."""
    if wanted <= 0:
        return {}
    allowed, barred = set(alphabet), {*taken, *BYTE_TOKENS}
    letters = np.array([ord(character) for character in by_frequency(totals) if character in allowed], np.int64)
    length = min(DEFAULT_LENGTH if recipe.max_token_length is None else recipe.max_token_length, MAX_LENGTH)
    search = partial(find_seeds, stretches, letters, max_length=length, threads=threads)
    limit = _seed_limit(wanted, recipe)
    candidates: dict[str, float] = {}
    # A small text may have too few repeated, branching substrings to fill the vocabulary: then any will do.
    for min_count, branching in ((2, True), (1, False)):
        if len(candidates) < wanted:
            seeds = search(
                limit=limit + len(barred), min_count=max(min_count, recipe.min_frequency), branching=branching
            )
            candidates |= {seed: count for seed, count in seeds.items() if seed not in barred}
    candidates = dict(islice(candidates.items(), limit))
    if len(candidates) < wanted:
        often = f" that occur {recipe.min_frequency:,} times or more" if recipe.min_frequency > 1 else ""
        cause = f"the text has no more pieces of up to {length} characters{often}"
        if len(candidates) == limit:
            cause = f"seed_size allows only {limit:,} candidates"
        size = recipe.vocab_size - wanted + len(candidates)
        progress.note(f"the vocabulary has {size:,} tokens, not {recipe.vocab_size:,}: {cause}")
    return candidates


def ranked(scores: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(scores.items(), key=lambda item: (-item[1], item[0]))
