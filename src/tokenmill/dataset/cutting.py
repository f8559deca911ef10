"""Cuts spans of ids in three, between any two characters, with no change to their text.

Each id has a text, and the texts of a span's ids, end to end, are the span's. The text beside a cut is encoded again,
as far as the next special token. With the cuts | in

    stored    <file>  def  ·fo|o  (|):
    parts     <file>  def  ·fo       o  (       ):

The new ids are used only if their texts add up to the same bytes, so no tokenizer can lose a character here.
"""

import codecs
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tokenmill.encode.encoder import Encoder
from tokenmill.errors import TokenmillError
from tokenmill.execution.compiling import prepare
from tokenmill.jit.forks import delaying_forks
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import TO_LATIN_1, ByteLevel, Metaspace, Prepend, Replace, Step, Strip, chain, flatten
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Array

CACHE_BYTES = 32 << 20  # Of words, in each process.

# No UTF-8 has these bytes. The last is the text of a token that is never cut or made, such as a special one.
WORD_START, WORD_END, OPAQUE = b"\xfd", b"\xfe", b"\xff"

Parts = list[Array]


class Cut(NamedTuple):
    """Two ways to cut one span in three."""

    at_characters: Parts | None  # None if the tokenizer cannot spell these parts.
    at_tokens: Parts  # The stored ids, cut at the nearest places before those.


class _Draft(NamedTuple):
    at_tokens: Parts
    parts: list[list[Array | bytes]]  # Each is stored ids, and texts that are still to be encoded.


class Cutter:
    """Thread-safe. The `markers` are ids that no text may become."""

    def __init__(self, spec: Spec, ids: int, markers: Collection[int]) -> None:
        texts, self._encoder = _spell_tokens(spec, ids, markers), None
        self._id_of: dict[bytes, int] = {}
        with delaying_forks():
            prepare(Strings)  # Now, and not in each worker.
            self._texts = Strings.of(texts)
            if _keeps_spaces(spec, texts):
                hidden = frozenset(markers)
                self._encoder = Encoder(_continuing(spec), hidden=hidden, dtype=np.int32, cache_bytes=CACHE_BYTES)
            else:
                self._id_of = {text: number for number, text in enumerate(texts) if text != OPAQUE}

    def cut(self, spans: Sequence[Array], draws: Sequence[Sequence[int]]) -> list[Cut | None]:
        """Two random numbers choose the cuts of each span. A span that has no whole character gives None."""
        with delaying_forks():
            drafts = list(map(self._draft, spans, draws))
            pieces = (piece for draft in drafts if draft for part in draft.parts for piece in part)
            texts = list({piece: None for piece in pieces if isinstance(piece, bytes)})
            found = self._encode(texts) if self._encoder else map(self._match_longest, texts)
            encoded = {text: ids for text, ids in zip(texts, found, strict=True) if ids is not None}
        return [draft and Cut(_complete(draft, encoded), draft.at_tokens) for draft in drafts]

    def _draft(self, ids: Array, draws: Sequence[int]) -> _Draft | None:
        """A block may begin or end inside a character. Those first and last ids stay as they are."""
        spelled = self._texts.take(ids)
        text, offsets, tail = spelled.text[: spelled.size], spelled.offsets, spelled.text[: spelled.size][-3:].tobytes()
        may_cut = np.append(text & 0xC0 != 0x80, codecs.utf_8_decode(tail, "ignore", False)[1] == len(tail))
        if not self._encoder:  # The mark of a word's start or end is no character.
            may_cut[1:] &= text != ord(WORD_START)
            may_cut[:-1] &= text != ord(WORD_END)
        whole = np.flatnonzero(may_cut[offsets])  # The ids that begin with a character.
        if len(whole) < 2:
            return None
        first, stop = whole.item(0), whole.item(-1)
        places = np.flatnonzero(may_cut[offsets[first] : offsets[stop] + 1])
        cuts = sorted(places.item(number % len(places)) + offsets.item(first) for number in draws)
        left, right = whole[offsets[whole].searchsorted(cuts, "right") - 1].tolist()
        limits = whole  # Of what is encoded again.
        if self._encoder:
            opaque = np.flatnonzero(text[offsets[:-1]] == ord(OPAQUE))
            limits = np.concatenate([[first], np.column_stack([opaque, opaque + 1]).ravel(), [stop]])
        at = offsets[limits]
        parts: list[list[Array | bytes]] = []
        for begin, end in pairwise([at[0], *cuts, at[-1]]):
            low, high = at.searchsorted(begin), at.searchsorted(end, "right") - 1
            if low > high:
                parts.append([text[begin:end].tobytes()])
            else:
                stored = ids[limits[low] : limits[high]]
                parts.append([text[begin : at[low]].tobytes(), stored, text[at[high] : end].tobytes()])
        parts[0].insert(0, ids[:first])
        parts[2].append(ids[stop:])
        return _Draft([ids[:left], ids[left:right], ids[right:]], parts)

    def _encode(self, texts: list[bytes]) -> list[Array | None]:
        """The ids of each text, or None if they do not spell it."""
        if not (texts and self._encoder):
            return []
        try:
            encoded = self._encoder.encode(Batch(Strings.of(map(bytes.decode, texts))))
        except (TokenmillError, UnicodeDecodeError):  # A character has no token, or imported ids spell no UTF-8.
            return [self._encode([text])[0] for text in texts] if len(texts) > 1 else [None]
        spelled, bounds = self._texts.take(encoded.ids), offsets_of(encoded.lengths)
        found = Strings(spelled.text, spelled.offsets[bounds])
        return [
            encoded.ids[start:stop] if found[at] == texts[at] else None
            for at, (start, stop) in enumerate(pairwise(bounds.tolist()))
        ]

    def _match_longest(self, text: bytes) -> Array | None:
        """For part of one token, where an encoder would begin a new word: `hel|lo` must be `hel` and `##lo`."""
        ids = []
        while text:
            size = next((size for size in range(len(text), 0, -1) if text[:size] in self._id_of), None)
            if size is None:
                return None
            ids.append(self._id_of[text[:size]])
            text = text[size:]
        return np.array(ids, np.int32)


def _complete(draft: _Draft, encoded: dict[bytes, Array]) -> Parts | None:
    try:
        return [np.concatenate([encoded[at] if isinstance(at, bytes) else at for at in part]) for part in draft.parts]
    except KeyError:
        return None


def _keeps_spaces(spec: Spec, texts: list[bytes]) -> bool:
    """Whether the texts of ids tell an encoder where words begin."""
    return spec.model.has_pieces and not any(spec.model.affixes) and any(b" " in text for text in texts)


def _spell_tokens(spec: Spec, ids: int, markers: Collection[int]) -> list[bytes]:
    """The text of each id, as the normalizer left it."""
    model, is_byte_level, (prefix, suffix), space = spec.model, spec.is_byte_level, spec.model.affixes, " "
    for step in flatten(spec.normalizer, spec.pre_tokenizer):
        match step:
            case Metaspace(marker) | Replace(" ", marker) if marker:
                space = marker

    def spell(token: str) -> bytes:
        bare = token.removeprefix(prefix).removesuffix(suffix)
        text = bare.translate(TO_LATIN_1).encode("latin-1", "replace") if is_byte_level else bare.encode()
        if not text or max(text) >= ord(WORD_START):
            return OPAQUE
        start = WORD_START * (not token.startswith(prefix))
        return start + text.replace(space.encode(), b" ") + WORD_END * bool(suffix and token.endswith(suffix))

    texts, vocabulary = [OPAQUE] * max(ids, spec.id_count), spec.ids
    for token, number in vocabulary.items():
        texts[number] = spell(token)
    for byte, token in enumerate(BYTE_TOKENS[: ord(WORD_START)] if model.byte_fallback else ()):
        if token in vocabulary:
            texts[vocabulary[token]] = bytes([byte])
    # Runs of white space are added tokens in GPT-NeoX and Gemma, and an editor's cursor is often inside one.
    added = [at.id for at in spec.added_tokens if at.special or at.lstrip or at.rstrip or not texts[at.id].isspace()]
    for number in [*added, *model.unknown_ids, *markers]:
        texts[number] = OPAQUE
    # With neither spaces nor affixes, nothing says where a word ends. Then a token is not cut.
    return texts if any(model.affixes) or _keeps_spaces(spec, texts) else [OPAQUE] * len(texts)


def _continuing(spec: Spec) -> Spec:
    """The same tokenizer for text from inside a document: it puts no space first, and strips none."""

    def without_prefix(step: Step) -> Step:
        if isinstance(step, Metaspace):
            return replace(step, prepend_scheme="never")
        return replace(step, add_prefix_space=False) if isinstance(step, ByteLevel) else step

    normalizers = [step for step in flatten(spec.normalizer) if not isinstance(step, Prepend | Strip)]
    splitters = [without_prefix(step) for step in flatten(spec.pre_tokenizer) if step.name != "WhitespaceSplit"]
    return replace(
        spec, normalizer=chain("normalizers", *normalizers), pre_tokenizer=chain("pretokenizers", *splitters)
    )
