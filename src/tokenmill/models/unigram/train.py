"""Trains, extends and prunes a Unigram vocabulary.

Training finds many candidate pieces, and keeps the most useful by expectation-maximisation and pruning.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np

from tokenmill import progress
from tokenmill.jit.kernels import uses
from tokenmill.models.algorithms import Decomposer, Recipe
from tokenmill.models.alphabet import choose_alphabet, count_characters, rank_characters
from tokenmill.models.pruning import prune_in_rounds
from tokenmill.models.unigram.encode import UNKNOWN_PENALTY, UnigramEncoder
from tokenmill.models.unigram.lattice import Lattice, Sequences, cut_words
from tokenmill.models.unigram.seeds import find_highest, find_seeds
from tokenmill.spec.models import BYTE_TOKENS, Unigram
from tokenmill.spec.spec import Spec
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Floats, Int64s

MAX_WORDS = {"auto": 1_000_000, "pipeline": 1_000_000}

DEFAULT_LENGTH = 16
MAX_LENGTH = 255  # A thread's scratch space grows with the longest piece.
SEEDS_PER_PIECE = 7  # More are slower and compress no better: rare candidates crowd out pieces that generalise.
MIN_SEEDS = 1000

_BYTES_PER_TEXT_BYTE = 10
_BYTES_PER_WORD = 64
_BYTES_PER_SEED = 700
BYTES_PER_TOKEN = 1800  # Once the seeds are gone, to check the vocabulary in tokenmill's encoder and the library's.

TOKEN_COST = 4.0  # Taken from each score during training, so that likelihood leans to splits with fewer tokens.
MIN_COUNT = 0.5  # In the final scores, a piece counts at least this often.
CONVERGED_SHARE = 0.1  # After a pass that changes the counts by less than this share, another changes next to nothing.
SCORE_LIMIT = 100.0  # Frozen scores are clipped to this size, to keep their products in the range of a float.
RESERVE_SHARE = 0.1
SCORE_STEP = 1 / 1024  # Every parser reads its multiples exactly, and they add up exactly even in 32-bit floats.

_COUNT_FLOOR = 1e-3  # Keeps every probability above zero.
_LIKELIHOOD_WEIGHT = 1e-3  # In a piece's loss, likelihood only breaks ties between tokens saved.


RARE_SHARE = 1e-4  # The rarest new characters get no id while they make up less of the text than this.


Pieces = dict[str, float]  # Each with its score, or with its count.


@uses(count_characters, find_seeds, Lattice)
def train(model: Unigram, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Unigram:
    """A model like `model`: the reserved tokens, and then the pieces by falling score."""
    totals = count_characters(words, counts)
    alphabet = choose_alphabet(totals, recipe, byte_fallback=model.byte_fallback)
    wanted = recipe.vocab_size - len({*recipe.reserved, *alphabet})
    sequences, seen, kept = cut_words(words, counts), rank_characters(totals), set(alphabet)
    candidates = find_candidates(sequences, [letter for letter in seen if letter in kept], wanted, recipe, threads)
    # Characters that get no id still take part, so that every word has a split.
    characters = {character: float(totals[ord(character)]) for character in [*alphabet, *seen]}
    scores = fit(sequences, {}, characters, candidates, wanted, recipe, threads)
    dropped = characters.keys() - kept
    learned = {piece: score for piece, score in scores.items() if piece not in dropped}
    # So low that the text "<0x41>" is split into characters, and does not come back as "A".
    byte_score = len(BYTE_TOKENS[0]) * min(learned.values(), default=0.0) - 1.0
    reserved = {token: learned.get(token, byte_score if token in BYTE_TOKENS else 0.0) for token in recipe.reserved}
    unk_id = None if model.unk_token is None else recipe.reserved.index(model.unk_token)
    return Unigram(unk_id, list((reserved | learned).items()), model.byte_fallback)


def estimate_memory(words: int, size: int, recipe: Recipe) -> int:
    seeds = min(_limit_seeds(recipe.vocab_size, recipe), size * DEFAULT_LENGTH)
    vocabulary = max(seeds * _BYTES_PER_SEED, min(recipe.vocab_size, seeds) * BYTES_PER_TOKEN)
    return size * _BYTES_PER_TEXT_BYTE + words * _BYTES_PER_WORD + vocabulary


def _limit_seeds(pieces: int, recipe: Recipe) -> int:
    return min(max(SEEDS_PER_PIECE * pieces, MIN_SEEDS), recipe.seed_size)


def find_candidates(text: Sequences, letters: list[str], wanted: int, recipe: Recipe, threads: int) -> Pieces:
    """Substrings over `letters` (the commonest first) with their counts. Says why, if there are too few."""
    if wanted <= 0:
        return {}
    codes, barred = np.array(list(map(ord, letters)), np.int64), {*recipe.reserved, *BYTE_TOKENS}
    length = min(DEFAULT_LENGTH if recipe.max_token_length is None else recipe.max_token_length, MAX_LENGTH)
    limit = _limit_seeds(wanted, recipe)
    search = partial(find_seeds, text, codes, limit + len(barred), length, threads=threads)
    candidates: Pieces = {}
    # A small text may have too few repeated, branching substrings to fill the vocabulary: then any will do.
    for min_count, branching in ((2, True), (1, False)):
        if len(candidates) < wanted:
            seeds = search(min_count=max(min_count, recipe.min_frequency), branching=branching)
            for token in barred:
                seeds.pop(token, None)
            candidates = candidates | seeds if candidates else seeds
    while len(candidates) > limit:
        candidates.popitem()
    if len(candidates) < wanted:
        often = f" that occur {recipe.min_frequency:,} times or more" if recipe.min_frequency > 1 else ""
        cause = f"the text has no more pieces of up to {length} characters{often}"
        if len(candidates) == limit:
            cause = f"seed_size allows only {limit:,} candidates"
        size = recipe.vocab_size - wanted + len(candidates)
        progress.note(f"the vocabulary has {size:,} tokens, not {recipe.vocab_size:,}: {cause}")
    return candidates


def fit(
    text: Sequences, frozen: Pieces, required: Pieces, candidates: Pieces, wanted: int, recipe: Recipe, threads: int
) -> Pieces:
    """Log-probabilities for the `required` pieces and the best `wanted` of the `candidates`, highest first.

    Both come with their counts. The `frozen` pieces take part in splits with the scores given. Every character of the
    text must be frozen or required.
    """
    pieces = [*frozen, *required, *candidates]
    frozen_scores = np.clip(np.array([*frozen.values()], np.float64), -SCORE_LIMIT, SCORE_LIMIT)
    counts = occurrences = np.array([*(0.0 for _ in frozen), *required.values(), *candidates.values()], np.float64)
    alive, staying = np.arange(len(pieces)), len(frozen) + len(required)

    def scores_of(counts: Floats, floor: float) -> Floats:
        raised = np.maximum(counts[len(frozen) :], floor)
        return np.concatenate([frozen_scores, np.log(raised / (raised.sum() + counts[: len(frozen)].sum()))])

    sizes, characters = _schedule_sizes(len(candidates), wanted, recipe.shrinking_factor), int(text.starts[-1])
    with progress.phase("training Unigram", (len(sizes) + 1) * characters, "characters") as phase:
        lattice = Lattice(text, pieces, threads)
        for size in [*sizes, None]:
            for repeat in range(recipe.n_sub_iterations):
                if repeat and phase.total:
                    phase.total += characters
                before = counts
                counts = lattice.expect(np.exp(scores_of(before, _COUNT_FLOOR) - TOKEN_COST), phase.advance)
                if np.abs(counts - before).sum() <= CONVERGED_SHARE * counts.sum():
                    break
            if size is not None:
                gains = _compute_gains(lattice, scores_of(counts, _COUNT_FLOOR) - TOKEN_COST)
                best = _choose(gains[staying:], counts[staying:], occurrences[alive[staying:]], wanted, size)
                kept = np.arange(len(alive)) < staying
                kept[staying + best] = True
                lattice.keep(kept)
                alive, counts = alive[kept], counts[kept]
    scores = _finalize_scores(lattice, scores_of(counts, MIN_COUNT), len(frozen))
    learned = zip(map(pieces.__getitem__, alive[len(frozen) :].tolist()), scores[len(frozen) :].tolist(), strict=True)
    return dict(sorted(sorted(learned, key=itemgetter(0)), key=itemgetter(1), reverse=True))


def _schedule_sizes(size: int, wanted: int, shrinking_factor: float) -> list[int]:
    """How many candidates are left after each round."""
    sizes = []
    while size > wanted:
        size = max(int(size * shrinking_factor), wanted)
        sizes.append(size)
    return sizes


def _compute_gains(lattice: Lattice, scores: Floats) -> Floats:
    """What one use of each piece saves over its best split into other pieces."""
    split_scores, split_sizes = lattice.alternatives(scores)
    return split_sizes - 1 + _LIKELIHOOD_WEIGHT * np.where(split_sizes > 0, scores - split_scores, 0.0)


def _choose(gains: Floats, counts: Floats, occurrences: Floats, wanted: int, size: int) -> Int64s:
    """The `wanted` candidates whose loss would cost most, and reserves up to `size`.

    A short piece is little used while longer ones cover it, but is needed once they go, and a pruned piece never comes
    back. So for the reserves, a share of all occurrences counts as uses.
    """
    losses = gains * counts
    best = find_highest(losses, np.zeros(len(losses)), wanted)
    rest = np.delete(np.arange(len(losses)), best)
    prospects = gains[rest] * (counts[rest] + RESERVE_SHARE * occurrences[rest])
    return np.concatenate([best, rest[find_highest(prospects, -losses[rest], size - wanted)]])


def _finalize_scores(lattice: Lattice, scores: Floats, first: int) -> Floats:
    """Rounds the scores from `first` on, and raises that of any piece that would always lose to its own split."""
    scores[first:] = _round_scores(scores[first:])
    while True:  # A piece depends only on shorter ones, so this ends.
        needed = _round_scores(lattice.alternatives(scores)[0][first:]) + SCORE_STEP
        if (scores[first:] >= needed).all():
            return scores
        scores[first:] = np.maximum(scores[first:], needed)


def _round_scores(scores: Floats) -> Floats:
    return np.round(scores / SCORE_STEP) * SCORE_STEP


@uses(count_characters, find_seeds, Lattice)
def extend(model: Unigram, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Unigram:
    """`model` with more pieces. They are fitted beside the old ones, whose scores stay, just as they will be used."""
    old, capacity = dict(model.vocab), recipe.vocab_size - len(model.vocab)
    totals = count_characters(words, counts)
    added = _choose_new_characters(totals, old, capacity, byte_fallback=model.byte_fallback)
    sequences, seen = cut_words(words, counts), rank_characters(totals)
    known, recipe = {*old, *added}, replace(recipe, reserved=(*old, *recipe.reserved))
    candidates = find_candidates(sequences, [at for at in seen if at in known], capacity - len(added), recipe, threads)
    # Old pieces that cannot occur in this text are left out, and unknown characters score as they do in the encoder.
    present, unknown_score = set(seen), min(old.values(), default=0.0) - UNKNOWN_PENALTY
    frozen = dict.fromkeys(sorted(present - set(added)), unknown_score)
    frozen |= {piece: score for piece, score in old.items() if piece and present.issuperset(piece)}
    required = {character: float(totals[ord(character)]) for character in added}
    scores = fit(sequences, frozen, required, candidates, capacity - len(added), recipe, threads)
    return replace(model, vocab=[*model.vocab, *scores.items()])


def _choose_new_characters(totals: Int64s, old: Collection[str], capacity: int, *, byte_fallback: bool) -> list[str]:
    """They come before longer pieces, but take only half of the new ids if byte tokens can stand in for them."""
    missing = [character for character in rank_characters(totals) if character not in old]
    shares = totals[[ord(character) for character in missing]] / max(totals.sum(), 1)
    common = int(np.count_nonzero(np.cumsum(shares[::-1]) >= RARE_SHARE))
    count = min(common, (capacity + 1) // 2 if byte_fallback else capacity)
    if count < len(missing):
        fate = "are left to byte tokens" if byte_fallback else "get no token"
        progress.note(
            f"the {len(missing) - count:,} rarest new characters ({shares[count:].sum():.3%} of the text) {fate}"
        )
    return missing[:count]


def build_decomposer(old: Unigram, new: Unigram) -> Decomposer:
    """The old model's own split. Without an unknown token, the characters that it lacks are left out."""
    tokenize, known = Spec(old).in_library().model.tokenize, old.ids

    def decompose(token: str) -> list[int]:
        text = token if old.unk_id is not None else "".join(character for character in token if character in known)
        return [piece.id for piece in tokenize(text)]

    return decompose


@uses(Lattice)
def prune(model: Unigram, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
    """The scores stay, so a word whose pieces all stay is split as before."""
    return prune_in_rounds(
        model,
        words,
        counts,
        fixed,
        size,
        threads,
        lambda now: _count_split_pieces(now, threads),
        lambda: _list_reachable(model),
    )


def _count_split_pieces(model: Unigram, threads: int) -> Int64s:
    """The pieces in each piece's second-best split. A piece that has none falls into its bytes."""
    pieces, no_text = [piece for piece, _ in model.vocab], cut_words(Strings.of([]), np.zeros(0, np.int64))
    splits = Lattice(no_text, pieces, threads).alternatives(np.array([score for _, score in model.vocab]))
    return np.where(splits.sizes > 0, splits.sizes, Strings.of(pieces).lengths)


def _list_reachable(model: Unigram) -> list[tuple[str, int]]:
    """The pieces that are the best split of their own text, the likeliest first."""
    pieces = [piece for piece, _ in model.vocab]
    tolerant = model.with_unknown("<unk>") if model.unk_id is None else model
    ids, offsets = UnigramEncoder(tolerant, frozenset()).encode(Strings.of(pieces))
    whole = np.flatnonzero(np.diff(offsets) == 1)
    found = whole[ids[offsets[whole]] == whole].tolist()
    return [(pieces[index], index) for index in sorted(found, key=lambda index: -model.vocab[index][1])]
