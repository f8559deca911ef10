"""BPE encoding of distinct words, with the ids of `tokenizers`.

Words are first split further, wherever no merge can reach across. Short words repeat, and so hit the word cache.
"""

from dataclasses import replace
from itertools import chain
from operator import add, itemgetter

import numpy as np

from tokenmill import progress
from tokenmill.errors import TextError, TokenmillError
from tokenmill.jit.intrinsics import BLOCK, load8, load64
from tokenmill.jit.kernels import kernel, uses
from tokenmill.models.algorithms import MAX_VOCABULARY, WordEncoder
from tokenmill.models.bpe.apply import apply_merges
from tokenmill.models.bpe.ranks import NO_RANK, build_ranks, find_last_merges
from tokenmill.models.bpe.symbols import NO_ID, Symbols, read_bytes
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.sections import Words
from tokenmill.spec.models import Affixes, Bpe
from tokenmill.spec.steps import BYTE_CHARACTERS, BYTE_LEVEL, BYTE_OF
from tokenmill.text.bits import mask_multibyte_leads
from tokenmill.text.hashing import StringIndex
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Bits, Bytes, Ids, Int32s, Int64s

_LONGEST_TRIED = 256  # Bytes of a token whose last merge is looked for.


class _WholeWords:
    """Words that are one token, whatever the merges would make of them."""

    def __init__(self, ids: dict[str, int] | dict[bytes, int]) -> None:
        self._index = StringIndex(Strings.of(ids)) if ids else None
        self._ids = np.array([*ids.values(), NO_ID], np.int32)

    def find(self, words: Strings) -> Int32s:
        """The id of each word, or NO_ID."""
        return self._ids[self._index.find(words)] if self._index else np.full(len(words), NO_ID, np.int32)


@uses(apply_merges, build_ranks, read_bytes, StringIndex)
class BpeEncoder(WordEncoder):
    def __init__(self, model: Bpe, hidden: frozenset[int]) -> None:
        self._unk_token, vocab, affixes = model.unk_token, model.vocab, model.affixes
        if max(len(model.merges), max(vocab.values(), default=0)) >= MAX_VOCABULARY:
            raise TokenmillError(f"this tokenizer is past tokenmill's limit of {MAX_VOCABULARY:,} ids or merges")
        self._symbols, merges = Symbols.of(model, hidden), tabulate_merges(model, affixes, hidden)
        self.fallback_ids, self._said_dropped = self._symbols.fallback_ids, False
        # In a plain model a merged token is just its characters. That fails where a word's edges matter, a character's
        # fallback token may merge, or tokens share an id.
        is_plain = not (
            any(affixes) or np.isin(merges[:, :2], self.fallback_ids).any() or len(set(vocab.values())) < len(vocab)
        )
        whole = vocab if model.ignore_merges else {}
        if is_plain and (model.ignore_merges or len(merges) > len(vocab)):
            merges, unmade = _find_needed_merges(self._symbols, merges, vocab)
            whole = unmade if model.ignore_merges else {}
        whole = {token: index for token, index in whole.items() if index not in hidden}
        self._ranks, self._whole = build_ranks(merges), _WholeWords(whole)
        self._joinable_pairs = find_joinable_pairs(vocab, merges) if is_plain and not model.ignore_merges else None
        byte_ids = np.array([self._symbols.id_of(character) for character in BYTE_CHARACTERS], np.int32)
        self._by_bytes = None
        if is_plain and NO_ID not in byte_ids:
            compact = {
                bytes(map(BYTE_OF.__getitem__, each)): whole[each] for each in whole if {*each} <= BYTE_OF.keys()
            }
            self._by_bytes = byte_ids, _WholeWords(compact)

    def add_cuts(self, pipeline: Pipeline) -> None:
        if self._joinable_pairs is not None:
            ids = np.array([self._symbols.id_of(piece.decode(errors="ignore")) for piece in pipeline.byte_map])
            add_safe_cuts(pipeline, self._joinable_pairs, (ids != NO_ID) | (self._symbols.byte_ids != NO_ID).all())

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        return self.encode_counting(words)[:2]

    def encode_counting(self, words: Strings) -> tuple[Ids, Int64s, Int64s]:
        """As `encode`, and the number of characters that each word lost."""
        symbols, offsets, dropped, example = self._symbols.read(words, self._whole.find(words))
        if self._unk_token is not None and dropped.any():
            raise TextError(
                f"cannot encode {_describe_character(example)}: it needs the unknown token {self._unk_token!r}, "
                "which the BPE vocabulary lacks; add that token to the vocabulary"
            )
        if not self._said_dropped and dropped.any():
            self._said_dropped = True
            progress.note(
                f"this tokenizer has no token for {_describe_character(example)}, no byte fallback for it and no "
                "unknown token; such characters are left out, as in the tokenizers library"
            )
        return *self._merged(symbols, offsets, np.diff(offsets)), dropped

    def encode_compact(self, words: Strings, pipeline: Pipeline) -> tuple[Ids, Int64s]:
        """In a byte-level vocabulary each byte is a symbol, so the byte map need not be applied."""
        if not self._by_bytes or pipeline.byte_map != BYTE_LEVEL:
            return super().encode_compact(words, pipeline)
        symbols, whole, lengths = read_bytes(words, self._by_bytes[0]), self._by_bytes[1].find(words), words.lengths
        found = np.flatnonzero(whole != NO_ID)
        symbols[words.offsets[found]], lengths[found] = whole[found], 1
        return self._merged(symbols, words.offsets.copy(), lengths)

    def _merged(self, symbols: Int32s, offsets: Int64s, lengths: Int64s) -> tuple[Ids, Int64s]:
        apply_merges(self._ranks, symbols, offsets, lengths)
        return symbols[: offsets[-1]].view(np.uint32), offsets


def _describe_character(code: int) -> str:
    byte = BYTE_CHARACTERS.index(chr(code)) if code > 0xFF and chr(code) in BYTE_CHARACTERS else None
    return f"U+{code:04X}" + ("" if byte is None else f" (in a byte-level vocabulary, the byte 0x{byte:02X})")


def tabulate_merges(model: Bpe, affixes: Affixes, hidden: frozenset[int]) -> Int32s:
    """Left id, right id and resulting id, by rank."""
    lefts, rights = (list(map(itemgetter(side), model.merges)) for side in (0, 1))
    columns = lefts, rights, map(affixes.join if affixes.prefix else add, lefts, rights)
    merges = np.stack([np.fromiter(map(model.vocab.__getitem__, column), np.int32) for column in columns], 1)
    return merges[~np.isin(merges[:, 2], list(hidden))]


def _find_needed_merges(symbols: Symbols, merges: Int32s, vocab: dict[str, int]) -> tuple[Int32s, dict[str, int]]:
    """The merges that can happen, and the tokens that they may fail to make of their own text, in a plain model.

    Of Llama 3's 280,000 merges that leaves 127,000, and under 1,000 tokens. Tables of that size stay in the cache.
    """
    tokens, ids = Strings.of(vocab), np.fromiter(vocab.values(), np.int32)
    is_tried = tokens.lengths <= _LONGEST_TRIED
    read, offsets, *_ = symbols.read(tokens, np.where(is_tried, NO_ID, ids))
    last = find_last_merges(build_ranks(merges), read, offsets, ids)
    is_needed = np.isin(merges[:, 2], ids[~is_tried])
    is_needed[last[last != NO_RANK]] = True
    unmade = np.flatnonzero(last == NO_RANK)
    return merges[is_needed], dict(zip(tokens.take(unmade).to_list(), ids[unmade].tolist(), strict=True))


def find_joinable_pairs(vocab: dict[str, int], merges: Int32s) -> set[tuple[str, str]]:
    """The pairs of characters that some merge joins: `th` + `ere` joins `h` and `e`."""
    firsts, lasts = np.full((2, max(vocab.values(), default=0) + 1), "", object)
    ids = np.fromiter(vocab.values(), np.int64)
    firsts[ids], lasts[ids] = (list(map(itemgetter(edge), vocab)) for edge in (slice(1), slice(-1, None)))
    return set(zip(lasts[merges[:, 0]].tolist(), firsts[merges[:, 1]].tolist(), strict=True))


def add_safe_cuts(pipeline: Pipeline, joinable_pairs: set[tuple[str, str]], sure: Array) -> None:
    """Has `pipeline` cut between any two bytes that are `sure` to become symbols, and that no merge joins.

    Two symbols end up in one token only through a merge whose left part ends with the one and whose right part
    starts with the other. Without such a merge, both sides encode on their own.
    """
    compact = {piece.decode(errors="ignore"): bytes([byte]) for byte, piece in enumerate(pipeline.byte_map)}
    seen = {each: compact.get(each) or each.encode() or b"\0" for each in set(chain.from_iterable(joinable_pairs))}
    cuts = np.outer(sure, sure).astype(np.uint8)  # By the byte after, then the byte before.
    cuts[[seen[after][0] for _, after in joinable_pairs], [seen[before][-1] for before, _ in joinable_pairs]] = False
    if pipeline.byte_map != BYTE_LEVEL:
        cuts[0x80:0xC0] = False  # Never inside a character.

    def cut(words: Words) -> Words:
        starts = words.starts.copy()
        _cut(words.sections.text, words.sections.size, cuts.ravel(), pipeline.splits, starts)
        return replace(words, starts=starts)

    pipeline.refine(cut)


@kernel
def _cut(text: Bytes, size: int, cuts: Bytes, skip_ascii: bool, starts: Bits) -> None:
    """Sets the bit of `starts` at each cut. Two bytes read as one little-endian number index `cuts[after, before]`.

    A pipeline that splits leaves ASCII words short enough; Chinese and Japanese ones are whole clauses.
    """
    for base in range(0, size, BLOCK):
        if skip_ascii and not mask_multibyte_leads(text, base, size):
            continue
        mask = load8(cuts, load64(text, base - 1) & 0xFFFF) if base else 0
        for bit in range(1, BLOCK):
            mask |= load8(cuts, load64(text, base + bit - 1) & 0xFFFF) << bit
        starts[base >> 6] |= mask
