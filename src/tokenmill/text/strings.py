"""Many strings of valid UTF-8 in one buffer, as documents, words and vocabularies travel, and their characters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.jit.intrinsics import copy_bytes, load8, prefetch
from tokenmill.jit.kernels import inline, kernel
from tokenmill.text.buffers import new_buffer
from tokenmill.types import Array, Bytes, Int64s

CODE_POINTS = 0x110000

PADDING = 128  # Vector loads and blind stores may run this far past the last byte.
_PREFETCH_DISTANCE = 16


@inline
def is_continuation(byte: int) -> bool:
    return byte & 0xC0 == 0x80


@inline
def character_width(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)


@inline
def read_character(text: Bytes, position: int) -> tuple[int, int]:
    """The code point that starts at `position`, and its width in bytes.

    The lead byte tells the width, and each later byte adds six bits: "é" is 110_00011 10_101001, so 00011_101001.
    """
    lead = load8(text, position)
    if lead < 0x80:
        return lead, 1
    tail = load8(text, position + 1) & 0x3F
    if lead < 0xE0:
        return (lead & 0x1F) << 6 | tail, 2
    tail = tail << 6 | load8(text, position + 2) & 0x3F
    if lead < 0xF0:
        return (lead & 0x0F) << 12 | tail, 3
    return (lead & 0x07) << 18 | tail << 6 | load8(text, position + 3) & 0x3F, 4


@inline
def character_start(text: Bytes, position: int) -> int:
    """The start of the character that holds the byte at `position`."""
    while is_continuation(load8(text, position)):
        position -= 1
    return position


def padded(size: int) -> Bytes:
    """A buffer for `size` bytes. What lies past them is arbitrary, and no result may depend on it."""
    return new_buffer(size + PADDING)


def offsets_of(lengths: Array) -> Int64s:
    """Running totals, from a leading 0."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Strings:
    """Arrow's string layout: string `i` is `text[offsets[i]:offsets[i + 1]]`.

    `offsets` starts at 0, and `text` has `PADDING` bytes to spare. Both are contiguous.
    """

    text: Bytes
    offsets: Int64s

    @classmethod
    def of(cls, items: Iterable[str | bytes | memoryview]) -> "Strings":
        encoded = [item.encode() if isinstance(item, str) else item for item in items]
        text = np.frombuffer(bytearray().join([*encoded, bytes(PADDING)]), np.uint8)
        return cls(text, offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded))))

    @classmethod
    def gather(cls, text: Bytes, begins: Int64s, lengths: Int64s) -> "Strings":
        """Copies of the given ranges of `text`."""
        offsets = offsets_of(lengths)
        gathered = padded(int(offsets[-1]))
        _gather(text, begins, gathered, offsets)
        return cls(gathered, offsets)

    @classmethod
    def concatenate(cls, parts: Sequence["Strings"]) -> "Strings":
        text = np.concatenate([*(part.text[: part.size] for part in parts), padded(0)])
        return cls(text, offsets_of(np.concatenate([np.empty(0, np.int64), *(part.lengths for part in parts)])))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        return self.text[self.offsets[index] : self.offsets[index + 1]].tobytes()

    @property
    def size(self) -> int:
        """The bytes in all strings."""
        return self.offsets.item(-1)

    @property
    def lengths(self) -> Int64s:
        return self.offsets[1:] - self.offsets[:-1]

    def slice(self, start: int, stop: int) -> "Strings":
        """Strings `start` to `stop`, sharing this buffer."""
        offsets = self.offsets[start : stop + 1]
        return Strings(self.text[offsets[0] : offsets[-1] + PADDING], offsets - offsets[0])

    def take(self, indices: Array) -> "Strings":
        begins = self.offsets[indices]
        return Strings.gather(self.text, begins, self.offsets[1:][indices] - begins)

    def to_list(self) -> list[str]:
        text = self.text[: self.size].tobytes()
        return [text[begin:end].decode() for begin, end in pairwise(self.offsets.tolist())]


class NewWords(NamedTuple):
    """The first `filled[0]` strings of a buffer. A kernel that is bound to it takes whatever it holds at the time."""

    filled: Int64s
    text: Bytes
    offsets: Int64s

    @classmethod
    def of(cls, words: Strings) -> "NewWords":
        return cls(np.array([len(words)]), words.text[: words.size + PADDING], words.offsets)


@kernel
def _gather(text: Bytes, begins: Int64s, gathered: Bytes, offsets: Int64s) -> None:
    """Copies the strings at `begins` [n] in `text` to their `offsets` [n + 1] in `gathered`."""
    for index in range(len(begins)):
        prefetch(text, begins[min(index + _PREFETCH_DISTANCE, len(begins) - 1)])
        copy_bytes(gathered, offsets[index], text, begins[index], offsets[index + 1] - offsets[index])
