"""tokenizer.json as one frozen object."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tokenmill.spec import library
from tokenmill.spec.library import DAMAGED, PanicGuard, find_hazard
from tokenmill.spec.models import Bpe, Model
from tokenmill.spec.steps import (
    MATCH_ALL_TEXT,
    BertProcessing,
    Regex,
    Slot,
    Split,
    Step,
    Template,
    flatten,
    map_steps,
    parse_step,
)
from tokenmill.types import Json

STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of text before the model sees it. `Spec.with_added` gives it its id."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = True
    id: int = -1

    @classmethod
    def parse(cls, raw: Json) -> "AddedToken":
        return cls(raw["content"], **{flag: bool(raw[flag]) for flag in FLAGS if flag in raw}, id=raw.get("id", -1))


@dataclass(frozen=True)
class SentencePieceRules:
    """What a SentencePiece model does that tokenizer.json cannot express. tokenmill's encoder follows these too."""

    # Added tokens that are found in the normalized text, so that `a[X]b` is `▁a [X] b`. The library would mark each
    # section with a `▁` of its own, or look for `▁[X]`.
    user_defined: list[str]
    # Pieces that take part in merging, and are split again if they are left over: an id, and the ids that replace it.
    unused: list[tuple[int, list[int]]]

    def describe(self) -> str:
        """The text to which tokenizer.json gives other ids."""
        if self.user_defined:
            return f"text with a user-defined piece, such as {self.user_defined[0]!r}"
        return f"text that spells an unused piece, such as the id {self.unused[0][0]}"


@dataclass(frozen=True)
class Spec:
    model: Model = field(default_factory=Bpe)
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None
    decoder: Step | None = None
    added_tokens: tuple[AddedToken, ...] = ()
    truncation: Json | None = None  # These two, and a model's dropout, are saved again but never applied.
    padding: Json | None = None
    sentencepiece: SentencePieceRules | None = None  # No part of tokenizer.json.

    @classmethod
    def parse(cls, raw: Json) -> "Spec":
        """All but the model, from JSON as the library writes it. `reading.read_spec` takes any file."""
        stages: Json = {stage: raw.get(stage) and parse_step(raw[stage]) for stage in STAGES}
        tokens = tuple(map(AddedToken.parse, raw.get("added_tokens", ())))
        return cls(**stages, added_tokens=tokens, truncation=raw.get("truncation"), padding=raw.get("padding"))

    def to_json(self) -> Json:
        return {
            "version": "1.0",
            "truncation": self.truncation,
            "padding": self.padding,
            "added_tokens": [{"id": token.id, **vars(token)} for token in self.added_tokens],
            **{stage: (step := getattr(self, stage)) and step.to_json() for stage in STAGES},
            "model": self.model.to_json(),
        }

    def in_library(self) -> Any:
        """A `tokenizers.Tokenizer` with tokenmill's ids, but for `sentencepiece`: no truncation, padding or dropout."""
        # With a token that normalizes to nothing, the library panics, or takes memory without end.
        vanishing = self.vanishing_tokens()
        tokens = tuple(replace(at, normalized=False) if at.content in vanishing else at for at in self.added_tokens)
        raw = replace(self, added_tokens=tokens, truncation=None, padding=None).to_json()
        raw["model"].pop("dropout", None)
        hazard = next(filter(None, map(find_hazard, flatten(self.normalizer, self.pre_tokenizer, self.decoder))), None)
        if any(at.lstrip or at.rstrip for at in tokens) and any(at.content.isspace() for at in tokens):
            hazard = hazard or "an added token strips the white space that another one is, so remove one of them"
        loaded = library.load(raw, hazard or DAMAGED)
        return PanicGuard(loaded, hazard) if hazard else loaded

    def vanishing_tokens(self) -> set[str]:
        """The added tokens that are looked for in normalized text, and of which the normalizer leaves nothing."""
        normalized = [token.content for token in self.added_tokens if token.normalized]
        if not (normalized and self.normalizer):
            return set()
        normalize = Spec(normalizer=self.normalizer).in_library().normalizer.normalize_str
        return {token for token in normalized if not normalize(token)}

    def text_steps(self) -> "Spec":
        """Just the normalizer and the pre-tokenizer, which the library loads quickly."""
        return Spec(normalizer=self.normalizer, pre_tokenizer=self.pre_tokenizer)

    @property
    def ids(self) -> dict[str, int]:
        """The id of each token, the added ones included."""
        return self.model.ids | {token.content: token.id for token in self.added_tokens}

    @property
    def id_count(self) -> int:
        """The highest id plus one: the rows that an embedding needs."""
        return max([self.model.id_count, *(token.id + 1 for token in self.added_tokens)])

    @property
    def added(self) -> dict[str, AddedToken]:
        return {token.content: token for token in self.added_tokens}

    @property
    def specials(self) -> dict[str, int]:
        return {token.content: token.id for token in self.added_tokens if token.special}

    @property
    def is_byte_level(self) -> bool:
        return any(step.name == "ByteLevel" for step in flatten(self.normalizer, self.pre_tokenizer))

    @property
    def may_drop(self) -> bool:
        """Whether the model can meet a character that it has neither a token nor a fallback token for."""
        return self.model.may_drop(any(step.name == "ByteLevel" for step in flatten(self.pre_tokenizer)[-1:]))

    @property
    def may_skip(self) -> bool:
        """Whether it keeps only the matches of a pattern, as tiktoken does, and that pattern may pass over text."""
        splits = (step for step in flatten(self.pre_tokenizer) if isinstance(step, Split))
        patterns = (step.pattern for step in splits if step.invert and step.behavior == "Removed")
        return any(not isinstance(pattern, Regex) or pattern.text not in MATCH_ALL_TEXT for pattern in patterns)

    def surroundings(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before and after a single text."""
        ids = [-1]  # This stands for the text.
        for step in flatten(self.post_processor):
            if isinstance(step, BertProcessing):
                ids = [step.cls[1], *ids, step.sep[1]]
            elif isinstance(step, Template):
                parts = [ids if slot.is_text else [at for _, at in step.tokens[slot.name]] for slot in step.single]
                ids = [index for part in parts for index in part]
        text = [*ids, -1].index(-1)
        return ids[:text], ids[text + 1 :]

    def referenced_tokens(self) -> Iterator[tuple[str, int]]:
        """The tokens that the post-processor and the padding put in, each with the id that they give it."""
        for step in flatten(self.post_processor):
            if isinstance(step, BertProcessing):
                yield from (step.cls, step.sep)
            elif isinstance(step, Template):
                yield from (token for tokens in step.tokens.values() for token in tokens)
        if self.padding:
            yield self.padding["pad_token"], self.padding["pad_id"]

    def with_added(self, tokens: Iterable[AddedToken]) -> "Spec":
        """With just these added tokens, numbered as the library does: by the model, else in turn after it."""
        known, next_id, added = self.model.ids, len(self.model.vocab), []
        for content, token in {token.content: token for token in tokens if token.content}.items():
            added.append(replace(token, id=known.get(content, next_id)))
            next_id += content not in known
        return replace(self, added_tokens=tuple(sorted(added, key=lambda token: token.id)))

    def with_model(self, model: Model, names: Mapping[str, str] = {}, moved: Mapping[int, int] = {}) -> "Spec":
        """Round another model, with every id that is mentioned brought up to date. `names` renames some tokens."""

        def name(token: str) -> str:
            return names.get(token, token)

        spec = replace(self, model=model).with_added(replace(at, content=name(at.content)) for at in self.added_tokens)
        # Some published files give an id under a name that their vocabulary lacks. Only `moved` changes those.
        ids = {name(token): moved.get(index, index) for token, index in self.referenced_tokens()} | spec.ids

        def anew(token: tuple[str, int]) -> tuple[str, int]:
            return name(token[0]), ids[name(token[0])]

        def renumber(step: Step) -> Step:
            if isinstance(step, BertProcessing):
                return replace(step, sep=anew(step.sep), cls=anew(step.cls))
            if not isinstance(step, Template):
                return step
            single, pair = (
                tuple(Slot(is_text, key if is_text else name(key), kind) for is_text, key, kind in slots)
                for slots in (step.single, step.pair)
            )
            tokens = {name(key): list(map(anew, named)) for key, named in step.tokens.items()}
            return Template(single, pair, dict(sorted(tokens.items())))

        if self.padding:
            token = name(self.padding["pad_token"])
            spec = replace(spec, padding=self.padding | {"pad_id": ids[token], "pad_token": token})
        return replace(spec, post_processor=self.post_processor and map_steps(self.post_processor, renumber))
