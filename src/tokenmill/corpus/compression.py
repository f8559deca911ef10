"""Unpacking gzip, zstd, bz2 and xz. Joined archives are read to the end, and no damage passes for the end."""

import bz2
import lzma
import re
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

import zstandard
from isal import isal_zlib

from tokenmill.corpus.files import File
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.scanning import count_byte
from tokenmill.corpus.streams import HEAD_BYTES, PIECE_BYTES, POISON, Stream
from tokenmill.execution.reservations import Reservation, current_reservation
from tokenmill.progress import format_size
from tokenmill.types import Bytes

USUAL_WINDOW, MAX_ZSTD_WINDOW = 1 << 23, 1 << 31  # Of `zstd -19` and `xz -6`, and of `zstd --long=31`.
PACKED_BYTES = 1 << 20  # Are read at a time. Each read takes some Python.
MAX_RATIO = 1 << 15  # In zstd, four bytes can stand for a block of 128 KiB. xz packs less tightly.
MAX_XZ_WINDOW = 3 << 29  # The largest dictionary that xz writes.

# A zstd file may start with a skippable frame, whose first byte is one of the sixteen from `P` to `_`.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18)|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
)
_LZMA2_FILTER = re.compile(rb"\x21\x01([\x00-\x28])\0*\Z")  # The last in a block's header, with its dictionary's code.
_XZ_STREAM_HEADER, _XZ_DECODER_BYTES = 12, 1 << 20
_WINDOW = "window"  # A purpose of a reservation.


def window_of(head: bytes, file: File) -> int:
    """The memory that unpacking a file's first zstd frame or xz block may take, if that is more than usual. Else 0."""
    window = _xz_window(head) if head.startswith(b"\xfd7zXZ") else _zstd_window(head)
    window = min(window, (file.size or window) * MAX_RATIO)
    return window if window > USUAL_WINDOW else 0


def _zstd_window(head: bytes) -> int:
    while head[1:4] == b"\x2a\x4d\x18":  # A skippable frame: its mark, its length, and so many bytes.
        head = head[8 + int.from_bytes(head[4:8], "little") :]
    try:
        window: int = zstandard.get_frame_parameters(head).window_size
    except zstandard.ZstdError:
        return 0
    return window if window <= MAX_ZSTD_WINDOW else 0


def _xz_window(head: bytes) -> int:
    """The dictionary of a stream's first block. Its codes 0, 1, 2, 3... stand for 4, 6, 8, 12... KiB."""
    block = head[_XZ_STREAM_HEADER:]
    found = block and _LZMA2_FILTER.search(block[: 4 * block[0]])  # The header without its checksum.
    return (2 + found[1][0] % 2) << (11 + found[1][0] // 2) if found else 0


def unpacked(packed: Stream, file: File, options: ReadState) -> Stream:
    """The content of a stream. Its first bytes tell, since browsers and tools unpack files without renaming them."""
    if not (magic := _MAGIC.match(packed.peek())):
        return packed
    name, reservation = file.name, current_reservation(options.memory)
    reader = _reader(packed, str(magic.lastgroup), file, reservation)
    read, lines, done = reader.readinto, 0, 0

    def read_into(target: Bytes) -> int:
        nonlocal read, lines, done
        try:
            size: int = read(target)
        except (EOFError, OSError, isal_zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
            if getattr(error, "errno", None) or isinstance(error, FileNotFoundError):  # Not the archive's fault.
                raise
            if "too much memory" in str(error):
                reservation.reserve(_WINDOW, MAX_ZSTD_WINDOW, f"{name} has a later zstd frame with a larger window")
            if "Memory usage limit" in str(error):
                reservation.reserve(_WINDOW, MAX_XZ_WINDOW, f"{name} has a later xz block with a larger dictionary")
            sound = target[: reader.tell() - done]
            line = lines + count_byte(sound, ord("\n")) + 1
            options.skip_rest(f"{name}, line {line:,}: the {magic.lastgroup} archive is cut off or damaged ({error})")
            read = Stream.of([sound.copy(), POISON]).readinto
            size = read(target)
        lines, done = lines + count_byte(target[:size], ord("\n")), done + size
        return size

    return Stream(read_into)


def _reader(packed: Stream, compression: str, file: File, reservation: Reservation) -> Any:
    """A file of the content. After a failure, its `tell` counts what was unpacked before the damage."""
    if compression == "gzip":
        # Over twice as fast as zlib. `igzip.open` wraps this in a reader that copies every byte again, with the GIL.
        return isal_zlib._GzipReader(packed, PACKED_BYTES)
    if compression == "zstd":
        window, room = window_of(packed.peek(), file), max(reservation.room_for(_WINDOW), USUAL_WINDOW)
        reservation.reserve(_WINDOW, window, f"{file.name} was packed with a zstd window of {format_size(window)}")
        may_overflow = min(MAX_ZSTD_WINDOW, (file.size or MAX_ZSTD_WINDOW) * MAX_RATIO) > room  # In a later frame.
        return _ZstdFrames(packed, room if may_overflow else MAX_ZSTD_WINDOW)
    begin = bz2.BZ2Decompressor if compression == "bz2" else partial(_XzMember, file.name, reservation)
    return Stream.of(_members(packed, begin))


def _members(packed: Stream, begin: Callable[[], Any]) -> Iterator[bytes]:
    """`BZ2File` and `LZMAFile` would take a damaged later member for the end, and drop the rest without a word."""
    piece = b""
    while piece := piece or packed.read(HEAD_BYTES):
        if piece := piece.lstrip(b"\0"):  # Members may be padded.
            member = begin()
            yield member.decompress(piece + packed.read(HEAD_BYTES - len(piece)), PIECE_BYTES)  # With its headers.
            while not member.eof:
                if member.needs_input and not packed.peek(1):
                    raise EOFError("it ends early, or other bytes follow it")
                yield member.decompress(packed.read(HEAD_BYTES) if member.needs_input else b"", PIECE_BYTES)
            piece = member.unused_data


class _XzMember:
    """An `LZMADecompressor` that reserves its dictionary as that fills. A small file never fills a large one."""

    def __init__(self, name: str, reservation: Reservation) -> None:
        self._name, self._reservation = name, reservation
        self._window = self._filled = 0
        self._unpacker: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unpacker, name)

    def decompress(self, data: bytes, max_length: int) -> bytes:
        room = self._reservation.room_for(_WINDOW)
        if self._unpacker is None:
            self._window = _xz_window(data)
            limit = max(self._window, min(room, MAX_XZ_WINDOW), USUAL_WINDOW)  # For later blocks.
            self._unpacker = lzma.LZMADecompressor(lzma.FORMAT_XZ, limit + _XZ_DECODER_BYTES)
        if (size := min(self._filled, self._window)) > USUAL_WINDOW:
            problem = f"{self._name} was packed with an xz dictionary of {format_size(self._window)}"
            self._reservation.reserve(_WINDOW, size if size <= room else self._window, problem)
        content: bytes = self._unpacker.decompress(data, max_length)
        self._filled += len(content)
        return content


class _ZstdFrames:
    """Only `zstandard` unpacks into the caller's buffer without the GIL, but it takes a cut-off frame for the end.

    So a frame of our own follows the file's. It comes out as it went in only if the frame before it was whole.
    """

    def __init__(self, packed: Stream, max_window: int) -> None:
        self._own_frame = own_frame = Stream.of([zstandard.compress(POISON)])
        self._done = 0

        def read(wanted: int) -> Any:
            raw, size = packed.take(wanted)
            return raw[:size] if size else own_frame.read(1)  # Given whole, old releases may skip to it.

        unpacker = zstandard.ZstdDecompressor(max_window_size=max_window)
        self._reader = unpacker.stream_reader(cast(BinaryIO, SimpleNamespace(read=read)), PACKED_BYTES)

    def tell(self) -> int:
        return self._done

    def readinto(self, target: Bytes) -> int:
        size: int = self._reader.readinto1(target)  # It never reads on once it has something to give.
        if not self._own_frame.tell():
            self._done += size
            return size
        if target[:size].tobytes() != POISON:
            raise EOFError("it ends early")
        return 0
