"""What a token store holds: the names of its files, and the manifest that lists them. See docs/formats.md."""

import re
from dataclasses import asdict, dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.files.folders import Folder
from tokenmill.types import Json
from tokenmill.version import __version__

FORMAT = "tokenmill.tokens"
VERSION = 3  # 1 had only ids, and 2 was for conversations, with their masks.
READER_RULES = 2  # Raised whenever the same files and options may give other documents than before.
CHAT_RULES = 3  # Raised whenever the same rows and settings may give other ids or masks than before.

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"
SPEC = "tokenizer.json"
CACHE = "cache"
LOCK = ".lock"
UNFINISHED = "unfinished"
JOB = f"{UNFINISHED}/job.json"
JOB_INPUTS = f"{UNFINISHED}/inputs.json.gz"
INDEX, CHECKSUMS = "idx", "crc"  # The suffixes of a part's files that are no column.
PART_FILE = re.compile(r"\d{6,}-\d{4,}\.(?P<suffix>\w+)")
INPUTS_FILE = re.compile(r"inputs-[0-9a-f]{16}\.json\.gz")

REBUILD = "restore it from a copy, or {} again with --overwrite"


def part_name(shard: int, number: int) -> str:
    return f"{shard:06d}-{number:04d}"


def shard_of(name: str) -> int:
    return int(name.partition("-")[0])


def inputs_name(checksum: str) -> str:
    """A longer list gets another name, so that the manifest alone decides when it takes effect."""
    return f"inputs-{checksum}.json.gz"


def digest(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)


class PartFile(NamedTuple):
    size: int
    xxh3: str


@dataclass(frozen=True, eq=False)
class Part:
    """Whole documents, from one shard of the corpus, with a file for each column. One without tokens has no ids."""

    name: str
    documents: int
    tokens: int
    files: dict[str, PartFile]  # By suffix.
    first_row: int = 0  # That of its first document, among the rows of all inputs.
    schema: str | None = None  # A digest of the types of its kept columns.
    # Imported ids and their index stay where they were, in the type that they had.
    prefix: str | None = None
    relative: str | None = None  # The prefix as a path from the store.
    dtype: str | None = None  # Only if it is not the store's.

    @classmethod
    def parse(cls, record: Json, dtype: str, first_row: int = 0) -> "Part":
        """Stores 1 and 2 give only the size of the index, and have a row for each document."""
        sizes = {"bin_bytes": record["tokens"] * np.dtype(dtype).itemsize, "mask_bytes": record["tokens"]}
        record = sizes | {"first_row": first_row} | record
        suffixes = (key.removesuffix("_xxh3") for key in record if key.endswith("_xxh3"))
        record["files"] = {each: PartFile(record[f"{each}_bytes"], record[f"{each}_xxh3"]) for each in suffixes}
        return cls(**{name: record[name] for name in cls.__dataclass_fields__ if name in record})

    def to_json(self) -> Json:
        record = {name: value for name, value in vars(self).items() if value is not None and name != "files"}
        for suffix, file in sorted(self.files.items()):
            record |= {f"{suffix}_bytes": file.size, f"{suffix}_xxh3": file.xxh3}
        return record

    @property
    def own_files(self) -> dict[str, PartFile]:
        """Those in the store's folder, by name."""
        suffixes = [CHECKSUMS] if self.prefix else self.files
        return {f"{self.name}.{suffix}": self.files[suffix] for suffix in suffixes}


@dataclass(frozen=True)
class ChatSettings:
    loss: str
    date: str | None  # The day that the templates take for today, if they ask.
    tokens: dict[str, str]  # The variables such as `bos_token` that they read.
    templates: dict[str, str]  # Their text, by name.
    arguments: Json | None = None  # The user's, for all rows.
    rules: int | None = None  # `CHAT_RULES` when the store was made or last checked. The oldest stores have none.


_OPTIONAL = ("chat", "readers", "made_by", "unicode_tables")


@dataclass(frozen=True)
class StoreSettings:
    """All that decides what a store holds. Two stores with equal settings and a known corpus are the same."""

    corpus: str | None  # A fingerprint, or None if there is no telling.
    tokenizer: dict[str, str]  # The digest of each file in the tokenizer's folder.
    bos: list[int]
    eos: list[int]
    parse_special: bool | list[str]  # All special tokens, none, or some in sorted order.
    vocab_size: int  # The highest id, plus one.
    pad_id: int
    chat: ChatSettings | None = None
    readers: int | None = READER_RULES  # When the store was made or last checked. Stores 1 and 2 have none.
    made_by: str | None = None  # "copy" or "import", if it was not `tokenize`.
    unicode_tables: str | None = None  # From `name_tables`. Earlier releases recorded none.

    def to_json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if value or name not in _OPTIONAL}

    @property
    def remedy(self) -> str:
        """For a damaged file."""
        return REBUILD.format(self.made_by or "tokenize")

    @property
    def is_outdated(self) -> bool:
        """Whether it is of conversations that another release rendered, which this one may render otherwise."""
        return self.chat is not None and self.chat.rules != CHAT_RULES

    @property
    def dtype(self) -> str:
        return "uint16" if self.vocab_size <= 1 << 16 else "int32"


@dataclass(frozen=True)
class Manifest:
    settings: StoreSettings
    statistics: Json
    parts: list[Part]
    inputs_xxh3: str | None = None  # Of the file that lists the inputs. The oldest stores have none.
    columns: Json = field(default_factory=dict)  # What each holds, by name. Stores 1 and 2 do not say.

    def to_bytes(self) -> bytes:
        """A store of an earlier release keeps its version, and so opens there, until it is appended to."""
        head: Json = {"version": VERSION if self.columns else 2 if self.settings.chat else 1}
        head |= {"written_by": f"tokenmill {__version__}", "dtype": self.settings.dtype}
        body = {"inputs_xxh3": self.inputs_xxh3, "ledger": self.statistics, "columns": self.columns}
        return seal({**head, **self.settings.to_json(), **body, "shards": [part.to_json() for part in self.parts]})

    @classmethod
    def parse(cls, content: bytes, folder: Folder) -> "Manifest":
        record = unseal(content, f"{folder}/{MANIFEST}")
        if record is None:
            remedy = REBUILD.format("tokenize")
            raise TokenmillError(f"{folder}/{MANIFEST} is damaged, or is not a token store's; {remedy}")
        # Unknown keys are passed over, so that a later release can add some without a new version.
        settings, shards = settings_in(record), record["shards"]
        firsts = accumulate((shard["documents"] for shard in shards), initial=0)
        parts = [Part.parse(shard, settings.dtype, first) for shard, first in zip(shards, firsts, strict=False)]
        return cls(settings, record["ledger"], parts, record.get("inputs_xxh3"), record.get("columns", {}))


def holds_store(folder: Folder) -> bool:
    """Finished or not. Even a damaged record is likely to begin with the name of the format."""
    return any(folder.size(name) and FORMAT.encode() in folder.read(name, 0, 256) for name in (MANIFEST, JOB))


def is_plain_name(name: str) -> bool:
    """Whether a name that was read from a record stays inside its folder, and so is safe to delete."""
    return not {"", ".."} & set(name.split("/"))


def settings_in(record: Json) -> StoreSettings:
    chat = record.get("chat")
    plain: Json = {name: record.get(name) for name in StoreSettings.__dataclass_fields__ if name != "chat"}
    return StoreSettings(**plain, chat=chat and ChatSettings(*map(chat.get, ChatSettings.__dataclass_fields__)))


def seal(record: Json) -> bytes:
    """A JSON file that names its format and version, and ends with a checksum of the rest."""
    record = {"format": FORMAT, "version": 1, **record}
    record["xxh3"] = digest(orjson.dumps(record, option=orjson.OPT_SORT_KEYS))
    return orjson.dumps(record, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)


def unseal(content: bytes, place: str) -> Json | None:
    """The record in a file that `seal` made, or None if it is damaged or someone else's."""
    try:
        record = orjson.loads(content)
    except orjson.JSONDecodeError:
        return None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        return None
    if isinstance(record.get("version"), int) and record["version"] > VERSION:
        raise TokenmillError(
            f"{place} has format version {record['version']}, newer than the version {VERSION} "
            "that this tokenmill reads; upgrade tokenmill"
        )
    checksum = record.pop("xxh3", None)
    return record if checksum == digest(orjson.dumps(record, option=orjson.OPT_SORT_KEYS)) else None
