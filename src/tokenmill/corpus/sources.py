"""What every kind of source offers, and the source that is made of files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Protocol

import xxhash

from tokenmill.corpus.batch import Chunk, Shard
from tokenmill.corpus.chunks import AnyChunk, joined
from tokenmill.corpus.files import File
from tokenmill.corpus.formats import Part, parts_of_file, read_part
from tokenmill.corpus.options import Options
from tokenmill.errors import TokenmillError
from tokenmill.runtime.types import Bytes, Int64s
from tokenmill.runtime.workers import ordered_map

MAX_SHARD_FILES = 10_000
SMALL_FILE_BYTES = 1 << 19
REMOTE_REQUESTS = 8  # At once.


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int | None: ...

    @property
    def options(self) -> Options: ...

    def shards(self, shard_bytes: int) -> Sequence[Shard]: ...

    def identity(self) -> object | None:
        """Data for JSON that changes when the content does; None if that cannot be known."""


class Digest:
    """Of the documents that an object in this process holds."""

    def __init__(self) -> None:
        self._text, self._lengths = xxhash.xxh3_128(), xxhash.xxh3_128()

    def add(self, text: Bytes, lengths: Int64s) -> None:
        self._text.update(text.data)
        self._lengths.update(lengths.data)

    @property
    def value(self) -> str:
        return self._text.hexdigest() + self._lengths.hexdigest()


def already_read(name: str) -> TokenmillError:
    return TokenmillError(f"{name} can be read only once, and has been; make it anew, or save its text to a file")


@dataclass(frozen=True)
class FileShard:
    parts: tuple[Part, ...]
    options: Options
    drained: set[str] = field(compare=False, repr=False)  # The pipes that have been read.

    @property
    def name(self) -> str:
        first = self.parts[0]
        if len(self.parts) > 1:
            return f"{first.file.name} and {len(self.parts) - 1:,} more"
        return first.file.name if first.span is None else f"{first.file.name} [{first.span[0]}:{first.span[1]}]"

    @property
    def size(self) -> int | None:
        return None if self.parts[0].size is None else sum(part.size or 0 for part in self.parts)

    @property
    def portable(self) -> bool:
        file = self.parts[0].file
        return not (file.is_pipe or file.path.startswith("memory://"))

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        file = self.parts[0].file
        if file.is_pipe:
            if file.path in self.drained:
                raise already_read(file.name)
            self.drained.add(file.path)
        return joined(chain.from_iterable(self._read_parts(batch_bytes)), batch_bytes)

    def _read_parts(self, batch_bytes: int) -> Iterator[Iterable[AnyChunk]]:
        """Small remote files are fetched several at once, since each request takes far longer than its bytes do."""

        def read(part: Part) -> Iterable[AnyChunk]:
            chunks = read_part(part, self.options, batch_bytes)
            # Asking for two chunks reads most such files to their end, yet bounds what an archive can unpack to.
            return chain(list(islice(chunks, 2)), chunks) if _is_small_and_remote(part) else chunks

        threads = REMOTE_REQUESTS if sum(map(_is_small_and_remote, self.parts)) > 1 else 1
        return ordered_map(read, self.parts, threads)


def _is_small_and_remote(part: Part) -> bool:
    return part.file.is_remote and part.size is not None and part.size <= SMALL_FILE_BYTES


@dataclass(frozen=True)
class Files:
    files: list[File]
    options: Options
    drained: set[str]

    @property
    def name(self) -> str:
        return self.files[0].name + (f" and {len(self.files) - 1:,} more" if self.files[1:] else "")

    @property
    def size(self) -> int:
        return sum(file.size or 0 for file in self.files)

    def shards(self, shard_bytes: int) -> list[FileShard]:
        threads = (
            REMOTE_REQUESTS if any(file.is_remote and (file.size or 0) > shard_bytes for file in self.files) else 1
        )
        parts = ordered_map(lambda file: parts_of_file(file, self.options, shard_bytes), self.files, threads)
        runs: list[list[Part]] = []
        room = -1
        for part in chain.from_iterable(parts):
            alone = part.size is None or part.span is not None or part.file.path.startswith("memory://")
            if alone or (part.size or 0) > room or len(runs[-1]) == MAX_SHARD_FILES:
                runs.append([])
                room = shard_bytes
            runs[-1].append(part)
            room = -1 if alone else room - (part.size or 0)
        return [FileShard(tuple(run), self.options, self.drained) for run in runs]

    def identity(self) -> object | None:
        if any(file.version is None for file in self.files):
            return None
        return [(file.path, file.size, file.version) for file in self.files]
