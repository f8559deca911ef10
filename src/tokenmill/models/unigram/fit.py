"""Expectation-maximisation and pruning: from many candidates to the pieces that are worth an id."""

import numpy as np

from tokenmill.models.recipe import Recipe
from tokenmill.models.unigram.lattice import Lattice
from tokenmill.models.unigram.scores import SCORE_STEP, round_scores
from tokenmill.models.unigram.stretches import Stretches
from tokenmill.runtime import progress
from tokenmill.runtime.types import Floats

TOKEN_COST = 4.0  # Taken from each score during training, so that likelihood leans to splits with fewer tokens.
MIN_COUNT = 0.5  # A piece that is expected less often than this is not in use.
SETTLED = 0.1  # After a pass that changes the counts by less than this share, another changes next to nothing.
SCORE_LIMIT = 100.0  # Frozen scores are clipped to this size, to keep their products in the range of a float.

_COUNT_FLOOR = 1e-3  # Keeps every probability above zero.
_LIKELIHOOD_WEIGHT = 1e-3  # In a piece's loss, likelihood only breaks ties between tokens saved.


def fit(
    stretches: Stretches,
    frozen: dict[str, float],
    required: dict[str, float],
    candidates: dict[str, float],
    wanted: int,
    recipe: Recipe,
    threads: int,
) -> dict[str, float]:
    """Log-probabilities for the `required` pieces and the best `wanted` of the `candidates`.

    Both come with their counts. The `frozen` pieces take part in splits with the scores given. Every character of the
    text must be frozen or required.
    """
    pieces = [*frozen, *required, *candidates]
    frozen_scores = np.clip(np.array([*frozen.values()], np.float64), -SCORE_LIMIT, SCORE_LIMIT)
    counts = np.array([*(0.0 for _ in frozen), *required.values(), *candidates.values()], np.float64)
    alive, staying = np.arange(len(pieces)), len(frozen) + len(required)

    def scores_of(counts: Floats, floor: float) -> Floats:
        raised = np.maximum(counts[len(frozen) :], floor)
        return np.concatenate([frozen_scores, np.log(raised / (raised.sum() + counts[: len(frozen)].sum()))])

    sizes = _schedule(len(candidates), wanted, recipe.shrinking_factor)
    with progress.phase("training Unigram", len(sizes) + 1, "rounds") as phase:
        lattice = Lattice(stretches, pieces, threads)
        for size in [*sizes, None]:
            for _ in range(recipe.n_sub_iterations):
                before = counts
                counts, _ = lattice.expect(np.exp(scores_of(before, _COUNT_FLOOR) - TOKEN_COST))
                if np.abs(counts - before).sum() <= SETTLED * counts.sum():
                    break
            phase.advance()
            if size is not None:
                losses = _losses(lattice, counts, scores_of(counts, _COUNT_FLOOR) - TOKEN_COST)
                kept = np.arange(len(alive)) < staying
                kept[staying + np.argsort(-losses[staying:], kind="stable")[:size]] = True
                lattice.keep(kept)
                alive, counts = alive[kept], counts[kept]
    scores = _lift(lattice, scores_of(counts, MIN_COUNT), len(frozen))
    return {pieces[alive[index]]: float(scores[index]) for index in range(len(frozen), len(alive))}


def _schedule(size: int, wanted: int, shrinking_factor: float) -> list[int]:
    """How many candidates are left after each round."""
    sizes = []
    while size > wanted:
        size = max(int(size * shrinking_factor), wanted)
        sizes.append(size)
    return sizes


def _losses(lattice: Lattice, counts: Floats, scores: Floats) -> Floats:
    """What the text would lose without each piece: every use of it would turn into its best split."""
    split_scores, split_sizes = lattice.alternatives(scores)
    lost_likelihood = np.where(split_sizes > 0, scores - split_scores, 0.0)
    return counts * (split_sizes - 1 + _LIKELIHOOD_WEIGHT * lost_likelihood)


def _lift(lattice: Lattice, scores: Floats, first: int) -> Floats:
    """Rounds the scores from `first` on, and raises that of any piece that would always lose to its own split."""
    scores[first:] = round_scores(scores[first:])
    while True:  # A piece depends only on shorter ones, so this ends.
        needed = round_scores(lattice.alternatives(scores)[0][first:]) + SCORE_STEP
        if (scores[first:] >= needed).all():
            return scores
        scores[first:] = np.maximum(scores[first:], needed)
