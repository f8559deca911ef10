"""The one door to the `tokenizers` library: the reference for exactness, and the way to run unknown pipelines."""

import re
from collections.abc import Iterator
from typing import Any

import orjson
import tokenizers

from tokenmill.errors import TextError, TokenmillError
from tokenmill.spec.panics import DAMAGED, explaining_panics
from tokenmill.types import Json

VERSION: str = tokenizers.__version__

_QUOTED_CHARACTERS = 60
# A place in the JSON that the library was handed, which is not the user's file.
_PLACE = re.compile(r" at line \d+ column \d+$")


def quoted(pattern: str) -> str:
    """Its start, as tokenizer.json spells it, so that a search of that file finds it."""
    return orjson.dumps(pattern[:_QUOTED_CHARACTERS]).decode() + "…" * (len(pattern) > _QUOTED_CHARACTERS)


def load(spec: Json, way_out: str = DAMAGED) -> Any:
    """The `tokenizers.Tokenizer` that a tokenizer.json describes. `way_out` is the advice if that panics."""
    try:
        with explaining_panics("loading this tokenizer", way_out):
            return tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
    except TextError as error:
        raise TokenmillError(*error.args) from None  # No text is to blame.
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


def words_of(tokenizer: Any, text: str) -> list[str]:
    """What the normalizer and the pre-tokenizer of a `tokenizers.Tokenizer` make of `text`."""
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)] if tokenizer.pre_tokenizer else [text]


def new_trainer(model_type: str, options: Json) -> Any:
    """The library's trainer for a type of model, which checks `options` and fills in its defaults."""
    return getattr(tokenizers.trainers, f"{'Bpe' if model_type == 'BPE' else model_type}Trainer")(**options)


Wrapper = tokenizers.implementations.BaseTokenizer  # Of `ByteLevelBPETokenizer` and its kin.
NormalizedString = tokenizers.NormalizedString
PreTokenizedString = tokenizers.PreTokenizedString


def components(stages: Json) -> Any:
    """A tokenizer with no vocabulary, and the given "normalizer" or "pre_tokenizer"."""
    return load({"model": {"type": "BPE", "vocab": {}, "merges": []}, **stages})
