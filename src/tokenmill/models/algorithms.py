"""What every model implements, the options of a training, and the look-up of a model's code.

A small model is one module. A large one is a package with `encode.py` and `train.py`. Each is imported when needed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from tokenmill.errors import UsageError, require_integer
from tokenmill.jit.calls import Call
from tokenmill.spec.models import Model
from tokenmill.text.strings import NewWords, Strings
from tokenmill.types import Array, Ids, Int64s

if TYPE_CHECKING:
    from tokenmill.pretokenize.pipeline import Pipeline

MAX_VOCABULARY = (1 << 21) - 1  # Two ids and a rank share one 64-bit number.

Decomposer = Callable[[str], list[int]]


@dataclass(frozen=True)
class Parity:
    """What parity-aware BPE needs to know of the languages, whose words come one after another."""

    ratios: tuple[float, ...]  # The compression to aim at in each, relative to the others.
    after: int = 0  # Ordinary merges that come first.
    words: tuple[int, ...] = ()  # The number of words of each.


@dataclass(frozen=True)
class Recipe:
    """The options of one training. Tokens and lengths are in the characters of the pipeline's words."""

    vocab_size: int
    reserved: tuple[str, ...] = ()  # The first ids, in order: added tokens, then byte tokens. Never learned again.
    initial_alphabet: str = ""
    limit_alphabet: int | None = None
    min_frequency: int = 0
    max_token_length: int | None = None  # Inclusive, without affixes.
    end_of_word_suffix: str | None = None  # For WordPiece, whose model has no field for it.
    max_cells: int = (1 << 31) - 1  # The characters that BPE can take: it numbers them in 32 bits.

    # BPE only.
    parity: Parity | None = None
    characters_compete: bool = False  # With merges, for ids. It needs byte fallback.
    words_per_token: int | None = None  # The limit for superwords, in a byte-level vocabulary.

    # Unigram only.
    shrinking_factor: float = 0.75
    n_sub_iterations: int = 2
    seed_size: int = 1_000_000

    def __post_init__(self) -> None:
        require_integer("n_sub_iterations", self.n_sub_iterations)
        require_integer("seed_size", self.seed_size)
        if not 0 < (self.shrinking_factor or 0) < 1:
            raise UsageError(f"shrinking_factor must lie between 0 and 1, not {self.shrinking_factor}")

    @classmethod
    def of(cls, vocab_size: int, min_frequency: object, max_token_length: object) -> "Recipe":
        """Checks the limits that a user gave."""
        longest = None if max_token_length is None else require_integer("max_token_length", max_token_length)
        rarest = require_integer("min_frequency", min_frequency, minimum=0)
        return cls(vocab_size, min_frequency=rarest, max_token_length=longest)


class BoundEncoder(NamedTuple):
    """A kernel's call on some `NewWords`. It returns False if a word has an error or loses a character."""

    call: Call
    ids: Ids
    ends: Int64s  # The offsets of each word's ids.


class WordEncoder:
    """Gives the ids of the `tokenizers` library, for distinct words."""

    fallback_ids: list[int]  # Of a model that merges: the unknown and byte tokens, which stand in for missing ones.

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        """All ids, and the offsets of each word's. Thread-safe."""
        raise NotImplementedError

    def bind(self, words: NewWords, longest: int) -> BoundEncoder:
        """Readies one thread's call for whatever the buffer `words` will hold, in words of up to `longest` bytes."""
        raise NotImplementedError

    def for_compact(self, pipeline: "Pipeline") -> "WordEncoder | None":
        """An encoder of words as `pipeline` has split them, before its byte map, if this model has one."""
        return None

    def add_cuts(self, pipeline: "Pipeline") -> None:
        """Has `pipeline` split words further, wherever that cannot change this model's ids."""


class Trainer(Protocol):
    """A module that learns a vocabulary. Words are distinct and not empty."""

    MAX_WORDS: dict[str, int]  # The default of `--max-words` under each `--split` that has one.
    BYTES_PER_TOKEN: int  # To check a finished vocabulary.

    def estimate_memory(self, words: int, size: int, recipe: Recipe) -> int:
        """The peak, in bytes, for so many words of `size` bytes in all."""

    def train(self, model: Model, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Model:
        """A new vocabulary under the options of `model`."""


class Extender(Protocol):
    """A module that grows a vocabulary. Only subword models have one."""

    def extend(self, model: Model, words: Strings, counts: Int64s, recipe: Recipe, threads: int) -> Model:
        """The vocabulary of `model`, grown to the recipe's size."""

    def build_decomposer(self, old: Model, new: Model) -> Decomposer:
        """Builds a function that gives, for a token of `new`, the ids of `old` that stand for the same text."""


class Pruner(Protocol):
    """A module that shrinks a vocabulary. Only subword models have one."""

    def prune(self, model: Model, words: Strings, counts: Int64s, fixed: Array, size: int, threads: int) -> Int64s:
        """The `size` ids to keep, in order; fewer if no more can be reached. `fixed` marks the ids that must stay."""


def build_word_encoder(model: Model, hidden: frozenset[int]) -> WordEncoder:
    """The `hidden` ids never arise from text, except as the unknown token."""
    return cast(WordEncoder, get_encoder_class(model)(model, hidden))


def get_encoder_class(model: Model) -> Any:
    return getattr(_import_model(model, "encode"), f"{type(model).__name__}Encoder")


def get_trainer(model: Model) -> Trainer:
    return cast(Trainer, _import_model(model, "train"))


def get_extender(model: Model) -> Extender:
    return cast(Extender, _import_model(model, "train"))


def get_pruner(model: Model) -> Pruner:
    return cast(Pruner, _import_model(model, "train"))


def _import_model(model: Model, name: str) -> Any:
    module = import_module(f"tokenmill.models.{model.name.lower()}")
    return import_module(f"{module.__name__}.{name}") if hasattr(module, "__path__") else module
