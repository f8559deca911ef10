"""What a trainer is asked for."""

from dataclasses import dataclass

from tokenmill.errors import UsageError, require_integer

MAX_VOCABULARY = (1 << 21) - 1  # Two ids and a rank share one 64-bit number.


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
