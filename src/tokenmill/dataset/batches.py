"""Items as the tensors that a `transformers` model takes."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.dataset.packing import IGNORED
from tokenmill.errors import TokenmillError, UsageError


def collate(items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A batch of blocks in which no document attends to another: give it to `Trainer` or `DataLoader`.

    The blocks need `boundaries=True`, or the `seq_lengths` of an Arrow export. Each attention implementation has its
    own condition, and the batch meets all:

    - Eager and SDPA attention follow `position_ids`, if there is no `attention_mask` and `use_cache` is False.
    - FlashAttention follows `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`, which count through
      the rows end to end. Two rows with positions 0 1 2 0 and 0 1 0 1 have the `cu_seq_lens` 0 3 4 6 8.

    The first label of each document is -100, since the model would predict it from the document before.
    """
    try:
        import torch
    except ImportError as error:
        raise TokenmillError("collate makes PyTorch tensors; pip install torch") from error

    items = [_with_positions(item) for item in items]
    shapes = {tuple((name, len(values)) for name, values in item.items()) for item in items}
    if len(shapes) != 1:
        raise UsageError("collate takes a list of blocks of one size, all with boundaries or all without")
    # `Trainer` removes `lengths`, which no model takes, so the boundaries are read from the positions.
    arrays = {name: np.array([item[name] for item in items], np.int64) for name in items[0] if name != "lengths"}
    batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if "position_ids" not in arrays:
        _say_that_documents_meet()
        return batch
    is_first = arrays["position_ids"] == 0
    arrays["labels"][is_first] = IGNORED  # The tensor shares this memory.
    starts = np.append(np.flatnonzero(is_first), is_first.size).astype(np.int32)
    for side in "qk":
        batch |= {f"cu_seq_lens_{side}": torch.from_numpy(starts), f"max_length_{side}": int(np.diff(starts).max())}
    return batch | {"use_cache": False}


def _with_positions(item: object) -> Mapping[str, Any]:
    """A row of an Arrow export has `seq_lengths` in their place: 3 2 stands for the positions 0 1 2 0 1."""
    if not (isinstance(item, Mapping) and "input_ids" in item and "labels" in item):
        raise UsageError("collate takes a list of blocks, each with input_ids and labels; make them with Tokens.blocks")
    if "seq_lengths" not in item:
        return item
    positions = np.concatenate([np.arange(int(length)) for length in item["seq_lengths"]])
    return {name: values for name, values in item.items() if name != "seq_lengths"} | {"position_ids": positions}


@cache
def _say_that_documents_meet() -> None:
    progress.note(
        "collate got blocks without position_ids, so documents in one block will attend to each other; "
        "make the blocks with boundaries=True, or for an Arrow export give Trainer remove_unused_columns=False"
    )
