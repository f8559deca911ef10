"""Finds the layout of a batch that keeps documents apart in a model, by trying the model.

Whether a model heeds boundaries depends on its family, its attention, its kernels and the release of `transformers`, so
no list of models would stay true.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill.dataset.batches import MROPE_AXES, Capacity, Collator, Items, TensorBatch
from tokenmill.dataset.guards import ONE_DOCUMENT_EACH, find_parallelism, require_whole_rows
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.types import Int64s

# Rows come before one flat row, whose attention mask is larger by the number of rows.
LAYOUTS = [
    Collator(flat, position_axes, varlen)
    for varlen in (True, False)
    for position_axes in (1, MROPE_AXES)
    for flat in (False, True)
]
ROWS = ((5, 11), (3, 5, 8))  # The lengths of the documents in a trial batch. The two of 5 tokens trade places.
SWAPPED = np.r_[0:5, 19:24]  # Where those two lie, with the rows end to end.
NOISE_MARGIN = 4
ROUNDING = 1e-6  # A relative change of the logits that float32 alone can cause.
MAX_STATISTIC = 1 << 20  # A larger buffer is a table or a quantized weight, which a forward pass does not change.


def collate_for(model: Any) -> Callable[[Items], TensorBatch]:
    """The collator under which no document of a block sees another in `model`: give it to a `DataLoader`.

    It runs the model on tiny batches, so call it once the model is on its device and has the attention that it will be
    trained with. The weights, the mode and the random state stay as they were.

    Raises:
        TokenmillError: If no layout keeps the documents apart.
    """
    inner = _find_transformer(model)
    require_whole_rows(find_parallelism())
    text = inner.config.get_text_config()
    # Ids from the middle of the vocabulary, since reserved tokens at its ends may all have one embedding.
    ids = np.linspace(text.vocab_size // 4, text.vocab_size // 2, sum(map(sum, ROWS)), dtype=np.int64)
    faults = []
    with _training_briefly(model):
        for collator in LAYOUTS:
            try:
                fault = _find_fault(model, collator, ids)
            except Exception as error:  # A model refuses a layout in whichever way it likes.
                fault = f"fails with {type(error).__name__} ({' '.join(str(error).split())})"
            if not fault:
                return replace(collator, capacity=find_capacity(model))
            faults.append(fault)
    raise TokenmillError(
        f"no layout of a batch keeps packed documents apart in this {type(inner).__name__}: in the usual one, "
        f"it {faults[0]}; {ONE_DOCUMENT_EACH}"
    )


def find_capacity(model: Any) -> Capacity:
    """Only a table of positions beside the tokens' limits the length: RoPE goes on, and images have their own."""
    import torch

    try:
        inner = _find_transformer(model)
        tokens = inner.get_input_embeddings()
    except (UsageError, AttributeError, NotImplementedError):  # A model of the user's own need not name its embeddings.
        return Capacity()
    is_learned = any(
        isinstance(sibling, torch.nn.Embedding) and (name == "wpe" or "position" in name)
        for parent in inner.modules()
        if tokens in parent.children()
        for name, sibling in parent.named_children()
    )
    positions = getattr(inner.config.get_text_config(), "max_position_embeddings", None) if is_learned else None
    return Capacity(getattr(tokens, "num_embeddings", None), positions)


def _find_transformer(model: Any) -> Any:
    """The `transformers` model itself, inside any wrappers such as `DistributedDataParallel`."""
    for module in model.modules() if hasattr(model, "modules") else ():
        if hasattr(getattr(module, "config", None), "get_text_config"):
            return module
    raise UsageError(f"collate_for takes a transformers model, not a {type(model).__name__}")


def _find_fault(model: Any, collator: Collator, ids: Int64s) -> str | None:
    """What the model does wrong in a layout. When two documents trade places, the others' logits must stay the same.

    Trading changes what precedes a document, but not the batch's tokens. So each expert of a mixture gets as many as
    before, and rounds as before. Kernels that add in no fixed order still vary, which a repeated batch measures.
    """
    traded = ids.copy()
    traded[SWAPPED] = np.roll(ids[SWAPPED], len(SWAPPED) // 2)
    first, again, second = (_compute_logits(model, collator(_make_items(each, ROWS))) for each in (ids, ids, traded))
    others = np.delete(np.arange(len(ids)), SWAPPED)
    noise = max(NOISE_MARGIN * (first - again).abs().mean(), ROUNDING * first.std())
    change = (first - second).abs()
    if not change[SWAPPED].mean() > noise:
        return "gives logits that are not finite, or do not depend on its input"
    if change[others].mean() > noise:
        return "lets the documents of a block see each other"
    alone = collator(_make_items(ids[: sum(ROWS[0])], [[sum(ROWS[0])]]))
    given = _compute_logits(model, alone)
    del alone["position_ids"]
    if (given - _compute_logits(model, alone)).abs().mean() > noise:
        return "does not count positions from 0, as packed blocks do"  # RoBERTa starts after its padding token's id.
    return None


def _make_items(ids: Int64s, rows: Sequence[Sequence[int]]) -> Items:
    pairs = zip(ids.reshape(len(rows), -1), rows, strict=True)
    return [{"input_ids": row, "labels": row, "seq_lengths": lengths} for row, lengths in pairs]


def _compute_logits(model: Any, batch: TensorBatch) -> Any:
    """A row for each token. Each call starts from the same random state, and so drops out the same units."""
    import torch

    inputs = batch.to(next(model.parameters()).device)
    del inputs["labels"]  # With labels, a fused loss gives no logits.
    with torch.no_grad(), keeping_random_state(model):
        return model(**inputs)[0].flatten(0, 1).float()


def keeping_random_state(model: Any) -> Any:
    """A context that restores the generators of the processor and of the model's devices."""
    import torch

    devices = list({each.device for each in model.parameters() if each.device.type not in ("cpu", "meta")})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu")


@contextmanager
def _training_briefly(model: Any) -> Iterator[None]:
    """Training mode, in which some layers use other kernels. Each module's mode and running statistics come back."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module, _ in modes
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= MAX_STATISTIC
    ]
    model.train()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for module, name, buffer, values in buffers:
            buffer.data.copy_(values)
            setattr(module, name, buffer)
