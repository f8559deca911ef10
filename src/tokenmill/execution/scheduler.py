"""Runs a job's shards on threads, none of which has a special part.

Whichever thread is free reads the next chunk of a piece, or runs a chunk that has been read, or delivers a shard's
results. Only one thread at a time can read a piece or deliver a shard's results, so each prefers the earliest work that
is not taken, and opens another piece or shard when there is none:

    shard 0   piece 0   done done running read   <- being decompressed by one thread
              piece 1   done done running        <- by another; these results wait for piece 0, as far as memory allows
    shard 1   piece 0   running                  <- by a third; these wait for nothing

So the number of open files follows what decompressing costs. Results and errors come in the corpus's order.
"""

import threading
from bisect import insort
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol

from tokenmill.errors import TextError, TokenmillError
from tokenmill.execution.jobs import Shards
from tokenmill.execution.reservations import Reservation, reading_under
from tokenmill.execution.resources import Resources, release_freed_memory
from tokenmill.execution.threads import Pool
from tokenmill.text.batch import Chunk, Shard
from tokenmill.text.buffers import reusing_buffers

REQUESTS = 8  # Further threads, which only wait for a network.
RESULT_BYTES = 1 << 12  # What a result takes besides its arrays.

Step = Callable[[], None]
_by_place = attrgetter("place")


class Result(Protocol):
    @property
    def nbytes(self) -> int:
        """The memory that it takes while it waits."""


Task = Callable[[], Result]


@dataclass(frozen=True)
class HeavyTask:
    """A task that may take more memory than a thread has of its own. Only as many run at once as there is room for."""

    task: Task
    nbytes: int

    def __call__(self) -> Result:
        return self.task()


def weighed(task: Task, chunk: Chunk, bytes_per_byte: int, resources: Resources) -> Task:
    """Marks the task as heavy if its chunk is far more than a batch: that long document may be one giant word."""
    return HeavyTask(task, bytes_per_byte * chunk.size) if chunk.size > 2 * resources.batch_bytes else task


def _extra_bytes(task: Task) -> int:
    return task.nbytes if isinstance(task, HeavyTask) else 0


class ShardWork(Protocol):
    def pieces(self) -> Iterable[Iterator[Task]]:
        """For each piece, a task for each chunk. Asking for the next task reads its chunk."""

    def take(self, result: Any) -> None:
        """Gets each task's result, in order."""

    def finish(self) -> None: ...


@dataclass(eq=False)
class _Slot:
    """A task's place in the order."""

    done: bool = False
    result: Any = None
    error: Exception | None = None
    nbytes: int = 0


@dataclass(eq=False)
class _Piece:
    shard: "_Shard"
    place: tuple[int, int]  # Its shard's number, and its own.
    tasks: Iterator[Task] | None  # None once it is read to the end.
    reservation: Reservation
    slots: deque[_Slot] = field(default_factory=deque)
    nbytes: int = 0  # Of the results in its slots.


@dataclass(eq=False)
class _Shard:
    place: int
    source: Shard
    work: ShardWork
    unopened: deque[tuple[int, Iterator[Task]]] = field(default_factory=deque)
    pieces: deque[_Piece] = field(default_factory=deque)  # Those opened, until all their results are delivered.
    busy: bool = True  # Whether a step of its own is running or waiting.
    dropped: bool = False  # Whether it is finished or given up.

    def has_results(self) -> bool:
        """Whether the next result is there, or the end of a piece or of the shard."""
        if not self.pieces:
            return not self.unopened
        first = self.pieces[0]
        return first.slots[0].done if first.slots else first.tasks is None


def run_shards(shards: Shards, work_on: Callable[[int, Shard], ShardWork], resources: Resources) -> None:
    """Returns when all is done. Raises the error that one thread would have met first."""
    with reusing_buffers(4 * resources.batch_bytes, 8 * resources.batch_bytes * resources.threads):
        for _, run in groupby(shards.items(), key=lambda numbered: numbered[1].pinned):
            _Scheduler(dict(run), work_on, resources).run()


class _Scheduler:
    """All state is under one lock. A step is chosen under it, and runs outside it.

    What could be done next is kept in sorted lists, so that a choice takes no longer with more threads.
    """

    def __init__(self, shards: Shards, work_on: Callable[[int, Shard], ShardWork], resources: Resources) -> None:
        self._coming, self._work_on = deque(shards.items()), work_on
        self._pinned = any(shard.pinned for shard in shards.values())
        self._cores, self._waiting_limit = resources.threads, resources.waiting_bytes
        self._threads = self._cores + REQUESTS * any(shard.remote for shard in shards.values())
        self._heavy_limit = resources.spare // 2
        held = max(shard.window_bytes + shard.page_bytes for shard in shards.values())  # One is reserved already.
        shared = resources.spare // 4  # Among the other open pieces.
        self._max_open = min(self._threads, 1 + shared // held) if held else self._threads
        share, budget_for = max(held, shared // self._threads), partial(resources.budget_for_reader, foreseen=held)
        self._reservation = partial(Reservation, share, resources.reader_limit, budget_for)
        self._error: Exception | None = None
        self._shards: dict[int, _Shard] = {}
        self._deliverable: list[_Shard] = []
        self._openable: list[_Shard] = []  # Those with unopened pieces.
        self._readable: list[_Piece] = []  # Open, and not being read.
        self._large: _Piece | None = None  # The one that may hold more than its share of the memory.
        self._ready: deque[tuple[_Piece, _Slot, Task]] = deque()
        self._reading = self._running = self._waiting_bytes = self._heavy_bytes = 0
        self._open = 0  # Pieces that are not read to the end.
        self._first_bytes = 0  # The part of the waiting bytes that is of a shard's first piece.
        self._ready_heavy_bytes = 0
        self._lock = threading.Lock()
        self._idle, self._idle_caller = threading.Condition(self._lock), threading.Condition(self._lock)
        self._turn = threading.Condition(self._lock)

    def run(self) -> None:
        # Unless it must read, the caller only waits. It has the work before and after, which no threads can share.
        with Pool(self._threads - (self._pinned or self._threads == 1)) as pool:
            if not self._pinned:  # Each open piece may keep a thread waiting for its turn.
                self._max_open = min(self._max_open, len(pool.threads) or 1)
            try:
                running = [pool.submit(partial(self._work, is_caller=False)) for _ in pool.threads]
                if self._pinned or not running:
                    self._work(is_caller=True)
                for thread in running:
                    thread.result()
            finally:
                self._stop()
        if self._error is not None:
            raise self._error

    def _work(self, *, is_caller: bool) -> None:
        try:
            while step := self._next_step(is_caller):
                step()
                del step  # Or each idle thread would keep a chunk and its result in memory.
        finally:
            self._stop()

    def _stop(self) -> None:
        with self._lock:
            self._drop_from(0)
            self._idle.notify_all()
            self._idle_caller.notify()

    def _drop_from(self, place: int) -> None:
        """Gives up the shards from this one on."""
        for shard in [shard for shard in self._shards.values() if shard.place >= place]:
            self._shards.pop(shard.place).dropped = True
        pieces = [piece for shard in self._shards.values() for piece in shard.pieces]
        self._coming, self._open = deque(), sum(piece.tasks is not None for piece in pieces)
        self._first_bytes = sum(piece.nbytes for piece in pieces if piece is piece.shard.pieces[0])
        self._waiting_bytes = sum(piece.nbytes for piece in pieces)
        self._deliverable = [shard for shard in self._deliverable if not shard.dropped]
        self._openable = [shard for shard in self._openable if not shard.dropped]
        self._readable = [piece for piece in self._readable if not piece.shard.dropped]
        self._large = self._large if self._large in pieces else None
        self._turn.notify_all()

    def _next_step(self, is_caller: bool) -> Step | None:
        with self._lock:
            while self._shards or self._coming:
                if not self._pinned:
                    step = self._choose_delivery() or self._choose_task() or self._choose_read()
                else:  # The one thread that may read keeps the others fed first.
                    step = (
                        (self._choose_read() if is_caller else None) or self._choose_delivery() or self._choose_task()
                    )
                if step:
                    self._idle.notify()  # There may be more to do. That thread wakes the next, and so on.
                    self._idle_caller.notify()
                    return step
                if not is_caller:
                    self._idle_caller.notify()
                (self._idle_caller if is_caller else self._idle).wait()
        return None

    def _offer_results(self, shard: _Shard) -> None:
        if not (shard.busy or shard.dropped) and shard.has_results():
            shard.busy = True
            insort(self._deliverable, shard, key=_by_place)

    def _choose_delivery(self) -> Step | None:
        if not self._deliverable:
            return None
        return partial(self._run_shard_step, self._deliver_result, self._deliverable.pop(0))

    def _choose_task(self) -> Step | None:
        if not self._ready or self._running >= self._cores:
            return None
        extra = _extra_bytes(self._ready[0][2])
        if extra and self._heavy_bytes and self._heavy_bytes + extra > self._heavy_limit:
            return None
        self._running += 1
        self._heavy_bytes += extra
        self._ready_heavy_bytes -= extra
        return partial(self._run, *self._ready.popleft())

    def _choose_read(self) -> Step | None:
        """Picks a piece to read, or a piece or shard to open.

        A shard's first piece has a limit of its own, or results that wait for it could keep it from being read.
        """
        if len(self._ready) + self._reading >= self._threads:
            return None
        if self._heavy_bytes + self._ready_heavy_bytes > self._heavy_limit:
            return None
        room_ahead = self._waiting_bytes - self._first_bytes < self._waiting_limit
        for piece in self._readable:  # Only while memory is short is any passed over.
            room_first = self._first_bytes < self._waiting_limit or not piece.slots
            if room_first if piece is piece.shard.pieces[0] else room_ahead:
                self._readable.remove(piece)
                return self._start_read(piece)
        if self._open >= self._max_open:
            return None
        for shard in self._openable:
            if room_ahead or not shard.pieces:
                return self._start_read(self._open_piece(shard))
        # The user's own iterables are read one after another: the second may go on from the first.
        if not self._coming or len(self._shards) >= (1 if self._pinned else self._threads):
            return None
        number, source = self._coming.popleft()
        self._shards[number] = _Shard(number, source, self._work_on(number, source))
        return partial(self._run_shard_step, self._list_pieces, self._shards[number])

    def _open_piece(self, shard: _Shard) -> _Piece:
        number, tasks = shard.unopened.popleft()
        shard.pieces.append(piece := _Piece(shard, (shard.place, number), tasks, self._reservation()))
        self._open += 1
        if not shard.unopened:
            self._openable.remove(shard)
        if not self._pinned:  # Its one reader must never wait.
            piece.reservation.wait_for_turn = partial(self._wait_for_turn, piece)
        return piece

    def _start_read(self, piece: _Piece) -> Step:
        self._reading += 1
        return partial(self._read, piece)

    def _read(self, piece: _Piece) -> None:
        task, slot = None, _Slot()
        try:
            with reading_under(piece.reservation):
                task = next(piece.tasks or iter(()), None)
        except Exception as error:
            slot.done, slot.error = True, error
        with self._lock:
            self._reading -= 1
            if piece.shard.dropped:
                return
            if task or slot.error is not None:  # An exception with a length may be false.
                piece.slots.append(slot)
            if task:
                self._ready.append((piece, slot, task))
                self._ready_heavy_bytes += _extra_bytes(task)
                insort(self._readable, piece, key=_by_place)
            else:
                piece.tasks, self._open = None, self._open - 1
                self._offer_results(piece.shard)

    def _wait_for_turn(self, piece: _Piece) -> None:
        """Lets one piece at a time hold more than its share, until its results are delivered.

        It must be its shard's first, since any other could stall with the memory while the first waits for that.
        """
        with self._lock:
            while self._large is not piece:
                if piece.shard.dropped:
                    raise CancelledError
                if piece is piece.shard.pieces[0] and not self._large:
                    self._large = piece
                else:
                    self._idle.notify()  # This thread may have been the one to go on with the others.
                    self._turn.wait()

    def _run(self, piece: _Piece, slot: _Slot, task: Task) -> None:
        if _extra_bytes(task) > self._heavy_limit:  # It needs what the other threads' heaps keep of earlier ones.
            release_freed_memory()
        try:
            slot.result = task()
            slot.nbytes = slot.result.nbytes + RESULT_BYTES
        except Exception as error:
            slot.error = error
        with self._lock:
            slot.done = True
            self._add_waiting(piece, slot.nbytes)
            self._running -= 1
            self._heavy_bytes -= _extra_bytes(task)
            self._offer_results(piece.shard)

    def _add_waiting(self, piece: _Piece, nbytes: int) -> None:
        if not piece.shard.dropped:
            piece.nbytes += nbytes
            self._waiting_bytes += nbytes
            self._first_bytes += nbytes * (piece is piece.shard.pieces[0])

    def _run_shard_step(self, step: Callable[[_Shard], None], shard: _Shard) -> None:
        """Runs a step. If it fails, only the shards before go on, since one of them may hold an earlier error."""
        try:
            step(shard)
        except Exception as error:
            with self._lock:
                if not shard.dropped:
                    self._error = error
                    self._drop_from(shard.place)
        with self._lock:
            shard.busy = False
            self._offer_results(shard)

    def _list_pieces(self, shard: _Shard) -> None:
        pieces = deque(enumerate(shard.work.pieces()))
        with self._lock:
            shard.unopened = pieces
            if pieces and not shard.dropped:
                insort(self._openable, shard, key=_by_place)

    def _deliver_result(self, shard: _Shard) -> None:
        """Gives the shard's work its next result, or else ends a piece or the shard."""
        if not shard.pieces:
            shard.work.finish()
            with self._lock:
                shard.dropped = True
                self._shards.pop(shard.place, None)
            return
        piece = shard.pieces[0]
        if not piece.slots:
            with self._lock:
                shard.pieces.popleft()
                self._first_bytes += shard.pieces[0].nbytes if shard.pieces and not shard.dropped else 0
                self._large = None if self._large is piece else self._large
                self._turn.notify_all()
            return
        if (error := piece.slots[0].error) is not None:
            if isinstance(error, TextError):
                raise TokenmillError(f"{shard.source.name}: {error}") from error
            raise error
        shard.work.take(piece.slots[0].result)
        with self._lock:
            self._add_waiting(piece, -piece.slots.popleft().nbytes)
