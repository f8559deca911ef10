"""Records a run's data in each checkpoint, and refuses to resume on other data.

`Trainer` resumes by skipping as many batches as it has made steps. That leads to the right place only if the data, its
order and the size of a batch are the same.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, is_later_rank
from tokenmill.dataset.mixing import Mix, parts_of
from tokenmill.dataset.recipe import (
    compare_blocks,
    compare_mixes,
    is_extension,
    join_differences,
    record_blocks,
    record_mix,
)
from tokenmill.errors import TokenmillError
from tokenmill.progress import format_count
from tokenmill.store.manifest import digest
from tokenmill.types import Json

VERSION = 1
SAMPLE = 256  # The rows that stand for a dataset that is not tokenmill's.

_START_OVER = "to start this data at its first item, give the arguments ignore_data_skip=True"


class TokenmillData(TrainerCallback):  # type: ignore[misc]
    """The record lies in `trainer_state.json` under this class's name, so no checkpoint can be without it.

    It keeps no state of its own, since `Trainer` may make it anew from a checkpoint.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        record, step = _record_run(args, given["train_dataloader"]), state.global_step
        with progress.quietly(is_later_rank()):
            if step and args.ignore_data_skip:
                progress.note(f"with ignore_data_skip, step {step + 1:,} starts the data at its first item")
                record["first_step"] = step
            elif step:
                _require_same(state.stateful_callbacks.get(type(self).__name__), record, step)
            if record["kind"] == "a Mix" and state.num_train_epochs > 1 and not args.ignore_data_skip:
                progress.note(
                    f"these arguments start the mix {state.num_train_epochs:,} times, so its items and phases repeat; "
                    "to go through it once, give them num_train_epochs=1 and no max_steps"
                )
        state.stateful_callbacks[type(self).__name__] = record


def _record_run(args: Any, loader: Any) -> Json:
    data = getattr(loader, "dataset", None)
    batch = getattr(loader, "total_batch_size", None) or args.train_batch_size * args.world_size
    record = {"version": VERSION, "first_step": 0, "batch": batch * args.gradient_accumulation_steps}
    if isinstance(data, Mix):
        return record | {"kind": "a Mix", "data": record_mix(*parts_of(data))}
    if data is None or isinstance(data, IterableDataset):
        return record | {"kind": "an iterable dataset"}
    strategy, seed = getattr(args, "train_sampling_strategy", "random"), args.data_seed
    record["order"] = strategy + f" with the seed {args.seed if seed is None else seed}" * (strategy != "sequential")
    if isinstance(data, Blocks):
        return record | {"kind": "Blocks", "data": record_blocks(data)}
    first, second = _digest_sample(data), _digest_sample(data)  # A random transform gives other rows each time.
    return record | {"kind": "a dataset", "data": {"rows": len(data), "sample": first if first == second else None}}


def _digest_sample(data: Any) -> str:
    rows = (data[at] for at in np.linspace(0, len(data) - 1, min(SAMPLE, len(data)), dtype=int).tolist())
    each = (digest(np.asarray([np.asarray(row[name]) for name in ("input_ids", "labels")], "<i8")) for row in rows)
    return digest(" ".join(each).encode())


def _require_same(old: Json | None, new: Json, step: int) -> None:
    checkpoint = f"the checkpoint of step {step:,}"
    if old is None:
        progress.note(f"{checkpoint} does not record its data, so nothing shows that this data is the same")
        return
    if old["version"] > VERSION:
        raise TokenmillError(f"{checkpoint} has a record of its data from a newer release; upgrade tokenmill")
    if old["first_step"]:
        raise TokenmillError(
            f"the run of {checkpoint} started its data at step {old['first_step']:,}, so Trainer would skip too much; "
            f"leave out the {format_count((step - old['first_step']) * old['batch'], 'item')} that it has read, as by "
            "a slice of the mix, and give the arguments ignore_data_skip=True again"
        )
    if differences := [*_compare(old, new, step)]:
        raise TokenmillError(
            f"{checkpoint} was trained on other data: {join_differences(differences)}. Resume with the data and the "
            f"arguments that it had, which Mix.save keeps through an append; or {_START_OVER}"
        )


def _compare(old: Json, new: Json, step: int) -> Iterator[str]:
    if old["batch"] != new["batch"]:
        yield f"a step took {format_count(old['batch'], 'item')} on all devices, and now takes {new['batch']:,}"
    if old["kind"] != new["kind"]:
        yield f"the data was {old['kind']}, and is now {new['kind']}"
        return
    if old.get("order") != new.get("order"):
        yield f"the order was {old['order']}, and is now {new['order']}"
    was, now = old.get("data", {}), new.get("data", {})
    if new["kind"] == "a Mix":
        before, after = len(range(*was["items"])), len(range(*now["items"]))
        if step * old["batch"] <= before < after and is_extension(was, now):
            progress.note(f"the mix has grown from {before:,} items to {after:,}, and those that it had are the same")
        else:
            yield from compare_mixes(was, now)
    elif new["kind"] == "Blocks":
        yield from compare_blocks(was, now, "the data")
    elif was.get("rows") != now.get("rows"):
        yield f"the dataset had {format_count(was['rows'], 'row')}, and now has {now['rows']:,}"
    elif was != now and was["sample"] and now["sample"]:
        yield "the dataset has other rows, or another order of them"
