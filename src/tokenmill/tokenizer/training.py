"""From a corpus or its counts to a checked, saved tokenizer: what `train`, `extend` and the drop-ins share."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus
from tokenmill.counts.counts import Counts, ledger_of, settings_of, tallies_of
from tokenmill.counts.job import Counted, counting
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import Selection
from tokenmill.counts.settings import SPLITS, WordSettings
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import TokenmillError, local_path, require_choice, require_integer
from tokenmill.execution.compiling import expecting, prepare
from tokenmill.execution.options import RunOptions
from tokenmill.execution.resources import MIB, PROCESS_BYTES, Resources
from tokenmill.models.algorithms import encoder_class, extender, trainer
from tokenmill.models.alphabet import choose_alphabet, count_characters
from tokenmill.models.recipe import Recipe
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Model
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.split.word_rules import MAX_TOKEN_LENGTH
from tokenmill.text.utf8 import CODE_POINTS
from tokenmill.tokenizer.assemble import assemble
from tokenmill.tokenizer.check import check
from tokenmill.tokenizer.folder import check_output
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.tokenizer.vowel_signs import harm_to_vowel_signs
from tokenmill.types import Json

WORTH_KEEPING_SECONDS = 3.0  # Counts that took this long are saved if training fails.
_SELECTION_SHARE = 0.3  # Of the spare memory, for words that wait to be chosen.

Inspect = Callable[[WordCounts], None] | None


class _TooLarge(TokenmillError):
    """The words do not fit in memory. A rerun with other options can use the same counts."""


@dataclass(frozen=True)
class TrainingOptions:
    """How to count and run, and where to save."""

    run: RunOptions
    split: str | None  # None is what saved counts were made with, else `usual_split`.
    max_words: int | None
    output: Path | None
    overwrite: bool
    usual_split: str = "auto"
    extending: bool = False  # Whether the base's vocabulary grows, rather than being replaced.
    live: Any = None  # A library tokenizer whose components, written in Python, stand in for those of the base.

    @classmethod
    def of(
        cls, run: RunOptions, split: object, max_words: object, output: object = None, overwrite: bool = False
    ) -> "TrainingOptions":
        """Checks the user's options, and that the output can be written."""
        split = None if split is None else require_choice("split", split, SPLITS)
        max_words = None if max_words is None else require_integer("max_words", max_words, maximum=2**63 - 1)
        folder = None if output is None else local_path("output", output)
        if folder:
            check_output(folder, overwrite=overwrite)
        return cls(run, split, max_words, folder, overwrite)


def train_tokenizer(source: Corpus | Counts, base: Definition, recipe: Recipe, options: TrainingOptions) -> Tokenizer:
    """Counts, selects, fits, assembles, checks and saves. The counts are kept until the result is safe."""
    model, resources, extending = base.spec.model, options.run.resources, options.extending
    split = options.split or (settings_of(source).split if isinstance(source, Counts) else options.usual_split)
    settings = WordSettings.of(base.spec, split, options.live)
    if settings.rules:
        recipe = replace(recipe, max_token_length=recipe.max_token_length or MAX_TOKEN_LENGTH)
        progress.note(
            "this pipeline never splits text, so tokens stay within one word and script, with single digits and at "
            f"most {recipe.max_token_length} characters; --split pipeline lifts these rules"
        )
    max_words = options.max_words or trainer(model).MAX_WORDS.get(split)
    inspect = _alphabet_check(model, recipe) if model.has_pieces and not extending else None
    fit = extender(model).extend if extending else trainer(model).train
    later_steps = expecting(resources, inspect, _select, fit, Encoder, encoder_class(model))

    with later_steps, _count(source, settings, options.run, inspect) as (counts, sample):
        words, history = _select(counts, model, recipe, max_words, resources)
        if harm := harm_to_vowel_signs(base.spec, words):
            progress.note(harm)
        model = fit(model, *words, recipe, resources.threads)
        del words
        made = assemble(base, model, history, extended=extending)
        check(made, sample)
        tokenizer = Tokenizer(made)
        if options.output:
            tokenizer.save(options.output, overwrite=options.overwrite)

    verb = f"added {len(made.new_tokens):,} tokens, giving" if extending else "trained"
    saved = f", saved in {options.output}" if options.output else ""
    progress.note(f"{verb} a {model.name} tokenizer of {tokenizer.vocab_size:,} tokens{saved}")
    return tokenizer


@contextmanager
def _count(
    source: Corpus | Counts, settings: WordSettings, run: RunOptions, inspect: Inspect
) -> Iterator[tuple[Counts, list[str]]]:
    """The counts, and a sample of the text. Counts that were costly outlive a block that fails."""
    if isinstance(source, Counts):
        settings_of(source).require_same(settings, "these counts were not made under this training's settings")
        with progress.quietly(True):
            pipeline = settings.pipeline()  # Only the final check splits text.
        prepare(pipeline)
        yield source, []
        return
    with counting(source, settings, run, inspect) as counted:
        if run.work_dir or counted.seconds >= run.resources.checkpoint_seconds:
            progress.note(f"the counts are saved in {_save(counted)} until the training is done")
        try:
            yield counted.counts, counted.sample
        except Exception as error:
            if isinstance(error, _TooLarge) or counted.work.has_counts or counted.seconds >= WORTH_KEEPING_SECONDS:
                with suppress(TokenmillError):  # The first error matters more.
                    kept = f"the counts are kept in {_save(counted)}, which `train` takes in place of the corpus"
                    if isinstance(error, TokenmillError):
                        error.args = (f"{error.args[0]}; {kept}",)
                    else:
                        progress.note(kept)
            raise


def _save(counted: Counted) -> Path:
    if not counted.work.has_counts:
        counted.counts.save(counted.work.counts_file())
    return counted.work.counts_file()


def _alphabet_check(model: Model, recipe: Recipe) -> Inspect:
    """Fails a count as soon as its characters cannot fit the vocabulary; before it starts, if that is known."""
    totals = np.zeros(CODE_POINTS, np.int64)

    def check(words: WordCounts | None = None) -> None:
        if words:
            np.add(totals, count_characters(*words), out=totals)
        with progress.quietly(True):
            choose_alphabet(totals, recipe, byte_fallback=model.byte_fallback)

    check()
    return None if model.byte_fallback or recipe.initial_alphabet == BYTE_CHARACTERS else check


def _select(
    counts: Counts, model: Model, recipe: Recipe, max_words: int | None, resources: Resources
) -> tuple[WordCounts, Json]:
    """The words to train on, with their weights, and the figures for the tokenizer's summary."""
    with progress.phase("summing counts", unit="words") as phase:
        room = int(resources.spare * _SELECTION_SHARE)
        chosen = Selection(lambda: tallies_of(counts, resources.threads, phase), max_words, room)
        if not chosen.words:
            read = ledger_of(counts).documents
            raise TokenmillError(f"the corpus has no words to train on in its {read:,} documents; check the input")
        _check_memory(model, chosen, recipe, resources)
        words = chosen.take()
    history = {
        **ledger_of(counts).to_json(),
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
    return words, history


def _check_memory(model: Model, chosen: Selection, recipe: Recipe, resources: Resources) -> None:
    def needed(words: int) -> int:
        return PROCESS_BYTES + trainer(model).memory_needed(words, chosen.size * words // chosen.words, recipe)

    if needed(chosen.words) > resources.memory:
        fitting = bisect_right(range(1, chosen.words), resources.memory, key=needed) * 9 // 10
        fewer = f", or --max-words {fitting}" if fitting else ""
        raise _TooLarge(
            f"training on {chosen.words:,} distinct words ({progress.format_size(chosen.size)}) needs more memory than "
            f"the {resources.memory // MIB}M allowed; give --memory {needed(chosen.words) // MIB + 1}M{fewer}"
        )
