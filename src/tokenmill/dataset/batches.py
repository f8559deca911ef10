"""Items as the tensors that a `transformers` model takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.dataset.guards import (
    ONE_DOCUMENT_EACH,
    find_parallelism,
    has_neighbours,
    refuse_cut_blocks,
    require_whole_rows,
)
from tokenmill.dataset.packing import IGNORED
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.types import Array

Items = Sequence[Mapping[str, Any]]

MROPE_AXES = 4  # The text's positions, then time, height and width.


class TensorBatch(dict[str, Any]):
    """A model's keyword arguments. Some are plain numbers, so `to` moves only the tensors."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Accelerate and `DataParallel` cut each tensor along its first axis, and make a batch of the same type again.

        That shows in the shapes: 2 rows have at least 3 `cu_seq_lens_q`, and multimodal RoPE has 4 axes of positions.
        """
        super().__init__(*args, **kwargs)
        shapes = {name: value.shape for name, value in self.items() if hasattr(value, "shape")}
        positions = shapes.get("position_ids", ())
        is_cut = shapes.keys() >= {"seq_idx", "cu_seq_lens_q"} and shapes["cu_seq_lens_q"][:1] <= shapes["seq_idx"][:1]
        if is_cut or (len(positions) == 3 and positions[0] != MROPE_AXES):
            raise UsageError(
                "a batch is being cut up without regard to its documents' boundaries; call tokenmill.prepare(trainer), "
                "or give Accelerate's DataLoaderConfiguration dispatch_batches=False, and use one process for each GPU"
            )

    def to(self, device: Any, *, non_blocking: bool = False) -> "TensorBatch":
        return TensorBatch(
            (name, value.to(device, non_blocking=non_blocking) if hasattr(value, "to") else value)
            for name, value in self.items()
        )


def collate(items: Items) -> TensorBatch:
    """A batch of blocks with boundaries, in the layout that keeps documents apart in most models.

    `collate_for(model)` finds out whether it does in yours. Each kind of layer has its own condition, and the batch
    meets all. For two rows with the positions 0 1 2 0 and 0 1 0 1:

    - Eager and SDPA attention follow `position_ids`, if there is no `attention_mask` and `use_cache` is False.
    - FlashAttention follows `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q` and `max_length_k`, which count through
      the rows end to end: 0 3 4 6 8.
    - State-space and convolution layers follow `seq_idx`, the number of each token's document: 0 0 0 1 and 2 2 3 3.

    The first label of each document is -100, since the model would predict it from the document before.
    """
    return Collator()(items)


@dataclass(frozen=True)
class Capacity:
    """The rows of a model's embedding tables, where known. On a GPU, a look-up past them fails without saying why."""

    ids: int | None = None
    positions: int | None = None

    def check(self, arrays: Mapping[str, Array]) -> None:
        ids = arrays["input_ids"]
        if self.ids and (highest := int(ids.max())) >= self.ids:
            raise UsageError(
                f"the blocks hold the id {highest:,}, but the model has rows for {self.ids:,} ids; tokenize with the "
                "model's own tokenizer, or refit the model with tokenmill.transplant"
            )
        length = int(arrays["position_ids"].max()) + 1 if "position_ids" in arrays else ids.shape[1]
        if self.positions and length > self.positions:
            raise UsageError(
                f"a block needs {length:,} positions, but the model has learned {self.positions:,}; "
                f"make blocks of at most {self.positions:,} tokens"
            )


@dataclass(frozen=True)
class Collator:
    """One layout of a batch. The default is that of `collate`."""

    flat: bool = False  # The rows are joined into one.
    position_axes: int = 1  # Multimodal RoPE takes `MROPE_AXES`.
    varlen: bool = True  # The batch has `cu_seq_lens_q` and its kin, and `seq_idx`.
    capacity: Capacity = Capacity()

    def __call__(self, items: Items) -> TensorBatch:
        arrays = stack_items(items)
        self.capacity.check(arrays)
        if "position_ids" not in arrays:
            if any(map(has_neighbours, items)):
                raise UsageError(
                    "the blocks have lost their position_ids, which Trainer removes if the model does not name them, "
                    f"so their documents would see each other; call tokenmill.prepare(trainer), or {ONE_DOCUMENT_EACH}"
                )
            return to_tensors(arrays)
        if (parallelism := find_parallelism()) and shares_rows(arrays):
            require_whole_rows(parallelism)
        if self.flat:
            arrays = {name: array.reshape(1, -1) for name, array in arrays.items()}
        is_first = arrays["position_ids"] == 0
        if self.position_axes > 1:
            arrays["position_ids"] = np.stack([arrays["position_ids"]] * self.position_axes)
        if not self.varlen:
            return to_tensors(arrays, use_cache=False)
        starts = np.append(np.flatnonzero(is_first), is_first.size).astype(np.int32)
        lengths = np.diff(starts)
        if set(map(has_neighbours, items)) != {False}:  # A layer whose kernel cannot follow `seq_idx` refuses it.
            arrays["seq_idx"] = np.arange(len(lengths), dtype=np.int32).repeat(lengths).reshape(is_first.shape)
        arrays |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
        return to_tensors(arrays, max_length_q=int(lengths.max()), max_length_k=int(lengths.max()), use_cache=False)


def stack_items(items: Items) -> dict[str, Array]:
    """A row for each item. Boundaries, in whichever form they came, become `position_ids`."""
    items = [_with_positions(item) for item in items]
    if len({tuple((name, len(values)) for name, values in item.items()) for item in items}) != 1:
        raise UsageError("collate takes a list of blocks of one size, all with boundaries or all without")
    arrays = {name: np.stack([np.asarray(item[name], np.int64) for item in items]) for name in items[0]}
    if "position_ids" in arrays:
        if (size := arrays["position_ids"].shape[1]) != (kept := arrays["labels"].shape[1]):
            refuse_cut_blocks(size, kept)
        arrays["labels"][arrays["position_ids"] == 0] = IGNORED
    return arrays


def shares_rows(arrays: Mapping[str, Array]) -> bool:
    """Whether any target follows a boundary in its row. Padding is no target, so one padded document does not count."""
    if "position_ids" not in arrays:
        return False
    is_past_first = (arrays["position_ids"] == 0).cumsum(axis=1) > 1
    return bool((is_past_first & (arrays["labels"] != IGNORED)).any())


def to_tensors(arrays: Mapping[str, Array], **numbers: int) -> TensorBatch:
    try:
        import torch
    except ImportError as error:
        raise TokenmillError("collate makes PyTorch tensors; pip install torch") from error
    return TensorBatch({name: torch.from_numpy(array) for name, array in arrays.items()}, **numbers)


def pad_items(items: Items) -> Items:
    """Rows of an export of documents differ in length. Padding comes last, is no target, and has its own positions."""
    items = [_with_positions(item) for item in items]
    size = max((len(item["labels"]) for item in items), default=0)
    padded = []
    for item in items:
        if missing := size - len(item["labels"]):
            zeros = np.zeros(missing, np.int64)
            ends = {
                "input_ids": zeros,
                "attention_mask": zeros,
                "labels": zeros + IGNORED,
                "position_ids": np.arange(missing),
            }
            item = {**item, **{name: np.append(item[name], ends[name]) for name in ends.keys() & item.keys()}}
        padded.append(item)
    return padded


def _with_positions(item: object) -> Mapping[str, Any]:
    """TRL keeps only `seq_lengths`: 3 2 stands for the positions 0 1 2 0 1."""
    if not (isinstance(item, Mapping) and "input_ids" in item and "labels" in item):
        raise UsageError("collate takes a list of blocks, each with input_ids and labels; make them with Tokens.blocks")
    columns = {
        name: values
        for name, values in item.items()
        if name not in ("lengths", "seq_lengths") and not isinstance(values, str)
    }
    if "seq_lengths" in item and "position_ids" not in item:
        columns["position_ids"] = np.concatenate([np.arange(int(length)) for length in item["seq_lengths"]])
    if "position_ids" in columns:
        columns.pop("attention_mask", None)  # Any mask, even one of ones, makes the model ignore the boundaries.
    return columns
