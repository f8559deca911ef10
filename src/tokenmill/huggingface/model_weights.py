"""Finds the tensors of a `transformers` model that have a row for each token, and works out their new values.

No list of names would stay complete, and a dimension may equal the vocabulary size by chance. So the model's class is
asked: it is built without weights, once with the old configuration and once with a larger vocabulary. What grew has a
row for each token. For Mllama, with 128 more tokens:

    embed_tokens.weight   (128264, 4096) -> (128392, 4096)    axis 0, and 8 rows of its own after the vocabulary
    lm_head.weight        (128256, 4096) -> (128384, 4096)    axis 0
    norm.weight           (4096,)        -> (4096,)           stays
"""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.huggingface.model_settings import KEEP_TOKENS, Assignment, Renumbering, find_configs

_GROWTH = 128  # Of the vocabulary, to see which tensors follow.
_ROWS_AT_ONCE = 4096  # Bounds the copy that summing in a wider type needs.
_EXPERT_TABLE = "tid2eid"  # DeepSeek-V4's experts for each token. Other tables of integers may hold ids themselves.
_HASHED_TABLE = re.compile(r"hash|gram")  # In the name of an embedding that is looked up by a hash of several ids.
_MIN_HASHED_ROWS = 256  # ProphetNet's `ngram_embeddings` has a few rows, one for each step ahead.


def plan_weights(model: Any, renumbering: Renumbering) -> list[Assignment]:
    """The changes to the model's tensors, and to the numbers that its modules took from the configuration."""
    before, grown, after = _build_skeletons(model, renumbering)
    tensors, expected = _list_tensors(model), _list_tensors(before)
    axes = _find_token_axes(expected, _list_tensors(grown))
    for name in axes:
        _require_plain(model, before, name)
    _require_all_found(model, tensors, expected, axes, renumbering.rows)
    _require_same_lookups(model, after, renumbering)

    changes = list(_plan_attributes(model, before, after))
    # Tied weights are one tensor. It changes once, and in place, so they stay tied.
    for tensor, axis in {id(tensors[name]): (tensors[name], axis) for name, axis in axes.items()}.values():
        values = _refit(tensor.detach().movedim(axis, 0), renumbering).movedim(0, axis).contiguous()
        changes += [Assignment(tensor, "grad", None), Assignment(tensor, "data", values)]
    return changes


def find_layers(model: Any) -> Iterator[Any]:
    """The embeddings and the head, as far as the model and its text encoder name them."""
    import torch

    reads_text = model.config.is_encoder_decoder and model.main_input_name == "input_ids"
    for part in (model, model.get_encoder()) if reads_text else (model,):
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                if isinstance(layer := getattr(part, getter)(), torch.nn.Embedding | torch.nn.Linear):
                    yield layer


def _build_skeletons(model: Any, renumbering: Renumbering) -> list[Any]:
    """The model's class without weights: as it is, with a larger vocabulary, and as it will be loaded afterwards."""
    import torch

    configs = _, grown, after = [copy.deepcopy(model.config) for _ in range(3)]
    changes = renumbering.plan_settings(after) + [
        Assignment(config, name, value + _GROWTH)
        for config in find_configs(grown)
        for name, value in vars(config).items()
        if renumbering.is_size(name, value)
    ]
    try:
        for owner, name, value in changes:
            setattr(owner, name, value)
        for config in configs:
            config._attn_implementation = "eager"  # Others may insist on a GPU.
        with torch.device("meta"):
            return [type(model)(config) for config in configs]
    except Exception as error:  # A model's own code may raise anything.
        raise TokenmillError(
            f"{type(model).__name__} cannot be built from its configuration with the new ids, so it would not load "
            f"again ({' '.join(str(error).split())}); {KEEP_TOKENS}"
        ) from error


def _list_tensors(module: Any, *, recurse: bool = True) -> dict[str, Any]:
    options = {"recurse": recurse, "remove_duplicate": False}
    return dict([*module.named_parameters(**options), *module.named_buffers(**options)])


def _find_token_axes(before: dict[str, Any], grown: dict[str, Any]) -> dict[str, int]:
    """For each tensor that has a row for every token, the axis of those rows."""
    axes = {}
    for name, tensor in before.items():
        growth = [large - small for small, large in zip(tensor.shape, grown[name].shape, strict=True)]
        if not any(growth):
            continue
        if list(filter(None, growth)) != [_GROWTH] or not (tensor.is_floating_point() or name.endswith(_EXPERT_TABLE)):
            raise TokenmillError(
                f"the model's {name} depends on the vocabulary in a way unknown to transplant; keep its tokenizer"
            )
        axes[name] = growth.index(_GROWTH)
    return axes


def _require_plain(model: Any, skeleton: Any, name: str) -> None:
    """Fails unless the tensor `name`, and its module, are as the model's class makes them."""
    import torch

    path, _, own_name = name.rpartition(".")
    module = dict(model.named_modules(remove_duplicate=False)).get(path, torch.nn.Module())
    found, expected = (_list_tensors(each, recurse=False) for each in (module, skeleton.get_submodule(path)))
    tensor = found.get(own_name)
    if (
        tensor is None
        or found.keys() != expected.keys()
        or type(tensor) not in (torch.Tensor, torch.nn.Parameter)
        or tensor.is_meta
        or tensor.is_floating_point() != expected[own_name].is_floating_point()
    ):
        raise TokenmillError(
            f"the model's {name} is quantized, wrapped or not in memory; load the model without quantization, adapters "
            "or offloading, and transplant first"
        )
    if tensor.shape != expected[own_name].shape:
        raise TokenmillError(
            f"the model's {name} has the shape {tuple(tensor.shape)}, and its configuration says "
            f"{tuple(expected[own_name].shape)}; correct the configuration's vocab_size"
        )


def _require_all_found(
    model: Any, tensors: dict[str, Any], expected: dict[str, Any], axes: dict[str, int], rows: int
) -> None:
    """Fails if the embeddings or the head have another vocabulary, or a tensor of the old size was attached later."""
    found = {id(tensors[name]) for name in axes}
    for layer in find_layers(model):
        if id(layer.weight) not in found:
            raise TokenmillError(
                f"this model has a vocabulary of {len(layer.weight):,} ids beside that of {rows:,}, and transplant "
                "refits only one; transplant its encoder or its decoder alone"
            )
    for name, tensor in tensors.items():
        if name not in expected and id(tensor) not in found and rows in tensor.shape:
            raise TokenmillError(
                f"the model's {name} has the size of the vocabulary, but is no part of {type(model).__name__}; "
                "transplant before you add it"
            )


def _require_same_lookups(model: Any, after: Any, renumbering: Renumbering) -> None:
    """Fails if the model computes with the value of an id that changes."""
    moved, rebuilt = renumbering.ids.moved, dict(after.named_modules())
    for name, module in model.named_modules():
        own_name, pad = name.rpartition(".")[2], getattr(module, "padding_idx", None)
        new_pad = getattr(rebuilt.get(name), "padding_idx", pad)
        if "position" in own_name and pad is not None and not moved.get(pad) == new_pad == pad:  # As in RoBERTa.
            raise TokenmillError(
                f"this model numbers positions from its padding id, {pad}, which the new tokenizer does not keep; "
                f"{KEEP_TOKENS}"
            )
        is_hashed = _HASHED_TABLE.search(name) and getattr(module, "num_embeddings", 0) >= _MIN_HASHED_ROWS
        if is_hashed and any(was != now for was, now in moved.items()):
            raise TokenmillError(
                f"the model's {name} is looked up by a hash of ids, so no token may get another id; make the new "
                "tokenizer from the old one with extend"
            )


def _plan_attributes(model: Any, before: Any, after: Any) -> Iterator[Assignment]:
    """Such as `padding_idx` and `out_features`: each number that differs between the two skeletons."""
    old_modules, new_modules = (dict(each.named_modules(remove_duplicate=False)) for each in (before, after))
    for path, module in model.named_modules():
        for name, value in vars(new_modules[path]).items() if path in new_modules else ():
            is_ids = isinstance(value, list | tuple) and all(isinstance(item, int) for item in value)
            if (is_ids or isinstance(value, int | None)) and value != getattr(old_modules.get(path), name, value):
                yield Assignment(module, name, value)


def _refit(rows: Any, renumbering: Renumbering) -> Any:
    """The new rows, each the mean of its old pieces. One with none, and padding, gets the mean of all old rows.

    Such a row has an average logit. Zeros would not do: where all logits are negative, as in GPT-2, zeros would win.
    Integers have no mean, so a token takes the row of its first piece, and the others take the old rows in turn.
    """
    import torch

    known, count = rows[: renumbering.old.vocab_size], renumbering.new_rows
    exact = torch.float64 if rows.dtype == torch.float64 else torch.float32
    result = rows.new_empty(count + len(rows) - renumbering.rows, *rows.shape[1:])
    result[count:] = rows[renumbering.rows :]  # Rows of the model's own, such as CPM-Ant's prompts, stay last.
    if rows.is_floating_point():
        total = torch.stack([part.to(exact).sum(0) for part in known.split(_ROWS_AT_ONCE)]).sum(0)
        result[:count] = (total / len(known)).to(rows.dtype)
    else:
        result[:count] = known[torch.arange(count) % len(known)]
    by_length: dict[int, dict[int, list[int]]] = {}
    for index, pieces in enumerate(renumbering.ids.pieces):
        if own := [piece for piece in pieces if piece < len(known)][: None if rows.is_floating_point() else 1]:
            by_length.setdefault(len(own), {})[index] = own
    for length, group in by_length.items():
        found = known[torch.tensor(list(group.values()), device=rows.device)]
        result[list(group)] = found[:, 0] if length == 1 else found.to(exact).mean(1).to(rows.dtype)
    return result
