"""Finds the code for a model. Each model's package has the same modules, which are imported only when needed."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

from tokenmill.models.recipe import Recipe
from tokenmill.spec.models import Model
from tokenmill.split.pipeline import Pipeline
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Ids, Int64s

Speller = Callable[[str], list[int]]


class WordEncoder:
    """What `encode.py` defines: the ids of the `tokenizers` library, for distinct words."""

    stand_ins: list[int]  # Of a model that merges: the unknown and byte tokens, which stand in for missing ones.

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        """All ids, and the offsets of each word's. Thread-safe."""
        raise NotImplementedError

    def encode_compact(self, words: Strings, pipeline: Pipeline) -> tuple[Ids, Int64s]:
        """The same for words as `pipeline` has split them, which are not yet spelled as in the vocabulary."""
        return self.encode(pipeline.spell(words))

    def add_cuts(self, pipeline: Pipeline) -> None:
        """Has `pipeline` split words further, wherever that cannot change this model's ids."""


class Trainer(Protocol):
    """What `train.py` defines. Words are distinct and not empty."""

    MAX_WORDS: dict[str, int]  # The default of `--max-words` under each `--split` that has one.
    BYTES_PER_TOKEN: int  # To check a finished vocabulary.

    def memory_needed(self, words: int, size: int, recipe: Recipe) -> int:
        """The peak, in bytes, for so many words of `size` bytes in all."""

    def train(self, model: Model, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Model:
        """A new vocabulary under the options of `model`."""


class Extender(Protocol):
    """What `extend.py` defines, for the models that have pieces."""

    def extend(self, model: Model, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Model:
        """The vocabulary of `model`, grown to the recipe's size."""

    def speller(self, old: Model, new: Model) -> Speller:
        """Gives, for a token of `new`, the ids of `old` that stand for the same text."""


class Pruner(Protocol):
    """What `prune.py` defines, for the models that have pieces."""

    def prune(self, model: Model, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
        """The `size` ids to keep, in order; fewer if no more can be reached. `fixed` marks the ids that must stay."""


def word_encoder(model: Model, hidden: frozenset[int]) -> WordEncoder:
    """The `hidden` ids never arise from text, except as the unknown token."""
    return cast(WordEncoder, encoder_class(model)(model, hidden))


def encoder_class(model: Model) -> Any:
    return getattr(_module(model, "encode"), f"{type(model).__name__}Encoder")


def trainer(model: Model) -> Trainer:
    return cast(Trainer, _module(model, "train"))


def extender(model: Model) -> Extender:
    return cast(Extender, _module(model, "extend"))


def pruner(model: Model) -> Pruner:
    return cast(Pruner, _module(model, "prune"))


def _module(model: Model, name: str) -> Any:
    return import_module(f"tokenmill.models.{model.name.lower()}.{name}")
