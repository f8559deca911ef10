"""Reads a tokenizer from a folder, a file, the Hub, or an object of another library."""

import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import orjson

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.spec import library
from tokenmill.spec.config import GENERIC_CLASS, Config
from tokenmill.spec.definition import Definition
from tokenmill.spec.presets import BERT_INPUTS
from tokenmill.spec.reading import read_spec
from tokenmill.tokenizer import folder as files
from tokenmill.tokenizer.folder import CONFIG, MORE_TEMPLATES, NEW_TOKENS, ROLES, SPEC, TEMPLATE

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.model)", re.ASCII)
_TAKE_TYPE_IDS = ("albert", "bert", "electra")
# What `save_pretrained` leaves out when it comes from the class, or was assigned after loading.
_LIVE_SETTINGS = ("padding_side", "truncation_side", "model_input_names", "clean_up_tokenization_spaces")


def read_tokenizer(source: Any, *, as_base: bool = False) -> Definition:
    if isinstance(source, str | os.PathLike):
        return _read_place(source, as_base)
    if hasattr(source, "save_pretrained") and hasattr(source, "get_vocab"):
        return _read_transformers(source)
    if hasattr(source, "to_str") and hasattr(source, "model"):
        return Definition(read_spec(library.describe(source), "the tokenizers.Tokenizer"))
    raise UsageError(
        f"expected a path, a Hub id, or a tokenizer of tokenmill, tokenizers or transformers, not {source!r:.80}"
    )


def _read_place(source: str | os.PathLike[str], as_base: bool) -> Definition:
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and os.path.isdir(path):
        return _read_file(_main_file(path), _read_config(path))
    if os.fspath(source) and os.path.exists(path):
        belongs_to_folder = path.name == SPEC or path.suffix == ".model"
        return _read_file(path, _read_config(path.parent) if belongs_to_folder else Config())
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise TokenmillError(f"{source or repr(source)} does not exist; give a tokenizer's folder, file or Hub id")
    from tokenmill.tokenizer.hub import download

    return _read_place(download(source, as_base=as_base), as_base)


def _main_file(folder: Path) -> Path:
    if (folder / SPEC).exists():
        return folder / SPEC
    if files.read_record(folder):
        raise TokenmillError(f"{folder} is unfinished, as it has no {SPEC}; rerun the command that was writing it")
    models = sorted(folder.glob("*.model"))
    if len(models) > 1:
        raise TokenmillError(f"{folder} has no {SPEC} and several SentencePiece models; give the path of one")
    if not models:
        raise TokenmillError(
            f"{folder} has no {SPEC} or SentencePiece .model; give a folder that has one "
            "(in transformers, save_pretrained writes it)"
        )
    return models[0]


def _read_file(path: Path, config: Config) -> Definition:
    content = files.read_bytes(path)
    if ".model" in path.suffixes and path.suffix != ".json":
        from tokenmill.tokenizer.convert.from_sentencepiece import convert

        raw, config = convert(content, config, path)
    else:
        try:
            raw = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise TokenmillError(f"{path} is not valid JSON ({error}); give a whole {SPEC}, or its folder") from error
    spec = read_spec(raw, path)
    roles = {f"{role.removesuffix('_token')}_token": name for role, name in (raw.get("role_to_token") or {}).items()}
    loaded = Definition(spec, Config(roles | config.settings))
    record = files.read_record(path.parent) if path.name == SPEC else {}
    if not record or record.get("sha256") != files.digest(content):  # The record is not true of an edited file.
        return loaded
    new_tokens = files.read_settings(path.with_name(NEW_TOKENS)).get("tokens", [])
    return replace(loaded, history=record.get("history", {}), new_tokens=new_tokens)


def _read_config(folder: Path) -> Config:
    """tokenizer_config.json, with all that transformers would take from the files beside it."""
    config = files.read_settings(folder / CONFIG)
    if "added_tokens_decoder" not in config:
        config |= files.read_settings(folder / ROLES)
    if key := Config(config).damaged_setting():
        raise TokenmillError(f"the {key} setting in {folder} is damaged; repair it in {CONFIG} or {ROLES}")
    places = {"default": folder / TEMPLATE} | {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*"))}
    templates = {name: _read_text(path) for name, path in places.items() if path.suffix == ".jinja" and path.is_file()}
    if list(templates) == ["default"]:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    family = config.get("tokenizer_class") or files.read_settings(folder / "config.json").get("model_type")
    if str(family).lower().partition("tokenizer")[0] in _TAKE_TYPE_IDS:
        config.setdefault("model_input_names", BERT_INPUTS)
    return Config(config)


def _read_text(path: Path) -> str:
    try:
        return files.read_bytes(path).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise TokenmillError(f"{path} is not UTF-8 ({error.reason} at byte {error.start}); convert it") from error


def _read_transformers(tokenizer: Any) -> Definition:
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:
            raise TokenmillError(
                f"this {type(tokenizer).__name__} cannot be saved ({error}); for custom components, pass its "
                "backend_tokenizer to tokenmill.train_from_iterator"
            ) from error
        loaded = _read_place(folder, as_base=False)
    live = {name: getattr(tokenizer, name) for name in _LIVE_SETTINGS}
    return replace(loaded, config=loaded.config | live | {"tokenizer_class": GENERIC_CLASS})
