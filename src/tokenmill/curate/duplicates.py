"""Removes equal documents, and then similar ones among the rest. Both take the same steps:

    keys         A hash of the text; or each band of a signature
    buckets      The documents that share a key
    candidates   Their ids, copied to where they can be read in any order
    verify       Each is compared with the earlier ones of its buckets that stay

A hash only ever says which documents to compare.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from tokenmill import progress
from tokenmill.curate.buckets import EXACT, NEAR, STAYS, find_buckets
from tokenmill.curate.candidates import copy_candidates, fit_scan
from tokenmill.curate.content import Content
from tokenmill.curate.results import describe, remove
from tokenmill.curate.scan import IdBatch, scan
from tokenmill.curate.shingles import hash_bands, hash_documents, sign
from tokenmill.curate.signatures import add_bands, choose_bands, find_signatures
from tokenmill.curate.spill import (
    FAILED,
    ScratchSpace,
    Spill,
    SpilledArray,
    fetch,
    read_at,
    require_read,
    rows_for_task,
)
from tokenmill.curate.verify import MATCH, MAX_COMPARED, verify
from tokenmill.execution.compiling import expecting, prepare
from tokenmill.execution.resources import TOKENIZER_BYTES, RunOptions
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.kernels import kernel
from tokenmill.store.gathering import Gatherer
from tokenmill.store.reader import Documents, Reader, in_runs
from tokenmill.store.removals import REMOVAL, Removals
from tokenmill.store.view import RUN, View, join, scratch_array
from tokenmill.types import Array, Bytes, Int64s

MAX_KEY = 2**63 - 1
MATCH_BYTES = MATCH.itemsize
DOCUMENT_BYTES = 2  # In memory for each: its status, and whether it is in a bucket.


def remove_duplicates(sources: Mapping[str | None, Documents], near: float | None, options: RunOptions) -> list[View]:
    """A view of each source. A document goes for one of its own source, or of an earlier one."""
    members = list(sources.values())
    documents = _join(members)
    reserved = TOKENIZER_BYTES + DOCUMENT_BYTES * documents.documents
    what = f"deduplicating {progress.format_count(documents.documents, 'document')}"
    options = replace(options, resources=options.resources.reserve(reserved, what))
    with expecting(options.resources):
        steps = hash_documents, find_buckets, copy_candidates, verify
        prepare(remove_duplicates, Spill, Content, Gatherer, steps, near and (sign, hash_bands))
    content, status = Content(documents), scratch_array(documents.documents, np.uint8)

    def compare(keys: Spill, threshold: float, bands: int) -> tuple[ScratchSpace, int]:
        buckets = find_buckets(keys, status, options.resources)
        del keys  # Its files go now.
        candidates = copy_candidates(documents, content, buckets.is_member, threshold > 0, options.resources)
        return verify(buckets, candidates, status, threshold, bands, options.resources)

    matches, crowded = [compare(_list_hashes(documents, content, options), 0.0, 1)[0]], 0
    if near is not None:
        bands = choose_bands(near)
        found, crowded = compare(_list_bands(documents, content, status, bands, options), near, len(bands))
        matches.append(found)

    firsts = [0, *accumulate(member.documents for member in members)]
    views = []
    for member, (first, stop) in zip(members, pairwise(firsts), strict=True):
        rows, list_rows = SpilledArray(REMOVAL), partial(_list_removals, status, matches, firsts, first, stop)
        for run in ordered_map(list_rows, range(first, stop, RUN), options.resources.threads):
            rows.append(run)
        removals = Removals(rows, ["exact", "near"][: len(matches)], list(sources))
        views.append(remove(member, removals, "deduplicated", partial(_describe_match, sources), {"near": near}))
    if crowded:
        progress.note(
            f"{progress.format_count(crowded, 'document')} that stayed resembled too many others to be compared with "
            f"all ({MAX_COMPARED} for each band), as pages of one template do; a few may be duplicates"
        )
    return views


def _join(members: list[Documents]) -> Documents:
    if all(isinstance(member, Reader) for member in members):
        return Reader(*(store for member in members for store in member.stores))
    return join(members) if members[1:] else members[0]


def _list_hashes(documents: Documents, content: Content, options: RunOptions) -> Spill:
    """The stores' hashes of the texts spare reading the ids. Without them, the ids are hashed."""
    keys = Spill(2, 0, MAX_KEY + 1, documents.documents, options.resources)
    step = rows_for_task(options.resources)
    if documents.has_hashes:
        hashes = documents.hashes(step)
    else:
        work, fitted = partial(_hash_batch, content), fit_scan(documents, options)
        hashes = in_runs(scan(documents, work, np.int64, fitted, "hashing documents", "hashes"), step)

    def add(numbered: tuple[int, Array]) -> None:
        at, run = numbered
        keys.add(np.column_stack([run.view(np.int64) & MAX_KEY, np.arange(len(run)) + at * step]))
        phase.advance(len(run))

    with progress.phase("reading hashes", documents.documents, "documents") as phase:
        list(ordered_map(add, enumerate(hashes), options.resources.threads))
    return keys


def _hash_batch(content: Content, batch: IdBatch) -> Int64s:
    ids, starts, stops = batch.read(), batch.offsets[:-1].copy(), batch.offsets[1:].copy()
    content.strip(batch.documents, np.arange(len(batch)) + batch.first, ids, starts, stops)
    hash_documents(ids, starts, stops, hashes := np.empty(len(batch), np.int64))
    return hashes


def _list_bands(documents: Documents, content: Content, status: Bytes, bands: Int64s, options: RunOptions) -> Spill:
    signatures = find_signatures(documents, content, options)
    keys = Spill(2, 0, MAX_KEY + 1, len(bands) * documents.documents, options.resources)
    step = rows_for_task(options.resources)
    staying = (np.flatnonzero(status[at : at + step] == STAYS) + at for at in range(0, len(status), step))
    add_bands(keys, documents, staying, signatures, bands, options.resources)
    return keys


def _list_removals(
    status: Bytes, matches: list[ScratchSpace], firsts: list[int], source_first: int, source_stop: int, first: int
) -> Array:
    """Those of one run of a source's documents."""
    known = status[first : min(first + RUN, source_stop)]
    found, reasons = read_at(matches[0].start + first * MATCH_BYTES, len(known), MATCH), np.zeros(len(known), np.uint8)
    if matches[1:]:
        require_read(_take_near_matches(status, first, matches[1].start, found.view(np.int64), reasons))
    removed = np.flatnonzero(known)
    found, rows = found[removed], np.empty(len(removed), REMOVAL)
    rows["document"], rows["similarity"] = removed + (first - source_first), found["similarity"]
    rows["match_source"] = sources = np.searchsorted(firsts, found["match"], "right") - 1
    rows["match"], rows["reason"] = found["match"] - np.take(firsts, sources), reasons[removed]
    return rows


@kernel
def _take_near_matches(status: Bytes, first: int, near: int, found: Int64s, reasons: Bytes) -> int:
    """A copy of a near duplicate gets that one's match, to which it is just as similar. So every match stays."""
    for at in range(len(reasons)):
        original = found[2 * at] if status[first + at] == EXACT else first + at
        if status[original] == NEAR:
            reasons[at] = 1
            if not fetch(near + original * MATCH_BYTES, MATCH_BYTES, found, at * MATCH_BYTES):
                return FAILED
    return 0


def _describe_match(sources: Mapping[str | None, Documents], source: int, match: int) -> str:
    name, documents = list(sources.items())[source]
    return describe(documents, match) + (f" of {name}" if len(sources) > 1 else "")
