"""Blocks as a `datasets.Dataset` that does not let a trainer cut them, pack them again or drop their boundaries."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import datasets
import numpy as np
import pyarrow as pa

from tokenmill import progress
from tokenmill.dataset.guards import ONE_DOCUMENT_EACH, guard_batch, refuse_cut_blocks
from tokenmill.dataset.packing import COLUMNS, Packing
from tokenmill.errors import UsageError
from tokenmill.store.store import cached
from tokenmill.types import Array

BATCH_TOKENS = 1 << 20
MAX_BLOCKS = 1 << 12  # In a batch, however small they are.
BOUNDARIES = {"position_ids", "seq_lengths"}  # `Trainer` keeps the first, and `SFTTrainer` the second.


def cache_blocks(packing: Packing, chosen: range, boundaries: bool, read: Callable[[range], dict[str, Array]]) -> Path:
    """The Arrow file of the int32 columns that `read` gives for some blocks. It is written once."""
    names = [*COLUMNS, "seq_lengths"] if boundaries else COLUMNS[:2]
    schema = pa.schema(dict.fromkeys(names, pa.list_(pa.int32())))
    step = min(max(BATCH_TOKENS // packing.size, 1), MAX_BLOCKS)

    def write(file: BinaryIO) -> None:
        with progress.phase("writing Arrow", len(chosen), "blocks") as phase, pa.ipc.new_stream(file, schema) as out:
            for first in range(0, len(chosen), step):
                blocks = chosen[first : first + step]
                tables, row_starts = read(blocks), np.arange(len(blocks) + 1) * packing.size
                lists = [pa.ListArray.from_arrays(row_starts, table.ravel()) for table in tables.values()]
                if boundaries:  # TRL's lengths fill the row, so padding has one too: the positions 0 1 2 0 1 give 3 2.
                    starts = np.append(np.flatnonzero(tables["position_ids"] == 0), row_starts[-1])
                    lists += [pa.ListArray.from_arrays(starts.searchsorted(row_starts), np.diff(starts))]
                out.write_batch(pa.record_batch(lists, schema=schema))
                phase.advance(len(blocks))

    which = f"{chosen.start}_{chosen.stop}_{chosen.step}"
    return cached(packing.reader.stores[0].folder, f"{packing.identity}-{which}-{len(names)}-v3.arrow", write)


class BlocksDataset(datasets.Dataset):  # type: ignore[misc]
    """A dataset that is derived from it, as by `shuffle` or `train_test_split`, has this class too."""

    block_size: int
    is_guarded = False  # The blocks have boundaries or a loss mask.
    has_neighbours = False  # They have boundaries, and one may hold several documents.

    def __getitems__(self, keys: Sequence[int]) -> list[Any]:
        rows: list[Any] = super().__getitems__(keys)
        if not self.is_guarded or self.format["type"] not in (None, "numpy", "torch"):
            return rows
        rows = guard_batch(rows, has_neighbours=self.has_neighbours)
        return [_Row(row) if row.keys() >= BOUNDARIES else row for row in rows]

    def select_columns(self, *args: Any, **options: Any) -> Any:
        return self._require_boundaries(super().select_columns(*args, **options))

    def remove_columns(self, *args: Any, **options: Any) -> Any:
        return self._require_boundaries(super().remove_columns(*args, **options))

    def select(self, *args: Any, **options: Any) -> Any:
        return self._adopt(super().select(*args, **options))

    def filter(self, *args: Any, **options: Any) -> Any:
        return self._adopt(super().filter(*args, **options))

    def add_column(self, *args: Any, **options: Any) -> Any:
        return self._adopt(super().add_column(*args, **options))

    def map(self, *args: Any, **options: Any) -> Any:
        mapped = super().map(*args, **options)
        if len(mapped) and "labels" in mapped.column_names and "input_ids" in mapped.column_names:
            size = len(mapped.with_format(None)[0]["input_ids"])
            if size < self.block_size:
                refuse_cut_blocks(self.block_size, size)
        return self._require_boundaries(self._adopt(mapped))

    def _adopt(self, derived: Any) -> Any:
        """`datasets` copies a dataset to change its columns or format, but makes a plain one to change its rows."""
        derived.__class__, derived.block_size = BlocksDataset, self.block_size
        derived.is_guarded, derived.has_neighbours = self.is_guarded, self.has_neighbours
        return derived

    def _require_boundaries(self, derived: Any) -> Any:
        kept = set(derived.column_names)
        if self.has_neighbours and kept >= {"input_ids", "labels"} and not kept & BOUNDARIES:
            raise UsageError(
                "these blocks are losing their position_ids and seq_lengths, so their documents would see each other; "
                "they are packed already, so give SFTConfig packing=False; for a model that takes no position_ids, "
                + ONE_DOCUMENT_EACH
            )
        return derived


class _Row(dict[str, Any]):
    """Gives `seq_lengths` only when asked for by name, as TRL does.

    They differ in length from row to row, so a collator that stacks every column would fail on them.
    """

    def __init__(self, row: dict[str, Any]) -> None:
        self._seq_lengths = row.pop("seq_lengths")
        super().__init__(row)

    def __contains__(self, name: object) -> bool:
        return name == "seq_lengths" or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if name != "seq_lengths":
            raise KeyError(name)
        return self._seq_lengths
