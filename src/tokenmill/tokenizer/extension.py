"""Before and after extending a vocabulary: keeping the old ids, and spelling the new tokens in old ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from tokenmill.errors import UsageError
from tokenmill.models.recipe import BYTE_TOKENS
from tokenmill.spec import library
from tokenmill.spec.base import Base, id_count, model_ids, unknown_ids
from tokenmill.types import Json

Speller = Callable[[str], list[int]]


def extensible(base: Base) -> Base:
    """`base` with its added tokens inside the model, since the library renumbers those outside a model that grows."""
    model = base.spec["model"]
    if model["type"] == "WordLevel":
        raise UsageError("a WordLevel tokenizer has no pieces to build on; train a new one with --like instead")
    known = model_ids(model)
    outside = {token["content"]: token["id"] for token in base.spec["added_tokens"] if token["content"] not in known}
    if model["type"] == "Unigram":
        lowest = min((score for _, score in model["vocab"]), default=0.0)  # Leaves the unknown token's score as it is.
        vocab = model["vocab"] + [[token, lowest] for token in outside]
    else:
        vocab = model["vocab"] | outside
    return replace(base, spec={**base.spec, "model": {**model, "vocab": vocab}})


def describe_new_tokens(old: Json, new: Json) -> list[Json]:
    """Each token that `new` adds to `old`, with the old ids that stand for the same text."""
    model = new["model"]
    if model["type"] == "Unigram":
        spell = _unigram_speller(old)
    else:
        spell = _bpe_speller(old["model"], model) if model["type"] == "BPE" else _wordpiece_speller(old["model"])
    first = id_count(old)
    added = sorted((index, token) for token, index in model_ids(model).items() if index >= first)
    return [{"id": index, "token": token, "pieces": spell(token)} for index, token in added]


def _bpe_speller(old: Json, new: Json) -> Speller:
    known, skipped = old["vocab"], len(new["continuing_subword_prefix"] or "")
    halves = {left + right[skipped:]: (left, right) for left, right in reversed(new["merges"])}

    @cache
    def spell(token: str) -> list[int]:
        if token in known:
            return [known[token]]
        if token in halves:
            return spell(halves[token][0]) + spell(halves[token][1])
        fallback = [known.get(BYTE_TOKENS[byte]) for byte in token.encode()]
        return fallback if old["byte_fallback"] and None not in fallback else unknown_ids(old)

    return spell


def _wordpiece_speller(old: Json) -> Speller:
    """Longest pieces first, as WordPiece does, but an unknown character does not make the whole token unknown."""
    known, prefix = old["vocab"], old["continuing_subword_prefix"]

    def spell(token: str) -> list[int]:
        lead = prefix if token.startswith(prefix) and token != prefix else ""
        rest = token.removeprefix(lead)
        pieces: list[int] = []
        while rest:
            length = next((n for n in range(len(rest), 0, -1) if lead + rest[:n] in known), 0)
            pieces += [known[lead + rest[:length]]] if length else unknown_ids(old)
            lead, rest = prefix, rest[max(length, 1) :]
        return pieces

    return spell


def _unigram_speller(old: Json) -> Speller:
    reference = library.load(old)
    can_be_unknown = old["model"]["unk_id"] is not None
    known = model_ids(old["model"])

    def spell(token: str) -> list[int]:
        text = token if can_be_unknown else "".join(character for character in token if character in known)
        return [piece.id for piece in reference.model.tokenize(text)]

    return spell
