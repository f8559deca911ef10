"""Text files of records with headers: Common Crawl's WET, FASTA, and wikiextractor's `<doc>` files.

Each is rewritten as it is read, as the records' texts with `RECORD_END` after each, and then cut like plain text:

    >chr1 a header\\nACGT\\nTTAA\\n>chr2\\nGG\\n    becomes    ACGTTTAA<end>GG<end>
"""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from tokenmill.corpus.files import File
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.streams import PIECE_BYTES, POISON, Stream
from tokenmill.errors import TokenmillError

RECORD_END = b"\xfe\xfd\xf9\xfc\xfa\xfb\xf8\xf7"  # No UTF-8 has any of these bytes. Positions count the first.
FASTA_EXTENSIONS = ("fasta", "fa", "fna", "faa", "ffn", "frn", "fas")

_START = re.compile(
    rb"(?P<wet>WARC/\d\.\d+\r?\n)"
    rb'|(?P<wikiextractor>\s*<doc id="[^\n]*title="[^\n]*>\r?\n)'
    rb"|(?P<mediawiki>\s*(?:<\?xml[^>]*>\s*)?<mediawiki[\s>])"
)
_FASTA_START = re.compile(rb"\s*(?:;.*\n)*>")
# Under another name, every line must be a header or a sequence, and the first sequence unlike a word of prose.
_FASTA = re.compile(
    rb">.*\n(?=[A-Za-z*-]{30}|[A-Z*-]{10}|[ACGTUN]+\r?(?:\n|\Z))(?:(?:>.*|[A-Za-z*-]*\r?)\n)*+(?:>.*|[A-Za-z*-]*\r?)"
)


class _Damage(Exception):
    """Why the rest of a file cannot be read."""


def record_format(head: bytes, file: File) -> str | None:
    if found := _START.match(head):
        return found.lastgroup
    is_named = file.extension in FASTA_EXTENSIONS and _FASTA_START.match(head)  # Persian text has `.fa` too.
    return "fasta" if is_named or (file.extension != "md" and _FASTA.fullmatch(head)) else None


def record_texts(stream: Stream, kind: str, file: File, options: ReadState) -> Stream:
    """The stream rewritten. Where damage is skipped, it ends with a record that is not UTF-8."""

    def pieces() -> Iterator[bytes]:
        waiting, records = bytearray(), 0
        try:
            for part in RECORD_FORMATS[kind](io.BufferedReader(stream, PIECE_BYTES), file):
                waiting += part
                records += part is RECORD_END
                if len(waiting) >= PIECE_BYTES:
                    yield bytes(waiting)
                    waiting.clear()
        except _Damage as damage:
            options.skip_rest(f"{file.name}, record {records + 1:,}: {damage}")
            waiting += POISON
        yield bytes(waiting)

    return Stream.of(pieces())


def _lines(source: io.BufferedReader) -> Iterator[tuple[bytes, bool]]:
    """Each line, a long one in parts, and whether the part starts a line."""
    starts = True
    for part in iter(partial(source.readline, PIECE_BYTES), b""):
        yield part, starts
        starts = part.endswith(b"\n")


def _fasta(source: io.BufferedReader, file: File) -> Iterator[bytes]:
    """A record's text is its sequence, without the line ends that wrap it."""
    is_open = is_sequence = False
    for part, starts in _lines(source):
        if starts:
            is_sequence = not part.startswith((b">", b";"))
            if part.startswith(b">"):
                if is_open:
                    yield RECORD_END
                is_open = True
        if is_sequence:
            yield part.rstrip(b"\r\n")
    yield RECORD_END


def _wikiextractor(source: io.BufferedReader, file: File) -> Iterator[bytes]:
    """A record's text is what stands between its two tags, without the line end that each tag has to itself."""
    is_open, line_end = False, b""
    for part, starts in _lines(source):
        if starts and part.startswith(b'<doc id="') and part.rstrip().endswith(b">"):
            if is_open:
                raise _Damage("it has no </doc> before the next <doc>")
            is_open, line_end = True, b""
        elif is_open and starts and part.rstrip() == b"</doc>":
            is_open = False
            yield RECORD_END
        elif is_open:
            text = part.rstrip(b"\r\n")
            yield line_end + text
            line_end = part[len(text) :]
        elif part.strip():
            raise _Damage("there is text outside <doc> and </doc>")
    if is_open:
        raise _Damage("the file is cut off before </doc>")


def _wet(source: io.BufferedReader, file: File) -> Iterator[bytes]:
    """A record's text is the content of a `conversion` record. A `warcinfo` record describes the file."""
    from warcio.exceptions import ArchiveLoadFailed
    from warcio.recordloader import ArcWarcRecordLoader

    loader = ArcWarcRecordLoader()
    while first_line := next((part for part, _ in _lines(source) if part.strip()), b""):
        try:
            record = loader.parse_record_stream(source, first_line, "warc", no_record_parse=True)
        except ArchiveLoadFailed:
            raise _Damage("no WARC header starts here, so the Content-Length before it may be wrong") from None
        if record.rec_type is None or record.length is None:
            raise _Damage("its header is cut off, or lacks WARC-Type or Content-Length")
        if (left := record.length) and not source.peek(1):
            raise _Damage("the file is cut off")
        if record.rec_type not in ("conversion", "warcinfo"):
            raise TokenmillError(
                f"{file.name} is a WARC file of raw crawl data, not text; give Common Crawl's WET files, "
                "or extract the text first with a tool such as datatrove or trafilatura"
            )
        for part in iter(partial(record.raw_stream.read, PIECE_BYTES), b""):
            left -= len(part)
            if record.rec_type == "conversion":
                yield part
        if left:
            raise _Damage("the file is cut off")
        if record.rec_type == "conversion":
            yield RECORD_END


def _mediawiki(source: io.BufferedReader, file: File) -> Iterator[bytes]:
    raise TokenmillError(
        f"{file.name} is a MediaWiki XML dump, whose articles are markup; extract their text with wikiextractor, "
        "or pass --documents file to read it as it is"
    )


RECORD_FORMATS: dict[str, Callable[[io.BufferedReader, File], Iterable[bytes]]] = {
    "wet": _wet,
    "fasta": _fasta,
    "wikiextractor": _wikiextractor,
    "mediawiki": _mediawiki,
}
