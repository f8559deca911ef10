"""The files of a folder or archive by their relative names, and the globs that an error offers for some of them."""

import glob
import posixpath
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import TypeVar

from tokenmill.corpus.files import COMPRESSED
from tokenmill.errors import TokenmillError

MAX_GROUPS, MAX_GLOBS = 12, 30  # In one error.

Item = TypeVar("Item")
Key = TypeVar("Key")

_SUFFIX = re.compile(rf"(?<=[^/])(\.[a-z]\w{{0,9}})?(\.({'|'.join(COMPRESSED)}))?$", re.IGNORECASE)


def suffix_of(name: str) -> str:
    """The extension with that of a compression: `.json.gz`. A number, as in `part.001`, is none."""
    found = _SUFFIX.search(name, max(len(name) - 16, 0))
    return found[0] if found else ""


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def compile_glob(pattern: str) -> re.Pattern[str]:
    from fsspec.utils import glob_translate

    return re.compile(glob_translate(pattern))


@dataclass(frozen=True)
class Tree:
    """`sizes` has every file under `path` in order, by its name with `/` in it. What is no regular file has None."""

    path: str
    sizes: Mapping[str, int | None]
    read_head: Callable[[str, int], bytes]  # So many of a file's first bytes, unpacked.
    is_archive: bool = False
    other_offers: Mapping[str, Collection[str]] = field(default_factory=dict)  # Groups that every error offers last.

    def folders_with(self, name: str) -> list[str]:
        """Each with a `/` at its end; the top one is ""."""
        return [each.removesuffix(name) for each in self.sizes if each == name or each.endswith(f"/{name}")]

    def total_size(self, names: Collection[str]) -> int:
        return sum(self.sizes[name] or 0 for name in names)

    def ambiguous(self, problem: str, groups: Mapping[str, Collection[str]], other_remedy: str = "") -> TokenmillError:
        """The error that offers, for each group of files, globs that take exactly those."""
        folder, *outer = self.path.partition("::")  # As in `zip://inner::s3://bucket/a.zip`.
        root, end = ("", "") if self.is_archive else (f"{folder.rstrip('/')}/", "".join(outer))
        offers, groups = [], {**groups, **self.other_offers}
        for label, names in list(groups.items())[:MAX_GROUPS]:
            globs = [shlex.quote(glob.escape(root) + each + end) for each in self._globs_for(names)]
            offers.append(f"{label}: {' '.join(globs if len(globs) <= MAX_GLOBS else [*globs[:3], 'and more'])}")
        offers += [f"and {len(groups) - MAX_GROUPS:,} more"] * (len(groups) > MAX_GROUPS)
        remedy = "unpack it, and give the files that you want" if self.is_archive else "give the files that you want"
        return TokenmillError(f"{self.path} {problem}; {remedy}{other_remedy}. {'; '.join(offers)}")

    def _globs_for(self, names: Collection[str]) -> list[str]:
        """Takes, for the first name that is not yet covered, the glob that covers most and matches no other file."""
        wanted, left, globs = set(names), list(names), list[str]()
        others = [name for name in self.sizes if name not in wanted and "/." not in f"/{name}"]
        covered = list[str]()
        while left and len(globs) <= MAX_GLOBS:
            best, rest = "", left
            for candidate in _candidates(left[0]):
                matches = compile_glob(candidate).match
                if not rest or any(map(matches, chain(others, covered))):
                    continue
                if len(missed := [name for name in left if not matches(name)]) < len(rest):
                    best, rest = candidate, missed
            globs.append(best)
            covered += set(left).difference(rest)
            left = rest
        return globs


def _candidates(name: str) -> Iterator[str]:
    """Globs that match `name`, the plainest first.

    For `en/c4-train.01.json`, they include `en/*.json`, `en/*train*.json`, `**/c4-train.*.json` and the name itself.
    """
    *folders, base = name.split("/")
    suffix = suffix_of(base)
    stem, folders = base.removesuffix(suffix), list(map(glob.escape, folders))
    words = [f"{'*' * bool(word.start())}{word[0]}*" for word in re.finditer(r"[^\W\d_]{3,}", stem)]
    numbered = re.sub(r"\d+", "*", glob.escape(stem))
    any_language = re.sub(r"(?<![A-Za-z])[a-z]{2,3}(?![A-Za-z])", lambda code: "?" * len(code[0]), numbered, count=1)
    stems = ["*", glob.escape(stem), *words, numbered, any_language]
    places = [posixpath.join("", *folders)]
    places += [posixpath.join(*folders[:depth], "**") for depth in range(len(folders), -1, -1)]
    places += [f"**/{folder}/**" for folder in folders[1:]]
    places += [posixpath.join(*folders[:depth], *"*" * (len(folders) - depth)) for depth in range(len(folders))][::-1]
    for each in stems:
        yield from (posixpath.join(place, each + glob.escape(suffix)) for place in places)
