"""Unicode classes as the installed `tokenizers` library sees them, which is not how the running Python does.

Each class is learned by letting the library split a string of every character, once, and is then kept on disk.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import orjson

from tokenmill.errors import TokenmillError
from tokenmill.spec import library
from tokenmill.storage.files import cache_folder, write_file
from tokenmill.text.utf8 import CODE_POINTS
from tokenmill.types import Bytes, Json

Ranges = list[list[int]]  # [first, stop) pairs of code points.

NO_SCRIPT = 0

_SURROGATES = range(0xD800, 0xE000)
_PROBE_CHARACTERS = 1 << 16  # The library holds the GIL while it splits.


@cache
def matching(pattern: str) -> Ranges:
    """The characters that a character class of the library's regex engine matches."""
    split = {"type": "Split", "pattern": {"Regex": f"{pattern}+"}, "behavior": "Removed", "invert": False}
    return _remembered(pattern, lambda: _removed_by(split))


@cache
def whitespace() -> Ranges:
    """Rust's `char::is_whitespace`."""
    return _remembered("whitespace", lambda: _removed_by({"type": "WhitespaceSplit"}))


@cache
def punctuation() -> Ranges:
    return _remembered("punctuation", lambda: _removed_by({"type": "Punctuation", "behavior": "Removed"}))


@cache
def numeric() -> Ranges:
    """Rust's `char::is_numeric`."""
    return _remembered("numeric", lambda: _runs_like("0", {"type": "Digits", "individual_digits": False}))


@cache
def word_characters() -> Ranges:
    """The `\\w` of Rust's regex crate."""
    return _remembered("word", lambda: _runs_like("a", {"type": "Whitespace"}))


@cache
def scripts() -> Bytes:
    """A number for the script of each letter, else NO_SCRIPT. Han, Hiragana and Katakana share one."""
    table = np.full(CODE_POINTS, NO_SCRIPT, np.uint8)
    for first, stop, script in _remembered("scripts", _script_runs):
        table[first:stop] = script
    return table * table_of(matching(r"\p{L}"))


def table_of(*classes: Ranges) -> Bytes:
    """For each code point, the number of the last class that holds it, counting from 1; else 0."""
    table = np.zeros(CODE_POINTS, np.uint8)
    for number, ranges in enumerate(classes, 1):
        for first, stop in ranges:
            table[first:stop] = number
    return table


def _remembered(name: str, probe: Callable[[], Ranges]) -> Ranges:
    path = cache_folder() / "unicode" / f"{library.VERSION}-{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"
    with suppress(OSError, orjson.JSONDecodeError):
        known: Ranges = orjson.loads(path.read_bytes())
        return known
    ranges = probe()
    with suppress(OSError, TokenmillError):  # A full disk costs only the time to probe again.
        path.parent.mkdir(exist_ok=True)
        write_file(path, orjson.dumps(ranges))
    return ranges


def _splitter(pre_tokenizer: Json) -> Callable[[str], list[str]]:
    component: Any = library.components({"pre_tokenizer": pre_tokenizer}).pre_tokenizer
    return lambda text: [piece for piece, _ in component.pre_tokenize_str(text)]


def _text_of(codes: np.ndarray[Any, Any]) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le")


def _pieces(pre_tokenizer: Json) -> list[str]:
    """The runs of consecutive code points that `pre_tokenizer` makes of all characters."""
    split = _splitter(pre_tokenizer)
    return [
        piece
        for first, stop in ((0, _SURROGATES.start), (_SURROGATES.stop, CODE_POINTS))
        for start in range(first, stop, _PROBE_CHARACTERS)
        for piece in split(_text_of(np.arange(start, min(start + _PROBE_CHARACTERS, stop))))
    ]


def _removed_by(pre_tokenizer: Json) -> Ranges:
    kept = sorted([*([ord(run[0]), ord(run[-1]) + 1] for run in _pieces(pre_tokenizer)), [0xD800, 0xE000]])
    edges = np.array([0, *np.ravel(kept), CODE_POINTS]).reshape(-1, 2)
    removed: Ranges = edges[edges[:, 0] < edges[:, 1]].tolist()
    return removed


def _runs_like(example: str, pre_tokenizer: Json) -> Ranges:
    """The runs that `pre_tokenizer` would join to `example`."""
    split = _splitter(pre_tokenizer)
    runs = _pieces(pre_tokenizer)
    return [[ord(run[0]), ord(run[-1]) + 1] for run in runs if split(example + run[0]) == [example + run[0]]]


def _script_runs() -> Ranges:
    """[first, stop, script] for each run of letters. A letter newer than the library's table joins its neighbours."""
    split = _splitter({"type": "UnicodeScripts"})
    examples: list[str] = []
    runs = []
    for run in split(_text_of(np.flatnonzero(table_of(matching(r"\p{L}"))))):
        known = [number for number, example in enumerate(examples, 1) if len(split(example + run[0])) == 1]
        if not known:
            examples.append(run[0])
        runs.append([ord(run[0]), ord(run[-1]) + 1, known[0] if known else len(examples)])
    return runs
