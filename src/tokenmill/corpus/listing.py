"""From a location (a file, folder, glob or URL) to its files, in a stable order, with the text column they share."""

import glob
import os
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial

from tokenmill import progress
from tokenmill.corpus.choosing import WORK_FOLDER, Choice, choose
from tokenmill.corpus.columns import NAMED, NoColumn, describe_column
from tokenmill.corpus.compression import unpacked
from tokenmill.corpus.content import chunks_of
from tokenmill.corpus.detection import LFS_POINTER_BYTES, refuse_lfs_pointer
from tokenmill.corpus.file_kinds import Kind, kind_by_name
from tokenmill.corpus.files import STDIN, File, FileRange
from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.overlaps import (
    TRAIN,
    UNNAMED,
    group_by_split,
    is_held_out_mixed_in,
    refuse_copies,
    refuse_mixed_splits,
    refuse_mixed_text_splits,
)
from tokenmill.corpus.remote import list_url
from tokenmill.corpus.streams import END, HEAD_BYTES, open_file
from tokenmill.corpus.tree import Tree, group_by, suffix_of
from tokenmill.errors import TokenmillError
from tokenmill.files.remote import is_url, is_web, request, shown

MAX_PROBES = 4  # Unless they disagree.

_ABSENT = "\0"  # Stands for the column of a file that has none to read.

_PATTERN = re.compile(r"[*?[]")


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


@dataclass
class LeftOut:
    """What some listings did not choose: a line for the user about each folder, and the names for the summary."""

    notices: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def add(self, folder: str, choice: Choice) -> None:
        if notice := choice.notice("name them or use a glob"):
            self.notices.append(f"in {folder}, {notice}")
        self.names += choice.recorded(folder)


def absolute(location: str) -> str:
    """A location that means the same from any working folder. Fails if it is local and plainly missing."""
    location = location.removeprefix("file://")
    if location == STDIN or is_url(location):
        return location
    path = location if os.path.exists(location) else os.path.expanduser(location)
    if os.path.exists(path):
        return os.path.abspath(path)
    if _PATTERN.search(path) and "\n" not in path:
        return os.path.join(glob.escape(os.getcwd()), path)
    given = location if location.isprintable() and 0 < len(location) < 1000 else repr(location[:60])
    raise TokenmillError(f"{given} does not exist; give a file, folder, glob or URL (in Python, text goes in a list)")


def list_files(location: str, options: ReadOptions, left_out: LeftOut) -> list[File]:
    """The files at a location that are to be read. Adds the others to `left_out`."""
    if location == STDIN:
        return [File(STDIN, seekable=False)]
    is_pattern = bool(_PATTERN.search(location)) and not os.path.exists(location) and not is_web(location)
    files = (_list_remote if is_url(location) else _list_local)(location, is_pattern, options, left_out)
    if is_pattern and files:
        files = _check_matches(location, files, options, left_out)
    if not files:
        problem = "matches no file" if is_pattern else "holds no file to read"
        raise TokenmillError(f"{shown(location)} {problem}; check the location")
    for file in files:
        if not file.is_remote and not os.access(file.path, os.R_OK):
            raise TokenmillError(f"cannot read {file.name}: permission denied; fix that and rerun")
        if not file.is_remote and 0 < (file.size or 0) < LFS_POINTER_BYTES and _is_shard(file.path):
            refuse_lfs_pointer(_read_head(file, options, LFS_POINTER_BYTES, unpack=False), file)
    return files


def remark_on_splits(files: list[File], left_out: LeftOut) -> None:
    """For files from several locations. The user has named each, but so does a shell that expands `data/*`."""
    if is_held_out_mixed_in(groups := group_by_split([file.name for file in files if _is_shard(file.path)])):
        held_out = next(names[0] for split, names in groups.items() if split not in (TRAIN, UNNAMED))
        left_out.notices.append(f"{held_out} is named like held-out data, and is read with the other files as given")


def file_named(location: str) -> File | None:
    """The one file at a path or URL, which is taken literally. None if there is none."""
    location = location.removeprefix("file://")
    try:
        if not is_url(location):
            path = os.path.abspath(os.path.expanduser(location))
            return None if os.path.isdir(path) else _local_file(path)
        folder, files = request("read", location, partial(list_url, location, False))
    except OSError:
        return None
    return None if folder else files[0]


def _list_local(location: str, is_pattern: bool, options: ReadOptions, left_out: LeftOut) -> list[File]:
    """A folder that matches is read as if a shell had named it, unless `**` goes into folders already."""
    files = []
    try:
        for path in sorted(
            {*map(os.path.normpath, glob.iglob(location, recursive=True))} if is_pattern else [location]
        ):
            if not os.path.isdir(path):
                files.append(_local_file(path))
            elif not (is_pattern and "**" in location):
                files += _choose(path, _walk(path, ()), options, left_out)
    except OSError as error:
        raise TokenmillError(f"cannot read {error.filename}: {error.strerror}; fix that and rerun") from error
    return _in_order(files) if is_pattern else files


def _list_remote(url: str, is_pattern: bool, options: ReadOptions, left_out: LeftOut) -> list[File]:
    try:
        with progress.phase(f"listing {shown(url)}"):
            folder, files = request("read", url, partial(list_url, url, is_pattern))
    except FileNotFoundError:
        raise TokenmillError(f"{shown(url)} does not exist, or cannot be reached; check the URL") from None
    if is_pattern:  # Hidden names that the location itself spells out are meant.
        files = [file for file in files if file.path.count("/.") <= url.count("/.")]
    return _choose(folder, files, options, left_out) if folder else _in_order(files)


def _in_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: file.path.replace(os.sep, "/").split("/"))


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[File]:
    """The files under a folder. A hidden folder is not entered, nor a link back to one of the folders `above`."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in list(os.scandir(folder)):
            if entry.name.startswith("."):
                yield File(entry.path + "/" * entry.is_dir())
            else:
                yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [_local_file(entry.path)]


def _local_file(path: str) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return File(path, seekable=False)
    return File(path, status.st_size, str(status.st_mtime_ns))


def _choose(folder: str, files: Iterable[File], options: ReadOptions, left_out: LeftOut) -> list[File]:
    tree, named = _tree_of(folder, _in_order(files), options)
    left_out.add(tree.path, choice := _without_aliases(choose(tree, options), named))
    return with_source_column(tree, {name: named[name] for name in choice.read}, options)


def _check_matches(pattern: str, files: list[File], options: ReadOptions, left_out: LeftOut) -> list[File]:
    """A glob takes what it matches, but for work folders that it does not spell out, and no splits or copies."""
    shared = os.path.commonprefix([file.path.partition("::")[0] for file in files])  # noqa: RUF071
    tree, named = _tree_of(shared[: max(shared.rfind("/"), shared.rfind(os.sep))], files, options)
    spelled = len(WORK_FOLDER.findall(pattern))
    work = dict.fromkeys(name for name, file in named.items() if len(WORK_FOLDER.findall(file.path)) > spelled)
    choice = Choice([name for name in named if name not in work], list(work))
    refuse_mixed_splits(tree, list(filter(_is_shard, choice.read)))
    texts = [name for name in choice.read if kind_by_name(name) in (Kind.TEXT, None)]
    refuse_mixed_text_splits(tree, texts, tree.total_size(choice.read))
    refuse_copies(tree, choice.read)
    left_out.add(tree.path, choice := _without_aliases(choice, named))
    return with_source_column(tree, {name: named[name] for name in choice.read}, options)


def _without_aliases(choice: Choice, named: dict[str, File]) -> Choice:
    """Keeps one name of a file that symbolic links give several: the one with the fewest links in it."""

    @cache
    def count_links(path: str) -> int:
        return 0 if (folder := os.path.dirname(path)) == path else count_links(folder) + os.path.islink(path)

    resolve_folder, targets = cache(os.path.realpath), dict[str, tuple[int, str]]()
    for name in choice.read:
        target, links = named[name].path, 0
        if not named[name].is_remote:
            (folder, base), is_link = os.path.split(target), os.path.islink(target)
            target = os.path.realpath(target) if is_link else os.path.join(resolve_folder(folder), base)
            links = count_links(folder) + is_link
        targets[target] = min(targets.get(target, (links, name)), (links, name))
    kept = {name for _, name in targets.values()}
    aliases = [name for name in choice.read if name not in kept]
    return Choice([name for name in choice.read if name in kept], aliases + choice.left_out)


def _is_shard(name: str) -> bool:
    return kind_by_name(name) in (Kind.SHARD, Kind.ARCHIVE)


def _tree_of(folder: str, files: list[File], options: ReadOptions) -> tuple[Tree, dict[str, File]]:
    start = len(folder.partition("::")[0])
    named = {file.path.partition("::")[0][start:].replace(os.sep, "/").lstrip("/"): file for file in files}
    sizes = {name: file.size for name, file in named.items()}
    return Tree(shown(folder), sizes, lambda name, size: _read_head(named[name], options, size)), named


def _read_head(file: File, options: ReadOptions, size: int, *, unpack: bool = True) -> bytes:
    with open_file(file) as read_range:
        stream = read_range(0, END)
        return (unpacked(stream, file, ReadState.of(options)) if unpack else stream).peek(size)
