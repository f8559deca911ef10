"""Unigram training, from nothing or on top of an existing vocabulary."""

from collections.abc import Collection
from functools import partial
from itertools import islice

import numpy as np

from tokenmill import progress
from tokenmill.errors import UsageError, require_integer
from tokenmill.models.alphabet import choose_alphabet, count_characters
from tokenmill.models.recipe import BYTE_TOKENS, Recipe
from tokenmill.models.unigram.encode import UNKNOWN_PENALTY
from tokenmill.models.unigram.fit import fit
from tokenmill.models.unigram.seeds import find_seeds
from tokenmill.models.unigram.stretches import Stretches, cut_words
from tokenmill.text.strings import Strings
from tokenmill.types import Int64s, Json

MAX_WORDS = 1_000_000

DEFAULT_LENGTH = 16
MAX_LENGTH = 255  # A thread's scratch space grows with the longest piece.
SEEDS_PER_PIECE = 7  # More are slower and compress no better: rare candidates crowd out pieces that generalise.
MIN_SEEDS = 1000
RARE_SHARE = 1e-4  # When extending, the rarest new characters get no id while they make up less of the text than this.

_BYTES_PER_TEXT_BYTE = 10
_BYTES_PER_WORD = 64
_BYTES_PER_SEED = 700


def train(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    """A model like `model`: the reserved tokens, and then the pieces by falling score."""
    _check(recipe)
    byte_fallback = bool(model.get("byte_fallback"))
    totals = count_characters(words, counts)
    alphabet = choose_alphabet(totals, recipe, byte_fallback=byte_fallback)
    wanted = recipe.vocab_size - len({*recipe.reserved, *alphabet})
    stretches = cut_words(words, counts)
    candidates = _find_candidates(stretches, totals, alphabet, recipe.reserved, wanted, recipe, threads)
    # Characters that get no id still take part, so that every word has a split.
    characters = {character: float(totals[ord(character)]) for character in [*alphabet, *_seen(totals)]}
    scores = fit(stretches, {}, characters, candidates, wanted, recipe, threads)
    dropped = characters.keys() - alphabet
    learned = {piece: score for piece, score in _ranked(scores) if piece not in dropped}
    # So low that the text "<0x41>" is spelled out, and does not come back as "A".
    byte_score = len(BYTE_TOKENS[0]) * min(learned.values(), default=0.0) - 1.0
    reserved = {token: learned.get(token, byte_score if token in BYTE_TOKENS else 0.0) for token in recipe.reserved}
    unk_id = model.get("unk_id")
    return {
        "type": "Unigram",
        "unk_id": None if unk_id is None else recipe.reserved.index(model["vocab"][unk_id][0]),
        "vocab": [[piece, score] for piece, score in (reserved | learned).items()],
        "byte_fallback": byte_fallback,
    }


def extend(model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
    """`model` with more pieces. They are fitted beside the old ones, whose scores stay, just as they will be used."""
    _check(recipe)
    old: dict[str, float] = dict(model["vocab"])
    room = recipe.vocab_size - len(model["vocab"])
    totals = count_characters(words, counts)
    added = _new_characters(totals, old, room, byte_fallback=bool(model.get("byte_fallback")))
    stretches, seen = cut_words(words, counts), _seen(totals)
    alphabet = [*added, *(character for character in seen if character in old)]
    taken = {*old, *recipe.reserved}
    candidates = _find_candidates(stretches, totals, alphabet, taken, room - len(added), recipe, threads)
    # Old pieces that cannot occur in this text are left out, and unknown characters score as they do in the encoder.
    present, unknown_score = set(seen), min(old.values(), default=0.0) - UNKNOWN_PENALTY
    frozen = dict.fromkeys(sorted(present - set(added)), unknown_score)
    frozen |= {piece: score for piece, score in old.items() if piece and present.issuperset(piece)}
    required = {character: float(totals[ord(character)]) for character in added}
    scores = fit(stretches, frozen, required, candidates, room - len(added), recipe, threads)
    return {**model, "vocab": [*model["vocab"], *map(list, _ranked(scores))]}


def memory_needed(words: int, size: int, recipe: Recipe) -> int:
    """The peak bytes of training on so many words, of `size` bytes in all."""
    seeds = min(_seed_limit(recipe.vocab_size, recipe), size * DEFAULT_LENGTH)
    return size * _BYTES_PER_TEXT_BYTE + words * _BYTES_PER_WORD + seeds * _BYTES_PER_SEED


def _check(recipe: Recipe) -> None:
    require_integer("n_sub_iterations", recipe.n_sub_iterations)
    require_integer("seed_size", recipe.seed_size)
    if not 0 < recipe.shrinking_factor < 1:
        raise UsageError(f"shrinking_factor must be above 0 and below 1, not {recipe.shrinking_factor!r}")


def _seed_limit(pieces: int, recipe: Recipe) -> int:
    return min(max(SEEDS_PER_PIECE * pieces, MIN_SEEDS), recipe.seed_size)


def _seen(totals: Int64s) -> list[str]:
    """The characters of the text, the most frequent first."""
    codes = np.flatnonzero(totals)
    return list(map(chr, codes[np.argsort(-totals[codes], kind="stable")].tolist()))


def _new_characters(totals: Int64s, old: Collection[str], room: int, *, byte_fallback: bool) -> list[str]:
    """They come before longer pieces, but take only half the room if byte tokens can stand in for them."""
    missing = [character for character in _seen(totals) if character not in old]
    shares = totals[[ord(character) for character in missing]] / max(totals.sum(), 1)
    common = int(np.count_nonzero(np.cumsum(shares[::-1]) >= RARE_SHARE))
    count = min(common, (room + 1) // 2 if byte_fallback else room)
    if count < len(missing):
        fate = "are left to byte tokens" if byte_fallback else "get no token"
        progress.note(
            f"the {len(missing) - count:,} rarest new characters ({shares[count:].sum():.3%} of the text) {fate}"
        )
    return missing[:count]


def _find_candidates(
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
    letters = np.array([ord(character) for character in _seen(totals) if character in allowed], np.int64)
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


def _ranked(scores: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(scores.items(), key=lambda item: (-item[1], item[0]))
