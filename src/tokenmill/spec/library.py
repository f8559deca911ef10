"""The one door to the `tokenizers` library: the reference for exactness, and the way to run unknown pipelines."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import orjson
import tokenizers

from tokenmill.errors import TokenmillError
from tokenmill.types import Json

VERSION: str = tokenizers.__version__


def is_failure(error: BaseException) -> bool:
    """Whether a call of the library failed, unlike at Ctrl-C. A panic is no `Exception`, and cannot be imported."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


@contextmanager
def explaining_panics() -> Iterator[None]:
    """For steps that run on text. What a component written in Python raises passes as it is."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception) or not is_failure(error):
            raise
        raise TokenmillError(
            f"the tokenizers library crashed in this tokenizer's normalizer or pre-tokenizer ({error}); "
            "if a Replace pattern can match the empty string, change it so that it cannot"
        ) from error


def load(spec: Json) -> Any:
    """The `tokenizers.Tokenizer` that a tokenizer.json describes."""
    try:
        return tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
    except Exception as error:
        raise TokenmillError(f"the tokenizers library cannot load this tokenizer: {error}") from error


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
