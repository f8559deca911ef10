"""Tells a file's format from its first bytes and its name."""

import re

from tokenmill.corpus.chunks import first_invalid
from tokenmill.corpus.columns import named_column
from tokenmill.corpus.files import FORMATS, File, match_signature
from tokenmill.corpus.options import CONVERSATION_COLUMNS, ReadState
from tokenmill.corpus.readers.json_layout import is_json_lines
from tokenmill.corpus.records import line_end
from tokenmill.errors import TokenmillError

FASTA_EXTENSIONS = ("fasta", "fa", "fna", "faa", "ffn", "frn", "fas")
LFS_POINTER_BYTES = 200  # A pointer has three short lines.

_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid sha256:")
_JSON_START = re.compile(rb'\s*(\[\s*)?\{\s*"')
_TEXT_KEY = re.compile(rb'"(text|content)"\s*:', re.IGNORECASE)
_OFFICE = re.compile(rb"\[Content_Types\]\.xml|mimetypeapplication/|_rels/")
_FASTA_START = re.compile(rb"\s*(?:;.*\n)*>")
# Under another name, every line must be a header or a sequence, and the first sequence unlike a word of prose.
_FASTA = re.compile(
    rb">.*\n(?=[A-Za-z*-]{30}|[A-Z*-]{10}|[ACGTUN]+\r?(?:\n|\Z))(?:(?:>.*|[A-Za-z*-]*\r?)\n)*+(?:>.*|[A-Za-z*-]*\r?)"
)


def refuse_lfs_pointer(head: bytes, file: File) -> None:
    if _LFS_POINTER.match(head):
        raise TokenmillError(
            f"{file.name} is a Git LFS pointer, not the file that it stands for; run `git lfs pull` in its repository"
        )


def binary_format(head: bytes, file: File) -> str:
    """A binary format, or "" for a file that is to be decoded as text. `head` is unpacked."""
    found = match_signature(head, binary=True)
    if file.format and found != "parquet":
        return file.format if FORMATS[file.format].is_binary else ""
    is_other_zip = found == "zip" and file.extension != "zip" and (file.extension or is_office_file(head))
    return "" if is_other_zip else found


def text_format(head: bytes, file: File, options: ReadState) -> str:
    """The format of a file whose `head` has been decoded, which is "binary" if that gave no text."""
    if b"\0" in head and _is_binary(head):
        return "binary"
    named = file.format
    if named is None or (named == "text" and (options.column or options.convert)):
        named = _guess(head, file, options)
    if named == "text" and not (options.documents == "file" or options.separator):
        lines = head.replace(line_end(head), b"\n")
        named = match_signature(lines, binary=False) or ("fasta" if _is_fasta(lines, file) else named)
    if named != (file.format or "text"):
        options.guess("format", named)
    if named in ("json", "jsonl"):
        return "jsonl" if is_json_lines(head, file, options) else "json"
    return named


def is_office_file(head: bytes) -> bool:
    """Word and Excel files and e-books are zip files too."""
    return match_signature(head, binary=True) == "zip" and bool(_OFFICE.search(head))


def _is_fasta(head: bytes, file: File) -> bool:
    is_named = file.extension in FASTA_EXTENSIONS and _FASTA_START.match(head)  # Persian text has `.fa` too.
    return bool(is_named or (file.extension != "md" and _FASTA.fullmatch(head)))


def _is_binary(head: bytes) -> bool:
    """Text may hold a NUL, and a few bad bytes are located like any others. Both together, and many, are no text."""
    if bytes(1024) in head or match_signature(head, binary=True) == "tar":
        return True
    text = head.decode(errors="replace")
    is_invalid = first_invalid(head) < len(head) - 3  # The head may end inside a character.
    return is_invalid and text.count("\0") + text.count("\ufffd") > len(text) / 10


def _guess(head: bytes, file: File, options: ReadState) -> str:
    """The format of a file whose name does not tell."""
    first_line = head.partition(b"\n")[0]
    if options.convert:
        names = (*CONVERSATION_COLUMNS, *filter(None, options.columns))
        return "json" if _JSON_START.match(head) else "csv" if any(n.encode() in first_line for n in names) else "text"
    if options.column is None and (options.documents or options.separator):
        return "text"
    if _JSON_START.match(head) and (options.column or not file.extension or _TEXT_KEY.search(first_line)):
        return "json"
    cells = [(cell.strip('"'),) for cell in first_line.partition(b"\r")[0].decode(errors="replace").split("\t")]
    if file.extension and options.column and cells[1:] and named_column(cells, options.columns[0]):
        return "tsv"  # Excel saves its tab-delimited and Unicode text as `.txt`.
    names_column = options.column and options.columns[0].encode() in first_line
    return "csv" if not file.extension and (names_column or options.no_header or options.quotes) else "text"
