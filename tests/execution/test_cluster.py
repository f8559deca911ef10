# ruff: noqa: F811
import socket
import time
from functools import partial

import pytest
from support.cluster import cluster  # noqa: F401
from support.cluster_work import describe, fail_or_linger, square_or_die

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution import cluster as module
from tokenmill.execution.cluster import connect
from tokenmill.progress import Phase


def counter():
    return Phase("working", None, "items", 0)


def test_results_come_in_order_from_both_workers_with_progress(cluster):
    phase = counter()
    with connect(cluster.scheduler.address) as workers:
        results = workers.map(describe, range(20), phase)
    squares, processes, allowances = zip(*results, strict=True)
    assert squares == tuple(item * item for item in range(20))
    assert len(set(processes)) == 2
    assert all(each.threads == 1 and 1 << 30 < each.memory < 2 << 30 for each in allowances)
    assert phase.done == sum(range(20))


def test_an_error_comes_through_and_stops_the_other_tasks(cluster, tmp_path):
    marker = tmp_path / "running"
    with connect(cluster) as workers, pytest.raises(UsageError, match=r"^row 3 is bad$"):
        workers.map(partial(fail_or_linger, marker), [0, 1], counter())
    for _ in range(500):
        if marker.exists():
            time.sleep(0.01)
    assert not marker.exists()
    assert cluster.status == "running"


def test_a_failed_check_names_the_worker_and_the_cause(cluster, tmp_path):
    with connect(cluster) as workers, pytest.raises(TokenmillError, match=r"worker tcp://127.* cannot see it .*absent"):
        workers.require((tmp_path / "absent").read_text, "see it")


def test_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(module, "__version__", "99.0")
    with pytest.raises(TokenmillError, match=r"worker .* has tokenmill .*this process has 99.0"), connect(cluster):
        pass


def test_a_killed_worker_loses_nothing(cluster, tmp_path):
    with connect(cluster) as workers:
        squares = workers.map(partial(square_or_die, tmp_path / "died"), range(10), counter())
    assert squares == [item * item for item in range(10)]
    assert (tmp_path / "died").exists()


def test_no_scheduler_at_the_address(monkeypatch):
    monkeypatch.setattr(module, "CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TokenmillError, match="cannot reach a Dask scheduler"):
            connect(f"tcp://127.0.0.1:{deaf.getsockname()[1]}").__enter__()


@pytest.mark.parametrize("given", ["", 8786])
def test_not_an_address(given):
    with pytest.raises(UsageError, match="scheduler's address"), connect(given):
        pass
