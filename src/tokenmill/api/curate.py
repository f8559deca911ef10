"""Removes documents by their content. Each function gives views, and its command saves them."""

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, overload

from tokenmill import progress
from tokenmill.dataset.tokens import Tokens, reader_of, with_reader
from tokenmill.errors import UsageError
from tokenmill.execution.resources import RunOptions
from tokenmill.files.folders import Location, folder_at
from tokenmill.store.reader import Documents
from tokenmill.store.saved_view import require_room
from tokenmill.store.view import View
from tokenmill.store.vocabulary import require_one_tokenizer
from tokenmill.types import Json

MIN_NEAR = 0.5  # Below it, signatures of this size would make too many documents candidates.

Source = Tokens | Location
Sources = Mapping[str | None, Documents]  # By name, in order. A lone source has the name None.


@overload
def dedup(source: Source, *, near: float | None = ..., **running: Any) -> Tokens: ...
@overload
def dedup(source: Mapping[str, Source], *, near: float | None = ..., **running: Any) -> dict[str, Tokens]: ...
def dedup(  # type: ignore[misc]
    source: Any,
    *,
    near: float | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
) -> Any:
    """Gives a view without the documents that repeat an earlier one. Its `removed()` says which went, and for which.

    A document goes only after it was compared with one that stays.

    Args:
        source: A `Tokens`, or the path of a store or view. A dict of those gives a dict, and an earlier source wins.
        near: Also removes a document whose token 5-grams have at least this Jaccard similarity, from 0.5 to 1, with
            those of an earlier one. BOS, EOS and what a chat template prints do not count.
        cluster: A Dask scheduler's address or a `distributed.Client`, whose workers compute the signatures.
    """
    from tokenmill.curate.duplicates import remove_duplicates

    if near is not None and (isinstance(near, bool) or not isinstance(near, Real) or not MIN_NEAR <= near <= 1):
        raise UsageError(f"--near must be a Jaccard similarity from {MIN_NEAR} to 1, such as 0.8, not {near!r}")
    options = RunOptions.of(threads, memory, cluster)
    with progress.quietly(quiet):
        return curate(source, lambda sources: remove_duplicates(sources, near and float(near), options))


def curate(source: Any, job: Callable[[Sources], Sequence[View]]) -> Any:
    """Runs a job that gives a view for each source. A `Tokens` or a path gives a `Tokens`, and a dict a dict."""
    given = source if isinstance(source, Mapping) else {None: source}
    if not given or (given is source and not all(isinstance(name, str) for name in given)):
        raise UsageError("a dict of sources needs at least one, and a string for the name of each")
    opened = {name: _open(each) for name, each in given.items()}
    sources = {name: reader_of(tokens) for name, tokens in opened.items()}
    require_one_tokenizer({str(store.folder): store for each in sources.values() for store in each.stores})
    results = {name: with_reader(opened[name], view) for name, view in zip(opened, job(sources), strict=True)}
    return results if given is source else results[None]


def curate_and_save(
    function: Callable[..., Any], stores: list[str], output: str, *, overwrite: bool = False, **options: Any
) -> Json:
    """The command of a function. Several stores give a subfolder each, and their summaries under `sources`."""
    names = [os.path.basename(str(folder_at(os.path.abspath(at) if "://" not in at else at))) for at in stores]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(
            f"two stores are named {repeated[0]!r}, and each needs a subfolder of its name in {output}; "
            "rename one, or give it through a link of another name"
        )
    paths = {name: f"{output.rstrip('/')}/{name}" if stores[1:] else output for name in names}
    for path in paths.values():
        require_room(folder_at(path), overwrite)
    results = (
        function(dict(zip(names, stores, strict=True)), **options)
        if stores[1:]
        else {names[0]: function(stores[0], **options)}
    )
    with progress.quietly(options.get("quiet", False)):
        summaries = {name: results[name].save(path, overwrite=overwrite).summary for name, path in paths.items()}
        for summary in summaries.values():
            documents = progress.format_count(summary["documents"], "document")
            progress.note(f"saved {documents} as a view in {summary['path']}; its removed.parquet lists the others")
    return {"path": str(folder_at(output)), "sources": summaries} if stores[1:] else summaries[names[0]]


def _open(source: Any) -> Tokens:
    if isinstance(source, str | os.PathLike):
        return Tokens.open(source)
    if not isinstance(source, Tokens):
        raise UsageError(f"give a Tokens, the path of a store, or a dict of those, not {type(source).__name__}")
    return source
