"""Reads a tokenizer from a folder, a file, the Hub, or an object of another library."""

import codecs
import os
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import orjson

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.files.remote import shown
from tokenmill.spec import library
from tokenmill.spec.definition import GENERIC_CLASS, GENERIC_CLASSES, SENTENCEPIECE_RULES, Config, Definition
from tokenmill.spec.library import split_words
from tokenmill.spec.models import Bpe
from tokenmill.spec.presets import BERT_INPUTS, build_byte_level
from tokenmill.spec.reading import read_spec
from tokenmill.spec.spec import AddedToken, SentencePieceRules, Spec
from tokenmill.spec.steps import QWEN2, QWEN3_5, SPACE, ByteLevel, Metaspace, Other, chain
from tokenmill.tokenizer import folder as files
from tokenmill.tokenizer.convert import from_tiktoken, gguf_file
from tokenmill.tokenizer.folder import (
    ADDED_TOKENS,
    CONFIG,
    MERGES,
    MODEL_CONFIG,
    MORE_TEMPLATES,
    NEW_TOKENS,
    OLD_IDS,
    ROLES,
    SPEC,
    TEKKEN,
    TEMPLATE,
    VOCABULARY,
    WORD_PIECES,
)
from tokenmill.types import Json

_HUB_ID = re.compile(
    r"\w[\w.-]*(/\w[\w.-]*)?(?<!\.json)(?<!\.model)(?<!\.tiktoken)(?<!\.gguf)(?<!\.spm)(?<!\.txt)"
    r"(@(?!.*\.\.)\w[\w./+-]*)?",  # A revision.
    re.ASCII,
)
_IN_HUB_CACHE = re.compile(r"/models--([^/]+)/snapshots/([0-9a-f]{40})/[^/]+$")
_MAIN_FILES = ("*.model", TEKKEN, "*.tiktoken", "*.spm", VOCABULARY, WORD_PIECES, "*.gguf")  # In order of preference.
_SPEC_START = re.compile(rb'(?s).*"model"\s*:\s*\{|\s*\{\s*"version"\s*:\s*"')  # A tokenizer.json may have any name.
_HEAD_BYTES = 1 << 16
# These files hold only tokens. Each has an example of the settings that say how to use them.
_BARE_FILES = {
    VOCABULARY: '{"tokenizer_class": "GPT2Tokenizer"}',
    WORD_PIECES: '{"tokenizer_class": "BertTokenizer", "do_lower_case": true}',
}
_TAKE_TYPE_IDS = ("albert", "bert", "electra")
# The classes of transformers that take a SentencePiece model as it is, and those known to renumber its pieces.
_KEEP_MODEL = re.compile(r"|pretrained|(code)?llama\d*|mi[sx]tral|gemma.*|(m|um)?t5|phi3")
_RENUMBER_MODEL = re.compile(r"xlmroberta.*|camembert|mbart.*|nllb.*|xglm|pegasus.*|m2m100|marian|plbart|seamless.*")
# What `save_pretrained` leaves out when it comes from the class, or was assigned after loading.
_LIVE_SETTINGS = ("padding_side", "truncation_side", "model_input_names", "clean_up_tokenization_spaces")


# By how the file starts, with what to do instead if there is more to say than "give a tokenizer".
_KINDS = (
    (rb"\s*\Z", "empty", "download or save it again"),
    (rb"version https://git-lfs", "a Git LFS pointer, not the file itself", "run `git lfs pull`"),
    (rb"(?i)\s*<(!doctype html|html)", "a web page", "download the raw file"),
    (rb"#version", "a list of merges", "give the folder that has it and its vocab.json"),
    (rb'(?s).{4}\0{4}\{"', "a model's weights (safetensors)", ""),
    (rb"PK\x03\x04", "a zip archive or a PyTorch checkpoint", ""),
    (rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh|\xfd7zXZ", "compressed", "unpack it first"),
    (rb"\x80[\x02-\x05]", "a Python pickle, which tokenmill never opens", ""),
    (rb"PAR1", "a Parquet table, such as a corpus or counts", ""),
    (rb"\x93NUMPY", "a NumPy array", ""),
    (rb"\xff\xfe|\xfe\xff", "UTF-16 text", "convert it to UTF-8"),
    (rb'\{"[^\n]*\}\r?\n\{"', "JSON Lines, such as a corpus", ""),
)
_GIVE = "give a tokenizer's folder, file or Hub id"

PROBES = ("Steps:\n\n1. Boil", " indented", "in 12345, DON'T (go)", "e\u0301 क्षि")
_NFC = Other("NFC")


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
    place, file, config = locate(source, as_base=as_base)
    loaded = _read_file(file, config, is_named=place == file)
    if cached := _IN_HUB_CACHE.search(file.as_posix()):  # A branch may move on, so the commit is what is recorded.
        return replace(loaded, history=loaded.history | {"hub": f"{cached[1].replace('--', '/')}@{cached[2]}"})
    return loaded


def locate(source: str | os.PathLike[str], *, as_base: bool = False) -> tuple[Path, Path, Config]:
    """Where a tokenizer is on this machine, once it is downloaded; its main file; and its configuration."""
    path = Path(os.path.expanduser(source))
    if os.fspath(source) and os.path.isdir(path):
        return path, _find_main_file(path), _read_config(path)
    if os.fspath(source) and os.path.exists(path):
        path = path.with_name(VOCABULARY) if path.name == MERGES and path.with_name(VOCABULARY).exists() else path
        belongs_to_folder = path.name in (SPEC, TEKKEN, *_BARE_FILES) or path.suffix in (".model", ".spm", ".tiktoken")
        return path, path, _read_config(path.parent) if belongs_to_folder else Config()
    if "://" in os.fspath(source):
        raise TokenmillError(
            f"{shown(os.fspath(source))} is a URL, and a tokenizer is read from a local path or a Hub id; "
            "download it, and give its folder"
        )
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise TokenmillError(f"{source or repr(source)} does not exist; give a tokenizer's folder, file or Hub id")
    from tokenmill.tokenizer.hub import download

    return locate(download(source, as_base=as_base))


def _find_main_file(folder: Path) -> Path:
    if (folder / SPEC).exists():
        return folder / SPEC
    if files.read_record(folder):
        raise TokenmillError(f"{folder} is unfinished, as it has no {SPEC}; rerun the command that was writing it")
    found = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _MAIN_FILES)), [])
    if len(found) > 1:
        kind = "SentencePiece models" if found[0].suffix in (".model", ".spm") else f"{found[0].suffix} files"
        raise TokenmillError(f"{folder} has no {SPEC} and several {kind}; give the path of one")
    if not found:
        raise TokenmillError(
            f"{folder} has no {SPEC}, nor any of {', '.join(_MAIN_FILES)}; give a folder that has one "
            "(in transformers, save_pretrained writes it)"
        )
    return found[0]


def _read_file(path: Path, config: Config, *, is_named: bool) -> Definition:
    """The format is known by how the file starts, since a tokenizer.model may be SentencePiece's or tiktoken's.

    `is_named` says whether the user gave this very file, and not its folder.
    """
    if path.is_file() and files.read_bytes(path, len(gguf_file.MAGIC)) == gguf_file.MAGIC:
        from tokenmill.tokenizer.convert import from_gguf

        return _build_definition(*from_gguf.read(path), path)
    # A pipe can be read only once, and a model's weights should not be read whole.
    head = files.read_bytes(path, _HEAD_BYTES if path.is_file() else -1)
    is_ranks = from_tiktoken.RANK_LINE.match(head)
    is_pieces = {".model", ".spm"}.intersection(path.suffixes) and path.suffix != ".json"
    is_bare = path.name in _BARE_FILES and not _SPEC_START.match(head)
    if what := describe_file(head, has_format=bool(is_ranks or is_pieces or is_bare)):
        raise TokenmillError(f"{path} is {what}")
    if is_bare:
        return _read_bare(path, config)
    content = files.read_bytes(path) if path.is_file() else head
    if is_ranks:
        return _build_definition(*from_tiktoken.convert_ranks(content, config, path), path)
    if is_pieces:
        from tokenmill.tokenizer.convert.from_sentencepiece import convert

        return _read_by_class(path, config, is_named) or _build_definition(*convert(content, config, path), path)
    return _read_json(content, config, path)


def _read_json(content: bytes, config: Config, path: Path) -> Definition:
    try:
        raw = orjson.loads(content.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise TokenmillError(f"{path} is not valid JSON ({error}); give a whole {SPEC}, or its folder") from error
    if from_tiktoken.is_tekken(raw):
        return _build_definition(*from_tiktoken.convert_tekken(raw, config, path), path)
    if what := describe_json(raw):
        raise TokenmillError(f"{path} is {what}")
    loaded = _build_definition(raw, config, path)
    warn_class_difference(loaded.spec, config, path)
    record = files.read_record(path.parent) if path.name == SPEC else {}
    if not record or record.get("sha256") != files.digest(content):  # The record is not true of an edited file.
        return loaded
    new_tokens = files.read_settings(path.with_name(NEW_TOKENS)).get("tokens", [])
    old_ids = tuple(files.read_settings(path.with_name(OLD_IDS)).get("old_ids", []))
    return replace(loaded, history=record.get("history", {}), new_tokens=new_tokens, old_ids=old_ids)


def _build_definition(raw: Any, config: Config, path: Path) -> Definition:
    spec = read_spec(raw, path)
    if rules := config.settings.get(SENTENCEPIECE_RULES):
        spec = replace(spec, sentencepiece=SentencePieceRules(**rules))
    roles = {f"{role.removesuffix('_token')}_token": name for role, name in (raw.get("role_to_token") or {}).items()}
    return Definition(spec, Config(roles | config.settings)).with_named_tokens()


def _read_config(folder: Path) -> Config:
    """tokenizer_config.json, with all that transformers would take from the files beside it."""
    config = files.read_settings(folder / CONFIG)
    if "added_tokens_decoder" not in config:
        config |= files.read_settings(folder / ROLES)
        config |= _read_legacy_added_tokens(folder, Config(config))
    if key := Config(config).damaged_setting():
        raise TokenmillError(f"the {key} setting in {folder} is damaged; repair it in {CONFIG} or {ROLES}")
    places = {"default": folder / TEMPLATE} | {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*"))}
    templates = {name: _read_text(path) for name, path in places.items() if path.suffix == ".jinja" and path.is_file()}
    if list(templates) == ["default"]:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    if _get_family(folder, Config(config)) in _TAKE_TYPE_IDS:
        config.setdefault("model_input_names", BERT_INPUTS)
    return Config(config)


def _read_legacy_added_tokens(folder: Path, config: Config) -> Json:
    """What older versions of transformers kept in added_tokens.json, as the setting that has replaced that file."""
    ids = files.read_settings(folder / ADDED_TOKENS)
    if not ids or config.damaged_setting():
        return {}
    named = {token.content: token for token in config.named_tokens()}
    tokens = {str(at): named.get(text, AddedToken(text, normalized=True, special=False)) for text, at in ids.items()}
    return {"added_tokens_decoder": {index: asdict(token) for index, token in tokens.items()}}


def _get_family(folder: Path, config: Config) -> str:
    """Such as "xlmroberta", for the class XLMRobertaTokenizerFast or the model type xlm-roberta."""
    name = config.settings.get("tokenizer_class") or files.read_settings(folder / MODEL_CONFIG).get("model_type")
    return re.sub(r"tokenizer.*|[-_]", "", str(name or "").lower())


def _read_bare(path: Path, config: Config) -> Definition:
    """vocab.json with merges.txt, or vocab.txt. Only a class of transformers says how text is split for these."""
    if path.name == VOCABULARY and not path.with_name(MERGES).exists():
        raise TokenmillError(f"{path} has no {MERGES} beside it; add that file, or give a {SPEC}")
    if not _get_family(path.parent, config):
        raise TokenmillError(
            f"{path} does not say how text is split; put a {CONFIG} beside it that names the model's class in "
            f"transformers, such as {_BARE_FILES[path.name]}"
        )
    if isinstance(found := _ask_transformers(path), str):
        raise TokenmillError(f"{path} holds only tokens, and {found}; or give a {SPEC}")
    return found


def _ask_transformers(path: Path) -> Definition | str:
    """What the class that the folder names makes of the file, or why it makes nothing."""
    try:
        from transformers import AutoTokenizer

        # A copy, so that neither a tokenizer.json nor another model stands in for the file that was named.
        with tempfile.TemporaryDirectory() as folder:
            for name in (path.name, MERGES, CONFIG, ROLES, ADDED_TOKENS, MODEL_CONFIG, TEMPLATE):
                if path.with_name(name).is_file():
                    shutil.copyfile(path.with_name(name), Path(folder, name))
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        has_class = type(tokenizer).__name__ not in GENERIC_CLASSES
        if has_class and tokenizer.is_fast and path.name in tokenizer.vocab_files_names.values():
            return _read_transformers(tokenizer)
        return f"the class named beside it makes no {SPEC} of such a file; check tokenizer_class in {CONFIG}"
    except ImportError:
        return "reading that class needs transformers: pip install 'tokenmill[transformers]'"
    except Exception as error:
        return f"transformers cannot read it ({' '.join(str(error).split()):.100})"


def _read_by_class(path: Path, config: Config, is_named: bool) -> Definition | None:
    """A SentencePiece model as transformers reads it, if its folder names a class that has rules of its own."""
    family = _get_family(path.parent, config) if path.suffix in (".model", ".spm") else ""
    if _KEEP_MODEL.fullmatch(family):
        return None
    if not isinstance(reason := _ask_transformers(path), str):
        return reason
    if _RENUMBER_MODEL.fullmatch(family):
        raise TokenmillError(f"{path} belongs to {family}, which renumbers its pieces, and {reason}; or give a {SPEC}")
    if not is_named:
        raise TokenmillError(
            f"{path.parent} names a class ({family}) that may give other ids than sentencepiece, and {reason}; give a "
            f"{SPEC}, or for the ids of sentencepiece give the file {path}"
        )
    progress.note(f"{path} gets the ids of sentencepiece, which those of its class ({family}) may not be: {reason}")
    return None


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


def describe_file(head: bytes, *, has_format: bool) -> str | None:
    """What a file that starts so is, and the way out. None if it may be JSON, or `has_format` of another kind."""
    head = head.removeprefix(codecs.BOM_UTF8)
    for start, kind, remedy in _KINDS:
        if re.match(start, head):
            return f"{kind}; {remedy or _GIVE}"
    if has_format or head.lstrip().startswith((b"{", b"[")):
        return None
    return f"{'binary' if bytes(1) in head else 'text'} in no format of a tokenizer; {_GIVE}"


def describe_json(raw: object) -> str | None:
    """The same for a JSON file that a model's folder has beside its tokenizer."""
    settings: Json = raw if isinstance(raw, dict) and not isinstance(raw.get("model"), dict) else {}
    if settings.keys() & {"tokenizer_class", "added_tokens_decoder", "model_type", "architectures"}:
        return "a configuration, which has no vocabulary; give its folder"
    if "pat_str" in settings:
        return "the settings of a tiktoken rank file; give that file"
    if settings and all(type(index) is int for index in settings.values()):
        return "a bare vocabulary; name it vocab.json, and give the folder that has it and its merges.txt"
    return None


def warn_class_difference(spec: Spec, config: Config, path: Path) -> None:
    """Warns, with an example, if the class of transformers that `config` names splits text differently from `spec`.

    From version 5 on, such a class takes only the vocabulary from the file, and builds a pipeline of its own. SmolLM2's
    folder names GPT2Tokenizer, for example, which lacks the file's step that splits off digits.
    """
    name = str(config.settings.get("tokenizer_class")).removesuffix("Fast")
    rebuilt = _build_class_pipeline(name, config.settings.get("add_prefix_space"))
    # AutoTokenizer itself passes over a LlamaTokenizer whose file is byte-level.
    if rebuilt is None or rebuilt.is_byte_level != spec.is_byte_level:
        return
    ours, theirs = spec.text_steps().in_library(), rebuilt.text_steps().in_library()
    if text := next((text for text in PROBES if split_words(ours, text) != split_words(theirs, text)), None):
        progress.note(
            f"tokenmill follows {path}, but the {name} of transformers 5 does not, and splits {text!r} differently; "
            "there, load the folder with PreTrainedTokenizerFast.from_pretrained"
        )


def _build_class_pipeline(name: str, add_prefix_space: object) -> Spec | None:
    """What the class builds, as of transformers 5.27. None for the other classes."""
    in_bytes = ByteLevel(add_prefix_space=bool(add_prefix_space))
    match name.removesuffix("Tokenizer"):
        case "GPT2" | "CodeGen" | "Roberta":
            return Spec(pre_tokenizer=in_bytes)
        case "GPTNeoX":
            return Spec(normalizer=_NFC, pre_tokenizer=in_bytes)
        case "Cohere":
            digits = Other("Digits", {"individual_digits": True})
            return Spec(normalizer=_NFC, pre_tokenizer=chain("pretokenizers", digits, in_bytes))
        case "Qwen2":
            return build_byte_level(Bpe(), [QWEN2], normalizer=_NFC)
        case "Qwen3_5":
            return build_byte_level(Bpe(), [QWEN3_5], normalizer=_NFC)
        case "Llama":
            return Spec(pre_tokenizer=Metaspace(SPACE, "never" if add_prefix_space is False else "first", split=False))
    return None
