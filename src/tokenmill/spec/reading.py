"""Reads a tokenizer.json of any age, and names what is wrong with a damaged one."""

import re
from dataclasses import replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec import library, steps
from tokenmill.spec.library import DAMAGED, explaining_panics
from tokenmill.spec.models import Bpe, Unigram, parse_model
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.steps import (
    GPT2,
    SPACE,
    ByteLevel,
    Metaspace,
    Other,
    Regex,
    Slot,
    Split,
    Step,
    Template,
    chain,
    flatten,
)
from tokenmill.types import Json

# Anchors and possessive counts, which fancy-regex and Oniguruma read differently.
_ENGINE_SPECIFIC = re.compile(r"(?<![\[\\])[$^]|[\d,]\}\+")
# What the new layout leaves out.
_DEFAULTS = {"Split": Split("").to_json(), "ByteLevel": ByteLevel(add_prefix_space=True).to_json()}

_EVERY_LEAD_BYTE = "".join(map(chr, [*range(1, 0x800), *range(0x800, 0xD800, 0x400), *range(0xE000, 0x110000, 0x1000)]))


def read_spec(raw: Any, place: object) -> Spec:
    """The tokenizer in a parsed tokenizer.json. `place` names it in errors."""
    if not isinstance(raw, dict) or not isinstance(raw.get("model"), dict):
        raise TokenmillError(f"{place} is not a tokenizer.json, as it has no model; give that file or its folder")
    version = raw.get("version", "1.0")
    if version not in ("1.0", "2.0"):
        raise TokenmillError(f"{place} has layout {version!r}, and tokenmill reads 1.0 and 2.0; upgrade tokenmill")
    try:
        return _canonicalize(convert_layout2(raw) if version == "2.0" else raw)
    except TokenmillError as error:
        raise TokenmillError(f"{place}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise TokenmillError(f"{place} is damaged ({cause}); save or download the tokenizer again") from error


def _canonicalize(raw: Json) -> Spec:
    """The library checks the pipeline and fills in its defaults. It is spared the vocabulary, which it loads slowly."""
    model = parse_model(raw["model"])
    hollow = model.blank((), model.unk_token) if isinstance(model, Bpe) else Unigram(0, [("<unk>", 0.0)])
    outline = Spec.parse(library.check_and_complete({**raw, "model": hollow.to_json()}))
    for step in flatten(outline.normalizer):
        if step.name == "Precompiled":  # The library takes a broken map on trust, and panics when it looks in it.
            with explaining_panics("the Precompiled normalizer", DAMAGED):
                Spec(normalizer=step).in_library().normalizer.normalize_str(_EVERY_LEAD_BYTE)
    return replace(outline, model=model).with_added(map(AddedToken.parse, raw.get("added_tokens", [])))


def convert_layout2(raw: Json) -> Json:
    """Rewrites the "2.0" layout of tokenizers 1.0 as the "1.0" layout, which every version loads."""
    normalizers, splitters, decoders = (
        _parse_steps(raw.get(key)) for key in ("normalizer", "pre_tokenizer", "decoder")
    )
    pieces = raw.get("piece_normalizer") or {"type": None}
    if pieces["type"] == "Metaspace":
        splitters = _add_metaspace(pieces, splitters)
    elif pieces["type"] not in (None, "PrefixSpace"):
        raise _unsupported(f"the piece normalizer {pieces['type']}")
    if raw["model"].get("byte_level"):
        splitters = _add_byte_level(splitters, prefix_space=pieces["type"] == "PrefixSpace")
    elif pieces["type"] == "PrefixSpace":
        raise _unsupported("a PrefixSpace without a byte-level model")
    stages = Spec(
        normalizer=chain("normalizers", *normalizers),
        pre_tokenizer=chain("pretokenizers", *splitters),
        post_processor=_parse_template(raw) if raw.get("post_processor") else None,
        decoder=chain("decoders", *decoders),
    )
    return stages.to_json() | {
        key: raw[key] for key in ("truncation", "padding", "model", "added_tokens") if raw.get(key)
    }


def _unsupported(what: str) -> TokenmillError:
    return TokenmillError(f'{what} has no equal in the "1.0" layout; give the file that this one was converted from')


def _parse_steps(step: Json | None) -> list[Step]:
    if step is None or step["type"] == "Sequence":
        return [
            inner for key in steps.CHAIN_KEYS for member in (step or {}).get(key, ()) for inner in _parse_steps(member)
        ]
    if isinstance(regex := step.get("pattern", {}).get("Regex"), dict):
        if regex.get("syntax") != "oniguruma" and _ENGINE_SPECIFIC.search(regex["pattern"]):
            raise _unsupported(f"the fancy-regex pattern {regex['pattern']!r}")
        step = {**step, "pattern": {"Regex": regex["pattern"]}}
    return [steps.parse_step(_DEFAULTS.get(step["type"], {}) | step)]


def _add_metaspace(pieces: Json, splitters: list[Step]) -> list[Step]:
    mark, prepend = pieces.get("replacement", SPACE), pieces.get("prepend", "always")
    splits = splitters[:1] == [Split(mark, "MergedWithNext")]
    splitters = [Metaspace(mark, prepend, splits), *splitters[splits:]]
    if pieces.get("whitespace_match", "only_space") == "only_space":
        return splitters
    if not splits or prepend != "always":
        raise _unsupported('a Metaspace with whitespace_match "any_unicode" that does not mark and split every word')
    return [Other("WhitespaceSplit"), *splitters]


def _add_byte_level(splitters: list[Step], *, prefix_space: bool) -> list[Step]:
    use_regex = splitters[-1:] == [Split(Regex(GPT2))]
    others = splitters[:-1] if use_regex else splitters
    if prefix_space and others:
        raise _unsupported("a PrefixSpace before other pre-tokenizers than GPT-2's")
    return [*others, ByteLevel(add_prefix_space=prefix_space, use_regex=use_regex)]


def _parse_template(raw: Json) -> Template:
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
