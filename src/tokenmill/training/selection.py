"""The words that a trainer gets: all that were counted, or a weighted sample, once they are known to fit in memory."""

import os
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tokenmill import progress
from tokenmill.counts.counts import Counts, bound_distinct_words, get_statistics, iter_tallies
from tokenmill.counts.mixture import WordsExceedMemory
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import PrioritySample
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, Resources, release_freed_memory
from tokenmill.models.algorithms import Recipe, get_trainer
from tokenmill.progress import format_count
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe, Model
from tokenmill.spec.presets import PRESETS
from tokenmill.tokenizer.loading import locate
from tokenmill.tokenizer.preparing import estimate_loading
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.training.base import load_base

Estimate = Callable[[int, int], int]  # The peak of learning from so many words, of so many bytes in all.

_SELECTION_SHARE = 0.3  # Of the spare memory, for words that wait to be chosen.
_LEAST_BYTES_PER_WORD = 72  # To rank a word for the sample. No trainer takes less.
_BYTES_PER_WORD, _BYTES_PER_BYTE = 64, 10  # To split words with an old vocabulary.
_BYTES_PER_OLD_TOKEN = 400  # The tables with which it splits them.
_BYTES_PER_MERGE = 600
_ENOUGH_WORDS = 10_000  # A sample of fewer, and of under a hundredth, makes too poor a vocabulary to be advised.
_CHECKING_PER_LOADING = 3  # Checking a tokenizer takes up to so many times what loading it does.
_DEFAULT_WORDS_BYTES = 1300 * MIB  # To learn from as many words as are taken by default, of 16 bytes each.


@dataclass(frozen=True)
class SelectionStatistics:
    """The figures of a selection. Sources that were selected apart add up."""

    all_words: int
    distinct_words: int
    words_by_source: tuple[int, ...]  # Those that were taken.

    @property
    def words(self) -> int:
        return sum(self.words_by_source)


class Stage:
    """The words for one stage of learning. They are sized first, so that a job can check all its stages at once."""

    def __init__(
        self,
        sources: Sequence[Counts],
        estimate: Estimate,
        resources: Resources,
        max_words: int | None,
        max_bytes: int | None = None,
        earlier_words: int = 0,
    ) -> None:
        """`earlier_words` are those that the stages before this one hold."""
        release_freed_memory()
        self._sources, self.estimate, self._kind = sources, estimate, "long word" if max_bytes else "word"
        self._max_words, self._chosen = max_words, list[PrioritySample]()
        with progress.phase("summing counts", unit="words") as phase:
            capacity = int(resources.spare * _SELECTION_SHARE) // len(sources)
            # So many words are sure to be refused, and to rank any more would itself pass the budget.
            too_many = resources.free // _LEAST_BYTES_PER_WORD + 1 - earlier_words
            for counts, limit in zip(sources, _divide_max_words(max_words, sources), strict=True):
                read, most = partial(iter_tallies, counts, resources.threads, phase), max(too_many, 1)
                self._chosen.append(PrioritySample(read, min(limit or most, most), capacity, max_bytes))
                too_many -= self._chosen[-1].words
        self.figures = SelectionStatistics(
            sum(each.all_words for each in self._chosen),
            sum(each.distinct_words for each in self._chosen),
            tuple(each.words for each in self._chosen),
        )
        if not self.figures.words:
            documents = format_count(sum(get_statistics(counts).documents for counts in sources), "document")
            raise TokenmillError(f"the corpus has no words to train on in its {documents}; check the input")

    def size_under(self, max_words: int | None) -> tuple[int, int]:
        """The words and their bytes, under the job's own `--max-words` or this other one."""
        limits = _divide_max_words(max_words or self._max_words, self._sources)
        sizes = [each.size_under(limit) for each, limit in zip(self._chosen, limits, strict=True)]
        return sum(words for words, _ in sizes), sum(size for _, size in sizes)

    def take(self) -> WordCounts:
        """The words of one source after another, with their weights. Call it once."""
        with progress.phase("selecting words"):
            parts = [each.take() for each in self._chosen]
        if threshold := max(each.threshold for each in self._chosen):
            distinct = format_count(self.figures.distinct_words, f"distinct {self._kind}")
            progress.note(
                f"training on {self.figures.words:,} of the {distinct}: all that occur over "
                f"{format_count(int(threshold), 'time')}, and a weighted sample of the rest (--max-words)"
            )
        words = parts[0] if len(parts) == 1 else WordCounts.concatenate(parts)
        del parts
        release_freed_memory()
        return words


def estimate_training(model: Model, recipe: Recipe, old_tokens: int = 0) -> Estimate:
    """`old_tokens` are those that an extension keeps, however few the words are."""
    keeping = estimate_keeping(model, old_tokens) if old_tokens else lambda *_: 0
    return lambda words, size: max(get_trainer(model).estimate_memory(words, size, recipe), keeping(words, size))


def estimate_keeping(model: Model, tokens: int) -> Estimate:
    """For a job that splits the words with an old vocabulary, and then checks one of so many `tokens`."""
    fixed = tokens * get_trainer(model).BYTES_PER_TOKEN + model.id_count * _BYTES_PER_OLD_TOKEN
    if isinstance(model, Bpe):  # One that was converted from ranks has several merges for each token.
        fixed += max(len(model.merges) - model.id_count, 0) * tokens // model.id_count * _BYTES_PER_MERGE
    return lambda words, size: fixed + words * _BYTES_PER_WORD + size * _BYTES_PER_BYTE


def load_old_tokenizer(source: Any, resources: Resources) -> tuple[Tokenizer, Resources]:
    """The tokenizer to prune or extend, and what it leaves of `resources`. A refusal allows for the rest of the job."""
    place, cost = estimate_loading(source)
    rest = _reserve_for_tokenizer(source, cost, resources)
    return Tokenizer.load(place), rest


def load_base_within(like: Any, resources: Resources) -> tuple[Definition, Resources]:
    """The same for a base, whose vocabulary is parsed too."""
    if isinstance(like, os.PathLike) or (isinstance(like, str) and like not in PRESETS):
        place, cost = estimate_loading(locate(like, as_base=True)[0])
        like, resources = place, _reserve_for_tokenizer(like, cost, resources)
    return load_base(like), resources


def _reserve_for_tokenizer(source: Any, cost: int, resources: Resources) -> Resources:
    later = _CHECKING_PER_LOADING * cost + _DEFAULT_WORDS_BYTES
    return resources.reserve(cost, f"the tokenizer {source}", later) if cost else resources


def require_memory(stages: Sequence[Stage], resources: Resources) -> None:
    """Refuses unless every stage fits, and names a `--memory` and a `--max-words` under which all of them do."""

    def needed(sizes: Sequence[tuple[int, int]]) -> int:
        """While a stage learns, the words of later ones wait."""
        waiting = [size + words * _LEAST_BYTES_PER_WORD for words, size in sizes]
        peaks = (
            max(stage.estimate(words, size), words * _LEAST_BYTES_PER_WORD) + sum(waiting[at + 1 :])
            for at, (stage, (words, size)) in enumerate(zip(stages, sizes, strict=True))
        )
        return resources.memory - resources.free + max(peaks)

    def needed_on_average(limit: int) -> int:
        return needed([(min(limit, words), size * min(limit, words) // words) for words, size in sizes])

    sizes = [stage.size_under(None) for stage in stages]
    if needed(sizes) <= resources.memory:
        return
    words, size = max(sizes)
    fitting = bisect_right(range(1, words), resources.memory, key=needed_on_average) * 9 // 10
    while fitting and needed([stage.size_under(fitting) for stage in stages]) > resources.memory:
        fitting = fitting * 3 // 4  # The words that would be chosen are longer than the average.
    fewer = f", or --max-words {fitting}" if fitting > min(words // 100, _ENOUGH_WORDS) else ""
    raise WordsExceedMemory(
        f"training on {format_count(words, 'distinct word')} ({progress.format_size(size)}) needs more memory than "
        f"the {resources.memory // MIB}M allowed; give --memory {needed(sizes) // MIB + 1}M{fewer}"
    )


def assign_languages(recipe: Recipe, selected: SelectionStatistics) -> Recipe:
    """Tells a parity-aware trainer which words are whose."""
    return replace(recipe, parity=recipe.parity and replace(recipe.parity, words=selected.words_by_source))


def _divide_max_words(max_words: int | None, sources: Sequence[Counts]) -> list[int | None]:
    """Equal parts of `max_words`. What a small source does not need goes to the larger ones."""
    limits = [max_words] * len(sources)
    if max_words and len(sources) > 1 and sum(map(bound_distinct_words, sources)) > max_words:
        for done, number in enumerate(sorted(range(len(sources)), key=lambda number: len(sources[number]))):
            limits[number] = limit = max(max_words // (len(sources) - done), 1)
            max_words -= min(limit, len(sources[number]))
    return limits
