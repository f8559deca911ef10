"""Whether a finished store is the one that a job would write, or the start of it; and if not, what differs."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tokenmill.corpus.files import File
from tokenmill.errors import TokenmillError
from tokenmill.files.folders import Folder
from tokenmill.pretokenize.unicode_names import describe_difference
from tokenmill.pretokenize.unicode_version import advise_install
from tokenmill.store.inputs import UNLISTED, Input, resolve
from tokenmill.store.manifest import MANIFEST, READER_RULES, SPEC, StoreSettings
from tokenmill.store.sources import Sources
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import DECIDING_FIELDS, differing_field

MAX_EMPTY_SHARE = 0.1  # With more empty documents, an earlier release may have missed a file's column.
SEARCHED_INPUTS = 1 << 21  # In all tries together, to find the files of a store that does not list them.

ANOTHER_CORPUS = "made from another corpus"


class Differs(Exception):
    """Completes the sentence "This is a token store ...", and may offer a way out besides replacing it."""

    def __init__(self, difference: str, remedy: str = "") -> None:
        self.difference, self.remedy = difference, remedy

    def as_error(self, subject: str, remedy: str) -> TokenmillError:
        return TokenmillError(f"{subject} {self.difference}; {', '.join(filter(None, (self.remedy, remedy)))}")


class Match(NamedTuple):
    """How the inputs of a corpus, by their positions, relate to those of a store."""

    kept: list[Input]  # The store's, in its order, with the paths and versions that they have now.
    positions: list[int]  # Of those.
    touched: list[int]  # Those of `kept` that must be encoded again, to compare them with the store.
    doubtful: list[int]  # Those of `kept` that must be if an earlier release read their format otherwise.
    new: list[int]


def require_same_options(found: StoreSettings, wanted: StoreSettings) -> None:
    if found.made_by:
        raise Differs(
            f"that was {'copied from another' if found.made_by == 'copy' else 'imported'}, not tokenized here"
        )
    if (found.chat is None) != (wanted.chat is None):
        raise Differs(f"made {'with' if found.chat else 'without'} --chat")
    if (old := found.chat) and (new := wanted.chat):
        if old.loss != new.loss:
            raise Differs(f"made with --loss {old.loss}, not {new.loss}")
        if old.templates != new.templates:
            raise Differs("made with another chat template")
        if old.date != new.date:
            raise Differs(f"whose date is {old.date}")
        before, after = old.tokens | (old.arguments or {}), new.tokens | (new.arguments or {})
        if found.is_outdated:  # It may not list the EOS, which is now added to some turns. Its ids will be compared.
            before = new.tokens | before
        if before != after:
            name = min(name for name in before | after if before.get(name, ...) != after.get(name, ...))
            raise Differs(f"whose chat template got {f'{name}={before[name]!r}' if name in before else f'no {name}'}")
    for option in ("bos", "eos", "parse_special", "vocab_size"):
        if getattr(found, option) != getattr(wanted, option):
            raise Differs(f"made with {option}={getattr(found, option)}, not {getattr(wanted, option)}")


def require_same_tables(found: StoreSettings, wanted: StoreSettings) -> None:
    if difference := describe_difference(found.unicode_tables, wanted.unicode_tables):
        raise Differs(
            f"that this job cannot add to, as the two have {difference}", advise_install(found.unicode_tables)
        )


def require_same_job(found: StoreSettings, wanted: StoreSettings, difference: Differs | None = None) -> None:
    """For a store of which only the settings are known, and perhaps the `difference` in its inputs."""
    for name in sorted(found.tokenizer | wanted.tokenizer):
        if found.tokenizer.get(name) != wanted.tokenizer.get(name):
            raise Differs(f"made with another tokenizer (its {name} differs)")
    require_same_options(found, wanted)
    require_same_tables(found, wanted)
    if found.is_outdated:
        raise Differs("begun by a release that renders conversations otherwise")
    if found.corpus != wanted.corpus or wanted.corpus is None:
        raise difference or _another_corpus(found.corpus, wanted.corpus)


def harmless_difference(store: Store, files: dict[str, bytes]) -> str | None:
    """Where the files of a tokenizer differ from the store's. Raises if that could change an id."""
    held = {name: store.tokenizer_file(name) for name in store.manifest.settings.tokenizer}
    if held[SPEC] != files[SPEC] and (field := differing_field(held[SPEC], files[SPEC], DECIDING_FIELDS)):
        raise Differs(f"made with another tokenizer ({field} differs in {SPEC})")
    for name in sorted(held | files):
        if held.get(name) != files.get(name):
            with suppress(ValueError, TypeError, AttributeError):  # Not every file is a JSON object.
                if field := differing_field(held.get(name, b"{}"), files.get(name, b"{}")):
                    return f"{field} in {name}"
            return name
    return None


def match_store(store: Store, sources: Sources, append: bool) -> Match:
    """Raises unless the corpus has all of the store's inputs and, unless it is to `append`, no others."""
    settings, statistics = store.manifest.settings, store.manifest.statistics
    is_same = settings.corpus is not None and settings.corpus == sources.fingerprint
    is_older = settings.readers != READER_RULES and not settings.chat
    if is_same and not (is_older or settings.is_outdated):
        return Match([], [], [], [], [])
    held = store.inputs()
    if held is None and (append or is_same):
        held = _recognised(store, sources)
    if held is None or any(each.version is None and each.options != UNLISTED for each in held):
        younger = [sources.inputs[at] for at in _younger(store, sources.inputs)[:1]]
        raise _another_corpus(settings.corpus, sources.fingerprint, younger)
    match = _match_inputs(held, sources, store.folder, append)
    if is_older or settings.is_outdated:
        may_lack_text = statistics["empty"] > MAX_EMPTY_SHARE * statistics["documents"]
        for at, each in enumerate(match.kept):
            is_rows = each.file and File(each.file).format not in (None, "text")
            if each.options != UNLISTED and (
                settings.is_outdated or (each.file and not is_rows) or (is_rows and may_lack_text)
            ):
                (match.touched if settings.is_outdated or is_rows else match.doubtful).append(at)
    return match


def match_unfinished(held: list[Input], sources: Sources, folder: Folder, append: bool) -> list[int]:
    """The positions of a stopped run's inputs in the corpus. Raises if it cannot go on with them."""
    match = _match_inputs(held, sources, folder, append)
    if match.touched:
        raise Differs(f"{ANOTHER_CORPUS} ({name_input(held[match.touched[0]])} was touched, moved or changed)")
    return match.positions


def _match_inputs(held: list[Input], sources: Sources, folder: Folder, append: bool) -> Match:
    given, match = sources.inputs, Match([], [], [], [], [])
    finder = _InputFinder(given, held, folder)
    for at, old in enumerate(held):
        if old.options != UNLISTED:
            position, is_certain = finder.take(old)
            if position is None:
                raise _missing(old, sources.fingerprint, append)
            _require_alike(old._replace(file=given[position].file), now := given[position], append)
            match.positions.append(position)
            match.touched.extend([at] * (now.version != old.version or not is_certain))
            old = old._replace(file=now.file, version=now.version)
        match.kept.append(old)
    match.new.extend(sorted(set(range(len(given))) - set(match.positions)))
    if not append and match.new:
        raise Differs(f"{ANOTHER_CORPUS} ({name_input(given[match.new[0]])} is new)", "use --append to add to it")
    if not append and match.positions != sorted(match.positions):
        raise Differs("that has these inputs in another order", "use --append to take it as it is")
    return match


class _InputFinder:
    """Finds a store's inputs among those that are given now, though the corpus, or its whole project, has moved."""

    def __init__(self, given: list[Input], held: list[Input], folder: Folder) -> None:
        self._given, self._folder, self._held = given, folder, {each.file for each in held}
        self._moves: list[tuple[str, str]] = []  # The old and the new start of some paths.
        self._waiting: dict[tuple[str | None, str | None], deque[int]] = defaultdict(deque)
        for position, each in enumerate(given):  # A file goes by its name, and anything else by its content.
            self._waiting[each.file, None if each.file else each.version].append(position)

    def take(self, old: Input) -> tuple[int | None, bool]:
        """An input's position, if it is there; and whether its path is the same, or the same from the store."""
        if found := self._waiting.get((old.file, None if old.file else old.version)):
            return found.popleft(), True
        if (moved := resolve(self._folder, old.relative)) and (found := self._waiting.get((moved, None))):
            return found.popleft(), True
        for path in self._guess_paths(old.file, old.size) if old.file else ():
            if path not in self._held and (found := self._waiting.get((path, None))):
                return found.popleft(), False
        return None, False

    def _guess_paths(self, path: str, size: int | None) -> Iterator[str]:
        """Tries the moves that other files made; and then the file of the same size whose path ends most alike."""
        yield from (new + path.removeprefix(old) for old, new in self._moves if path.startswith(old))
        name = os.path.basename(path)
        free = (each.file for each in self._given if each.size == size and self._waiting.get((each.file, None)))
        alike = [file for file in free if file and file not in self._held and os.path.basename(file) == name]
        ends = {file: len(os.path.commonprefix([file[::-1], path[::-1]])) for file in alike}  # noqa: RUF071
        if best := max(ends, key=ends.__getitem__, default=None):
            self._moves.append((path[: -ends[best]], best[: -ends[best]]))
            yield best


def _recognised(store: Store, sources: Sources) -> list[Input] | None:
    """The inputs of a store that has only their fingerprint. Which document came from which of them stays unknown."""
    for positions in _likely_subsets(store, sources.inputs):
        if store.manifest.settings.corpus and sources.only(positions).fingerprint == store.manifest.settings.corpus:
            documents = sum(part.documents for part in store.manifest.parts)
            unlisted = Input(None, None, None, UNLISTED, documents, documents)
            return [unlisted, *(sources.inputs[position] for position in positions)]
    return None


def _likely_subsets(store: Store, inputs: list[Input]) -> Iterator[Sequence[int]]:
    """The files that are older than the store, and then ever fewer of the first inputs."""
    yield sorted(set(range(len(inputs))) - set(_younger(store, inputs)))
    for count in range(len(inputs), 0, -1)[: SEARCHED_INPUTS // len(inputs) + 1]:
        yield range(count)


def _younger(store: Store, inputs: list[Input]) -> list[int]:
    """The positions of the files that were modified after the store was written. Only local ones tell."""
    with suppress(OSError):
        written = os.path.getmtime(f"{store.folder}/{MANIFEST}")
        return [at for at, each in enumerate(inputs) if each.file and os.path.getmtime(each.file) > written]
    return []


def name_input(each: Input) -> str:
    return each.file or "a source that is not a file"


def _require_alike(old: Input, now: Input, append: bool) -> None:
    if old.options != now.options:
        before, after = json.loads(old.options), json.loads(now.options)
        if append and "on_error" not in before:  # Then it had no bad row, so a new file may need another `on_error`.
            after.pop("on_error", None)
        if option := next((name for name in sorted(before | after) if before.get(name) != after.get(name)), None):
            then = f"with {option}={before[option]!r}" if option in before else f"without {option}={after[option]!r}"
            remedy = "append with the options that it was read with" if append else ""
            raise Differs(f"{ANOTHER_CORPUS} ({name_input(old)} was read {then})", remedy)
    if old.size != now.size:
        raise Differs(f"{ANOTHER_CORPUS} ({name_input(old)} has changed)")


def _missing(old: Input, wanted: str | None, append: bool) -> Differs:
    if old.file is None and wanted is None:
        return _another_corpus(None, wanted)
    remedy = "give --append the old inputs as well as the new" if append else ""
    return Differs(f"{ANOTHER_CORPUS} ({name_input(old)} is {'missing' if old.file else 'changed or missing'})", remedy)


def _another_corpus(found: str | None, wanted: str | None, younger: Sequence[Input] = ()) -> Differs:
    if wanted is None:
        return Differs("that may or may not be of this corpus, which can be read only once (name it with fingerprint=)")
    if found is None:
        return Differs("that may or may not be of this corpus, since it was made without a fingerprint=")
    if younger:
        return Differs(f"{ANOTHER_CORPUS} ({name_input(younger[0])} was added, touched or changed since)")
    return Differs(f"{ANOTHER_CORPUS} (its files, reading options or fingerprint have changed)")
