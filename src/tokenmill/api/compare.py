"""Shows which of several tokenizers suits a corpus best."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.comparison.grouping import ByColumn, Grouping
from tokenmill.comparison.measure import Comparison
from tokenmill.comparison.page import SIGNATURE, render_page
from tokenmill.corpus.corpus import Reading, arguments_of
from tokenmill.counts.counts import as_text, check_keywords
from tokenmill.errors import TokenmillError, UsageError, local_path
from tokenmill.execution.compiling import expecting
from tokenmill.execution.resources import MIB, Resources
from tokenmill.files.local import write_file, writing
from tokenmill.models.algorithms import get_encoder_class
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.tokenizer.folder import check_writable
from tokenmill.tokenizer.preparing import estimate_loading
from tokenmill.tokenizer.tokenizer import Tokenizer, get_spec
from tokenmill.types import Json

_BYTES_PER_ID = 4  # In each thread's counter, and in the running totals together.


def compare(
    *tokenizers: Any,
    on: Any,
    by: str | None = None,
    html: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Json:
    """Measures tokenizers on the corpus `on`, against the first of them. Returns the figures, ready for JSON.

    Give the tokenizers one by one, as a list, or as a mapping from names to show; `on` too may map names to corpora.
    Otherwise each file is a source, unless `by` names a column to group by, or is "source" for each of a `Corpus`.
    With `html`, it also writes a page with charts and sample passages coloured by token.
    """
    with progress.quietly(quiet):
        check_keywords(compare, reading)
        named = _named(tokenizers)
        resources = Resources.of(threads, memory)
        page = None if html is None else _checked_page(local_path("html", html), overwrite)
        grouping = _grouping(on, by, reading, resources.memory)
        places, costs = zip(*(estimate_loading(source) for _, source in named), strict=True)
        # The library holds one tokenizer again at a time, for the round trips and for the page.
        # What it frees after the one is not always reused for the other.
        resources = resources.reserve(sum(costs) + 2 * max(costs), "comparing these tokenizers")
        loaded = [(name, Tokenizer.load(place)) for (name, _), place in zip(named, places, strict=True)]
        _require_room(loaded, resources)
        with expecting(
            resources,
            Comparison,
            [stretch.shards for stretch in grouping.groups],
            *(_steps_of(tokenizer) for _, tokenizer in loaded[1:]),
        ):
            comparison = Comparison(loaded, grouping, resources)
        summary, passages = comparison.run(), comparison.passages
        del comparison
        total = summary["total"]
        if not total["bytes"]:
            raise TokenmillError("the corpus has no text to compare on; check its files, and --column")
        if page:
            with progress.phase("drawing the page"):
                specs = [get_spec(tokenizer) for _, tokenizer in loaded]
                write_file(page, render_page(summary, specs, passages).encode())
        skipped = f", skipping {progress.format_count(total['skipped'], 'bad row')}" if total["skipped"] else ""
        progress.note(f"compared on {progress.format_size(total['bytes'])}{skipped}{f'; see {page}' if page else ''}")
        return summary


def _steps_of(tokenizer: Tokenizer) -> tuple[Pipeline, Any]:
    """What leads to its kernels, so that the first tokenizer's phase of compiling serves all."""
    with progress.quietly(True):
        return Pipeline(get_spec(tokenizer), parse_special=False), get_encoder_class(get_spec(tokenizer).model)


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


def _grouping(on: Any, by: object, reading: Reading, memory: int) -> Grouping:
    """Each file is a source of its own, unless `on` names the sources or `by` says what they are."""
    if by is not None and not (isinstance(by, str) and by):
        raise UsageError(f"by must be the name of a column, or 'source', not {by!r}")
    if isinstance(on, Mapping) and not _is_rows(on, reading.get("column")):
        if by not in (None, "source"):
            raise UsageError("the mapping given as `on` names the sources already; leave out --by, or give one corpus")
        return Grouping.of_corpora([(str(name), as_text(corpus, **reading)) for name, corpus in on.items()], memory)
    if by == "source":
        return Grouping.of_corpora([(name, as_text(corpus)) for name, corpus in arguments_of(on, **reading)], memory)
    text = as_text(on, **reading)
    return Grouping.of_files(text, memory) if by is None else ByColumn(text, by, memory)


def _is_rows(mapping: Mapping[Any, Any], column: object) -> bool:
    """Whether it is a row, or a batch of rows, as other jobs take it: it has the text's column, which is no path."""
    wanted = column if isinstance(column, list | tuple) else ["text", "content"] if column is None else [column]
    values = [mapping[key] for name in wanted if (key := re.split(r"[.[]", str(name))[0]) in mapping]
    return bool(values) and not any(isinstance(value, str | os.PathLike) and os.path.exists(value) for value in values)


def _require_room(tokenizers: list[tuple[str, Tokenizer]], resources: Resources) -> None:
    """Uses are counted for every id up to the highest, in each batch under way and in the running totals."""
    ids = sum(tokenizer.vocab_size for _, tokenizer in tokenizers)
    needed = resources.memory - resources.free + (resources.threads + 1) * _BYTES_PER_ID * ids
    if needed > resources.memory:
        name, largest = max(tokenizers, key=lambda pair: pair[1].vocab_size)
        raise TokenmillError(
            f"the ids of {name} go up to {largest.vocab_size - 1:,}, and counting their uses needs more than the "
            f"{resources.memory // MIB}M allowed; give --memory {needed // MIB + 1}M, or close the gaps in its ids"
        )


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
