"""The files of one finished store, each checked against the manifest as it is read, and files cached beside them."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.files.cache_files import is_sound, map_content, write_checked
from tokenmill.files.folders import Folder, LocalFolder, file_at
from tokenmill.files.local import cache_folder, exclusively, mapped_files, remove_partial_files
from tokenmill.files.remote import is_web
from tokenmill.store.checksums import STEP, CheckedFile, DamageError, Piece, locate_checksums, write_checksums
from tokenmill.store.columns import COLUMNS, IDS, KEPT, ROW
from tokenmill.store.inputs import Input, Origins, find_moved, parse_inputs
from tokenmill.store.manifest import (
    CACHE,
    CHECKSUMS,
    INDEX,
    JOB,
    MANIFEST,
    SPEC,
    TOKENIZER,
    Manifest,
    Part,
    PartFile,
    digest,
    inputs_name,
)
from tokenmill.store.megatron import Index
from tokenmill.types import Array, Bytes, Json

MAX_MAPPED = 40_000  # Files, in the whole process. Past this, they are mapped anew as they are needed.
CHECKED_AT_OPEN = 2048  # A store of more parts has each checked at its first use, so that it still opens at once.
MAX_SUBFOLDERS = 20  # That are searched for stores, to improve an error.

_PARQUET = COLUMNS[KEPT].suffix


def cached(folder: Folder, name: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file `name`, which must say all that its content depends on. One process writes it, while others wait."""
    inside = folder.path / CACHE / name if isinstance(folder, LocalFolder) else None
    if inside and is_sound(inside):
        return inside
    path = cache_folder() / "stores" / name
    if is_sound(path):
        return path
    if inside and os.access(inside.parent if inside.parent.exists() else inside.parent.parent, os.W_OK):
        path = inside
    with exclusively(path.with_name(f"{name}.lock"), path):
        if not is_sound(path):
            remove_partial_files(path)
            write_checked(path, write)
    return path


def is_cached(folder: Folder, name: str) -> bool:
    """Whether `cached` has such a file, sound or not."""
    is_inside = isinstance(folder, LocalFolder) and (folder.path / CACHE / name).exists()
    return is_inside or (cache_folder() / "stores" / name).exists()


def content_of(path: Path) -> Bytes:
    """What was written to a cached file, mapped into memory."""
    try:
        return map_content(path)
    except OSError as error:
        raise TokenmillError(f"cannot read {path}: {error.strerror}; open the store again") from error


class Store:
    """A store as it was when it was opened: what is appended later stays out of sight, in its pickles too.

    It holds no file open between calls, so any number of threads, forks, parts and stores will do.
    """

    def __init__(self, folder: Folder, parts: int | None = None) -> None:
        """With `parts`, it is the store as it was when it had so many."""
        self.folder, self.is_remote = folder, not isinstance(folder, LocalFolder)
        manifest = self._read_manifest()
        self.manifest = replace(manifest, parts=manifest.parts[:parts])
        self.identity = _identify(self.manifest)
        self.is_remote |= any("://" in (part.prefix or "") for part in self.manifest.parts)
        self._indexes: dict[str, Index] = {}
        self._files: dict[tuple[str, str], CheckedFile] = {}
        self._verified: set[tuple[object, ...]] = set()
        self._row_group: tuple[Part | None, int, Any] = None, 0, ()  # The last that `read_kept_row` read.

    @classmethod
    def as_of(cls, folder: Folder, identity: str, parts: int, statistics: Json | None = None) -> "Store":
        """Opens a store again as it once was. Raises if it has been replaced, but not if it has grown or moved."""
        store = cls(folder, parts)
        if store.identity != identity:
            raise _replaced(folder)
        store.manifest = replace(store.manifest, statistics=statistics or store.manifest.statistics)
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        return Store.as_of, (self.folder, self.identity, len(self.manifest.parts), self.manifest.statistics)

    def check_sizes(self) -> None:
        if len(self.manifest.parts) <= CHECKED_AT_OPEN and not is_web(str(self.folder)):  # Web servers list nothing.
            found = self.folder.sizes()
            with self._reading():
                for file in self._list_files():
                    file.require_size(
                        found.get(file.name) if file.folder is self.folder else file.folder.size(file.name)
                    )

    def verify_modified(self) -> None:
        """Verifies, once, the local files that were modified after the manifest: by an edit, or by being copied."""
        written = self.folder.modified(MANIFEST) or 0.0 if not self.is_remote else 0.0
        times = {file: file.folder.modified(file.name) or 0.0 for file in self._list_files()} if written else {}
        if files := [file for file, time in times.items() if time > written]:

            def verify(_: object) -> None:
                with self._reading(), progress.phase("checking the store", sum(file.size for file in files)) as phase:
                    for content in (content for file in files for content in file.stream()):
                        phase.advance(len(content))

            cached(self.folder, f"{self.identity}-{digest(orjson.dumps(list(times.values())))}.verified", verify)

    def tokenizer_file(self, name: str) -> bytes:
        return self._read_whole(f"{TOKENIZER}/{name}", self.manifest.settings.tokenizer[name])

    def inputs(self) -> list[Input] | None:
        """What the store was made from, if it says."""
        checksum = self.manifest.inputs_xxh3
        if checksum and self.folder.size(inputs_name(checksum)) is None:  # Appending puts a longer list in its place.
            self.require_unchanged()
            checksum = self._read_manifest().inputs_xxh3
        return parse_inputs(self._read_whole(inputs_name(checksum), checksum)) if checksum else None

    @cached_property
    def origins(self) -> Origins:
        return Origins(self.inputs(), self.folder)

    def dtype_of(self, column: str) -> np.dtype[Any]:
        return np.dtype(COLUMNS[column].dtype or self.manifest.settings.dtype)

    def index(self, part: Part) -> Index:
        """A part's index, which stays mapped for the next call."""
        if (index := self._indexes.get(part.name)) is None:
            self._limit_mappings()
            index = self._indexes[part.name] = self.open_index(part)
        return index

    def has_index(self, part: Part) -> bool:
        return part.name in self._indexes

    def open_index(self, part: Part) -> Index:
        if not part.tokens:
            return Index.of_empty(part.documents)
        return Index(self._map_whole(part, INDEX), part.dtype or self.manifest.settings.dtype, part.tokens)

    def fill(self, part: Part, column: str, pieces: list[Piece]) -> None:
        """Reads pieces of a column, in ascending order. Positions are in bytes, as if it had the type `dtype_of`."""
        try:
            if not part.dtype:
                self._file(part, COLUMNS[column].suffix).fill(pieces)
                return
            dtype = self.dtype_of(column)
            for start, target in pieces:
                values, first = np.frombuffer(target, dtype), start // dtype.itemsize
                values[:] = self.read_values(part, column, first, first + len(values))
        except DamageError:
            self.require_unchanged()
            raise

    def read_values(self, part: Part, column: str, first: int, stop: int) -> Array:
        """Some values of a column of numbers, read-only. Rows count from the first row of the store's first input."""
        suffix, dtype = (
            COLUMNS[column].suffix,
            np.dtype(part.dtype if column == IDS and part.dtype else self.dtype_of(column)),
        )
        if column == ROW and suffix not in part.files:
            return np.arange(first, stop) + part.first_row
        with self._reading():
            values = np.frombuffer(self._file(part, suffix).read(first * dtype.itemsize, stop * dtype.itemsize), dtype)
        return values + part.first_row if column == ROW else values

    def stream(self, part: Part, column: str, step: int, threads: int = 1) -> Iterator[Array]:
        """A whole column of a value for each token, `step` values at a time."""
        suffix, dtype = COLUMNS[column].suffix, self.dtype_of(column)
        stored = np.dtype(part.dtype or dtype)
        with self._reading():
            file = self._file(part, suffix) if CHECKSUMS in part.files else self._locate(part, suffix)
            for content in file.stream(step * stored.itemsize, threads):
                yield np.frombuffer(content, stored).astype(dtype, copy=False)

    def can_map(self, part: Part) -> bool:
        return not (self.is_remote or part.dtype)

    def map_values(self, part: Part, column: str, first: int = 0, stop: int | None = None) -> Array:
        """A whole column, mapped for as long as the array is kept. Only the values `first` to `stop` are checked."""
        dtype = self.dtype_of(column)
        with self._reading():
            file = self._file(part, COLUMNS[column].suffix)
            content = file.map()
            key = part.name, column, first, stop, os.stat(str(file.path)).st_ctime_ns
            if key not in self._verified:
                file.check_mapped(content, first * dtype.itemsize, file.size if stop is None else stop * dtype.itemsize)
                self._verified.add(key)
        return content.view(dtype)

    @cached_property
    def kept_schema(self) -> Any:
        """None if nothing was kept. Appending only widens types, so those of the last part hold all values."""
        part = next((part for part in reversed(self.manifest.parts) if _PARQUET in part.files), None)
        with self._reading():
            return part and self._open_kept(part).read_schema()

    @cached_property
    def kept_cells(self) -> list[str]:
        """The kept columns that came from CSV."""
        from tokenmill.store.kept import decode_schema
        from tokenmill.text.columns import find_cells

        text = self.manifest.columns.get(KEPT, {}).get("schema")
        return find_cells(decode_schema(text)) if text else []

    def read_kept(self, part: Part, names: Sequence[str] | None, first: int = 0) -> Iterator[tuple[int, Any]]:
        """As `KeptFile.read_groups`. A part may lack some of the columns, or have narrower types than the store."""
        with self._reading():
            yield from self._open_kept(part).read_groups(names, first)

    def read_kept_row(self, part: Part, document: int) -> Json:
        if self.kept_schema is None or _PARQUET not in part.files:
            return dict.fromkeys(self.kept_schema.names if self.kept_schema else ())
        from tokenmill.text.columns import conform

        held, first, table = self._row_group
        if held is not part or not first <= document < first + len(table):
            first, table = next(self.read_kept(part, None, document))
            self._row_group = part, first, table
        return dict(conform(table.slice(document - first, 1), self.kept_schema).to_pylist()[0])

    def require_unchanged(self) -> None:
        """Overwriting deletes the manifest first, so what was read before this check came from the store opened."""
        if self.folder.size(MANIFEST) is None:
            raise _replaced(self.folder)
        Store.as_of(self.folder, self.identity, len(self.manifest.parts))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """A file that looks damaged may only belong to a newer store."""
        try:
            yield
        except DamageError:
            self.require_unchanged()
            raise

    def _open_kept(self, part: Part) -> Any:
        from tokenmill.store.kept import KeptFile

        return KeptFile(self._file(part, _PARQUET))

    def _list_files(self) -> list[CheckedFile]:
        return [self._locate(part, suffix) for part in self.manifest.parts for suffix in part.files]

    def _locate(self, part: Part, suffix: str) -> CheckedFile:
        folder, name = self.folder, f"{part.name}.{suffix}"
        if part.prefix and suffix != CHECKSUMS:
            relative = part.relative and f"{part.relative}.{suffix}"
            folder, name = file_at(find_moved(folder, f"{part.prefix}.{suffix}", relative, part.files[suffix].size))
        return CheckedFile(folder, name, part.files[suffix], self.manifest.settings.remedy)

    def _file(self, part: Part, suffix: str) -> CheckedFile:
        """A file with the checksums of its pages, which stay mapped for the next call."""
        if (file := self._files.get((part.name, suffix))) is None:
            self._limit_mappings()
            file = self._locate(part, suffix)
            if CHECKSUMS in part.files:
                file.pages = self._map_whole(part, CHECKSUMS)[locate_checksums(part.files)[suffix]].data.cast("I")
            elif file.path:
                file.pages = self._derive_checksums(file).cast("I")
            self._files[part.name, suffix] = file
        return file

    def _derive_checksums(self, file: CheckedFile) -> memoryview:
        """Stores 1 and 2 have one checksum for a whole file. One pass verifies it, and finds those of the pages."""
        if file.size > STEP:
            return content_of(
                cached(self.folder, f"{file.xxh3}-v1.crc", lambda to: write_checksums(file.stream(), to.write))
            ).data
        write_checksums(file.stream(), (small := io.BytesIO()).write)
        return small.getbuffer()

    def _map_whole(self, part: Part, suffix: str) -> Bytes:
        """A file that is checked whole at its first use. A remote one is downloaded once, into the user's cache."""
        file = self._locate(part, suffix)
        with self._reading():
            if not file.path:
                step = 16 * STEP
                return content_of(
                    cached(file.folder, f"{file.xxh3}.{suffix}", lambda to: to.writelines(file.stream(step)))
                )
            content = file.map()
            key = part.name, suffix, os.stat(file.path).st_ctime_ns
            if key not in self._verified and digest(content) != file.xxh3:
                file.fail("its checksum is wrong")
            self._verified.add(key)
            return content

    def _limit_mappings(self) -> None:
        if mapped_files() > MAX_MAPPED:
            self._indexes.clear()
            self._files.clear()

    def _read_whole(self, name: str, checksum: str) -> bytes:
        file = CheckedFile(self.folder, name, PartFile(0, checksum), self.manifest.settings.remedy)
        with self._reading():
            try:
                content = self.folder.read(name)
            except FileNotFoundError:
                file.fail("it is missing")
            if digest(content) != checksum:
                file.fail("its checksum is wrong")
        return content

    def _read_manifest(self) -> Manifest:
        try:
            return Manifest.parse(self.folder.read(MANIFEST), self.folder)
        except FileNotFoundError:
            raise TokenmillError(f"{self.folder} {_why_no_store(self.folder)}") from None


def _why_no_store(folder: Folder) -> str:
    if folder.size(JOB) is not None:
        return "is an unfinished token store; run the same command again to finish it"
    if folder.size("mix.json") is not None:
        return "is a saved mix, not a token store; give it alone to info, show or export, or open it with Mix.load"
    with suppress(TokenmillError):  # Not every server lists its folders.
        subfolders = sorted(name for name, size in folder.sizes().items() if size is None)[:MAX_SUBFOLDERS]
        if stores := [name for name in subfolders if folder.size(f"{name}/{MANIFEST}")]:
            return f"is not a token store, but holds some ({', '.join(stores)}); name the subfolder of one"
    return f"is not a token store, as it has no {MANIFEST}; give the output folder of tokenize"


def _identify(manifest: Manifest) -> str:
    """Stands for the ids, what they mean, and the other columns. Saved views hold it, so it must never change."""
    parts = []
    for part in manifest.parts:
        sizes = [part.name, part.documents, part.tokens, part.files[INDEX].size if INDEX in part.files else 0]
        parts.append(sizes + [part.files[suffix].xxh3 for suffix in sorted(part.files)])
    return digest(orjson.dumps([manifest.settings.tokenizer.get(SPEC), manifest.settings.dtype, *parts]))


def _replaced(folder: Folder) -> TokenmillError:
    return TokenmillError(f"the token store {folder} was replaced or removed after it was opened; open it again")
