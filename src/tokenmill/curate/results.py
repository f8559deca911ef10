"""Turns a job's removals into a view of the documents that stay, and tells the user what went."""

from collections.abc import Callable, Iterator

import numpy as np

from tokenmill import progress
from tokenmill.progress import format_count
from tokenmill.store.reader import Documents
from tokenmill.store.removals import Removals
from tokenmill.store.view import RUN, View, keep, scratch_array
from tokenmill.types import Array, Json

SHOWN = 3  # Pairs, and largest groups.
SOURCE_BITS = 20  # Of the key of a group.


def remove(
    documents: Documents,
    removals: Removals,
    label: str,
    describe_match: Callable[[int, int], str],
    details: Json | None = None,
) -> View:
    """The documents that stay. `describe_match(source, match)` puts a match in words, for the notes."""
    rows = removals.rows
    view = keep(documents, _mask_kept(rows, documents.documents), label)
    counts = np.zeros(len(removals.reasons), np.int64)
    for first in range(0, len(rows), RUN):
        counts += np.bincount(rows["reason"][first : first + RUN], minlength=len(counts))
    reasons = dict(zip(removals.reasons, counts.tolist(), strict=True))
    removed = {"documents": len(rows), "tokens": documents.tokens - view.tokens, "reasons": reasons}
    view.removals, view.curation = removals.batches, {"removed": removed, **(details or {})}

    causes = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    progress.note(
        f"{documents.name}: removed {len(rows):,} of {format_count(documents.documents, 'document')}"
        + (f" ({causes}), with {removed['tokens']:,} of {format_count(documents.tokens, 'token')}" if causes else "")
    )
    for row in rows[:: max(len(rows) // SHOWN, 1)][:SHOWN].tolist():
        document, match, similarity, _, source = row
        progress.note(f"  {describe(documents, document)} matches {describe_match(source, match)}: {similarity:.2f}")
    if 2 * len(rows) > documents.documents or 2 * view.tokens < documents.tokens:
        progress.note(f"that is over half of {documents.name}, so look into removed(); its largest groups are:")
        for size, source, match in _find_largest_groups(rows):
            progress.note(f"  {format_count(size, 'document')} for {describe_match(source, match)}")
    return view


def describe(documents: Documents, index: int) -> str:
    origin = documents.origin(index)
    return f"document {index}" + (f" (row {origin['row']} of {origin['file']})" if origin["file"] else "")


def _mask_kept(rows: Array, count: int) -> Iterator[Array]:
    done = 0
    for first in range(0, count, RUN):
        mask, coming = np.ones(min(RUN, count - first), bool), rows["document"][done : done + RUN]
        removed = coming[coming < first + RUN]
        mask[removed - first], done = False, done + len(removed)
        yield mask


def _find_largest_groups(rows: Array) -> list[tuple[int, int, int]]:
    """The size, source and match of those with the most removals."""
    keys = scratch_array(len(rows), np.int64)
    for first in range(0, len(rows), RUN):
        some = rows[first : first + RUN]
        keys[first : first + RUN] = some["match"] << SOURCE_BITS | some["match_source"]
    keys.sort()
    largest: list[tuple[int, int]] = []
    first = 0
    while first < len(keys):  # Each step ends with the whole of its last group.
        found, sizes = np.unique(keys[first : first + RUN], return_counts=True)
        stop = int(keys.searchsorted(found[-1], "right"))
        sizes[-1], first = sizes[-1] + stop - first - sizes.sum(), stop
        top = (-sizes).argsort(kind="stable")[:SHOWN]
        largest = sorted([*largest, *zip((-sizes[top]).tolist(), found[top].tolist(), strict=True)])[:SHOWN]
    return [(-size, key % (1 << SOURCE_BITS), key >> SOURCE_BITS) for size, key in largest]
