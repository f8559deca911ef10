"""What every kind of source offers, and the source that is made of files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import xxhash

from tokenmill.corpus.chunks import joined
from tokenmill.corpus.files import File
from tokenmill.corpus.formats import FileRange, parts_of_file, read_part
from tokenmill.corpus.options import Options
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.text.batch import Chunk, Shard
from tokenmill.types import Bytes, Int64s

MAX_SHARD_FILES = 10_000
PIECE_BYTES = 1 << 20  # Of source.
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


class FileShard(Shard):
    def __init__(self, parts: Sequence[FileRange], options: Options, drained: set[str]) -> None:
        """`drained` holds the pipes that have been read."""
        self.parts, self.options, self._drained = parts, options, drained
        file, span = parts[0].file, parts[0].span
        self.name = file.name + (f" [{span[0]}:{span[1]}]" if span else "")
        self.name += f" and {len(parts) - 1:,} more" if parts[1:] else ""
        self.size = None if parts[0].size is None else sum(part.size or 0 for part in parts)
        self.portable = not (file.is_pipe or file.path.startswith("memory://"))
        self.remote = any(part.file.is_remote for part in parts)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        file = self.parts[0].file
        if file.is_pipe:
            if file.path in self._drained:
                raise already_read(file.name)
            self._drained.add(file.path)
        every = (read_part(part, self.options, batch_bytes) for part in self.parts)
        return joined(chain.from_iterable(every), batch_bytes)

    def pieces(self) -> list["FileShard"]:
        """Small local files stay together, to fill a batch. Each remote one stands alone, so that requests overlap."""
        runs: list[list[FileRange]] = []
        size = PIECE_BYTES
        for part in self.parts:
            if size >= PIECE_BYTES or self.remote:
                runs.append([])
                size = 0
            runs[-1].append(part)
            size += part.size or 0
        return [FileShard(run, self.options, self._drained) for run in runs]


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
        runs: list[list[FileRange]] = []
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
