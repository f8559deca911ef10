import itertools
import random
import threading
import time
import weakref
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import pytest

from tokenmill.execution.reservations import current_reservation
from tokenmill.execution.resources import MIB, Resources
from tokenmill.execution.scheduler import REQUESTS, HeavyTask, run_shards
from tokenmill.execution.threads import ordered_map


@dataclass
class Work:
    """A shard whose pieces have so many chunks each. `hook(stage, place)` is called as each is read and run."""

    number: int
    sizes: list
    hook: object
    nbytes: int = 0
    weight: int = 0
    taken: list = field(default_factory=list)

    def pieces(self):
        return [self.tasks(piece, size) for piece, size in enumerate(self.sizes)]

    def tasks(self, piece, size):
        for chunk in range(size):
            self.hook("read", (self.number, piece, chunk))
            yield HeavyTask(partial(self.run, (self.number, piece, chunk)), self.weight)

    def run(self, place):
        self.hook("run", place)
        return SimpleNamespace(place=place, nbytes=self.nbytes)

    def take(self, result):
        self.hook("take", result.place)
        self.taken.append(result.place)

    def finish(self):
        self.taken.append("end")


def run(layout, threads, hook, nbytes=0, weight=0, **kind):
    work = [Work(number, sizes, hook, nbytes, weight) for number, sizes in enumerate(layout)]
    shard = SimpleNamespace(**{"pinned": False, "remote": False, "window_bytes": 0, "page_bytes": 0} | kind)
    run_shards(dict.fromkeys(range(len(work)), shard), lambda number, _: work[number], Resources(threads, 64 << 30))
    return [each.taken for each in work]


def places_of(number, sizes):
    return [(number, piece, chunk) for piece, size in enumerate(sizes) for chunk in range(size)]


def random_case(seed):
    rng = random.Random(seed)
    layout = [[rng.choice([0, 1, 2, 9]) for _ in range(rng.randrange(6))] for _ in range(rng.randint(1, 6))]
    kind = rng.choice([{}, {}, {"remote": True}, {"pinned": True}])
    return rng, layout, rng.choice([1, 2, 3, 16, 64]), rng.choice([0, 20 * MIB, 1 << 40]), kind


@pytest.mark.parametrize("seed", range(60))
def test_each_shards_results_come_in_order(seed):
    rng, layout, threads, nbytes, kind = random_case(seed)
    taken = run(layout, threads, lambda *_: time.sleep(rng.choice([0, 0, 0.0005])), nbytes, **kind)
    assert taken == [[*places_of(number, sizes), "end"] for number, sizes in enumerate(layout)]


@pytest.mark.parametrize("seed", range(60))
def test_the_error_is_the_first_in_the_corpus(seed):
    rng, layout, threads, nbytes, kind = random_case(seed)
    layout.append([3, 3])
    places = [place for number, sizes in enumerate(layout) for place in places_of(number, sizes)]
    faults = {place: rng.choice(["read", "run", "take"]) for place in rng.sample(places, 3)}

    def hook(stage, place):
        time.sleep(rng.choice([0, 0, 0.0005]))
        if faults.get(place) == stage:
            raise KeyError(place)

    with pytest.raises(KeyError) as caught:
        run(layout, threads, hook, nbytes, **kind)
    assert caught.value.args == (min(faults),)


@pytest.mark.parametrize("stage", ["read", "run", "take"])
@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_that_is_false_is_raised_too(stage, threads):
    class NoProblemsError(Exception):
        def __len__(self):
            return 0

    def hook(now, place):
        if (now, place) == (stage, (0, 0, 1)):
            raise NoProblemsError

    with pytest.raises(NoProblemsError):
        run([[3]], threads, hook, pinned=True)
    work = Work(0, [3], hook)
    with pytest.raises(NoProblemsError):
        list(map(work.take, ordered_map(HeavyTask.__call__, work.tasks(0, 3), threads)))


@pytest.mark.parametrize(
    ("layout", "threads", "stage", "kind", "together"),
    [
        ([[1] * 4], 4, "read", {}, 4),  # Small files of one shard.
        ([[1]] * 4, 4, "read", {}, 4),
        ([[1]] * 4, 4, "take", {}, 4),
        ([[4]], 4, "run", {}, 4),  # One compressed file.
        ([[4]], 4, "run", {"pinned": True}, 4),  # A generator.
        ([[1] * (1 + REQUESTS)], 1, "read", {"remote": True}, 1 + REQUESTS),
    ],
)
def test_what_runs_side_by_side(layout, threads, stage, kind, together):
    barrier, met = threading.Barrier(together, timeout=30), set()

    def hook(now, place):
        if now == stage:
            barrier.wait()
            met.add(threading.get_ident())

    run(layout, threads, hook, **kind)
    assert len(met) == together


@pytest.mark.parametrize(
    ("threads", "stage", "kind", "allowed"),
    [
        (2, "run", {"remote": True}, 2),  # Threads that wait for requests add none that compute.
        (8, "run", {"weight": 12 << 30}, 2),  # Half of the budget is for heavy tasks,
        (8, "run", {"weight": 40 << 30}, 1),
        (8, "read", {"window_bytes": 6 << 30}, 3),  # and a quarter for windows after the first,
        (8, "read", {"page_bytes": 6 << 30}, 3),  # or for pages.
        (8, "read", {"page_bytes": 40 << 30}, 1),
    ],
)
def test_what_may_not_run_side_by_side(threads, stage, kind, allowed):
    running, most = set(), []

    def hook(now, place):
        if now == stage:
            running.add(place)
            time.sleep(0.001)
            most.append(len(running))
            running.remove(place)

    run([[2] * 40], threads, hook, **kind)
    assert len(most) == 80 and max(most) <= allowed


@pytest.mark.parametrize("seed", range(60))
def test_one_piece_at_a_time_holds_more_than_its_share(seed):
    rng, layout, threads, nbytes, kind = random_case(seed)
    places = [place for number, sizes in enumerate(layout) for place in places_of(number, sizes)]
    kind.pop("pinned", None)
    large, holders = set(rng.sample(places, len(places) // 3)), set()
    fault = rng.choice([None, None, *places[len(places) // 2 :][:1]])

    def hook(stage, place):
        time.sleep(rng.choice([0, 0, 0.0005]))
        if stage == "read" and place in large:
            current_reservation(None).reserve("pages", 20 << 30, "a large page")
            holders.add(place[:2])
            assert len(holders) == 1 or fault
        elif stage == "take" and place == fault:
            raise KeyError(place)
        elif stage == "take" and place[2] == layout[place[0]][place[1]] - 1:
            holders.discard(place[:2])

    if fault:
        with pytest.raises(KeyError):
            run(layout, threads, hook, nbytes, **kind)
    else:
        assert sum(map(len, run(layout, threads, hook, nbytes, **kind))) == len(places) + len(layout)


def test_the_users_iterables_are_read_in_turn_on_the_calling_thread():
    reads = []
    run([[20], [20]], 4, lambda *event: reads.append((*event, threading.get_ident())), pinned=True)
    expected = [("read", place, threading.get_ident()) for number in (0, 1) for place in places_of(number, [20])]
    assert [event for event in reads if event[0] == "read"] == expected


def test_results_that_wait_for_a_slow_piece_are_bounded():
    ahead, seen = itertools.count(), []

    def hook(stage, place):
        if stage == "read" and place[1]:
            next(ahead)
        elif stage == "read":
            time.sleep(0.3)
            seen.append(next(ahead))

    run([[1, 500, 500]], 3, hook, nbytes=4 * MIB)
    assert seen[0] <= Resources(3, 64 << 30).waiting_bytes // (4 * MIB) + 2 * 3


def test_an_idle_thread_keeps_no_result():
    """Every thread runs a task, and then all but one wait."""
    barrier, results, left = threading.Barrier(8, timeout=30), weakref.WeakSet(), []

    class Result:
        nbytes = 0

    class Watched(Work):
        def run(self, place):
            results.add(result := Result())
            barrier.wait()
            return result

        def take(self, result):
            pass

        def finish(self):
            deadline = time.monotonic() + 10
            while results and time.monotonic() < deadline:
                time.sleep(0.01)
            left.append(len(results))

    shard = SimpleNamespace(pinned=False, remote=False, window_bytes=0, page_bytes=0)
    run_shards({0: shard}, lambda number, _: Watched(number, [8], lambda *_: None), Resources(8, 64 << 30))
    assert left == [0]


def test_where_no_thread_can_be_started_the_caller_does_all(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert run([[2, 1]], 8, lambda *_: None) == [[*places_of(0, [2, 1]), "end"]]
