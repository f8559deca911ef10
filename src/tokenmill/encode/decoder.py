"""From ids to text, exactly as the `tokenizers` library decodes, for the decoders that work on one token at a time.

What such a decoder makes of a token depends only on whether it is the first. So each id has two byte strings, and
decoding is joining them. With T5, `▁world` is "world" in the first place and " world" in any other.
"""

import re
import struct
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import copy16, copy_bytes, load8, load64, rarely, unsigned
from tokenmill.jit.kernels import kernel
from tokenmill.jit.replay import bind_with_gil
from tokenmill.spec.steps import TO_LATIN_1, ByteLevel, Metaspace, Other, Replace, Step, flatten
from tokenmill.text.strings import PADDING, Strings, padded
from tokenmill.types import Array, Bytes, Int64s

BUFFERED_IDS = 4096  # Up to so many go through buffers that are used again.
_BUFFERED_BYTES = 16 * BUFFERED_IDS

_SLOT, _SHORT = 16, 15
_LONG, _SPECIAL, _MISSING = 16, 32, 64
_NO_SUCH_ID = -1
_MAX_UNUSED_IDS = 1 << 20  # Each takes a slot too.

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f+][0-9A-Fa-f])>")  # Rust's parser of numbers takes a plus sign.
_OUTSIDE_LATIN_1 = 0x100
# A token with any character that stands for no byte is taken as it is. Such a character gets past Latin-1 here.
_TO_BYTES = dict.fromkeys(range(_OUTSIDE_LATIN_1), _OUTSIDE_LATIN_1) | TO_LATIN_1
_CLEANUP = [(" .", "."), (" ?", "?"), (" !", "!"), (" ,", ","), (" ' ", "'"), (" n't", "n't"), (" 'm", "'m")]
_CLEANUP += [(" do not", " don't"), (" 's", "'s"), (" 've", "'ve"), (" 're", "'re")]


class _Table(NamedTuple):
    """A slot for each id, so that a token costs one cache miss. For the first place, `first_slots` are added to the id.

    " the"          " the" 0 0 0 0 0 0 0 0 0 0 0   4        The last byte has the length, and the flags.
    over 15 bytes   its number in `offsets`        _LONG
    """

    slots: Bytes
    id_count: int
    first_slots: int
    long_text: Bytes
    offsets: Int64s


# Room for ids, the same memory as bytes, room for text, and `_join` with the special tokens and without.
_Buffers = tuple[Int64s, bytearray, bytearray, list[Callable[[int], int]]]


class Decoder:
    """Thread-safe. `errors` is Python's name for what becomes of bytes that are not UTF-8."""

    def __init__(self, table: _Table, errors: str) -> None:
        self._table, self._errors = table, errors
        self._idle: list[_Buffers] = []  # A call takes one out, so it needs no lock, and a fork can leave none held.

    def decode(self, ids: list[int] | Array, skip_special: bool) -> str | None:
        """None for anything but ids of this vocabulary, and for byte tokens that do not make whole characters."""
        try:
            buffers = self._idle.pop()
        except IndexError:
            buffers = self._new_buffers()
        numbers, packed_ids, text, join = buffers
        try:
            if (count := len(ids)) > BUFFERED_IDS:
                return self._decode_long(ids, skip_special)
            if type(ids) is list:
                _get_packer(count)(packed_ids, 0, *ids)
            else:
                numbers[:count] = ids
            if 0 <= (size := join[skip_special](count)) <= _BUFFERED_BYTES:
                return text[:size].decode("utf-8", self._errors)
            return self._decode_long(ids, skip_special)
        except (struct.error, TypeError, UnicodeDecodeError):
            return None
        finally:
            self._idle.append(buffers)

    def _decode_long(self, ids: list[int] | Array, skip_special: bool) -> str | None:
        given = np.frombuffer(struct.pack(f"{len(ids)}q", *ids), np.int64) if type(ids) is list else ids
        numbers, flags = np.array(given, np.int64), _SPECIAL if skip_special else 0
        if (size := _join(self._table, numbers, flags, padded(0), len(numbers))) == _NO_SUCH_ID:
            return None
        _join(self._table, numbers, flags, text := padded(size), len(numbers))
        return str(text[:size].data, "utf-8", self._errors)

    def _new_buffers(self) -> _Buffers:
        packed_ids, text = bytearray(8 * BUFFERED_IDS), bytearray(_BUFFERED_BYTES + PADDING)
        ids, target = np.frombuffer(packed_ids, np.int64), np.frombuffer(text, np.uint8)
        join = [bind_with_gil(_join, self._table, ids, flags, target) for flags in (0, _SPECIAL)]
        return ids, packed_ids, text, join


@cache
def _get_packer(count: int) -> Callable[..., None]:
    """Of Python's ways from a list to numbers in memory, this is the quickest."""
    return struct.Struct(f"{count}q").pack_into


@kernel
def _join(table: _Table, ids: Int64s, skipped: int, target: Bytes, count: int) -> int:
    """Joins the text of `ids[:count]`, but for those with a `skipped` flag. Returns its size, or _NO_SUCH_ID.

    What `target` has no room for, short of its padding, is only counted.
    """
    size, base, room = 0, table.first_slots, len(target) - PADDING
    for index in range(count):
        token = ids[unsigned(index)]
        if rarely(token < 0 or token >= table.id_count):
            return _NO_SUCH_ID
        slot = (base + token) * _SLOT
        tag = load8(table.slots, slot + _SHORT)
        if not rarely(tag & (skipped | _MISSING | _LONG)):
            copy16(target, min(size, room), table.slots, slot)
            size += tag & _SHORT
        elif tag & _MISSING:
            return _NO_SUCH_ID
        elif tag & skipped:
            continue
        else:
            begin, end = table.offsets[load64(table.slots, slot)], table.offsets[load64(table.slots, slot) + 1]
            if size + end - begin <= room:
                copy_bytes(target, size, table.long_text, begin, end - begin)
            size += end - begin
        base = 0
    return size


def build_decoder(step: Step | None, tokens: dict[int, str], specials: Collection[str]) -> Decoder | None:
    """None if the library has to run this decoder."""
    id_count = max(tokens, default=-1) + 1
    if id_count - len(tokens) > _MAX_UNUSED_IDS:
        return None
    steps, texts = flatten(step), list(tokens.values())
    firsts, others = texts, texts if step else [f" {text}" for text in texts]
    while steps and (changed := _change_tokens(steps[0], firsts, others)):
        (firsts, others), steps = changed, steps[1:]
    if not (joined := _to_bytes(steps, firsts, others)):
        return None
    first_bytes, other_bytes, errors = joined
    ids = np.fromiter(tokens, np.int64, len(tokens))
    halves = [other_bytes] if first_bytes == other_bytes else [other_bytes, first_bytes]
    places = np.concatenate([ids + half * id_count for half in range(len(halves))])
    pieces = [*chain(*halves)]
    lengths = np.fromiter(map(len, pieces), np.int64, len(pieces))
    is_special = np.tile(np.fromiter(map(specials.__contains__, texts), np.int64, len(texts)), len(halves))
    slots = np.full((len(halves) * id_count, _SLOT), _MISSING, np.uint8)
    slots[places] = np.array(pieces, f"S{_SLOT}").view(np.uint8).reshape(-1, _SLOT)
    slots[places, _SHORT] = np.minimum(lengths, _LONG) | _SPECIAL * is_special
    long = np.flatnonzero(lengths > _SHORT)
    slots.view(np.int64)[places[long], 0] = range(len(long))
    rest = Strings.of([pieces[index] for index in long.tolist()])
    return Decoder(_Table(slots.ravel(), id_count, len(slots) - id_count, rest.text, rest.offsets), errors)


def _change_tokens(step: Step, firsts: list[str], others: list[str]) -> tuple[list[str], list[str]] | None:
    """What a step makes of each token, in the first place and in the others. None unless it leaves them apart."""
    match step:
        case Replace(str(pattern), content) if pattern:
            return _replace(firsts, (pattern, content)), _replace(others, (pattern, content))
        case Metaspace(marker, scheme):
            return _replace(firsts, (marker, " " * (scheme == "never"))), _replace(others, (marker, " "))
        case Other("WordPiece", {"prefix": prefix, "cleanup": cleanup}):
            others = [text.removeprefix(prefix) if text.startswith(prefix) else f" {text}" for text in others]
            return _replace(firsts, *_CLEANUP * cleanup), _replace(others, *_CLEANUP * cleanup)
    return None


def _replace(texts: list[str], *pairs: tuple[str, str]) -> list[str]:
    for old, new in pairs:
        texts = [text.replace(old, new) for text in texts]
    return texts


def _to_bytes(
    steps: Sequence[Step], firsts: list[str], others: list[str]
) -> tuple[list[bytes], list[bytes], str] | None:
    """The tokens after the last steps, which join them, and the `errors` of a `Decoder`. None for unknown steps."""
    convert: Callable[[str], bytes] = str.encode
    errors, stripped = "strict", b""
    match steps:
        case [ByteLevel(), *_]:
            convert, errors, steps = _read_byte_level, "replace", steps[1:]
        # The library checks each run of byte tokens by itself. Runs lie between whole characters, so all are valid if
        # the whole text is. An empty token could hide the end of one.
        case [Other("ByteFallback"), *_] if all(firsts) and all(others):
            convert, steps = _read_byte_token, steps[1:]
    match steps:
        case [] | [Other("Fuse")]:
            pass
        # The text begins with its first token, if none is empty.
        case [Other("Fuse"), Other("Strip", {"content": " ", "start": 1, "stop": 0})] if all(firsts):
            stripped = b" "
        case _:
            return None
    other_bytes = list(map(convert, others))
    first_bytes = other_bytes if firsts == others else list(map(convert, firsts))
    return [text.removeprefix(stripped) for text in first_bytes], other_bytes, errors


def _read_byte_level(token: str) -> bytes:
    try:
        return token.translate(_TO_BYTES).encode("latin-1")
    except UnicodeEncodeError:
        return token.encode()


def _read_byte_token(token: str) -> bytes:
    found = _BYTE_TOKEN.fullmatch(token)
    return bytes([int(found[1], 16)]) if found else token.encode()
