"""The files of one finished store, each checked against the manifest as it is used."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import orjson
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.storage.mapping import mapped, mapped_files
from tokenmill.storage.remote import is_web
from tokenmill.store.cache import cached, content_of
from tokenmill.store.inputs import Input, Origins, parse_inputs
from tokenmill.store.manifest import JOB, MANIFEST, REBUILD, SPEC, TOKENIZER, Manifest, Part, digest, inputs_name
from tokenmill.store.megatron import Index
from tokenmill.types import Bytes

MAX_MAPPED = 40_000  # Files, in the whole process. Past this, indexes are mapped anew as they are needed.
CHECKED_AT_OPEN = 2048  # A store of more parts has each checked at its first use, so that it still opens at once.
MAX_SUBFOLDERS = 20  # That are searched for stores, to improve an error.

Piece = tuple[int, memoryview]  # A position in a file, and the memory to fill from there.


class Store:
    """A store as it was when it was opened: what is appended later stays out of sight, in its pickles too.

    It holds no file open between calls, so any number of threads, forks, parts and stores will do.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._local = f"{folder}{os.sep}" if isinstance(folder, LocalFolder) else None
        self._stamp = self._manifest_stamp()
        self.manifest = self._current_manifest()
        self._indexes: dict[str, Index] = {}
        self._sound_indexes: set[str] = set()
        self.identity = _identity(self.manifest)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.identity, len(self.manifest.parts), self.manifest.ledger)

    @property
    def is_remote(self) -> bool:
        return self._local is None

    def check_sizes(self) -> None:
        if len(self.manifest.parts) <= CHECKED_AT_OPEN and not is_web(str(self.folder)):  # Web servers list nothing.
            found = self.folder.sizes()
            for part in self.manifest.parts:
                for name, size in part.file_sizes(self.manifest.settings.dtype).items():
                    self._require_size(name, found.get(name), size)

    def tokenizer_file(self, name: str) -> bytes:
        return self._checked(f"{TOKENIZER}/{name}", self.manifest.settings.tokenizer[name])

    def inputs(self) -> list[Input] | None:
        """What the store was made from, if it says."""
        checksum = self.manifest.inputs_xxh3
        if checksum and self.folder.size(inputs_name(checksum)) is None:  # Appending puts a longer list in its place.
            self.require_unchanged()
            checksum = self._current_manifest().inputs_xxh3
        return parse_inputs(self._checked(inputs_name(checksum), checksum)) if checksum else None

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.inputs())

    def index(self, part: Part) -> Index:
        """A part's index, which stays mapped for the next call."""
        if (index := self._indexes.get(part.name)) is None:
            if mapped_files() > MAX_MAPPED:
                self._indexes.clear()
            index = self._indexes[part.name] = self.open_index(part)
        return index

    def has_index(self, part: Part) -> bool:
        return part.name in self._indexes

    def open_index(self, part: Part) -> Index:
        """A remote index is downloaded once, into the user's cache."""
        name = f"{part.name}.idx"
        if isinstance(self.folder, LocalFolder):
            content = self.map_file(name, part.idx_bytes)
            if part.name not in self._sound_indexes and digest(content) != part.idx_xxh3:
                self._damaged(name, "its checksum is wrong")
            self._sound_indexes.add(part.name)
        else:
            copy = f"{part.idx_xxh3}.idx"
            content = content_of(cached(self.folder, copy, lambda file: file.write(self._checked(name, part.idx_xxh3))))
        return Index(content, self.manifest.settings.dtype, part.tokens)

    def map_file(self, name: str, size: int) -> Bytes:
        """A local file of `size` bytes, mapped into memory for as long as the array is kept."""
        try:
            with open(f"{self._local}{name}", "rb") as file:
                self._require_size(name, os.fstat(file.fileno()).st_size, size)
                return mapped(file)
        except OSError as error:
            self._unreadable(name, error)

    def fill(self, name: str, size: int, pieces: list[Piece]) -> None:
        """Reads pieces of a file of `size` bytes, in the order of their positions. If remote, that is one request."""
        if self._local is None:
            first = pieces[0][0]
            content = memoryview(self._range(name, first, max(start + len(target) for start, target in pieces)))
            for start, target in pieces:
                target[:] = content[start - first : start - first + len(target)]
            return
        try:
            with open(self._local + name, "rb", buffering=0) as file:
                self._require_size(name, file.seek(0, os.SEEK_END), size)
                for start, target in pieces:
                    file.seek(start)
                    while target:  # One call reads at most 2 GiB.
                        target = target[file.readinto(target) or self._damaged(name, "it ends early") :]
        except OSError as error:
            self._unreadable(name, error)

    def stream(self, name: str, size: int, checksum: str, step: int, threads: int = 1) -> Iterator[bytes]:
        """A file of `size` bytes, `step` at a time. Raises at the end if they are not those that were written."""
        found = xxhash.xxh3_64()
        starts = range(0, size, step)
        threads = max(min(threads, len(starts)), 1)
        for content in ordered_map(lambda start: self._range(name, start, min(start + step, size)), starts, threads):
            found.update(content)
            yield content
        if found.hexdigest() != checksum:
            self._damaged(name, "its checksum is wrong")

    def require_unchanged(self) -> None:
        """Overwriting deletes the manifest first, so what was read before this check came from the store opened."""
        stamp = self._manifest_stamp()
        if stamp != self._stamp:
            if stamp is None or _identity(self._current_manifest(), len(self.manifest.parts)) != self.identity:
                raise _replaced(self.folder)
            self._stamp = stamp

    def _checked(self, name: str, checksum: str) -> bytes:
        try:
            content = self.folder.read(name)
        except FileNotFoundError as error:
            self._unreadable(name, error)
        if digest(content) != checksum:
            self._damaged(name, "its checksum is wrong")
        return content

    def _range(self, name: str, start: int, stop: int) -> bytes:
        try:
            content = self.folder.read(name, start, stop)
        except FileNotFoundError as error:
            self._unreadable(name, error)
        if len(content) != stop - start:
            self._damaged(name, "it ends early")
        return content

    def _require_size(self, name: str, found: int | None, expected: int) -> None:
        if found != expected:
            self._damaged(name, "it is missing" if found is None else f"it has {found:,} bytes instead of {expected:,}")

    def _unreadable(self, name: str, error: OSError) -> NoReturn:
        if isinstance(error, FileNotFoundError):
            self._damaged(name, "it is missing")
        raise TokenmillError(f"cannot read {self.folder}/{name}: {error.strerror or error}") from error

    def _damaged(self, name: str, cause: str) -> NoReturn:
        self.require_unchanged()  # A file that looks damaged may only belong to a newer store.
        raise TokenmillError(f"{self.folder}/{name} is damaged: {cause}; {REBUILD}") from None

    def _manifest_stamp(self) -> tuple[int, ...] | None:
        if self._local:
            with suppress(OSError):
                status = os.stat(self._local + MANIFEST)
                return status.st_ino, status.st_ctime_ns, status.st_size
        return None

    def _current_manifest(self) -> Manifest:
        try:
            return Manifest.parse(self.folder.read(MANIFEST), self.folder)
        except FileNotFoundError:
            raise TokenmillError(f"{self.folder} {_why_no_store(self.folder)}") from None


def _why_no_store(folder: Folder) -> str:
    if folder.size(JOB) is not None:
        return "is an unfinished token store; run the same tokenize again to finish it"
    with suppress(TokenmillError):  # Not every server lists its folders.
        subfolders = sorted(name for name, size in folder.sizes().items() if size is None)[:MAX_SUBFOLDERS]
        if stores := [name for name in subfolders if folder.size(f"{name}/{MANIFEST}")]:
            return f"is not a token store, but holds some ({', '.join(stores)}); name the subfolder of one"
    return f"is not a token store, as it has no {MANIFEST}; give the output folder of tokenize"


def _identity(manifest: Manifest, parts: int | None = None) -> str:
    """Stands for the ids in the first so many parts, by default all, and for what they mean."""
    settings = manifest.settings
    return digest(
        orjson.dumps([settings.tokenizer.get(SPEC), settings.dtype, *(part.values for part in manifest.parts[:parts])])
    )


def _replaced(folder: Folder) -> TokenmillError:
    return TokenmillError(f"the token store {folder} was replaced or removed after it was opened; open it again")


def _reopen(folder: Folder, identity: str, parts: int, ledger: dict[str, int]) -> Store:
    store = Store(folder)
    if store.identity != identity:
        store.manifest, store.identity = (
            replace(store.manifest, parts=store.manifest.parts[:parts], ledger=ledger),
            identity,
        )
        if _identity(store.manifest) != identity:
            raise _replaced(folder)
    return store
