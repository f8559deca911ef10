"""What kind of file each one in a folder is. Its extension tells, or else its first bytes."""

import json
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from enum import Enum

from tokenmill.corpus.columns import columns_of, named_column
from tokenmill.corpus.detection import binary_format, text_format
from tokenmill.corpus.files import BY_EXTENSION, FORMATS, File, extension_of
from tokenmill.corpus.options import CONVERSATION_COLUMNS, ReadOptions, ReadState
from tokenmill.corpus.streams import HEAD_BYTES, Stream, decoded
from tokenmill.corpus.tree import Tree, group_by, suffix_of
from tokenmill.errors import TokenmillError

# To look into every file would delay a job by minutes. The others of an extension are taken to be like most of these.
LOOKS_PER_EXTENSION, MAX_LOOKS = 16, 1024
MAX_SETTINGS = 256  # More small JSON files than this are data.


class Kind(Enum):
    SHARD = "shards"  # Rows or records: many documents in a file.
    ARCHIVE = "archives"
    TEXT = "text files"
    SCRIPT = "scripts"  # Source code and settings of the kinds that come with a dataset.
    CODE = "source files"
    UNKNOWN = "other text files"
    NUMBERS = "files of numbers"  # Such as a WebDataset's `.cls` labels.
    SETTINGS = "JSON objects"  # One small object without text, such as `package.json`.
    MEDIA = "pictures, sound and compiled code"
    BINARY = "binary files"


_EXTENSIONS = {
    Kind.ARCHIVE: "zip tar tgz tbz2 txz",
    Kind.SCRIPT: "py ipynb sh bash bat ps1 r sbatch slurm yaml yml toml cfg ini lock log bib cff",
    Kind.CODE: "c h cc cpp hpp cu cs go rs java kt scala swift js jsx ts tsx rb php pl lua jl hs ml pyi css",
    Kind.MEDIA: "png jpg jpeg gif webp bmp ico tif tiff svg mp3 wav flac ogg opus mp4 mov webm ttf otf woff woff2 "
    "pyc pyd so dylib dll o a exe class jar whl mo",
    Kind.BINARY: "npy npz pkl pickle pt safetensors h5 sqlite",  # A small one could pass for text in another encoding.
}
_KINDS = {extension: kind for kind, extensions in _EXTENSIONS.items() for extension in extensions.split()}
_KINDS |= {name: Kind.TEXT if form == "text" else Kind.SHARD for name, form in BY_EXTENSION.items()}
_NUMBERS = re.compile(rb"[\s-]*\d[\d\s.,:e+-]*")
_LIST_OF_FILES = re.compile(rb"(?:(?:[a-z0-9]+://\S+|[0-9a-f]{32,128} [ *]?\S.*|[\w./=-]+[./][\w.-]+)\r?(?:\n|\Z))+")


def kind_by_name(name: str) -> Kind | None:
    return _KINDS.get(extension_of(name))


def sort_by_kind(tree: Tree, names: Collection[str], options: ReadOptions) -> dict[Kind, list[str]]:
    """Has every kind as a key. The names of one kind are in no particular order."""
    kinds: dict[Kind, list[str]] = {kind: [] for kind in Kind}
    looks_left = MAX_LOOKS
    for extension, alike in group_by(names, extension_of).items():
        if extension == "json":
            kinds[Kind.SETTINGS] = settings = _settings_among(tree, alike, options) if len(names) > 1 else []
            kinds[Kind.SHARD] += [name for name in alike if name not in settings]
        elif extension in _KINDS:
            kinds[_KINDS[extension]] += alike
        else:
            step = -(-len(alike) // LOOKS_PER_EXTENSION)
            seen = {name: _kind_by_content(tree, name, options) for name in alike[::step][:looks_left]}
            usual = Counter(seen.values()).most_common(1)[0][0] if seen else Kind.UNKNOWN
            looks_left -= len(seen)
            for name in alike:
                kinds[seen.get(name, usual)].append(name)
    return kinds


def is_list_of_files(tree: Tree, name: str) -> bool:
    """Whether each line is a URL, a path, or a checksum with a path."""
    with suppress(TokenmillError):
        head = tree.read_head(name, HEAD_BYTES)
        return bool(_LIST_OF_FILES.fullmatch(head.strip() if len(head) < HEAD_BYTES else head.rpartition(b"\n")[0]))
    return False


def _kind_by_content(tree: Tree, name: str, options: ReadOptions) -> Kind:
    file, form = File(name), "text"
    with suppress(TokenmillError):  # Reading it will say what is wrong.
        if not (found := binary_format(head := tree.read_head(name, HEAD_BYTES), file)):
            head = decoded(Stream.of([head]), name, options.encoding)[0].peek()
        form = found or text_format(head, file, ReadState.of(options))
        if form == "text" and file.extension.isalpha() and _NUMBERS.fullmatch(head):
            return Kind.NUMBERS
    if form in ("text", "binary"):
        return Kind.UNKNOWN if form == "text" else Kind.BINARY
    return Kind.ARCHIVE if FORMATS[form].is_archive else Kind.SHARD


def _settings_among(tree: Tree, names: list[str], options: ReadOptions) -> list[str]:
    """The small JSON files that are one object without text. Where other such objects have text, all are documents."""
    small = [name for name in names if suffix_of(name).lower() == ".json" and tree.total_size([name]) < HEAD_BYTES]
    settings = []
    for name in small if len(small) <= MAX_SETTINGS else ():
        with suppress(TokenmillError, ValueError, RecursionError):
            if isinstance(row := json.loads(tree.read_head(name, HEAD_BYTES)), dict):
                columns = columns_of([row])
                if any(named_column(columns, column) for column in (*options.columns, *CONVERSATION_COLUMNS)):
                    return []
                settings.append(name)
    return settings
