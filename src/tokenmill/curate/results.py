"""Turns a job's removals into a view of the documents that stay, and tells the user what went."""

from collections.abc import Callable, Iterator

import numpy as np

from tokenmill import progress
from tokenmill.curate.spill import Spill
from tokenmill.execution.resources import MIN_MEMORY, Resources
from tokenmill.progress import format_count
from tokenmill.store.reader import Documents
from tokenmill.store.removals import Removals, Rows
from tokenmill.store.view import RUN, View, keep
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
        counts += np.bincount(rows[first : first + RUN]["reason"], minlength=len(counts))
    reasons = dict(zip(removals.reasons, counts.tolist(), strict=True))
    removed = {"documents": len(rows), "tokens": documents.tokens - view.tokens, "reasons": reasons}
    view.removals, view.curation = removals.batches, {"removed": removed, **(details or {})}

    causes = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    progress.note(
        f"{documents.name}: removed {len(rows):,} of {format_count(documents.documents, 'document')}"
        + (f" ({causes}), with {removed['tokens']:,} of {format_count(documents.tokens, 'token')}" if causes else "")
    )
    for at in range(len(rows))[:: max(len(rows) // SHOWN, 1)][:SHOWN]:
        document, match, similarity, _, source = rows[at : at + 1].item()
        progress.note(f"  {describe(documents, document)} matches {describe_match(source, match)}: {similarity:.2f}")
    if 2 * len(rows) > documents.documents or 2 * view.tokens < documents.tokens:
        progress.note(f"that is over half of {documents.name}, so look into removed(); its largest groups are:")
        for size, source, match in _find_largest_groups(rows):
            progress.note(f"  {format_count(size, 'document')} for {describe_match(source, match)}")
    return view


def describe(documents: Documents, index: int) -> str:
    origin = documents.origin(index)
    return f"document {index}" + (f" (row {origin['row']} of {origin['file']})" if origin["file"] else "")


def _mask_kept(rows: Rows, count: int) -> Iterator[Array]:
    done = 0
    for first in range(0, count, RUN):
        mask, coming = np.ones(min(RUN, count - first), bool), rows[done : done + RUN]["document"]
        removed = coming[coming < first + RUN]
        mask[removed - first], done = False, done + len(removed)
        yield mask


def _find_largest_groups(rows: Rows) -> list[tuple[int, int, int]]:
    """The size, source and match of those with the most removals."""
    runs = range(0, len(rows), RUN)
    highest = max(int(rows[first : first + RUN]["match"].max()) for first in runs)
    groups = Spill(2, 0, highest + 1 << SOURCE_BITS, len(rows), Resources(1, MIN_MEMORY))
    for first in runs:
        some = rows[first : first + RUN]
        keys = some["match"] << SOURCE_BITS | some["match_source"]
        groups.add(np.column_stack(np.unique(keys, return_counts=True)))  # So a group has one row for each run.
    largest: list[tuple[int, int]] = []
    for partition in groups.partitions():
        counted = partition.read()
        keys, numbers = np.unique(counted[:, 0], return_inverse=True)
        sizes = np.bincount(numbers, counted[:, 1]).astype(np.int64)
        top = (-sizes).argsort(kind="stable")[:SHOWN]
        largest = sorted([*largest, *zip((-sizes[top]).tolist(), keys[top].tolist(), strict=True)])[:SHOWN]
    return [(-size, key % (1 << SOURCE_BITS), key >> SOURCE_BITS) for size, key in largest]
