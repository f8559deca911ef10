"""Reads the vocabulary of a GGUF file as a tokenizer with the ids of llama.cpp."""

from dataclasses import replace
from pathlib import Path

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.spec.definition import Config, Definition
from tokenmill.spec.models import Bpe, WordPiece, number_tokens
from tokenmill.spec.presets import build_byte_level, preset
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.steps import SPACE, Template
from tokenmill.tokenizer.convert import from_sentencepiece
from tokenmill.tokenizer.convert.from_sentencepiece import BPE, BYTE, CONTROL, NORMAL, UNIGRAM, UNKNOWN, USER_DEFINED
from tokenmill.tokenizer.convert.gguf_file import KEY, PRE_TOKENIZERS, read_metadata
from tokenmill.types import Json

# GGUF numbers the types of tokens as SentencePiece does. These are its names for the roles, misspelling and all.
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
TEMPLATE = "tokenizer.chat_template"
_USUAL_IDS = {
    "gpt2": {},
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102, "mask": 103},
}


def read(path: Path) -> tuple[Json, Config]:
    """The tokenizer.json and the configuration for the file."""
    try:
        with path.open("rb") as file:
            made, differences = convert(read_metadata(file))
    except TokenmillError as error:
        raise TokenmillError(f"{path}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise TokenmillError(f"{path} is a damaged GGUF file ({cause}); download it again") from error
    for difference in differences:
        progress.note(f"{path} has one known difference from its tokenizer here: {difference}")
    return made.spec.to_json(), made.config


def convert(metadata: Json) -> tuple[Definition, tuple[str, ...]]:
    """The tokenizer, and how llama.cpp is known to differ from it."""
    keys = {key.removeprefix(KEY): value for key, value in metadata.items() if key.startswith(KEY)}
    if "tokens" not in keys:
        raise TokenmillError("it holds no vocabulary; give the language model's file, or the first of its parts")
    if (kind := keys["model"]) not in _USUAL_IDS:
        raise TokenmillError(f"tokenmill cannot read its kind of vocabulary, {kind!r}; give the model's tokenizer.json")
    tokens: list[str] = keys["tokens"]
    types: list[int] = keys.get("token_type") or [NORMAL] * len(tokens)
    given = {role: keys[f"{name}_token_id"] for role, name in ROLES.items() if f"{name}_token_id" in keys}
    role_ids = {role: index for role, index in (_USUAL_IDS[kind] | given).items() if index < len(tokens)}
    added = [
        AddedToken(token, special=type_ != USER_DEFINED)
        for index, (token, type_) in enumerate(zip(tokens, types, strict=True))
        if type_ in (UNKNOWN, CONTROL, USER_DEFINED) or index in role_ids.values()
    ]
    roles = {role: tokens[index] for role, index in role_ids.items()}
    adds_bos = kind in ("llama", "bert")
    differences: tuple[str, ...] = ()
    if kind == "gpt2":
        spec, adds_bos, differences = _read_byte_level(keys)
    elif kind == "bert":
        spec = _read_wordpiece(keys, metadata, {token.content for token in added}, roles["unk"])
        roles["cls"] = roles.pop("bos")
    else:
        spec = _read_sentencepiece(keys, types, role_ids["unk"])
    if spec.model.id_count != len(spec.model.ids):
        raise ValueError("a token is listed twice")
    if kind == "bert":
        before, after = [roles["cls"]], [roles["sep"]]
    else:
        before = [roles["bos"]] if keys.get("add_bos_token", adds_bos) and "bos" in roles else []
        after = [roles["eos"]] if keys.get("add_eos_token", kind == "t5") and "eos" in roles else []
    processor = Template.surround(before, after, spec.model.ids) if before or after else None
    settings = {f"{role}_token": token for role, token in roles.items()} | _read_templates(metadata)
    return Definition(replace(spec, post_processor=processor).with_added(added), Config(settings)), differences


def _read_byte_level(keys: Json) -> tuple[Spec, bool, tuple[str, ...]]:
    name = keys.get("pre", "default")
    known = next((each for each in PRE_TOKENIZERS if name in each.names), None)
    if known is None:
        raise TokenmillError(
            f"it only names its pattern, and tokenmill does not know the name {name!r}; give the model's tokenizer.json"
        )
    merges = [merge.split(" ") for merge in keys.get("merges", [])]
    model = Bpe(vocab=number_tokens(keys["tokens"]), merges=merges, ignore_merges=known.ignore_merges)
    return build_byte_level(model, known.regexes), known.adds_bos, known.differences


def _read_wordpiece(keys: Json, metadata: Json, added: set[str], unknown: str) -> Spec:
    """GGUF marks the tokens that start a word, where WordPiece marks the others."""
    if not all(value for key, value in metadata.items() if key.endswith((".lowercase", ".strip_accents"))):
        raise TokenmillError("tokenmill reads only uncased WordPiece from GGUF; give the model's tokenizer.json")
    tokens = [at if at in added else at[1:] if at.startswith(SPACE) else f"##{at}" for at in keys["tokens"]]
    return replace(preset("bert").spec, model=WordPiece(unk_token=unknown, vocab=number_tokens(tokens)))


def _read_sentencepiece(keys: Json, types: list[int], unknown: int) -> Spec:
    """These vocabularies are SentencePiece models, taken apart."""
    proto, is_bpe = from_sentencepiece.new_model(), keys["model"] == "llama"
    scores = keys.get("scores") or [0.0] * len(types)
    for index, (token, score, type_) in enumerate(zip(keys["tokens"], scores, types, strict=True)):
        kind = UNKNOWN if index == unknown else CONTROL if type_ in (UNKNOWN, USER_DEFINED) else type_
        proto.pieces.add(piece=token, score=score, type=kind)
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = BPE if is_bpe else UNIGRAM, BYTE in types
    rules = proto.normalizer_spec
    rules.add_dummy_prefix = keys.get("add_space_prefix", is_bpe)
    rules.remove_extra_whitespaces = not is_bpe and keys.get("remove_extra_whitespaces", False)
    rules.precompiled_charsmap = bytes(byte & 0xFF for byte in keys.get("precompiled_charsmap", []))
    return from_sentencepiece.build_bare_spec(proto, merged=(NORMAL,))


def _read_templates(metadata: Json) -> Json:
    named = {
        key.removeprefix(TEMPLATE)[1:] or "default": text
        for key, text in metadata.items()
        if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
    }
    if list(named) == ["default"]:
        return {"chat_template": named["default"]}
    return {"chat_template": [{"name": name, "template": text} for name, text in named.items()]} if named else {}
