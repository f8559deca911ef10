"""Text to test on, made here or read from Python's own library."""

import random
import sysconfig
from functools import cache
from pathlib import Path

PIECES = [
    *["the", "The", "THE", "fox", "camelCase", "HTTPServer", "a", "I", "x", "snake_case", "internationalization"],
    *[" ", " ", " ", " ", " ", "  ", "    ", "\t", "\n", "\n", "\n\n", "\r\n", "\r", " \n ", "\x0b", "\x0c", "\x1c"],
    *["'", "'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL", "'Re", "'\u017f", "'r", "'l", "\u2019s"],
    *["0", "7", "42", "123", "2026", "0x00ff", "3.14159", "\u0663", "\xb2", "\xbd", "\u2167", "\uff11"],
    *[".", ",", "!", "?!", "(", ")", "{", "};", "/", "//", "/*", "-", "_", "#", "##", "<", ">", "\\", '"', "$"],
    *["\xa0", "\x85", "\u2003", "\u2028", "\u3000", "\u200b", "\u200d", "\ufeff", "\xad", "\x00", "\x01", "\x7f"],
    *["\xe9", "e\u0301", "\u0301", "\u0323", "\xdf", "\u0130", "\u01c5", "\u02b0", "\ufb01", "\uff21", "\u212b"],
    *["привет", "Мир", "ΟΔΟΣ", "中", "文字", "。", "ひらがな", "カー", "\uff76\uff9e", "한글", "\u1112", "\u1161"],
    *["\u11ab", "क्षि", "\u0958", "น้ำ", "مرحبا", "\u0600", "\ufdfa", "😀", "👍🏽", "🇫", "\U0001d400", "\U00020000"],
    *["▁", "▁▁", "Ġ", "\ufffd", "\U0010ffff", "\u2026", "\xa8"],
]


def messy_text(rng, pieces, extra=()):
    """Awkward neighbours of every kind that a scanner tells apart, with now and then a run past a 64-byte block."""
    choices = [*PIECES, *extra * 4]
    if rng.random() < 0.5:  # Few kinds, so that rare sequences of them turn up.
        choices = rng.sample(choices, rng.randint(2, 12))
    return "".join(rng.choice(choices) * (1 if rng.random() < 0.97 else rng.randint(2, 90)) for _ in range(pieces))


def messy_documents(seed, count, extra=()):
    rng = random.Random(seed)
    return [messy_text(rng, rng.choice([0, 1, 2, 5, 20, 100]), tuple(extra)) for _ in range(count)]


@cache
def stdlib_documents(size):
    """Source files of the standard library, `size` characters in all."""
    documents = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        if size > 0:
            documents.append(path.read_text(encoding="utf-8")[:size])
            size -= len(documents[-1])
    return tuple(documents)


def every_character():
    return [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
