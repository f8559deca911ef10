"""`tokenizers` 1.0 behind the part of 0.x's interface that tokenmill uses. Only `library.py` imports this module.

1.0 can only encode and decode: its normalizers, pre-tokenizers and models cannot be called. So each is put into a small
tokenizer whose ids show what it did. Each such tokenizer is compiled at its first use.
Running the steps in turn also gives offsets, which 1.0 lacks, and the ids of pipelines that it cannot load whole.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, chain, count, pairwise
from typing import Any, Literal, NamedTuple, NoReturn

import orjson
import tokenizers

from tokenmill.errors import TokenmillError
from tokenmill.spec.alignment import Aligned, Span, apply_normalizer
from tokenmill.spec.models import BYTE_TOKENS, Bpe, number_tokens
from tokenmill.spec.offsets import AddedTokenFinder, Token, place_tokens, trim_offsets
from tokenmill.spec.steps import (
    BYTE_CHARACTERS,
    GPT2,
    ByteLevel,
    Chain,
    Metaspace,
    Other,
    Regex,
    Replace,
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
_PRIVATE_USE = 0xF0000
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


class _Runner:
    """Runs single steps."""

    def __init__(self) -> None:
        self._compiled: dict[tuple[str, int | str], Any] = {}

    def _encode(self, key: str, step: Step, text: str) -> list[int]:
        name = (key, id(step) if step.name == "Precompiled" else repr(step))  # Its table is too long to spell out.
        if name not in self._compiled:
            self._compiled[name] = _compile(
                {key: step.to_json(), "model": _BYTES if key == "normalizer" else _MARKED_BYTES}
            )
        ids: list[int] = self._compiled[name].encode(text).ids
        return ids

    def normalize(self, step: Step, text: str) -> str:
        return bytes(self._encode("normalizer", step, text)).decode()

    def split(self, step: Step, text: str) -> list[str]:
        ids = self._encode("pre_tokenizer", Chain("pretokenizers", (step, ByteLevel(use_regex=False))), text)
        return [word.decode() for word in b"".join(map(_BYTES_OF_ID.__getitem__, ids)).split(_BOUNDARY)[1:]]

    def find(self, pattern: str | Regex, text: str) -> list[Span]:
        """The matches. Splitting gives them and the gaps between them, and replacing them tells which is which."""
        mark = next(chr(code) for code in count(_PRIVATE_USE) if chr(code) not in text)
        *gaps, _ = self.normalize(Replace(pattern, mark), text).split(mark)
        edges = list(accumulate(map(len, self.split(Split(pattern), text)), initial=0))
        stops, matches, position = dict(pairwise(edges)), [], 0
        for gap in gaps:
            start = position + len(gap)
            matches.append((start, position := stops[start]))
        return matches

    def is_word_character(self, character: str) -> bool:
        return self.split(Other("Whitespace"), f"a{character}") == [f"a{character}"]


@contextmanager
def _tracing() -> Iterator[None]:
    """Fails plainly where the library did something that the rules of 0.x do not explain, such as an empty match."""
    try:
        yield
    except (LookupError, ValueError, StopIteration, RuntimeError) as error:
        if isinstance(error, UnicodeError):
            raise
        refuse("following this text through this tokenizer's steps")


class _Encoding:
    """Ids come from the library at its own speed. The rest is worked out if it is asked for."""

    def __init__(self, ids: list[int], tokenizer: "Tokenizer", text: str) -> None:
        self.ids, self._tokenizer, self._text = ids, tokenizer, text
        self._skips_special = tokenizer.encode_special_tokens

    @cached_property
    def _traced(self) -> list[Token]:
        tokens = self._tokenizer.trace(self._text, skip_special=self._skips_special)
        if [token.id for token in tokens] != self.ids:
            refuse("finding the offsets of this text's tokens")
        return tokens

    @property
    def tokens(self) -> list[str]:
        if self._tokenizer.named_by_text.isdisjoint(self.ids):
            return [self._tokenizer.id_to_token(index) or "" for index in self.ids]
        return [token.value for token in self._traced]

    @property
    def offsets(self) -> list[Span]:
        return [token.offsets for token in self._traced]


class _Token(NamedTuple):
    id: int
    value: str


class _Model:
    def __init__(self, model: Json) -> None:
        self._model = model

    @cached_property
    def _compiled(self) -> Any:
        return _compile({"model": self._model})

    def tokenize(self, word: str) -> list[_Token]:
        return [_Token(index, self._compiled.id_to_token(index)) for index in self._compiled.encode(word).ids]

    def place(self, word: Aligned) -> list[Token]:
        ids = self._compiled.encode(word.normalized).ids
        return list(place_tokens(self._model, word, ids, list(map(self._compiled.id_to_token, ids))))


class _Normalizer:
    def __init__(self, normalizer: Json) -> None:
        self._normalizer, self._runner = normalizer, _Runner()
        self._steps = flatten(parse_step(normalizer))

    @cached_property
    def _compiled(self) -> Any:
        return _compile({"normalizer": self._normalizer, "model": _BYTES})

    def normalize_str(self, text: str) -> str:
        return bytes(self._compiled.encode(text).ids).decode()

    def normalize(self, string: Aligned) -> None:
        """In place."""
        with _tracing():
            for step in self._steps:
                vars(string).update(vars(apply_normalizer(step, string, self._runner.normalize, self._runner.find)))
                if len(string.spans) != len(string.normalized):
                    raise ValueError("the changes do not add up to the library's text")


class _PreTokenizer:
    """ByteLevel and Metaspace rewrite text, which no pre-tokenizer of 1.0 does, so those two are written out here."""

    def __init__(self, pre_tokenizer: Json) -> None:
        self.steps, self._runner = flatten(parse_step(pre_tokenizer)), _Runner()
        self.is_byte_level = any(isinstance(step, ByteLevel) for step in self.steps)

    def pre_tokenize_str(self, text: str) -> list[tuple[str, None]]:
        """The words, without their offsets."""
        if len(self.steps) == 1 and not isinstance(self.steps[0], ByteLevel | Metaspace):
            return [(word, None) for word in self._runner.split(self.steps[0], text)]
        return [(word.normalized, None) for word in self.split(Aligned.of(text))]

    def split(self, string: Aligned) -> list[Aligned]:
        words = [string] if string.normalized else []
        with _tracing():
            for step in self.steps:
                words = [part for word in words for part in self._apply(step, word)]
        return words

    def _apply(self, step: Step, word: Aligned) -> list[Aligned]:
        match step:
            case ByteLevel(add_prefix_space=prefix, use_regex=use_regex):
                word = word.prepend(" " * (prefix and not word.normalized.startswith(" ")))
                parts = self._apply(Split(Regex(GPT2)), word) if use_regex else [word]
                return [part.to_byte_level() for part in parts]
            case Metaspace(marker, scheme, splits):
                word = Aligned(word.normalized.replace(" ", marker), word.spans)
                if scheme == "always" or (scheme == "first" and word.spans[0][0] == 0):
                    word = word.prepend(marker * (not word.normalized.startswith(marker)))
                return self._apply(Split(marker, "MergedWithNext"), word) if splits else [word]
            case Split(pattern, "Removed", invert):  # What it keeps may also occur within what it removes.
                edges = [0, *chain.from_iterable(self._runner.find(pattern, word.normalized)), len(word.normalized)]
                return [word[start:stop] for start, stop in list(pairwise(edges))[invert::2] if start < stop]
        parts, stop = [], 0
        for part in self._runner.split(step, word.normalized):
            start = word.normalized.index(part, stop)
            parts.append(word[start : (stop := start + len(part))])
        return parts


class Tokenizer:
    """Stands in for the `tokenizers.Tokenizer` of 0.x. `spec` has the "1.0" layout, with all of its defaults."""

    def __init__(self, spec: Json) -> None:
        self._spec = spec
        self.encode_special_tokens = False
        self.normalizer = _Normalizer(spec["normalizer"]) if spec.get("normalizer") else None
        self.pre_tokenizer = _PreTokenizer(spec["pre_tokenizer"]) if spec.get("pre_tokenizer") else None
        self.model = _Model(spec["model"])

    def check(self) -> None:
        """Raises unless 1.0 can run the pipeline, whole or a step at a time."""
        if self._whole is None:
            _ = self._decoder, self.pre_tokenizer and self.pre_tokenizer.split(Aligned.of("a"))

    @cached_property
    def _whole(self) -> Any:
        """None where 1.0 cannot load the pipeline, or would give other ids than 0.x. Then its steps run in turn."""
        steps = self.pre_tokenizer.steps if self.pre_tokenizer else []
        # 0.x asks whether a word began the original text, and 1.0 whether it is the first that is left.
        asking = (at for at, step in enumerate(steps) if isinstance(step, Metaspace) and step.prepend_scheme == "first")
        if self._odd_byte is None and not any(at or self.normalizer for at in asking):
            with suppress(TokenmillError):
                return _compile(self._spec)
        return None

    @property
    def _vocabulary(self) -> Any:
        return self._decoder if self._whole is None else self._whole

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

    @cached_property
    def named_by_text(self) -> set[int]:
        """The ids whose tokens 0.x spells as the text that they stand for."""
        added = self._spec.get("added_tokens", ())
        loose = {token["id"] for token in added if token["lstrip"] or token["rstrip"] or token["normalized"]}
        return loose | {self._spec["model"].get("unk_id", -1)}

    @cached_property
    def _finders(self) -> list[AddedTokenFinder]:
        """For the raw text, and for the normalized text."""
        raw, normal = {}, {}
        for token in self._spec.get("added_tokens", ()):
            if token["normalized"]:
                normal[self.normalizer.normalize_str(token["content"]) if self.normalizer else token["content"]] = token
            else:
                raw[token["content"]] = token
        return [AddedTokenFinder(tokens, _Runner().is_word_character) for tokens in (raw, normal)]

    def trace(self, text: str, *, skip_special: bool) -> list[Token]:
        """The tokens of a text with their offsets, found a step at a time."""
        tokens = []
        with _tracing():
            for part in self._iter_parts(text, skip_special):
                if isinstance(part, Token):
                    tokens.append(part)
                else:
                    for word in self.pre_tokenizer.split(part) if self.pre_tokenizer else [part]:
                        tokens += self.model.place(word)
        for step in flatten(parse_step(self._spec["post_processor"])) if self._spec.get("post_processor") else ():
            tokens = trim_offsets(step, tokens)
        return tokens

    def _iter_parts(self, text: str, skip_special: bool) -> Iterator[Aligned | Token]:
        raw, normal = self._finders
        for part in raw.cut(Aligned.of(text), skip_special=skip_special):
            if isinstance(part, Token):
                yield part
            else:
                if self.normalizer:
                    self.normalizer.normalize(part)
                yield from normal.cut(part, skip_special=skip_special)

    def encode(self, text: str, *, add_special_tokens: Literal[False] = False) -> _Encoding:
        """No caller wants the post-processor's tokens."""
        skips = self.encode_special_tokens
        if self._whole is None:
            return _Encoding([token.id for token in self.trace(text, skip_special=skips)], self, text)
        return _Encoding(
            self._whole.encode(text, add_special_tokens=False, encode_special_tokens=skips).ids, self, text
        )

    def encode_batch(self, texts: Iterable[str], *, add_special_tokens: Literal[False] = False) -> list[_Encoding]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: list[int], skip_special_tokens: bool = True) -> str:
        text: str = self._decoder.decode(ids, skip_special_tokens)
        return text

    def decode_batch(self, sequences: Iterable[list[int]]) -> list[str]:
        return list(map(self.decode, sequences))

    def token_to_id(self, token: str) -> int | None:
        index: int | None = self._vocabulary.token_to_id(token)
        return index

    def id_to_token(self, index: int) -> str | None:
        token: str | None = self._vocabulary.id_to_token(index)
        return token
