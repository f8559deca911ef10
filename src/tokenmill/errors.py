"""The errors that users are meant to read, and the checks of options that raise them.

Messages name options as flags. A Python caller is shown keywords instead: `--max-words 500` as `max_words=500`.
"""

import os
import re
from pathlib import Path

_SWITCHES = ("overwrite", "append", "chat", "parse_special", "no_header", "copy", "dry_run")
_KEYWORDS = {"bos_token": "bos", "eos_token": "eos"}
# The word after a flag is its value if it has a digit, is quoted, is in capitals, or is one of these.
_CHOICES = (
    "skip|fail|replace|auto|pipeline|line|file|csv|none|pad|drop|split|truncate|concat|best-fit|document|first|last|"
    "all|assistant|mistral|gemma|bert|unigram|arrow|megatron-bridge|megatron|olmo|nanotron|llmc|nanogpt|"
    "jsonl|parquet|"
    "sentencepiece|tiktoken|gguf"
)
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`)"""
_VALUE = rf"{_QUOTED}|[\w-]*\d[\w-]*|[A-Z]+\b|(?:{_CHOICES})\b"
# A flag inside quotes is the user's text, or part of a whole command, and stays.
_FLAG = re.compile(rf"{_QUOTED}|(?<![^ (])--(?P<name>[a-z][a-z-]*)(?![\w/-]|\.\w)(?: (?P<value>{_VALUE}))?")
_COLUMNS = re.compile(rf"{_QUOTED}|(?P<flags>--column {_QUOTED}(?: --column {_QUOTED})+)")
_TEMPLATE_ARG = re.compile(rf"{_QUOTED}|(?P<flag>--template-arg)\b(?: (?P<name>\w+)=(?P<value>[\w-]+))?")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the line end.

_as_flags = False


def use_flags(flags: bool = True) -> None:
    """Leaves messages as they are written. The command calls this."""
    global _as_flags
    _as_flags = flags


def for_caller(message: str) -> str:
    """`message` with its options spelled as this process would have to give them."""
    if _as_flags:
        return message
    return _FLAG.sub(_as_keyword, _COLUMNS.sub(_as_list, _TEMPLATE_ARG.sub(_as_dict, message)))


def _as_dict(found: re.Match[str]) -> str:
    argument = {found["name"]: found["value"]} if found["name"] else ""
    return f"template_args={argument}" if found["flag"] else found[0]


def _as_list(found: re.Match[str]) -> str:
    return f"column=[{', '.join(re.findall(_QUOTED, found['flags']))}]" if found["flags"] else found[0]


def _as_keyword(found: re.Match[str]) -> str:
    if not found["name"]:
        return found[0]
    name, value = found["name"].replace("-", "_"), found["value"] or ""
    if name in _SWITCHES or name.startswith("no_"):
        switch = f"{name}=True" if name in _SWITCHES else f"{name.removeprefix('no_')}=False"
        return f"{switch} {value}".rstrip()
    if value and not (value.isdigit() or (value.isalpha() and value.isupper()) or value[0] in "'\""):
        value = repr(value)
    return f"{_KEYWORDS.get(name, name)}={value}"


class TokenmillError(Exception):
    """A problem that the user can fix. Its one line names the place, the cause and the way out."""

    def __str__(self) -> str:
        """A file's name or text may hold control characters, which a traceback would send to the terminal."""
        return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], for_caller(super().__str__()))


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
