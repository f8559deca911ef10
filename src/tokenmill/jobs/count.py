"""Counts the words of a corpus once, to train on them any number of times."""

import os
from collections.abc import Iterable
from typing import Any, Unpack

from tokenmill.corpus.corpus import Reading
from tokenmill.counts.counts import Counts, check_output, ledger_of
from tokenmill.counts.settings import SPLITS, Settings
from tokenmill.errors import require_choice
from tokenmill.jobs.counting import counting
from tokenmill.jobs.sources import as_text
from tokenmill.runtime import progress
from tokenmill.runtime.folders import Location, file_at
from tokenmill.runtime.resources import Resources
from tokenmill.tokenizer.bases import load_base, special_tokens, with_specials
from tokenmill.tokenizer.folder import local_path
from tokenmill.tokenizer.presets import DEFAULT_PRESET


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
    with progress.quietly(quiet):
        split, resources = require_choice("split", split, SPLITS), Resources.of(threads, memory)
        folder = None if work_dir is None else local_path("work_dir", work_dir)
        text = as_text(corpus, **reading)
        settings = Settings.of(with_specials(load_base(like), special_tokens(special)).spec, split)
        if output is not None:
            check_output(output, overwrite=overwrite)
            _try_writing(output)
        with counting(text, settings, resources, work_dir=folder, cluster=cluster) as counted:
            counts = counted.counts
            if output is not None:
                counts.save(output, overwrite=overwrite)
        read = ledger_of(counts)
        saved = "" if output is None else f": {len(counts):,} distinct words, saved in {output}"
        progress.note(f"counted {read.documents:,} documents ({progress.format_size(read.bytes)}){saved}")
        return counts


def _try_writing(output: Location) -> None:
    folder, name = file_at(output)
    folder.write(f".{name}.probe", b"")
    folder.remove([f".{name}.probe"])
