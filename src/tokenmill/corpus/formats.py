"""The table of file formats. A new one is a row here, and a module in `readers/` with these functions:

    read(content, batch_bytes)    gives the chunks of an open `Content`
    cut(content, range_bytes)     gives the `FileRange`s of a large file, if the format `can_cut`

A reader that can give rows of Python values gets `--column`, `--keep`, `--where` and `--chat` from `rows.RowReader`.
"""

import re
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple


class Format(NamedTuple):
    module: str  # It is imported on first use, since some load PyArrow.
    extensions: tuple[str, ...] = ()
    signature: bytes = b""  # A regex for the first bytes, where the name does not tell.
    has_columns: bool = True  # Whether `--keep` and `--where` apply, and `--documents` and `--separator` do not.
    has_rows: bool = True  # Whether `--chat` applies.
    is_binary: bool = False  # Whether it is read out of order, and not decoded as text.
    is_archive: bool = False
    can_cut: bool = False


FORMATS = {
    "text": Format("text", ("txt", "text", "md"), has_columns=False, has_rows=False, can_cut=True),
    "jsonl": Format("jsonl", ("jsonl", "ndjson", "jsonlines"), can_cut=True),
    "json": Format("jsonl", ("json",)),
    "csv": Format("delimited", ("csv",)),
    "tsv": Format("delimited", ("tsv",)),
    "parquet": Format("parquet", ("parquet", "pq"), rb"PAR1\x15", is_binary=True, can_cut=True),
    "tar": Format("archive", (), rb".{257}ustar[\0 ]", is_binary=True, is_archive=True),
    "zip": Format("archive", (), rb"PK\x03\x04|PK\x05\x06", is_binary=True, is_archive=True),
    "arrow": Format(
        "arrow", ("arrow", "arrows", "feather", "ipc"), rb"ARROW1\0\0|\xff{4}.{0,7}\0", is_binary=True, can_cut=True
    ),
    "wet": Format("record_formats", (), rb"WARC/\d\.\d+\r?\n", has_rows=False),
    "wikiextractor": Format("record_formats", (), rb'\s*<doc id="[^\n]*title="[^\n]*>\r?\n', has_rows=False),
    "mediawiki": Format("record_formats", (), rb"\s*(?:<\?xml[^>]*>\s*)?<mediawiki[\s>]", has_rows=False),
    "fasta": Format("record_formats", has_rows=False),  # It has no signature: see `detection.py`.
}

BY_EXTENSION = {extension: name for name, row in FORMATS.items() for extension in row.extensions}

_SIGNATURES = {name: re.compile(row.signature, re.DOTALL) for name, row in FORMATS.items() if row.signature}


def match_signature(head: bytes, *, binary: bool) -> str:
    """Gives the first binary, or else text, format whose signature a file's `head` has; or ""."""
    matches = (name for name, regex in _SIGNATURES.items() if FORMATS[name].is_binary == binary and regex.match(head))
    return next(matches, "")


@cache
def load_reader(name: str) -> Any:
    """Gives the module that reads a format."""
    return import_module(f"tokenmill.corpus.readers.{FORMATS[name].module}")
