"""Requests to fsspec's file systems, under the one policy for retrying them."""

import os
import re
import string
from collections.abc import Callable
from typing import Any, TypeVar, cast
from urllib.parse import quote

from tokenmill import progress
from tokenmill.errors import TokenmillError

Result = TypeVar("Result")

RETRY_PAUSES = (0.2, 1.0, 3.0, 8.0, 20.0)  # Seconds, on top of whatever a file system's own client retries.
MAX_ASKED_PAUSE = 600.0  # The longest `Retry-After` that is heeded in full.
SILENT_SECONDS = 300  # How long a server may send nothing. A download as a whole may take any time.

_SIGNATURE = re.compile(r"[?&](?:[\w-]*signature|sig|[\w-]*token)=", re.IGNORECASE)
_SECRETS = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")  # A password, or a query.
_PASSING_STATUS = (408, 429)
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError, NotImplementedError)


def is_url(location: str) -> bool:
    return "://" in location and not os.path.isabs(location)


def is_web(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def shown(location: str) -> str:
    """A location for messages. A web address may hold a password, and its query a signature."""
    if is_web(location):
        return _SECRETS.sub("", location.partition("?")[0])
    return _SECRETS.sub("", location) if "::http" in location else location


def unsigned(location: str) -> str:
    """What identifies a file. A signed address is renewed now and then, and still means the same one."""
    return (
        location.partition("?")[0]
        if "http" in location and is_url(location) and _SIGNATURE.search(location)
        else location
    )


def read_range(system: Any, path: str, start: int, stop: int | None) -> bytes:
    """`cat_file`, also from a web server that ignores ranges and sends all."""
    if is_web(path) and stop is None:
        return bytes(system.cat_file(path))[start:]
    content = bytes(system.cat_file(path, start=start or None, end=stop))
    return content[start:stop] if stop is not None and len(content) > stop - start else content


def _file_system(url: str) -> tuple[Any, str]:
    import fsspec

    if not (is_web(url) or "::http" in url):
        return cast(tuple[Any, str], fsspec.core.url_to_fs(url))
    fsspec.get_filesystem_class("http")  # Says what to install.
    from aiohttp import ClientTimeout

    client = {
        "trust_env": True,  # Proxies.
        "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=SILENT_SECONDS),
        "requote_redirect_url": False,
        "headers": {"Accept-Encoding": "identity"},
    }
    options = {"encoded": True, "client_kwargs": client | fsspec.config.conf.get("http", {}).get("client_kwargs", {})}
    # A signature holds only for the address as it was given, so only what no address may hold is encoded.
    start = 0 if is_web(url) else url.index("::http")
    url = url[:start] + quote(re.sub("%(?![0-9A-Fa-f]{2})", "%25", url[start:]), safe=string.punctuation)
    if is_web(url):
        return fsspec.filesystem("http", **options), url
    return cast(tuple[Any, str], fsspec.core.url_to_fs(url, http=options, https=options))


def request(verb: str, url: str, action: Callable[[Any, str], Result]) -> Result:
    """Calls `action` with a URL's file system and path, and again after each failure that may pass.

    A missing file raises FileNotFoundError. Every other failure is a TokenmillError, which says "cannot `verb`".
    """
    import tenacity

    def attempt() -> Result:
        try:
            system, path = _file_system(url)
        except (ImportError, ValueError) as error:
            raise TokenmillError(f"cannot open {shown(url)}: {cause_of(error)}") from error
        system.invalidate_cache()  # Other machines write here too.
        try:
            return action(system, path)
        except FileNotFoundError as error:  # fsspec's HTTP file system reports any failure to look as an absence.
            if is_web(url) and error.__cause__ and _status(error.__cause__) not in (404, 410):
                raise error.__cause__ from None
            raise FileNotFoundError(cause_of(error)) from None

    def cause_of(error: BaseException) -> str:
        return _SECRETS.sub("", " ".join(str(error).split()).replace(url, shown(url))) or type(error).__name__

    def say(state: Any) -> None:
        progress.note(f"trying {shown(url)} again in {state.upcoming_sleep:g} s: {cause_of(state.outcome.exception())}")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=_pause,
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
        raise TokenmillError(f"cannot {verb} {shown(url)}: {cause_of(error)}; {remedy}") from None


def _pause(state: Any) -> float:
    """The seconds before the next attempt: the usual ones, or more if the server asks."""
    error = state.outcome.exception()
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    asked = re.search(r"^\d+$|(?<=;t=)\d+", headers.get("Retry-After") or headers.get("RateLimit") or "")
    usual = RETRY_PAUSES[min(state.attempt_number, len(RETRY_PAUSES)) - 1]
    return float(max(usual, min(int(asked[0]), MAX_ASKED_PAUSE) if asked else 0))


def _status(error: BaseException) -> object:
    return getattr(error, "status", None) or getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: BaseException) -> bool:
    status = _status(error)
    if isinstance(status, int) and 400 <= status < 500:
        return status in _PASSING_STATUS
    is_lasting = isinstance(error, (*_LASTING, TokenmillError)) or "Credentials" in type(error).__name__
    return isinstance(error, Exception) and not is_lasting
