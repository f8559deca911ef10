"""What `--like` names: the tokenizer whose pipeline and added tokens a new one takes over."""

from collections.abc import Iterable
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.spec.definition import Definition
from tokenmill.spec.presets import PRESETS, preset
from tokenmill.spec.spec import FLAGS, AddedToken
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.tokenizer.tokenizer import Tokenizer, definition_of


def load_base(like: Any) -> Definition:
    """A preset, else a path, else a Hub id, or a tokenizer object."""
    if isinstance(like, str) and like in PRESETS:
        base = preset(like)
    else:
        base = definition_of(like) if isinstance(like, Tokenizer) else read_tokenizer(like, as_base=True)
    return base.as_base()


def special_tokens(special: Iterable[Any]) -> list[AddedToken]:
    """Checks the special tokens that a user gave, as strings or as the library's `AddedToken` objects."""
    if isinstance(special, str | bytes) or not isinstance(special, Iterable):
        raise UsageError(f"special tokens must come as a list, such as ['<pad>'], not as {special!r}")
    tokens = []
    for token in sorted(special, key=str) if isinstance(special, set | frozenset) else special:
        content = getattr(token, "content", token)
        if not isinstance(content, str) or not content or any("\ud800" <= letter <= "\udfff" for letter in content):
            raise UsageError(f"a special token must be valid, non-empty text, not {token!r}")
        flags = {} if isinstance(token, str) else {flag: getattr(token, flag) for flag in FLAGS if flag != "special"}
        tokens.append(AddedToken(content, **flags))
    return tokens
