"""From a corpus or its counts to a trained model, without ever losing a long count."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus
from tokenmill.counts.counts import Counts, ledger_of, settings_of, tallies_of
from tokenmill.counts.job import Counted, counting
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import Selection
from tokenmill.counts.settings import WordSettings
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.options import RunOptions
from tokenmill.execution.resources import MIB, PROCESS_BYTES, Resources
from tokenmill.models.algorithms import Trainer, trainer
from tokenmill.models.alphabet import choose_alphabet, count_characters
from tokenmill.models.recipe import Recipe
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.split.word_rules import MAX_TOKEN_LENGTH
from tokenmill.text.utf8 import CODE_POINTS
from tokenmill.types import Json

LONG_COUNT_SECONDS = 60.0  # Such counts are saved before training starts.
WORTH_KEEPING_SECONDS = 3.0  # Such counts are saved if training fails.

_SELECTION_SHARE = 0.3  # Of the spare memory, for words that wait to be chosen.


class Learned(NamedTuple):
    model: Json
    summary: Json
    sample: list[str]


class _TooLarge(TokenmillError):
    pass


@contextmanager
def learn(
    source: Corpus | Counts,
    spec: Json,
    recipe: Recipe,
    *,
    split: str,
    max_words: int | None = None,
    work_dir: Path | None = None,
    resources: Resources,
    cluster: Any = None,
    add: int | None = None,
    live: Any = None,
) -> Iterator[Learned]:
    """Trains a new `spec["model"]`, or with `add` extends it. Saved counts are cleared if the block ends well.

    `live` is a library tokenizer whose components, written in Python, stand in for those of `spec`.
    """
    settings, model = WordSettings.of(spec, split, live), spec["model"]
    if settings.rules:
        recipe = replace(recipe, max_token_length=recipe.max_token_length or MAX_TOKEN_LENGTH)
        progress.note(
            "this pipeline never splits text, so tokens stay within one word and script, with single digits and at "
            f"most {recipe.max_token_length} characters; --split pipeline lifts these rules"
        )
    if max_words is None and (split == "auto" or model["type"] == "Unigram"):
        max_words = trainer(model).MAX_WORDS
    if isinstance(source, Counts):
        settings_of(source).require_same(settings, "these counts were not made under this training's settings")
        yield Learned(*_train(source, model, recipe, max_words, resources, add), [])
        return
    if live and cluster is not None:
        raise UsageError("a tokenizer with custom Python components cannot be sent to a cluster; run without one")
    inspect = None if add or model["type"] == "WordLevel" else _alphabet_check(model, recipe)
    with counting(source, settings, RunOptions(resources, cluster, work_dir), inspect) as counted:
        if work_dir or counted.seconds >= LONG_COUNT_SECONDS:
            progress.note(f"the counts are saved in {_save(counted)} until the training is done")
        try:
            yield Learned(*_train(counted.counts, model, recipe, max_words, resources, add), counted.sample)
        except Exception as error:
            if isinstance(error, _TooLarge) or counted.work.has_counts or counted.seconds >= WORTH_KEEPING_SECONDS:
                with suppress(TokenmillError):  # The first error matters more.
                    kept = f"the counts are kept in {_save(counted)}, which `train` takes in place of the corpus"
                    if isinstance(error, TokenmillError):
                        error.args = (f"{error}; {kept}",)
                    else:
                        progress.note(kept)
            raise


def _save(counted: Counted) -> Path:
    if not counted.work.has_counts:
        counted.counts.save(counted.work.counts_file())
    return counted.work.counts_file()


def _alphabet_check(model: Json, recipe: Recipe) -> Callable[[WordCounts], None] | None:
    """Fails a count as soon as its characters cannot fit the vocabulary; before it starts, if that is known."""
    totals, byte_fallback = np.zeros(CODE_POINTS, np.int64), bool(model.get("byte_fallback"))

    def check(tally: WordCounts | None = None) -> None:
        if tally:
            np.add(totals, count_characters(*tally), out=totals)
        with progress.quietly(True):
            choose_alphabet(totals, recipe, byte_fallback=byte_fallback)

    check()
    return None if byte_fallback or recipe.initial_alphabet == BYTE_CHARACTERS else check


def _train(
    counts: Counts, model: Json, recipe: Recipe, max_words: int | None, resources: Resources, add: int | None
) -> tuple[Json, Json]:
    algorithm = trainer(model)
    with progress.phase("summing counts", unit="words") as phase:
        room = int(resources.spare * _SELECTION_SHARE)
        chosen = Selection(lambda: tallies_of(counts, resources.threads, phase), max_words, room)
        if not chosen.words:
            read = ledger_of(counts).documents
            raise TokenmillError(f"the corpus has no words to train on in its {read:,} documents; check the input")
        _check_memory(algorithm, chosen, recipe, resources)
        words, weights = chosen.take()
    summary = {
        **asdict(ledger_of(counts)),
        "words": chosen.all_words,
        "distinct_words": chosen.distinct_words,
        "split": settings_of(counts).split,
        "rules": settings_of(counts).rules,
        "max_words": max_words,
        "trained_words": chosen.words,
    }
    if chosen.threshold:
        progress.note(
            f"training on {chosen.words:,} of the {chosen.distinct_words:,} distinct words: all that occur over "
            f"{int(chosen.threshold):,} times, and a weighted sample of the rest (--max-words)"
        )
    fit = algorithm.train if add is None else algorithm.extend
    return fit(model, words, weights, recipe, resources.threads), summary


def _check_memory(algorithm: Trainer, chosen: Selection, recipe: Recipe, resources: Resources) -> None:
    def needed(words: int) -> int:
        return PROCESS_BYTES + algorithm.memory_needed(words, chosen.size * words // chosen.words, recipe)

    if needed(chosen.words) > resources.memory:
        fitting = bisect_right(range(1, chosen.words), resources.memory, key=needed) * 9 // 10
        fewer = f", or --max-words {fitting}" if fitting else ""
        raise _TooLarge(
            f"training on {chosen.words:,} distinct words ({progress.format_size(chosen.size)}) needs more memory than "
            f"the {resources.memory // MIB}M allowed; give --memory {needed(chosen.words) // MIB + 1}M{fewer}"
        )
