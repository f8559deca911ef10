"""Adds tokens for a new language or domain to an existing tokenizer."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.sources import as_sources, check_keywords
from tokenmill.counts.weights import Weighting
from tokenmill.errors import UsageError, require_integer
from tokenmill.execution.options import RunOptions
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.tokenizer.assemble import extensible, with_new_specials
from tokenmill.tokenizer.bases import special_tokens
from tokenmill.tokenizer.tokenizer import Tokenizer, definition_of
from tokenmill.tokenizer.training import TrainingOptions, train_tokenizer


def extend(
    corpus: Any,
    tokenizer: Any,
    *,
    add: int,
    special: Iterable[str] = (),
    split: str | None = None,
    min_frequency: int = 0,
    max_token_length: int | None = None,
    max_words: int | None = None,
    weights: Sequence[float] | None = None,
    alpha: float | None = None,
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

    New `special` tokens are among the `add`, and get the first new ids. The saved folder lists each new token's
    old-token pieces in new_tokens.json. The other options are those of `train`.
    """
    with progress.quietly(quiet):
        add = require_integer("add", add, maximum=MAX_VOCABULARY)
        check_keywords(extend, reading)
        recipe = Recipe.of(add, min_frequency, max_token_length)
        run = RunOptions.of(threads, memory, cluster, work_dir)
        options = TrainingOptions.of(run, split, max_words, output, overwrite)
        given, weighting = special_tokens(special), Weighting.of(weights, alpha)
        sources = as_sources(corpus, apart=bool(weighting), **reading)
        old = extensible(definition_of(Tokenizer.load(tokenizer)).as_base(), add)
        base = with_new_specials(old, given) if given else old
        if (taken := base.spec.id_count - old.spec.id_count) > add:
            raise UsageError(f"the {taken} new special tokens count towards --add; raise that to at least {taken}")
        recipe = replace(recipe, vocab_size=len(old.spec.model.vocab) + add, reserved=tuple(base.spec.added))
        late = frozenset(token.content for token in given)
        return train_tokenizer(
            sources, base, recipe, replace(options, extends=old, weighting=weighting, late_tokens=late)
        )
