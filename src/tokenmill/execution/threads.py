"""Threads, never forks: kernels release the GIL."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

TASKS_PER_THREAD = 4  # Enough to keep every thread busy while one slow item holds up the order, or the caller.


@dataclass
class _Task(Generic[Result]):
    future: Future[Result]
    run: Callable[[], Result] | None = None

    def take_over(self) -> bool:
        """Runs it on this thread, unless another has begun it."""
        if self.run is None or not self.future.cancel():
            return False
        self.future = Future()
        try:
            self.future.set_result(self.run())
        except Exception as error:
            self.future.set_exception(error)
        self.run = None
        return True


def ordered_map(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result]:
    """`map` on several threads, with few items in flight. Results and errors come in the order of the items.

    `items` is read on the caller's thread, so it may be any generator of the user's. That thread also works instead of
    waiting: with more threads than cores, the one that holds the GIL would often be paused.
    """
    if threads == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads - 1, thread_name_prefix="tokenmill")
    tasks: deque[_Task[Result]] = deque()

    def finish(allowed: int) -> Iterator[Result]:
        while tasks and (tasks[0].future.done() or len(tasks) > allowed):
            if tasks[0].future.done() or not any(task.take_over() for task in tasks):
                yield tasks.popleft().future.result()

    try:
        for task in _submit(pool, work, items):
            tasks.append(task)
            yield from finish(threads * TASKS_PER_THREAD - 1)
        yield from finish(0)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _submit(pool: ThreadPoolExecutor, work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[_Task[Result]]:
    try:
        for item in items:
            run = partial(work, item)
            yield _Task(pool.submit(copy_context().run, run), run)
    except Exception as error:  # Waits its turn, so that the first error is the same for any number of threads.
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield _Task(failed)


class ScratchPool(Generic[Item]):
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
