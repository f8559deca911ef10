"""The options that say how a job runs. None of them changes its result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import local_path
from tokenmill.execution.resources import Resources


@dataclass(frozen=True)
class RunOptions:
    resources: Resources
    cluster: Any = None  # A Dask scheduler's address, or a `distributed.Client`.
    work_dir: Path | None = None

    @classmethod
    def of(
        cls, threads: int | None, memory: int | str | None, cluster: Any = None, work_dir: object = None
    ) -> "RunOptions":
        """Checks what the user gave."""
        folder = None if work_dir is None else local_path("work_dir", work_dir)
        return cls(Resources.of(threads, memory), cluster, folder)
