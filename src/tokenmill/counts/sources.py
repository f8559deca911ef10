"""What a job was given to read: text, or saved counts."""

from typing import Any, Unpack

from tokenmill.corpus.corpus import Corpus, Reading, as_corpus, files_of
from tokenmill.counts.counts import Counts
from tokenmill.counts.parquet import is_counts_file
from tokenmill.errors import TokenmillError


def as_source(corpus: Any, **reading: Unpack[Reading]) -> Corpus | Counts:
    """What to train on. Counts files, given one or several, are added up."""
    if isinstance(corpus, Counts):
        return corpus
    text = as_corpus(corpus, **reading)
    if _holds_counts(text):
        first, *others = (Counts.load(file.path) for file in files_of(text))
        return sum(others, first)
    return text


def as_text(corpus: Any, **reading: Unpack[Reading]) -> Corpus:
    """A counts file is Parquet with one string column, so it would pass for a corpus."""
    if isinstance(corpus, Counts) or _holds_counts(text := as_corpus(corpus, **reading)):
        given = "this" if isinstance(corpus, Counts) else files_of(text)[0].name
        raise TokenmillError(f"{given} holds counts, and this job needs text; give the corpus itself")
    return text


def _holds_counts(corpus: Corpus) -> bool:
    return any(not file.is_pipe and is_counts_file(file.path) for file in files_of(corpus)[:1])
