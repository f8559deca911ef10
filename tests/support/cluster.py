"""A real Dask scheduler and two one-thread worker processes, all on 127.0.0.1.

A test module imports the fixture `cluster`, and tells ruff to allow F401 and F811. It gives a connected
`distributed.Client`, whose `.scheduler.address` is what `--cluster` takes. A worker that is killed is started again.
Functions for the workers must be importable there, so they live in a module of `support`, not in the test module.
"""

import logging
from contextlib import contextmanager

import pytest

WORKERS = 2
# With a host given, Dask never looks for an outward address. Its HTTP routes run even with the dashboard off.
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp://",
    "threads_per_worker": 1,
    "processes": True,
    "memory_limit": "2GiB",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "silence_logs": logging.CRITICAL,
}


@contextmanager
def running_cluster(workers=WORKERS):
    """The workers inherit the environment as it is now."""
    from distributed import Client, LocalCluster

    with LocalCluster(n_workers=workers, **LOOPBACK) as local, Client(local, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as client:
        yield client
