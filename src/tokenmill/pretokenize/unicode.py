"""Unicode classes as the installed `tokenizers` library sees them, which is not how the running Python does.

Each class is learned by letting the library split a string of every character, once, and is then kept on disk.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from tokenmill.files.cache_files import read_checked, try_write_checked
from tokenmill.jit.cache import folders_to_read
from tokenmill.spec import library
from tokenmill.text.strings import CODE_POINTS
from tokenmill.types import Array, Bytes, Int64s, Json

Ranges = tuple[tuple[int, ...], ...]  # Ascending (first, stop) pairs of code points, which do not touch.

NO_SCRIPT = 0
MAPPINGS = ("NFD", "NFKD", "Lowercase")

_SURROGATES = range(0xD800, 0xE000)
_PROBE_CHARACTERS = 1 << 14  # The library holds the GIL while it splits.
_GROWING = 0x20000  # Unicode adds no mapping past its first two planes.
_OVERLAY = "\u0334"  # Its combining class is the lowest, so decomposing moves it before any other mark.


@cache
def matching(pattern: str) -> Ranges:
    """The characters that a character class of the library's regex engine matches."""
    return _cache_on_disk(pattern, lambda: _find_matched(pattern, _iter_all_characters()))


@cache
def any_case(character: str) -> Ranges:
    """The characters that the library's regex engine takes for this one when it ignores case."""
    pattern = f"(?i:\\x{{{ord(character):X}}})"

    def probe() -> Ranges:
        cased = build_table(matching(r"\p{Cased}"), only(character))
        return _find_matched(pattern, iter([np.flatnonzero(cased)]))

    return _cache_on_disk(pattern, probe)


def unchanged_by(normalizer: Json, among: Ranges) -> Ranges:
    """Those characters of a class that the normalizer leaves as they are, when each stands alone."""

    def probe() -> Ranges:
        normalize = library.build_components({"normalizer": normalizer}).normalizer.normalize_str
        characters = _to_text(np.flatnonzero(build_table(among)))
        return only("".join([each for each in characters if normalize(each) == each]))

    return _cache_on_disk(f"unchanged by {orjson.dumps([normalizer, among]).decode()}", probe)


@cache
def whitespace() -> Ranges:
    """Rust's `char::is_whitespace`."""
    return _cache_on_disk("whitespace", lambda: _find_removed({"type": "WhitespaceSplit"}))


@cache
def punctuation() -> Ranges:
    return _cache_on_disk("punctuation", lambda: _find_removed({"type": "Punctuation", "behavior": "Removed"}))


@cache
def numeric() -> Ranges:
    """Rust's `char::is_numeric`."""
    return _cache_on_disk("numeric", lambda: _find_runs_like("0", {"type": "Digits", "individual_digits": False}))


@cache
def word_characters() -> Ranges:
    """The `\\w` of Rust's regex crate."""
    return _cache_on_disk("word", lambda: _find_runs_like("a", {"type": "Whitespace"}))


@cache
def scripts() -> Bytes:
    """A number for the script of each letter, else NO_SCRIPT. Han, Hiragana and Katakana share one."""
    table = np.full(CODE_POINTS, NO_SCRIPT, np.uint8)
    for first, stop, script in _cache_on_disk("scripts", _find_script_runs):
        table[first:stop] = script
    return table * build_table(matching(r"\p{L}"))


@cache
def mapping_digests() -> Ranges:
    """For each of the normalizers in MAPPINGS, digests of what it makes of all characters."""

    def probe(kind: str) -> tuple[int, ...]:
        normalize = library.build_components({"normalizer": {"type": kind}}).normalizer.normalize_str
        texts = (f"{_OVERLAY} ".join(_to_text(codes)) for codes in _iter_all_characters() if codes[0] < _GROWING)
        return tuple(xxhash.xxh32_intdigest(normalize(text).encode()) for text in texts)

    return _cache_on_disk("mappings", lambda: tuple(map(probe, MAPPINGS)))


def build_table(*classes: Ranges) -> Bytes:
    """For each code point, the number of the last class that holds it, counting from 1; else 0."""
    table = np.zeros(CODE_POINTS, np.uint8)
    for number, ranges in enumerate(classes, 1):
        for first, stop in ranges:
            table[first:stop] = number
    return table


def only(characters: str) -> Ranges:
    return to_ranges(np.array(sorted({*map(ord, characters)}), np.int64))


def to_ranges(codes: Array) -> Ranges:
    """The runs in ascending code points: 1, 2, 3, 7 gives (1, 4), (7, 8)."""
    firsts, lasts = np.diff(codes, prepend=-2) != 1, np.diff(codes, append=-1) != 1
    return tuple(zip(codes[firsts].tolist(), (codes[lasts] + 1).tolist(), strict=True))


def join_intervals(firsts: Int64s, chosen: NDArray[np.bool_]) -> Ranges:
    """The class that has the `chosen` intervales of a `partition`."""
    edges = np.append(firsts, CODE_POINTS)[np.diff(chosen, prepend=False, append=False)]
    return tuple(map(tuple, edges.reshape(-1, 2).tolist()))


def complement(ranges: Ranges) -> Ranges:
    """All other characters."""
    firsts, members = partition([ranges, ((_SURROGATES.start, _SURROGATES.stop),)])
    return join_intervals(firsts, ~(members[0] | members[1]))


def contains(ranges: Ranges, codes: Sequence[int] | Array) -> NDArray[np.bool_]:
    """Whether each code point is in the class, which is so if an odd number of its edges lie at or below it."""
    return (np.searchsorted(np.ravel(ranges), codes, side="right") % 2).astype(np.bool_)


def partition(classes: Sequence[Ranges]) -> tuple[Int64s, NDArray[np.bool_]]:
    """The first code point of each interval in which no class begins or ends; and by [class, interval], membership."""
    edges = sorted({0, *(edge for ranges in classes for pair in ranges for edge in pair)} - {CODE_POINTS})
    firsts = np.array(edges, np.int64)
    return firsts, np.array([contains(ranges, firsts) for ranges in classes], bool).reshape(len(classes), len(firsts))


def _cache_on_disk(name: str, probe: Callable[[], Ranges]) -> Ranges:
    """What `probe` returns."""
    for folder in folders_to_read():  # Only the last is written to.
        path = folder / "unicode" / f"{library.VERSION}-{xxhash.xxh3_128_hexdigest(name.encode())}"
        if content := read_checked(path):
            return tuple(map(tuple, orjson.loads(content)))
    try_write_checked(path, orjson.dumps(ranges := probe()))
    return ranges


def _iter_all_characters() -> Iterator[Int64s]:
    for first, stop in ((0, _SURROGATES.start), (_SURROGATES.stop, CODE_POINTS)):
        for start in range(first, stop, _PROBE_CHARACTERS):
            yield np.arange(start, min(start + _PROBE_CHARACTERS, stop))


def _to_text(codes: Array) -> str:
    return codes.astype("<u4").tobytes().decode("utf-32-le")


def _find_missing(codes: Int64s, kept: str) -> Int64s:
    return codes[np.isin(codes, np.frombuffer(kept.encode("utf-32-le"), "<u4"), invert=True, kind="table")]


def _find_matched(pattern: str, candidates: Iterator[Int64s]) -> Ranges:
    step = {"type": "Replace", "pattern": {"Regex": f"{pattern}+"}, "content": ""}
    remove = library.build_components({"normalizer": step}).normalizer.normalize_str
    return to_ranges(np.concatenate([_find_missing(codes, remove(_to_text(codes))) for codes in candidates]))


def _build_splitter(pre_tokenizer: Json) -> Callable[[str], list[str]]:
    return partial(library.pre_tokenize, library.build_components({"pre_tokenizer": pre_tokenizer}).pre_tokenizer)


def _find_removed(pre_tokenizer: Json) -> Ranges:
    split = _build_splitter(pre_tokenizer)
    return to_ranges(
        np.concatenate([_find_missing(codes, "".join(split(_to_text(codes)))) for codes in _iter_all_characters()])
    )


def _find_runs_like(example: str, pre_tokenizer: Json) -> Ranges:
    """The runs that `pre_tokenizer` would join to `example`."""
    split = _build_splitter(pre_tokenizer)
    runs = (run for codes in _iter_all_characters() for run in split(_to_text(codes)))
    joined = "".join(run for run in runs if split(example + run[0]) == [example + run[0]])
    return to_ranges(np.frombuffer(joined.encode("utf-32-le"), "<u4").astype(np.int64))


def _find_script_runs() -> Ranges:
    """(first, stop, script) for each run of letters. A letter newer than the library's table joins its neighbours."""
    split = _build_splitter({"type": "UnicodeScripts"})
    examples: list[str] = []
    runs = []
    for run in split(_to_text(np.flatnonzero(build_table(matching(r"\p{L}"))))):
        known = [number for number, example in enumerate(examples, 1) if len(split(example + run[0])) == 1]
        if not known:
            examples.append(run[0])
        runs.append((ord(run[0]), ord(run[-1]) + 1, known[0] if known else len(examples)))
    return tuple(runs)
