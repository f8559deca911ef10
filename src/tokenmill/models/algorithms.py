"""Finds the code for a model. Every algorithm's package has the same two modules, imported only when needed."""

from importlib import import_module
from typing import Protocol, cast

from tokenmill.errors import TokenmillError
from tokenmill.models.recipe import Recipe
from tokenmill.text.strings import Strings
from tokenmill.types import Ids, Int64s, Json

_PACKAGES = {"BPE": "bpe", "Unigram": "unigram", "WordPiece": "wordpiece", "WordLevel": "wordlevel"}


class WordEncoder(Protocol):
    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        """All ids, and the offsets of each word's. Thread-safe."""


class Trainer(Protocol):
    """`model` is the "model" object of a tokenizer.json, and so is the result. Words are distinct and not empty."""

    MAX_WORDS: int

    def memory_needed(self, words: int, size: int, recipe: Recipe) -> int:
        """The peak, in bytes, for so many words of `size` bytes in all."""

    def train(self, model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
        """A new vocabulary under the flags and affixes of `model`."""

    def extend(self, model: Json, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Json:
        """The vocabulary of `model`, grown to the recipe's size."""


def word_encoder(model: Json, hidden: frozenset[int]) -> WordEncoder:
    """The `hidden` ids never arise from text, except as the unknown token."""
    return cast(WordEncoder, import_module(f"{_package(model)}.encode").WordEncoder(model, hidden))


def trainer(model: Json) -> Trainer:
    return cast(Trainer, import_module(f"{_package(model)}.train"))


def _package(model: Json) -> str:
    if model.get("type") not in _PACKAGES:
        raise TokenmillError(f"the model type {model.get('type')!r} is none of {', '.join(_PACKAGES)}")
    return f"tokenmill.models.{_PACKAGES[model['type']]}"
