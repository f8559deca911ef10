"""From a corpus or its counts to a checked, saved tokenizer: what `train`, `extend` and the drop-ins share."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.counts.counts import Counts, ledger_of, settings_of
from tokenmill.counts.mixture import Mixture, mixed
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.settings import SPLITS, WordSettings
from tokenmill.counts.sources import Sources
from tokenmill.counts.weights import Weighting
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import local_path, require_choice, require_integer
from tokenmill.execution.compiling import expecting
from tokenmill.execution.options import RunOptions
from tokenmill.models.algorithms import encoder_class, extender, trainer
from tokenmill.models.alphabet import choose_alphabet, count_characters
from tokenmill.models.bpe import compete
from tokenmill.models.bpe.parity import ParityMerger
from tokenmill.models.recipe import Parity, Recipe
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe, Model
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.split.word_rules import MAX_TOKEN_LENGTH
from tokenmill.text.utf8 import CODE_POINTS
from tokenmill.tokenizer import superwords
from tokenmill.tokenizer.assemble import assemble
from tokenmill.tokenizer.check import check
from tokenmill.tokenizer.finishing import Finishing
from tokenmill.tokenizer.folder import check_output
from tokenmill.tokenizer.selecting import Selected, Stage, estimate_training, for_languages, require_memory
from tokenmill.tokenizer.shares import report_sources
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.tokenizer.vowel_signs import harm_to_vowel_signs
from tokenmill.types import Json

Inspect = Callable[[WordCounts], None] | None


@dataclass(frozen=True)
class TrainingOptions:
    """How to count and run, and where to save."""

    run: RunOptions
    split: str | None  # None is what saved counts were made with, else `usual_split`.
    max_words: int | None
    output: Path | None
    overwrite: bool
    usual_split: str = "auto"
    extends: Definition | None = None  # The tokenizer whose vocabulary grows, if the base's is not replaced.
    live: Any = None  # A library tokenizer whose components, written in Python, stand in for those of the base.
    weighting: Weighting = field(default_factory=Weighting)
    finishing: Finishing = field(default_factory=Finishing)
    superwords: float | None = None  # Their share of the ids.
    late_tokens: frozenset[str] = frozenset()  # Added tokens that saved counts need not have been made with.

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


def train_tokenizer(sources: Sources, base: Definition, recipe: Recipe, options: TrainingOptions) -> Tokenizer:
    """Counts, selects, fits, assembles, checks and saves. The counts are kept until the result is safe."""
    model, resources, extending = base.spec.model, options.run.resources, options.extends is not None
    saved_splits = (settings_of(source).split for source in sources.values() if isinstance(source, Counts))
    settings = WordSettings.of(base.spec, options.split or next(saved_splits, options.usual_split), options.live)
    if settings.rules:
        recipe = replace(recipe, max_token_length=recipe.max_token_length or MAX_TOKEN_LENGTH)
        progress.note(
            "this pipeline never splits text, so tokens stay within one word and script, with single digits and at "
            f"most {recipe.max_token_length} characters; --split pipeline lifts these rules"
        )
    if len(sources) == 1 and (options.weighting or recipe.parity):
        progress.note(
            "the corpus is a single source, so there is nothing to balance; give each language or domain as a corpus "
            "argument of its own (a folder or a quoted glob is one)"
        )
    two_stages = options.superwords is not None
    first = superwords.first_stage(options.superwords, base, recipe, sources) if two_stages else recipe
    max_words = options.max_words or trainer(model).MAX_WORDS.get(settings.split)
    inspect = _alphabet_check(model, first) if model.has_pieces and not extending else None
    fit = _fitter(model, recipe, options)
    count = partial(mixed, sources, weighting=options.weighting, run=options.run, alone=not two_stages)

    steps = [inspect, Stage, fit, Encoder, encoder_class(model), recipe.parity and ParityMerger]
    with expecting(resources, *steps, two_stages and superwords.learn), ExitStack() as counted:
        mixture = counted.enter_context(count(settings, inspect=inspect, optional=options.late_tokens))
        parts = list(mixture.parts.values()) if recipe.parity else [mixture.counts]
        if two_stages:  # Counted before anything is learned, so that one refusal can speak for both stages.
            long_words = counted.enter_context(count(superwords.long_words(base)))
        estimate = estimate_training(model, first, len(model.ids) if extending else 0)
        stages = [Stage(parts, estimate, resources, max_words)]
        if two_stages:
            stages.append(superwords.second_stage(stages[0], model, long_words.counts, recipe, max_words, resources))
        require_memory(stages, resources)
        words, history = stages[0].take(), describe_words(mixture, stages[0].figures, max_words)
        first = for_languages(first, stages[0].figures)
        if harm := harm_to_vowel_signs(base.spec, words):
            progress.note(harm)
        model = fit(model, *words, first, resources.threads)
        del words
        if recipe.parity and isinstance(model, Bpe):
            _note_idle_parity(recipe.parity, model, mixture)
        if two_stages:
            model, history["superwords"] = superwords.learn(model, stages[1], recipe, resources.threads)
            base, mixture = superwords.with_loose_pattern(base), replace(long_words, sample=mixture.sample)
        if options.weighting or recipe.parity:
            history["sources"] = report_sources(mixture, model, resources, long_words=two_stages)
        made = assemble(base, options.finishing.arrange(model, base), history, options.extends)
        check(made, mixture.sample)
        tokenizer = Tokenizer(made)
        if options.output:
            tokenizer.save(options.output, overwrite=options.overwrite)

    verb = f"added {progress.format_count(len(made.new_tokens), 'token')}, giving" if extending else "trained"
    saved = f", saved in {options.output}" if options.output else ""
    progress.note(f"{verb} a {model.name} tokenizer of {tokenizer.vocab_size:,} tokens{saved}")
    return tokenizer


def _note_idle_parity(parity: Parity, model: Bpe, mixture: Mixture) -> None:
    """Says where parity could not do what it was asked for."""
    for name, counts in mixture.parts.items():
        if not ledger_of(counts).bytes:
            progress.note(f"{name} has no text, so --parity gave it no merges; leave it out, or check --column")
    if 0 < len(model.merges) <= parity.after:
        progress.note(f"all {len(model.merges):,} merges came before --parity began; lower --parity-after")


def _fitter(model: Model, recipe: Recipe, options: TrainingOptions) -> Callable[..., Model]:
    """What makes the vocabulary, or its first stage, from the words."""
    if options.extends:
        return extender(model).extend
    if recipe.characters_compete:
        return compete.train
    return trainer(model).train if options.superwords is None else superwords.train_first_stage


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


def describe_words(mixture: Mixture, selected: Selected, max_words: int | None) -> Json:
    """The figures for the tokenizer's summary."""
    counts = mixture.counts
    return {
        **ledger_of(counts).to_json(),
        "words": selected.all_words,
        "distinct_words": selected.distinct_words,
        "split": settings_of(counts).split,
        "rules": settings_of(counts).rules,
        "max_words": max_words,
        "trained_words": selected.words,
    }
