"""Reads the options of the `tokenizers` library's trainers, with the meaning that they have there."""

from dataclasses import replace
from typing import Any

import orjson

from tokenmill.errors import UsageError, require_integer
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.spec import library
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Model
from tokenmill.types import Json

AFFIXES = ("continuing_subword_prefix", "end_of_word_suffix")

_MERGING = ("min_frequency", "limit_alphabet", "initial_alphabet", *AFFIXES, "show_progress")
_OPTIONS = {
    "BPE": (*_MERGING, "max_token_length", "progress_format"),
    "WordPiece": _MERGING,
    "Unigram": (
        *("initial_alphabet", "shrinking_factor", "unk_token", "max_piece_length", "n_sub_iterations", "seed_size"),
        "show_progress",
    ),
    "WordLevel": ("min_frequency", "show_progress"),
}


def settings_of(trainer: Any, model_type: str) -> Json:
    """All of a trainer's options. Only its pickled state has them all."""
    kind = type(trainer).__name__
    wanted = type(library.new_trainer(model_type, {})).__name__
    if kind != wanted:
        raise UsageError(f"this tokenizer's model is {model_type}, so its trainer must be a {wanted}, not {kind}")
    state = orjson.loads(trainer.__getstate__())[kind]
    settings: Json = state.get("bpe_trainer", state)
    require_integer("vocab_size", settings["vocab_size"], maximum=MAX_VOCABULARY)
    return settings


def settings_from(options: Json, model: Model, vocab_size: int, *, also_known: tuple[str, ...]) -> Json:
    """The options of the trainer that these keywords ask for. The model's own affixes are the defaults."""
    kind = model.name
    if unknown := [name for name in options if name not in _OPTIONS[kind]]:
        known = ", ".join([*_OPTIONS[kind], *also_known])
        raise UsageError(f"{unknown[0]} is not an option for training a {kind} tokenizer; use one of {known}")
    given = {name: getattr(model, name, None) for name in AFFIXES} | options
    given = {name: value for name, value in given.items() if value is not None}
    given["vocab_size"] = require_integer("vocab_size", vocab_size, maximum=MAX_VOCABULARY)
    for name, value in given.items():
        try:
            library.new_trainer(kind, {name: value})
        except (TypeError, ValueError, OverflowError) as error:
            raise UsageError(f"{name} cannot be {value!r:.80} ({error}); give what its trainer takes") from error
    return settings_of(library.new_trainer(kind, given), kind)


def recipe_of(settings: Json) -> Recipe:
    """The recipe that a trainer's options ask for, still without reserved tokens."""
    same = ("vocab_size", "min_frequency", "limit_alphabet", "shrinking_factor", "n_sub_iterations", "seed_size")
    options = {name: settings[name] for name in same if name in settings}
    if settings.get("max_token_length") is not None:
        # The library's limit is exclusive, and does not apply to pairs of single characters.
        options["max_token_length"] = max(settings["max_token_length"] - 1, 2)
    if "max_piece_length" in settings:
        options["max_token_length"] = require_integer("max_piece_length", settings["max_piece_length"])
    alphabet, suffix = "".join(sorted(settings.get("initial_alphabet", ""))), settings.get("end_of_word_suffix")
    return Recipe(**options, initial_alphabet=alphabet, end_of_word_suffix=suffix)


def with_settings(base: Definition, settings: Json) -> Definition:
    """`base` with the affixes or the unknown token that the trainer gives its model."""
    model = base.spec.model
    if settings.get("unk_token") not in (None, model.unk_token):
        model = model.with_unknown(settings["unk_token"])
    return replace(base, spec=replace(base.spec, model=model.with_affixes(*map(settings.get, AFFIXES))))
