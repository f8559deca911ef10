"""The dataset that training reads."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tokenmill.dataset.packing import Packing
from tokenmill.store.reader import position_of
from tokenmill.types import Int64s, Json

Item = dict[str, Int64s]


class Blocks:
    """A map-style dataset of blocks of one size. Make one with `Tokens.blocks`.

    It is a view of the store, pickles as a path, and needs no PyTorch: any `DataLoader`, sampler or `Trainer` takes it.
    """

    def __init__(self, packing: Packing, boundaries: bool) -> None:
        self._packing, self._boundaries = packing, boundaries

    def __len__(self) -> int:
        return self._packing.blocks

    def __getitem__(self, index: int) -> Item:
        """Fresh int64 arrays, each as long as a block.

        `labels` are `input_ids`, unshifted, with -100 on padding and outside a conversation's targets. With
        `boundaries`, `position_ids` start from 0 at each document and at the padding, and `lengths` has the tokens of
        each document in the block, then zeros.
        """
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Item]:
        """Several items, read together. A `DataLoader` calls this for each batch."""
        blocks = [position_of(index, self._packing.blocks, "block") for index in indices]
        columns = self._packing.columns(blocks, np.int64, boundaries=self._boundaries) if blocks else {}
        return [{name: rows[at] for name, rows in columns.items()} for at in range(len(blocks))]

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        packing = self._packing
        return (
            f"<Blocks at {packing.reader.name}: {len(self):,} of {packing.size:,} tokens, {packing.packing}, "
            f"{packing.dropped:,} dropped, {packing.padded:,} padded>"
        )

    def origin(self, index: int) -> list[Json]:
        """Where a block's ids come from, in order: each is `tokens[document][start:stop]`, from a `file` and `row`."""
        return self._packing.origin(position_of(index, len(self), "block"))

    @property
    def summary(self) -> Json:
        """Ready for JSON. `kept` + `dropped` is the store's `tokens`, and `kept` + `padded` fills the blocks."""
        return {
            "path": str(self._packing.reader.stores[0].folder),
            **self._packing.summary,
            "boundaries": self._boundaries,
        }

    def to_datasets(self) -> Any:
        """The same items as a `datasets.Dataset`, which maps an Arrow file that is written at the first call."""
        from tokenmill.dataset.arrow import dataset_of

        return dataset_of(self._packing, self._boundaries)


def packing_of(blocks: Blocks) -> Packing:
    return blocks._packing
