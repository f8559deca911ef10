"""Memory that a reader finds it needs only as it reads: a Parquet page, an xz dictionary, the index of an archive.

Every open piece has a share of the budget. A reader that needs more waits until no other piece has more than its share,
and one that needs more than the job can spare is refused, with a budget that is enough.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tokenmill.errors import TokenmillError
from tokenmill.execution.processes import make_room
from tokenmill.execution.resources import MIB, PROCESS_BYTES


@dataclass(eq=False)
class Reservation:
    """What the readers of one piece hold."""

    share: int  # What they may take at any time.
    limit: int  # What they may take after `wait_for_turn`.
    budget_for: Callable[[int], int]  # A `--memory` under which the limit is at least so many bytes.
    wait_for_turn: Callable[[], None] = lambda: None
    sizes: dict[object, int] = field(default_factory=dict)

    def room_for(self, purpose: object) -> int:
        """The most that `reserve` would grant."""
        return self.limit - sum(size for other, size in self.sizes.items() if other != purpose)

    def reserve(self, purpose: object, size: int, problem: str, other_remedy: str = "") -> None:
        """Sets `size` bytes aside, in place of those that `purpose` had. It may wait for other pieces.

        No row is ever skipped for want of memory, or the budget would change the result.
        """
        total = self.limit - self.room_for(purpose) + size
        if total > self.limit:
            needed = f"{-(-self.budget_for(total) // (100 * MIB))}00M"
            raise TokenmillError(f"{problem}; give --memory {needed} or more{other_remedy}") from None
        self.wait_if_large(total)
        self.sizes[purpose] = size

    def wait_if_large(self, size: int) -> None:
        """Returns once this piece may hold `size` bytes: at once, unless they are more than its share."""
        if size > self.share:
            make_room(size)
            self.wait_for_turn()

    def release(self, purpose: object) -> None:
        self.sizes.pop(purpose, None)


_current = ContextVar[Reservation | None]("reservation", default=None)


@contextmanager
def reading_under(reservation: Reservation) -> Iterator[None]:
    """Makes this the reservation of the readers that run in the block."""
    token = _current.set(reservation)
    try:
        yield
    finally:
        _current.reset(token)


def current_reservation(memory: int | None) -> Reservation:
    """That of the piece being read. Outside the scheduler files are read one at a time, so each may fill `memory`."""
    limit = sys.maxsize if memory is None else memory - PROCESS_BYTES
    return _current.get() or Reservation(limit, limit, lambda size: PROCESS_BYTES + size)
