"""From a batch of documents to ids, for any model."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.encode.dropped import DropCounter, DroppingEncoder, count_unmatched
from tokenmill.encode.prepared import PreparedModel
from tokenmill.encode.specials import ParseSpecial, parsing
from tokenmill.errors import TokenmillError
from tokenmill.execution.compiling import prepare
from tokenmill.jit.decorators import inline, kernel
from tokenmill.jit.intrinsics import store64
from tokenmill.spec.spec import Spec
from tokenmill.split.pipeline import Pipeline
from tokenmill.split.safe_cuts import recut
from tokenmill.split.sections import NO_TOKEN
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.ledger import Ledger
from tokenmill.text.strings import Strings, padded
from tokenmill.text.word_cache import MAX_JOINT, WordCache
from tokenmill.types import Array, Bytes, Int64s

BYTES_PER_BYTE = 32  # To encode one giant word.


class Encoded(NamedTuple):
    ids: Array
    lengths: Int64s  # Of each document, or of this part of one.
    special_spellings: Int64s  # For each of those, the places where a special token's spelling stayed text.
    mask: Bytes | None = None  # For conversations: 1 for each id that is a target.
    dropped: Int64s | None = None  # For each document, the characters that it lost. None if it can lose none.
    hashes: Array | None = None  # For conversations: that of each one's messages.


class Encoding(Protocol):
    """What a job needs of an encoder: `Encoder` for text, and `ChatEncoder` for conversations."""

    def chunks(self, shard: Shard, batch_bytes: int, memory: int | None = None) -> Iterator[Chunk]: ...

    def ledger(self, batch: Batch) -> Ledger: ...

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
        spec = parsing(spec, parse_special)
        self._pipeline = Pipeline(spec, parse_special=False)
        model = spec.model if isinstance(spec.model, PreparedModel) else PreparedModel(spec, None)
        prepare(Encoder, self._pipeline, model.encoder_class)
        self._model = model.encoder(hidden.union(spec.specials.values()))
        self._model.add_cuts(self._pipeline)
        self._prefix, self._suffix = np.array(prefix, np.int64), np.array(suffix, np.int64)
        highest = max([spec.id_count - 1, *prefix, *suffix])
        self._drops = DropCounter(cast(DroppingEncoder, self._model), dtype, highest) if spec.may_drop else None
        self._may_skip, self._is_byte_level = spec.may_skip, spec.is_byte_level
        self._dtype = self._drops.cached_dtype if self._drops else np.dtype(dtype)
        if len(prefix) + len(suffix) >= (limit := MAX_JOINT // self._dtype.itemsize):
            raise TokenmillError(f"this tokenizer adds {limit:,} tokens or more to a text; mend its post-processor")
        self._replacements = _replacements_of(spec, self._dtype)
        self._cache = WordCache(self._encode_words, cache_bytes)

    def chunks(self, shard: Shard, batch_bytes: int, memory: int | None = None) -> Iterator[Chunk]:
        """The shard's chunks, with long documents cut only where their ids cannot change."""
        return recut(self._pipeline, shard, batch_bytes, memory, BYTES_PER_BYTE)

    def ledger(self, batch: Batch) -> Ledger:
        return batch.ledger

    def encode(self, batch: Batch, as_text: Int64s | None = None) -> Encoded:
        """`as_text` is as for `Pipeline.split`."""
        words = self._pipeline.split(batch, as_text)
        sections, width, count = words.sections, self._dtype.itemsize, len(batch.documents)
        places = sections.followers, sections.documents, batch.documents.offsets
        frame = _Frame(width, self._prefix, self._suffix, *places, bool(batch.continued), bool(batch.continues))
        most = len(sections.begins) + count * (len(self._prefix) + len(self._suffix))
        joints = Strings(padded(width * most), np.zeros(len(sections.begins) + 2, np.int64))
        prefixes = np.zeros(count + 1, np.int64)
        _write_joints(frame, joints.text, joints.offsets, prefixes)
        ids = self._cache.translate(words.layout, joints)
        ends = ids.offsets[sections.documents] - prefixes
        ends[0] = 0
        found, lengths, dropped = ids.text[: ids.size].view(self._dtype), np.diff(ends) // width, None
        if self._drops:
            found, lengths, dropped = self._drops.remove_markers(found, lengths)
        if self._may_skip:
            dropped = count_unmatched(words, self._is_byte_level) + (0 if dropped is None else dropped)
        return Encoded(found, lengths, sections.special_spellings, dropped=dropped)

    def _encode_words(self, words: Strings) -> Strings:
        encode = self._drops.encode_marking if self._drops else self._model.encode_compact
        ids, offsets = encode(words, self._pipeline)
        if self._replacements:
            replaced = self._replacements.take(ids)
            return Strings(replaced.text, replaced.offsets[offsets])
        values = Strings(padded(len(ids) * self._dtype.itemsize), offsets * self._dtype.itemsize)
        values.text[: values.size].view(self._dtype)[:] = ids
        return values


def _replacements_of(spec: Spec, dtype: DTypeLike) -> Strings | None:
    """For each id, the bytes of the ids that replace it: itself, unless it is an unused piece. None if none is."""
    if not (spec.sentencepiece and (unused := dict(spec.sentencepiece.unused))):
        return None
    return Strings.of(np.array(unused.get(index, index), dtype).tobytes() for index in range(spec.id_count))


@kernel
def _write_joints(frame: _Frame, joints: Bytes, offsets: Int64s, prefixes: Int64s) -> None:
    """Writes the ids that go before the first section and after each, as bytes, so that the words' need not move.

        documents   <s> a [X] b </s>   <s> c </s>
        joints      <s>   [X]   </s> <s>     </s>

    A document's prefix thus ends the joint before it. `prefixes` gets the size of each.
    """
    size, count = 0, len(prefixes) - 1
    for document in range(count):
        is_empty = frame.text_offsets[document + 1] == frame.text_offsets[document]
        if not is_empty and (document > 0 or not frame.continued):
            size = _put_ids(frame.prefix, frame.width, joints, size)
            prefixes[document] = frame.width * len(frame.prefix)
        for section in range(frame.documents[document], frame.documents[document + 1]):
            offsets[section + 1] = size
            store64(joints, size, frame.followers[section])
            size += frame.width * (frame.followers[section] != NO_TOKEN)
        if not is_empty and (document < count - 1 or not frame.continues):
            size = _put_ids(frame.suffix, frame.width, joints, size)
    offsets[len(offsets) - 1] = size


@inline
def _put_ids(ids: Int64s, width: int, target: Bytes, size: int) -> int:
    """Ids are little-endian, so a narrow one is the start of a wide one."""
    for token in ids:
        store64(target, size, token)
        size += width
    return size
