"""Shrinks a tokenizer to the tokens that a corpus needs most."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.sources import as_sources, check_keywords
from tokenmill.counts.weights import Weighting
from tokenmill.errors import require_integer
from tokenmill.execution.options import RunOptions
from tokenmill.models.algorithms import MAX_VOCABULARY
from tokenmill.tokenizer.tokenizer import Tokenizer, definition_of
from tokenmill.training.prune import prune_tokenizer
from tokenmill.training.selection import load_old_tokenizer
from tokenmill.training.train import TrainingOptions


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
        return prune_tokenizer(sources, definition_of(old).as_base(), vocab_size, options)
