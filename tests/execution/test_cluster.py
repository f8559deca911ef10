# ruff: noqa: F811
import shutil
import socket
import sys
import time
from functools import partial
from pathlib import Path

import pytest
from support.cluster import LOOPBACK, cluster  # noqa: F401
from support.cluster_work import (
    EachShard,
    Numbers,
    describe,
    fail_or_linger,
    list_or_die,
    profile_beside_garbage,
    square_or_die,
)
from support.command import run

import tokenmill
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution import cluster as module
from tokenmill.execution.resources import Resources

connect = partial(module.connect, resources=Resources(4, 1 << 40, batch_bytes=77), shards=[])


def results_of(job, sizes, where, advance=int):
    with connect(where) as workers:
        workers.run(job, dict(enumerate(map(Numbers, sizes))), advance)
    return job.results


@pytest.mark.parametrize("grouping", [{}, {"round_shards": 3, "task_bytes": 30}])
def test_results_come_in_order_from_both_workers_with_progress(cluster, grouping):
    done = []
    results = results_of(EachShard(describe, **grouping), range(20), cluster.scheduler.address, done.append)
    squares, processes, allowances = zip(*results, strict=True)
    assert squares == tuple(item * item for item in range(20))
    assert len(set(processes)) == 2
    assert all(each.threads == 1 and 1 << 30 < each.memory < 2 << 30 and each.batch_bytes == 77 for each in allowances)
    assert sum(done) == sum(range(20))


def test_an_error_comes_through_and_stops_the_other_tasks(cluster, tmp_path):
    marker = tmp_path / "running"
    with pytest.raises(UsageError, match=r"^row 3 is bad$"):
        results_of(EachShard(partial(fail_or_linger, marker)), [0, 1], cluster)
    for _ in range(500):
        if marker.exists():
            time.sleep(0.01)
    assert not marker.exists()
    assert cluster.status == "running"


def test_a_failed_check_names_the_worker_and_the_cause(cluster, tmp_path):
    with connect(cluster) as workers, pytest.raises(TokenmillError, match=r"worker tcp://127.* cannot see it .*absent"):
        workers.require((tmp_path / "absent").read_text, "see it")


def test_the_profiler_cannot_freeze_a_worker(cluster):
    assert results_of(EachShard(profile_beside_garbage), [200], cluster) == [True]


def test_another_version_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(module.worker, "CODE_VERSION", "99.0")
    with pytest.raises(TokenmillError, match=r"worker .* has tokenmill .*this process has 99.0"), connect(cluster):
        pass


def test_other_code_under_the_same_release_number_is_another_version(tmp_path):
    def version_of_copy():
        script = "from tokenmill.execution.worker import CODE_VERSION; print(CODE_VERSION)"
        return run("-c", script, command=[sys.executable], env={"PYTHONPATH": str(tmp_path)}).stdout.strip()

    shutil.copytree(Path(tokenmill.__file__).parent, tmp_path / "tokenmill")
    assert version_of_copy() == module.worker.CODE_VERSION
    with open(tmp_path / "tokenmill/store/writer.py", "a") as file:
        file.write("PATCHED = True\n")
    assert version_of_copy() != module.worker.CODE_VERSION
    assert version_of_copy().startswith(tokenmill.__version__)


@pytest.mark.parametrize("when", ["working", "merging"])
def test_a_killed_worker_loses_nothing(cluster, tmp_path, when):
    working, merging = (tmp_path / "died" if when == now else tmp_path for now in ("working", "merging"))
    job = EachShard(partial(square_or_die, working), partial(list_or_die, merging))
    assert results_of(job, range(10), cluster) == [item * item for item in range(10)]
    assert (tmp_path / "died").exists()


def test_an_adaptive_cluster_that_starts_with_no_worker():
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=0, **LOOPBACK) as local, Client(local, set_as_default=False) as client:
        local.adapt(minimum=0, maximum=1, interval="100ms")
        assert [square for square, *_ in results_of(EachShard(describe), [2, 3], client)] == [4, 9]


def test_no_scheduler_at_the_address():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TokenmillError, match="cannot reach a Dask scheduler"):
            connect(f"tcp://127.0.0.1:{deaf.getsockname()[1]}", timeout=0.3).__enter__()


@pytest.mark.parametrize("given", ["", 8786])
def test_not_an_address(given):
    with pytest.raises(UsageError, match="scheduler's address"), connect(given):
        pass
