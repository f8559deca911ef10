"""Reads a tokenizer.json of any age, and names what is wrong with a damaged one."""

from dataclasses import replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec import library
from tokenmill.spec.layout2 import from_layout2
from tokenmill.spec.models import Bpe, parse_model
from tokenmill.spec.panics import DAMAGED, explaining_panics
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.steps import flatten
from tokenmill.types import Json

_EVERY_LEAD_BYTE = "".join(map(chr, [*range(1, 0x800), *range(0x800, 0xD800, 0x400), *range(0xE000, 0x110000, 0x1000)]))


def read_spec(raw: Any, place: object) -> Spec:
    """The tokenizer in a parsed tokenizer.json. `place` names it in errors."""
    if not isinstance(raw, dict) or not isinstance(raw.get("model"), dict):
        raise TokenmillError(f"{place} is not a tokenizer.json, as it has no model; give that file or its folder")
    version = raw.get("version", "1.0")
    if version not in ("1.0", "2.0"):
        raise TokenmillError(f"{place} has layout {version!r}, and tokenmill reads 1.0 and 2.0; upgrade tokenmill")
    try:
        return _canonical(from_layout2(raw) if version == "2.0" else raw)
    except TokenmillError as error:
        raise TokenmillError(f"{place}: {error}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise TokenmillError(f"{place} is damaged ({cause}); save or download the tokenizer again") from error


def _canonical(raw: Json) -> Spec:
    """The library checks the pipeline and fills in its defaults. It is spared the vocabulary, which it loads slowly."""
    model = parse_model(raw["model"])
    hollow = model.blank((), model.unk_token) if isinstance(model, Bpe) else Bpe()
    outline = Spec.parse(library.describe(library.load({**raw, "model": hollow.to_json()})))
    for step in flatten(outline.normalizer):
        if step.name == "Precompiled":  # The library takes a broken map on trust, and panics when it looks in it.
            with explaining_panics("the Precompiled normalizer", DAMAGED):
                Spec(normalizer=step).in_library().normalizer.normalize_str(_EVERY_LEAD_BYTE)
    return replace(outline, model=model).with_added(map(AddedToken.parse, raw.get("added_tokens", [])))
