"""BPE encoding of distinct words, with the ids of `tokenizers`.

Words are first split further, wherever no merge can reach across. Short words repeat, and so hit the word cache.
"""

from copy import copy
from dataclasses import replace
from itertools import chain
from operator import add, itemgetter
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.errors import TextError, TokenmillError
from tokenmill.jit import replay
from tokenmill.jit.calls import Call
from tokenmill.jit.intrinsics import BLOCK, load8, load64, unsigned
from tokenmill.jit.kernels import kernel, uses
from tokenmill.models.algorithms import MAX_VOCABULARY, BoundEncoder, WordEncoder
from tokenmill.models.bpe.apply import MergeScratch, apply_merges
from tokenmill.models.bpe.ranks import NO_RANK, Ranks, build_ranks, find_last_merges
from tokenmill.models.bpe.symbols import NO_ID, Symbols, read_symbols
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.sections import Words
from tokenmill.spec.models import Affixes, Bpe
from tokenmill.spec.steps import BYTE_CHARACTERS, BYTE_LEVEL, BYTE_OF
from tokenmill.text.bits import mask_multibyte_leads
from tokenmill.text.hashing import ABSENT, StringIndex, StringTable, find_string
from tokenmill.text.strings import NewWords, Strings
from tokenmill.types import Array, Bits, Bytes, Ids, Int32s, Int64s

_LONGEST_TRIED = 256  # Bytes of a token whose last merge is looked for.


class _Tables(NamedTuple):
    symbols: Symbols
    byte_ids: Int32s  # Empty, unless each byte of the words is a symbol.
    whole: StringTable  # Words that are one token, whatever the merges would make of them,
    whole_ids: Int32s  # and their ids.
    ranks: Ranks


class _Work(NamedTuple):
    """By word, but for `symbols`."""

    symbols: Int32s
    ends: Int64s
    lengths: Int64s
    dropped: Int64s  # The characters that have no symbol,
    examples: Int64s  # and the code point of one of them.
    merging: MergeScratch


def _index_whole_words(ids: dict[str, int] | dict[bytes, int]) -> tuple[StringTable, Int32s]:
    return StringIndex(Strings.of(ids)).table, np.array([*ids.values()], np.int32)


@uses(build_ranks, Symbols, StringIndex)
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
        self._tables = _Tables(self._symbols, np.empty(0, np.int32), *_index_whole_words(whole), build_ranks(merges))
        self._joinable_pairs = find_joinable_pairs(vocab, merges) if is_plain and not model.ignore_merges else None
        byte_ids = np.array([self._symbols.id_of(character) for character in BYTE_CHARACTERS], np.int32)
        self._by_bytes: _Tables | None = None
        if is_plain and NO_ID not in byte_ids:
            compact = {
                bytes(map(BYTE_OF.__getitem__, each)): whole[each] for each in whole if {*each} <= BYTE_OF.keys()
            }
            self._by_bytes = _Tables(self._symbols, byte_ids, *_index_whole_words(compact), self._tables.ranks)

    def add_cuts(self, pipeline: Pipeline) -> None:
        if self._joinable_pairs is not None:
            ids = np.array([self._symbols.id_of(piece.decode(errors="ignore")) for piece in pipeline.byte_map])
            add_safe_cuts(pipeline, self._joinable_pairs, (ids != NO_ID) | (self._symbols.byte_ids != NO_ID).all())

    def encode(self, words: Strings) -> tuple[Ids, Int64s]:
        return self.encode_counting(words)[:2]

    def encode_counting(self, words: Strings) -> tuple[Ids, Int64s, Int64s]:
        """As `encode`, and the number of characters that each word lost."""
        work = self._new_work(new := NewWords.of(words), int(words.lengths.max(initial=0)))
        _encode(self._tables, new, work)
        dropped, example = work.dropped, int(work.examples.max(initial=0))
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
        return work.symbols[: work.ends[-1]].view(np.uint32), work.ends, dropped

    def bind(self, words: NewWords, longest: int) -> BoundEncoder:
        work = self._new_work(words, longest)
        return BoundEncoder(Call(_encode, self._tables, words, work), work.symbols.view(np.uint32), work.ends)

    def for_compact(self, pipeline: Pipeline) -> "BpeEncoder | None":
        """In a byte-level vocabulary each byte is a symbol, so the byte map need not be applied."""
        if not self._by_bytes or pipeline.byte_map != BYTE_LEVEL:
            return None
        compact = copy(self)
        compact._tables = self._by_bytes
        return compact

    def _new_work(self, words: NewWords, longest: int) -> _Work:
        per_byte = self._symbols.per_byte
        lengths, dropped, examples = np.zeros((3, len(words.offsets) - 1), np.int64)
        symbols, ends = np.empty(len(words.text) * per_byte, np.int32), np.zeros_like(words.offsets)
        return _Work(symbols, ends, lengths, dropped, examples, MergeScratch.of(longest * per_byte))


@kernel
def _encode(tables: _Tables, words: NewWords, work: _Work) -> bool:
    """Writes each word's ids to `symbols[ends[word] : ends[word + 1]]`. Returns whether no character was dropped."""
    count, size, dropped = words.filled[0], 0, 0
    for word in range(count):
        begin, end, first = words.offsets[word], words.offsets[word + 1], size
        whole = find_string(tables.whole, words.text, begin, end - begin) if len(tables.whole_ids) else ABSENT
        work.dropped[word] = 0
        if whole != ABSENT:
            work.symbols[size] = tables.whole_ids[whole]
            size += 1
        elif len(tables.byte_ids):
            for position in range(begin, end):
                work.symbols[unsigned(size)] = tables.byte_ids[unsigned(load8(words.text, position))]
                size += 1
        else:
            read = read_symbols(tables.symbols, words.text, begin, end, work.symbols, size)
            size, work.dropped[word], work.examples[word] = read
            dropped += work.dropped[word]
        work.ends[word + 1], work.lengths[word] = size, size - first
    apply_merges(tables.ranks, work.symbols, work.ends, work.lengths[:count], work.merging)
    return dropped == 0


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
    read, offsets = symbols.read(tokens, np.where(is_tried, NO_ID, ids))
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

    @replay.replayable
    def cut(words: Words) -> Words:
        starts = replay.copy(words.starts)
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
