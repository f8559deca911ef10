"""The corpus: where the text is, and how to read it."""

import hashlib
import json
import os
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.files import File
from tokenmill.corpus.listing import absolute, list_files
from tokenmill.corpus.objects import source_of
from tokenmill.corpus.options import Options
from tokenmill.corpus.options import Reading as Reading
from tokenmill.corpus.sources import Files, Source
from tokenmill.errors import UsageError
from tokenmill.text.batch import Shard

SHARD_BYTES = 128 << 20  # Of source. Tests shrink it.
MAX_SHARDS = 32_768  # Shards grow to keep about within this, unless files that cannot be cut or joined add to them.


@dataclass(frozen=True)
class _Given:
    """A location or a Python object, as the user gave it."""

    thing: Any
    options: Options
    source: Source | None  # A location has none until it is listed.


class Corpus:
    """Text to read: files, folders, globs, URLs, `-` for standard input, datasets, tables or iterables, in this order.

    Args:
        column: The field of each row that holds the text; `a.b` reaches inside `a`. By default it is `text` or
            `content`, or the only string column.
        documents: What one document of a plain text file is: the `"file"` (the default) or a `"line"`.
        separator: Text that stands between the documents of a plain text file.
        encoding: That of files without a byte order mark, if it is not UTF-8.
        on_error: Whether to `"fail"` at a bad row, or to `"skip"` and count it.
    """

    def __init__(
        self,
        *sources: Any,
        column: str | None = None,
        documents: str | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        on_error: str = "fail",
    ) -> None:
        options = Options(column, documents, separator, encoding, on_error)
        if not sources:
            raise UsageError("a corpus needs at least one source: a path, a URL, a dataset or an iterable of strings")
        self._given = [given for source in sources for given in _unpack(source, options)]
        self._drained: set[str] = set()
        # Only the copy that a job makes has these, so that each job sees the files as they are then.
        self._sources: list[Source] | None = None
        self._notices: list[str] = []

    def __repr__(self) -> str:
        names = (given.source.name if given.source else repr(given.thing) for given in self._given)
        return f"Corpus({', '.join(names)})"


def _unpack(thing: Any, options: Options) -> list[_Given]:
    if isinstance(thing, Corpus):
        return [_overridden(given, options) for given in thing._given]
    if isinstance(thing, str | os.PathLike):
        return [_Given(absolute(os.fsdecode(thing)), options, None)]
    if isinstance(thing, list | tuple) and thing and all(isinstance(item, os.PathLike | Corpus) for item in thing):
        return [given for item in thing for given in _unpack(item, options)]
    return [_Given(thing, options, source_of(thing, options))]


def _overridden(given: _Given, options: Options) -> _Given:
    """Options that are not at their defaults replace those of an inner corpus."""
    merged = replace(given.options, **options.chosen)
    return (
        given
        if merged == given.options
        else _Given(given.thing, merged, given.source and source_of(given.thing, merged))
    )


def as_corpus(source: Any, **reading: Unpack[Reading]) -> Corpus:
    """A job's corpus, with its files listed."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        known = ", ".join(Reading.__annotations__)
        raise UsageError(f"there is no option {unknown[0]!r}; those for reading are {known}")
    corpus = Corpus(source, **reading)
    if isinstance(source, Corpus):
        if source._sources is not None and all(a is b for a, b in zip(source._given, corpus._given, strict=True)):
            return source
        corpus._drained = source._drained
    sources: list[Source] = []
    for given in corpus._given:
        if given.source:
            sources.append(given.source)
            continue
        listing = list_files(given.thing)
        corpus._notices += listing.notices
        if sources and isinstance(sources[-1], Files) and sources[-1].options == given.options:
            sources[-1].files.extend(listing.files)
        else:
            sources.append(Files(listing.files, given.options, corpus._drained))
    corpus._sources = sources
    return corpus


def _sources_of(corpus: Corpus) -> list[Source]:
    listed = as_corpus(corpus)
    while listed._notices:
        progress.note(listed._notices.pop(0))
    return listed._sources or []


def shards_of(corpus: Corpus, shard_bytes: int | None = None) -> list[Shard]:
    """Call it before starting threads: a DataLoader forks its workers here."""
    sources = _sources_of(corpus)
    shard_bytes = max(shard_bytes or SHARD_BYTES, sum(source.size or 0 for source in sources) // MAX_SHARDS)
    return [shard for source in sources for shard in source.shards(shard_bytes)]


def files_of(corpus: Corpus) -> list[File]:
    return [file for source in as_corpus(corpus)._sources or [] if isinstance(source, Files) for file in source.files]


def fingerprint_of(corpus: Corpus, name: str | None = None) -> str | None:
    """Changes when the content or the reading options do. None if that cannot be known without using the corpus up.

    A `name` stands in for what cannot be known. It never hides a change that can be seen.
    """
    listed = as_corpus(corpus)
    with progress.phase("identifying the corpus"):
        identities = [source.identity() for source in listed._sources or []]
    if name is None and None in identities:
        return None
    options = [source.options.chosen for source in listed._sources or []]
    return hashlib.sha256(json.dumps([name, identities, options], sort_keys=True).encode()).hexdigest()


def parts_of(corpus: Corpus) -> list[tuple[str, Corpus]]:
    """A corpus for each file or other source, under a name that tells it from the others."""
    corpus = as_corpus(corpus)
    parts: list[tuple[_Given, Source]] = []
    for source in _sources_of(corpus):
        if isinstance(source, Files):
            parts += [(_Given(file.path, source.options, None), replace(source, files=[file])) for file in source.files]
        else:
            parts += [(next(given for given in corpus._given if given.source is source), source)]
    paths = [source.name for given, source in parts if given.source is None]
    folder = paths[0] if paths else ""
    while folder and not (folder.endswith(("/", os.sep)) and all(path.startswith(folder) for path in paths)):
        folder = folder[:-1]
    named: dict[str, Corpus] = {}
    for number, (given, source) in enumerate(parts, 1):
        name, single = source.name.removeprefix(folder), copy(corpus)
        single._given, single._sources = [given], [source]
        named[f"{name} ({number})" if name in named else name] = single
    return list(named.items())
