"""Expectation-maximisation and pruning: from many candidates to the pieces that are worth an id."""

import numpy as np

from tokenmill import progress
from tokenmill.models.recipe import Recipe
from tokenmill.models.unigram.lattice import Lattice
from tokenmill.models.unigram.stretches import Stretches
from tokenmill.types import Floats, Int64s

TOKEN_COST = 4.0  # Taken from each score during training, so that likelihood leans to splits with fewer tokens.
MIN_COUNT = 0.5  # In the final scores, a piece counts at least this often.
SETTLED = 0.1  # After a pass that changes the counts by less than this share, another changes next to nothing.
SCORE_LIMIT = 100.0  # Frozen scores are clipped to this size, to keep their products in the range of a float.
PROSPECT_SHARE = 0.1
SCORE_STEP = 1 / 1024  # Every parser reads its multiples exactly, and they add up exactly even in 32-bit floats.

_COUNT_FLOOR = 1e-3  # Keeps every probability above zero.
_LIKELIHOOD_WEIGHT = 1e-3  # In a piece's loss, likelihood only breaks ties between tokens saved.

Pieces = dict[str, float]  # Each with its score, or with its count.


def fit(
    text: Stretches, frozen: Pieces, required: Pieces, candidates: Pieces, wanted: int, recipe: Recipe, threads: int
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

    sizes, characters = _schedule(len(candidates), wanted, recipe.shrinking_factor), int(text.starts[-1])
    with progress.phase("training Unigram", (len(sizes) + 1) * characters, "characters") as phase:
        lattice = Lattice(text, pieces, threads)
        for size in [*sizes, None]:
            for repeat in range(recipe.n_sub_iterations):
                if repeat and phase.total:
                    phase.total += characters
                before = counts
                counts, _ = lattice.expect(np.exp(scores_of(before, _COUNT_FLOOR) - TOKEN_COST), phase.advance)
                if np.abs(counts - before).sum() <= SETTLED * counts.sum():
                    break
            if size is not None:
                gains = _gains(lattice, scores_of(counts, _COUNT_FLOOR) - TOKEN_COST)
                best = _choose(gains[staying:], counts[staying:], occurrences[alive[staying:]], wanted, size)
                kept = np.arange(len(alive)) < staying
                kept[staying + best] = True
                lattice.keep(kept)
                alive, counts = alive[kept], counts[kept]
    scores = _lift(lattice, scores_of(counts, MIN_COUNT), len(frozen))
    learned = ((pieces[alive[index]], float(scores[index])) for index in range(len(frozen), len(alive)))
    return dict(sorted(learned, key=lambda item: (-item[1], item[0])))


def _schedule(size: int, wanted: int, shrinking_factor: float) -> list[int]:
    """How many candidates are left after each round."""
    sizes = []
    while size > wanted:
        size = max(int(size * shrinking_factor), wanted)
        sizes.append(size)
    return sizes


def _gains(lattice: Lattice, scores: Floats) -> Floats:
    """What one use of each piece saves over its best split into other pieces."""
    split_scores, split_sizes = lattice.alternatives(scores)
    return split_sizes - 1 + _LIKELIHOOD_WEIGHT * np.where(split_sizes > 0, scores - split_scores, 0.0)


def _choose(gains: Floats, counts: Floats, occurrences: Floats, wanted: int, size: int) -> Int64s:
    """The `wanted` candidates whose loss would cost most, and reserves up to `size`.

    A short piece is little used while longer ones cover it, but is needed once they go, and a pruned piece never comes
    back. So for the reserves, a share of all occurrences counts as uses.
    """
    order = np.argsort(-gains * counts, kind="stable")
    rest = order[wanted:]
    prospects = gains[rest] * (counts[rest] + PROSPECT_SHARE * occurrences[rest])
    return np.concatenate([order[:wanted], rest[np.argsort(-prospects, kind="stable")[: size - wanted]]])


def _lift(lattice: Lattice, scores: Floats, first: int) -> Floats:
    """Rounds the scores from `first` on, and raises that of any piece that would always lose to its own split."""
    scores[first:] = _rounded(scores[first:])
    while True:  # A piece depends only on shorter ones, so this ends.
        needed = _rounded(lattice.alternatives(scores)[0][first:]) + SCORE_STEP
        if (scores[first:] >= needed).all():
            return scores
        scores[first:] = np.maximum(scores[first:], needed)


def _rounded(scores: Floats) -> Floats:
    return np.round(scores / SCORE_STEP) * SCORE_STEP
