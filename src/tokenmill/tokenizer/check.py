"""The check that every new tokenizer passes before anyone sees it, and what an exported one is checked with."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import release_freed_memory
from tokenmill.spec import library
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Model, number_tokens
from tokenmill.spec.steps import Regex, Replace, Split, Step
from tokenmill.tokenizer.tokenizer import Tokenizer

SAMPLE_TEXTS = 32
SAMPLE_CHARACTERS = 400  # Of each text: the library is slow on long text that the pipeline does not split.

# Beside the corpus, which may have none of this, or may have come as counts.
PROBES = (
    "The quick brown fox can't jump 1,234.5 metres.",
    "def f(x):\n    if x:\n\t\treturn  [x] * 2  # ok\r\n\n",
    " naïve café, Привет, 中文, مرحبا 😀 ",
)

_BYTE_OF = {token: bytes([byte]) for byte, token in enumerate(BYTE_TOKENS)}

WRITER = "tokenmill"  # Marks an exported file as one that `overwrite` may replace.
MIXED_TEXTS = 2000


def check(made: Definition, sample: list[str]) -> None:
    """Fails unless all ids exist, and the sample encodes as in the library and loses only what the pipeline drops."""
    texts = [text[:SAMPLE_CHARACTERS] for text in sample[:: len(sample) // SAMPLE_TEXTS + 1]] + list(PROBES)
    release_freed_memory()  # This is often the peak of a job.
    with progress.phase("checking the tokenizer"), progress.quietly(True):
        reference = made.spec.in_library()
        fault = next(_find_wrong_ids(made, reference), None) or next(
            _find_wrong_encodings(made, reference, texts), None
        )
    del reference
    release_freed_memory()
    if fault:
        raise TokenmillError(f"the new tokenizer failed its own check: {fault}; please report this fault in tokenmill")


def _encode_in_library(reference: Any, texts: list[str]) -> dict[str, list[int]]:
    """The library's ids for each text, but for those that it refuses because its model has no unknown token."""
    encodings = {}
    for text in texts:
        try:
            encodings[text] = reference.encode(text, add_special_tokens=False).ids
        except Exception as error:
            if "unk" not in str(error).lower():
                raise
    return encodings


def _find_wrong_ids(made: Definition, reference: Any) -> Iterator[str]:
    added = [(token.content, token.id) for token in made.spec.added_tokens]
    for token, index in [*added, *made.spec.referenced_tokens()]:
        if reference.token_to_id(token) not in (index, None) or reference.id_to_token(index) is None:
            yield f"{token!r} is said to have the id {index}, but has {reference.token_to_id(token)}"
    ids = made.spec.ids
    if len(set(ids.values())) != len(ids):
        yield "two tokens share an id"


def _find_wrong_encodings(made: Definition, reference: Any, texts: list[str]) -> Iterator[str]:
    spec = made.spec
    expected = _encode_in_library(reference, texts)
    actual = Tokenizer(made).encode_batch(expected, parse_special=True)
    # With byte tokens alone, the ids of a text are the bytes that the pipeline hands to the model.
    pipeline = replace(spec.text_steps(), model=Bpe(vocab=number_tokens(BYTE_TOKENS), byte_fallback=True)).in_library()
    textless = {*spec.added, spec.model.unk_token}
    textless_ids = {reference.token_to_id(token) for token in textless if token}
    for (text, ids), ours in zip(expected.items(), actual, strict=True):
        if ours.tolist() != ids:
            yield f"tokenmill and tokenizers {library.VERSION} encode {text[:60]!r} differently"
        elif textless_ids.isdisjoint(ids) and "<0x" not in text:
            words = bytes(pipeline.encode(text, add_special_tokens=False).ids).decode()
            if not _round_trips(spec.model, reference, ids, words):
                yield f"{text[:60]!r} does not come back from its ids"


def _round_trips(model: Model, reference: Any, ids: list[int], words: str) -> bool:
    """Whether `ids` spell `words`. The decoder is the base's own, so they then round-trip as far as they did there."""
    prefix, suffix = model.affixes
    ignored = set(prefix + suffix)
    if not model.byte_fallback and not model.unk_token:  # Such a model drops what it lacks, or refuses it.
        known = model.ids
        forms = {(before, after) for before in ("", prefix) for after in ("", suffix)}
        ignored |= {c for c in set(words) for before, after in forms if before + c + after not in known}
    tokens = map(reference.id_to_token, ids)
    decoded = b"".join(_BYTE_OF.get(token) or token.encode() for token in tokens).decode(errors="replace")
    deletions = dict.fromkeys(map(ord, ignored))
    return decoded.translate(deletions) == words.translate(deletions)


class UnsupportedByFormat(TokenmillError):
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


def make_trial_texts(tokens: Sequence[str]) -> list[str]:
    """Each token alone, seeded mixtures of tokens, and runs of whitespace.

    Both formats join any two neighbours that spell a token, where tokenizer.json joins only the listed pairs. A pair
    that differs in some text differs in the token's own text too, so the first part finds every such case.
    """
    rng = random.Random(0)
    pool = [*tokens, *[" ", "\n", ".", "0"] * (len(tokens) // 16 + 1)]
    mixtures = ["".join(rng.choices(pool, k=rng.randint(2, 12))) for _ in range(MIXED_TEXTS)]
    runs = [f"a{lead}{blank * length}b " for lead in ("", "\n") for blank in " \t\n" for length in range(1, 40)]
    return [*PROBES, *tokens, *mixtures, *runs]
