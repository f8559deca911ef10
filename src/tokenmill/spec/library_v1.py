"""`tokenizers` 1.0 behind the part of 0.x's interface that tokenmill uses. Only `library.py` imports this module.

1.0 can only encode and decode: its normalizers, pre-tokenizers and models cannot be called. So each is put into a small
tokenizer whose ids show what it did. Each such tokenizer is compiled at its first use.
"""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import orjson
import tokenizers

from tokenmill.errors import TokenmillError
from tokenmill.spec.models import BYTE_TOKENS, Bpe, number_tokens
from tokenmill.spec.steps import (
    BYTE_CHARACTERS,
    GPT2,
    ByteLevel,
    Chain,
    Metaspace,
    Regex,
    Split,
    Step,
    flatten,
    parse_step,
)
from tokenmill.types import Json

INSTALL_0X = "run: pip install 'tokenizers<1'"

# The ids are the bytes of the normalized text.
_BYTES = Bpe(vocab=number_tokens(BYTE_TOKENS), byte_fallback=True).to_json()
# The same, plus 256 for each byte that continues a word: the words "ab" and "," give 97, 256 + 98, 44.
_MARKED_BYTES = Bpe(
    vocab=number_tokens([*BYTE_CHARACTERS, *(f"##{byte}" for byte in BYTE_CHARACTERS)]), continuing_subword_prefix="##"
).to_json()
_CONTINUES = 256
_BOUNDARY = b"\xff"  # Never in UTF-8.
_BYTES_OF_ID = [_BOUNDARY * (index < _CONTINUES) + bytes([index % _CONTINUES]) for index in range(2 * _CONTINUES)]


def refuse(what: str) -> NoReturn:
    raise TokenmillError(f"{what} needs tokenizers 0.x, and {tokenizers.__version__} is installed; {INSTALL_0X}")


def _compile(spec: Json) -> Any:
    try:
        return tokenizers.Tokenizer.from_str(orjson.dumps({"version": "1.0", **spec}).decode()).compile()
    except ValueError as error:
        cause = re.sub(r"\. Convert the config.*", "", str(error), flags=re.DOTALL)
        raise TokenmillError(
            f"tokenizers {tokenizers.__version__} cannot load this tokenizer: {cause}; if it loads in 0.x, {INSTALL_0X}"
        ) from error


class _Encoding(NamedTuple):
    ids: list[int]
    tokenizer: Any

    @property
    def tokens(self) -> list[str]:
        return list(map(self.tokenizer.id_to_token, self.ids))

    @property
    def offsets(self) -> NoReturn:
        refuse("finding the offsets of tokens")


class _Token(NamedTuple):
    id: int
    value: str

    @property
    def offsets(self) -> NoReturn:
        refuse("finding the offsets of tokens")


class _Model:
    def __init__(self, model: Json) -> None:
        self._model = model

    @cached_property
    def _compiled(self) -> Any:
        return _compile({"model": self._model})

    def tokenize(self, word: str) -> list[_Token]:
        return [_Token(index, self._compiled.id_to_token(index)) for index in self._compiled.encode(word).ids]


class _Normalizer:
    def __init__(self, normalizer: Json) -> None:
        self._normalizer = normalizer

    @cached_property
    def _compiled(self) -> Any:
        return _compile({"normalizer": self._normalizer, "model": _BYTES})

    def normalize_str(self, text: str) -> str:
        return bytes(self._compiled.encode(text).ids).decode()


class _PreTokenizer:
    """ByteLevel and Metaspace rewrite text, which no pre-tokenizer of 1.0 does, so those two are written out here."""

    def __init__(self, pre_tokenizer: Json) -> None:
        self._steps = flatten(parse_step(pre_tokenizer))
        self.is_byte_level = any(isinstance(step, ByteLevel) for step in self._steps)
        self._compiled: dict[str, Any] = {}

    def pre_tokenize_str(self, text: str) -> list[tuple[str, None]]:
        """The words, without their offsets."""
        words = [text] if text else []
        for step in self._steps:
            words = [part for at, word in enumerate(words) for part in self._apply(step, word, is_first=not at)]
        return [(word, None) for word in words]

    def _apply(self, step: Step, word: str, *, is_first: bool) -> list[str]:
        match step:
            case ByteLevel(add_prefix_space=prefix, use_regex=use_regex):
                word = " " * (prefix and not word.startswith(" ")) + word
                parts = self._split(Split(Regex(GPT2)), word) if use_regex else [word]
                return ["".join(map(BYTE_CHARACTERS.__getitem__, part.encode())) for part in parts]
            case Metaspace(marker, scheme, splits):
                word = word.replace(" ", marker)
                if (scheme == "always" or (scheme == "first" and is_first)) and not word.startswith(marker):
                    word = marker + word
                return self._split(Split(marker, "MergedWithNext"), word) if splits else [word]
        return self._split(step, word)

    def _split(self, step: Step, text: str) -> list[str]:
        if (key := repr(step)) not in self._compiled:
            steps = Chain("pretokenizers", (step, ByteLevel(use_regex=False)))
            self._compiled[key] = _compile({"pre_tokenizer": steps.to_json(), "model": _MARKED_BYTES})
        marked = b"".join(map(_BYTES_OF_ID.__getitem__, self._compiled[key].encode(text).ids))
        return [word.decode() for word in marked.split(_BOUNDARY)[1:]]


class Tokenizer:
    """Stands in for the `tokenizers.Tokenizer` of 0.x. `spec` has the "1.0" layout, with all of its defaults."""

    def __init__(self, spec: Json) -> None:
        self._spec = spec
        self.encode_special_tokens = False
        self.normalizer = _Normalizer(spec["normalizer"]) if spec.get("normalizer") else None
        self.pre_tokenizer = _PreTokenizer(spec["pre_tokenizer"]) if spec.get("pre_tokenizer") else None
        self.model = _Model(spec["model"])

    @cached_property
    def compiled(self) -> Any:
        return _compile(self._spec)

    @cached_property
    def _decoder(self) -> Any:
        """Behind a ByteLevel pre-tokenizer, 1.0 would decode bytes whatever the file's decoder is."""
        model = self._spec["model"] | ({"merges": []} if "merges" in self._spec["model"] else {})
        return _compile(self._spec | {"pre_tokenizer": None, "model": model})

    @cached_property
    def _odd_byte(self) -> str | None:
        """A character for which the byte-level mode of 1.0 gives wrong ids.

        That mode takes a token " " for "Ġ", at random, and has no fallback for a byte that the vocabulary lacks.
        """
        model = self._spec["model"]
        if model["type"] != "BPE" or not (self.pre_tokenizer and self.pre_tokenizer.is_byte_level):
            return None
        # An added token's text never gets as far as the model.
        tokens = model["vocab"].keys() - {token["content"] for token in self._spec.get("added_tokens", ())}
        has_fallback = model.get("unk_token") or model.get("byte_fallback")
        lacking = set(BYTE_CHARACTERS) - model["vocab"].keys() if has_fallback else set()
        return min(lacking | (set("".join(tokens)) - set(BYTE_CHARACTERS)), default=None)

    def to_str(self) -> str:
        """In the "2.0" layout."""
        text: str = tokenizers.Tokenizer.from_str(orjson.dumps(self._spec).decode()).to_str()
        return text

    def encode(self, text: str, *, add_special_tokens: bool = True) -> _Encoding:
        if self._odd_byte is None:
            options = {"add_special_tokens": add_special_tokens, "encode_special_tokens": self.encode_special_tokens}
            return _Encoding(self.compiled.encode(text, **options).ids, self)
        if self._spec.get("added_tokens") or self._spec.get("post_processor"):
            refuse(f"a byte-level vocabulary that lacks a byte or has other characters, here {self._odd_byte!r},")
        assert self.pre_tokenizer
        words = self.pre_tokenizer.pre_tokenize_str(self.normalizer.normalize_str(text) if self.normalizer else text)
        return _Encoding([token.id for word, _ in words for token in self.model.tokenize(word)], self)

    def encode_batch(self, texts: Iterable[str], *, add_special_tokens: bool = True) -> list[_Encoding]:
        return [self.encode(text, add_special_tokens=add_special_tokens) for text in texts]

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        text: str = self._decoder.decode(ids, skip_special_tokens)
        return text

    def decode_batch(self, sequences: Iterable[list[int]]) -> list[str]:
        return list(map(self.decode, sequences))

    def token_to_id(self, token: str) -> int | None:
        index: int | None = self.compiled.token_to_id(token)
        return index

    def id_to_token(self, index: int) -> str | None:
        token: str | None = self.compiled.id_to_token(index)
        return token
