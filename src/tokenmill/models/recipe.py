"""What a trainer is asked for."""

from dataclasses import dataclass

BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))
MAX_VOCABULARY = (1 << 21) - 1  # Two ids and a rank share one 64-bit number.


@dataclass(frozen=True)
class Recipe:
    """The options of one training. Tokens and lengths are in the characters of the pipeline's words."""

    vocab_size: int
    reserved: tuple[str, ...] = ()  # The first ids, in order: added tokens, then byte tokens. Never learned again.
    initial_alphabet: str = ""
    limit_alphabet: int | None = None
    min_frequency: int = 0
    max_token_length: int | None = None  # Inclusive, without affixes.

    # Unigram only.
    shrinking_factor: float = 0.75
    n_sub_iterations: int = 2
    seed_size: int = 1_000_000
