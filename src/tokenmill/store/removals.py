"""What one step of curating removed from its input, and why: in memory, or as the Parquet file of a saved view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

import numpy as np

from tokenmill.types import Array, as_arrow

# `reason` and `match_source` are places in lists of names.
REMOVAL = np.dtype(
    [("document", "<i8"), ("match", "<i8"), ("similarity", "<f8"), ("reason", "<i4"), ("match_source", "<i4")]
)
BATCH_ROWS = 1 << 18


class Rows(Protocol):
    """An array, or a file that reads as one in slices."""

    def __len__(self) -> int: ...
    def __getitem__(self, which: slice, /) -> Array: ...


@dataclass(frozen=True, eq=False)
class Removals:
    rows: Rows  # Of `REMOVAL`, by ascending document.
    reasons: Sequence[str]
    sources: Sequence[str | None]

    def batches(self) -> Iterator[Any]:
        """Arrow record batches, at least one."""
        import pyarrow as pa

        reasons, sources = _as_strings(self.reasons), _as_strings(self.sources)
        for first in range(0, max(len(self.rows), 1), BATCH_ROWS):
            rows = self.rows[first : first + BATCH_ROWS]
            columns = {
                "document": as_arrow(rows["document"]),
                "reason": reasons.take(as_arrow(rows["reason"])),
                "match": as_arrow(rows["match"]),
                "similarity": as_arrow(rows["similarity"].view(np.int64)).view(pa.float64()),
                "match_source": sources.take(as_arrow(rows["match_source"])),
            }
            yield pa.RecordBatch.from_arrays(list(columns.values()), list(columns))


def write_parquet(batches: Iterator[Any], file: BinaryIO) -> None:
    import pyarrow.parquet as pq

    first = next(batches)
    with pq.ParquetWriter(file, first.schema, use_dictionary=["reason", "match_source"]) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def _as_strings(names: Sequence[str | None]) -> Any:
    """`pyarrow.array` would import pandas. Arrow's strings must be UTF-8, unlike paths."""
    import pyarrow as pa

    texts = [(name or "").encode(errors="backslashreplace") for name in names]
    valid = np.packbits(np.array([name is not None for name in names], bool), bitorder="little")
    buffers = valid, np.cumsum([0, *map(len, texts)], dtype=np.int32), b"".join(texts)
    return pa.Array.from_buffers(pa.string(), len(texts), list(map(pa.py_buffer, buffers)))
