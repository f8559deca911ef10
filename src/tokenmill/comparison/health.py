"""What a vocabulary holds that a model would pay for and not use."""

import numpy as np

from tokenmill import progress
from tokenmill.models.algorithms import word_encoder
from tokenmill.spec.models import BYTE_TOKENS, Bpe, Unigram
from tokenmill.spec.spec import Spec
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Json

EXAMPLES = 10

_AS_LATIN_1 = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}


def health_of(spec: Spec, seen: Bytes) -> Json:
    """Figures and examples for the learned tokens. `seen` is not 0 for each id that occurred in the corpus."""
    given = {*spec.added, *BYTE_TOKENS * spec.model.byte_fallback, spec.model.unk_token}
    learned = {index: token for token, index in spec.model.ids.items() if token and token not in given}
    ids, spelling = np.fromiter(learned, np.int64), _bytes_of if spec.is_byte_level else str.encode
    texts = dict(zip(learned, map(spelling, learned.values()), strict=True))
    unused = ids[seen[ids] == 0].tolist()

    def listed(some: list[int]) -> list[Json]:
        return [{"id": index, "text": texts[index].decode(errors="backslashreplace")} for index in some[:EXAMPLES]]

    def finding(found: list[int] | None) -> Json | None:
        return None if found is None else {"count": len(found), "examples": listed(found)}

    lengths = np.fromiter(map(len, texts.values()), np.int64)
    longest = ids[np.argsort(-lengths, kind="stable")[:EXAMPLES]].tolist()
    return {
        "unreachable": finding(_unreachable(spec, {index: learned[index] for index in unused})),
        "unused": finding(unused),
        "broken_utf8": finding([index for index, text in texts.items() if len(text) > 1 and not _is_utf8(text)]),
        "longest": [token | {"bytes": len(texts[token["id"]])} for token in listed(longest)],
    }


def _unreachable(spec: Spec, tokens: dict[int, str]) -> list[int] | None:
    """The tokens that the model does not make of their own spelling. It then makes them of no longer word either.

    WordPiece and WordLevel find any token by looking it up. In a BPE with affixes, it is not known.
    """
    if not isinstance(spec.model, Bpe | Unigram) or not tokens:
        return []
    if any(spec.model.affixes):
        return None
    with progress.quietly(True):
        encoded, offsets = word_encoder(spec.model, frozenset()).encode(Strings.of(tokens.values()))
    ids = np.fromiter(tokens, np.int64)
    reached = (np.diff(offsets) == 1) & (np.append(encoded, 0)[offsets[:-1]] == ids)
    unreached: list[int] = ids[~reached].tolist()
    return unreached


def _bytes_of(token: str) -> bytes:
    try:
        return token.translate(_AS_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # It was put in as plain text.
        return token.encode()


def _is_utf8(text: bytes) -> bool:
    return text.isascii() or len(text.decode(errors="ignore").encode()) == len(text)
