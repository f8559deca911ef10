"""Pieces of tokenizer.json, for presets and converters to build from."""

from collections.abc import Mapping, Sequence

from tokenmill.types import Json

SPACE = "▁"

BPE_DEFAULTS: Json = {
    "dropout": None,
    "unk_token": None,
    "continuing_subword_prefix": None,
    "end_of_word_suffix": None,
    "fuse_unk": False,
    "byte_fallback": False,
    "ignore_merges": False,
}
_MEMBERS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}


def document(model: Json, **components: Json | None) -> Json:
    """A whole tokenizer.json, without added tokens."""
    head: Json = {"version": "1.0", "truncation": None, "padding": None, "added_tokens": []}
    return {**head, **dict.fromkeys(_MEMBERS), **components, "model": model}


def bpe(**fields: object) -> Json:
    return {"type": "BPE", **BPE_DEFAULTS, "vocab": {}, "merges": [], **fields}


def sequence(stage: str, *steps: Json) -> Json | None:
    """The component that runs `steps` in turn as the given stage."""
    if len(steps) <= 1:
        return steps[0] if steps else None
    return {"type": "Sequence", _MEMBERS[stage]: list(steps)}


def byte_level(*, add_prefix_space: bool = False, trim_offsets: bool = True, use_regex: bool = True) -> Json:
    return {
        "type": "ByteLevel",
        "add_prefix_space": add_prefix_space,
        "trim_offsets": trim_offsets,
        "use_regex": use_regex,
    }


def split(pattern: Json, behavior: str = "Isolated") -> Json:
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


def replace(old: str, new: str, *, regex: bool = False) -> Json:
    return {"type": "Replace", "pattern": {"Regex" if regex else "String": old}, "content": new}


def prepend_space() -> Json:
    return {"type": "Prepend", "prepend": SPACE}


def metaspace(prepend_scheme: str, *, splits: bool, replacement: str = SPACE) -> Json:
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": prepend_scheme, "split": splits}


def piece_decoder(*, strip: bool) -> Json | None:
    """Turns pieces and byte tokens back into text. `strip` takes off the space that encoding put first."""
    steps: list[Json] = [replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    return sequence("decoder", *steps, *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * strip)


def template(single: Sequence[str], pair: Sequence[str], ids: Mapping[str, int]) -> Json:
    """A post-processor that puts tokens round the texts `$A` and `$B`. The second text has type 1."""

    def items(names: Sequence[str]) -> list[Json]:
        second = len(single)
        return [
            {"Sequence": {"id": name[1], "type_id": int(index >= second)}}
            if name in ("$A", "$B")
            else {"SpecialToken": {"id": name, "type_id": int(index >= second)}}
            for index, name in enumerate(names)
        ]

    tokens = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in sorted({*pair} - {"$A", "$B"})}
    return {"type": "TemplateProcessing", "single": items(single), "pair": items(pair), "special_tokens": tokens}


def surround(before: Sequence[str], after: Sequence[str], ids: Mapping[str, int]) -> Json:
    """A post-processor that puts the same tokens round each text."""
    return template([*before, "$A", *after], [*before, "$A", *after, *before, "$B", *after], ids)
