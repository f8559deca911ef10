"""Adds tokens for a new language or domain to an existing tokenizer."""

import os
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.sources import as_source, check_keywords
from tokenmill.errors import require_integer
from tokenmill.execution.options import RunOptions
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.tokenizer.assemble import extensible
from tokenmill.tokenizer.tokenizer import Tokenizer, definition_of
from tokenmill.tokenizer.training import TrainingOptions, train_tokenizer


def extend(
    corpus: Any,
    tokenizer: Any,
    *,
    add: int,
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
    """A copy of `tokenizer` with `add` more tokens, learned from `corpus`. Every old token keeps its id.

    Its saved folder lists each new token's old-token pieces in new_tokens.json. The other options are those of `train`.
    """
    with progress.quietly(quiet):
        add = require_integer("add", add, maximum=MAX_VOCABULARY)
        check_keywords(extend, reading)
        recipe = Recipe.of(add, min_frequency, max_token_length)
        run = RunOptions.of(threads, memory, cluster, work_dir)
        options = TrainingOptions.of(run, split, max_words, output, overwrite)
        source = as_source(corpus, **reading)
        base = extensible(definition_of(Tokenizer.load(tokenizer)).as_base(), add)
        recipe = replace(recipe, vocab_size=len(base.spec.model.vocab) + add, reserved=tuple(base.spec.added))
        return train_tokenizer(source, base, recipe, replace(options, extending=True))
