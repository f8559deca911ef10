"""Adapts a tokenizer to a corpus: `extend` adds tokens for it, and `prune` keeps those that it needs most."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.counts import as_sources, check_keywords
from tokenmill.counts.weights import Weighting
from tokenmill.errors import UsageError, require_integer
from tokenmill.execution.resources import RunOptions
from tokenmill.models.algorithms import MAX_VOCABULARY, Recipe
from tokenmill.spec.definition import Definition
from tokenmill.spec.spec import AddedToken
from tokenmill.tokenizer.check import check
from tokenmill.tokenizer.tokenizer import Tokenizer, get_definition
from tokenmill.training.base import add_specials, assemble, make_extensible, parse_special_tokens
from tokenmill.training.prune import prune_tokenizer
from tokenmill.training.selection import load_old_tokenizer
from tokenmill.training.train import TrainingOptions, train_tokenizer


def prune(
    corpus: Any,
    tokenizer: Any,
    *,
    vocab_size: int,
    split: str | None = None,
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
    """A copy of `tokenizer` with the `vocab_size` tokens that `corpus` needs most, renumbered in their old order.

    Added tokens and bytes always stay. The saved folder lists the old ids in old_ids.json, and `transplant` refits a
    model to the result. The other options are those of `train`.
    """
    with progress.quietly(quiet):
        check_keywords(prune, reading)
        vocab_size = require_integer("vocab_size", vocab_size, maximum=MAX_VOCABULARY)
        run, weighting = RunOptions.of(threads, memory, cluster, work_dir), Weighting.of(weights, alpha)
        options = TrainingOptions.of(run, split, max_words, output, overwrite)
        sources = as_sources(corpus, apart=bool(weighting), **reading)
        old, resources = load_old_tokenizer(tokenizer, run.resources)
        options = replace(options, run=replace(run, resources=resources), weighting=weighting)
        return prune_tokenizer(sources, get_definition(old).as_base(), vocab_size, options)


def extend(
    corpus: Any,
    tokenizer: Any,
    *,
    add: int | None = None,
    special: Iterable[str] = (),
    chat_template: str | os.PathLike[str] | None = None,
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

    `chat_template`, a template's text or a path, takes the place of the tokenizer's own. With None for `corpus`,
    nothing is learned: the copy gets only that and the `special` tokens, which makes a base model's ready for chat.
    """
    with progress.quietly(quiet):
        check_keywords(extend, reading)
        run = RunOptions.of(threads, memory, cluster, work_dir)
        options = TrainingOptions.of(run, split, max_words, output, overwrite)
        given, weighting = parse_special_tokens(special), Weighting.of(weights, alpha)
        if corpus is None:
            learning = add, split, min_frequency or None, max_token_length, max_words, weights, alpha, *reading.values()
            if any(option is not None for option in learning) or not (given or chat_template):
                raise UsageError("give a corpus to learn --add tokens from, or only --special and --chat-template")
            loaded, _ = load_old_tokenizer(tokenizer, run.resources)
            return _finish_without_learning(*_prepare(loaded, len(given), given, chat_template), options)
        if add is None:
            raise UsageError("give --add, the number of tokens to learn from the corpus")
        add = require_integer("add", add, maximum=MAX_VOCABULARY)
        recipe = Recipe.of(add, min_frequency, max_token_length)
        sources = as_sources(corpus, apart=bool(weighting), **reading)
        loaded, resources = load_old_tokenizer(tokenizer, run.resources)
        options = replace(options, run=replace(run, resources=resources))
        old, base = _prepare(loaded, add, given, chat_template)
        if (taken := base.spec.id_count - old.spec.id_count) > add:
            raise UsageError(f"the {taken} new special tokens count towards --add; raise that to at least {taken}")
        recipe = replace(recipe, vocab_size=len(old.spec.model.vocab) + add, reserved=tuple(base.spec.added))
        late = frozenset(token.content for token in given)
        return train_tokenizer(
            sources, base, recipe, replace(options, extends=old, weighting=weighting, late_tokens=late)
        )


def _prepare(
    tokenizer: Tokenizer, add: int, specials: list[AddedToken], template: object
) -> tuple[Definition, Definition]:
    """Gives the old tokenizer, and the same with its new special tokens and chat template."""
    old = make_extensible(get_definition(tokenizer).as_base(), add)
    base = add_specials(old, specials) if specials else old
    if template is not None:
        from tokenmill.chat.options import adopt_template

        base = replace(base, config=adopt_template(base.spec, base.config, template))
    return old, base


def _finish_without_learning(old: Definition, base: Definition, options: TrainingOptions) -> Tokenizer:
    made = assemble(base, base.spec.model, {}, old)
    check(made, [])
    tokenizer = Tokenizer(made)
    if options.output:
        tokenizer.save(options.output, overwrite=options.overwrite)
    added, saved = progress.format_count(len(made.new_tokens), "token"), f", saved in {options.output}"
    progress.note(f"added {added}, giving a tokenizer of {tokenizer.vocab_size:,}{saved if options.output else ''}")
    return tokenizer
