"""Refuses files that do not belong in one corpus: a dataset's splits, subsets or versions, and copies of a file."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from tokenmill.corpus.files import COMPRESSED
from tokenmill.corpus.tree import Tree, compile_glob, group_by, suffix_of
from tokenmill.errors import TokenmillError

CARD, CARD_BYTES = "README.md", 1 << 22  # A dataset card of the Hugging Face Hub.
COMMIT_BYTES = 1 << 24
TRAIN, UNNAMED = "train", "other files"

# The words of `datasets`, and `holdout`. Each must stand between two of `-._= 0-9` or at an end of a name, or be
# followed by a capital, as in `testData`.
_SPLIT_WORD = re.compile(
    r"(?<![^-._= 0-9/])(?:(?P<train>train|training)|(?P<validation>validation|valid|dev|val|holdout|held-?out)"
    r"|(?P<test>test|testing|eval|evaluation))(?:(?![^-._ 0-9/])|(?-i:(?<=[a-z])(?=[A-Z])))",
    re.IGNORECASE,
)
_VERSION_FOLDER = re.compile(r"(.*/)?(v\d+(?:[._]\d+)*|snapshots/[0-9a-f]{40})/")
_SECOND_DOWNLOAD = re.compile(r"(?<=[a-z])\.\d$| ?\(\d\)(?=\.[\w.]+$)")  # wget's `x.jsonl.1`; a browser's `x (1).jsonl`
_DELTA_COMMIT = re.compile(r"(.*/)?_delta_log/\d{20}\.json")
_SHARD_OF_SPLIT = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*")  # `datasets` takes any name here for a split.
_SAMPLE_FOLDER = re.compile(r"(?:^|/)samples?/")  # FineWeb and RedPajama repeat some of their documents there.
_COMPRESSION = re.compile(rf"\.({'|'.join(COMPRESSED)})$", re.IGNORECASE)
_FRONT_MATTER = re.compile(rb"---\r?\n(.*?)\r?\n---", re.DOTALL)

Groups = dict[str, list[str]]


def group_by_split(names: Collection[str]) -> Groups:
    """By the words in their names, below the folder that they share. A held-out split's word wins over `train`."""
    start = posixpath.commonprefix(list(names)).rfind("/") + 1

    def split_of(name: str) -> str:
        splits = [str(found.lastgroup) for found in _SPLIT_WORD.finditer(name[start:])]
        return next((split for split in reversed(splits) if split != TRAIN), TRAIN if splits else UNNAMED)

    groups = group_by(names, split_of)
    return {split: groups[split] for split in (TRAIN, UNNAMED, "validation", "test") if split in groups}


def is_held_out_mixed_in(groups: Groups) -> bool:
    return len(groups) > 1 and not groups.keys() <= {TRAIN, UNNAMED}


def refuse_overlapping_shards(tree: Tree, shards: list[str]) -> None:
    """For the sorted shards of a folder. Dataset cards know their subsets and splits best, and then their names."""
    _refuse_versions(tree, shards)
    for folder in tree.folders_with(CARD):
        below = shards[bisect_left(shards, folder) : bisect_left(shards, folder + "\U0010ffff")]
        groups = _group_by_card(tree, folder, below) if below else {}
        if groups and not any(len(names) == len(below) for names in groups.values()):
            rest = set(shards).difference(*groups.values())
            groups |= {UNNAMED: [name for name in shards if name in rest]} if rest else {}
            raise tree.ambiguous(f"holds several subsets or splits of a dataset, as its {folder}{CARD} says", groups)
    groups = group_by(shards, lambda name: "samples" if _SAMPLE_FOLDER.search(name) else "the data")
    if len(groups) > 1:
        raise tree.ambiguous("holds data and samples, which may repeat it", dict(sorted(groups.items(), reverse=True)))
    if len(groups := group_by(shards, _named_split)) > 1 and UNNAMED not in groups:
        _refuse_splits(tree, dict(sorted(groups.items(), key=lambda item: not item[0].startswith(TRAIN))))
    refuse_mixed_splits(tree, shards)
    refuse_copies(tree, shards, lambda name: name.removesuffix(suffix_of(name)))
    if again := {name for name in shards if name != (first := _SECOND_DOWNLOAD.sub("", name)) and first in tree.sizes}:
        groups = {"without such copies": [name for name in shards if name not in again], "the copies": sorted(again)}
        raise tree.ambiguous(f"holds {min(again)}, which may be a second download of the file beside it", groups)


def refuse_changed_tables(tree: Tree) -> None:
    """A Delta table keeps the files that it has replaced. Only one whose whole log removes nothing is plain Parquet."""
    for name in tree.sizes:
        if "_delta_log/" in name and (found := _DELTA_COMMIT.fullmatch(name)):
            is_whole = f"{found[1] or ''}_delta_log/{0:020}.json" in tree.sizes
            if not is_whole or re.search(rb'(?m)^\{\s*"remove"', tree.read_head(name, COMMIT_BYTES)):
                raise TokenmillError(
                    f"{tree.path} holds a Delta table ({name}) whose files may have deleted or replaced rows; write "
                    "its current rows as plain Parquet, or in Python pass DeltaTable(path).to_pyarrow_table()"
                )


def refuse_mixed_splits(tree: Tree, shards: Collection[str]) -> None:
    if is_held_out_mixed_in(groups := group_by_split(shards)):
        _refuse_splits(tree, groups)


def refuse_mixed_text_splits(tree: Tree, texts: Collection[str], all_bytes: int) -> None:
    """A title may have `test` in it by chance. So text files are splits only if two splits hold most of the bytes."""
    groups = group_by_split(texts)
    named = [names for split, names in groups.items() if split != UNNAMED]
    if len(named) > 1 and 2 * sum(map(tree.total_size, named)) > all_bytes:
        _refuse_splits(tree, dict(sorted(groups.items(), key=lambda item: item[0] == UNNAMED)))


def refuse_copies(
    tree: Tree, names: Collection[str], identify: Callable[[str], str] = lambda name: _COMPRESSION.sub("", name)
) -> None:
    """Fails if `identify` gives two files one name: by default, a file and a compressed copy of it."""
    seen: dict[str, str] = {}
    for name in names:
        if (first := seen.setdefault(identify(name), name)) != name:
            forms = suffix_of(first), suffix_of(name)
            groups = {f"without the {form or 'bare'} copies": _without(names, form, identify) for form in forms[::-1]}
            raise tree.ambiguous(f"holds both {first} and {name}, so each document may be there twice", groups)


def _without(names: Collection[str], suffix: str, identify: Callable[[str], str]) -> list[str]:
    """One copy of each file, which is one with `suffix` only if there is no other."""
    return [min(copies, key=lambda name: suffix_of(name) == suffix) for copies in group_by(names, identify).values()]


def _refuse_versions(tree: Tree, shards: Collection[str]) -> None:
    """Fails for shards in folders such as `v1/` and `v2/` that lie side by side."""
    groups = group_by(shards, lambda name: found[0] if (found := _VERSION_FOLDER.match(name)) else UNNAMED)
    parents = [posixpath.dirname(folder.rstrip("/")) for folder in groups if folder != UNNAMED]
    if len(set(parents)) < len(parents):
        raise tree.ambiguous("holds several versions of a dataset, which may repeat each other", groups)


def _refuse_splits(tree: Tree, groups: Groups) -> None:
    splits = ", ".join(groups)
    raise tree.ambiguous(f"holds several splits of a dataset ({splits}), which would be trained on together", groups)


def _named_split(name: str) -> str:
    return found[1] if (found := _SHARD_OF_SPLIT.fullmatch(name)) else UNNAMED


def _group_by_card(tree: Tree, folder: str, shards: Collection[str]) -> Groups:
    """The shards of each subset and split that the card lists. They may overlap. Any other card gives none."""
    groups: Groups = {}
    if tree.sizes[folder + CARD] and (front := _FRONT_MATTER.match(tree.read_head(folder + CARD, CARD_BYTES))):
        import yaml

        with suppress(yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError):
            for label, patterns in _data_files(yaml.safe_load(front[1])["configs"]):
                matches = re.compile("|".join(compile_glob(each).pattern for each in patterns)).match
                if names := [name for name in shards if matches(name.removeprefix(folder))]:
                    groups[label] = names
    return groups


def _data_files(configs: list[Any]) -> Iterator[tuple[str, list[str]]]:
    """Each split's globs. `data_files` is a glob, a list of them, or a list of `split` and `path`."""
    for config in configs:
        files: Any = config.get("data_files") or f"{config['data_dir']}/**"
        is_by_split = isinstance(files, list) and isinstance(files[0], dict)
        entries: list[Any] = files if is_by_split else [{"split": TRAIN, "path": files}]
        for entry in entries:
            paths = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
            yield f"{config['config_name']}, {entry['split']}", [posixpath.normpath(path) for path in paths]
