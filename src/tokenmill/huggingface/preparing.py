"""Sets up a `Trainer` or an `SFTTrainer` to read blocks as they are meant."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from tokenmill.dataset.batches import Capacity, Collator, Items, pad_items, shares_rows, stack_items, to_tensors
from tokenmill.dataset.blocks import Blocks, may_share_rows, packing_of
from tokenmill.dataset.guards import ONE_DOCUMENT_EACH, require_whole_rows
from tokenmill.dataset.mixing import Mix, sources_of
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.huggingface.layouts import collate_for, find_capacity, keeping_random_state
from tokenmill.store.vocabulary import tokenizer_of

SAMPLE = 64  # The blocks that are read to tell whether an export is packed. The collator checks all the others.
COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths")
# The libraries' collators that only stack, pad or join rows. Nothing is lost when one of them is replaced.
PLAIN_COLLATORS = {
    "default_collate",
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorWithFlattening",
    "DataCollatorForSeq2Seq",
    "DataCollatorForLanguageModeling",
}

Trainer = TypeVar("Trainer")


def prepare(trainer: Trainer) -> Trainer:
    """Makes a `Trainer` or `SFTTrainer` keep its data's boundaries, loss mask and order, and returns it.

    It replaces the collator with the one that is right for the model, as `collate_for` finds it. It keeps the columns
    that hold the boundaries, and reads a `Mix` in order. Then it checks a batch from the trainer's own loader. The
    weights, the mode and the random state stay as they were. Each checkpoint records what the data was, and resuming on
    other data is an error that names the difference.

    Raises:
        TokenmillError: If the model, or the way that it is spread over devices, cannot keep packed documents apart;
            or if the trainer has a collator of your own, whose work would be lost.
    """
    _set_up(trainer)
    return trainer


class _TrainerCollator:
    """Lays out packed blocks as `packed` does. Blocks without boundaries, or of one document each, suit any model."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.packed: Any = None
        self.refusal = (  # For a packed block, while there is no layout for one.
            "these blocks hold several documents each, but the model has not been tried on such blocks; "
            "set the trainer's datasets, and then call tokenmill.prepare(trainer)"
        )

    def __call__(self, items: Items) -> dict[str, Any]:
        items = pad_items([{name: item[name] for name in COLUMNS if name in item} for item in items])
        if self.packed and "position_ids" in items[0]:
            return dict(self.packed(items))
        arrays = stack_items(items)
        if shares_rows(arrays):
            raise UsageError(self.refusal)
        arrays.pop("position_ids", None)
        self.capacity.check(arrays)
        # Padding comes last, where no target sees it. TRL counts tokens by the mask.
        return dict(to_tensors({"attention_mask": np.ones_like(arrays["input_ids"]), **arrays}))


def _set_up(trainer: Any) -> None:
    if not hasattr(trainer, "get_train_dataloader"):
        raise UsageError(f"prepare takes a Trainer, not a {type(trainer).__name__}; for a model, use collate_for")
    evaluated = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, Mapping) else [trainer.eval_dataset]
    datasets = [dataset for dataset in (trainer.train_dataset, *evaluated) if dataset is not None]
    if not datasets:
        raise UsageError("the trainer has no data; give it a train_dataset before you call prepare")
    packed = set(map(_is_packed, datasets))
    _require_plain_collator(trainer.data_collator)
    for dataset in datasets:
        _require_same_tokenizer(dataset, trainer.processing_class)
    collator = _TrainerCollator(find_capacity(trainer.model))
    if packed != {False}:
        _choose_layout(trainer, collator, is_needed=True in packed)
    trainer.data_collator = collator
    trainer.args.remove_unused_columns = False
    if isinstance(trainer.train_dataset, Mix):
        _read_in_order(trainer)
    if trainer.train_dataset is not None:
        _check_loader(trainer)
    _record_data(trainer)


def _require_plain_collator(collator: Any) -> None:
    kind = collator if hasattr(collator, "__name__") else type(collator)
    library = str(getattr(kind, "__module__", "")).partition(".")[0]
    if getattr(collator, "mlm", False):
        raise UsageError(
            "prepare is for predicting the next token, and would replace a collator that masks tokens; give that "
            "mlm=False, or for a masked language model, use blocks without boundaries and leave prepare out"
        )
    is_plain = library in ("torch", "transformers", "trl") and kind.__name__ in PLAIN_COLLATORS
    if not (is_plain or library == "tokenmill" or collator is None):
        raise UsageError(
            f"prepare would replace the collator {kind.__name__}, and what that does to a batch would be lost; make "
            "the trainer without it, and to change batches, wrap trainer.data_collator after prepare"
        )


def _require_same_tokenizer(dataset: Any, theirs: Any) -> None:
    """Most ids of a block must mean the same to the trainer's tokenizer. A few reserved ones may be renamed."""
    if not (isinstance(dataset, Blocks | Mix) and hasattr(theirs, "decode")):
        return
    blocks = next(iter(sources_of(dataset).values())) if isinstance(dataset, Mix) else dataset
    reader = packing_of(blocks).reader
    try:
        ours = tokenizer_of(reader.stores[0])
    except TokenmillError:  # There is nothing to compare with.
        return
    ids = np.unique(dataset[0]["input_ids"]).tolist()
    texts = [(index, ours.decode([index]), theirs.decode([index])) for index in ids]
    unlike = [(index, own, other) for index, own, other in texts if own.strip() != other.strip()]
    if 2 * len(unlike) > len(ids):
        index, own, other = unlike[-1]
        raise UsageError(
            f"{reader.name} was made with another tokenizer than the trainer's: id {index:,} is {own!r} there, and "
            f"{other!r} here; tokenize with the model's own, or after transplant, give the trainer the new one"
        )


def _is_packed(dataset: Any) -> bool | None:
    """Whether a block may keep several documents apart. None if only reading all of them could tell."""
    sample = [stack_items([item]) for item in _sample_blocks(dataset)]
    if isinstance(dataset, Blocks | Mix):
        return any(map(may_share_rows, sources_of(dataset).values() if isinstance(dataset, Mix) else [dataset]))
    if "position_ids" not in sample[0]:
        return False
    return any(map(shares_rows, sample)) or getattr(dataset, "has_neighbours", None)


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
    # Rows of several lengths are no blocks. In a dataset from elsewhere, another column may be a mask or an image.
    if len({len(item["labels"]) for item in items}) > 1 and (others := items[0].keys() - COLUMNS):
        raise UsageError(
            f"prepare would leave out the dataset's {', '.join(sorted(others))}; remove what the model does not need, "
            "or make blocks with Tokens.blocks"
        )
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

    # By default, Accelerate cuts an iterable dataset's batches along each tensor's first axis, `cu_seq_lens_q` too.
    trainer.accelerator.dataloader_config.dispatch_batches = False
    with keeping_refusal():
        _require_whole_batches(trainer)
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            collator.packed = Collator(capacity=collator.capacity)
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


def _record_data(trainer: Any) -> None:
    from tokenmill.huggingface.resuming import TokenmillData

    trainer.remove_callback(TokenmillData)  # Of an earlier call.
    trainer.add_callback(TokenmillData)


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
