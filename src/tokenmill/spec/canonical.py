"""Brings a tokenizer.json of any age into the one form that the rest of tokenmill reads.

The library takes a second to load a large vocabulary, so it sees only the pipeline, and the model is checked here.
"""

from operator import itemgetter
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec import library, parts
from tokenmill.spec.base import COMPONENTS, Base, with_added_tokens
from tokenmill.spec.layout2 import from_layout2
from tokenmill.types import Json

MAX_ID = 2**31 - 1


def read_document(raw: Any, place: object) -> Base:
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
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # How the library meets some damage. It cannot be imported.
            raise
        raise TokenmillError(f"{place}: the tokenizers library cannot load this tokenizer: {error}") from error


def _canonical(raw: Json) -> Base:
    model = _model(raw["model"])
    hollow = {**model, "vocab": {}, "merges": []} if model["type"] == "BPE" else parts.bpe()
    outline = library.describe(library.load({**raw, "model": hollow}))
    unapplied = {"truncation": outline["truncation"], "padding": outline["padding"], "dropout": model.get("dropout")}
    if "dropout" in model:
        model["dropout"] = None
    spec = parts.document(model, **{stage: outline[stage] for stage in COMPONENTS})
    return Base(with_added_tokens(spec, raw.get("added_tokens", [])), unapplied=unapplied)


def _model(raw: Json) -> Json:
    kind = raw.get("type") or _implied_type(raw)
    if kind == "Unigram":
        vocab = [[_text(piece), float(score)] for piece, score in raw["vocab"]]
        if raw.get("unk_id") is not None and raw["unk_id"] not in range(len(vocab)):
            raise ValueError("unk_id lies outside the vocabulary")
        return {
            "type": kind,
            "unk_id": raw.get("unk_id"),
            "vocab": vocab,
            "byte_fallback": bool(raw.get("byte_fallback")),
        }
    if kind == "BPE":
        flags = {key: default if raw.get(key) is None else raw[key] for key, default in parts.BPE_DEFAULTS.items()}
        ids = _in_id_order(raw["vocab"])
        return parts.bpe(**flags, vocab=ids, merges=_merges(raw["merges"], ids, flags["continuing_subword_prefix"]))
    if kind == "WordPiece":
        return {
            "type": kind,
            "unk_token": _text(raw["unk_token"]),
            "continuing_subword_prefix": _text(raw["continuing_subword_prefix"]),
            "max_input_chars_per_word": int(raw["max_input_chars_per_word"]),
            "vocab": _in_id_order(raw["vocab"]),
        }
    if kind == "WordLevel":
        return {"type": kind, "vocab": _in_id_order(raw["vocab"]), "unk_token": _text(raw["unk_token"])}
    raise TokenmillError(f"its model is of type {kind!r}; give a BPE, Unigram, WordPiece or WordLevel tokenizer")


def _implied_type(model: Json) -> str:
    """Old files do not name their model's type."""
    if "merges" in model:
        return "BPE"
    if isinstance(model["vocab"], list):
        return "Unigram"
    return "WordPiece" if "max_input_chars_per_word" in model else "WordLevel"


def _text(token: object) -> str:
    if not isinstance(token, str):
        raise TypeError(f"the token {token!r} is not text")
    return token


def _in_id_order(vocab: dict[str, int]) -> dict[str, int]:
    ids = list(vocab.values())
    if set(map(type, ids)) - {int} or not 0 <= min(ids, default=0) <= max(ids, default=0) <= MAX_ID:
        raise ValueError(f"its ids are not all whole numbers from 0 to {MAX_ID:,}")
    return vocab if ids == sorted(ids) else dict(sorted(vocab.items(), key=itemgetter(1)))


def _merges(merges: list[Any], vocab: dict[str, int], prefix: str | None) -> list[list[str]]:
    if merges and isinstance(merges[0], str):
        merges = [merge.split(" ") for merge in merges if not merge.startswith("#version")]
    skipped = len((prefix or "").encode())
    for left, right in merges:
        joined = left + (right.encode()[skipped:].decode() if skipped else right)
        if left not in vocab or right not in vocab or joined not in vocab:
            raise ValueError(f"the merge of {left!r} and {right!r} needs a token that the vocabulary lacks")
    return merges
