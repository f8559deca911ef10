"""Rewrites the "2.0" layout of tokenizers 1.0 as the "1.0" layout, which every version loads."""

import re

from tokenmill.errors import TokenmillError
from tokenmill.spec import steps
from tokenmill.spec.models import parse_model
from tokenmill.spec.patterns import GPT2
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import SPACE, ByteLevel, Metaspace, Other, Regex, Slot, Split, Step, Template, chain
from tokenmill.types import Json

# Anchors and possessive counts, which fancy-regex and Oniguruma read differently.
_ENGINE_SPECIFIC = re.compile(r"(?<![\[\\])[$^]|[\d,]\}\+")
# What the new layout leaves out.
_DEFAULTS = {"Split": Split("").to_json(), "ByteLevel": ByteLevel(add_prefix_space=True).to_json()}


def from_layout2(raw: Json) -> Json:
    normalizers, splitters, decoders = (_steps(raw.get(key)) for key in ("normalizer", "pre_tokenizer", "decoder"))
    pieces = raw.get("piece_normalizer") or {"type": None}
    if pieces["type"] == "Metaspace":
        splitters = _with_metaspace(pieces, splitters)
    elif pieces["type"] not in (None, "PrefixSpace"):
        raise _unsupported(f"the piece normalizer {pieces['type']}")
    if raw["model"].get("byte_level"):
        splitters = _with_byte_level(splitters, prefix_space=pieces["type"] == "PrefixSpace")
    elif pieces["type"] == "PrefixSpace":
        raise _unsupported("a PrefixSpace without a byte-level model")
    stages = Spec(
        normalizer=chain("normalizers", *normalizers),
        pre_tokenizer=chain("pretokenizers", *splitters),
        post_processor=_template(raw) if raw.get("post_processor") else None,
        decoder=chain("decoders", *decoders),
    )
    return stages.to_json() | {
        key: raw[key] for key in ("truncation", "padding", "model", "added_tokens") if raw.get(key)
    }


def _unsupported(what: str) -> TokenmillError:
    return TokenmillError(f'{what} has no equal in the "1.0" layout; give the file that this one was converted from')


def _steps(step: Json | None) -> list[Step]:
    if step is None or step["type"] == "Sequence":
        return [inner for key in steps.CHAIN_KEYS for member in (step or {}).get(key, ()) for inner in _steps(member)]
    if isinstance(regex := step.get("pattern", {}).get("Regex"), dict):
        if regex.get("syntax") != "oniguruma" and _ENGINE_SPECIFIC.search(regex["pattern"]):
            raise _unsupported(f"the fancy-regex pattern {regex['pattern']!r}")
        step = {**step, "pattern": {"Regex": regex["pattern"]}}
    return [steps.parse_step(_DEFAULTS.get(step["type"], {}) | step)]


def _with_metaspace(pieces: Json, splitters: list[Step]) -> list[Step]:
    mark, prepend = pieces.get("replacement", SPACE), pieces.get("prepend", "always")
    splits = splitters[:1] == [Split(mark, "MergedWithNext")]
    splitters = [Metaspace(mark, prepend, splits), *splitters[splits:]]
    if pieces.get("whitespace_match", "only_space") == "only_space":
        return splitters
    if not splits or prepend != "always":
        raise _unsupported('a Metaspace with whitespace_match "any_unicode" that does not mark and split every word')
    return [Other("WhitespaceSplit"), *splitters]


def _with_byte_level(splitters: list[Step], *, prefix_space: bool) -> list[Step]:
    use_regex = splitters[-1:] == [Split(Regex(GPT2))]
    others = splitters[:-1] if use_regex else splitters
    if prefix_space and others:
        raise _unsupported("a PrefixSpace before other pre-tokenizers than GPT-2's")
    return [*others, ByteLevel(add_prefix_space=prefix_space, use_regex=use_regex)]


def _template(raw: Json) -> Template:
    """The new layout has bare ids where the old one names tokens."""
    ids = parse_model(raw["model"]).ids | {token["content"]: token["id"] for token in raw.get("added_tokens") or []}
    names = {index: token for token, index in ids.items()}
    sides: dict[str, list[Slot]] = {"single": [], "pair": []}
    for side, slots in sides.items():
        for item in raw["post_processor"][side]:
            slots += [Slot(True, item["seq"], item.get("type_id", 0))] if "seq" in item else []
            slots += [Slot(False, names[index], item.get("type_id", 0)) for index in item.get("ids", [])]
    tokens = {name: [(name, ids[name])] for is_text, name, _ in sides["single"] + sides["pair"] if not is_text}
    return Template(tuple(sides["single"]), tuple(sides["pair"]), tokens)
