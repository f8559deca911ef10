"""Shows which of several tokenizers suits a corpus best."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.comparison.measure import Comparison
from tokenmill.comparison.page import SIGNATURE, render_page
from tokenmill.corpus.corpus import Reading, parts_of, shards_of
from tokenmill.counts.sources import as_text
from tokenmill.errors import TokenmillError, UsageError, local_path
from tokenmill.execution.resources import Resources
from tokenmill.storage.files import write_file, writing
from tokenmill.tokenizer.folder import check_writable
from tokenmill.tokenizer.tokenizer import Tokenizer, spec_of
from tokenmill.types import Json


def compare(
    *tokenizers: Any,
    on: Any,
    html: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Json:
    """Measures tokenizers on the corpus `on`, against the first of them. Returns the figures, ready for JSON.

    Give the tokenizers one by one, as a list, or as a mapping from names to show. With `html`, it also writes a page
    with charts and sample passages coloured by token.
    """
    with progress.quietly(quiet):
        named = _named(tokenizers)
        resources = Resources.of(threads, memory)
        page = None if html is None else _checked_page(local_path("html", html), overwrite)
        corpus = as_text(on, **reading)
        sources = [(name, shards_of(part)) for name, part in parts_of(corpus)]
        loaded = [(name, Tokenizer.load(source)) for name, source in named]
        comparison = Comparison(loaded, resources)
        summary = comparison.run(sources)
        total = summary["total"]
        if not total["bytes"]:
            raise TokenmillError("the corpus has no text to compare on; check its files, and --column")
        if page:
            with progress.phase("drawing the page"):
                specs = [spec_of(tokenizer) for _, tokenizer in loaded]
                write_file(page, render_page(summary, specs, comparison.passages).encode())
        skipped = f", skipping {total['skipped']:,} bad rows" if total["skipped"] else ""
        progress.note(f"compared on {progress.format_size(total['bytes'])}{skipped}{f'; see {page}' if page else ''}")
        return summary


def _named(tokenizers: Any) -> list[tuple[str, Any]]:
    if len(tokenizers) == 1 and isinstance(tokenizers[0], list | tuple | Mapping):
        tokenizers = tokenizers[0]
    if not tokenizers:
        raise UsageError("compare needs at least one tokenizer")
    if isinstance(tokenizers, Mapping):
        return [(str(name), source) for name, source in tokenizers.items()]
    return [
        (os.fspath(source) if isinstance(source, str | os.PathLike) else f"tokenizer {number}", source)
        for number, source in enumerate(tokenizers, 1)
    ]


def _checked_page(path: Path, overwrite: bool) -> Path:
    """Fails now, and not after the work, unless the page can be written."""
    with writing(path):
        if path.exists():
            with path.open("rb") as file:
                if file.read(len(SIGNATURE)) != SIGNATURE.encode():
                    raise TokenmillError(f"{path} is not a page that tokenmill wrote, so it stays; choose another name")
            if not overwrite:
                raise TokenmillError(f"{path} already exists; choose another name, or pass --overwrite")
        path.parent.mkdir(parents=True, exist_ok=True)
    check_writable(path.parent)
    return path
