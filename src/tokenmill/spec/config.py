"""tokenizer_config.json: the part of a tokenizer that only transformers reads."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from tokenmill.spec.base import FLAGS, Base, added_token
from tokenmill.spec.patterns import flatten
from tokenmill.types import Json

GENERIC_CLASS = "PreTrainedTokenizerFast"  # A model's own class would discard the saved pipeline.
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")

# These speak of the old folder, the old class or the old ids.
_STALE = re.compile(
    r"added_tokens_decoder|auto_map|backend|files_loaded|is_local|local_files_only|name_or_path|"
    r"(slow_)?tokenizer_class|fast_tokenizer_files|.*_file|.*_token_ids?"
)
_USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<eos>", "<|end_of_text|>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}


def portable_config(base: Base) -> Json:
    """The configuration under which the generic class behaves as the base's own class did."""
    kept = {key: value for key, value in base.config.items() if not _STALE.fullmatch(key)}
    if base.config.get("tokenizer_class") not in (GENERIC_CLASS, "TokenizersBackend"):
        kept = _class_defaults(base.spec) | kept
    return {**kept, "tokenizer_class": GENERIC_CLASS}


def _class_defaults(spec: Json) -> Json:
    """Older models leave it to their class to say which token plays which role."""
    specials = [token["content"] for token in spec["added_tokens"] if token["special"]]
    if specials == ["<|endoftext|>"]:
        return dict.fromkeys(("bos_token", "eos_token", "unk_token"), specials[0])
    roles = {role: name for role, names in _USUAL_NAMES.items() for name in names if name in specials}
    for step in flatten(spec["post_processor"]):
        roles |= {f"{role}_token": step[role][0] for role in ("cls", "sep") if role in step}
    return roles


def damaged_setting(config: Json) -> str | None:
    """The name of a list of tokens that has not the shape that transformers gives it."""
    numbered = config.get("added_tokens_decoder") or {}
    if not isinstance(numbered, dict) or not all(map(str.isdecimal, numbered)):
        return "added_tokens_decoder"
    return next((key for key in TOKEN_LISTS if not isinstance(config.get(key) or [], list | dict)), None)


def named_tokens(config: Json) -> Iterator[Json]:
    """The tokens that transformers adds on loading if tokenizer.json lacks them, in the order that it does."""
    numbered = config.get("added_tokens_decoder") or {}
    values = [numbered[index] for index in sorted(numbered, key=int)]
    values += [config.get(role) for role in ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token")]
    values += [value for key, value in config.items() if key.endswith("_token")]
    for key in TOKEN_LISTS:
        listed = config.get(key) or []
        values += listed.values() if isinstance(listed, dict) else listed
    for value in values:
        if isinstance(value, str):
            yield added_token(value)
        elif isinstance(value, dict) and "content" in value:
            yield added_token(value["content"], **{flag: bool(value[flag]) for flag in FLAGS if flag in value})


def role_token(config: Json, role: str) -> str:
    """The token that plays a role such as "eos", or the empty string."""
    key = f"{role}_token"
    return next((token["content"] for token in named_tokens({key: config.get(key)})), "")


def with_extra_specials(config: Json, tokens: list[str]) -> Json:
    """`config` with `tokens` among those that transformers lists as special."""
    key = "extra_special_tokens" if isinstance(config.get("extra_special_tokens"), list) else TOKEN_LISTS[0]
    named = {token["content"] for token in named_tokens({**config, "added_tokens_decoder": None})}
    missing = [token for token in dict.fromkeys(tokens) if token not in named]
    return {**config, key: [*(config.get(key) or []), *missing]} if missing else config


def renamed_config(config: Json, names: Mapping[str, str], tokens: list[str]) -> Json:
    """`config` with new names for some of the added `tokens`, in chat templates too."""
    # Longest first, so that a renamed token is not found inside a longer one.
    spelled = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

    def rename(value: Any, *, inside: bool) -> Any:
        if isinstance(value, str):
            return (
                spelled.sub(lambda found: names.get(found[0], found[0]), value) if inside else names.get(value, value)
            )
        if isinstance(value, list):
            return [rename(item, inside=inside) for item in value]
        if isinstance(value, dict):
            return {key: rename(item, inside=inside or key.endswith("_template")) for key, item in value.items()}
        return value

    renamed: Json = rename(config, inside=False)
    return renamed
