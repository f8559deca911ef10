"""Reading characters in kernels. The text is valid UTF-8: the corpus readers see to that."""

from tokenmill.jit.decorators import inline
from tokenmill.jit.intrinsics import load8
from tokenmill.types import Bytes

CODE_POINTS = 0x110000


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
