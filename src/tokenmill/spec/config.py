"""tokenizer_config.json: the part of a tokenizer that only transformers reads."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.steps import BertProcessing, flatten
from tokenmill.types import Json

GENERIC_CLASS = "PreTrainedTokenizerFast"  # A model's own class would discard the saved pipeline.
GENERIC_CLASSES = (GENERIC_CLASS, "TokenizersBackend")
SENTENCEPIECE_RULES = "tokenmill_sentencepiece"  # The setting that holds them in the copy that a token store keeps.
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


@dataclass(frozen=True)
class Config:
    settings: Json = field(default_factory=dict)  # With the chat templates inside. Most are only passed on.

    def __or__(self, settings: Json) -> "Config":
        return Config(self.settings | settings)

    def role(self, role: str) -> str:
        """The token that plays a role such as "eos", or the empty string."""
        return next((token.content for token in _iter_tokens([self.settings.get(f"{role}_token")])), "")

    def damaged_setting(self) -> str | None:
        """The name of a list of tokens that has not the shape that transformers gives it."""
        numbered = self.settings.get("added_tokens_decoder") or {}
        if not isinstance(numbered, dict) or not all(map(str.isdecimal, numbered)):
            return "added_tokens_decoder"
        return next((key for key in TOKEN_LISTS if not isinstance(self.settings.get(key) or [], list | dict)), None)

    def named_tokens(self) -> Iterator[AddedToken]:
        """The tokens that transformers adds on loading if tokenizer.json lacks them, in the order that it does."""
        numbered = self.settings.get("added_tokens_decoder") or {}
        values = [numbered[index] for index in sorted(numbered, key=int)]
        values += [self.settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "sep", "pad")]
        values += [value for key, value in self.settings.items() if key.endswith("_token")]
        for key in TOKEN_LISTS:
            listed = self.settings.get(key) or []
            values += listed.values() if isinstance(listed, dict) else listed
        return _iter_tokens(values)

    def portable(self, spec: Spec) -> "Config":
        """The configuration under which the generic class behaves as the tokenizer's own class did."""
        kept = {key: value for key, value in self.settings.items() if not _STALE.fullmatch(key)}
        if self.settings.get("tokenizer_class") not in GENERIC_CLASSES:
            kept = _get_class_defaults(spec) | kept
        return Config(kept | {"tokenizer_class": GENERIC_CLASS})

    def with_specials(self, tokens: list[str]) -> "Config":
        """With `tokens` among those that transformers lists as special."""
        key = TOKEN_LISTS[isinstance(self.settings.get("extra_special_tokens"), list)]
        named = {token.content for token in (self | {"added_tokens_decoder": None}).named_tokens()}
        missing = [token for token in dict.fromkeys(tokens) if token not in named]
        return self | {key: [*(self.settings.get(key) or []), *missing]} if missing else self

    def renamed(self, names: Mapping[str, str], tokens: list[str]) -> "Config":
        """With new names for some of the added `tokens`, in chat templates too."""
        # Longest first, so that a renamed token is not found inside a longer one.
        finder = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))

        def rename(value: Any, *, inside: bool) -> Any:
            if isinstance(value, str):
                return finder.sub(lambda at: names.get(at[0], at[0]), value) if inside else names.get(value, value)
            if isinstance(value, list):
                return [rename(item, inside=inside) for item in value]
            if isinstance(value, dict):
                return {key: rename(item, inside=inside or key.endswith("_template")) for key, item in value.items()}
            return value

        return Config(rename(self.settings, inside=False))


def _iter_tokens(values: list[Any]) -> Iterator[AddedToken]:
    for value in values:
        if isinstance(value, str):
            yield AddedToken(value)
        elif isinstance(value, dict) and "content" in value:
            yield AddedToken.parse(value)


def _get_class_defaults(spec: Spec) -> Json:
    """Older models leave it to their class to say which token plays which role."""
    specials = list(spec.specials)
    if specials == ["<|endoftext|>"]:
        return dict.fromkeys(("bos_token", "eos_token", "unk_token"), specials[0])
    roles = {role: name for role, names in _USUAL_NAMES.items() for name in names if name in specials}
    for step in flatten(spec.post_processor):
        roles |= {"cls_token": step.cls[0], "sep_token": step.sep[0]} if isinstance(step, BertProcessing) else {}
    return roles
