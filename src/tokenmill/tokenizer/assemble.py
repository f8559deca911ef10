"""Puts a newly trained model into its base's pipeline."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.models.recipe import BYTE_TOKENS, Recipe
from tokenmill.spec.base import Base, is_byte_level, referenced_tokens, token_ids, unknown_token, with_added_tokens
from tokenmill.spec.config import renamed_config
from tokenmill.spec.patterns import flatten
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.types import Json


def reserved_tokens(base: Base) -> tuple[str, ...]:
    """The first ids of a retrained tokenizer: added tokens, others that the pipeline needs, then byte tokens."""
    model = base.spec["model"]
    tokens = [token["content"] for token in base.spec["added_tokens"]]
    tokens += [*filter(None, [unknown_token(model)]), *(token for token, _ in referenced_tokens(base))]
    return tuple(dict.fromkeys([*tokens, *BYTE_TOKENS * model.get("byte_fallback", False)]))


def recipe_for(base: Base, vocab_size: int, *, initial_alphabet: str = "", **options: Any) -> Recipe:
    """The recipe that keeps all that `base` relies on. Fails if that alone would not fit."""
    reserved = reserved_tokens(base)
    if is_byte_level(base.spec) and base.spec["model"]["type"] != "WordLevel":
        initial_alphabet = "".join(dict.fromkeys(BYTE_CHARACTERS + initial_alphabet))
        _refuse_byte_lookalikes(base.spec)
        reserved = tuple(dict.fromkeys([*reserved, *_affixed_bytes(base.spec["model"])]))
        if options.get("limit_alphabet") in range(len(BYTE_CHARACTERS)):
            raise UsageError("a byte-level tokenizer would lose text with limit_alphabet below 256; leave that out")
    needed = len({*reserved, *initial_alphabet})
    if needed > vocab_size:
        raise UsageError(
            f"a vocabulary of {vocab_size:,} cannot hold the {needed:,} added and single-character or byte tokens "
            f"that this base needs; raise --vocab-size to at least {needed:,}"
        )
    return Recipe(vocab_size, reserved, initial_alphabet, **options)


def _affixed_bytes(model: Json) -> list[str]:
    """A byte needs a token for each place in a word, whether or not the corpus has it there."""
    prefix, suffix = model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or ""
    forms = [(prefix, ""), ("", suffix), (prefix, suffix)] if model["type"] == "BPE" else [(prefix, "")]
    return [before + byte + after for before, after in forms if before or after for byte in BYTE_CHARACTERS]


def _refuse_byte_lookalikes(spec: Json) -> None:
    for token in spec["added_tokens"]:
        if token["special"] and len(token["content"]) == 1 and token["content"] in BYTE_CHARACTERS:
            raise UsageError(
                f"the special token {token['content']!r} would share its id with a byte of ordinary text; "
                "choose a longer spelling"
            )


def with_model(base: Base, model: Json, history: Json) -> Base:
    """`base` round a new model, with every id that it mentions brought up to date."""
    spec = with_added_tokens({**base.spec, "model": model}, base.spec["added_tokens"])
    return _with_references(Base(spec, base.config, base.unapplied, history), {})


def renamed(base: Base, names: Mapping[str, str]) -> Base:
    """`base` with new spellings for some added tokens. Its vocabulary shrinks to what retraining reads of it."""
    old = [token["content"] for token in base.spec["added_tokens"]]
    reserved = {names.get(token, token): None for token in reserved_tokens(base)}
    model = dict(base.spec["model"])
    unknown = unknown_token(model)
    unknown = unknown and names.get(unknown, unknown)
    if model["type"] == "Unigram":
        model["vocab"] = [[token, 0.0] for token in reserved]
        model["unk_id"] = list(reserved).index(unknown) if unknown else None
    else:
        model |= {"vocab": {token: index for index, token in enumerate(reserved)}, "unk_token": unknown}
        model |= {"merges": []} if "merges" in model else {}
    tokens = [
        {**token, "content": names.get(token["content"], token["content"])} for token in base.spec["added_tokens"]
    ]
    spec = with_added_tokens({**base.spec, "model": model}, tokens)
    return _with_references(replace(base, spec=spec, config=renamed_config(base.config, names, old)), names)


def _with_references(base: Base, names: Mapping[str, str]) -> Base:
    """`base` with the tokens of its post-processor and padding renamed, and given their present ids."""

    def name(token: str) -> str:
        return names.get(token, token)

    # Some published files give an id under a name that their vocabulary lacks. Extending leaves those as they are.
    ids = {name(token): index for token, index in referenced_tokens(base)} | token_ids(base.spec)
    processor = copy.deepcopy(base.spec["post_processor"])
    for step in flatten(processor):
        for role in {"cls", "sep"} & step.keys():
            step[role] = [name(step[role][0]), ids[name(step[role][0])]]
        if step["type"] == "TemplateProcessing":
            for item in step["single"] + step["pair"]:
                if "SpecialToken" in item:
                    item["SpecialToken"]["id"] = name(item["SpecialToken"]["id"])
            spellings = {name(key): list(map(name, entry["tokens"])) for key, entry in step["special_tokens"].items()}
            step["special_tokens"] = {
                key: {"id": key, "ids": [ids[token] for token in tokens], "tokens": tokens}
                for key, tokens in sorted(spellings.items())
            }
    unapplied = dict(base.unapplied)
    if padding := unapplied.get("padding"):
        token = name(padding["pad_token"])
        unapplied["padding"] = {**padding, "pad_id": ids[token], "pad_token": token}
    return replace(base, spec={**base.spec, "post_processor": processor}, unapplied=unapplied)
