"""The corpus: where the text is, and how to read it."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Unpack

from tokenmill import progress
from tokenmill.corpus.checking import check_fields, find_columns, rejected_all
from tokenmill.corpus.files import File
from tokenmill.corpus.listing import LeftOut, absolute, list_files, remark_on_splits
from tokenmill.corpus.objects import source_of
from tokenmill.corpus.options import CONVERSATION_COLUMNS, Converter, ReadOptions
from tokenmill.corpus.options import Reading as Reading
from tokenmill.corpus.readers.iterables import Items
from tokenmill.corpus.sources import Files, Source
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import SHARD_BYTES
from tokenmill.files.remote import shown
from tokenmill.progress import list_names
from tokenmill.text.batch import Shard
from tokenmill.text.statistics import Statistics

RESERVED_NAMES = ("n_tokens", "source_file", "source_row", "file", "row", "document", "start", "stop")
MAX_SHARDS = 32_768  # Shards grow to keep about within this, unless files that cannot be cut or joined add to them.


@dataclass(frozen=True)
class _Location:
    """A path, glob or URL. Each job lists it anew, to see the files as they are then."""

    name: str
    options: ReadOptions
    drained: set[str] = field(default_factory=set)  # The pipes there that have been read.


class _NoText(NamedTuple):
    name: str
    options: ReadOptions
    error: TokenmillError


class Corpus:
    """Text to read: files, folders, globs, URLs, `-` for standard input, datasets, tables or iterables, in this order.

    Args:
        column: The field of each row that holds the text; `a.b` reaches inside `a`, and `a[]` makes a document of each
            value in the list `a`. The values of several columns are joined by a blank line. By default it is `text` or
            `content`, or the only string column.
        documents: What one document of a plain text file is: the `"file"` (the default) or a `"line"`.
        separator: Text that stands between the documents of a plain text file.
        encoding: That of files without a byte order mark, if it is not UTF-8.
        on_error: Whether to `"fail"` at a bad row, to `"skip"` and count it, or to `"replace"` invalid characters.
        no_header: Whether the first row of CSV or TSV is data. Columns then go by their numbers, from `"1"`.
        quotes: Whether quotes in CSV or TSV enclose fields (`"csv"`) or are ordinary text (`"none"`).
        keep: The columns that `tokenize` stores beside the ids.
        where: A condition in SQL on the columns. Only the rows that meet it are read.
    """

    def __init__(
        self,
        *sources: Any,
        column: str | Sequence[str] | None = None,
        documents: str | None = None,
        separator: str | None = None,
        encoding: str | None = None,
        on_error: str = "fail",
        no_header: bool = False,
        quotes: str | None = None,
        keep: str | Sequence[str] | None = None,
        where: str | None = None,
    ) -> None:
        options = ReadOptions(column, documents, separator, encoding, on_error, no_header, quotes, keep)
        options = _with_condition(options, where, sources)
        if taken := [name for name in options.keep or () if name.lower() in RESERVED_NAMES]:
            raise UsageError(
                f"tokenmill gives each document a {taken[0].lower()!r} of its own, so a column named {taken[0]!r} "
                "cannot be kept; rename it, or leave it out of --keep"
            )
        if not sources:
            raise UsageError("a corpus needs at least one source: a path, a URL, a dataset or an iterable of strings")
        self._inputs = [given for source in sources for given in _inputs_in(source, options)]

    def __repr__(self) -> str:
        names = (repr(shown(given.name)) if isinstance(given, _Location) else given.name for given, _ in self._inputs)
        return f"Corpus({', '.join(names)})"


def _inputs_in(thing: Any, options: ReadOptions) -> Iterator[tuple[Any, Any]]:
    """Each location or source in `thing`, with the Python object and the options that it was made of, if any."""
    if isinstance(thing, Corpus):
        for source, made_of in thing._inputs:
            own = made_of[1] if made_of else source.options
            if (merged := _merge(own, options)) != own:
                made_of = made_of and (made_of[0], merged)
                source = _source_or_rows(*made_of) if made_of else replace(source, options=merged)
            yield source, made_of
    elif isinstance(thing, str | os.PathLike):
        yield _Location(absolute(os.fsdecode(thing)), options), None
    elif isinstance(thing, list | tuple) and thing and all(isinstance(item, os.PathLike | Corpus) for item in thing):
        yield from (given for item in thing for given in _inputs_in(item, options))
    else:
        yield _source_or_rows(thing, options), (thing, options)


def _with_condition(options: ReadOptions, where: str | None, things: Sequence[Any]) -> ReadOptions:
    """Adds `where` to the options. If it is bad SQL, the error lists the columns of the first of the `things`."""
    try:
        return replace(options, where=where)
    except UsageError as error:
        columns: Sequence[str] = ()
        with suppress(TokenmillError, IndexError):
            corpus = Corpus([])
            corpus._inputs = list(_inputs_in(things[0], replace(options, where="true")))[:1]
            columns = _list_columns(sources_of(corpus)[0])
        raise UsageError(error.args[0] + f"; the columns are {list_names(columns)}" * bool(columns)) from None


def _merge(inner: ReadOptions, outer: ReadOptions) -> ReadOptions:
    """Options that are not at their defaults replace those of an inner corpus. Of two conditions, both must hold."""
    chosen = outer.chosen
    if inner.where and outer.where not in (None, inner.where):
        conditions = (f"({where}\n)" if "--" in where else f"({where})" for where in (inner.where, chosen["where"]))
        chosen["where"] = " AND ".join(conditions)  # The line end closes a comment.
    return replace(inner, **chosen, convert=outer.convert or inner.convert)


def _source_or_rows(thing: Any, options: ReadOptions) -> Any:
    """A table of conversations has no column of text, which is a fault only if the job turns out to want one."""
    try:
        return source_of(thing, options)
    except TokenmillError as error:
        names = getattr(thing, "column_names", None) or list(getattr(thing, "columns", ()))
        if options.convert or set(map(str, names)).isdisjoint(CONVERSATION_COLUMNS):
            raise
        return _NoText(f"the {type(thing).__name__}", options, error)


def as_rows(source: Any, convert: Converter, **reading: Unpack[Reading]) -> Corpus:
    """The corpus of a job that reads whole rows, and makes a document of each with `convert`."""
    where = reading.pop("where", None)
    corpus, options = as_corpus([], **reading), ReadOptions(**reading, convert=convert)
    corpus._inputs = list(_inputs_in(source, _with_condition(options, where, [source])))
    return as_corpus(corpus)


def keeping(corpus: Corpus, column: str) -> Corpus:
    """The same corpus with one kept column, for a job that stores nothing, so that any name will do."""
    other = copy(corpus)
    other._inputs = list(_inputs_in(corpus, ReadOptions(keep=[column])))
    return other


def as_corpus(source: Any, **reading: Unpack[Reading]) -> Corpus:
    """A job's corpus, with its files listed."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        known = ", ".join(Reading.__annotations__)
        raise UsageError(f"there is no option {unknown[0]!r}; those for reading are {known}")
    corpus = Corpus(source, **reading)
    inputs, corpus._inputs, last = corpus._inputs, [], None
    for given, made_of in inputs:
        if isinstance(given, _NoText):
            raise TokenmillError(f"{given.error}; or, for conversations, tokenize with --chat")
        if not isinstance(given, _Location):
            corpus._inputs.append((given, made_of))
            last = None
        else:
            if not (last and last.options == given.options):  # Neighbours share shards.
                corpus._inputs.append((last := Files([], given.options, given.drained, LeftOut()), None))
            last.files.extend(list_files(given.name, given.options, last.left_out))
    if sum(isinstance(given, _Location) for given, _ in inputs) > 1:
        for files in (source for source, _ in corpus._inputs if isinstance(source, Files)):
            remark_on_splits(files.files, files.left_out)
    return corpus


def sources_of(corpus: Corpus) -> list[Source]:
    return [source for source, _ in as_corpus(corpus)._inputs]


def shards_of(
    corpus: Corpus, shard_bytes: int = SHARD_BYTES, max_shards: int = MAX_SHARDS, *, memory: int | None = None
) -> list[Shard]:
    """The corpus in order, as shards. Call it before starting threads: a DataLoader forks its workers here."""
    every = shards_by_source(sources_of(corpus), shard_bytes, max_shards, memory=memory)
    return [shard for some in every for shard in some]


def shards_by_source(
    sources: list[Source],
    shard_bytes: int,
    max_shards: int = MAX_SHARDS,
    *,
    memory: int | None = None,
    check: bool = True,
) -> list[Sequence[Shard]]:
    """With `check`, it looks for the columns that `keep` and `where` name, within a budget of `memory` bytes."""
    shard_bytes = max(shard_bytes, sum(source.size or 0 for source in sources) // max_shards)
    every = [source.shards(shard_bytes) for source in sources]
    return check_shards(sources, every, memory) if check else every


def check_shards(sources: Sequence[Source], every: list[Sequence[Shard]], memory: int | None) -> list[Sequence[Shard]]:
    """Takes and gives the shards of each source. Some that can be read only once are checked as they are read."""
    groups = defaultdict[ReadOptions, list[Shard]](list)
    for source, shards in zip(sources, every, strict=True):
        if source.options.selects:
            groups[ReadOptions(keep=source.options.keep, where=source.options.where)] += shards
    checked = {
        old: new for options, shards in groups.items() for old, new in check_fields(shards, options, memory).items()
    }
    return [[checked.get(shard, shard) for shard in shards] for shards in every] if checked else every


def require_passed(sources: Sequence[Source], read: Statistics) -> None:
    """Fails if `where` rejected all that a job has `read`, which in a large corpus is not known before."""
    if read.filtered and read.documents == read.skipped:
        source = next(source for source in sources if source.options.where)
        raise rejected_all(source.options, _list_columns(source))


def _list_columns(source: Source) -> Sequence[str]:
    """For a message. Nothing is used up."""
    if isinstance(source, Items) and not source.is_stored:
        return ()
    with progress.quietly(True):
        shards = (source.singles()[0] if isinstance(source, Files) else source).shards(SHARD_BYTES)
        return find_columns(shards[0]) if shards else ()


def files_of(corpus: Corpus) -> list[File]:
    return [file for source in sources_of(corpus) if isinstance(source, Files) for file in source.files]


def fingerprint_of(corpus: Corpus, name: str | None = None) -> str | None:
    """Changes when the content or the reading options do. None if that cannot be known without using the corpus up.

    A `name` stands in for what cannot be known. It never hides a change that can be seen.
    """
    sources = sources_of(corpus)
    with progress.phase("identifying the corpus"):
        return fingerprint_in(sources, [source.identity() for source in sources], name)


def fingerprint_in(sources: list[Source], identities: list[object], name: str | None) -> str | None:
    """`fingerprint_of`, for a caller that has each source's identity already."""
    if name is None and None in identities:
        return None
    options = [source.options.chosen for source in sources]
    return hashlib.sha256(json.dumps([name, identities, options], sort_keys=True).encode()).hexdigest()


def parts_of(corpus: Corpus) -> list[tuple[str, Corpus]]:
    """A corpus for each file or other source, under a name that tells it from the others."""
    parts = []
    for source, made_of in as_corpus(corpus)._inputs:
        parts += [(single, made_of) for single in (source.singles() if isinstance(source, Files) else [source])]
    shared = os.path.commonprefix([source.name for source, _ in parts if isinstance(source, Files)])  # noqa: RUF071
    folder = shared[: max(shared.rfind("/"), shared.rfind(os.sep)) + 1]
    named: dict[str, Corpus] = {}
    for number, part in enumerate(parts, 1):
        name, single = part[0].name.removeprefix(folder), copy(corpus)
        single._inputs = [part]
        named[f"{name} ({number})" if name in named else name] = single
    return list(named.items())


def arguments_of(source: Any, **reading: Unpack[Reading]) -> list[tuple[str, Corpus]]:
    """A corpus for each, under a name that tells it from the others. Locations lose the folder that they share."""
    whole = Corpus(source, **reading)
    places = [shown(given.name).rstrip("/") for given, _ in whole._inputs if isinstance(given, _Location)]
    shared = os.path.commonprefix(places)  # noqa: RUF071
    folder = shared[: max(shared.rfind("/"), shared.rfind(os.sep)) + 1]
    named: dict[str, Corpus] = {}
    for number, (given, made_of) in enumerate(whole._inputs, 1):
        name = places.pop(0).removeprefix(folder) if isinstance(given, _Location) else given.name
        named[f"{name} ({number})" if name in named else name] = single = copy(whole)
        single._inputs = [(given, made_of)]
    return list(named.items())
