"""Text for a terminal, where what came from a corpus or a vocabulary must never act as a control sequence."""

import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

LISTED_ITEMS = 12


def printable(text: str) -> str:
    """`text` on one line, with every control or invisible character spelled as an escape."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def display_width(text: str) -> int:
    """The columns that printable text takes: two for a wide character such as 中, and none for a combining mark."""
    composed = unicodedata.normalize("NFC", text)  # The letters of a Korean syllable become one character.
    spacing = (character for character in composed if unicodedata.category(character) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in spacing)


def describe(summary: Mapping[str, Any]) -> str:
    """A summary as aligned lines of names and values."""
    rows = list(_rows(summary, indent=""))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}".rstrip() for name, value in rows)


def _rows(summary: Mapping[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    for key, value in summary.items():
        name = indent + printable(str(key))
        if isinstance(value, Mapping) and value:
            yield name, ""
            yield from _rows(value, f"{indent}  ")
        else:
            yield name, _shown(value)


def _shown(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.3f}"
        case [_, *_]:
            rest = f" and {len(value) - LISTED_ITEMS:,} more" if len(value) > LISTED_ITEMS else ""
            return ", ".join(map(_shown, value[:LISTED_ITEMS])) + rest
    return printable(str(value)) if value else "none"
