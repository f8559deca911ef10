"""The steps of a pipeline: normalizers, pre-tokenizers, post-processors and decoders.

A step whose options tokenmill reads has a class here, with the name and the fields that it has in tokenizer.json.
Any other step is an `Other`, which only carries its options to the library.

Scanners work on compact text: plain bytes where the library has one character for each byte, and a space where it has
a marker such as `▁`. A byte map gives each of the 256 bytes its replacement, and is applied only to distinct words.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from tokenmill.types import Json

ByteMap = tuple[bytes, ...]

SPACE = "▁"  # How SentencePiece writes a space.
CHAIN_KEYS = ("normalizers", "pretokenizers", "processors", "decoders")

# The regexes at which well-known families split text.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = _CONTRACTION + "|" + _PREFIX + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _WHITESPACE
QWEN2 = LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}")
QWEN3_5 = QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
O200K = "|".join(
    [
        f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?",
        f"{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
        _WHITESPACE,
    ]
)
TEKKEN = O200K.replace(f"{_CONTRACTION}?", "").replace(r"\p{N}{1,3}", r"\p{N}")
MATCH_ALL_TEXT = (GPT2, LLAMA3, QWEN2, QWEN3_5, O200K, TEKKEN)  # These leave nothing between their matches.
SUPERWORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"  # For the second stage of superword BPE.
# Three steps. The published file has real newlines in the last, and tools that know patterns by their text expect them.
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Han, Hiragana and Katakana.
    (
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITESPACE
    ).replace(r"\r\n", "\r\n"),
)


def _map_bytes_to_characters() -> str:
    """Printable Latin-1 bytes stand for themselves, and the others take the code points from 256 on."""
    spare = iter(range(256, 512))
    return "".join(chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256))


BYTE_CHARACTERS = _map_bytes_to_characters()
TO_LATIN_1 = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}  # For `str.translate`.
BYTE_OF = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}

AS_IS: ByteMap = tuple(bytes([byte]) for byte in range(256))
BYTE_LEVEL: ByteMap = tuple(character.encode() for character in BYTE_CHARACTERS)


def map_space_to(marker: str) -> ByteMap:
    return tuple(marker.encode() if byte == b" " else byte for byte in AS_IS)


class Regex(NamedTuple):
    text: str


@dataclass(frozen=True)
class Step:
    @property
    def name(self) -> str:
        return type(self).__name__

    def to_json(self) -> Json:
        options = {key: _dump_pattern(value) if key == "pattern" else value for key, value in vars(self).items()}
        return {"type": self.name, **options}


@dataclass(frozen=True)
class Other(Step):
    kind: str
    options: Json = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.kind

    def to_json(self) -> Json:
        return {"type": self.kind, **self.options}


@dataclass(frozen=True)
class Chain(Step):
    """A "Sequence": steps that run in turn."""

    key: str  # One of CHAIN_KEYS.
    steps: tuple[Step, ...]

    def to_json(self) -> Json:
        return {"type": "Sequence", self.key: [step.to_json() for step in self.steps]}


@dataclass(frozen=True)
class Replace(Step):
    pattern: str | Regex
    content: str


@dataclass(frozen=True)
class Prepend(Step):
    prepend: str


@dataclass(frozen=True)
class Strip(Step):
    strip_left: bool
    strip_right: bool


@dataclass(frozen=True)
class Split(Step):
    pattern: str | Regex
    behavior: str = "Isolated"
    invert: bool = False


@dataclass(frozen=True)
class ByteLevel(Step):
    add_prefix_space: bool = False
    trim_offsets: bool = True
    use_regex: bool = True


@dataclass(frozen=True)
class Metaspace(Step):
    replacement: str = SPACE
    prepend_scheme: str = "always"
    split: bool = True


class Slot(NamedTuple):
    """A place in a template: the text "A" or "B", or the name of some special tokens."""

    is_text: bool
    name: str
    type_id: int


@dataclass(frozen=True)
class Template(Step):
    """A post-processor that puts special tokens round one text, or round a pair."""

    single: tuple[Slot, ...]
    pair: tuple[Slot, ...]
    tokens: Mapping[str, Sequence[tuple[str, int]]]  # For each name in a slot, its tokens with their ids.

    @classmethod
    def of(cls, single: Sequence[str], pair: Sequence[str], ids: Mapping[str, int]) -> "Template":
        """From tokens and the texts `$A` and `$B`. What a pair has beyond a single text is of type 1."""
        texts = {"$A": "A", "$B": "B"}
        slots = [Slot(name in texts, texts.get(name, name), int(at >= len(single))) for at, name in enumerate(pair)]
        tokens = {name: [(name, ids[name])] for name in sorted({*pair} - texts.keys())}
        return cls(tuple(slots[: len(single)]), tuple(slots), tokens)

    @classmethod
    def surround(cls, before: Sequence[str], after: Sequence[str], ids: Mapping[str, int]) -> "Template":
        return cls.of([*before, "$A", *after], [*before, "$A", *after, *before, "$B", *after], ids)

    def to_json(self) -> Json:
        single, pair = (
            [{"Sequence" if text else "SpecialToken": {"id": name, "type_id": kind}} for text, name, kind in slots]
            for slots in (self.single, self.pair)
        )
        tokens = {
            name: {"id": name, "ids": [index for _, index in pairs], "tokens": [token for token, _ in pairs]}
            for name, pairs in self.tokens.items()
        }
        return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


@dataclass(frozen=True)
class BertProcessing(Step):
    sep: tuple[str, int]
    cls: tuple[str, int]


@dataclass(frozen=True)
class RobertaProcessing(BertProcessing):
    trim_offsets: bool
    add_prefix_space: bool


# By name and fields, since one name may mean two steps: the decoder "Strip" is not the normalizer.
_CLASSES = {
    (kind.__name__, frozenset(option.name for option in fields(kind))): kind
    for kind in (Replace, Prepend, Strip, Split, ByteLevel, Metaspace, BertProcessing, RobertaProcessing)
}


def parse_step(raw: Json) -> Step:
    """The step that the library wrote as `raw`."""
    kind, options = raw["type"], {key: value for key, value in raw.items() if key != "type"}
    if kind == "Sequence":
        [(key, members)] = options.items()
        return Chain(key, tuple(map(parse_step, members)))
    if kind == "TemplateProcessing":
        single, pair = (
            tuple(Slot(key == "Sequence", at["id"], at["type_id"]) for slot in raw[side] for key, at in slot.items())
            for side in ("single", "pair")
        )
        named = raw["special_tokens"].items()
        return Template(single, pair, {name: [*zip(at["tokens"], at["ids"], strict=False)] for name, at in named})
    if known := _CLASSES.get((kind, frozenset(options))):
        return known(**{key: _parse_option(value) for key, value in options.items()})
    return Other(kind, options)


def _parse_option(value: Any) -> Any:
    if isinstance(value, dict):
        return Regex(value["Regex"]) if "Regex" in value else value["String"]
    return tuple(value) if isinstance(value, list) else value


def _dump_pattern(pattern: str | Regex) -> Json:
    return {"Regex": pattern.text} if isinstance(pattern, Regex) else {"String": pattern}


def chain(key: str, *steps: Step) -> Step | None:
    """The simplest stage that runs `steps` in turn."""
    return Chain(key, steps) if len(steps) > 1 else next(iter(steps), None)


def flatten(*stages: Step | None) -> list[Step]:
    """The steps of these stages in order, with every `Chain` unpacked."""
    return [step for each in stages if each for step in (flatten(*each.steps) if isinstance(each, Chain) else [each])]


def map_steps(stage: Step, change: Callable[[Step], Step]) -> Step:
    """`stage` with `change` applied to each of its steps."""
    if isinstance(stage, Chain):
        return replace(stage, steps=tuple(map_steps(step, change) for step in stage.steps))
    return change(stage)


def build_piece_decoder(*, strip: bool) -> Step:
    """Turns pieces and byte tokens back into text. `strip` takes off the space that encoding put first."""
    last = [Other("Strip", {"content": " ", "start": 1, "stop": 0})] * strip
    return Chain("decoders", (Replace(SPACE, " "), Other("ByteFallback"), Other("Fuse"), *last))
