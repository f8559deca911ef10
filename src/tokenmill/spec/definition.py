"""Everything that a tokenizer's folder holds: its spec, and the tokenizer_config.json that only transformers reads."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill import progress
from tokenmill.spec.models import BYTE_TOKENS, Bpe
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


@dataclass(frozen=True)
class Definition:
    spec: Spec
    config: Config = field(default_factory=Config)
    history: Json = field(default_factory=dict)  # How tokenmill made it.
    new_tokens: list[Json] = field(default_factory=list)  # What `extend` added.
    old_ids: tuple[int, ...] = ()  # After `prune`, the id that each token had before.

    def reserved_tokens(self) -> tuple[str, ...]:
        """The first ids after retraining: added tokens, others that the pipeline needs, then byte tokens."""
        spec, model = self.spec, self.spec.model
        needed = [*filter(None, [model.unk_token]), *(token for token, _ in spec.referenced_tokens())]
        return tuple(dict.fromkeys([*spec.added, *needed, *BYTE_TOKENS * model.byte_fallback]))

    def with_named_tokens(self) -> "Definition":
        """With the tokens that only the configuration names, which transformers would put past the vocabulary."""
        tokens = self.spec.added
        for token in self.config.named_tokens():
            tokens.setdefault(token.content, token)
        if len(tokens) == len(self.spec.added_tokens):
            return self
        return replace(self, spec=self.spec.with_added(tokens.values()))

    def as_base(self) -> "Definition":
        """As plain tokenizer.json, with a configuration that says nothing of the old class or the old ids."""
        spec, settings = self.spec, dict(self.config.portable(self.spec).settings)
        if rules := spec.sentencepiece:
            progress.note(f"the result is a tokenizer.json, which differs from sentencepiece on {rules.describe()}")
            del settings[SENTENCEPIECE_RULES]
            spec = replace(spec, sentencepiece=None)
            if isinstance(model := spec.model, Bpe):
                unused = {index for index, _ in rules.unused}
                merges = [pair for pair in model.merges if model.vocab["".join(pair)] not in unused]
                spec = replace(spec, model=replace(model, merges=merges))
        return replace(self, spec=spec, config=Config(settings))

    def with_specials(self, specials: list[AddedToken]) -> "Definition":
        """With more special tokens. One that it has already keeps its place and its flags."""
        tokens = self.spec.added
        for token in specials:
            tokens[token.content] = replace(tokens.get(token.content, token), special=True)
        config = self.config.with_specials([token.content for token in specials])
        return replace(self, spec=self.spec.with_added(tokens.values()), config=config)

    def renamed(self, names: Mapping[str, str]) -> "Definition":
        """With new texts for some added tokens. The vocabulary shrinks to what retraining reads of it."""
        reserved = dict.fromkeys(names.get(token, token) for token in self.reserved_tokens())
        unknown = self.spec.model.unk_token
        spec = self.spec.with_model(self.spec.model.blank(reserved, unknown and names.get(unknown, unknown)), names)
        return replace(self, spec=spec, config=self.config.renamed(names, list(self.spec.added)))
