"""What a token store holds: the names of its files, and the manifest that lists them. See docs/formats.md."""

import re
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from tokenmill.errors import TokenmillError
from tokenmill.storage.folders import Folder
from tokenmill.types import Json
from tokenmill.version import __version__

FORMAT = "tokenmill.tokens"
VERSION = 1
CHAT_VERSION = 2  # A release that knows nothing of masks must refuse such a store, and not train on all its ids.
CHAT_RULES = 2  # Raised whenever the same rows and settings may give other ids or masks than before.

MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"
SPEC = "tokenizer.json"
CACHE = "cache"
LOCK = ".lock"
UNFINISHED = "unfinished"
JOB = f"{UNFINISHED}/job.json"
PART_FILE = re.compile(r"\d{6,}-\d{4,}\.(bin|idx|mask)")
INPUTS_FILE = re.compile(r"inputs-[0-9a-f]{16}\.json\.gz")

REBUILD = "restore it from a copy, or tokenize again with --overwrite"


def part_name(shard: int, number: int) -> str:
    return f"{shard:06d}-{number:04d}"


def shard_of(name: str) -> int:
    return int(name.partition("-")[0])


def inputs_name(checksum: str) -> str:
    """A longer list gets another name, so that the manifest alone decides when it takes effect."""
    return f"inputs-{checksum}.json.gz"


def digest(content: Any) -> str:
    return xxhash.xxh3_64_hexdigest(content)


class Part(NamedTuple):
    """One `.bin`/`.idx` pair, with a `.mask` for conversations: whole documents, from one shard of the corpus."""

    name: str
    documents: int
    tokens: int
    idx_bytes: int
    bin_xxh3: str
    idx_xxh3: str
    mask_xxh3: str | None = None

    @property
    def values(self) -> tuple[Any, ...]:
        """As they are stored."""
        return tuple(self) if self.mask_xxh3 else self[:-1]

    @property
    def checksums(self) -> dict[str, str]:
        by_suffix = {"bin": self.bin_xxh3, "idx": self.idx_xxh3, "mask": self.mask_xxh3}
        return {f"{self.name}.{suffix}": checksum for suffix, checksum in by_suffix.items() if checksum}

    def file_sizes(self, dtype: str) -> dict[str, int]:
        sizes = {f"{self.name}.bin": self.tokens * np.dtype(dtype).itemsize, f"{self.name}.idx": self.idx_bytes}
        return sizes | {f"{self.name}.mask": self.tokens} if self.mask_xxh3 else sizes


@dataclass(frozen=True)
class ChatSettings:
    loss: str
    date: str | None  # The day that the templates take for today, if they ask.
    tokens: dict[str, str]  # The variables such as `bos_token` that they read.
    templates: dict[str, str]  # Their text, by name.
    arguments: Json | None = None  # The user's, for all rows.
    rules: int | None = None  # `CHAT_RULES` when the store was made or last checked. The oldest stores have none.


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

    def to_json(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "chat" or value}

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
    ledger: dict[str, int]
    parts: list[Part]
    inputs_xxh3: str | None  # Of the file that lists the inputs. The oldest stores have none.

    def to_bytes(self) -> bytes:
        shards = [dict(zip(Part._fields, part.values, strict=False)) for part in self.parts]
        head = {"written_by": f"tokenmill {__version__}", "dtype": self.settings.dtype}
        body = {"inputs_xxh3": self.inputs_xxh3, "ledger": self.ledger, "shards": shards}
        return seal({**head, **self.settings.to_json(), **body})

    @classmethod
    def parse(cls, content: bytes, folder: Folder) -> "Manifest":
        record = unseal(content, f"{folder}/{MANIFEST}")
        if record is None:
            raise TokenmillError(f"{folder}/{MANIFEST} is damaged, or is not a token store's; {REBUILD}")
        # Unknown keys are passed over, so that a later release can add some without a new version.
        parts = [Part(*map(part.get, Part._fields)) for part in record["shards"]]
        return cls(settings_in(record), record["ledger"], parts, record.get("inputs_xxh3"))


def holds_store(folder: Folder) -> bool:
    """Finished or not. Even a damaged record is likely to begin with the name of the format."""
    return any(folder.size(name) and FORMAT.encode() in folder.read(name, 0, 256) for name in (MANIFEST, JOB))


def is_plain_name(name: str) -> bool:
    """Whether a name that was read from a record stays inside its folder, and so is safe to delete."""
    return not {"", ".."} & set(name.split("/"))


def settings_in(record: Json) -> StoreSettings:
    chat = record.get("chat")
    plain = {name: record[name] for name in StoreSettings.__dataclass_fields__ if name != "chat"}
    return StoreSettings(**plain, chat=chat and ChatSettings(*map(chat.get, ChatSettings.__dataclass_fields__)))


def _version_for(record: Json) -> int:
    return CHAT_VERSION if "chat" in record else VERSION


def seal(record: Json) -> bytes:
    """A JSON file that names its format and version, and ends with a checksum of the rest."""
    record = {"format": FORMAT, "version": _version_for(record), **record}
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
    if isinstance(record.get("version"), int) and record["version"] > _version_for(record):
        raise TokenmillError(
            f"{place} has format version {record['version']}, newer than the version {_version_for(record)} "
            "that this tokenmill reads; upgrade tokenmill"
        )
    checksum = record.pop("xxh3", None)
    return record if checksum == digest(orjson.dumps(record, option=orjson.OPT_SORT_KEYS)) else None
