"""What `--like` names: the tokenizer whose pipeline and added tokens a new one takes over."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.spec.base import FLAGS, Base, added_token, with_added_tokens
from tokenmill.spec.config import named_tokens, portable_config, with_extra_specials
from tokenmill.spec.presets import PRESETS, preset
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.tokenizer.tokenizer import Tokenizer, base_of
from tokenmill.types import Json


def load_base(like: Any) -> Base:
    """A preset, else a path, else a Hub id, or a tokenizer object."""
    if isinstance(like, str) and like in PRESETS:
        base = preset(like)
    else:
        base = base_of(like) if isinstance(like, Tokenizer) else read_tokenizer(like, as_base=True)
    return with_named_tokens(base)


def special_tokens(special: Iterable[Any]) -> list[Json]:
    """Entries for `added_tokens`, from strings or from the library's `AddedToken` objects."""
    if isinstance(special, str | bytes) or not isinstance(special, Iterable):
        raise UsageError(f"special tokens must come as a list, such as ['<pad>'], not as {special!r}")
    tokens = []
    for token in sorted(special, key=str) if isinstance(special, set | frozenset) else special:
        content = getattr(token, "content", token)
        if not isinstance(content, str) or not content or any("\ud800" <= letter <= "\udfff" for letter in content):
            raise UsageError(f"a special token must be valid, non-empty text, not {token!r}")
        flags = {} if isinstance(token, str) else {flag: getattr(token, flag) for flag in FLAGS if flag != "special"}
        tokens.append(added_token(content, **flags))
    return tokens


def with_named_tokens(base: Base) -> Base:
    """`base` with the tokens that only its configuration names, which transformers would put past the vocabulary."""
    tokens = {token["content"]: token for token in base.spec["added_tokens"]}
    for token in named_tokens(base.config):
        tokens.setdefault(token["content"], token)
    base = replace(base, spec=with_added_tokens(base.spec, list(tokens.values())))
    return replace(base, config=portable_config(base))


def with_specials(base: Base, specials: list[Json]) -> Base:
    """`base` with more special tokens. One that it has already keeps its place and its flags."""
    tokens = {token["content"]: token for token in base.spec["added_tokens"]}
    for token in specials:
        tokens[token["content"]] = {**tokens.get(token["content"], token), "special": True}
    config = with_extra_specials(base.config, [token["content"] for token in specials])
    return replace(base, spec=with_added_tokens(base.spec, list(tokens.values())), config=config)
