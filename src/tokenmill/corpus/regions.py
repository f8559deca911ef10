"""A corpus as regions that can each be read alone, in an order that is spread over all of it wherever it stops."""

import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import zstandard

from tokenmill.corpus.content import ranges_of
from tokenmill.corpus.files import File, FileRange
from tokenmill.corpus.sources import Files, FileShard, Source
from tokenmill.text.batch import Shard

POINTS = 4096  # In the corpus, at most.
MAX_REGIONS = 2048  # Of one file or table.
MAX_RUN_FILES = 256
MAX_WEIGHED_FILES = 512  # Up to so many are asked for their unpacked size,
MAX_WEIGHED_FOOTERS = 4 << 20  # if their Parquet footers have no more bytes.
NEARLY_ALL = 0.9  # If the points have hit this share, what lies between them is read too.

_HEADER_BYTES = 18  # Of a zstd frame, at most.
_GOLDEN = (5**0.5 - 1) / 2  # The fractions of its multiples lie evenly, however many there are.


class Region(NamedTuple):
    """It has the records that start in `size` bytes of the source."""

    shard: Shard
    start: float  # The weight of those before it.
    size: int
    weight: float  # Its size unpacked, if files tell that. Source code may pack to a third, or to a fiftieth.


def list_shards(source: Source, region_bytes: int, said: set[Any]) -> Sequence[Shard]:
    """As `Source.shards`, but it opens no file. So a large file is one shard. Files add their guesses to `said`."""
    if not isinstance(source, Files):
        return source.shards(max(region_bytes, (source.size or 0) // MAX_REGIONS))
    runs: list[list[FileRange]] = []
    room = -1
    for file in source.files:
        size = region_bytes + 1 if file.size is None or file.is_remote else file.size
        if size > room or len(runs[-1]) == MAX_RUN_FILES:
            runs.append([])
            room = region_bytes
        runs[-1].append(FileRange(file, file.size))
        room -= size
    return [FileShard(run, source.options, source.drained, said) for run in runs]


class Regions:
    """Hands out each region of some shards of known size once, the heavier ones likely sooner. Thread-safe."""

    def __init__(self, shards: Sequence[Shard], region_bytes: int) -> None:
        self._shards, self._region_bytes = shards, region_bytes
        sizes = [shard.size or 0 for shard in shards]
        self._starts = [0, *accumulate(_ask_unpacked_sizes(shards) or sizes)]
        self.size, self.weight, self.points = sum(sizes), self._starts[-1], 0
        self._regions: dict[int, list[Region]] = {}
        self._locks = [threading.Lock() for _ in shards]  # Cutting a file may wait for a network.
        self._lock, self._given, self._given_bytes = threading.Lock(), set[Shard](), 0

    def __iter__(self) -> Iterator[Region]:
        """Each thread makes an iterator of its own. The first region is the corpus's first."""
        while self.points < POINTS and self._given_bytes < self.size:
            with self._lock:
                point, self.points = self.points * _GOLDEN % 1 * self.weight, self.points + 1
            regions = self._cut(bisect_right(self._starts, point) - 1)
            yield from self._take(regions[bisect_right(regions, point, key=lambda region: region.start) - 1])
        if self._given_bytes >= NEARLY_ALL * self.size:
            for number in range(len(self._shards)):
                for region in self._cut(number):
                    yield from self._take(region)

    def _take(self, region: Region) -> list[Region]:
        with self._lock:
            if region.shard in self._given:
                return []
            self._given.add(region.shard)
            self._given_bytes += region.size
        return [region]

    def _cut(self, number: int) -> list[Region]:
        with self._locks[number]:
            if number not in self._regions:
                shards, sizes = zip(*_cut_shard(self._shards[number], self._region_bytes), strict=True)
                start, stop = self._starts[number : number + 2]
                weights = [(stop - start) * size / max(sum(sizes), 1) for size in sizes]
                self._regions[number] = list(map(Region, shards, accumulate(weights, initial=start), sizes, weights))
        return self._regions[number]


def _cut_shard(shard: Shard, region_bytes: int) -> list[tuple[Shard, int]]:
    """A range is not told its size, so that its batches say how many bytes its records really took."""
    if not isinstance(shard, FileShard) or shard.parts[1:]:
        return [(shard, shard.size or 0)]
    file = shard.parts[0].file
    parts = [part for piece in shard.pieces() for part in piece.parts]  # Row groups that share their footer.
    if not parts[0].footer:
        parts = ranges_of(file, shard.options, max(region_bytes, (file.size or 0) // MAX_REGIONS))
    return [(shard.with_parts([replace(part, size=None) if part.span else part]), part.size or 0) for part in parts]


def _ask_unpacked_sizes(shards: Sequence[Shard]) -> list[int] | None:
    """What some local files say of themselves. A wrong answer makes an estimate less precise, but does not bias it."""
    runs = [
        [part.file for part in shard.parts] for shard in shards if isinstance(shard, FileShard) and not shard.remote
    ]
    if not 1 < len(runs) == len(shards) or sum(map(len, runs)) > MAX_WEIGHED_FILES:
        return None
    room = MAX_WEIGHED_FOOTERS

    def ask(file: File) -> int:
        nonlocal room
        with open(file.path, "rb") as source:
            head = source.read(_HEADER_BYTES)
            source.seek(max((file.size or 0) - 8, 0))
            tail = source.read(8)
        if head.startswith(b"\x1f\x8b"):
            return int.from_bytes(tail[4:], "little")  # Of its last member, and modulo 4 GiB.
        if head.startswith(zstandard.FRAME_HEADER):
            return zstandard.frame_content_size(head)  # Of its first frame, or -1.
        if head.startswith(b"PAR1") and (room := room - int.from_bytes(tail[:4], "little")) > 0:
            from pyarrow.parquet import read_metadata

            footer = read_metadata(file.path)
            return sum(footer.row_group(at).total_byte_size for at in range(footer.num_row_groups))
        return file.size or 0

    try:
        sizes = [sum(max(ask(file), file.size or 0) for file in files) for files in runs]
    except (OSError, ValueError, zstandard.ZstdError):  # Reading the file will say what is wrong.
        return None
    return sizes if room > 0 else None
