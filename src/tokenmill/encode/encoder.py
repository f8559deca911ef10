"""From a batch of documents to ids, for any model, with a count of the characters that get no id."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.encode.framing import ParseSpecial, apply_parse_special
from tokenmill.errors import TokenmillError
from tokenmill.execution.compiling import prepare
from tokenmill.jit.calls import NO_CALL, Call, run_call
from tokenmill.jit.intrinsics import BLOCK, bytes_between, bytes_equal, count_bits, low_bits, store64, unsigned
from tokenmill.jit.kernels import inline, kernel, uses
from tokenmill.models.algorithms import WordEncoder, build_word_encoder, get_encoder_class
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.pretokenize.safe_cuts import recut
from tokenmill.pretokenize.sections import NO_TOKEN, Sections, Words
from tokenmill.spec.models import BYTE_TOKENS, Model
from tokenmill.spec.spec import Spec
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.bits import mask_continuations
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import NewWords, Strings, offsets_of, padded
from tokenmill.text.word_cache import MAX_SEPARATOR_BYTES, Translator, WordCache
from tokenmill.text.word_groups import WordLayout
from tokenmill.types import Array, Bytes, Ids, Int32s, Int64s

BYTES_PER_BYTE = 32  # To encode one giant word.


_TAB, _RETURN, _SPACE = b"\t\r "


class PreparedModel(Model):
    """Stands in for `spec.model`. Once it has built its encoder it lets the vocabulary go, and pickles as arrays.

    Given `names`, it knows those tokens, the unknown token, and those that the post-processor adds.
    """

    def __init__(self, spec: Spec, names: Collection[str] | None, *, with_widths: bool = False) -> None:
        self._whole: Model | None = (model := spec.model)
        self._encoder: tuple[frozenset[int], WordEncoder] | None = None
        self.encoder_class, self._id_count = get_encoder_class(model), model.id_count
        self.unk_token, self.byte_fallback = model.unk_token, model.byte_fallback
        self._may_drop = spec.may_drop
        self.widths = measure_token_widths(spec) if with_widths else np.empty(0, np.int32)
        if names is not None:
            kept, numbers = {*names, model.unk_token}, {number for ids in spec.surroundings() for number in ids}
            self.vocab = {token: number for token, number in model.ids.items() if token in kept or number in numbers}

    @property
    def id_count(self) -> int:
        return self._id_count

    @property
    def is_built(self) -> bool:
        return self._whole is None

    def may_drop(self, gets_bytes: bool) -> bool:
        return self._may_drop

    def encoder(self, hidden: frozenset[int]) -> WordEncoder:
        if self._whole:
            self._encoder, self._whole = (hidden, build_word_encoder(self._whole, hidden)), None
        if self._encoder is None or self._encoder[0] != hidden:
            raise ValueError("a prepared model serves one choice of hidden ids")
        return self._encoder[1]


def measure_token_widths(spec: Spec) -> Int32s:
    """The bytes of normalised text that each id stands for. Those of a word add up to the same, however it is cut."""
    widths, (prefix, suffix), ids = np.zeros(spec.id_count, np.int32), spec.model.affixes, spec.model.ids
    bare = [token.removeprefix(prefix).removesuffix(suffix) for token in ids] if prefix or suffix else ids
    widths[list(ids.values())] = list(map(len, bare if spec.is_byte_level else map(str.encode, bare)))
    if spec.model.byte_fallback:
        widths[[ids[token] for token in BYTE_TOKENS if token in ids]] = 1
    for token in spec.added_tokens:
        widths[token.id] = len(token.content.encode())
    return widths


class Encoded(NamedTuple):
    ids: Array
    lengths: Int64s  # Of each document, or of this part of one.
    special_spellings: Int64s  # For each of those, the places where a special token's text was not parsed.
    mask: Bytes | None = None  # For conversations: 1 for each id that is a target.
    dropped: Int64s | None = None  # For each document, the characters that it lost. None if it can lose none.
    hashes: Array | None = None  # For conversations: that of each one's messages.


class Encoding(Protocol):
    """What a job needs of an encoder: `Encoder` for text, and `ChatEncoder` for conversations."""

    def chunks(self, shard: Shard, batch_bytes: int, memory: int | None = None) -> Iterator[Chunk]: ...

    def statistics(self, batch: Batch) -> Statistics: ...

    def encode(self, batch: Batch) -> Encoded: ...


class _Frame(NamedTuple):
    """What goes round and between the ids of a batch's sections."""

    width: int  # Of an id, in bytes.
    prefix: Int64s
    suffix: Int64s
    followers: Int64s  # For each section, the added token after it, or NO_TOKEN.
    documents: Int64s  # For each document, its first section.
    text_offsets: Int64s  # Of the documents, to tell the empty ones.
    continued: bool
    continues: bool


@uses(WordCache)
class Encoder:
    """Encodes batches, on any number of threads, which share one word cache of `cache_bytes`.

    `prefix` and `suffix` go round each document that is not empty. The model never makes the `hidden` ids from text,
    nor those of the special tokens that are not parsed.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        parse_special: ParseSpecial = False,
        hidden: frozenset[int] = frozenset(),
        prefix: Sequence[int] = (),
        suffix: Sequence[int] = (),
        dtype: DTypeLike = np.uint32,
        cache_bytes: int = 64 << 20,
    ) -> None:
        spec = apply_parse_special(spec, parse_special)
        self.pipeline = Pipeline(spec, parse_special=False)
        model = spec.model if isinstance(spec.model, PreparedModel) else PreparedModel(spec, None)
        prepare(Encoder, self.pipeline, model.encoder_class)
        self._model = model.encoder(hidden.union(spec.specials.values()))
        self._model.add_cuts(self.pipeline)
        self._prefix, self._suffix = np.array(prefix, np.int64), np.array(suffix, np.int64)
        highest = max([spec.id_count - 1, *prefix, *suffix])
        self.drops = DropCounter(cast(DroppingEncoder, self._model), dtype, highest) if spec.may_drop else None
        self._may_skip, self._is_byte_level = spec.may_skip, spec.is_byte_level
        self._dtype = self.drops.cached_dtype if self.drops else np.dtype(dtype)
        if len(prefix) + len(suffix) >= (limit := MAX_SEPARATOR_BYTES // self._dtype.itemsize):
            raise TokenmillError(f"this tokenizer adds {limit:,} tokens or more to a text; mend its post-processor")
        self._replacements = _build_replacements(spec, self._dtype)
        self._compact_model = self._model.for_compact(self.pipeline)
        self.cache = WordCache(self._encode_words, cache_bytes, None if self._replacements else self._bind)

    def chunks(self, shard: Shard, batch_bytes: int, memory: int | None = None) -> Iterator[Chunk]:
        """The shard's chunks, with long documents cut only where their ids cannot change."""
        return recut(self.pipeline, shard, batch_bytes, memory, BYTES_PER_BYTE)

    def statistics(self, batch: Batch) -> Statistics:
        return batch.statistics

    def encode(self, batch: Batch, as_text: Int64s | None = None) -> Encoded:
        """`as_text` is as for `Pipeline.split`."""
        words = self.pipeline.split(batch, as_text)
        sections, width = words.sections, self._dtype.itemsize
        separator_ids, prefixes = self.write_separator_ids(sections, batch)
        ids = self.cache.translate(words.layout, separator_ids)
        ends = ids.offsets[sections.documents] - prefixes
        ends[0] = 0
        found, lengths, dropped = ids.text[: ids.size].view(self._dtype), (ends[1:] - ends[:-1]) // width, None
        if self.drops:
            found, lengths, dropped = self.drops.remove_markers(found, lengths)
        if self._may_skip:
            dropped = count_unmatched(words, self._is_byte_level) + (0 if dropped is None else dropped)
        return Encoded(found, lengths, sections.special_spellings, dropped=dropped)

    def write_separator_ids(self, sections: Sections, batch: Batch) -> tuple[Strings, Int64s]:
        """The ids that go before the first section and after each, and the size of each document's prefix."""
        width, count = self._dtype.itemsize, len(batch.documents)
        places = sections.followers, sections.documents, batch.documents.offsets
        frame = _Frame(width, self._prefix, self._suffix, *places, bool(batch.continued), bool(batch.continues))
        most = len(sections.begins) + count * (len(self._prefix) + len(self._suffix))
        separator_ids = Strings(padded(width * most), np.zeros(len(sections.begins) + 2, np.int64))
        prefixes = np.zeros(count + 1, np.int64)
        _write_separator_ids(frame, separator_ids.text, separator_ids.offsets, prefixes)
        return separator_ids, prefixes

    def _encode_words(self, words: Strings) -> Strings:
        if self._compact_model:
            ids, offsets = self._compact_model.encode(words)
        else:
            encode = self.drops.encode_marking if self.drops else self._model.encode
            ids, offsets = encode(self.pipeline.map_bytes(words))
        if self._replacements:
            replaced = self._replacements.take(ids)
            return Strings(replaced.text, replaced.offsets[offsets])
        values = Strings(padded(len(ids) * self._dtype.itemsize), offsets * self._dtype.itemsize)
        values.text[: values.size].view(self._dtype)[:] = ids
        return values

    def _bind(self, words: NewWords) -> Translator:
        """The usual case of `_encode_words`, as one kernel."""
        mapped, mapping = (words, None) if self._compact_model else self.pipeline.byte_mapper.bind(words)
        model, width = (self._compact_model or self._model).bind(mapped, len(mapped.text)), self._dtype.itemsize
        values = Strings(padded(len(model.ids) * width), np.zeros_like(words.offsets))
        calls = mapping.frame if mapping else NO_CALL, model.call.frame
        arguments = *calls, words.filled, model.ids, model.ends, width, values.text, values.offsets
        return Translator(Call(_encode_new_words, *arguments), values, (mapping, model))


@kernel
def _encode_new_words(
    mapping: Int64s, model: Int64s, count: Int64s, ids: Ids, ends: Int64s, width: int, values: Bytes, offsets: Int64s
) -> bool:
    """Calls the byte map, if there is one, and the model. Then writes the model's `ids` in `width` bytes each."""
    if (len(mapping) > 0 and not run_call(mapping)) or not run_call(model):
        return False
    for word in range(count[0] + 1):
        offsets[word] = ends[word] * width
    for index in range(ends[count[0]]):
        store64(values, index * width, ids[unsigned(index)])
    return True


def _build_replacements(spec: Spec, dtype: DTypeLike) -> Strings | None:
    """For each id, the bytes of the ids that replace it: itself, unless it is an unused piece. None if none is."""
    if not (spec.sentencepiece and (unused := dict(spec.sentencepiece.unused))):
        return None
    return Strings.of(np.array(unused.get(index, index), dtype).tobytes() for index in range(spec.id_count))


@kernel
def _write_separator_ids(frame: _Frame, separator_ids: Bytes, offsets: Int64s, prefixes: Int64s) -> None:
    """Writes the ids that go before the first section and after each, as bytes, so that the words' need not move.

        documents   <s> a [X] b </s>   <s> c </s>
        separators  <s>   [X]   </s> <s>     </s>

    A document's prefix thus ends the separator before it. `prefixes` gets the size of each.
    """
    size, count = 0, len(prefixes) - 1
    for document in range(count):
        is_empty = frame.text_offsets[document + 1] == frame.text_offsets[document]
        if not is_empty and (document > 0 or not frame.continued):
            size = _put_ids(frame.prefix, frame.width, separator_ids, size)
            prefixes[document] = frame.width * len(frame.prefix)
        for section in range(frame.documents[document], frame.documents[document + 1]):
            offsets[section + 1] = size
            store64(separator_ids, size, frame.followers[section])
            size += frame.width * (frame.followers[section] != NO_TOKEN)
        if not is_empty and (document < count - 1 or not frame.continues):
            size = _put_ids(frame.suffix, frame.width, separator_ids, size)
    offsets[len(offsets) - 1] = size


@inline
def _put_ids(ids: Int64s, width: int, target: Bytes, size: int) -> int:
    """Ids are little-endian, so a narrow one is the start of a wide one."""
    for token in ids:
        store64(target, size, token)
        size += width
    return size


class DroppingEncoder(Protocol):
    def encode_counting(self, words: Strings) -> tuple[Ids, Int64s, Int64s]:
        """All ids, the offsets of each word's, and the characters that each word lost."""


class DropCounter:
    """Counts the characters that a BPE model has no token, no byte fallback and no unknown token for. Thread-safe.

    The model sees each distinct word once, so the count must travel through the word cache. A word's ids are followed
    there by one marker for each character that it lost, and the markers are counted and taken out of each batch's ids:

        words     "the"   "ре"     "mill"
        cached    17      M M      4 9
        result    17 4 9, and 2 dropped characters

    `cached_dtype` is `dtype`, or a wider type if the ids leave no value free for the marker.
    """

    def __init__(self, model: DroppingEncoder, dtype: DTypeLike, highest_id: int) -> None:
        self._model, self._dtype = model, np.dtype(dtype)
        has_capacity = highest_id < np.iinfo(self._dtype.name).max
        self.cached_dtype = self._dtype if has_capacity else np.dtype(np.uint32)
        self._marker = np.iinfo(self.cached_dtype.name).max
        self.has_marked = False  # Until it has, no batch is searched.

    def encode_marking(self, words: Strings) -> tuple[Ids, Int64s]:
        """As `WordEncoder.encode`, with the markers."""
        ids, offsets, dropped = self._model.encode_counting(words)
        if not dropped.any():
            return ids, offsets
        self.has_marked = True
        return np.insert(ids, np.repeat(offsets[1:], dropped), self._marker), offsets + offsets_of(dropped)

    def remove_markers(self, ids: Array, lengths: Int64s) -> tuple[Array, Int64s, Int64s]:
        """The ids and lengths of some documents without the markers, and how many each document had."""
        dropped = np.zeros(len(lengths), np.int64)
        if self.has_marked and (is_marker := ids == self._marker).any():
            starts, is_filled = offsets_of(lengths)[:-1], lengths > 0
            dropped[is_filled] = np.add.reduceat(is_marker, starts[is_filled], dtype=np.int64)
            ids = ids[~is_marker]
        return ids.astype(self._dtype, copy=False), lengths - dropped, dropped


def count_unmatched(words: Words, is_byte_level: bool) -> Int64s:
    """For each document, the characters, or else the bytes, that are in no word. ASCII white space does not count."""
    counts = np.zeros(len(words.sections.begins), np.int64)
    if words.gaps.any():
        _count_in_gaps(words.layout, is_byte_level, counts)
    return np.diff(offsets_of(counts)[words.sections.documents])


@kernel
def _count_in_gaps(words: WordLayout, counts_bytes: bool, counts: Int64s) -> None:
    """Fills `counts` [sections]. Each byte of a gap has its bit in `words.gaps`."""
    for section in range(len(counts)):
        begin, end = words.begins[section], words.ends[section]
        for base in range(begin - begin % BLOCK, end, BLOCK):
            inside = low_bits(end - base) & ~low_bits(max(begin - base, 0))
            blank = bytes_between(words.text, base, _TAB, _RETURN) | bytes_equal(words.text, base, _SPACE)
            lost = words.gaps[base >> 6] & inside & ~blank
            counts[section] += count_bits(lost if counts_bytes else lost & ~mask_continuations(words.text, base))
