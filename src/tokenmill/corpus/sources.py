"""What every kind of source offers, and the source that is made of files."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import xxhash

from tokenmill import progress
from tokenmill.corpus.content import chunks_of, ranges_of
from tokenmill.corpus.files import File, FileRange, load_reader
from tokenmill.corpus.listing import LeftOut
from tokenmill.corpus.options import ReadOptions, ReadState
from tokenmill.corpus.report import joined, reported
from tokenmill.corpus.scanning import count_byte, find_invalid
from tokenmill.corpus.streams import open_file
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.files.remote import unsigned
from tokenmill.text.batch import Chunk, Shard
from tokenmill.text.statistics import LEFT_OUT
from tokenmill.types import Bytes, Int64s

MAX_SHARD_FILES = 10_000
PIECE_BYTES = 1 << 20  # Of small files.
PARQUET_PIECE_BYTES = 1 << 22
REMOTE_REQUESTS = 8  # At once.

PAGE_BYTES = 128 << 20  # The least that is set aside for a Parquet reader, as measured on source code.


class Source(Protocol):
    """Some files, a table or an iterable, with the options to read them by."""

    @property
    def size(self) -> int | None: ...

    @property
    def options(self) -> ReadOptions: ...

    def shards(self, shard_bytes: int) -> Sequence[Shard]: ...

    def identity(self) -> object | None:
        """Data for JSON that changes when the content does; None if that cannot be known."""


def digest_of(documents: Iterable[tuple[Bytes, Int64s]]) -> str:
    """Identifies documents in this process by their text and their lengths, however these come in batches."""
    of_text, of_lengths = xxhash.xxh3_128(), xxhash.xxh3_128()
    for text, lengths in documents:
        of_text.update(text.data)
        of_lengths.update(lengths.data)
    return of_text.hexdigest() + of_lengths.hexdigest()


def already_read(name: str) -> TokenmillError:
    return TokenmillError(f"{name} can be read only once, and has been; make it anew, or save its text to a file")


class FileShard(Shard):
    def __init__(self, parts: Sequence[FileRange], options: ReadOptions, drained: set[str], said: set[object]) -> None:
        """`drained` holds the pipes that have been read, and `said` the guesses that the job has told of."""
        self.parts, self.options, self._drained, self._said = parts, options, drained, said
        self._memory: int | None = None
        self.left_out: Sequence[str] = ()  # The files that its source left out, which one shard reports.
        self.window_bytes, self.library_bytes = max(part.window for part in parts), options.library_bytes
        self.page_bytes = max(max(part.pages, PAGE_BYTES * (part.file.format == "parquet")) for part in parts)
        formats = {part.file.format for part in parts}
        has_tables, has_cells = bool(formats & {"parquet", "arrow"}), bool(formats & {"csv", "tsv"})
        self.process_bytes = options.process_bytes(has_tables=has_tables, has_cells=has_cells)
        file, span = parts[0].file, parts[0].span
        self.name = file.name + (f" [{span[0]}:{span[1]}]" if span else "")
        self.name += f" and {len(parts) - 1:,} more" if parts[1:] else ""
        self.size = None if parts[0].size is None else sum(part.size or 0 for part in parts)
        self.portable = not (file.is_pipe or file.path.startswith("memory://"))
        self.remote = any(part.file.is_remote for part in parts)

    @property
    def uses(self) -> list[Any]:
        """What reads it, for `find_kernels`. A file whose name gives no format is most often text or JSON."""
        named = {part.file.format for part in self.parts}
        readers = [load_reader(name) for each in named for name in ([each] if each else ["text", "jsonl"])]
        for_rows = "FIELD_KERNELS" if self.options.selects else "TEXT_KERNELS"
        return [find_invalid, count_byte, *((reader.read, getattr(reader, for_rows, ())) for reader in readers)]

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        file = self.parts[0].file
        if file.is_pipe:
            if file.path in self._drained:
                raise already_read(file.name)
            self._drained.add(file.path)
        state = ReadState.of(self.options, self._memory)
        for name in self.left_out:
            state.guess(LEFT_OUT, name)
        every = (
            reported(chunks_of(part, state, batch_bytes), part.file.name, state, self._said) for part in self.parts
        )
        return joined(chain.from_iterable(every), batch_bytes)

    def preview(self) -> "FileShard | None":
        return None if self.parts[0].file.is_pipe else FileShard(self.parts, self.options, set(), set())

    def with_parts(self, parts: Sequence[FileRange]) -> "FileShard":
        return FileShard(parts, self.options, self._drained, self._said).within(self._memory)

    def within(self, memory: int | None) -> "FileShard":
        shard = copy(self)
        shard._memory = memory
        return shard

    def pieces(self) -> list["FileShard"]:
        """Small local files stay together, to fill a batch. Each remote one stands alone, so that requests overlap."""
        runs: list[list[FileRange]] = []
        size = PIECE_BYTES
        for part in chain.from_iterable(map(self._row_groups, self.parts)):
            if size >= PIECE_BYTES or self.remote:
                runs.append([])
                size = 0
            runs[-1].append(part)
            size += part.size or 0
        pieces = list(map(self.with_parts, runs))
        pieces[0].left_out = self.left_out
        return pieces

    def _row_groups(self, part: FileRange) -> list[FileRange]:
        """Where damage is skipped, the rest of a shard's rows count as one, and so they stay together."""
        is_parquet = part.file.seekable and part.file.name.lower().endswith((".parquet", ".pq"))
        if not is_parquet or self.options.skips or (part.size or 0) < 2 * PARQUET_PIECE_BYTES:
            return [part]
        from tokenmill.corpus.readers.parquet import row_group_ranges

        with open_file(part.file):
            return row_group_ranges(part, ReadState.of(self.options), PARQUET_PIECE_BYTES, share=True)


@dataclass(frozen=True)
class Files:
    files: list[File]
    options: ReadOptions
    drained: set[str]
    left_out: LeftOut  # It is said once, by the job that reads the files.

    @property
    def name(self) -> str:
        return self.files[0].name + (f" and {len(self.files) - 1:,} more" if self.files[1:] else "")

    @property
    def size(self) -> int:
        return sum(file.size or 0 for file in self.files)

    def shards(self, shard_bytes: int) -> list[FileShard]:
        """Small files share a shard, and a large one is cut into several. These cuts decide a store's bytes."""
        while self.left_out.notices:
            progress.note(self.left_out.notices.pop(0))
        must_ask = any(file.is_remote and (file.size or 0) > shard_bytes for file in self.files)
        cut = partial(ranges_of, options=self.options, range_bytes=shard_bytes)
        parts = ordered_map(cut, self.files, REMOTE_REQUESTS) if must_ask else map(cut, self.files)
        runs: list[list[FileRange]] = []
        room = -1
        for part in chain.from_iterable(parts):
            alone = part.size is None or part.span is not None or part.file.path.startswith("memory://")
            if alone or (part.size or 0) > room or len(runs[-1]) == MAX_SHARD_FILES:
                runs.append([])
                room = shard_bytes
            runs[-1].append(part)
            room = -1 if alone else room - (part.size or 0)
        said: set[object] = set()
        shards = [FileShard(tuple(run), self.options, self.drained, said) for run in runs]
        if shards:
            shards[0].left_out = self.left_out.names
        return shards

    def singles(self) -> list["Files"]:
        """A source for each file."""
        first, *others = ([file] for file in self.files)
        return [replace(self, files=first), *(replace(self, files=files, left_out=LeftOut()) for files in others)]

    def identity(self) -> object | None:
        if any(file.version is None for file in self.files):
            return None
        return [(unsigned(file.path), file.size, file.version) for file in self.files]
