"""Which files of a folder or archive are the corpus.

What may be data is read. What is plainly about the data is left out. Where either may be true, the job stops, and the
error offers globs.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tokenmill import progress
from tokenmill.corpus.file_kinds import Kind, is_list_of_files, kind_by_name, sort_by_kind
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.overlaps import (
    refuse_changed_tables,
    refuse_copies,
    refuse_mixed_text_splits,
    refuse_overlapping_shards,
)
from tokenmill.corpus.tree import Tree
from tokenmill.errors import TokenmillError

MAX_NAMED, MAX_RECORDED = 5, 100  # Of the files that were left out: in the message, and in the summary.
MAX_NOTE_BYTES = 1 << 20  # A larger file may be data, whatever it is called.
MAX_STATE_BYTES = 1 << 24
MAX_LISTS = 64  # Among more text files than this, none is looked into for being a list.
MINOR_SHARE = 0.01  # Of a folder's bytes.
SOURCES_PER_FIXTURE = 10  # At least, in a source tree.
WORK_FOLDER = re.compile(r"(?:^|[/\\])(?:_temporary\d*|_delta_log|_spark_metadata|__MACOSX|__pycache__)(?=[/\\]|$)")

_DOCUMENT = r"(\.(txt|md|rst|html|pdf))?"
_ABOUT_ANY_DATA = re.compile(
    rf"(?i:(readme([-_.].*)?|licen[cs]e|copying|urls([-_][a-z]+)?|checksums?|(md5|sha\d+)(sums?)?){_DOCUMENT})"
    rf"|(LICEN[CS]E|COPYING)[-_.][\w.-]*|(?i:.*\.(md5|sha\d+|crc)|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini)"
    r"|_(common_)?metadata|_(committed|started)_\w+|nohup\.out|wget-log(\.\d+)?"
)
_BACKUP = re.compile(r"(~|\.(bak|orig))$")
_DOWNLOAD = re.compile(r"\.(part|partial|crdownload|incomplete|aria2)$")
_NOTE = re.compile(
    rf"(?i:(notes?|changelog|citation|requirements){_DOCUMENT}|(manifest|metadata|stats|statistics)(\.\w+)?)"
    r"|_?[A-Z][A-Z_-]{3,}(\.md)?"
)
_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"  # What `save_to_disk` writes.
_OUTPUTS = {  # The files that mark a folder as tokenmill's.
    ("tokenmill.json",): "a tokenizer",
    ("unfinished/job.json",): "a token store",
    ("view.json", ".lock"): "a view of a token store",
    ("mix.json", ".lock"): "a saved mix",
    ("manifest.json", "tokenizer/tokenizer.json"): "a token store",
}
_SHARDS, _PROSE, _SOURCES = (Kind.SHARD, Kind.ARCHIVE), (Kind.TEXT, Kind.UNKNOWN), (Kind.CODE, Kind.SCRIPT)
_GENERATED = (".ipynb", ".log", ".lock")  # Their size says nothing of how much code there is.
_HUB_SNAPSHOT = re.compile(r"(.*/)?snapshots/[0-9a-f]{40}/")

Kinds = dict[Kind, list[str]]


class Choice(NamedTuple):
    read: list[str]
    left_out: list[str]  # A folder that is left out whole stands once, with a `/` at its end.

    def notice(self, remedy: str) -> str:
        """The line for the user, or "". Shards come first, and other hidden files are not named in it."""
        names = [name for name in self.left_out if "/." not in f"/{name}" or kind_by_name(name) in _SHARDS]
        names.sort(key=lambda name: kind_by_name(name) not in _SHARDS)
        return f"left out {', '.join(_first(names, MAX_NAMED))}; to read such files, {remedy}" if names else ""

    def recorded(self, folder: str) -> list[str]:
        """What the summary lists."""
        return [f"{posixpath.basename(folder.rstrip('/'))}/{name}" for name in _first(self.left_out, MAX_RECORDED)]


def choose(tree: Tree, options: ReadOptions) -> Choice:
    apart = _folders_apart(tree)
    saved, caches = _saved_datasets(tree, apart)
    names = [name for name, size in tree.sizes.items() if size is not None and not apart(name) and name not in caches]
    data = [name for name in names if name in saved or not _is_side_file(tree, name)]
    _refuse_unfinished_downloads(tree, data)
    refuse_changed_tables(tree)
    with progress.quietly(True):  # What is wrong with a file is said when it is read.
        kinds = sort_by_kind(tree, data or names, options)
    _leave_out_side_files(tree, kinds, options)
    _refuse_ambiguous(tree, kinds, options)
    chosen = {name for some in kinds.values() for name in some}
    left_out = (apart(name) or name for name in tree.sizes if name not in chosen)
    left_out = (name for name in left_out if not (name in caches and name.endswith((_STATE, _INFO))))
    return Choice([name for name in tree.sizes if name in chosen], list(dict.fromkeys(left_out)))


def _is_side_file(tree: Tree, name: str) -> bool:
    """Whether it is about the data, or a backup of a file beside it, whatever else the folder holds."""
    backup = _BACKUP.search(name)
    return bool(
        _ABOUT_ANY_DATA.fullmatch(posixpath.basename(name)) or (backup and name[: backup.start()] in tree.sizes)
    )


def _refuse_unfinished_downloads(tree: Tree, names: list[str]) -> None:
    unfinished = [name for name in names if (found := _DOWNLOAD.search(name)) and kind_by_name(name[: found.start()])]
    if unfinished:
        raise TokenmillError(f"{tree.path} holds {unfinished[0]}, an unfinished download; finish it, or remove it")


def _is_source_tree(tree: Tree, kinds: Kinds) -> bool:
    """Whether source files far outnumber the tables, archives and binary files, and outweigh them."""
    sources = [name for name in _of(kinds, *_SOURCES) if not name.endswith(_GENERATED)]
    fixtures, prose = _of(kinds, *_SHARDS, Kind.BINARY), _of(kinds, *_PROSE)
    is_most = len(sources) >= max(SOURCES_PER_FIXTURE * len(fixtures), len(prose))
    return is_most and tree.total_size(sources) > tree.total_size(fixtures)


def _leave_out_side_files(tree: Tree, kinds: Kinds, options: ReadOptions) -> None:
    """Takes the files that are about the data out of `kinds`."""
    kinds[Kind.MEDIA].clear()
    settings, kinds[Kind.SETTINGS] = kinds[Kind.SETTINGS], []
    if len(settings) > sum(map(len, kinds.values())):  # Then each is a document, whose column has another name.
        kinds[Kind.SHARD] += settings
    numbers, kinds[Kind.NUMBERS] = kinds[Kind.NUMBERS], []
    if not _of(kinds, *_SHARDS, Kind.TEXT):  # Beside those, they are labels or scores.
        kinds[Kind.UNKNOWN] += numbers
    if not (options.column or options.where or options.keep or options.convert) and _is_source_tree(tree, kinds):
        kinds.update({kind: [] for kind in (*_SHARDS, Kind.BINARY)})
    if (options.documents == "line" or options.separator) and not _of(kinds, Kind.UNKNOWN, Kind.CODE):
        kinds[Kind.SHARD], kinds[Kind.TEXT] = _of(kinds, Kind.SHARD, Kind.TEXT), []  # Each holds many documents.
    notes = {name for name in _of(kinds, *Kind) if _is_note(tree, name)}
    if shards := set(_of(kinds, *_SHARDS)) - notes:
        prose = _of(kinds, *_PROSE)
        lists = (name for name in prose if not tree.sizes[name] or is_list_of_files(tree, name))
        notes.update(lists if len(prose) <= MAX_LISTS else ())
    else:  # Beside text files, notes are text too, and only a table such as `metadata.csv` is about them.
        notes &= set(kinds[Kind.SHARD] if set(_of(kinds, *_PROSE)) - notes else ())
    for kind, names in kinds.items():
        kinds[kind] = [name for name in names if name not in notes]
    is_minor = tree.total_size(kinds[Kind.SCRIPT]) < MINOR_SHARE * tree.total_size(_of(kinds, *_SHARDS, Kind.TEXT))
    if not kinds[Kind.CODE] and (is_minor or len(kinds[Kind.SCRIPT]) <= len(shards)):
        kinds[Kind.SCRIPT].clear()


def _is_note(tree: Tree, name: str) -> bool:
    return bool(_NOTE.fullmatch(posixpath.basename(name))) and tree.total_size([name]) < MAX_NOTE_BYTES


def _refuse_ambiguous(tree: Tree, kinds: Kinds, options: ReadOptions) -> None:
    readable: Kinds = {kind: names for kind, names in kinds.items() if names and kind is not Kind.BINARY}
    sizes = {kind: tree.total_size(names) for kind, names in readable.items()}
    groups = {kind.value: sorted(readable[kind]) for kind in sorted(sizes, key=sizes.__getitem__, reverse=True)}
    shards = sorted(_of(kinds, *_SHARDS))
    is_mixture = sizes.keys() == {Kind.SHARD, Kind.TEXT} and min(sizes.values()) >= MINOR_SHARE * sum(sizes.values())
    is_unclear = shards and len(readable) > 1 and not is_mixture  # An archive may lie beside what it unpacks to.
    if shards and not (is_unclear and 2 * tree.total_size(shards) < sum(sizes.values())):
        others = {kind.value: groups[kind.value] for kind in readable if kind not in _SHARDS}
        refuse_overlapping_shards(replace(tree, other_offers=others), shards)
    refuse_mixed_text_splits(tree, sorted(_of(kinds, *_PROSE)), tree.total_size(_of(kinds, *Kind)))
    refuse_copies(tree, _of(kinds, *Kind))
    if is_unclear:
        first, *rest = (f"{label} ({names[0]})" for label, names in groups.items())
        raise tree.ambiguous(f"holds {first} beside {', '.join(rest)}, and not all of them may be data", groups)
    if kinds[Kind.BINARY] and readable and not options.skips:
        problem = f"holds files that are not text, such as {kinds[Kind.BINARY][0]}"
        remedy = ", convert those to text, or pass --on-error skip to leave them out"
        raise tree.ambiguous(problem, {"the others": sorted(_of(readable, *readable))}, remedy)


def _folders_apart(tree: Tree) -> Callable[[str], str | None]:
    """Gives, for a name, the hidden file or the folder that keeps it from being read.

    Were the folders that tokenmill wrote read, a job's own output would change its corpus. In the Hub's cache,
    the files are those of the snapshot, which link to `blobs/`.
    """
    outputs = dict(_outputs(tree))
    if "" in outputs:
        raise TokenmillError(f"{tree.path}: this is {outputs['']}, not text; give the corpus itself")
    hub_caches = {
        cache[1] or "" for name in tree.sizes if "snapshots/" in name and (cache := _HUB_SNAPSHOT.match(name))
    }
    folders = [*outputs, *(root + each for root in hub_caches for each in ("blobs/", "refs/"))]
    apart = re.compile("|".join([*map(re.escape, folders), r"(?:.*?/)??\.[^/]*/?", f".*?{WORK_FOLDER.pattern}/?"]))
    return lambda name: found[0] if (found := apart.match(name)) else None


def _outputs(tree: Tree) -> Iterator[tuple[str, str]]:
    for (sign, *others), what in _OUTPUTS.items():
        for prefix in tree.folders_with(sign):
            if all(prefix + other in tree.sizes for other in others):
                yield prefix, what


def _saved_datasets(tree: Tree, apart: Callable[[str], str | None]) -> tuple[set[str], set[str]]:
    """The files of rows that `save_to_disk` wrote, and the other files there: caches, which would repeat the rows."""
    folders = [each for each in tree.folders_with(_STATE) if each + _INFO in tree.sizes and not apart(each + _INFO)]
    rows = {
        each: [each + file["filename"] for file in _read_list(tree, each + _STATE, "_data_files")] for each in folders
    }
    saved = {name for names in rows.values() for name in names}
    if missing := sorted(saved - tree.sizes.keys()):
        raise TokenmillError(
            f"{tree.path} lacks {missing[0]}, which its {_STATE} lists; save or copy the dataset again"
        )
    for each in tree.folders_with(_SPLITS):
        splits = [] if apart(each + _SPLITS) else _read_list(tree, each + _SPLITS, "splits")
        if len(groups := {split: rows[f"{each}{split}/"] for split in splits if f"{each}{split}/" in rows}) > 1:
            raise tree.ambiguous(f"holds several splits of a dataset ({', '.join(groups)})", groups)
    return saved, {
        name for name in tree.sizes if name.startswith(tuple(folders)) and name not in saved
    } if rows else set()


def _read_list(tree: Tree, name: str, key: str) -> list[Any]:
    try:
        return list(json.loads(tree.read_head(name, MAX_STATE_BYTES))[key])
    except (ValueError, KeyError, TypeError):
        raise TokenmillError(f"{tree.path}/{name} is damaged; save or copy the dataset again") from None


def _of(kinds: Kinds, *wanted: Kind) -> list[str]:
    return [name for kind in wanted for name in kinds[kind]]


def _first(names: list[str], most: int) -> list[str]:
    return names if len(names) <= most else [*names[:most], f"and {len(names) - most:,} more"]
