"""Requests to fsspec's file systems, under the one policy for retrying them."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from tokenmill import progress
from tokenmill.errors import TokenmillError

Result = TypeVar("Result")

RETRY_PAUSES = (0.2, 1.0, 3.0, 8.0, 20.0)  # Seconds, on top of whatever a file system's own client retries.
_PASSING_STATUS = (408, 429)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, NotImplementedError)


def is_url(location: str) -> bool:
    return "://" in location and not os.path.isabs(location)


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def shown(location: str) -> str:
    """A location for messages. A URL's query may be a secret signature."""
    return location.partition("?")[0] if is_web(location) else location


def request(verb: str, url: str, action: Callable[[Any, str], Result]) -> Result:
    """Calls `action` with a URL's file system and path, and again after each failure that may pass.

    A missing file raises FileNotFoundError. Every other failure is a TokenmillError, which says "cannot `verb`".
    """
    import fsspec
    import tenacity

    def attempt() -> Result:
        try:
            system, path = fsspec.core.url_to_fs(url)
        except (ImportError, ValueError) as error:
            raise TokenmillError(f"cannot open {shown(url)}: {cause_of(error)}") from error
        system.invalidate_cache()  # Other machines write here too.
        try:
            return action(system, path)
        except FileNotFoundError as error:  # fsspec's HTTP file system reports any failure to look as an absence.
            raise error.__cause__ if is_web(url) and error.__cause__ and _may_pass(error.__cause__) else error from None

    def cause_of(error: BaseException) -> str:
        return (" ".join(str(error).split()) or type(error).__name__).replace(url, shown(url))

    def say(state: Any) -> None:
        progress.note(f"trying {shown(url)} again in {state.upcoming_sleep:g} s: {cause_of(state.outcome.exception())}")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, RETRY_PAUSES)),
        stop=tenacity.stop_after_attempt(len(RETRY_PAUSES) + 1),
        before_sleep=say,
        reraise=True,
    )
    try:
        return retrying(attempt)
    except (FileNotFoundError, TokenmillError):
        raise
    except Exception as error:  # Each file system raises its own client's errors.
        remedy = "check the URL, network and credentials, and rerun"
        raise TokenmillError(f"cannot {verb} {shown(url)}: {cause_of(error)}; {remedy}") from error


def _may_pass(error: BaseException) -> bool:
    status = getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status in _PASSING_STATUS
    is_lasting = isinstance(error, (*_LASTING, TokenmillError)) or "Credentials" in type(error).__name__
    return isinstance(error, Exception) and not is_lasting
