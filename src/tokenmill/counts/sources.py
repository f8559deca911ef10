"""What a job was given to read: text, or saved counts."""

import inspect
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, Unpack

from tokenmill.corpus.arguments import arguments_of
from tokenmill.corpus.corpus import Corpus, Reading, as_corpus, files_of, sources_of
from tokenmill.counts.counts import Counts
from tokenmill.counts.parquet import is_counts_file
from tokenmill.errors import TokenmillError, UsageError

Sources = Mapping[str, Corpus | Counts]  # By their names.


def check_keywords(job: Callable[..., object], reading: Mapping[str, object]) -> None:
    """Fails if what a public function took for `**reading` is no option at all, and lists those that it has."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        own = [name for name, given in inspect.signature(job).parameters.items() if given.kind is given.KEYWORD_ONLY]
        known = [*own, *Reading.__annotations__]
        guess = "".join(f"did you mean {name!r}? " for name in get_close_matches(unknown[0], known, 1))
        raise UsageError(f"{job.__name__} has no option {unknown[0]!r}; {guess}its options are {', '.join(known)}")
    if reading.get("keep") and job.__name__ != "tokenize":
        raise UsageError(f"{job.__name__} stores no documents, so --keep does not apply; --where needs none")


def as_sources(corpus: Any, *, apart: bool = False, **reading: Unpack[Reading]) -> Sources:
    """What to train on: all as one source, or with each of a corpus's arguments or a list's `Counts` `apart`."""
    if isinstance(corpus, list | tuple) and corpus and all(isinstance(item, Counts) for item in corpus):
        if apart:
            return {f"counts {number}": counts for number, counts in enumerate(corpus, 1)}
        corpus = sum(corpus)
    if not apart or isinstance(corpus, Counts):
        return {"the corpus": _open_source(corpus, **reading)}
    return {name: _open_source(argument) for name, argument in arguments_of(corpus, **reading)}


def _open_source(corpus: Any, **reading: Unpack[Reading]) -> Corpus | Counts:
    """Counts files, given one or several, are added up."""
    text = None if isinstance(corpus, Counts) else as_corpus(corpus, **reading)
    if text and not _holds_counts(text):
        return text
    if reading.get("where") or (text and any(source.options.where for source in sources_of(text))):
        raise UsageError("counts have no rows, so --where does not apply; give it when you count the text")
    first, *others = (Counts.load(file.path) for file in files_of(text)) if text else [corpus]
    return sum(others, first)


def as_text(corpus: Any, **reading: Unpack[Reading]) -> Corpus:
    """A counts file is Parquet with one string column, so it would pass for a corpus."""
    if isinstance(corpus, Counts) or _holds_counts(text := as_corpus(corpus, **reading)):
        given = "this" if isinstance(corpus, Counts) else files_of(text)[0].name
        raise TokenmillError(f"{given} holds counts, and this job needs text; give the corpus itself")
    return text


def _holds_counts(corpus: Corpus) -> bool:
    return any(map(is_counts_file, files_of(corpus)[:1]))
