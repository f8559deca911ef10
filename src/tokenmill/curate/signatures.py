"""The MinHash signatures that are kept with a store, and their bands: similar documents are likely to share one."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.curate.candidates import find_longest, fit_scan
from tokenmill.curate.content import Content
from tokenmill.curate.scan import IdBatch, Workers, cut_batches, open_workers
from tokenmill.curate.shingles import HASHES, MULTIPLIERS, SHINGLE, hash_bands, sign
from tokenmill.curate.spill import Partition, Spill, rows_for_task
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import Resources, RunOptions
from tokenmill.execution.threads import ordered_map
from tokenmill.store.manifest import Part, digest
from tokenmill.store.reader import Documents
from tokenmill.store.store import Store, cached, is_cached
from tokenmill.store.view import RUN, base_of, numbers_at
from tokenmill.types import Bytes, Int64s

RECALL = 0.98  # Of the pairs that are just at the threshold, so many share a band.
MIN_BAND, MAX_BAND = 4, 16  # Bytes. With fewer, the documents of a large corpus would share bands by chance.
SMALL_VIEW = 8  # A view with less than this fraction of its stores' tokens does not have all of theirs computed.
GIANT_TOKENS = 1 << 21  # Nor does one that leaves out a longer document, for which the budget may have no room.
SUFFIX = "-v1.minhash"


def choose_bands(threshold: float) -> Int64s:
    """A row for each band, with its places in a signature. The widest bands that reach `RECALL` are the most selective.

    A pair of similarity s shares one of b bands of r bytes with probability 1 - (1 - s^r)^b. For 0.8 that gives 17
    bands of 7, which find 98.2% of the pairs at 0.8, 99.9% at 0.85, and 12% at 0.5.
    """
    for size in range(MAX_BAND, MIN_BAND - 1, -1):
        count = math.ceil(math.log(1 - RECALL) / math.log(max(1 - threshold**size, 1e-9)))
        if count * size <= HASHES:
            break
    places = np.arange(HASHES // size * size)  # A low threshold needs more bands, so it groups the bytes in two ways.
    return np.concatenate([places.reshape(-1, size), places.reshape(size, -1).T])[:count]


class Signatures(NamedTuple):
    """Files of `HASHES` bytes for each document."""

    paths: list[Path]
    firsts: list[int]  # The number of each file's first document, and the end.
    by_index: bool  # Whether those numbers are a view's own, and not its base's.

    def read(self, first: int, stop: int) -> Bytes:
        """Of some documents that lie in one file."""
        at = int(np.searchsorted(self.firsts, first, "right")) - 1
        try:
            return np.fromfile(
                self.paths[at], np.uint8, (stop - first) * HASHES, offset=(first - self.firsts[at]) * HASHES
            )
        except OSError as error:
            raise TokenmillError(f"cannot read {self.paths[at]}: {error.strerror}; run the job again") from error


class _File(NamedTuple):
    store: Store
    part: Part | None  # None for all of a view.
    name: str
    first: int
    start: int


def find_signatures(documents: Documents, content: Content, options: RunOptions) -> Signatures:
    """Computes those that are missing, with a file for each part of a store. An append only adds parts."""
    base = base_of(documents)
    parts = [
        (store, part, at)
        for store, at in zip(base.stores, content.by_store, strict=True)
        for part in store.manifest.parts
    ]
    firsts = [0, *accumulate(part.documents for _, part, _ in parts)]
    starts = [0, *accumulate(part.tokens for _, part, _ in parts)]
    files = []
    for (store, part, boilerplate), first, start in zip(parts, firsts, starts, strict=False):
        name = digest(f"{part.documents} {sorted(part.files.items())} {boilerplate.identity}".encode())
        files.append(_File(store, part, name + SUFFIX, first, start))
    source: Documents = base
    is_small = documents.tokens * SMALL_VIEW < base.tokens
    leaves_out_giants = documents is not base and find_longest(base) > max(find_longest(documents), GIANT_TOKENS)
    if (is_small or leaves_out_giants) and not all(is_cached(at.store.folder, at.name) for at in files):
        name = digest(f"{documents.identity} {content.identity}".encode())
        source, files, firsts = documents, [_File(base.stores[0], None, name + SUFFIX, 0, 0)], [0, documents.documents]
    with (
        open_workers(source, partial(_sign_batch, content), fit_scan(documents, options)) as workers,
        progress.phase("computing signatures", source.tokens, "tokens") as phase,
    ):
        # Files are written side by side, since one thread could not write for many that compute.
        at_once = min(len(files), -(-workers.threads // 4)) or 1
        keep = partial(_keep_file, source, workers.share(at_once), phase)
        return Signatures(list(ordered_map(keep, files, at_once)), firsts, source is not base)


def _keep_file(source: Documents, workers: Workers, phase: progress.Phase, file: _File) -> Path:
    part, left = file.part, [file.part.tokens if file.part else source.tokens]

    def write(target: BinaryIO) -> None:
        lengths = source.lengths(RUN)
        if part:
            index = file.store.open_index(part)
            lengths = (index.lengths(at, min(at + RUN, part.documents)) for at in range(0, part.documents, RUN))
        for batch, signatures in workers.map(cut_batches(source, workers.resources, lengths, file.first, file.start)):
            target.write(signatures.data)
            phase.advance(batch.tokens)
            left[0] -= batch.tokens

    path = cached(file.store.folder, file.name, write)
    phase.advance(left[0])
    return path


def _sign_batch(content: Content, batch: IdBatch) -> Bytes:
    ids, starts, stops = batch.read(), batch.offsets[:-1].copy(), batch.offsets[1:].copy()
    content.strip(batch.documents, np.arange(len(batch)) + batch.first, ids, starts, stops)
    signatures = np.empty(len(batch) * HASHES, np.uint8)
    minima, hashes = np.empty((2, HASHES), np.int32)
    sign(ids, starts, stops, MULTIPLIERS, minima, hashes, np.empty(SHINGLE, np.uint32), signatures)
    return signatures


def add_bands(
    keys: Spill,
    documents: Documents,
    wanted: Iterator[Int64s],
    signatures: Signatures,
    bands: Int64s,
    resources: Resources,
) -> None:
    """Adds a row of a key and the document's index for each band of the `wanted` documents."""
    by_number, step = Spill(2, 0, signatures.firsts[-1], documents.documents, resources), rows_for_task(resources)
    step = max(step // max(len(bands), HASHES // 16), 1)

    def look_up(indexes: Int64s) -> None:
        by_number.add(np.column_stack([indexes if signatures.by_index else numbers_at(documents, indexes), indexes]))

    def add(partition: Partition) -> None:
        rows = partition.read()
        numbers, indexes = np.ascontiguousarray(rows[rows[:, 0].argsort(kind="stable")].T)
        at = 0
        while at < len(numbers):
            first = numbers.item(at)
            end_of_file = signatures.firsts[np.searchsorted(signatures.firsts, first, "right")]
            stop = int(numbers.searchsorted(min(first + step, end_of_file)))
            found = signatures.read(first, numbers.item(stop - 1) + 1)
            out = np.empty(((stop - at) * len(bands), 2), np.int64)
            hash_bands(found, numbers[at:stop] - first, indexes[at:stop], bands.ravel(), bands.shape[1], out.ravel())
            keys.add(out)
            phase.advance(stop - at)
            at = stop

    list(ordered_map(look_up, wanted, resources.threads))
    with progress.phase("hashing bands", len(by_number), "documents") as phase:
        list(ordered_map(add, by_number.partitions(), resources.threads))
