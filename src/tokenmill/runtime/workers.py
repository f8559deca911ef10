"""Threads, never forks: kernels release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

TASKS_PER_THREAD = 3  # Enough to keep every thread busy while one slow item holds up the order.


def ordered_map(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result]:
    """`map` on several threads, with few items in flight. Results and errors come in the order of the items.

    `items` is read on the caller's thread, so it may be any generator of the user's.
    """
    if threads == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads, thread_name_prefix="tokenmill")
    running: deque[Future[Result]] = deque()
    try:
        for future in _submit(pool, work, items):
            running.append(future)
            while running and (running[0].done() or len(running) >= threads * TASKS_PER_THREAD):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _submit(
    pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Future[Result]]:
    try:
        for item in items:
            yield pool.submit(copy_context().run, work, item)
    except Exception as error:  # Waits its turn, so that the first error is the same for any number of threads.
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield failed


class Lender(Generic[Item]):
    """Lends each running thread a scratch object of its own, making no more than are in use at once."""

    def __init__(self, make: Callable[[], Item]) -> None:
        self._make = make
        self._idle: list[Item] = []

    @contextmanager
    def borrow(self) -> Iterator[Item]:
        """An object whose borrower raised is not lent again, since it may be half updated."""
        try:
            item = self._idle.pop()
        except IndexError:
            item = self._make()
        yield item
        self._idle.append(item)

    def recall(self) -> list[Item]:
        """Hands over the objects that are not in use."""
        idle, self._idle = self._idle, []
        return idle
