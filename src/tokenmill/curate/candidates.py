"""Copies the documents that may be compared to temporary files, from which kernels read them in any order."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.curate.content import Content, find_unknown_ids, make_unique
from tokenmill.curate.scan import ID_BYTES, IdBatch, cut_batches
from tokenmill.curate.shingles import PAD, SHINGLE, count_bitmap_words, count_slots, index_shingles
from tokenmill.curate.spill import WORD, ScratchSpace, write_at
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import MIB, THREAD_BYTES, Resources, RunOptions
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.intrinsics import copy_bytes
from tokenmill.jit.kernels import kernel
from tokenmill.store.reader import Documents
from tokenmill.store.view import RUN
from tokenmill.types import Bytes, Ids, Int64s

PLACE_BYTES = 2 * WORD  # For each document: the address of its ids; then their number, above that of its shingles.
SIZE_BITS = 32
MAX_TOKENS = 2**31 - 1
SPAN_TOKENS = 1 << 12  # Reading one document on its own costs as much as reading so many ids with the others.


class Candidates(NamedTuple):
    ids: ScratchSpace
    places: ScratchSpace
    longest: int


def fit_threads(resources: Resources, longest: int, is_near: bool) -> Resources:
    """Each thread may hold two of the longest documents, and a table of the shingles of one."""
    size = longest * (2 * ID_BYTES + 2) + is_near * count_slots(longest) * WORD
    if longest > MAX_TOKENS:
        raise TokenmillError(
            f"a document of {longest:,} tokens is too long to compare; leave out those of over {MAX_TOKENS:,} first"
        )
    if size <= THREAD_BYTES // 2:
        return resources
    if (lacking := size + THREAD_BYTES - resources.free) > 0:
        raise TokenmillError(
            f"comparing a document of {longest:,} tokens needs more memory than the {resources.memory // MIB}M "
            f"allowed; give --memory {(resources.memory + lacking) // MIB + 1}M"
        )
    return replace(resources, threads=min(resources.threads, resources.free // (size + THREAD_BYTES)))


def find_longest(documents: Documents) -> int:
    return max((int(lengths.max()) for lengths in documents.lengths(RUN)), default=0)


def fit_scan(documents: Documents, options: RunOptions) -> RunOptions:
    """For a scan that reads each document whole."""
    return replace(options, resources=fit_threads(options.resources, find_longest(documents), False))


def copy_candidates(
    documents: Documents, content: Content, is_member: Bytes, is_near: bool, resources: Resources
) -> Candidates:
    """All is checked against the stores' checksums as it is read.

    An unknown token may stand for any text, so it makes no documents similar. Signatures count it as any other id,
    which can only make more candidates.
    """
    unknown_ids = find_unknown_ids(documents) if is_near else []
    longest, first = SHINGLE, 0
    for lengths in documents.lengths(RUN):
        longest = max(longest, int((lengths * is_member[first : first + RUN]).max()))
        first += RUN
    found = Candidates(ScratchSpace(resources.threads), ScratchSpace(), longest)

    def copy(batch: IdBatch) -> None:
        if len(chosen := np.flatnonzero(is_member[batch.first : batch.first + len(batch)])):
            ids, starts, stops = _read_some(batch, chosen)
            content.strip(documents, chosen + batch.first, ids, starts, stops)
            for unknown in unknown_ids:
                make_unique(ids, unknown, batch.start)
            lengths = np.maximum(stops - starts, SHINGLE)
            size, most = int(lengths.sum()), int(lengths.max())
            table, bitmap = (np.empty(count * is_near, np.int64) for count in (count_slots(most), most // 16 + 1))
            out, packed = np.empty(size + size // 8, np.uint32), np.empty((len(chosen), 2), np.int64)
            packed[:, 0] += found.ids.append(out[: _pack(ids, starts, stops, table, bitmap, out, packed.ravel())])
            places = np.zeros((len(batch), 2), np.int64)
            places[chosen] = packed
            write_at(found.places.start + batch.first * PLACE_BYTES, places)
        phase.advance(batch.tokens)

    with progress.phase("reading candidates", documents.tokens, "tokens") as phase:
        batches = cut_batches(documents, resources, documents.lengths(RUN))
        for _ in ordered_map(copy, batches, fit_threads(resources, longest, is_near).threads):
            pass
    return found


def _read_some(batch: IdBatch, chosen: Int64s) -> tuple[Ids, Int64s, Int64s]:
    starts, stops = batch.offsets[chosen], batch.offsets[chosen + 1]
    lengths = stops - starts
    if len(chosen) * SPAN_TOKENS + lengths.sum() > batch.tokens:
        return batch.read(), starts, stops
    ids = batch.documents.read(zip((starts + batch.start).tolist(), lengths.tolist(), strict=True))
    return ids.astype(np.uint32), lengths.cumsum() - lengths, lengths.cumsum()


@kernel
def _pack(ids: Ids, starts: Int64s, stops: Int64s, table: Int64s, bitmap: Int64s, out: Ids, places: Int64s) -> int:
    """Puts the documents end to end, each padded to one shingle, and gives the end. Addresses count from `out`.

    If there is a table, their shingles are counted, and each is followed by their bitmap.
    """
    end = 0
    for at in range(len(starts)):
        size = stops[at] - starts[at]
        length = max(size, SHINGLE)
        copy_bytes(out, end * ID_BYTES, ids, starts[at] * ID_BYTES, size * ID_BYTES)
        for position in range(end + size, end + length):
            out[position] = PAD
        words = shingles = 0
        if len(table) and size:
            words = count_bitmap_words(length)
            shingles = index_shingles(out[end:], length, table, bitmap[:words])[1]
            copy_bytes(out, (end + length) * ID_BYTES, bitmap, 0, words * WORD)
        places[2 * at], places[2 * at + 1] = end * ID_BYTES, length << SIZE_BITS | shingles
        end += length + words * WORD // ID_BYTES
    return end
