"""Refits a `transformers` model from one tokenizer to another."""

import math
from collections.abc import Iterator
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.tokenizer.correspondence import Correspondence, correspondence
from tokenmill.tokenizer.tokenizer import Tokenizer, definition_of

MAX_PADDING = 128  # Models pad their embeddings to a multiple of at most this.
_ROWS_AT_ONCE = 4096  # Bounds the copy that summing in a wider type needs.
_EMBEDDING_NAMES = ("embed_tokens", "embed_tokens_per_layer", "shared")  # Of an encoder or decoder that has its own.
_ID_SUFFIXES = ("_token_id", "_token_ids", "_token_index", "suppress_tokens")
_ID_SEQUENCES = ("bad_words_ids",)
_ID_TABLES = ("lang_to_id", "task_to_id")


def transplant(model: Any, old: Any, new: Any) -> None:
    """Refits a `transformers` model, in place, from the tokenizer `old` to `new`.

    A token of both keeps its rows in the embeddings and the head. A new one starts at the mean of its old pieces, and
    the model needs training before it does well with those. The ids in the model's configurations are renumbered.
    """
    if not hasattr(model, "get_input_embeddings") or not hasattr(model, "config"):
        raise UsageError(f"transplant takes a transformers model first, not {type(model).__name__}")
    import torch

    old, new = Tokenizer.load(old), Tokenizer.load(new)
    ids, rows = correspondence(definition_of(old), definition_of(new)), _checked_rows(model, old.vocab_size)
    _require_same_positions(model, ids)
    multiple = math.gcd(rows, MAX_PADDING) if rows > old.vocab_size else 1
    new_rows = math.ceil(new.vocab_size / multiple) * multiple
    with torch.no_grad():
        # Tied weights are one tensor. It changes once, and in place, so they stay tied.
        tensors = {id(tensor): (tensor, axis) for tensor, axis in _by_token(model)}.values()
        refitted = [_refit(tensor.movedim(axis, 0), ids.pieces, old.vocab_size, new_rows) for tensor, axis in tensors]
        for (tensor, axis), values in zip(tensors, refitted, strict=True):
            tensor.grad, tensor.data = None, values.movedim(0, axis).contiguous()
    for layer in _layers(model):
        setattr(layer, "num_embeddings" if hasattr(layer, "num_embeddings") else "out_features", new_rows)
    _renumber_settings(model, ids, rows, new_rows)
    if rows > old.vocab_size:  # Real padding can be a thousand rows, so a wrong `old` cannot be told from it.
        progress.note(
            f"the model had rows for {rows:,} ids and `old` has {old.vocab_size:,}, so the rest were dropped as "
            "padding; if `old` was not the model's tokenizer, load the model again and give the one that is"
        )
    if fresh := new.vocab_size - len(set(ids.moved.values())):
        progress.note(f"{fresh:,} of the {new.vocab_size:,} tokens are new to the model; train it before you use it")


def _checked_rows(model: Any, old_size: int) -> int:
    import torch

    if getattr(model.config, "share_encoder_decoder_embeddings", True) is False:
        raise TokenmillError("this model's encoder and decoder have a vocabulary each, and transplant refits only one")
    for layer in _layers(model):
        plain = isinstance(layer, torch.nn.Embedding | torch.nn.Linear) and layer.weight.is_floating_point()
        if not plain or layer.weight.is_meta:
            raise TokenmillError(
                f"the model's {type(layer).__name__} is quantized, wrapped or not in memory; load the model without "
                "quantization, adapters or offloading, and transplant first"
            )
        if len(layer.weight) < old_size:
            raise TokenmillError(
                f"the model has rows for {len(layer.weight):,} ids, and the old tokenizer has {old_size:,}; give the "
                "tokenizer that the model has now as `old`"
            )
    return len(model.get_input_embeddings().weight)


def _require_same_positions(model: Any, ids: Correspondence) -> None:
    """RoBERTa and its kin number positions from the padding token's id on."""
    for name, module in model.named_modules():
        pad = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and pad is not None and ids.moved.get(pad) != pad:
            raise TokenmillError(
                f"this model numbers positions from its padding id, {pad}, which the new tokenizer does not keep; "
                "make that tokenizer from the old one, with prune, extend or train --like"
            )


def _layers(model: Any) -> list[Any]:
    """The embeddings and the head."""
    named = [module for name, module in model.named_modules() if name.rpartition(".")[2] in _EMBEDDING_NAMES]
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    return [layer for layer in layers if layer is not None] + [at for at in named if hasattr(at, "num_embeddings")]


def _by_token(model: Any) -> Iterator[tuple[Any, int]]:
    """Each tensor that has an entry for every id, with the axis of the ids."""
    yield from ((layer.weight, 0) for layer in _layers(model))
    head = model.get_output_embeddings()
    for module in model.modules():
        holds_head = head is not None and (module is head or head in module.children())  # BERT has a bias in both.
        if holds_head and getattr(getattr(module, "bias", None), "shape", None) == head.weight.shape[:1]:
            yield module.bias, 0
        if hasattr(module, "final_logits_bias"):  # BART and its kin.
            yield module.final_logits_bias, 1


def _refit(rows: Any, pieces: list[list[int]], old_size: int, count: int) -> Any:
    """`count` rows, each the mean of its `pieces`. One with none, and padding, gets the mean of all old rows.

    Such a row has an average logit. Zeros would not do: where all logits are negative, as in GPT-2, zeros would win.
    """
    import torch

    exact = torch.float64 if rows.dtype == torch.float64 else torch.float32
    mean = torch.stack([part.to(exact).sum(0) for part in rows[:old_size].split(_ROWS_AT_ONCE)]).sum(0) / old_size
    result = mean.to(rows.dtype).expand(count, *rows.shape[1:]).clone()
    by_length: dict[int, list[int]] = {}
    for index, own in enumerate(pieces):
        by_length.setdefault(len(own), []).append(index)
    by_length.pop(0, None)
    for length, indices in by_length.items():
        found = rows[torch.tensor([pieces[index] for index in indices], device=rows.device)]
        result[indices] = found[:, 0] if length == 1 else found.to(exact).mean(1).to(rows.dtype)
    return result


def _renumber_settings(model: Any, ids: Correspondence, rows: int, new_rows: int) -> None:
    lost: set[str] = set()

    def renumbered(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: ids.moved[index] for key, index in value.items() if renumbered(name, index) is not None}
        if isinstance(value, list | tuple):
            items = [renumbered(name, item) for item in value]
            kept = [new for old, new in zip(value, items, strict=True) if new is not None and _size(new) == _size(old)]
            return kept or None
        if not isinstance(value, int) or value < 0:
            return value
        if value not in ids.moved:
            lost.add(name)
        return ids.moved.get(value)

    configs = [model.config, model.config.get_text_config(), getattr(model, "generation_config", None)]
    for config in {id(config): config for config in configs if config is not None}.values():
        for name, value in list(vars(config).items()):
            if value is not None and (role := name.removesuffix("_token_id")) in ids.successors:
                setattr(config, name, ids.successors[role])
            elif value is not None and (name.endswith(_ID_SUFFIXES) or name in (*_ID_SEQUENCES, *_ID_TABLES)):
                setattr(config, name, renumbered(name, value))
            elif name.startswith(("vocab_size", "decoder_vocab_size")) and value == rows:
                setattr(config, name, new_rows)
    layers = _layers(model)
    for module in model.modules():
        if vars(module).get("vocab_size") == rows:
            module.vocab_size = new_rows
        if vars(module).get("padding_idx") is not None and (module in layers or not hasattr(module, "weight")):
            module.padding_idx = ids.moved.get(module.padding_idx)
    if lost:
        progress.note(f"the model's {', '.join(sorted(lost))} named tokens that are gone, and those were taken out")


def _size(value: Any) -> int:
    """A sequence of ids that has lost one would mean something else, so it goes as a whole."""
    return len(value) if isinstance(value, list | tuple) else 1
