"""Best-fit decreasing: longest pieces first, each into the fullest block that has room.

Pieces of one length are alike, and so are blocks with the same room. So the packer places whole groups at a time, and
its cost follows the number of distinct lengths, not of pieces.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from tokenmill.types import Int64s

NEW = -1  # In place of a step: the blocks were empty.


class Step(NamedTuple):
    """Some consecutive blocks of an earlier step each take `each` more pieces of one length."""

    earlier: int
    skipped: int  # The blocks of the earlier step before the first of these.
    length: int
    each: int
    first_piece: int  # Counting through all pieces, shortest first.


class Group(NamedTuple):
    """Consecutive blocks of one step."""

    step: int
    skipped: int
    blocks: int


def pack(lengths: Int64s, counts: Int64s, size: int) -> tuple[list[Step], list[Group]]:
    """Packs `counts[i]` pieces of each of the ascending `lengths`. The groups are the finished blocks."""
    steps: list[Step] = []
    by_room: dict[int, list[Group]] = {}
    rooms: list[int] = []  # The keys of `by_room`, in order.

    def shelve(room: int, group: Group) -> None:
        if room not in by_room:
            by_room[room] = []
            insort(rooms, room)
        by_room[room].append(group)

    ends = np.cumsum(counts).tolist()
    for length, left, end in reversed(list(zip(lengths.tolist(), counts.tolist(), ends, strict=True))):
        while left:
            at = bisect_left(rooms, length)
            room = rooms[at] if at < len(rooms) else size
            earlier, skipped, available = by_room[room].pop() if room < size else (NEW, 0, left)
            # A block that takes a piece becomes the tightest fit, so it goes on taking them until it is too full.
            each = min(room // length, left)
            blocks = min(available, left // each)
            if room < size:
                if blocks < available:
                    by_room[room].append(Group(earlier, skipped + blocks, available - blocks))
                elif not by_room[room]:
                    del by_room[room], rooms[at]
            shelve(room - each * length, Group(len(steps), 0, blocks))
            steps.append(Step(earlier, skipped, length, each, end - left))
            left -= each * blocks
    return steps, [group for room in rooms for group in by_room[room]]
