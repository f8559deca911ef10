"""Refuses files that do not belong in one corpus: a dataset's splits or subsets, and two copies of one file."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from tokenmill.corpus.files import COMPRESSED
from tokenmill.corpus.tree import Tree, compile_glob, group_by, suffix_of

CARD, CARD_BYTES = "README.md", 1 << 22  # A dataset card of the Hugging Face Hub.
TRAIN, UNNAMED = "train", "other files"

# The words of `datasets`, and `holdout`. Each must stand between two of `-._ 0-9`, or at an end of a name.
_SPLIT_WORD = re.compile(
    r"(?<![^-._ 0-9/])(?:(?P<train>train|training)|(?P<validation>validation|valid|dev|val|holdout|held-?out)"
    r"|(?P<test>test|testing|eval|evaluation))(?![^-._ 0-9/])",
    re.IGNORECASE,
)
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


def refuse_overlapping_shards(tree: Tree, shards: Collection[str]) -> None:
    """For the shards of a folder. Its dataset card knows their subsets and splits best, and then their names."""
    if (groups := _group_by_card(tree, shards)) and not any(len(names) == len(shards) for names in groups.values()):
        raise tree.ambiguous(f"holds several subsets or splits of a dataset, as its {CARD} says", groups)
    groups = group_by(shards, lambda name: "samples" if _SAMPLE_FOLDER.search(name) else "the data")
    if len(groups) > 1:
        raise tree.ambiguous("holds data and samples, which may repeat it", dict(sorted(groups.items(), reverse=True)))
    if len(groups := group_by(shards, _named_split)) > 1 and UNNAMED not in groups:
        _refuse_splits(tree, dict(sorted(groups.items(), key=lambda item: not item[0].startswith(TRAIN))))
    refuse_mixed_splits(tree, shards)
    refuse_copies(tree, shards, lambda name: name.removesuffix(suffix_of(name)))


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


def _refuse_splits(tree: Tree, groups: Groups) -> None:
    splits = ", ".join(split for split in groups if split != UNNAMED)
    raise tree.ambiguous(f"holds several splits of a dataset ({splits}), which would be trained on together", groups)


def _named_split(name: str) -> str:
    return found[1] if (found := _SHARD_OF_SPLIT.fullmatch(name)) else UNNAMED


def _group_by_card(tree: Tree, shards: Collection[str]) -> Groups:
    """The shards of each subset and split that the card lists. They may overlap. Any other card gives none."""
    groups: Groups = {}
    if CARD in tree.sizes and (front := _FRONT_MATTER.match(tree.read_head(CARD, CARD_BYTES))):
        import yaml

        with suppress(yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError):
            for label, patterns in _data_files(yaml.safe_load(front[1])["configs"]):
                matches = re.compile("|".join(compile_glob(each).pattern for each in patterns)).match
                if names := list(filter(matches, shards)):
                    groups[label] = names
    if groups and (rest := set(shards).difference(*groups.values())):
        groups[UNNAMED] = [name for name in shards if name in rest]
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
