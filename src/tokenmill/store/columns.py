"""The columns of a store: a value for each token or for each document, in one file for each part.

A new column takes a row in `COLUMNS`, and a function that gives its values for a batch. Writing, checksums, resuming,
appending, reading and copying then follow from the row. Readers import this module, so it loads no kernel.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tokenmill.files.folders import Folder
from tokenmill.store.checksums import STEP, ColumnWriter
from tokenmill.types import Array, Int64s

if TYPE_CHECKING:
    from tokenmill.encode.encoder import Encoded
    from tokenmill.text.batch import Batch

IDS, MASK, HASH, ROW, KEPT = "ids", "mask", "hash", "row", "kept"
TOKEN, DOCUMENT = "token", "document"


class RowWriter(ColumnWriter):
    """Rows count from that of the part's first document. If they are just 0, 1, 2, ..., they need no file."""

    _count = 0

    def append(self, values: Int64s) -> None:
        rows = values - self.fields.setdefault("first_row", values.item(0))
        before, self._count = self._count, self._count + len(rows)
        if not self.file:
            if np.array_equal(rows, np.arange(before, self._count)):
                return
            for first in range(0, before, STEP // 8):
                super().append(np.arange(first, min(first + STEP // 8, before)))
        super().append(rows)


def _write_kept(folder: Folder, name: str, closing: ExitStack) -> ColumnWriter:
    from tokenmill.store.kept import KeptWriter

    return KeptWriter(folder, name, closing)


def _hash(batch: "Batch", encoded: "Encoded") -> Any:
    from tokenmill.store.text_hashes import hash_texts

    return hash_texts(batch) if encoded.hashes is None else encoded.hashes


def _number_rows(batch: "Batch", _: "Encoded") -> Array:
    return np.arange(batch.rows_read) if batch.passed is None else np.flatnonzero(batch.passed)


class Column(NamedTuple):
    suffix: str
    per: str
    dtype: str | None  # Little-endian. None for the ids, whose type depends on the vocabulary, and for Parquet.
    extract: Callable[["Batch", "Encoded"], Any]  # Gives None if the job has no such column. Any thread may call it.
    writer: Callable[[Folder, str, ExitStack], ColumnWriter] = ColumnWriter


COLUMNS = {
    IDS: Column("bin", TOKEN, None, lambda _, encoded: encoded.ids),
    MASK: Column("mask", TOKEN, "uint8", lambda _, encoded: encoded.mask),
    HASH: Column("hash", DOCUMENT, "uint64", _hash),
    ROW: Column("row", DOCUMENT, "int64", _number_rows, RowWriter),
    KEPT: Column("parquet", DOCUMENT, None, lambda batch, _: batch.columns, _write_kept),
}
