"""The command `search`. Python has `Tokens.search`."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

from tokenmill import progress
from tokenmill.curate.search import find_phrase
from tokenmill.dataset.blocks import MARGIN
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.execution.resources import RunOptions
from tokenmill.progress import format_count, printable
from tokenmill.types import Json


def search(
    stores: list[str],
    phrase: str,
    *,
    ignore_case: bool = False,
    limit: int | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
) -> Json:
    """Each of the `hits` has the columns of `Tokens.search`, and its document's `file` and `row`."""
    options = RunOptions.of(threads, memory, cluster)
    with progress.quietly(quiet):
        reader = reader_of(Tokens.open(*stores))
        found, length = find_phrase(reader, phrase, ignore_case, limit, options)
        locate = cache(lambda document: dict(islice(reader.origin(document).items(), 2)))  # Its file and row.
        hits = [
            {"document": at, "start": start, "stop": start + length, "context": text.decode(errors="replace")}
            | locate(at)
            for at, start, text in zip(found.documents.tolist(), found.starts.tolist(), found.contexts, strict=True)
        ]
        documents = len({hit["document"] for hit in hits})
        progress.note(
            f"found {format_count(len(hits), 'hit')} in {documents:,} of {format_count(reader.documents, 'document')}"
            + ", and stopped there, at the --limit" * (len(hits) == limit)
        )
    return {"path": reader.name, "phrase": phrase, "documents": documents, "hits": hits}


def render_hits(summary: Json) -> Iterator[str]:
    """Lines for a terminal. The corpus's line ends and control characters are spelled as escapes."""
    for hit in summary["hits"]:
        source = "text with no recorded file" if hit["file"] is None else printable(hit["file"])
        yield f"document {hit['document']}, characters {hit['start']} to {hit['stop']}: row {hit['row']} of {source}"
        yield MARGIN + printable(hit["context"])
