"""Writes the pipeline of a tokenizer.json as `tokenizers` 0.x saves it: each option there, in order, and no others.

0.x does this itself. 1.0 saves another layout, and leaves out what the file left out.
"""

from typing import Any

from tokenmill.types import Json

_REQUIRED = ...
_BYTE_LEVEL = {"add_prefix_space": _REQUIRED, "trim_offsets": _REQUIRED, "use_regex": True}
_METASPACE = {"replacement": _REQUIRED, "prepend_scheme": "always", "split": True}


def _require(*names: str) -> Json:
    return dict.fromkeys(names, _REQUIRED)


# For each stage, the key of a Sequence's members, and the options of each type that has any.
_STAGES: dict[str, tuple[str, dict[str, Json]]] = {
    "normalizer": (
        "normalizers",
        {
            "BertNormalizer": _require("clean_text", "handle_chinese_chars")
            | {"strip_accents": None, "lowercase": _REQUIRED},
            "Precompiled": _require("precompiled_charsmap"),
            "Prepend": _require("prepend"),
            "Replace": _require("pattern", "content"),
            "Strip": _require("strip_left", "strip_right"),
        },
    ),
    "pre_tokenizer": (
        "pretokenizers",
        {
            "ByteLevel": _BYTE_LEVEL,
            "CharDelimiterSplit": _require("delimiter"),
            "Digits": _require("individual_digits"),
            "FixedLength": {"length": 5},
            "Metaspace": _METASPACE,
            "Punctuation": {"behavior": "Isolated"},
            "Split": _require("pattern", "behavior", "invert"),
        },
    ),
    "post_processor": (
        "processors",
        {
            "BertProcessing": _require("sep", "cls"),
            "ByteLevel": _BYTE_LEVEL,
            "RobertaProcessing": _require("sep", "cls", "trim_offsets", "add_prefix_space"),
            "TemplateProcessing": _require("single", "pair", "special_tokens"),
        },
    ),
    "decoder": (
        "decoders",
        {
            "BPEDecoder": _require("suffix"),
            "ByteLevel": _BYTE_LEVEL,
            "CTC": _require("pad_token", "word_delimiter_token", "cleanup"),
            "Metaspace": _METASPACE,
            "Replace": _require("pattern", "content"),
            "Strip": _require("content", "start", "stop"),
            "WordPiece": _require("prefix", "cleanup"),
        },
    ),
}
_LIMITS = {
    "truncation": {"direction": "Right"} | _require("max_length", "strategy", "stride"),
    "padding": _require("strategy", "direction")
    | {"pad_to_multiple_of": None}
    | _require("pad_id", "pad_type_id", "pad_token"),
}


def fill_defaults(raw: Json) -> Json:
    """Raises a `KeyError` for a missing option that has no default."""
    stages = {stage: raw.get(stage) and _fill_step(raw[stage], *known) for stage, known in _STAGES.items()}
    return raw | stages | {key: raw.get(key) and _fill(raw[key], options) for key, options in _LIMITS.items()}


def _fill_step(step: Json, members: str, types: dict[str, Json]) -> Json:
    kind = step["type"]
    if kind == "Sequence":
        return {"type": kind, members: [_fill_step(member, members, types) for member in step[members]]}
    filled: dict[str, Any] = {"type": kind} | _fill(step, types.get(kind, {}))
    if kind == "Metaspace" and step.get("add_prefix_space") is False and filled["prepend_scheme"] != "never":
        raise ValueError("add_prefix_space does not match the prepend_scheme of its Metaspace")
    if kind == "TemplateProcessing":
        filled["special_tokens"] = dict(sorted(step["special_tokens"].items()))
    return filled


def _fill(given: Json, options: Json) -> Json:
    return {name: given[name] if usual is _REQUIRED else given.get(name, usual) for name, usual in options.items()}
