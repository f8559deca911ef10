"""What the exporters share: their result, their way to refuse, and the text that they are tried on."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenmill.errors import TokenmillError
from tokenmill.spec.steps import Regex, Replace, Split, Step
from tokenmill.tokenizer.check import PROBES

WRITER = "tokenmill"  # Marks an exported file as one that `overwrite` may replace.
MIXED_TEXTS = 2000


class Inexpressible(TokenmillError):
    """The format has no way to say what this tokenizer does."""


@dataclass(frozen=True)
class Conversion:
    """A tokenizer in another format, loaded in that format's own library."""

    files: dict[str, bytes]  # By suffix.
    encode: Callable[[str], list[int]]
    texts: list[str]  # On which it must agree with the original.
    differences: list[str]  # Where it is known not to.
    is_tie: Callable[[list[int], list[int]], bool] = lambda ours, theirs: False
    checker: str = ""  # What `encode` is, if not the library of the format's name.
    remark: str = ""  # What users might expect of the format, and do not get.


def describe_step(step: Step) -> str:
    if not isinstance(step, Replace | Split):
        return step.name
    pattern = step.pattern.text if isinstance(step.pattern, Regex) else step.pattern
    return f"{step.name} on {pattern[:40]!r}{'...' * (len(pattern) > 40)}"


def trial_texts(tokens: Sequence[str]) -> list[str]:
    """Each token alone, seeded mixtures of tokens, and runs of whitespace.

    Both formats join any two neighbours that spell a token, where tokenizer.json joins only the listed pairs. A pair
    that differs in some text differs in the token's own text too, so the first part finds every such case.
    """
    rng = random.Random(0)
    pool = [*tokens, *[" ", "\n", ".", "0"] * (len(tokens) // 16 + 1)]
    mixtures = ["".join(rng.choices(pool, k=rng.randint(2, 12))) for _ in range(MIXED_TEXTS)]
    runs = [f"a{lead}{blank * length}b " for lead in ("", "\n") for blank in " \t\n" for length in range(1, 40)]
    return [*PROBES, *tokens, *mixtures, *runs]
