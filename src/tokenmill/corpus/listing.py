"""From a location (a file, folder, glob or URL) to its files, in a stable order."""

import glob
import json
import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.corpus.files import STDIN, File, is_url, local_version
from tokenmill.corpus.streams import open_file
from tokenmill.errors import TokenmillError

MAX_NAMED = 5

_PATTERN = re.compile(r"[*?[]")
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)


@dataclass(frozen=True)
class Listing:
    files: list[File]
    notice: str | None = None  # What was left out.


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
    shown = location if location.isprintable() and 0 < len(location) < 1000 else repr(location[:60])
    raise TokenmillError(f"{shown} does not exist; give a file, folder, glob or URL (in Python, text goes in a list)")


def list_files(location: str) -> Listing:
    if location == STDIN:
        return Listing([File(STDIN, seekable=False)])
    is_pattern = bool(_PATTERN.search(location)) and not os.path.exists(location) and not File(location).is_web
    if is_url(location):
        from tokenmill.corpus.remote import list_url

        folder, files = list_url(location, is_pattern)
        if folder is not None or is_pattern:
            files = _without_hidden(files, folder or location)
    elif is_pattern:
        paths = dict.fromkeys(os.path.normpath(path) for path in glob.iglob(location, recursive=True))
        folder, files = None, _glob_matches(list(paths))
    elif os.path.isdir(location):
        folder, files = location, [_local_file(path) for path in _walk(location, ())]
    else:
        return Listing([_local_file(location)])
    if not files:
        problem = "matches no file" if is_pattern else "holds no file but hidden ones"
        raise TokenmillError(f"{location} {problem}; check the location")
    files.sort(key=lambda file: file.path.replace(os.sep, "/").split("/"))
    return Listing(files) if folder is None else _choose(folder, files)


def _glob_matches(paths: list[str]) -> list[File]:
    """The files among `paths`; or if all are folders, the data in those."""
    files = [_local_file(path) for path in paths if not os.path.isdir(path)]
    return files or [file for path in paths for file in list_files(path).files]


def _without_hidden(files: list[File], location: str) -> list[File]:
    """Hidden names that the location itself spells out are meant."""
    spelled = [name for name in location.split("/") if name.startswith(".")]
    return [file for file in files if sum(name.startswith(".") for name in file.path.split("/")) <= len(spelled)]


def _walk(folder: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a folder that is being read already.
        return
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".")]
    except OSError as error:
        raise TokenmillError(f"cannot list {folder}: {error.strerror}; fix that and rerun") from error
    for entry in entries:
        yield from _walk(entry.path, (*above, real)) if entry.is_dir() else [entry.path]


def _local_file(path: str) -> File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise TokenmillError(f"cannot read {path}: {error.strerror}; fix that and rerun") from error
    if not stat.S_ISREG(status.st_mode):
        return File(path, seekable=False)
    return File(path, status.st_size, local_version(status))


def _choose(folder: str, files: list[File]) -> Listing:
    """The data files of a folder; or, if it has none, all its files as plain text."""
    names = {
        file.path.partition("::")[0][len(folder.partition("::")[0]) :].replace(os.sep, "/").lstrip("/"): file
        for file in files
    }
    if "dataset_dict.json" in names:
        splits = ", ".join(_read_json(names["dataset_dict.json"], "splits"))
        raise TokenmillError(f"{folder} holds several splits of a dataset ({splits}); name the folder of one of them")
    saved = {name.removesuffix("state.json") for name in names if os.path.basename(name) == "state.json"}
    saved = {prefix for prefix in saved if prefix + "dataset_info.json" in names}
    listed = {
        prefix + entry["filename"]
        for prefix in saved
        for entry in _read_json(names[prefix + "state.json"], "_data_files")
    }
    for name in sorted(listed - names.keys()):
        raise TokenmillError(f"{folder} lacks {name}, which its state.json lists; save or copy the dataset again")
    # The rest of a saved dataset's folder is its description, and caches that would repeat its rows.
    others = {name: file for name, file in names.items() if not name.startswith(tuple(saved))}
    usable = {
        name for name, file in others.items() if not file.is_pipe and os.path.basename(name) != "dataset_dict.json"
    }
    data = listed | {
        name for name in usable if names[name].format and not _ABOUT_DATA.fullmatch(os.path.basename(name))
    }
    chosen = data or usable
    left_out = [name for name in others if name not in chosen]
    notice = None
    if left_out:
        some = ", ".join(left_out[:MAX_NAMED]) + (
            f" and {len(left_out) - MAX_NAMED:,} more" if left_out[MAX_NAMED:] else ""
        )
        notice = f"in {folder}, left out {some}: not known as data; to read such files, name them or use a glob"
    return Listing([file for name, file in names.items() if name in chosen], notice)


def _read_json(file: File, key: str) -> list:  # type: ignore[type-arg]
    with open_file(file) as source:
        try:
            return list(json.load(source)[key])
        except (ValueError, KeyError, TypeError):
            raise TokenmillError(f"{file.name} is damaged; save or copy the dataset again") from None
