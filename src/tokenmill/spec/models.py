"""The four models of tokenizer.json, with its fields in its order. `tokenmill.models` has their algorithms.

A vocabulary is a plain dict or list, for speed. It is shared, and never changed in place.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, Self

from tokenmill.errors import TokenmillError
from tokenmill.spec.steps import BYTE_CHARACTERS
from tokenmill.types import Json

MAX_ID = 2**31 - 1
BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))


class Affixes(NamedTuple):
    """The marks of a token that continues a word, such as `##`, and of one that ends it, such as `</w>`."""

    prefix: str = ""
    suffix: str = ""

    def join(self, left: str, right: str) -> str:
        return left + right[len(self.prefix) :]


class Model:
    """What all models share. These methods suit a vocabulary that maps tokens to ids; `Unigram` has its own."""

    name: ClassVar[str]
    has_pieces: ClassVar[bool] = True  # Whether a word may become several tokens.
    vocab: Any
    unk_token: str | None
    byte_fallback: bool = False

    @property
    def ids(self) -> dict[str, int]:
        ids: dict[str, int] = self.vocab
        return ids

    @property
    def id_count(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    @property
    def unknown_ids(self) -> list[int]:
        """The id of the unknown token, if there is one."""
        ids = self.ids
        return [ids[self.unk_token]] if self.unk_token in ids else []

    @property
    def affixes(self) -> Affixes:
        return Affixes()

    def may_drop(self, gets_bytes: bool) -> bool:
        """Whether it leaves out some characters. With `gets_bytes`, it meets only those that spell the 256 bytes."""
        return False

    def to_json(self) -> Json:
        return {"type": self.name, **vars(self)}

    def with_tokens(self, ids: dict[str, int]) -> Self:
        """This model with more tokens, whose ids follow its own."""
        return type(self)(**vars(self) | {"vocab": self.vocab | ids})

    def with_unknown(self, token: str | None) -> Self:
        return type(self)(**vars(self) | {"unk_token": token})

    def with_affixes(self, prefix: str | None, suffix: str | None) -> Self:
        """This model with those of the affixes that it has a field for."""
        return self

    def blank(self, tokens: Collection[str], unk_token: str | None) -> Self:
        """A model with these options that knows only `tokens`."""
        return type(self)(**vars(self) | {"vocab": number_tokens(tokens), "unk_token": unk_token})

    def only(self, ids: list[int]) -> Self:
        """This model with just these tokens, renumbered from 0 in the order given."""
        tokens = dict(zip(self.vocab.values(), self.vocab, strict=True))
        return type(self)(**vars(self) | {"vocab": number_tokens([tokens[index] for index in ids])})


@dataclass(frozen=True)
class Bpe(Model):
    name = "BPE"

    dropout: float | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    fuse_unk: bool = False
    byte_fallback: bool = False
    ignore_merges: bool = False
    vocab: dict[str, int] = field(default_factory=dict)
    merges: list[list[str]] = field(default_factory=list)

    @property
    def affixes(self) -> Affixes:
        return Affixes(self.continuing_subword_prefix or "", self.end_of_word_suffix or "")

    def may_drop(self, gets_bytes: bool) -> bool:
        if self.unk_token in self.vocab:
            return False
        if any(self.affixes) or not (self.byte_fallback or gets_bytes):
            return True
        return not all(token in self.vocab for token in (BYTE_TOKENS if self.byte_fallback else BYTE_CHARACTERS))

    def with_affixes(self, prefix: str | None, suffix: str | None) -> Self:
        return replace(self, continuing_subword_prefix=prefix, end_of_word_suffix=suffix)

    def blank(self, tokens: Collection[str], unk_token: str | None) -> Self:
        return replace(super().blank(tokens, unk_token), merges=[])

    def only(self, ids: list[int]) -> Self:
        model = super().only(ids)
        vocab, join = model.vocab, self.affixes.join
        merges = [pair for pair in self.merges if pair[0] in vocab and pair[1] in vocab and join(*pair) in vocab]
        return replace(model, merges=merges)


@dataclass(frozen=True, kw_only=True)
class WordPiece(Model):
    name = "WordPiece"

    unk_token: str = "[UNK]"
    continuing_subword_prefix: str = "##"
    max_input_chars_per_word: int = 100
    vocab: dict[str, int]

    @property
    def affixes(self) -> Affixes:
        return Affixes(self.continuing_subword_prefix)

    def with_affixes(self, prefix: str | None, suffix: str | None) -> Self:
        return replace(self, continuing_subword_prefix=prefix or "")


@dataclass(frozen=True)
class WordLevel(Model):
    name = "WordLevel"
    has_pieces = False

    vocab: dict[str, int]
    unk_token: str


@dataclass(frozen=True)
class Unigram(Model):
    name = "Unigram"

    unk_id: int | None
    vocab: list[tuple[str, float]]  # By id, each piece with its log-probability.
    byte_fallback: bool = False

    @property
    def unk_token(self) -> str | None:  # type: ignore[override]
        return None if self.unk_id is None else self.vocab[self.unk_id][0]

    @property
    def ids(self) -> dict[str, int]:
        """Of a repeated piece the last counts, as in the library."""
        return {piece: index for index, (piece, _) in enumerate(self.vocab)}

    @property
    def id_count(self) -> int:
        return len(self.vocab)

    def with_tokens(self, ids: dict[str, int]) -> Self:
        lowest = min((score for _, score in self.vocab), default=0.0)  # Leaves the unknown token's score as it is.
        return replace(self, vocab=self.vocab + [(token, lowest) for token in ids])

    def with_unknown(self, token: str | None) -> Self:
        if token is None:
            return replace(self, unk_id=None)
        return replace(self, unk_id=len(self.vocab), vocab=[*self.vocab, (token, 0.0)])

    def blank(self, tokens: Collection[str], unk_token: str | None) -> Self:
        unk_id = list(tokens).index(unk_token) if unk_token else None
        return replace(self, unk_id=unk_id, vocab=[(token, 0.0) for token in tokens])

    def only(self, ids: list[int]) -> Self:
        unk_id = None if self.unk_id is None else ids.index(self.unk_id)
        return replace(self, unk_id=unk_id, vocab=[self.vocab[index] for index in ids])


def number_tokens(tokens: Collection[str], first: int = 0) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens, first)}


def parse_model(raw: Json) -> Model:
    """Checks a "model" object of any age. The library would too, but takes a second for a large vocabulary."""
    match raw.get("type") or _infer_type(raw):
        case "BPE":
            given: Json = {option.name: raw[option.name] for option in fields(Bpe) if raw.get(option.name) is not None}
            vocab = _sort_by_id(raw["vocab"])
            merges = _parse_merges(raw["merges"], vocab, given.get("continuing_subword_prefix", ""))
            return replace(Bpe(**given), vocab=vocab, merges=merges)
        case "Unigram":
            pieces = [(_require_text(piece), float(score)) for piece, score in raw["vocab"]]
            if raw.get("unk_id") is not None and raw["unk_id"] not in range(len(pieces)):
                raise ValueError("unk_id lies outside the vocabulary")
            return Unigram(raw.get("unk_id"), pieces, bool(raw.get("byte_fallback")))
        case "WordPiece":
            texts = {key: _require_text(raw[key]) for key in ("unk_token", "continuing_subword_prefix")}
            longest = int(raw["max_input_chars_per_word"])
            return WordPiece(**texts, max_input_chars_per_word=longest, vocab=_sort_by_id(raw["vocab"]))
        case "WordLevel":
            return WordLevel(_sort_by_id(raw["vocab"]), _require_text(raw["unk_token"]))
    raise TokenmillError(f"its model is of type {raw['type']!r}; give a BPE, Unigram, WordPiece or WordLevel tokenizer")


def _infer_type(model: Json) -> str:
    """Old files do not name their model's type."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def _require_text(token: object) -> str:
    if not isinstance(token, str):
        raise TypeError(f"the token {token!r} is not text")
    return token


def _sort_by_id(vocab: dict[str, int]) -> dict[str, int]:
    ids = list(vocab.values())
    if set(map(type, ids)) - {int} or not 0 <= min(ids, default=0) <= max(ids, default=0) <= MAX_ID:
        raise ValueError(f"its ids are not all whole numbers from 0 to {MAX_ID:,}")
    return vocab if ids == sorted(ids) else dict(sorted(vocab.items(), key=itemgetter(1)))


def _parse_merges(merges: list[Any], vocab: dict[str, int], prefix: str) -> list[list[str]]:
    if merges and isinstance(merges[0], str):
        merges = [merge.split(" ") for merge in merges if not merge.startswith("#version")]
    skipped = len(prefix.encode())
    for left, right in merges:
        joined = left + (right.encode()[skipped:].decode() if skipped else right)
        if left not in vocab or right not in vocab or joined not in vocab:
            raise ValueError(f"the merge of {left!r} and {right!r} needs a token that the vocabulary lacks")
    return merges
