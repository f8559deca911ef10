"""The errors that users are meant to read, and the checks of options that raise them."""

import os
import re
from pathlib import Path

from tokenmill.wording import for_caller


class TokenmillError(Exception):
    """A problem that the user can fix. Its one line names the place, the cause and the way out."""

    def __str__(self) -> str:
        return for_caller(super().__str__())


class UsageError(TokenmillError, ValueError):
    """A bad option or argument. The command exits with status 2."""


class TextError(TokenmillError):
    """Text that a tokenizer cannot take. A job, which knows where the text came from, puts that place in front."""


def require_integer(name: str, value: object, *, minimum: int = 1, maximum: int | None = None) -> int:
    """The value of the option `name`, which must be a whole number in the given range."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {value!r}")
    number: int = value.__index__()
    if number < minimum or (maximum is not None and number > maximum):
        allowed = f"at least {minimum:,}" if maximum is None else f"between {minimum:,} and {maximum:,}"
        raise UsageError(f"{name} must be {allowed}, not {number:,}")
    return number


def require_count(name: str, value: object) -> int:
    """The value of the option `name`: a whole number above 0, which may be written 100K, 1.5M, 20B or 2T."""
    found = re.fullmatch(r"([0-9][0-9_]{0,30})(?:\.([0-9]{1,30}))? ?([KMBT]?)", str(value).strip().upper())
    if found:
        whole, decimals, unit = found.groups("")
        digits = int(whole.replace("_", "") + decimals) * 1000 ** " KMBT".index(unit or " ")
        count, fraction = divmod(digits, 10 ** len(decimals))
        if count and not fraction:
            return int(count)
    raise UsageError(f"{name} must be a whole number above 0, such as 5000, 100K, 1.5M, 20B or 2T, not {value!r}")


def require_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    """The value of the option `name`, which must be one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def local_path(name: str, value: object) -> Path:
    """The value of the option `name`, which must be a place on this machine."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise UsageError(f"{name} must be a path, not {value!r}")
    if "://" in os.fspath(value):
        raise UsageError(f"{name} must be a local path, not {value}; save locally and upload the result")
    return Path(value).expanduser()
