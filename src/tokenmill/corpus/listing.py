"""From a location (a file, folder, glob or URL) to its files, in a stable order."""

import glob
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tokenmill import progress
from tokenmill.corpus.files import STDIN, File, is_url, local_version
from tokenmill.corpus.streams import open_file
from tokenmill.errors import TokenmillError

MAX_NAMED = 5

_PATTERN = re.compile(r"[*?[]")
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json", re.IGNORECASE)
_STATE, _INFO = "state.json", "dataset_info.json"  # What `save_to_disk` writes beside the data.
_OUTPUT_SIGNS = (("tokenmill.json",), ("unfinished/job.json",), ("manifest.json", "tokenizer/tokenizer.json"))


@dataclass(frozen=True)
class Listing:
    files: list[File]
    notices: tuple[str, ...] = ()  # What was left out.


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
        listing = _list_remote(location, is_pattern)
    else:
        listing = _list_matches(location) if is_pattern else _list_local(location)
    if not listing.files:
        problem = "matches no file" if is_pattern else "holds no file, or only hidden ones"
        raise TokenmillError(f"{location} {problem}; check the location")
    for file in listing.files:
        if not file.is_remote and not os.access(file.path, os.R_OK):
            raise TokenmillError(f"cannot read {file.name}: permission denied; fix that and rerun")
    return listing


def _list_local(path: str) -> Listing:
    if not os.path.isdir(path):
        return Listing([_local_file(path)])
    return _choose(path, _in_order(map(_local_file, _walk(path, ()))))


def _list_matches(pattern: str) -> Listing:
    """A folder that matches is read as if a shell had named it, unless `**` goes into folders already."""
    paths = {os.path.normpath(path) for path in glob.iglob(pattern, recursive=True)}
    listings = [_list_local(path) for path in sorted(paths) if not ("**" in pattern and os.path.isdir(path))]
    files = _in_order(file for listing in listings for file in listing.files)
    return Listing(files, tuple(notice for listing in listings for notice in listing.notices))


def _list_remote(url: str, is_pattern: bool) -> Listing:
    from tokenmill.corpus.remote import list_url

    with progress.phase(f"listing {File(url).name}"):
        folder, files = list_url(url, is_pattern)
    if folder is not None or is_pattern:
        files = _in_order(_without_hidden(files, folder or url))
    return Listing(files) if folder is None else _choose(folder, files)


def _in_order(files: Iterable[File]) -> list[File]:
    return sorted(files, key=lambda file: file.path.replace(os.sep, "/").split("/"))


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
    start = len(folder.partition("::")[0])
    names = {file.path.partition("::")[0][start:].replace(os.sep, "/").lstrip("/"): file for file in files}
    if "dataset_dict.json" in names:
        splits = ", ".join(_read_list(names["dataset_dict.json"], "splits"))
        raise TokenmillError(f"{folder} holds several splits of a dataset ({splits}); name the folder of one of them")
    saved = tuple(name.removesuffix(_INFO) for name in names if os.path.basename(name) == _INFO)
    saved = tuple(prefix for prefix in saved if prefix + _STATE in names)
    data = {
        prefix + entry["filename"] for prefix in saved for entry in _read_list(names[prefix + _STATE], "_data_files")
    }
    if missing := sorted(data - names.keys()):
        raise TokenmillError(f"{folder} lacks {missing[0]}, which its {_STATE} lists; save or copy the dataset again")
    # Other Arrow files beside a saved dataset are caches, which would repeat its rows.
    apart = (*saved, *_outputs(names))
    others = {name for name, file in names.items() if not (name.startswith(apart) or file.is_pipe)}
    data |= {name for name in others if names[name].format and not _ABOUT_DATA.fullmatch(os.path.basename(name))}
    chosen = data or others
    used = chosen | {prefix + name for prefix in saved for name in (_STATE, _INFO)}
    left_out = [name for name in names if name not in used]
    more = f" and {len(left_out) - MAX_NAMED:,} more" if len(left_out) > MAX_NAMED else ""
    notice = (
        f"in {folder}, left out {', '.join(left_out[:MAX_NAMED])}{more}; to read such files, name them or use a glob"
    )
    return Listing([file for name, file in names.items() if name in chosen], (notice,) if left_out else ())


def _outputs(names: dict[str, File]) -> Iterator[str]:
    """The subfolders that tokenmill wrote. Were they read, a job's own output would change its corpus."""
    for name in names:
        for sign, *others in _OUTPUT_SIGNS:
            prefix = name.removesuffix(sign)
            if prefix.endswith("/") and all(prefix + other in names for other in others):
                yield prefix


def _read_list(file: File, key: str) -> list[Any]:
    with open_file(file) as source:
        try:
            return list(json.load(source)[key])
        except (ValueError, KeyError, TypeError):
            raise TokenmillError(f"{file.name} is damaged; save or copy the dataset again") from None
