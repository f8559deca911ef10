"""Counts the words of a corpus once, to train on them any number of times."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading
from tokenmill.counts.counts import SPLITS, Counts, WordSettings, as_text, check_keywords, check_output, get_statistics
from tokenmill.counts.job import count_corpus
from tokenmill.errors import TokenmillError, require_choice
from tokenmill.execution.resources import RunOptions
from tokenmill.files.folders import Location, file_at
from tokenmill.spec.presets import DEFAULT_PRESET
from tokenmill.training.base import parse_special_tokens
from tokenmill.training.selection import load_base_within


def count(
    corpus: Any,
    *,
    like: Any = DEFAULT_PRESET,
    special: Iterable[str] = (),
    split: str = "auto",
    output: Location | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Counts:
    """The words of `corpus` as `train` would count them with the same `like`, `special` and `split`.

    With `output`, that file or URL is checked first, and saved to.
    """
    check_keywords(count, reading)
    with progress.quietly(quiet):
        split, run = require_choice("split", split, SPLITS), RunOptions.of(threads, memory, cluster, work_dir)
        text = as_text(corpus, **reading)
        base, resources = load_base_within(like, run.resources)
        run = replace(run, resources=resources)
        settings = WordSettings.of(base.with_specials(parse_special_tokens(special)).spec, split)
        if output is not None:
            check_output(output, overwrite=overwrite)
            _try_writing(output)
        with count_corpus(text, settings, run) as counted:
            if not get_statistics(counts := counted.counts).bytes:
                raise TokenmillError("the corpus has no text; check the files and --column")
            if output is not None:
                counts.save(output, overwrite=overwrite)
        read = get_statistics(counts)
        saved = "" if output is None else f": {progress.format_count(len(counts), 'distinct word')}, saved in {output}"
        documents = progress.format_count(read.documents, "document")
        progress.note(f"counted {documents} ({progress.format_size(read.bytes)}){saved}")
        return counts


def _try_writing(output: Location) -> None:
    folder, name = file_at(output)
    folder.write(f".{name}.probe", b"")
    folder.remove([f".{name}.probe"])
