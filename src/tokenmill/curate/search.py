"""Finds a phrase in the text of stored documents, wherever the tokens' edges lie.

Two neighbouring bytes of the phrase are looked for, 64 places at a time: the last of one character and the first of the
next, which touch even if a character's cases differ in length. Where they occur, the whole phrase is compared.
"""

import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tokenmill.curate.prefilter import Prefilter
from tokenmill.curate.scan import IdBatch, scan
from tokenmill.curate.texts import Texts, read_any_character
from tokenmill.errors import TokenmillError, UsageError, require_integer
from tokenmill.execution.compiling import expecting, prepare
from tokenmill.execution.resources import RunOptions
from tokenmill.jit.intrinsics import BLOCK, bytes_equal, clear_lowest, count_bits, load8, low_bits, lowest_bit
from tokenmill.jit.kernels import inline, kernel, uses
from tokenmill.store.reader import Documents
from tokenmill.text.bits import mask_continuations
from tokenmill.text.strings import Strings, is_continuation
from tokenmill.types import Bytes, Int64s, as_arrow

CONTEXT = 40  # Characters on each side of a hit.
CASES = 4  # The most forms of one letter: i, I, ı and İ.
HIT_BYTES = 1000  # What a hit takes until it is in a table or in JSON, beside three copies of the phrase.

_WIDEST = 4  # The bytes of a character.
_SAMPLE_BYTES = 1 << 12  # Of a batch's text, which say what bytes are rare.
_CASED_CHARACTERS = 0x1F000  # No later one has a case.
_DOCUMENT, _START, _BEGIN, _END, _FIELDS = range(5)  # Of a hit as the kernel writes it. Its context is begin..end.


class Hits(NamedTuple):
    documents: Int64s
    starts: Int64s
    contexts: list[bytes]


class _Phrase(NamedTuple):
    codes: Int64s  # `CASES` for each character.
    anchor: int  # The character whose last byte is looked for.
    pair: Int64s  # `CASES` values of that byte, and of the next unless the phrase ends there.


def find_phrase(
    documents: Documents, phrase: str, ignore_case: bool, limit: int | None, options: RunOptions
) -> tuple[Hits, int]:
    """The first `limit` hits in order, and the characters that each has."""
    if not (isinstance(phrase, str) and phrase and phrase.encode(errors="ignore").decode() == phrase):
        raise UsageError(f"--phrase must be a non-empty string of valid Unicode, not {phrase!r}")
    limit = None if limit is None else require_integer("--limit", limit)
    with expecting(options.resources):
        prepare(_Finder)
        texts = Texts(documents, options.resources)
        phrase = _as_stored(phrase, texts, documents.name)
    room = options.resources.free // 2 // (HIT_BYTES + 3 * len(phrase.encode()))
    forms = _list_cases(phrase, ignore_case)
    finder = _Finder(texts, forms, Prefilter(texts.table, forms), min(limit or room + 1, room + 1))
    parts, key, count = [], f"search {forms!a} {finder.limit}", 0
    results = scan(documents, finder, np.uint8, options, "searching", key, until=lambda _: count >= finder.limit)
    for result in results:
        if len(result):
            parts.append(pickle.loads(result.data))
            count += len(parts[-1].starts)
    if min(count, finder.limit) > room:
        raise TokenmillError(
            f"{phrase!r} occurs over {room:,} times in {documents.name}, which is more than the memory holds; "
            f"give --limit {room} or less, or more --memory"
        )
    return Hits(*(column[: finder.limit] for column in _join(parts))), len(phrase)  # type: ignore[arg-type]


def as_table(hits: Hits, length: int) -> Any:
    import pyarrow as pa

    texts = Strings.of(context.decode(errors="replace") for context in hits.contexts)
    contexts = pa.Array.from_buffers(
        pa.large_string(), len(texts), [None, *map(pa.py_buffer, (texts.offsets, texts.text))]
    )
    columns = [*map(as_arrow, (hits.documents, hits.starts, hits.starts + length)), contexts]
    return pa.Table.from_arrays(columns, ["document", "start", "stop", "context"])


def _as_stored(phrase: str, texts: Texts, name: str) -> str:
    """Tokenizers treat the spaces at the ends of a text apart, so the phrase keeps its own."""
    stored, lost = texts.as_stored(Strings.of([phrase, f"a{phrase}a", *dict.fromkeys(phrase)]))
    text, inside = (stored[at].decode(errors="replace") for at in (0, 1))
    if lost[0] and not lost[1]:  # Its first or last character has a token only inside a word.
        text = inside.strip(" ")[1:-1]
    elif lost[0]:
        lacking = "".join(each for each, count in zip(dict.fromkeys(phrase), lost[2:], strict=True) if count)
        raise TokenmillError(
            f"the tokenizer of {name} has no token for {lacking or phrase!r}, so the store does not hold it; "
            "search for the rest of the phrase"
        )
    if not inside.rstrip(" ").endswith(f"{phrase}a") or text.strip(" ") != phrase.strip(" "):
        before, after = (" " * (each.isspace() and not texts.traits.drops_spaces) for each in (phrase[0], phrase[-1]))
        phrase = before + text.strip(" ") + after if text.strip(" ") else before
    if not phrase:
        raise TokenmillError(f"the tokenizer of {name} drops all of the phrase, so the store does not hold it")
    return phrase


def _list_cases(phrase: str, ignore_case: bool) -> list[str]:
    """For each character, those that match it. Case is ignored as by Python's `re`."""
    if not ignore_case:
        return list(phrase)
    every = np.arange(_CASED_CHARACTERS, dtype="<u4").tobytes().decode("utf-32-le", "ignore")
    forms = {each: "".join(re.findall(re.escape(each), every, re.IGNORECASE)) or each for each in set(phrase)}
    return [forms[each] for each in phrase]


def _join(parts: list[Hits]) -> Hits:
    none = np.empty(0, np.int64)
    documents, starts = (np.concatenate([none, *(part[at] for part in parts)]) for at in (0, 1))
    return Hits(documents, starts, [context for part in parts for context in part.contexts])


@uses(Texts, Prefilter)
@dataclass(frozen=True, eq=False)
class _Finder:
    texts: Texts
    forms: list[str]
    prefilter: Prefilter
    limit: int

    def __call__(self, batch: IdBatch) -> Bytes:
        """Its first `limit` hits, pickled."""
        parts, room = [], self.limit
        for hits in self._find(batch):
            parts.append(hits)
            if (room := room - len(hits.starts)) <= 0:
                break
        return np.frombuffer(pickle.dumps(_join(parts)) if parts else b"", np.uint8)

    def _find(self, batch: IdBatch) -> Iterator[Hits]:
        """A hit that starts near the end of a fragment is left to the next, which gets enough text for its context."""
        phrase, first_start, characters, reach = None, 0, 0, _WIDEST * (len(self.forms) + CONTEXT)
        for first, window in self.texts.windows(batch, overlap := reach + _WIDEST * CONTEXT, self.prefilter):
            text = window.documents
            phrase = phrase or self._choose_anchor(text.text[: min(text.size, _SAMPLE_BYTES)])
            last_start = max(text.size - reach * window.continues, first_start)
            found, count = np.empty(0, np.int64), 1 << 10
            while min(count, self.limit) * _FIELDS > len(found):
                found = np.empty(min(count, self.limit) * _FIELDS, np.int64)
                count = _find_phrase(phrase, text.text, text.offsets, first_start, last_start, found)
            if count:
                documents, starts, begins, ends = found.reshape(-1, _FIELDS)[:count].T
                content = text.text.data
                contexts = [
                    bytes(content[begin:end]) for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)
                ]
                yield Hits(documents + first, starts + characters, contexts)
            cut = max(text.size - overlap, 0)
            first_start = last_start - cut if window.continues else 0
            characters = characters + _count_characters(text.text, 0, cut) if window.continues else 0

    def _choose_anchor(self, sample: Bytes) -> _Phrase:
        forms = [(each * CASES)[:CASES] for each in self.forms]
        counts = np.bincount(sample, minlength=256) + 1
        firsts, lasts = (np.array([[each.encode()[at] for each in some] for some in forms]) for at in (0, -1))
        anchor = int((counts[lasts[:-1]].sum(axis=1) * counts[firsts[1:]].sum(axis=1)).argmin()) if forms[1:] else 0
        pair = np.concatenate([lasts[anchor], *firsts[anchor + 1 : anchor + 2]], dtype=np.int64)
        return _Phrase(np.array([ord(each) for some in forms for each in some], np.int64), anchor, pair)


@kernel
def _count_characters(text: Bytes, begin: int, end: int) -> int:
    count = 0
    for at in range(begin, end, BLOCK):
        count += count_bits(~mask_continuations(text, at) & low_bits(end - at))
    return count


@inline
def _mask_any(text: Bytes, position: int, values: Int64s, first: int) -> int:
    mask = 0
    for case in range(CASES):
        mask |= bytes_equal(text, position, values[first + case])
    return mask


@inline
def _go_back(text: Bytes, position: int, characters: int, begin: int) -> tuple[int, int]:
    """The place so many characters earlier, and how many are missing because the document `begin`s."""
    while characters and position > begin:
        position -= 1
        characters -= not is_continuation(load8(text, position))
    return position, characters


@inline
def _match(codes: Int64s, text: Bytes, position: int, stop: int) -> int:
    """The end of the phrase, if it starts here; else 0."""
    for first in range(0, len(codes), CASES):
        code, width = read_any_character(text, position, stop)
        is_equal = False
        for case in range(CASES):
            is_equal |= code == codes[first + case]
        if position >= stop or not is_equal:
            return 0
        position += width
    return position


@kernel
def _find_phrase(
    phrase: _Phrase, text: Bytes, offsets: Int64s, first_start: int, last_start: int, found: Int64s
) -> int:
    """Gives the number of hits that start in the given range of bytes, of which it writes those that have room."""
    count = document = counted = characters = 0
    size = offsets[-1]
    for block in range(0, size, BLOCK):
        mask = _mask_any(text, block, phrase.pair, 0) & low_bits(size - block)
        if len(phrase.pair) > CASES:
            mask &= _mask_any(text, block + 1, phrase.pair, CASES)
        while mask:
            after, mask = block + lowest_bit(mask) + 1, clear_lowest(mask)
            while offsets[document + 1] < after:
                document += 1
                counted, characters = offsets[document], 0
            begin, stop = offsets[document], offsets[document + 1]
            start, missing = _go_back(text, after, phrase.anchor + 1, begin)
            if (
                missing
                or not first_start <= start < last_start
                or (after < stop and is_continuation(load8(text, after)))
            ):
                continue
            end = _match(phrase.codes, text, start, stop)
            if end and (count + 1) * _FIELDS <= len(found):
                counted, characters = start, characters + _count_characters(text, counted, start)
                for _ in range(CONTEXT):
                    end += read_any_character(text, end, stop)[1] if end < stop else 0
                hit = count * _FIELDS
                found[hit + _DOCUMENT], found[hit + _START] = document, characters
                found[hit + _BEGIN], found[hit + _END] = _go_back(text, start, CONTEXT, begin)[0], end
            count += end > 0
    return count
