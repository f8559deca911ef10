"""Turns a panic of the `tokenizers` library into an error of one line.

Rust prints a panic to the process's standard error before Python sees the exception, and offers no switch for that. So
while a risky call runs, descriptor 2 points at a temporary file. All that is not the panic is passed on afterwards.
Only a pipeline with a known hazard pays for this at each call.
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

from tokenmill.errors import TextError
from tokenmill.jit.forks import delaying_forks
from tokenmill.spec.steps import Other, Prepend, Regex, Replace, Split, Step

_STDERR = 2
_PANIC = re.compile(rb"\n?thread '[^\n]*panicked at")
_redirecting = threading.RLock()
_explaining = ContextVar("explaining", default=False)
_STAGES = ("normalizer", "pre_tokenizer", "model", "decoder")
_MAY_BE_EMPTY = re.compile(r"[*?^$|]|\{[0,]|\\[bBAzZGKyY]|\(\)")  # A pattern with none of these takes a character.
_MAY_BACKTRACK = re.compile(r"\)[*+{]|(?:[*+](?!\+)[^|*+]*){3}")  # A repeated group, or three repeats in a row.

_BACKTRACKS = "a pattern backtracks too much on this text, so write it without one repeat inside another"
_EMPTY_MATCH = "if a Replace pattern can match the empty string, change it so that it cannot"
DAMAGED = "save or download the tokenizer again"


def may_match_nothing(pattern: str | Regex) -> bool:
    """False only if each match is sure to take a character."""
    return bool(_MAY_BE_EMPTY.search(pattern.text)) if isinstance(pattern, Regex) else not pattern


def hazard_of(step: Step) -> str | None:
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


class Guarded:
    """Stands in for a library tokenizer that may panic, or for one of its stages. Each call explains its panics."""

    def __init__(self, target: Any, way_out: str) -> None:
        vars(self).update(_target=target, _way_out=way_out)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in _STAGES:
            return None if found is None else Guarded(found, self._way_out)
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
            stack.callback(_pass_on, captured, original)
            os.dup2(captured.fileno(), _STDERR)
        yield


def _pass_on(captured: IO[bytes], original: int) -> None:
    """Restores standard error, and writes there what was printed before any panic."""
    os.dup2(original, _STDERR)
    captured.seek(0)
    if printed := _PANIC.split(captured.read(), maxsplit=1)[0]:
        with suppress(OSError):
            os.write(_STDERR, printed)
