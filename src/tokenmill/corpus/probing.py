"""Looks at a few files of a folder or glob before the job, so that files without the text column stop it at once."""

import posixpath
from contextlib import closing
from dataclasses import replace
from functools import cache

from tokenmill import progress
from tokenmill.corpus.columns import NoColumn
from tokenmill.corpus.content import chunks_of
from tokenmill.corpus.file_kinds import Kind, kind_by_name
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.source_column import NAMED, describe_column
from tokenmill.corpus.streams import HEAD_BYTES
from tokenmill.corpus.tree import Tree, group_by, suffix_of
from tokenmill.errors import TokenmillError

MAX_PROBES = 4  # Unless they disagree.

_ABSENT = "\0"  # Stands for the column of a file that has none to read.


class _Found(Exception):
    """Ends the reading of a file as soon as its column is known."""


def with_source_column(tree: Tree, files: dict[str, File], options: ReadOptions) -> list[File]:
    """The files, of which those of rows know the column that all must have. Each subfolder and suffix may differ."""
    rows = [name for name, file in files.items() if file.seekable and _may_hold_rows(file)]
    if options.convert or not rows or len(files) < 2:
        return list(files.values())
    start = posixpath.commonprefix(rows).rfind("/") + 1
    groups = list(group_by(rows, lambda name: _top_folder(name[start:]) + suffix_of(name)).values())
    column_of = cache(lambda name: _find_column(files[name], options))
    probed = [names[0] for names in groups[: MAX_PROBES - 1] + groups[-1:]]
    columns = {column: name for name in reversed(probed) if (column := column_of(name)) is not None}
    texts = [name for name in files if kind_by_name(name) is Kind.TEXT]
    if len(columns) > 1 or (texts and _ABSENT in columns and not options.column):
        offers = {(True, Kind.TEXT.value): texts} if texts else {}
        for column, alike in group_by(groups, lambda names: column_of(names[0])).items():
            if column is not None and column != _ABSENT:
                label = " and ".join(map(repr, options.columns)) if options.column else describe_column(column)
                offers[column != NAMED, f"files with {label}"] = [name for names in alike for name in names]
            elif column and not options.column:
                offers |= {(True, f"files like {names[0]}, which need --column"): names for names in alike}
        examples = " and ".join(sorted([*columns.values(), *texts[:1]]))
        problem = f"holds files with different columns, such as {examples}"
        raise tree.ambiguous(problem, {label: names for (_, label), names in sorted(offers.items())})
    first = next(((column, files[name].name) for column, name in columns.items() if column != _ABSENT), None)
    return [replace(file, source_column=first) if first and _may_hold_rows(file) else file for file in files.values()]


def _may_hold_rows(file: File) -> bool:
    return kind_by_name(file.path) is Kind.SHARD or not file.extension


def _top_folder(name: str) -> str:
    return name[: name.find("/") + 1]


def _find_column(file: File, options: ReadOptions) -> str | None:
    """The column if it is guessed, else `NAMED` or `_ABSENT`. None if the file has no rows, or is damaged."""

    def stop(column: str, place: str) -> None:
        raise _Found(column)

    state = replace(ReadState.of(options), on_column=stop)
    try:
        with progress.quietly(True), closing(chunks_of(FileRange(file, file.size), state, HEAD_BYTES)) as chunks:
            next(chunks)
    except _Found as found:
        return str(found)
    except NoColumn:
        return _ABSENT
    except TokenmillError:  # Reading it will say what is wrong.
        pass
    return None
