"""Threads, never forks: kernels release the GIL."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

TASKS_PER_THREAD = 4  # Enough to keep every thread busy while one slow item holds up the order, or the caller.


class Pool:
    """Up to `size` threads that take calls in order. Where the system allows none, a call runs as it is submitted.

    `ThreadPoolExecutor` would refuse work once the main thread has ended, and a job may outlive that.
    """

    def __init__(self, size: int) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self.threads: list[threading.Thread] = []
        with suppress(RuntimeError):
            for _ in range(size):
                thread = threading.Thread(target=copy_context().run, args=[self._serve], name="tokenmill", daemon=True)
                thread.start()
                self.threads.append(thread)

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        if not self.threads:
            return _run(Future(), call)
        self._calls.put((future := Future[Result](), call))
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for all calls that were not cancelled."""
        self.close()
        for thread in self.threads:
            thread.join()

    def close(self) -> None:
        """Lets the threads end once they have done what was submitted."""
        for _ in self.threads:
            self._calls.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._calls.get, None):
            try:
                _run(future, call)
            except BaseException as error:
                future.set_exception(error)
            del future, call  # Or an idle thread would keep a result in memory.


def _run(future: Future[Result], call: Callable[[], Result]) -> Future[Result]:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
    return future


def _get_result(future: Future[Result]) -> Result:
    """`Future.result` would give None for an exception that is false, as one with a length may be."""
    if (error := future.exception()) is not None:
        raise error
    return future.result()


def ordered_map(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result]:
    """`map` on several threads, with few items in flight. Results and errors come in the order of the items.

    `items` is read on the caller's thread, so it may be any generator of the user's. That thread also works instead of
    waiting: with more threads than cores, the one that holds the GIL would often be paused.
    """
    pool, tasks = Pool(threads - 1), deque[tuple[Future[Result], Callable[[], Result]]]()

    def take_over() -> bool:
        """Runs here the first task that no thread has begun."""
        for index, (future, call) in enumerate(tasks):
            if future.cancel():
                tasks[index] = _run(Future(), call), call
                return True
        return False

    def finish(allowed: int) -> Iterator[Result]:
        while tasks and (tasks[0][0].done() or len(tasks) > allowed):
            if tasks[0][0].done() or not take_over():
                yield _get_result(tasks.popleft()[0])

    try:
        for call in _calls(work, items):
            tasks.append((pool.submit(call), call))
            yield from finish(threads * TASKS_PER_THREAD - 1)
        yield from finish(0)
    finally:
        for future, _ in tasks:
            future.cancel()
        pool.close()


def _calls(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Callable[[], Result]]:
    try:
        yield from (partial(work, item) for item in items)
    except Exception as error:  # Waits its turn, so that the first error is the same for any number of threads.
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield partial(_get_result, failed)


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
        """Removes and returns the objects that are not in use."""
        idle, self._idle = self._idle, []
        return idle
