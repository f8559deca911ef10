"""Trains a new tokenizer in the pipeline of a base."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.counts import Counts, settings_of
from tokenmill.counts.sources import as_source, check_keywords
from tokenmill.errors import TokenmillError, require_integer
from tokenmill.execution.options import RunOptions
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.spec.definition import Definition
from tokenmill.spec.presets import DEFAULT_PRESET, PRESETS, preset
from tokenmill.tokenizer.assemble import recipe_for
from tokenmill.tokenizer.bases import load_base, special_tokens
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.tokenizer.training import TrainingOptions, train_tokenizer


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
    """
    with progress.quietly(quiet):
        check_keywords(train, reading)
        vocab_size = require_integer("vocab_size", vocab_size, maximum=MAX_VOCABULARY)
        recipe = Recipe.of(vocab_size, min_frequency, max_token_length)
        specials = special_tokens(special)
        run = RunOptions.of(threads, memory, cluster, work_dir)
        options = TrainingOptions.of(run, split, max_words, output, overwrite)
        source = as_source(corpus, **reading)
        if like is None and isinstance(source, Counts):
            base = _base_of_counts(source)
        else:
            base = load_base(DEFAULT_PRESET if like is None else like)
        base = base.with_specials(specials)
        return train_tokenizer(source, base, recipe_for(base, recipe), options)


def _base_of_counts(counts: Counts) -> Definition:
    """The preset that the counts were made like, with whatever else was cut out of them as its special tokens."""
    counted = settings_of(counts).spec
    for name in PRESETS:
        base = preset(name)
        if base.spec.text_steps() == counted.text_steps() and base.spec.added.keys() <= counted.added.keys():
            progress.note(f"training like {name}, which these counts fit; --like names another base")
            return base.with_specials([token for token in counted.added_tokens if token.content not in base.spec.added])
    raise TokenmillError("these counts were not made like a preset; give the --like that they were made with")
