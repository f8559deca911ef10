"""The peer of decontaminating. It runs in an environment of its own, which has only `decontaminate`."""

import os

from benchmarks.peers import OUT, run_job


def detect(training: str, evaluations: str) -> None:
    """Its defaults, on all cores. It gives each thread a file, and writes a report with each removed line."""
    import decon

    decon.detect(decon.Config(training, evaluations, str(OUT), worker_threads=len(os.sched_getaffinity(0))))


if __name__ == "__main__":
    run_job(globals())
