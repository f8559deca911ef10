"""Byte maps, which turn the bytes that scanners see into the text of a vocabulary's tokens.

Scanners work on compact text: plain bytes where the library has one character for each byte, and a space where it has
a marker such as `▁`. A byte map gives each of the 256 bytes its replacement, and is applied only to distinct words.
"""

ByteMap = tuple[bytes, ...]


def _map_bytes_to_characters() -> str:
    """Printable Latin-1 bytes stand for themselves, and the others take the code points from 256 on."""
    spare = iter(range(256, 512))
    return "".join(chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256))


BYTE_CHARACTERS = _map_bytes_to_characters()
TO_LATIN_1 = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}  # For `str.translate`.
BYTE_OF = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}

AS_IS: ByteMap = tuple(bytes([byte]) for byte in range(256))
BYTE_LEVEL: ByteMap = tuple(character.encode() for character in BYTE_CHARACTERS)


def map_space_to(marker: str) -> ByteMap:
    return tuple(marker.encode() if byte == b" " else byte for byte in AS_IS)
