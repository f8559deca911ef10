"""Loads a tokenizer for a job: within the memory budget, and from the cache if an earlier job prepared the same one.

Parsing a vocabulary of 128,000 tokens and building its tables takes a second, all of it with the GIL.
"""

import os
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from tokenmill.encode.encoder import PreparedModel
from tokenmill.execution.resources import Resources
from tokenmill.files.cache_files import read_checked, try_write_checked
from tokenmill.files.local import cache_folder
from tokenmill.spec import library
from tokenmill.spec.definition import Config
from tokenmill.spec.spec import Spec
from tokenmill.tokenizer.folder import NEW_TOKENS, OLD_IDS, RECORD, VOCABULARY, read_bytes
from tokenmill.tokenizer.loading import locate, warn_class_difference
from tokenmill.tokenizer.tokenizer import Tokenizer, files_of, get_config, get_spec

CACHED_FROM_BYTES = 256 << 10  # Of a tokenizer.json. A smaller one loads as quickly as the cache does.
MAX_CACHED = 16

# The peak of loading a tokenizer and building its tables, as measured, for each comma in its file.
_BYTES_PER_COMMA = 280
_UNIGRAM_BYTES_PER_COMMA = 400


@dataclass(frozen=True)
class PreparedTokenizer:
    """What `tokenize` needs of a tokenizer. The model of `spec` may be a `PreparedModel`."""

    spec: Spec
    config: Config
    files: dict[str, bytes]  # Its folder, without the record of how it came about.
    unsaved: Path | None = None  # Its place in the cache, if it is not there yet.

    def save(self) -> None:
        """Puts it into the cache once its tables are built, and removes those that were written longest ago."""
        if self.unsaved and isinstance(self.spec.model, PreparedModel) and self.spec.model.is_built:
            try_write_checked(self.unsaved, pickle.dumps(replace(self, unsaved=None), pickle.HIGHEST_PROTOCOL))
            with suppress(OSError):
                for old in sorted(self.unsaved.parent.glob("[!.]*"), key=os.path.getmtime)[:-MAX_CACHED]:
                    old.unlink()


def load_within(source: Any, resources: Resources) -> tuple[Tokenizer, Resources]:
    """The tokenizer, and what it leaves of `resources`. One that would not fit is refused before it is parsed."""
    place, needed = estimate_loading(source)
    resources = resources.reserve(needed, f"the tokenizer {source}") if needed else resources
    return Tokenizer.load(place), resources


def estimate_loading(source: Any) -> tuple[Any, int]:
    """What to give `Tokenizer.load`, and the bytes that it and the tokenizer's tables will take."""
    if not isinstance(source, str | os.PathLike):
        return source, 0  # What the caller already holds comes on top of the budget.
    place, file, _ = locate(source)
    content = read_bytes(file) if file.suffix == ".json" else b""
    return place, content.count(b",") * (_UNIGRAM_BYTES_PER_COMMA if b'"unk_id"' in content else _BYTES_PER_COMMA)


def prepare_tokenizer(
    source: Any, resources: Resources, parse_special: object, *names: object, chat: bool = False
) -> tuple[PreparedTokenizer, Resources]:
    """For encoding text, or conversations, with this `parse_special`. Its model knows the tokens among `names`."""
    path, names = None, tuple(name for name in names if isinstance(name, str))
    if isinstance(source, str | os.PathLike) and isinstance(parse_special, bool | list | tuple):
        source, file, config = locate(source)
        path = _get_cache_path(file, repr([config.settings, parse_special, names, chat]))
    if path and (content := read_checked(path)):
        found: PreparedTokenizer = pickle.loads(content)
        warn_class_difference(found.spec, found.config, file)
        return found, resources.reserve(2 * path.stat().st_size, f"the tokenizer {source}")
    tokenizer, resources = load_within(source, resources)
    spec, config, files = get_spec(tokenizer), get_config(tokenizer), files_of(tokenizer)
    del files[RECORD]  # How a tokenizer came about does not make it another one.
    if path:
        spec = replace(spec, model=PreparedModel(spec, [*map(str, names), *spec.added], with_widths=chat))
    return PreparedTokenizer(spec, config, files, path), resources


def _get_cache_path(file: Path, options: str) -> Path | None:
    """Named after all that decides the result: the files, the options, and the code that reads them."""
    if file.name == VOCABULARY:  # It depends on its merges.txt and on transformers too.
        return None
    if file.suffix != ".json" or len(content := read_bytes(file)) < CACHED_FROM_BYTES:
        return None
    key = xxhash.xxh3_128(content)
    for other in filter(Path.is_file, map(file.with_name, (RECORD, NEW_TOKENS, OLD_IDS))):
        key.update(read_bytes(other))
    found = ((folder, name) for folder, _, names in os.walk(Path(__file__).parents[1]) for name in names)
    stamps = sorted((name, os.stat(f"{folder}/{name}").st_mtime_ns) for folder, name in found if name.endswith(".py"))
    key.update(ascii([file.name, options, library.VERSION, stamps]).encode())
    return cache_folder() / "tokenizers" / key.hexdigest()
