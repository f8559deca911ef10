"""Sets up a `Trainer` or an `SFTTrainer` to read blocks as they are meant."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tokenmill.dataset.batches import Collator, Items, shares_rows, stack_items, to_tensors
from tokenmill.dataset.blocks import Blocks, may_share_rows
from tokenmill.dataset.guards import ONE_DOCUMENT_EACH, require_whole_rows
from tokenmill.dataset.mixing import Mix, sources_of
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.huggingface.layouts import collate_for, keeping_random_state

SAMPLE = 64  # The blocks that are read to tell whether an export is packed. The collator checks all the others.
COLUMNS = ("input_ids", "labels", "position_ids", "seq_lengths")

Trainer = TypeVar("Trainer")


def prepare(trainer: Trainer) -> Trainer:
    """Makes a `Trainer` or `SFTTrainer` keep its data's boundaries, loss mask and order, and returns it.

    It replaces the collator with the one that is right for the model, as `collate_for` finds it. It keeps the columns
    that hold the boundaries, and reads a `Mix` in order. Then it checks a batch from the trainer's own loader. The
    weights, the mode and the random state stay as they were.

    Raises:
        TokenmillError: If the model, or the way that it is spread over devices, cannot keep packed documents apart.
    """
    _set_up(trainer)
    return trainer


class _TrainerCollator:
    """Lays out packed blocks as `packed` does. Blocks without boundaries, or of one document each, suit any model."""

    def __init__(self) -> None:
        self.packed: Any = None
        self.refusal = (  # For a packed block, while there is no layout for one.
            "these blocks hold several documents each, but the model has not been tried on such blocks; "
            "set the trainer's datasets, and then call tokenmill.prepare(trainer)"
        )

    def __call__(self, items: Items) -> dict[str, Any]:
        items = [{name: item[name] for name in COLUMNS if name in item} for item in items]
        if self.packed and items[0].keys() & COLUMNS[2:]:
            return dict(self.packed(items))
        arrays = stack_items(items)
        if shares_rows(arrays):
            raise UsageError(self.refusal)
        ids = arrays["input_ids"]  # Padding comes last, where no target sees it. TRL counts tokens by the mask.
        return to_tensors({"input_ids": ids, "labels": arrays["labels"], "attention_mask": np.ones_like(ids)})


def _set_up(trainer: Any) -> None:
    if not hasattr(trainer, "get_train_dataloader"):
        raise UsageError(f"prepare takes a Trainer, not a {type(trainer).__name__}; for a model, use collate_for")
    evaluated = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, Mapping) else [trainer.eval_dataset]
    datasets = [dataset for dataset in (trainer.train_dataset, *evaluated) if dataset is not None]
    if not datasets:
        raise UsageError("the trainer has no data; give it a train_dataset before you call prepare")
    collator, packed = _TrainerCollator(), set(map(_is_packed, datasets))
    if packed != {False}:
        _choose_layout(trainer, collator, is_needed=True in packed)
    trainer.data_collator = collator
    trainer.args.remove_unused_columns = False
    if isinstance(trainer.train_dataset, Mix):
        _read_in_order(trainer)
    if trainer.train_dataset is not None:
        _check_loader(trainer)


def _is_packed(dataset: Any) -> bool | None:
    """Whether a block may keep several documents apart. None if only reading all of them could tell."""
    sample = stack_items(_sample_blocks(dataset))
    if isinstance(dataset, Blocks | Mix):
        return any(map(may_share_rows, sources_of(dataset).values() if isinstance(dataset, Mix) else [dataset]))
    if "position_ids" not in sample:
        return False
    return shares_rows(sample) or getattr(dataset, "has_neighbours", None)


def _sample_blocks(dataset: Any, count: int = SAMPLE) -> Items:
    """Evenly spaced blocks, with the first and the last. Best-fit puts the shortest documents at the end."""
    if hasattr(dataset, "__len__"):
        items = [dataset[at] for at in np.linspace(0, len(dataset) - 1, min(count, len(dataset)), dtype=int).tolist()]
    else:
        items = [item for _, item in zip(range(count), dataset, strict=False)]
    if not items:
        raise UsageError("one of the trainer's datasets has no blocks; choose a smaller block size")
    if not all(isinstance(item, Mapping) and "input_ids" in item and "labels" in item for item in items):
        raise UsageError("prepare takes a trainer whose datasets hold blocks; make them with Tokens.blocks")
    return [{name: item[name] for name in COLUMNS if name in item} for item in items]


def _require_whole_batches(trainer: Any) -> None:
    if trainer.args.n_gpu > 1:
        raise UsageError(
            "with several GPUs in one process, Trainer cuts each batch up without regard to its documents' boundaries; "
            f"start it with torchrun, or {ONE_DOCUMENT_EACH}"
        )
    require_whole_rows(getattr(trainer.accelerator, "parallelism_config", None))


def _choose_layout(trainer: Any, collator: _TrainerCollator, *, is_needed: bool) -> None:
    """Tries the model. Unless the layout is known to be needed, a refusal waits for the first block that needs it.

    FSDP and DeepSpeed put the weights on their devices only as training begins, so there the trial waits too.
    """
    from transformers import TrainerCallback

    @contextmanager
    def keeping_refusal() -> Iterator[None]:
        try:
            yield
        except TokenmillError as error:
            collator.packed, collator.refusal = None, str(error)
            if is_needed:
                raise

    def try_model(*_: object, **__: object) -> None:
        with keeping_refusal(), trainer.accelerator.autocast():
            collator.packed = collate_for(trainer.model_wrapped)

    with keeping_refusal():
        _require_whole_batches(trainer)
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            collator.packed = Collator()
            callback = TrainerCallback()
            callback.on_train_begin = try_model
            trainer.add_callback(callback)
        else:
            try_model()


def _read_in_order(trainer: Any) -> None:
    if hasattr(trainer.args, "train_sampling_strategy"):
        trainer.args.train_sampling_strategy = "sequential"
    else:  # The first releases of transformers 5 have no such option.
        from torch.utils.data import SequentialSampler

        trainer._get_train_sampler = SequentialSampler


def _check_loader(trainer: Any) -> None:
    """A subclass of `Trainer` may build its loader without the collator that it was given."""
    with keeping_random_state(trainer.model):
        loader = trainer.get_train_dataloader()
        batch = next(iter(loader), None)
    if hasattr(loader, "end") and batch is not None:
        loader.end()  # Else Accelerate would take the loader to be still in use.
    wanted = trainer.data_collator(_sample_blocks(trainer.train_dataset, 1))
    if batch is not None and (batch.keys() ^ wanted.keys()) - {"seq_idx"}:  # Only some batches of a mix may need that.
        raise UsageError(
            f"the loader of {type(trainer).__name__} gives {', '.join(batch)}, not the {', '.join(wanted)} that keep "
            "the blocks' meaning; build it with the trainer's data_collator"
        )
