import os
import threading

import pytest

from tokenmill.errors import UsageError
from tokenmill.execution import resources
from tokenmill.execution.resources import Resources, parse_size
from tokenmill.execution.threads import TASKS_PER_THREAD, ordered_map


def test_sizes():
    assert [parse_size(size) for size in ("512M", "2g", "1.5 GiB", 77, "1TB")] == [
        1 << 29,
        1 << 31,
        3 << 29,
        77,
        1 << 40,
    ]
    for bad in ("lots", "-1G", "", "1M"):
        with pytest.raises(UsageError, match="--memory"):
            Resources.of(memory=bad)


def test_a_small_budget_runs_fewer_threads():
    assert Resources.of(64, "400M").threads < Resources.of(64, "2G").threads < Resources.of(64, "20G").threads == 64


def test_batches_grow_with_the_source_where_memory_allows():
    def batch_mib(threads, memory, size):
        return Resources.of(threads, memory).for_source(size).batch_bytes >> 20

    assert [batch_mib(2, "20G", size) for size in (0, 90 << 20, 200 << 20, 1 << 40)] == [2, 2, 4, 16]
    assert [batch_mib(64, memory, 1 << 40) for memory in ("4G", "64G")] == [2, 14]


def test_a_processor_quota_of_cgroup_version_1(tmp_path, monkeypatch):
    (tmp_path / "cpu" / "job").mkdir(parents=True)
    for folder, quota in (("cpu", -1), ("cpu/job", 100_000)):
        (tmp_path / folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (tmp_path / folder / "cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "membership").write_text("4:cpu,cpuacct:/job\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    assert Resources.of().threads == 1


def test_the_tightest_cgroup_above_the_process_sets_the_defaults(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    (tmp_path / "job" / "step" / "memory.max").write_text("max\n")
    (tmp_path / "job" / "memory.max").write_text(f"{1000 << 20}\n")
    (tmp_path / "job" / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    assert (Resources.of().threads, Resources.of().memory) == (1, 800 << 20)


@pytest.mark.parametrize("threads", [1, 3])
def test_results_and_errors_keep_their_order_and_little_is_read_ahead(threads):
    taken, results = [], []

    def items():
        for item in range(40):
            assert threading.current_thread() is threading.main_thread()
            taken.append(item)
            yield item
        raise KeyError

    with pytest.raises(ZeroDivisionError):
        for result in ordered_map(lambda item: 39 // (39 - item), items(), threads):
            results.append(result)
            assert len(taken) <= len(results) + threads * TASKS_PER_THREAD
    assert results == [39 // (39 - item) for item in range(39)]


def test_the_caller_works_too_so_that_no_more_threads_run_than_were_asked_for():
    together = threading.Barrier(3, timeout=60)

    def meet(item):
        together.wait()
        return threading.current_thread()

    threads = set(ordered_map(meet, range(3), 3))
    assert len(threads) == 3 and threading.current_thread() in threads
