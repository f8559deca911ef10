"""A tokenizer as plain data, and what can be read off it."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenmill.spec.patterns import flatten
from tokenmill.types import Json

COMPONENTS = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class Base:
    """Everything that a tokenizer's folder holds. Its parts are shared, and never changed in place."""

    spec: Json  # tokenizer.json in canonical form, with no truncation, padding or dropout.
    config: Json = field(default_factory=dict)  # tokenizer_config.json, with the chat templates inside.
    unapplied: Json = field(default_factory=dict)  # Truncation, padding and dropout: saved again, but never used.
    history: Json = field(default_factory=dict)  # How tokenmill made it.
    new_tokens: list[Json] = field(default_factory=list)  # What `extend` added.


def added_token(content: str, **flags: bool) -> Json:
    """An entry of `added_tokens`, still without its id. It is special unless `flags` say otherwise."""
    return {"content": content, **dict.fromkeys(FLAGS, False), "special": True, **flags}


def model_ids(model: Json) -> dict[str, int]:
    """The id of each token of the model. Of a repeated Unigram piece the last counts, as in the library."""
    if model["type"] == "Unigram":
        return {piece: index for index, (piece, _) in enumerate(model["vocab"])}
    ids: dict[str, int] = model["vocab"]
    return ids


def token_ids(spec: Json) -> dict[str, int]:
    """The id of each token, the added ones included."""
    return model_ids(spec["model"]) | {token["content"]: token["id"] for token in spec["added_tokens"]}


def id_count(spec: Json) -> int:
    """The highest id plus one: the rows that an embedding needs."""
    vocab = spec["model"]["vocab"]
    in_model = len(vocab) if isinstance(vocab, list) else max(vocab.values(), default=-1) + 1
    return max([in_model, *(token["id"] + 1 for token in spec["added_tokens"])])


def unknown_token(model: Json) -> str | None:
    token: str | None = model.get("unk_token")
    return token if model.get("unk_id") is None else model["vocab"][model["unk_id"]][0]


def unknown_ids(model: Json) -> list[int]:
    """The id of the unknown token, if there is one."""
    ids = model_ids(model)
    return [ids[token] for token in [unknown_token(model)] if token in ids]


def is_byte_level(spec: Json) -> bool:
    return any(step["type"] == "ByteLevel" for step in flatten(spec["normalizer"]) + flatten(spec["pre_tokenizer"]))


def with_added_tokens(spec: Json, tokens: list[Json]) -> Json:
    """`spec` with just these added tokens, numbered as the library does: by the model, else in turn after it."""
    known = model_ids(spec["model"])
    next_id = len(spec["model"]["vocab"])
    numbered = []
    for content, token in {token["content"]: token for token in tokens if token["content"]}.items():
        numbered.append({"id": known.get(content, next_id), "content": content, **{key: token[key] for key in FLAGS}})
        next_id += content not in known
    return {**spec, "added_tokens": sorted(numbered, key=lambda token: token["id"])}


def referenced_tokens(base: Base) -> Iterator[tuple[str, int]]:
    """The tokens that the post-processor and the padding put in, each with the id that they give it."""
    for step in flatten(base.spec["post_processor"]):
        for entry in step.get("special_tokens", {}).values():
            yield from zip(entry["tokens"], entry["ids"], strict=False)
        yield from ((step[role][0], step[role][1]) for role in ("cls", "sep") if role in step)
    if padding := base.unapplied.get("padding"):
        yield padding["pad_token"], padding["pad_id"]
