"""Rewrites the "2.0" layout of tokenizers 1.0 as the "1.0" layout, which every version loads."""

import re
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec import parts
from tokenmill.spec.patterns import GPT2, flatten
from tokenmill.types import Json

# Anchors and possessive counts, which fancy-regex and Oniguruma read differently.
_ENGINE_SPECIFIC = re.compile(r"(?<![\[\\])[$^]|[\d,]\}\+")


def from_layout2(raw: Json) -> Json:
    normalizers = [_step(step) for step in flatten(raw.get("normalizer"))]
    splitters = [_step(step) for step in flatten(raw.get("pre_tokenizer"))]
    decoders = [_step(step) for step in flatten(raw.get("decoder"))]
    pieces = raw.get("piece_normalizer") or {"type": None}
    if pieces["type"] == "Metaspace":
        splitters = _with_metaspace(pieces, splitters)
    elif pieces["type"] not in (None, "PrefixSpace"):
        raise _unsupported(f"the piece normalizer {pieces['type']}")
    if raw["model"].get("byte_level"):
        splitters = _with_byte_level(splitters, prefix_space=pieces["type"] == "PrefixSpace")
    elif pieces["type"] == "PrefixSpace":
        raise _unsupported("a PrefixSpace without a byte-level model")
    return {
        "version": "1.0",
        **{key: raw.get(key) for key in ("truncation", "padding", "model")},
        "added_tokens": raw.get("added_tokens") or [],
        "normalizer": parts.sequence("normalizer", *normalizers),
        "pre_tokenizer": parts.sequence("pre_tokenizer", *splitters),
        "post_processor": raw.get("post_processor") and _template(raw),
        "decoder": parts.sequence("decoder", *decoders),
    }


def _unsupported(what: str) -> TokenmillError:
    return TokenmillError(f'{what} has no equal in the "1.0" layout; give the file that this one was converted from')


def _step(step: Json) -> Json:
    """A step with the fields that the new layout leaves out or spells differently."""
    if isinstance(regex := step.get("pattern", {}).get("Regex"), dict):
        if regex.get("syntax") != "oniguruma" and _ENGINE_SPECIFIC.search(regex["pattern"]):
            raise _unsupported(f"the fancy-regex pattern {regex['pattern']!r}")
        step = {**step, "pattern": {"Regex": regex["pattern"]}}
    if step["type"] == "Split":
        return parts.split(step["pattern"]) | step
    if step["type"] == "ByteLevel":
        return parts.byte_level(add_prefix_space=True) | step
    return step


def _with_metaspace(pieces: Json, splitters: list[Json]) -> list[Json]:
    mark, prepend = pieces.get("replacement", parts.SPACE), pieces.get("prepend", "always")
    splits = splitters[:1] == [parts.split({"String": mark}, "MergedWithNext")]
    splitters = [parts.metaspace(prepend, splits=splits, replacement=mark), *splitters[splits:]]
    if pieces.get("whitespace_match", "only_space") == "only_space":
        return splitters
    if not splits or prepend != "always":
        raise _unsupported('a Metaspace with whitespace_match "any_unicode" that does not mark and split every word')
    return [{"type": "WhitespaceSplit"}, *splitters]


def _with_byte_level(splitters: list[Json], *, prefix_space: bool) -> list[Json]:
    use_regex = splitters[-1:] == [parts.split({"Regex": GPT2})]
    others = splitters[:-1] if use_regex else splitters
    if prefix_space and others:
        raise _unsupported("a PrefixSpace before other pre-tokenizers than GPT-2's")
    return [*others, parts.byte_level(add_prefix_space=prefix_space, use_regex=use_regex)]


def _template(raw: Json) -> Json:
    """The new layout has bare ids where the old one names tokens."""
    vocab = raw["model"]["vocab"]
    names = {i: piece for i, (piece, _) in enumerate(vocab)} if isinstance(vocab, list) else _inverted(vocab)
    names |= {token["id"]: token["content"] for token in raw.get("added_tokens") or []}
    tokens: Json = {}

    def items(template: list[Json]) -> list[Any]:
        converted = []
        for item in template:
            type_id = item.get("type_id", 0)
            if "seq" in item:
                converted.append({"Sequence": {"id": item["seq"], "type_id": type_id}})
            for index in item.get("ids", []):
                tokens[names[index]] = {"id": names[index], "ids": [index], "tokens": [names[index]]}
                converted.append({"SpecialToken": {"id": names[index], "type_id": type_id}})
        return converted

    single, pair = items(raw["post_processor"]["single"]), items(raw["post_processor"]["pair"])
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


def _inverted(vocab: dict[str, int]) -> dict[int, str]:
    return {index: token for token, index in vocab.items()}
