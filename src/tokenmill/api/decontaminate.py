"""Removes the documents that hold evaluation items."""

from typing import Any, Unpack

from tokenmill import progress
from tokenmill.api.curate import curate
from tokenmill.corpus.corpus import Reading, as_corpus
from tokenmill.curate.decontaminate import remove_contaminated
from tokenmill.dataset.tokens import Tokens
from tokenmill.errors import UsageError, require_integer
from tokenmill.execution.resources import RunOptions

MAX_NGRAM = 1000


def decontaminate(
    source: Any,
    *,
    against: Any,
    ngram: int = 13,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Any:
    """A view of `source` without the documents that share a run of `ngram` words with an item of `against`.

    `source` is a `Tokens` or the path of a store; a dict of those gives a dict. `against` is any corpus, read with the
    options of `Corpus`, and each of its documents is an item. Case, accents, punctuation and spacing do not count. A
    shorter item counts when it occurs whole, down to 5 words. A run that 10 or more items share removes nothing.

    `removed()` of the result gives each removal's item, and `summary["evaluations"]` the items found in each file, and
    those that could not be looked for.
    """
    ngram, options = require_integer("--ngram", ngram, maximum=MAX_NGRAM), RunOptions.of(threads, memory, cluster)
    if reading.get("keep"):
        raise UsageError("no column of the evaluation items is stored, so leave out --keep")
    if isinstance(against, Tokens):
        raise UsageError("the evaluation items must be text, not a Tokens; give their corpus, or export them as jsonl")
    with progress.quietly(quiet):
        corpus = as_corpus(against, **reading)
        return curate(source, lambda sources: remove_contaminated(list(sources.values()), corpus, ngram, options))
