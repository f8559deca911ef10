"""The one door to the `tokenizers` library: the reference for exactness, and the way to run unknown pipelines.

The rest of tokenmill sees the interface of 0.x. With 1.0 installed, `library_v1.py` provides what it can of that, and
all else calls `require_0x`.

A panic of the library becomes an error of one line. Rust prints a panic to the process's standard error before Python
sees the exception, and offers no switch for that. So while a risky call runs, descriptor 2 points at a temporary file.
All that is not the panic is passed on afterwards. Only a pipeline with a known hazard pays for this at each call.
"""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import IO, Any

import orjson
import tokenizers

from tokenmill.errors import TextError, TokenmillError
from tokenmill.jit.forks import delaying_forks
from tokenmill.spec import library_v1
from tokenmill.spec.alignment import Aligned
from tokenmill.spec.defaults import fill_defaults
from tokenmill.spec.steps import Other, Prepend, Regex, Replace, Split, Step
from tokenmill.types import Json

VERSION: str = tokenizers.__version__  # Part of the name of all that is learned from the library and kept.
IS_0X = VERSION.startswith("0.")

_QUOTED_CHARACTERS = 60
# A place in the JSON that the library was handed, which is not the user's file.
_PLACE = re.compile(r" at line \d+ column \d+$")

_STDERR = 2
_PANIC = re.compile(rb"\n?thread '[^\n]*panicked at")
_redirecting = threading.RLock()
_explaining = ContextVar("explaining", default=False)
_STAGES = ("normalizer", "pre_tokenizer", "model", "decoder")
_MAY_BE_EMPTY = re.compile(r"[*?^$|]|\{[0,]|\\[bBAzZGKyY]|\(\)")  # A pattern with none of these takes a character.
_MAY_BACKTRACK = re.compile(r"\)[*+{]|(?:[*+](?!\+)[^|*+]*){3}")  # A repeated group, or three repeats in a row.
# What the regex engine of 1.0 reads differently from Oniguruma, for which a tokenizer.json's patterns are written.
_READ_DIFFERENTLY = re.compile(
    r"\[:\^?[a-z]+:\]|\\[pP]\{\^?(?i:word|graph|print)\}"  # POSIX classes.
    r"|\(\?i?m|\{\d+\}\?|(?<!\\)\[[^\]]*(?:~~|--)"  # (?m), a{2}?, and operators on sets.
    # With case ignored: properties, and letters that fold to several, as ß does to ss.
    r"|\(\?i(?:\).*|:(?:[^()]|\([^()]*\))*?(?:\([^()]*?)?)(?:\\[pP]|(?ai:s[st]|f[fil])|[^\0-\x7f])"
)

_BACKTRACKS = "a pattern backtracks too much on this text, so write it without one repeat inside another"
_EMPTY_MATCH = "if a Replace pattern can match the empty string, change it so that it cannot"
DAMAGED = "save or download the tokenizer again"


def quote_pattern(pattern: str) -> str:
    """Its start, as tokenizer.json spells it, so that a search of that file finds it."""
    return orjson.dumps(pattern[:_QUOTED_CHARACTERS]).decode() + "…" * (len(pattern) > _QUOTED_CHARACTERS)


def require_0x(what: str) -> None:
    if not IS_0X:
        library_v1.refuse(what)


def load(spec: Json, way_out: str = DAMAGED) -> Any:
    """The `tokenizers.Tokenizer` that a tokenizer.json describes. `way_out` is the advice if that panics."""
    if not IS_0X:
        for pattern in filter(_READ_DIFFERENTLY.search, _iter_patterns(spec)):
            require_0x(f"the pattern {quote_pattern(pattern)}, to keep its meaning,")
        return library_v1.Tokenizer(spec)
    try:
        with explaining_panics("loading this tokenizer", way_out):
            return tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
    except TextError as error:
        raise TokenmillError(*error.args) from None  # No text is to blame.
    except Exception as error:
        cause = next(_find_bad_patterns(spec), None) or _PLACE.sub("", str(error))
        raise TokenmillError(f"the tokenizers library cannot load this tokenizer: {cause}") from error


def _find_bad_patterns(spec: Json) -> Iterator[str]:
    """What is wrong with each regex that the library refuses."""
    for pattern in _iter_patterns(spec):
        try:
            tokenizers.Regex(pattern)
        except Exception as error:
            yield f"the pattern {quote_pattern(pattern)} is invalid ({error}); mend it"


def _iter_patterns(spec: Json) -> Iterator[str]:
    parts = [spec.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")]
    for part in parts:  # It grows meanwhile.
        match part:
            case {"Regex": str(pattern)}:
                yield pattern
            case dict() | list():
                parts += part.values() if isinstance(part, dict) else part


def check_and_complete(spec: Json) -> Json:
    """A tokenizer.json that the library loads, with its defaults filled in."""
    if IS_0X:
        return describe(load(spec))
    spec = fill_defaults(spec)
    with explaining_panics("loading this tokenizer", DAMAGED):
        # 1.0 wants the tokens for these two, and the caller may have left the vocabulary out.
        load(spec | {"model": spec["model"] | {"unk_token": None, "byte_fallback": False}}).check()
    return spec


def describe(tokenizer: Any) -> Json:
    """The tokenizer.json of a `tokenizers.Tokenizer`."""
    try:
        spec: Json = orjson.loads(tokenizer.to_str())
    except Exception as error:
        raise TokenmillError(
            f"this tokenizer cannot be saved ({error}); only tokenmill.train_from_iterator takes custom components"
        ) from error
    return spec


def split_words(tokenizer: Any, text: str) -> list[str]:
    """What the normalizer and the pre-tokenizer of a `tokenizers.Tokenizer` make of `text`."""
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    return [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text)] if tokenizer.pre_tokenizer else [text]


def pre_tokenize(pre_tokenizer: Any, text: str) -> list[str]:
    """The words of a long text. In 0.x, `pre_tokenize_str` spends most of its time on offsets in characters."""
    if not IS_0X:
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]
    return pre_tokenize_aligned(pre_tokenizer, new_aligned_string(text))


def new_aligned_string(text: str) -> Any:
    """A `NormalizedString` of 0.x, which remembers where each of its characters came from."""
    return tokenizers.NormalizedString(text) if IS_0X else Aligned.of(text)


def pre_tokenize_aligned(pre_tokenizer: Any, string: Any) -> list[str]:
    if not IS_0X:
        return [word.normalized for word in pre_tokenizer.split(string)]
    pieces = tokenizers.PreTokenizedString(" ")
    pieces.split(lambda _index, _placeholder: [string])
    pre_tokenizer.pre_tokenize(pieces)
    return [word for word, _, _ in pieces.get_splits(offset_referential="normalized", offset_type="byte")]


def new_trainer(model_type: str, options: Json) -> Any:
    """The library's trainer for a type of model, which checks `options` and fills in its defaults."""
    return getattr(tokenizers.trainers, f"{'Bpe' if model_type == 'BPE' else model_type}Trainer")(**options)


def is_wrapper(tokenizer: object) -> bool:
    """Whether it is a `ByteLevelBPETokenizer` of 0.x, or one of its kin."""
    return isinstance(tokenizer, tokenizers.implementations.BaseTokenizer)


def build_components(stages: Json) -> Any:
    """A tokenizer with no vocabulary, and the given "normalizer" or "pre_tokenizer"."""
    return load({"model": {"type": "BPE", "vocab": {}, "merges": []}, **stages})


def may_match_nothing(pattern: str | Regex) -> bool:
    """False only if each match is sure to take a character."""
    return bool(_MAY_BE_EMPTY.search(pattern.text)) if isinstance(pattern, Regex) else not pattern


def find_hazard(step: Step) -> str | None:
    """If the library is known to panic at such a step on some text, what to do about that."""
    match step:
        case Replace(pattern) if may_match_nothing(pattern):
            return _EMPTY_MATCH
        case Replace(Regex(text)) | Split(Regex(text)) if _MAY_BACKTRACK.search(text):
            return _BACKTRACKS
        case Prepend("") | Other("FixedLength", {"length": 0}):
            return f"remove the empty {step.name} step"
        case Other("Strip", {"stop": stop}) if stop:
            return 'its Strip decoder fails on a token that it strips away, so set "stop" to 0'
    return None


class PanicGuard:
    """Stands in for a library tokenizer that may panic, or for one of its stages. Each call explains its panics."""

    def __init__(self, target: Any, way_out: str) -> None:
        vars(self).update(_target=target, _way_out=way_out)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in _STAGES:
            return None if found is None else PanicGuard(found, self._way_out)
        return partial(self._call, found) if callable(found) else found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._target, name, value)

    def _call(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if _explaining.get():
            return method(*arguments, **options)
        with explaining_panics("this tokenizer", self._way_out):
            return method(*arguments, **options)


def is_failure(error: BaseException) -> bool:
    """Whether a call of the library failed, unlike at Ctrl-C."""
    return isinstance(error, Exception) or _is_panic(error)


@contextmanager
def explaining_panics(step: str, way_out: str = _EMPTY_MATCH) -> Iterator[None]:
    """Raises a `TextError` for a panic in `step`. What a component written in Python raises passes as it is.

    It takes some tens of microseconds, and lets one thread in at a time.
    """
    token = _explaining.set(True)
    try:
        with _hiding_panics():
            yield
    except BaseException as error:
        if not _is_panic(error):
            raise
        way_out = _BACKTRACKS if "retry-limit" in str(error) else way_out
        raise TextError(f"the tokenizers library crashed in {step} ({error}); {way_out}") from None
    finally:
        _explaining.reset(token)


def _is_panic(error: BaseException) -> bool:
    """A panic is no `Exception`, and its class cannot be imported."""
    return type(error).__name__ == "PanicException"


@contextmanager
def _hiding_panics() -> Iterator[None]:
    with delaying_forks(), _redirecting, ExitStack() as stack:
        with suppress(OSError):  # With no standard error or no temporary folder, the call must still run.
            stack.callback(os.close, original := os.dup(_STDERR))
            captured = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            stack.callback(_restore_stderr, captured, original)
            os.dup2(captured.fileno(), _STDERR)
        yield


def _restore_stderr(captured: IO[bytes], original: int) -> None:
    """Restores standard error, and writes there what was printed before any panic."""
    os.dup2(original, _STDERR)
    captured.seek(0)
    if printed := _PANIC.split(captured.read(), maxsplit=1)[0]:
        with suppress(OSError):
            os.write(_STDERR, printed)
