"""Trains a new tokenizer in the pipeline of a base."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.counts import Counts, Sources, as_sources, check_keywords, get_settings
from tokenmill.counts.weights import Weighting, require_one_each, require_positive_numbers
from tokenmill.errors import TokenmillError, UsageError, require_choice, require_integer
from tokenmill.execution.resources import RunOptions
from tokenmill.models.algorithms import MAX_VOCABULARY, Parity, Recipe
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Bpe, Model
from tokenmill.spec.presets import DEFAULT_PRESET, PRESETS, preset
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.training.base import FinishingOptions, complete_recipe, parse_special_tokens
from tokenmill.training.selection import load_base_within
from tokenmill.training.train import TrainingOptions, train_tokenizer


def train(
    corpus: Any,
    *,
    like: Any = None,
    vocab_size: int = 32768,
    special: Iterable[str] = (),
    split: str | None = None,
    min_frequency: int = 0,
    max_token_length: int | None = None,
    max_words: int | None = None,
    weights: Sequence[float] | None = None,
    alpha: float | None = None,
    parity: Sequence[float] | None = None,
    parity_after: int = 0,
    superwords: float | None = None,
    characters: str = "first",
    reserve: int = 0,
    specials: str = "first",
    chat_template: str | os.PathLike[str] | None = None,
    pad_token: str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Tokenizer:
    """Trains a tokenizer of `vocab_size` tokens on `corpus`, which may also be `Counts` or a counts file.

    `like` is a preset, a path, a Hub id or a tokenizer. It decides the algorithm and the pipeline, and its added tokens
    come first in the vocabulary, followed by `special`. It defaults to "llama3", and `split` to "auto"; for counts,
    both default to what the counts were made with. With `output`, that folder is checked first, and saved to.

    Args:
        weights: The share of the text's bytes that each source of a `Corpus`, or each `Counts` of a list, stands for.
        alpha: Makes those shares follow each source's size to this power, from 0 to 1.
        parity: For parity-aware BPE, each source's length in bytes on parallel text, in any unit.
        parity_after: The number of ordinary merges that come before those.
        superwords: The share of the ids for tokens of up to four words, in a byte-level BPE.
        characters: With byte fallback, whether they get their ids `"first"`, or `"compete"` with merges for them.
        reserve: The number of spare special tokens.
        specials: Whether the special tokens get the `"first"` ids or the `"last"`.
        chat_template: A Jinja template to save with the tokenizer, as text or a path.
        pad_token: The padding token, which is added if it is new.
    """
    with progress.quietly(quiet):
        check_keywords(train, reading)
        vocab_size = require_integer("vocab_size", vocab_size, maximum=MAX_VOCABULARY)
        recipe = Recipe.of(vocab_size, min_frequency, max_token_length)
        given, finishing = (
            parse_special_tokens(special),
            FinishingOptions.of(reserve, specials, chat_template, pad_token),
        )
        weighting = Weighting.of(weights, alpha)
        run = RunOptions.of(threads, memory, cluster, work_dir)
        options = TrainingOptions.of(run, split, max_words, output, overwrite)
        sources = as_sources(corpus, apart=bool(weighting) or parity is not None, **reading)
        saved = [source for source in sources.values() if isinstance(source, Counts)]
        if like is None and saved:
            base = _base_of_counts(saved[0])
        else:
            base, resources = load_base_within(DEFAULT_PRESET if like is None else like, run.resources)
            options = replace(options, run=replace(run, resources=resources))
        base = base.with_specials(given)
        finished, model = finishing.prepare(base), base.spec.model
        recipe = replace(
            recipe,
            parity=_parity(parity, parity_after, weighting, sources, model),
            characters_compete=_characters_compete(characters, model),
        )
        late = frozenset(finished.spec.added.keys() - base.spec.added.keys())
        options = replace(options, weighting=weighting, finishing=finishing, superwords=superwords, late_tokens=late)
        return train_tokenizer(sources, finished, complete_recipe(finished, recipe), options)


def _parity(ratios: object, after: object, weighting: Weighting, sources: Sources, model: Model) -> Parity | None:
    ordinary = require_integer("parity_after", after, minimum=0, maximum=MAX_VOCABULARY)
    if ratios is None:
        if ordinary:
            raise UsageError("--parity-after says when --parity begins; give that too")
        return None
    if weighting:
        raise UsageError("--parity balances the sources by itself; leave out --weights and --alpha")
    if not isinstance(model, Bpe):
        raise UsageError(f"--parity is a way to choose BPE merges, and this base is {model.name}; use --alpha instead")
    checked = require_positive_numbers("parity", ratios)
    require_one_each("parity", checked, len(sources))
    return Parity(checked, ordinary)


def _characters_compete(characters: object, model: Model) -> bool:
    if require_choice("characters", characters, ("first", "compete")) == "first":
        return False
    if not isinstance(model, Bpe) or not model.byte_fallback or any(model.affixes):
        raise UsageError(
            "characters can compete with merges only in a BPE with byte fallback and no affixes; use a base such as "
            "--like mistral, or leave out --characters"
        )
    return True


def _base_of_counts(counts: Counts) -> Definition:
    """The preset that the counts were made like, with whatever else was cut out of them as its special tokens."""
    counted = get_settings(counts).spec
    for name in PRESETS:
        base = preset(name)
        if base.spec.text_steps() == counted.text_steps() and base.spec.added.keys() <= counted.added.keys():
            progress.note(f"training like {name}, which these counts fit; --like names another base")
            return base.with_specials([token for token in counted.added_tokens if token.content not in base.spec.added])
    raise TokenmillError("these counts were not made like a preset; give the --like that they were made with")
