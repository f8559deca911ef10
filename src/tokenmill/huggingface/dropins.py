"""Stand-ins for the training methods of transformers and tokenizers: change one line, keep the rest of the script."""

import copy
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tokenmill import progress
from tokenmill.counts.sources import as_source
from tokenmill.errors import TokenmillError, UsageError, require_integer
from tokenmill.huggingface.trainers import AFFIXES, recipe_options, settings_from, settings_of, with_settings
from tokenmill.models.recipe import BYTE_TOKENS, Recipe
from tokenmill.spec import library
from tokenmill.spec.base import Base, unknown_token, with_added_tokens
from tokenmill.spec.patterns import flatten
from tokenmill.tokenizer.assemble import recipe_for, renamed, reserved_tokens
from tokenmill.tokenizer.bases import load_base, special_tokens, with_specials
from tokenmill.tokenizer.folder import full_spec
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.tokenizer.making import TrainingOptions, make
from tokenmill.tokenizer.tokenizer import Tokenizer, base_of
from tokenmill.types import Json

_OWN_OPTIONS = ("split", "threads", "memory", "work_dir", "max_words", "quiet")


def train_new_from_iterator(
    old: Any,
    text_iterator: Any,
    vocab_size: int,
    length: int | None = None,
    new_special_tokens: Iterable[Any] | None = None,
    special_tokens_map: Mapping[str, str] | None = None,
    *,
    split: str | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    max_words: int | None = None,
    quiet: bool = False,
    **kwargs: Any,
) -> Any:
    """As `old.train_new_from_iterator(...)`: a new `PreTrainedTokenizerFast` with the pipeline of `old`.

    `text_iterator` yields texts or batches of them, or is a `Corpus` or `Counts`. `kwargs` are the options of the
    library's trainer for this model. `split` defaults to "auto", and the other named keywords are those of `train`.
    """
    loader = _transformers_class()
    _check_length(length)
    plan = TrainingOptions.of(split, max_words, work_dir, threads, memory)
    with progress.quietly(quiet or kwargs.get("show_progress") is False):
        base = load_base(old)
        if special_tokens_map:
            base = _with_new_names(base, special_tokens_map)
        base = with_specials(base, special_tokens(() if new_special_tokens is None else new_special_tokens))
        settings = settings_from(kwargs, base.spec["model"], vocab_size, also_known=_OWN_OPTIONS)
        base = _following_model(with_settings(base, settings), base.spec["model"])
        recipe = recipe_for(base, settings["vocab_size"], **recipe_options(settings))
        tokenizer = make(as_source(text_iterator), base, recipe, plan)
    return _as_transformers(tokenizer, loader)


def train_from_iterator(
    tokenizer: Any,
    iterator: Any,
    trainer: Any = None,
    length: int | None = None,
    *,
    split: str | None = None,
    threads: int | None = None,
    memory: int | str | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    max_words: int | None = None,
    quiet: bool = False,
    **unknown: Any,
) -> None:
    """As `tokenizer.train_from_iterator(...)`: trains a `tokenizers.Tokenizer` in place, or fails and leaves it as is.

    `iterator` yields texts or batches of them, or is a `Corpus` or `Counts`. `split` defaults to "pipeline", and the
    other keywords are those of `train`.
    """
    if unknown:
        raise UsageError(
            f"{min(unknown)} is not an option here; give it to the trainer, or use {', '.join(_OWN_OPTIONS)}"
        )
    if isinstance(tokenizer, library.Wrapper):
        if trainer is None:
            raise UsageError(f"a {type(tokenizer).__name__} makes its own trainer; give one from tokenizers.trainers")
        tokenizer = tokenizer._tokenizer
    if not hasattr(tokenizer, "get_added_tokens_decoder") or not hasattr(tokenizer, "pre_tokenizer"):
        raise UsageError(
            f"train_from_iterator takes a tokenizers.Tokenizer, not {type(tokenizer).__name__}; for a transformers "
            "tokenizer, use train_new_from_iterator"
        )
    _check_length(length)
    plan = replace(TrainingOptions.of(split, max_words, work_dir, threads, memory), usual_split="pipeline")
    with _without_custom_components(tokenizer) as custom:
        base = read_tokenizer(tokenizer)
    trainer = tokenizer.model.get_trainer() if trainer is None else trainer
    settings = settings_of(trainer, base.spec["model"]["type"])
    with progress.quietly(quiet or not settings["show_progress"]):
        options = recipe_options(settings)
        source = as_source(iterator)
        base, reserved = _reserve(base, settings)
        live = tokenizer if {"normalizer", "pre_tokenizer"} & custom.keys() else None
        trained = make(source, base, Recipe(settings["vocab_size"], reserved, **options), plan, live=live)
    state = library.load(full_spec(base_of(trained))).__getstate__()
    as_text = tokenizer.encode_special_tokens
    with _without_custom_components(tokenizer):
        tokenizer.__setstate__(state)  # The only way to renumber its added tokens.
    tokenizer.encode_special_tokens = as_text


def _check_length(length: object) -> None:
    """Upstream sizes its progress bar with this. tokenmill's counts bytes."""
    if length is not None:
        require_integer("length", length, minimum=0)


def _transformers_class() -> Any:
    try:
        from transformers import PreTrainedTokenizerFast
    except ImportError as error:
        raise TokenmillError("this needs transformers; run: pip install 'tokenmill[transformers]'") from error
    return PreTrainedTokenizerFast


def _as_transformers(tokenizer: Tokenizer, loader: Any) -> Any:
    """Goes through the saved folder, so that the result is what a later `from_pretrained` gives."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(folder)
        loaded = loader.from_pretrained(folder)
    loaded.name_or_path = loaded.init_kwargs["name_or_path"] = ""
    return loaded


def _following_model(base: Base, old: Json) -> Base:
    """`base` with a decoder and a configuration that know of any new affix or unknown token of its model."""
    model, decoder = base.spec["model"], copy.deepcopy(base.spec["decoder"])
    for step in flatten(decoder):
        for field, affix in zip(("prefix", "suffix"), AFFIXES, strict=True):
            if field in step and model.get(affix) and model[affix] != old.get(affix):
                step[field] = model[affix]
    base = replace(base, spec={**base.spec, "decoder": decoder})
    if (unknown := unknown_token(model)) == unknown_token(old):
        return base
    return with_specials(replace(base, config={**base.config, "unk_token": unknown}), special_tokens([unknown]))


def _with_new_names(base: Base, mapping: object) -> Base:
    """A new name that comes as an `AddedToken` brings its own flags."""
    if not isinstance(mapping, Mapping):
        raise UsageError(f"special_tokens_map must map old spellings to new ones, not be {mapping!r:.80}")
    known = [token for token in reserved_tokens(base) if token not in BYTE_TOKENS]
    if strangers := [old for old in mapping if str(old) not in known]:
        listed = ", ".join(known[:8]) + ", ..." * (len(known) > 8)
        raise UsageError(
            f"special_tokens_map renames {strangers[0]!r}, which is not an added token; those are {listed}"
        )
    entries = dict(zip(mapping, special_tokens(list(mapping.values())), strict=True))
    base = renamed(base, {str(old): entry["content"] for old, entry in entries.items()})
    flagged = [entry for old, entry in entries.items() if not isinstance(mapping[old], str)]
    return replace(base, spec=with_added_tokens(base.spec, base.spec["added_tokens"] + flagged))


def _reserve(base: Base, settings: Json) -> tuple[Base, tuple[str, ...]]:
    """`base` as the trainer leaves it, and its first ids: the trainer's, then those that the library would lose."""
    specials = [{**token, "special": True} for token in settings["special_tokens"] if token["content"]]
    spec = with_added_tokens(base.spec, base.spec["added_tokens"] + specials)
    if spec["model"]["type"] == "Unigram" and len(spec["model"]["vocab"]) == 1:
        # A blank Unigram model comes with an unknown token that nobody asked for.
        listed = unknown_token(spec["model"]) in [token["content"] for token in spec["added_tokens"]]
        spec["model"] = {**spec["model"], "unk_id": spec["model"]["unk_id"] if listed else None}
    base = with_settings(replace(base, spec=spec), settings)
    asked = [token["content"] for token in specials]
    if settings.get("unk_token") not in (None, *asked):
        asked.insert(0, settings["unk_token"])
    if needed := [token for token in reserved_tokens(base) if token not in asked]:
        named = ", ".join(needed[:4]) + ", ..." * (len(needed) > 4)
        progress.note(f"keeping {len(needed):,} more tokens that this tokenizer relies on: {named}")
    return base, tuple(dict.fromkeys(asked + needed))


@contextmanager
def _without_custom_components(tokenizer: Any) -> Iterator[Json]:
    """Takes off, for the time of the block, the components written in Python, which cannot be saved."""
    custom = {}
    for stage in ("normalizer", "pre_tokenizer", "decoder"):
        try:
            getattr(tokenizer, stage).__getstate__()
        except Exception:
            custom[stage] = getattr(tokenizer, stage)
            setattr(tokenizer, stage, None)
    try:
        yield custom
    finally:
        for stage, component in custom.items():
            setattr(tokenizer, stage, component)
