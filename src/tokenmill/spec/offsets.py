"""The rules by which `tokenizers` 0.x gives each token its span, for use beside 1.0, which gives only ids."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from tokenmill.spec.alignment import WHITE_SPACE, Aligned, Span
from tokenmill.spec.models import BYTE_TOKENS, Affixes
from tokenmill.spec.steps import BYTE_CHARACTERS, ByteLevel, RobertaProcessing, Step
from tokenmill.types import Json

_SPACES = WHITE_SPACE + BYTE_CHARACTERS[ord(" ")]
_BYTE_TOKENS = frozenset(BYTE_TOKENS)


class Token(NamedTuple):
    id: int
    value: str
    offsets: Span

    @classmethod
    def of(cls, index: int, value: str, spans: Sequence[Span]) -> "Token":
        return cls(index, value, (spans[0][0], spans[-1][1]))


class AddedTokenFinder:
    """`tokens` are those of tokenizer.json, by the text that is looked for."""

    def __init__(self, tokens: dict[str, Json], is_word_character: Callable[[str], bool]) -> None:
        self._tokens, self._is_word_character = tokens, is_word_character
        self._pattern = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def cut(self, string: Aligned, *, skip_special: bool) -> Iterator[Aligned | Token]:
        """The tokens, and the sections between them."""
        text, done = string.normalized, 0
        for found in self._pattern.finditer(text):
            token, (start, stop) = self._tokens[found[0]], found.span()
            neighbours = text[max(start - 1, 0) : start] + text[stop : stop + 1]
            if (skip_special and token["special"]) or (
                token["single_word"] and any(map(self._is_word_character, neighbours))
            ):
                continue
            if token["lstrip"]:
                start = done + len(text[done:start].rstrip(WHITE_SPACE))
            while token["rstrip"] and stop < len(text) and text[stop] in WHITE_SPACE:
                stop += 1
            if done < start:
                yield string[done:start]
            if start < stop:
                yield Token.of(token["id"], text[start:stop], string.spans[start:stop])
            done = stop
        if done < len(text):
            yield string[done:]


def place_tokens(model: Json, word: Aligned, ids: list[int], values: list[str]) -> Iterator[Token]:
    """The tokens that a model made of a word."""
    text = word.normalized.encode()
    spans = [span for span, character in zip(word.spans, word.normalized, strict=True) for _ in character.encode()]
    if model["type"] == "Unigram":
        ranges = list(_place_pieces(text, values, [index == model["unk_id"] for index in ids], model["byte_fallback"]))
        values = [
            text[start:stop].decode() if index == model["unk_id"] else value
            for index, value, (start, stop) in zip(ids, values, ranges, strict=True)
        ]
    elif model["type"] == "BPE" and not (model.get("ignore_merges") and values == [word.normalized]):
        ranges = list(pairwise(accumulate(_measure_merged(model, word.normalized, values), initial=0)))
    else:
        prefix = len((model.get("continuing_subword_prefix") or "").encode())
        widths = (len(value.encode()) - prefix * bool(at) for at, value in enumerate(values[:-1]))
        ranges = list(pairwise([*accumulate(widths, initial=0), len(text)]))
    for index, value, (start, stop) in zip(ids, values, ranges, strict=True):
        yield Token.of(index, value, spans[start:stop])


def _measure_merged(model: Json, word: str, values: list[str]) -> Iterator[int]:
    """The bytes of each token of a BPE, which are those of the symbols that were merged into it."""
    affixes = Affixes(model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or "")
    symbols = iter(_list_symbols(model, affixes, word))
    for value in values:
        merged, width = next(symbols)
        while merged != value:
            symbol, more = next(symbols)
            merged, width = affixes.join(merged, symbol), width + more
        yield width


def _list_symbols(model: Json, affixes: Affixes, word: str) -> list[tuple[str, int]]:
    """With their bytes. A character that is dropped takes none, so the tokens after it move forward."""
    symbols, unknown, vocab = [], list[tuple[str, int]](), model["vocab"]
    for at, character in enumerate(word):
        symbol = affixes.prefix * (at > 0) + character + affixes.suffix * (at == len(word) - 1)
        width, as_bytes = len(character.encode()), [BYTE_TOKENS[byte] for byte in symbol.encode()]
        if symbol in vocab:
            symbols += [*unknown, (symbol, width)]
            unknown = []
        elif model.get("byte_fallback") and all(token in vocab for token in as_bytes):
            symbols += [(token, 1) for token in as_bytes]
        elif model.get("unk_token"):
            if unknown and model.get("fuse_unk"):
                width += unknown.pop()[1]
            symbols += unknown
            unknown = [(model["unk_token"], width)]
    return symbols + unknown


def _place_pieces(text: bytes, values: list[str], unknown: list[bool], byte_fallback: bool) -> Iterator[Span]:
    """The bytes of each token of a Unigram. The byte tokens of one unknown run all get the whole run."""
    position = at = 0
    while at < len(values):
        piece, count = values[at].encode(), 1
        is_spelled = text.startswith(piece, position)
        stop = position + (len(piece) if is_spelled else 1)
        if unknown[at] and not (is_spelled and byte_fallback):
            end = next((other for other in range(at + 1, len(values)) if unknown[other]), len(values))
            following = "".join(values[at + 1 : end]).encode()
            if end == len(values):
                stop = len(text) - len(following)
            else:
                stop = _find_end_of_unknown(text, stop, piece, following)
        elif not is_spelled:
            for value in map(values.__getitem__, range(at + 1, len(values))):
                if value not in _BYTE_TOKENS or text.startswith(value.encode(), position + count):
                    break
                count += 1
            stop = position + count
        yield from [(position, stop)] * count
        position, at = stop, at + count


def _find_end_of_unknown(text: bytes, position: int, unk_piece: bytes, following: bytes) -> int:
    """An unknown run ends where the next pieces first fit, since any piece scores better. It takes in `unk_piece`."""
    while True:
        stop = text.index(following, position)
        spelled = text.find(unk_piece, position, stop + len(unk_piece))
        if spelled < 0 or following.startswith(unk_piece):
            return stop
        position = spelled + len(unk_piece)


def trim_offsets(processor: Step, tokens: list[Token]) -> list[Token]:
    """Some post-processors take the spaces at both ends of a token out of its span."""
    if not (isinstance(processor, ByteLevel | RobertaProcessing) and processor.trim_offsets):
        return tokens
    trimmed = []
    for at, (index, value, (start, stop)) in enumerate(tokens):
        leading, trailing = (len(value) - len(rest) for rest in (value.lstrip(_SPACES), value.rstrip(_SPACES)))
        is_prefix_space = processor.add_prefix_space and leading == 1 and 0 in (at, start)
        start = start if is_prefix_space else min(start + leading, stop)
        trimmed.append(Token(index, value, (start, max(stop - trailing, start) if stop >= trailing else stop)))
    return trimmed
