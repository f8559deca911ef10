"""From a file to a stream of UTF-8: opening, decompressing and transcoding."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, cast

from tokenmill import progress
from tokenmill.corpus.files import File, open_local
from tokenmill.corpus.options import Options
from tokenmill.errors import TokenmillError

HEAD_BYTES = 1 << 16  # What formats are told apart by.
PIECE_BYTES = 1 << 18
PACKED_BYTES = 1 << 16  # What a decompressor is fed at a time.
POISON = b"\xff"  # No UTF-8 has it, so the row that gets it is found bad and is counted.

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # A skippable frame, which pzstd writes first.
    b"\xfd7zXZ\x00": "xz",
    **{b"BZh%d%s" % (level, mark): "bz2" for level in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P\x90")},
}
_MAGIC = tuple(_COMPRESSIONS)
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# What cannot be decoded becomes a lone surrogate, and so invalid UTF-8: one path then locates or skips it.
_MARK_UNDECODABLE = "tokenmill.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._held = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        self._held = self._held or memoryview(next(self._pieces, b""))
        size = min(len(target), len(self._held))
        target[:size], self._held = self._held[:size], self._held[size:]
        return size


def file_of(pieces: Iterator[bytes]) -> BinaryIO:
    return cast(BinaryIO, io.BufferedReader(_Pieces(pieces)))


class Stream:
    """Bytes read once and in order, with a look ahead. Reads come up short only at the end."""

    def __init__(self, source: BinaryIO, limit: int = sys.maxsize) -> None:
        self.position = 0
        self._source, self._unread, self._ahead = source, limit, b""

    def peek(self, size: int = HEAD_BYTES) -> bytes:
        if len(self._ahead) < size and self._unread:
            wanted = min(size - len(self._ahead), self._unread)
            more = self._source.read(wanted)
            self._ahead += more
            self._unread = self._unread - wanted if len(more) == wanted else 0
        return self._ahead[:size]

    def read(self, size: int) -> bytes:
        piece = self.peek(size)
        self._ahead = self._ahead[len(piece) :]
        self.position += len(piece)
        return piece

    def readinto(self, target: memoryview) -> int:
        size = min(len(target), len(self._ahead))
        target[:size] = self.read(size)
        more = self._source.readinto(target[size : size + self._unread]) if self._unread else 0  # type: ignore[attr-defined]
        self._unread -= more
        self.position += more
        return size + more

    def pieces(self, size: int = PIECE_BYTES) -> Iterator[bytes]:
        return iter(partial(self.read, size), b"")


@contextmanager
def open_file(file: File) -> Iterator[BinaryIO]:
    if not file.is_remote:
        with open_local(file) as source:
            yield source
        return
    from tokenmill.corpus import remote

    try:
        yield remote.open_ranges(file) if file.seekable else file_of(remote.download(file))
        remote.require_unchanged(file)
    except FileNotFoundError:
        raise file.unseen() from None


def decompressed(stream: Stream, file: File, options: Options) -> Stream:
    """Goes by the first bytes, since browsers and tools unpack files without renaming them."""
    head = stream.peek()
    if not head.startswith(_MAGIC):
        return stream
    compression = next(name for magic, name in _COMPRESSIONS.items() if head.startswith(magic))
    return Stream(file_of(_decompress(stream, compression, file, options)))


def _decompress(stream: Stream, compression: str, file: File, options: Options) -> Iterator[bytes]:
    pieces, failures = _decompressor(stream, compression)
    lines = 0
    try:
        for piece in pieces:
            lines += piece.count(b"\n")
            yield piece
    except failures as error:
        if getattr(error, "errno", None):  # The disk's fault, not the archive's.
            raise
        problem = f"{file.name}, line {lines + 1:,}: the {compression} archive is cut off or damaged ({error})"
        if not options.skips:
            raise TokenmillError(f"{problem}; fetch it again, or pass --on-error skip to keep its start") from None
        progress.note(f"{problem}; the rest of it counts as one skipped row")
        yield POISON


def _decompressor(stream: Stream, compression: str) -> tuple[Iterator[bytes], tuple[type[Exception], ...]]:
    """The archive's content, and what reading it raises if it is damaged."""
    if compression == "gzip":
        from isal import igzip_lib  # Over twice as fast as zlib.

        begin = partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP)
        return _members(stream, begin), (EOFError, igzip_lib.IsalError)
    if compression == "bz2":
        import bz2

        return _members(stream, bz2.BZ2Decompressor), (EOFError, OSError)
    if compression == "xz":
        import lzma

        return _members(stream, partial(lzma.LZMADecompressor, lzma.FORMAT_XZ)), (EOFError, lzma.LZMAError)
    import pyarrow as pa

    unpacked = pa.CompressedInputStream(file_of(stream.pieces()), "zstd")
    return iter(partial(unpacked.read, PIECE_BYTES), b""), (OSError, pa.ArrowException)


def _members(stream: Stream, begin: Callable[[], Any]) -> Iterator[bytes]:
    """Unpacks archives that were joined, perhaps with zeros after each.

    `BZ2File` and `LZMAFile` would take a damaged one for the end, and drop it and all after it without a word.
    """
    packed = b""
    while True:
        if len(packed) < PACKED_BYTES:  # So that a header comes whole.
            packed += stream.read(PACKED_BYTES)
        if not packed:
            return
        if packed.startswith(b"\0"):
            packed = packed.lstrip(b"\0")
            continue
        member = begin()
        yield member.decompress(packed, PIECE_BYTES)
        while not member.eof:
            packed = stream.read(PACKED_BYTES) if member.needs_input else b""
            piece = member.decompress(packed, PIECE_BYTES)
            if not (piece or packed or member.eof or stream.peek(1)):
                raise EOFError("it ends early, or other bytes follow it")
            yield piece
        packed = member.unused_data


def decoded(stream: Stream, file: File, options: Options) -> tuple[Stream, str]:
    """The stream past its byte order mark and as UTF-8, yet to be validated; and the encoding that it had."""
    head = stream.peek()
    mark = next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b"")
    stream.read(len(mark))
    encoding = _BYTE_ORDER_MARKS.get(mark) or options.encoding or _unmarked_encoding(head, file)
    if encoding in ("utf-8", "utf-8-sig"):
        return stream, "utf-8"
    if encoding in ("utf-16", "utf-32"):  # Their decoders insist on a mark.
        encoding += "-be" if head[::2].count(0) > head[1::2].count(0) else "-le"
    texts = codecs.iterdecode(stream.pieces(), encoding, _MARK_UNDECODABLE)
    return Stream(file_of(text.encode(errors="surrogatepass") for text in texts)), encoding


def _unmarked_encoding(head: bytes, file: File) -> str:
    """UTF-16 of Latin text is also valid UTF-8, with every other byte zero, so it must not pass unnoticed."""
    if b"\0" in head and len(head) >= 8:
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) / 4 and min(even, odd) <= max(even, odd) / 16 and b"\0\0\0" not in head:
            name = "utf-16-le" if odd > even else "utf-16-be"
            raise TokenmillError(
                f"{file.name}, line 1: this looks like UTF-16 without a byte order mark; "
                f"pass --encoding {name}, or --encoding utf-8 if it is not"
            )
    return "utf-8"
