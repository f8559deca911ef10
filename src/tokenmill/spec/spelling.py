"""How the bytes that scanners see are spelled in a vocabulary.

Scanners work on compact text: plain bytes where the library has one character for each byte, and a space where it has
a marker such as `▁`. Only distinct words are ever spelled out. A spelling gives each of the 256 bytes its replacement.
"""

Spelling = tuple[bytes, ...]


def _byte_characters() -> str:
    """Printable Latin-1 bytes stand for themselves, and the others take the code points from 256 on."""
    spare = iter(range(256, 512))
    return "".join(chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256))


BYTE_CHARACTERS = _byte_characters()
BYTE_OF = {character: byte for byte, character in enumerate(BYTE_CHARACTERS)}

AS_IS: Spelling = tuple(bytes([byte]) for byte in range(256))
BYTE_LEVEL: Spelling = tuple(character.encode() for character in BYTE_CHARACTERS)


def with_marker(marker: str) -> Spelling:
    return tuple(marker.encode() if byte == b" " else byte for byte in AS_IS)
