"""From a corpus or its counts to a checked, saved tokenizer: what `train`, `extend` and the drop-ins share."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.counts.counter import Inspect
from tokenmill.counts.counts import SPLITS, Counts, Sources, WordSettings, get_settings, get_statistics, iter_tallies
from tokenmill.counts.mixture import Mixture, count_mixture
from tokenmill.counts.runs import WordCounts
from tokenmill.counts.sampling import PrioritySample
from tokenmill.counts.weights import Weighting
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import local_path, require_choice, require_integer
from tokenmill.execution.compiling import expecting
from tokenmill.execution.resources import MIB, Resources, RunOptions
from tokenmill.execution.threads import ordered_map
from tokenmill.models.algorithms import (
    Parity,
    Recipe,
    WordEncoder,
    build_word_encoder,
    get_encoder_class,
    get_extender,
    get_trainer,
)
from tokenmill.models.alphabet import choose_alphabet, count_characters
from tokenmill.models.bpe.parity import ParityMerger
from tokenmill.models.bpe.train import order_by_count, train_with_byte_fallback
from tokenmill.pretokenize.word_rules import MAX_TOKEN_LENGTH
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe, Model
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import BYTE_CHARACTERS, TO_LATIN_1
from tokenmill.text.strings import CODE_POINTS
from tokenmill.tokenizer.check import check
from tokenmill.tokenizer.folder import check_output
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.training import superwords
from tokenmill.training.base import FinishingOptions, assemble
from tokenmill.training.selection import SelectionStatistics, Stage, assign_languages, estimate_training, require_memory
from tokenmill.training.superwords import LongWordEncoder
from tokenmill.types import Json

_LONG_WORD_BYTES = 4 * MIB  # Of each source. Long words hardly repeat, so all of them would be most of its text.

_HINDI_WORD = "किताबें"  # Three letters, and four vowel signs and other combining marks.
_SCRIPTS = re.compile("[\u0900-\u109f\u1780-\u17ff]")  # From Devanagari to Myanmar, and Khmer.
_COMMON_WORDS = 5000
_LEAST_SHARE = 0.01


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
    finishing: FinishingOptions = field(default_factory=FinishingOptions)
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
    saved_splits = (get_settings(source).split for source in sources.values() if isinstance(source, Counts))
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
    first = superwords.plan_first_stage(options.superwords, base, recipe, sources) if two_stages else recipe
    max_words = options.max_words or get_trainer(model).MAX_WORDS.get(settings.split)
    inspect = _make_alphabet_check(model, first) if model.has_pieces and not extending else None
    fit = _choose_trainer(model, recipe, options)
    count = partial(count_mixture, sources, weighting=options.weighting, run=options.run, alone=not two_stages)

    steps = [inspect, Stage, fit, Encoder, get_encoder_class(model), recipe.parity and ParityMerger]
    with expecting(resources, *steps, two_stages and superwords.learn), ExitStack() as counted:
        mixture = counted.enter_context(count(settings, inspect=inspect, optional=options.late_tokens))
        parts = list(mixture.parts.values()) if recipe.parity else [mixture.counts]
        if two_stages:  # Counted before anything is learned, so that one refusal can speak for both stages.
            long_words = counted.enter_context(count(superwords.build_long_word_settings(base)))
        estimate = estimate_training(model, first, len(model.ids) if extending else 0)
        stages = [Stage(parts, estimate, resources, max_words)]
        if two_stages:
            stages.append(
                superwords.build_second_stage(stages[0], model, long_words.counts, recipe, max_words, resources)
            )
        require_memory(stages, resources)
        words, history = stages[0].take(), describe_words(mixture, stages[0].figures, max_words)
        first = assign_languages(first, stages[0].figures)
        if harm := describe_vowel_sign_harm(base.spec, words):
            progress.note(harm)
        model = fit(model, *words, first, resources.threads)
        del words
        if recipe.parity and isinstance(model, Bpe):
            _warn_unused_parity(recipe.parity, model, mixture)
        if two_stages:
            model, history["superwords"] = superwords.learn(model, stages[1], recipe, resources.threads)
            base, mixture = superwords.use_loose_pattern(base), replace(long_words, sample=mixture.sample)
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


def _warn_unused_parity(parity: Parity, model: Bpe, mixture: Mixture) -> None:
    """Says where parity could not do what it was asked for."""
    for name, counts in mixture.parts.items():
        if not get_statistics(counts).bytes:
            progress.note(f"{name} has no text, so --parity gave it no merges; leave it out, or check --column")
    if 0 < len(model.merges) <= parity.after:
        progress.note(f"all {len(model.merges):,} merges came before --parity began; lower --parity-after")


def _choose_trainer(model: Model, recipe: Recipe, options: TrainingOptions) -> Callable[..., Model]:
    """What makes the vocabulary, or its first stage, from the words."""
    if options.extends:
        return get_extender(model).extend
    if recipe.characters_compete:
        return train_with_byte_fallback
    return get_trainer(model).train if options.superwords is None else superwords.train_first_stage


def _make_alphabet_check(model: Model, recipe: Recipe) -> Inspect | None:
    """Fails a count as soon as its characters cannot fit the vocabulary; before it starts, if that is known."""
    totals = np.zeros(CODE_POINTS, np.int64)

    def check(words: WordCounts | None = None) -> None:
        if words:
            np.add(totals, count_characters(*words), out=totals)
        with progress.quietly(True):
            choose_alphabet(totals, recipe, byte_fallback=model.byte_fallback)

    check()
    return None if model.byte_fallback or recipe.initial_alphabet == BYTE_CHARACTERS else check


def describe_words(mixture: Mixture, selected: SelectionStatistics, max_words: int | None) -> Json:
    """The figures for the tokenizer's summary."""
    counts = mixture.counts
    return {
        **get_statistics(counts).to_json(),
        "words": selected.all_words,
        "distinct_words": selected.distinct_words,
        "split": get_settings(counts).split,
        "rules": get_settings(counts).rules,
        "max_words": max_words,
        "trained_words": selected.words,
    }


def describe_vowel_sign_harm(spec: Spec, words: WordCounts) -> str | None:
    """One line, if the pipeline deletes or cuts at vowel signs, and the corpus is in a script that needs them."""
    steps = spec.text_steps().in_library()
    normal = steps.normalizer.normalize_str(_HINDI_WORD) if steps.normalizer else _HINDI_WORD
    if not set(_HINDI_WORD) <= set(normal):
        harm = "deletes some vowel signs; a base that does not strip accents keeps them"
    elif steps.pre_tokenizer and len(steps.pre_tokenizer.pre_tokenize_str(normal)) > 1:
        harm = "cuts them at each vowel sign, which takes far more tokens; --like o200k keeps them whole"
    else:
        return None
    common = words.take(order_by_count(words.counts)[-_COMMON_WORDS:])
    texts = common.words.to_list()
    if spec.is_byte_level:
        texts = [text.translate(TO_LATIN_1).encode("latin-1", "ignore").decode(errors="ignore") for text in texts]
    share = common.counts[[bool(_SCRIPTS.search(text)) for text in texts]].sum() / common.counts.sum()
    if share < _LEAST_SHARE:
        return None
    return f"{share:.0%} of the common words are in Devanagari, Thai or a related script, and this pipeline {harm}"


def report_sources(mixture: Mixture, model: Model, resources: Resources, *, long_words: bool = False) -> list[Json]:
    """Says and returns each source's size, share and bytes per token. These come from its counts, not from its text."""
    encoder = LongWordEncoder(model) if long_words else build_word_encoder(model, frozenset())
    sources = mixture.describe()
    with progress.phase("measuring each source", unit="words") as phase, progress.quietly(True):
        for source, counts in zip(sources, mixture.parts.values(), strict=True):
            read = partial(iter_tallies, counts, resources.threads, phase)
            tallies: Iterable[WordCounts] = read()
            if long_words:
                tallies = [PrioritySample(read, None, 4 * _LONG_WORD_BYTES, _LONG_WORD_BYTES).take()]
            tokens = sum(ordered_map(partial(_count_tokens, encoder), tallies, resources.threads))
            source["bytes_per_token"] = source["bytes"] / tokens if tokens else None
    for source in sources:
        rate = f", {source['bytes_per_token']:.2f} bytes per token" if source["bytes_per_token"] else ""
        progress.note(
            f"{source['name']}: {progress.format_size(source['bytes'])}, {source['share']:.1%} of the mix{rate}"
        )
    return sources


def _count_tokens(encoder: WordEncoder, tally: WordCounts) -> int:
    return int(np.diff(encoder.encode(tally.words)[1]) @ tally.counts)
