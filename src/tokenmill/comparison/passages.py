"""Where a tokenizer cuts a passage."""

from dataclasses import dataclass, replace

from tokenmill.spec.spec import Spec


@dataclass
class Span:
    """A stretch of text and its tokens: several if a character was split, and none if the text was dropped."""

    text: str
    tokens: list[tuple[int, str]]
    unknown: bool = False


class Cutter:
    """Asks the library, since tokenmill's encoders do not track offsets."""

    def __init__(self, spec: Spec) -> None:
        self._library = replace(spec, post_processor=None).in_library()  # It would trim spaces off the offsets.
        self._library.encode_special_tokens = True
        self._unknown = spec.model.unknown_ids

    def cut(self, passage: str) -> list[Span]:
        """Spans that spell `passage` exactly."""
        encoding = self._library.encode(passage, add_special_tokens=False)
        spans: list[Span] = []
        covered = 0
        for token, piece, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if start > covered:
                spans.append(Span(passage[covered:start], []))
                covered = start
            if start == covered or not spans:
                spans.append(Span("", []))
            spans[-1].text += passage[covered:end]
            spans[-1].tokens.append((token, piece))
            spans[-1].unknown |= token in self._unknown
            covered = max(covered, end)
        return spans + [Span(passage[covered:], [])] * (covered < len(passage))
