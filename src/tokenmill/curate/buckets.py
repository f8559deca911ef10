"""Documents that share a key make a bucket. Only those in one bucket are ever compared."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tokenmill import progress
from tokenmill.curate.spill import MAX_TASKS, WORD, Partition, ScratchSpace, Spill, rows_for_task, write_at
from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.jit.intrinsics import prefetch, unsigned
from tokenmill.jit.kernels import kernel
from tokenmill.store.view import scratch_array
from tokenmill.types import Bytes, Int32s, Int64s

DOCUMENT, LEADER, ADDRESS, RANK = range(4)  # The columns of a link.
LINK_WIDTH = 4
STAYS, OPEN, EXACT, NEAR = range(4)  # What is known of a document. The last two are removed.
DOCUMENT_BITS = 38
PREFETCH_ROWS = 16


class Buckets(NamedTuple):
    """A link for each document in each bucket that has an earlier one. For a bucket of the documents 3, 8 and 20:

    members    3 8 20           At the address a.
    links      8  3 a 1         The document, the bucket's first, its address, and the members before this one.
               20 3 a 2
    """

    links: Spill
    members: ScratchSpace
    is_member: Bytes  # For each document.


def find_buckets(keys: Spill, status: Bytes, resources: Resources) -> Buckets:
    """`keys` has rows of a key and a document. Each document that gets a link becomes `OPEN`."""
    links = Spill(LINK_WIDTH, 0, len(status), len(keys), resources)
    buckets = Buckets(links, ScratchSpace(resources.threads), scratch_array(len(status), np.uint8))
    step = max(rows_for_task(resources) // 2, 1)

    def group(partition: Partition) -> None:
        if partition.rows > MAX_TASKS * rows_for_task(resources):
            documents, others = _split_off_bucket(partition, len(status), replace(resources, threads=1))
            _link_on_disk(documents, buckets, status, step)
            phase.advance(len(documents))
            for rest in others.partitions(is_divisible=False):
                group(rest)
            return
        members = _sort_by_bucket(partition.read())
        address = buckets.members.append(members & (1 << DOCUMENT_BITS) - 1)
        for first in range(0, len(members), step):
            out = np.empty((min(step, len(members) - first), LINK_WIDTH), np.int64)
            start = int(members.searchsorted(members[first] >> DOCUMENT_BITS << DOCUMENT_BITS))
            links.add(out[: _link(members, start, first, address, status, buckets.is_member, out.ravel())])
        phase.advance(partition.rows)

    with progress.phase("finding candidates", len(keys), "keys") as phase:
        list(ordered_map(group, keys.partitions(), resources.threads))
    return buckets


def _split_off_bucket(partition: Partition, count: int, resources: Resources) -> tuple[Spill, Spill]:
    """For a partition that memory cannot hold: the documents of a frequent key, out of `count`, and the other rows."""
    pieces = list(partition.pieces(rows_for_task(resources)))
    keys, sizes = np.unique(pieces[len(pieces) // 2].read()[:, 0], return_counts=True)
    documents = Spill(1, 0, count, partition.rows, resources)
    others = Spill(2, partition.low, partition.high, partition.rows, resources)
    for rows in map(Partition.read, pieces):
        is_equal = rows[:, 0] == keys[sizes.argmax()]
        documents.add(rows[is_equal, 1:])
        others.add(rows[~is_equal])
    return documents, others


def _link_on_disk(documents: Spill, buckets: Buckets, status: Bytes, step: int) -> None:
    """As `_link`, for one bucket whose members come `step` at a time."""
    address, rank, leader = buckets.members.allocate(len(documents) * WORD), 0, 0
    for partition in documents.partitions() if len(documents) > 1 else ():
        for members in np.split(np.sort(partition.read().ravel()), range(step, partition.rows, step)):
            write_at(address + rank * WORD, members)
            leader = leader if rank else members.item(0)
            later = np.flatnonzero(members != leader)
            links = np.empty((len(later), LINK_WIDTH), np.int64)
            links[:, DOCUMENT], links[:, RANK] = members[later], rank + later
            links[:, LEADER], links[:, ADDRESS] = leader, address
            buckets.is_member[members], status[members[later]] = 1, OPEN
            buckets.links.add(links)
            rank += len(members)


def _sort_by_bucket(rows: Int64s) -> Int64s:
    """For each row whose key another has too: a number for that key, and below it the document."""
    table, numbers = np.zeros(1 << (2 * len(rows)).bit_length(), np.int32), np.empty(len(rows), np.int32)
    members = np.empty(len(rows), np.int64)
    members = members[: _group(rows.ravel(), table, numbers, members)]
    members.sort()
    return members


@kernel
def _group(rows: Int64s, table: Int32s, numbers: Int32s, members: Int64s) -> int:
    """A slot of the table has a key's first row, plus 1. That row joins the members when a second one comes."""
    mask, count, buckets = len(table) - 1, 0, 0
    for row in range(len(numbers)):
        prefetch(table, 4 * (rows[unsigned(2 * min(row + PREFETCH_ROWS, len(numbers) - 1))] & mask))
        key = rows[unsigned(2 * row)]
        slot = key & mask
        while table[unsigned(slot)] and rows[unsigned(2 * table[unsigned(slot)] - 2)] != key:
            slot = (slot + 1) & mask
        first = table[unsigned(slot)] - 1
        if first < 0:
            table[unsigned(slot)], numbers[row] = row + 1, -1
            continue
        if numbers[first] < 0:
            numbers[first], members[count] = buckets, buckets << DOCUMENT_BITS | rows[2 * first + 1]
            buckets, count = buckets + 1, count + 1
        members[count], count = np.int64(numbers[first]) << DOCUMENT_BITS | rows[unsigned(2 * row + 1)], count + 1
    return count


@kernel
def _link(members: Int64s, start: int, first: int, address: int, status: Bytes, is_member: Bytes, out: Int64s) -> int:
    """Writes the links of the members from `first`, whose bucket begins at `start`, and gives their number."""
    count, mask = 0, (1 << DOCUMENT_BITS) - 1
    for at in range(first, first + len(out) // LINK_WIDTH):
        if members[at] >> DOCUMENT_BITS != members[start] >> DOCUMENT_BITS:
            start = at
        document, link = members[at] & mask, count * LINK_WIDTH
        is_member[document] = 1
        if document != members[start] & mask:
            out[link + DOCUMENT], out[link + LEADER] = document, members[start] & mask
            out[link + ADDRESS], out[link + RANK] = address + start * WORD, at - start
            status[document], count = OPEN, count + 1
    return count
