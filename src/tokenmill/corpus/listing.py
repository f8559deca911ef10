"""From a location (a file, folder, glob or URL) to its files, in a stable order."""

import glob
import json
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from tokenmill import progress
from tokenmill.corpus.files import STDIN, File
from tokenmill.corpus.opening import END, open_file
from tokenmill.corpus.remote import list_url
from tokenmill.errors import TokenmillError
from tokenmill.storage.remote import is_url, is_web, request, shown

MAX_NAMED = 5

_PATTERN = re.compile(r"[*?[]")
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_WORK_FOLDER = re.compile(r"(?:^|[/\\])(?:_temporary\d*|_delta_log|_spark_metadata|__MACOSX)(?=[/\\]|$)")
_STATE, _INFO = "state.json", "dataset_info.json"  # What `save_to_disk` writes beside the data.
_OUTPUT_SIGNS = (("tokenmill.json",), ("unfinished/job.json",), ("manifest.json", "tokenizer/tokenizer.json"))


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


def list_files(location: str, notices: list[str]) -> list[File]:
    """The files at a location. Adds a line to `notices` for each folder in which some were left out."""
    if location == STDIN:
        return [File(STDIN, seekable=False)]
    is_pattern = bool(_PATTERN.search(location)) and not os.path.exists(location) and not is_web(location)
    files = (_list_remote if is_url(location) else _list_local)(location, is_pattern, notices)
    if is_pattern:  # Work folders that the location itself spells out are meant.
        spelled = len(_WORK_FOLDER.findall(location))
        if work := [file for file in files if len(_WORK_FOLDER.findall(file.path)) > spelled]:
            notices.append(f"left out {work[0].name} and all else in other tools' work folders; to read one, name it")
            files = [file for file in files if len(_WORK_FOLDER.findall(file.path)) <= spelled]
    if not files:
        problem = "matches no file" if is_pattern else "holds no file, or only hidden ones"
        raise TokenmillError(f"{shown(location)} {problem}; check the location")
    for file in files:
        if not file.is_remote and not os.access(file.path, os.R_OK):
            raise TokenmillError(f"cannot read {file.name}: permission denied; fix that and rerun")
    return files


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


def _list_local(location: str, is_pattern: bool, notices: list[str]) -> list[File]:
    """A folder that matches is read as if a shell had named it, unless `**` goes into folders already."""
    files = []
    try:
        for path in sorted(
            {*map(os.path.normpath, glob.iglob(location, recursive=True))} if is_pattern else [location]
        ):
            if not os.path.isdir(path):
                files.append(_local_file(path))
            elif not (is_pattern and "**" in location):
                files += choose_files(path, map(_local_file, _walk(path, ())), notices)
    except OSError as error:
        raise TokenmillError(f"cannot read {error.filename}: {error.strerror}; fix that and rerun") from error
    return _in_order(files) if is_pattern else files


def _list_remote(url: str, is_pattern: bool, notices: list[str]) -> list[File]:
    try:
        with progress.phase(f"listing {shown(url)}"):
            folder, files = request("read", url, partial(list_url, url, is_pattern))
    except FileNotFoundError:
        raise TokenmillError(f"{shown(url)} does not exist, or cannot be reached; check the URL") from None
    if folder or is_pattern:  # Hidden names that the location itself spells out are meant.
        files = [file for file in files if file.path.count("/.") <= (folder or url).count("/.")]
    return choose_files(folder, files, notices) if folder else _in_order(files)


def _in_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: file.path.replace(os.sep, "/").split("/"))


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    """The files under a folder that are not hidden. A link back to one of the folders `above` is not followed."""
    if (real := os.path.realpath(folder)) not in above:
        for entry in [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]:
            yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _local_file(path: str) -> File:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        return File(path, seekable=False)
    return File(path, status.st_size, str(status.st_mtime_ns))


def choose_files(
    folder: str, files: Iterable[File], notices: list[str], read: Callable[[File], bytes] | None = None
) -> list[File]:
    """The data files of a folder; or, if it has none, all its files as plain text. `read` opens an archive's."""
    start = len(folder.partition("::")[0])
    names = {file.path.partition("::")[0][start:].replace(os.sep, "/").lstrip("/"): file for file in _in_order(files)}
    if "dataset_dict.json" in names:
        splits = ", ".join(_read_list(names["dataset_dict.json"], "splits", read))
        raise TokenmillError(f"{folder} holds several splits of a dataset ({splits}); name the folder of one of them")
    saved = tuple(name.removesuffix(_INFO) for name in names if os.path.basename(name) == _INFO)
    saved = tuple(prefix for prefix in saved if prefix + _STATE in names)
    data = {
        prefix + entry["filename"]
        for prefix in saved
        for entry in _read_list(names[prefix + _STATE], "_data_files", read)
    }
    if missing := sorted(data - names.keys()):
        raise TokenmillError(f"{folder} lacks {missing[0]}, which its {_STATE} lists; save or copy the dataset again")
    # Other Arrow files beside a saved dataset are caches, which would repeat its rows.
    apart = (*saved, *_outputs(names))
    others = {name for name, file in names.items() if not (name.startswith(apart) or file.size is None)}
    others -= {name for name in others if _WORK_FOLDER.search(name)}
    data |= {name for name in others if names[name].format and not _ABOUT_DATA.fullmatch(os.path.basename(name))}
    chosen = data or others
    used = chosen | {prefix + name for prefix in saved for name in (_STATE, _INFO)}
    if left_out := [name for name in names if name not in used]:
        more = f" and {len(left_out) - MAX_NAMED:,} more" if len(left_out) > MAX_NAMED else ""
        some = ", ".join(left_out[:MAX_NAMED]) + more
        notices.append(f"in {folder}, left out {some}; to read such files, name them or use a glob")
    return [file for name, file in names.items() if name in chosen]


def _outputs(names: dict[str, File]) -> Iterator[str]:
    """The subfolders that tokenmill wrote. Were they read, a job's own output would change its corpus."""
    for name in names:
        for sign, *others in _OUTPUT_SIGNS:
            prefix = name.removesuffix(sign)
            if prefix.endswith("/") and all(prefix + other in names for other in others):
                yield prefix


def _read_list(file: File, key: str, read: Callable[[File], bytes] | None) -> list[Any]:
    try:
        return list(json.loads((read or _read)(file))[key])
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f"{file.name} is damaged; save or copy the dataset again") from None


def _read(file: File) -> bytes:
    with open_file(file) as read_range:
        return read_range(0, END).readall()
