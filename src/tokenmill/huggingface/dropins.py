"""Drop-in replacements for the training methods of transformers and tokenizers: a script changes by one line."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import orjson

from tokenmill import progress
from tokenmill.counts.counts import as_sources
from tokenmill.errors import TokenmillError, UsageError, require_integer
from tokenmill.execution.resources import RunOptions
from tokenmill.models.algorithms import MAX_VOCABULARY, Recipe
from tokenmill.spec import library
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import BYTE_TOKENS, Model
from tokenmill.spec.spec import AddedToken
from tokenmill.spec.steps import Other, Step, map_steps
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.tokenizer.tokenizer import get_spec
from tokenmill.training.base import complete_recipe, load_base, parse_special_tokens
from tokenmill.training.train import TrainingOptions, train_tokenizer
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
    library.require_0x("train_new_from_iterator, unlike tokenmill.train,")
    try:
        from transformers import PreTrainedTokenizerFast
    except ImportError as error:
        raise TokenmillError("this needs transformers; run: pip install 'tokenmill[transformers]'") from error
    require_integer("length", 0 if length is None else length, minimum=0)  # Unused: progress is shown in bytes.
    options = TrainingOptions.of(RunOptions.of(threads, memory, None, work_dir), split, max_words)
    with progress.quietly(quiet or kwargs.get("show_progress") is False):
        base = load_base(old)
        if special_tokens_map:
            base = _rename_tokens(base, special_tokens_map)
        base = base.with_specials(parse_special_tokens(() if new_special_tokens is None else new_special_tokens))
        settings = _parse_trainer_settings(kwargs, base.spec.model, vocab_size, also_known=_OWN_OPTIONS)
        base = _follow_model(_apply_settings(base, settings), base.spec.model)
        recipe = complete_recipe(base, _build_recipe(settings))
        tokenizer = train_tokenizer(as_sources(text_iterator), base, recipe, options)
    with tempfile.TemporaryDirectory() as folder:  # So that the result is what a later `from_pretrained` gives.
        tokenizer.save(folder)
        loaded = PreTrainedTokenizerFast.from_pretrained(folder)
    loaded.name_or_path = loaded.init_kwargs["name_or_path"] = ""
    return loaded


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
    library.require_0x("train_from_iterator, unlike tokenmill.train,")
    if unknown:
        raise UsageError(
            f"{min(unknown)} is not an option here; give it to the trainer, or use {', '.join(_OWN_OPTIONS)}"
        )
    if library.is_wrapper(tokenizer):
        if trainer is None:
            raise UsageError(f"a {type(tokenizer).__name__} makes its own trainer; give one from tokenizers.trainers")
        tokenizer = tokenizer._tokenizer
    if not hasattr(tokenizer, "get_added_tokens_decoder") or not hasattr(tokenizer, "pre_tokenizer"):
        raise UsageError(
            f"train_from_iterator takes a tokenizers.Tokenizer, not {type(tokenizer).__name__}; for a transformers "
            "tokenizer, use train_new_from_iterator"
        )
    require_integer("length", 0 if length is None else length, minimum=0)  # Unused: progress is shown in bytes.
    options = TrainingOptions.of(RunOptions.of(threads, memory, None, work_dir), split, max_words)
    with _without_custom_components(tokenizer) as custom:
        base = read_tokenizer(tokenizer)
    trainer = tokenizer.model.get_trainer() if trainer is None else trainer
    settings = _read_trainer_settings(trainer, base.spec.model.name)
    with progress.quietly(quiet or not settings["show_progress"]):
        recipe, source = _build_recipe(settings), as_sources(iterator)
        affixes = base.spec.model.affixes
        base, reserved = _reserve(base, settings)
        for name, old, new in zip(AFFIXES, affixes, base.spec.model.affixes, strict=True):
            if old and not new:
                progress.note(f"the model loses its {name} {old!r}, as in tokenizers; give the trainer one to keep it")
        live = tokenizer if {"normalizer", "pre_tokenizer"} & custom.keys() else None
        options = replace(options, usual_split="pipeline", live=live)
        trained = train_tokenizer(source, base, replace(recipe, reserved=reserved), options)
    state = library.load(get_spec(trained).to_json()).__getstate__()
    as_text = tokenizer.encode_special_tokens
    with _without_custom_components(tokenizer):
        tokenizer.__setstate__(state)  # The only way to renumber its added tokens.
    tokenizer.encode_special_tokens = as_text


def _follow_model(base: Definition, old: Model) -> Definition:
    """`base` with a decoder and a configuration that know of any new affix or unknown token of its model."""
    model, decoder = base.spec.model, base.spec.decoder
    changed = {name: new for name, new in model.affixes._asdict().items() if new and new != getattr(old.affixes, name)}

    def follow(step: Step) -> Step:
        if not isinstance(step, Other):
            return step
        return replace(step, options={key: changed.get(key, value) for key, value in step.options.items()})

    base = replace(base, spec=replace(base.spec, decoder=decoder and map_steps(decoder, follow)))
    if model.unk_token == old.unk_token:
        return base
    base = replace(base, config=base.config | {"unk_token": model.unk_token})
    return base.with_specials(parse_special_tokens([model.unk_token]))


def _rename_tokens(base: Definition, mapping: object) -> Definition:
    """A new name that comes as an `AddedToken` brings its own flags."""
    if not isinstance(mapping, Mapping):
        raise UsageError(f"special_tokens_map must map old tokens to new ones, not be {mapping!r:.80}")
    known = [token for token in base.reserved_tokens() if token not in BYTE_TOKENS]
    if strangers := [old for old in mapping if str(old) not in known]:
        listed = ", ".join(known[:8]) + ", ..." * (len(known) > 8)
        raise UsageError(
            f"special_tokens_map renames {strangers[0]!r}, which is not an added token; those are {listed}"
        )
    entries = dict(zip(mapping, parse_special_tokens(list(mapping.values())), strict=True))
    base = base.renamed({str(old): entry.content for old, entry in entries.items()})
    flagged = [entry for old, entry in entries.items() if not isinstance(mapping[old], str)]
    return replace(base, spec=base.spec.with_added([*base.spec.added_tokens, *flagged]))


def _reserve(base: Definition, settings: Json) -> tuple[Definition, tuple[str, ...]]:
    """`base` as the trainer leaves it, and its first ids: the trainer's, then those that the library would lose."""
    specials = [AddedToken.parse(token | {"special": True}) for token in settings["special_tokens"] if token["content"]]
    spec = base.spec.with_added([*base.spec.added_tokens, *specials])
    if "unk_token" in settings and len(spec.model.vocab) == 1 and spec.model.unk_token not in spec.added:
        spec = replace(spec, model=spec.model.with_unknown(None))  # A blank Unigram has one that nobody asked for.
    base = _apply_settings(replace(base, spec=spec), settings)
    asked = [token.content for token in specials]
    if settings.get("unk_token") not in (None, *asked):
        asked.insert(0, settings["unk_token"])
    if needed := [token for token in base.reserved_tokens() if token not in asked]:
        named = ", ".join(needed[:4]) + ", ..." * (len(needed) > 4)
        progress.note(
            f"keeping {progress.format_count(len(needed), 'more token')} that this tokenizer relies on: {named}"
        )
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


def _read_trainer_settings(trainer: Any, model_type: str) -> Json:
    """All of a trainer's options. Only its pickled state has them all."""
    kind = type(trainer).__name__
    wanted = type(library.new_trainer(model_type, {})).__name__
    if kind != wanted:
        raise UsageError(f"this tokenizer's model is {model_type}, so its trainer must be a {wanted}, not {kind}")
    state = orjson.loads(trainer.__getstate__())[kind]
    settings: Json = state.get("bpe_trainer", state)
    require_integer("vocab_size", settings["vocab_size"], maximum=MAX_VOCABULARY)
    return settings


def _parse_trainer_settings(options: Json, model: Model, vocab_size: int, *, also_known: tuple[str, ...]) -> Json:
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
    return _read_trainer_settings(library.new_trainer(kind, given), kind)


def _build_recipe(settings: Json) -> Recipe:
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


def _apply_settings(base: Definition, settings: Json) -> Definition:
    """`base` with the affixes or the unknown token that the trainer gives its model."""
    model = base.spec.model
    if settings.get("unk_token") not in (None, model.unk_token):
        model = model.with_unknown(settings["unk_token"])
    return replace(base, spec=replace(base.spec, model=model.with_affixes(*map(settings.get, AFFIXES))))
