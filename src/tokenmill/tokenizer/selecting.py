"""The words that a trainer gets: all that were counted, or a weighted sample, once they are known to fit in memory."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenmill import progress
from tokenmill.counts.counts import Counts, ledger_of, most_words_in, tallies_of
from tokenmill.counts.mixture import TooLarge
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import Selection
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, PROCESS_BYTES, Resources
from tokenmill.models.algorithms import trainer
from tokenmill.models.recipe import Recipe
from tokenmill.spec.models import Model

_SELECTION_SHARE = 0.3  # Of the spare memory, for words that wait to be chosen.


@dataclass(frozen=True)
class Selected:
    """The figures of a selection. Sources that were selected apart add up."""

    all_words: int
    distinct_words: int
    words_by_source: tuple[int, ...]  # Those that were taken.

    @property
    def words(self) -> int:
        return sum(self.words_by_source)


def select(
    sources: Sequence[Counts],
    model: Model,
    recipe: Recipe,
    resources: Resources,
    max_words: int | None,
    max_bytes: int | None = None,
) -> tuple[WordCounts, Selected]:
    """The words of one source after another, with their weights."""
    limits = _shared_out(max_words, sources)
    with progress.phase("summing counts", unit="words") as phase:
        room = int(resources.spare * _SELECTION_SHARE) // len(sources)
        chosen = [
            Selection(lambda counts=counts: tallies_of(counts, resources.threads, phase), limit, room, max_bytes)  # type: ignore[misc]
            for counts, limit in zip(sources, limits, strict=True)
        ]
        figures = Selected(
            sum(each.all_words for each in chosen),
            sum(each.distinct_words for each in chosen),
            tuple(each.words for each in chosen),
        )
        if not figures.words:
            read = sum(ledger_of(counts).documents for counts in sources)
            raise TokenmillError(f"the corpus has no words to train on in its {read:,} documents; check the input")
        _check_memory(model, figures.words, sum(each.size for each in chosen), recipe, resources)
        words = chosen[0].take() if len(chosen) == 1 else WordCounts.concatenate([each.take() for each in chosen])
    if threshold := max(each.threshold for each in chosen):
        kind = "long words" if max_bytes else "words"
        progress.note(
            f"training on {figures.words:,} of the {figures.distinct_words:,} distinct {kind}: "
            f"all that occur over {int(threshold):,} times, and a weighted sample of the rest (--max-words)"
        )
    return words, figures


def for_languages(recipe: Recipe, selected: Selected) -> Recipe:
    """Tells a parity-aware trainer which words are whose."""
    return replace(recipe, parity=recipe.parity and replace(recipe.parity, words=selected.words_by_source))


def _shared_out(max_words: int | None, sources: Sequence[Counts]) -> list[int | None]:
    """Equal parts of `max_words`. What a small source does not need goes to the larger ones."""
    limits = [max_words] * len(sources)
    if max_words and len(sources) > 1 and sum(map(most_words_in, sources)) > max_words:
        for done, number in enumerate(sorted(range(len(sources)), key=lambda number: len(sources[number]))):
            limits[number] = limit = max(max_words // (len(sources) - done), 1)
            max_words -= min(limit, len(sources[number]))
    return limits


def _check_memory(model: Model, words: int, size: int, recipe: Recipe, resources: Resources) -> None:
    def needed(some: int) -> int:
        return PROCESS_BYTES + trainer(model).memory_needed(some, size * some // words, recipe)

    if needed(words) > resources.memory:
        fitting = bisect_right(range(1, words), resources.memory, key=needed) * 9 // 10
        fewer = f", or --max-words {fitting}" if fitting else ""
        raise TooLarge(
            f"training on {words:,} distinct words ({progress.format_size(size)}) needs more memory than "
            f"the {resources.memory // MIB}M allowed; give --memory {needed(words) // MIB + 1}M{fewer}"
        )
