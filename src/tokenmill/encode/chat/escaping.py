"""Escapes a special token's text inside a row, to tell it from the same token printed by the template.

Before rendering, a long number goes into each such token in the row, after its first character. Digits come unchanged
through whatever templates do to text: JSON, `repr`, trimming, changes of case. Afterwards the numbers are taken out:

    in the row   Say <|end|>        rendered   <|user|>Say <9018…|end|><|end|>        text   <|user|>Say <|end|><|end|>
                                                                                                        ^ stays text
"""

import re
from collections.abc import Collection
from itertools import groupby
from typing import Any

import orjson

ESCAPE = (
    "9018273645546372810110"  # Its first digit occurs once, so no text before or after it can make it start elsewhere.
)


class TokenEscaper:
    """Finds and escapes the text of some tokens in JSON data. Thread-safe."""

    def __init__(self, tokens: Collection[str]) -> None:
        # The row may hold the number itself, which is then escaped like a token, and so comes back whole.
        self._starts = re.compile(f"(?={_build_trie_pattern([*tokens, ESCAPE])}).", re.DOTALL)
        self._find = re.compile(_build_trie_pattern(tokens) if tokens else "(?!)").search
        # `re` is fast only where all alternatives begin alike, so each first byte gets a search of its own.
        escaped = sorted(orjson.dumps(token)[1:-1].decode("latin-1") for token in tokens)
        groups = [
            (first, _build_trie_pattern(list(group))) for first, group in groupby(escaped, key=lambda token: token[0])
        ]
        self._searches = [(ord(first), re.compile(pattern.encode("latin-1")).search) for first, pattern in groups]

    def may_be_in(self, row_json: bytes) -> bool:
        return any(first in row_json and search(row_json) for first, search in self._searches)

    def are_in(self, text: str) -> bool:
        return self._find(text) is not None

    def escape(self, value: Any) -> Any:
        """A copy of `value`, with the number in each token: in keys too, which templates print in tool calls."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{ESCAPE}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value


def _build_trie_pattern(tokens: Collection[str]) -> str:
    """A pattern in the shape of a trie, such as `<(?:s>|/s>)`, so that a thousand tokens cost no more than two."""
    if len(tokens) == 1:
        return re.escape(*tokens)
    if "" in tokens:
        return ""
    groups = groupby(sorted(set(tokens)), key=lambda token: token[0])
    branches = [re.escape(first) + _build_trie_pattern([token[1:] for token in group]) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
