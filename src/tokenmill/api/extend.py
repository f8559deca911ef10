"""Adds tokens for a new language or domain to an existing tokenizer."""

import os
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.sources import as_source
from tokenmill.errors import require_integer
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.tokenizer.bases import with_named_tokens
from tokenmill.tokenizer.extension import extensible
from tokenmill.tokenizer.making import TrainingOptions, make, optional_integer
from tokenmill.tokenizer.tokenizer import Tokenizer, base_of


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
        min_frequency = require_integer("min_frequency", min_frequency, minimum=0)
        max_token_length = optional_integer("max_token_length", max_token_length)
        plan = TrainingOptions.of(split, max_words, work_dir, threads, memory, cluster, output, overwrite)
        source = as_source(corpus, **reading)
        base = extensible(with_named_tokens(base_of(Tokenizer.load(tokenizer))))
        recipe = Recipe(
            len(base.spec["model"]["vocab"]) + add,
            reserved=tuple(token["content"] for token in base.spec["added_tokens"]),
            min_frequency=min_frequency,
            max_token_length=max_token_length,
        )
        return make(source, base, recipe, plan, add=add)
