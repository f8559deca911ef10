"""Unigram training: find many candidate pieces, then keep the most useful."""

from functools import partial
from itertools import islice

import numpy as np

from tokenmill import progress
from tokenmill.models.alphabet import by_frequency, choose_alphabet, count_characters
from tokenmill.models.recipe import Recipe
from tokenmill.models.unigram.fit import Pieces, fit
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
BYTES_PER_TOKEN = 1800  # Once the seeds are gone, to check the vocabulary in tokenmill's encoder and the library's.


def train(model: Unigram, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Unigram:
    """A model like `model`: the reserved tokens, and then the pieces by falling score."""
    totals = count_characters(words, counts)
    alphabet = choose_alphabet(totals, recipe, byte_fallback=model.byte_fallback)
    wanted = recipe.vocab_size - len({*recipe.reserved, *alphabet})
    stretches, seen, kept = cut_words(words, counts), by_frequency(totals), set(alphabet)
    candidates = find_candidates(stretches, [letter for letter in seen if letter in kept], wanted, recipe, threads)
    # Characters that get no id still take part, so that every word has a split.
    characters = {character: float(totals[ord(character)]) for character in [*alphabet, *seen]}
    scores = fit(stretches, {}, characters, candidates, wanted, recipe, threads)
    dropped = characters.keys() - kept
    learned = {piece: score for piece, score in scores.items() if piece not in dropped}
    # So low that the text "<0x41>" is spelled out, and does not come back as "A".
    byte_score = len(BYTE_TOKENS[0]) * min(learned.values(), default=0.0) - 1.0
    reserved = {token: learned.get(token, byte_score if token in BYTE_TOKENS else 0.0) for token in recipe.reserved}
    unk_id = None if model.unk_token is None else recipe.reserved.index(model.unk_token)
    return Unigram(unk_id, list((reserved | learned).items()), model.byte_fallback)


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    seeds = min(_seed_limit(recipe.vocab_size, recipe), size * DEFAULT_LENGTH)
    vocabulary = max(seeds * _BYTES_PER_SEED, min(recipe.vocab_size, seeds) * BYTES_PER_TOKEN)
    return size * _BYTES_PER_TEXT_BYTE + words * _BYTES_PER_WORD + vocabulary


def _seed_limit(pieces: int, recipe: Recipe) -> int:
    return min(max(SEEDS_PER_PIECE * pieces, MIN_SEEDS), recipe.seed_size)


def find_candidates(text: Stretches, letters: list[str], wanted: int, recipe: Recipe, threads: int) -> Pieces:
    """Substrings over `letters` (the commonest first) with their counts. Says why, if there are too few."""
    if wanted <= 0:
        return {}
    codes, barred = np.array(list(map(ord, letters)), np.int64), {*recipe.reserved, *BYTE_TOKENS}
    length = min(DEFAULT_LENGTH if recipe.max_token_length is None else recipe.max_token_length, MAX_LENGTH)
    limit = _seed_limit(wanted, recipe)
    search = partial(find_seeds, text, codes, limit + len(barred), length, threads=threads)
    candidates: Pieces = {}
    # A small text may have too few repeated, branching substrings to fill the vocabulary: then any will do.
    for min_count, branching in ((2, True), (1, False)):
        if len(candidates) < wanted:
            seeds = search(min_count=max(min_count, recipe.min_frequency), branching=branching)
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
