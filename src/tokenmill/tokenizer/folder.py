"""The folder that tokenmill saves a tokenizer in.

tokenmill.json is written first and lists the other files, so `overwrite` knows what is tokenmill's. tokenizer.json is
written last, so a folder without it is unfinished.
"""

import hashlib
import json
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import orjson

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.files.local import atomic_file, remove_partial_files, writing
from tokenmill.spec.definition import Definition
from tokenmill.types import Json

VERSION = 1
RECORD = "tokenmill.json"
SPEC = "tokenizer.json"
CONFIG = "tokenizer_config.json"
NEW_TOKENS = "new_tokens.json"
OLD_IDS = "old_ids.json"
ROLES = "special_tokens_map.json"
TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
ADDED_TOKENS = "added_tokens.json"
MODEL_CONFIG = "config.json"
TEKKEN = "tekken.json"
VOCABULARY, MERGES, WORD_PIECES = "vocab.json", "merges.txt", "vocab.txt"

# Beside a model of these types, transformers' `AutoTokenizer` ignores the saved class, and builds its own pipeline.
OVERRIDING_MODELS = (
    "hyperclovax_vision_v2",
    "qwen2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    "qwen4_exp",
    "siglip2",
)

# transformers would read any of these as part of the tokenizer.
_TOKENIZER_FILES = (SPEC, CONFIG, NEW_TOKENS, OLD_IDS, ROLES, TEMPLATE, MORE_TEMPLATES, ADDED_TOKENS)


def render_folder(definition: Definition) -> dict[str, bytes]:
    """The folder's files, in the order of writing."""
    # Not orjson: transformers spells "no length limit" as an integer of 100 bits.
    settings = definition.config.portable(definition.spec).settings
    files = {CONFIG: f"{json.dumps(settings, indent=2, sort_keys=True, ensure_ascii=False)}\n".encode()}
    if definition.new_tokens:
        files[NEW_TOKENS] = _dumps({"version": VERSION, "tokens": definition.new_tokens})
    if definition.old_ids:
        files[OLD_IDS] = orjson.dumps({"version": VERSION, "old_ids": definition.old_ids}) + b"\n"
    files[SPEC] = _dumps(definition.spec.to_json())
    record = {"version": VERSION, "files": list(files), "sha256": digest(files[SPEC]), "history": definition.history}
    return {RECORD: _dumps(record), **files}


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_record(folder: Path) -> Json:
    """What tokenmill noted when it wrote `folder`, or nothing if it did not."""
    record = read_settings(folder / RECORD)
    if record and record.get("version") != VERSION:
        raise TokenmillError(
            f"{folder / RECORD} has format version {record.get('version')}, and this tokenmill reads version "
            f"{VERSION}; upgrade tokenmill"
        )
    return record


def read_settings(path: Path) -> Json:
    """The object in a small JSON file, or nothing if there is no such file."""
    if not path.is_file():
        return {}
    try:
        settings = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise TokenmillError(f"{path} is not valid JSON ({error}); repair or remove it") from error
    if not isinstance(settings, dict):
        raise TokenmillError(f"{path} does not hold a JSON object; repair or remove it")
    return settings


def read_bytes(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise TokenmillError(f"cannot read {path}: {error.strerror}; fix that and rerun") from error


def check_writable(folder: Path) -> None:
    """Fails unless `folder` can be made and written in. Leaves nothing behind."""
    with writing(folder):
        nearest = next(place for place in (folder, *folder.absolute().parents) if os.path.lexists(place))
        if not nearest.is_dir():
            raise TokenmillError(f"cannot save in {folder}: {nearest} is not a folder; choose another place")
        with tempfile.TemporaryFile(dir=nearest):
            pass


def check_output(folder: Path, *, overwrite: bool) -> None:
    """Fails unless a tokenizer may be saved in `folder`."""
    check_writable(folder)
    own = read_record(folder).get("files", [])
    if foreign := [name for name in _TOKENIZER_FILES if name not in own and (folder / name).exists()]:
        raise TokenmillError(
            f"{folder} holds a {foreign[0]} that tokenmill did not write and will not replace; choose another folder"
        )
    if (folder / SPEC).exists() and not overwrite:
        raise TokenmillError(f"{folder} already holds a tokenizer; choose another folder, or pass --overwrite")


def write_folder(folder: Path, files: dict[str, bytes], *, overwrite: bool) -> None:
    check_output(folder, overwrite=overwrite)
    has_model = (folder / SPEC).exists() and (folder / MODEL_CONFIG).exists()
    if has_model and read_bytes(folder / SPEC) != files[SPEC]:
        progress.note(
            f"the model in {folder} stays as it is; if ids have changed, transplant it from its old tokenizer"
        )
    with writing(folder), ExitStack() as renames:
        folder.mkdir(parents=True, exist_ok=True)
        # Every new file is on disk before an old one goes, so a full disk costs nothing. They are renamed in order.
        for name, content in reversed(files.items()):
            remove_partial_files(folder / name)
            file = renames.enter_context(atomic_file(folder / name))
            file.write(content)
            file.flush()
        for name in (SPEC, NEW_TOKENS, OLD_IDS):
            (folder / name).unlink(missing_ok=True)
    with suppress(TokenmillError):  # A damaged config.json is not this tokenizer's trouble.
        if (model_type := read_settings(folder / MODEL_CONFIG).get("model_type")) in OVERRIDING_MODELS:
            progress.note(
                f"beside the {model_type} {MODEL_CONFIG} in {folder}, AutoTokenizer uses that model's pipeline and not "
                "the saved one; load it with PreTrainedTokenizerFast.from_pretrained"
            )


def _dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
