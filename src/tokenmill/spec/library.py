"""The one door to the `tokenizers` library: the reference for exactness, and the way to run unknown pipelines."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
import tokenizers

from tokenmill.errors import TextError, TokenmillError
from tokenmill.types import Json

VERSION: str = tokenizers.__version__

_QUOTED_CHARACTERS = 60
# A place in the JSON that the library was handed, which is not the user's file.
_PLACE = re.compile(r" at line \d+ column \d+$")


def is_failure(error: BaseException) -> bool:
    """Whether a call of the library failed, unlike at Ctrl-C. A panic is no `Exception`, and cannot be imported."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


@contextmanager
def explaining_panics(step: str) -> Iterator[None]:
    """For a `step` that runs on text. What a component written in Python raises passes as it is."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or not is_failure(error):
            raise
        way_out = "if a Replace pattern can match the empty string, change it so that it cannot"
        if "retry-limit" in str(error):
            way_out = "the pattern backtracks too much on this text, so write it without one repeat inside another"
        raise TextError(f"the tokenizers library crashed in {step} ({error}); {way_out}") from error


def quoted(pattern: str) -> str:
    """Its start, as tokenizer.json spells it, so that a search of that file finds it."""
    return orjson.dumps(pattern[:_QUOTED_CHARACTERS]).decode() + "…" * (len(pattern) > _QUOTED_CHARACTERS)


def load(spec: Json) -> Any:
    """The `tokenizers.Tokenizer` that a tokenizer.json describes."""
    try:
        return tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
    except Exception as error:
        cause = next(_bad_patterns([spec.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")]), None)
        cause = cause or _PLACE.sub("", str(error))
        raise TokenmillError(f"the tokenizers library cannot load this tokenizer: {cause}") from error


def _bad_patterns(part: Any) -> Iterator[str]:
    """What is wrong with each regex, at any depth, that the library refuses."""
    match part:
        case {"Regex": str(pattern)}:
            try:
                tokenizers.Regex(pattern)
            except Exception as error:
                yield f"the pattern {quoted(pattern)} is invalid ({error}); mend it"
        case dict() | list():
            for member in part.values() if isinstance(part, dict) else part:
                yield from _bad_patterns(member)


def describe(tokenizer: Any) -> Json:
    """The tokenizer.json of a `tokenizers.Tokenizer`."""
    try:
        spec: Json = orjson.loads(tokenizer.to_str())
    except Exception as error:
        raise TokenmillError(
            f"this tokenizer cannot be saved ({error}); only tokenmill.train_from_iterator takes custom components"
        ) from error
    return spec


def new_trainer(model_type: str, options: Json) -> Any:
    """The library's trainer for a type of model, which checks `options` and fills in its defaults."""
    return getattr(tokenizers.trainers, f"{'Bpe' if model_type == 'BPE' else model_type}Trainer")(**options)


Wrapper = tokenizers.implementations.BaseTokenizer  # Of `ByteLevelBPETokenizer` and its kin.
NormalizedString = tokenizers.NormalizedString
PreTokenizedString = tokenizers.PreTokenizedString


def components(stages: Json) -> Any:
    """A tokenizer with no vocabulary, and the given "normalizer" or "pre_tokenizer"."""
    return load({"model": {"type": "BPE", "vocab": {}, "merges": []}, **stages})
