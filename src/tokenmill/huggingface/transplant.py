"""Refits a `transformers` model from one tokenizer to another."""

import math
import tempfile
from pathlib import Path
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.huggingface.model_settings import KEEP_TOKENS, Renumbering
from tokenmill.huggingface.model_weights import find_layers, plan_weights
from tokenmill.tokenizer.check import PROBES
from tokenmill.tokenizer.folder import MODEL_CONFIG
from tokenmill.tokenizer.tokenizer import Tokenizer, get_spec

MAX_PADDING = 128  # Models pad their embeddings to a multiple of at most this.
MAX_PADDING_SHARE = 1 / 16  # Large ones add spare rows too: Phi-2 has 905 of them among 51,200.
_DECOMPOSED = "cafe\u0301 \ufb01n"  # Shows a Unicode normalizer.


def transplant(model: Any, old: Any, new: Any, *, auto_tokenizer: bool = True) -> None:
    """Refits a `transformers` model, in place, from the tokenizer `old` to `new`.

    A token of both keeps its rows in the embeddings and the head. A new one starts at the mean of its old pieces, and
    the model needs training before it does well with those. The ids in the model's configurations are renumbered.

    A model that would come out wrong is refused before anything changes. So is one beside which `AutoTokenizer` would
    not give the ids of `new`, unless `auto_tokenizer=False` says that you load the tokenizer in another way.
    """
    model = _unwrap(model)
    old, new = Tokenizer.load(old), Tokenizer.load(new)
    rows = _count_rows(model, old)
    multiple = math.gcd(rows, MAX_PADDING) if rows > old.vocab_size else 1
    renumbering = Renumbering(old, new, rows, math.ceil(new.vocab_size / multiple) * multiple)
    settings = renumbering.plan_settings(model)
    if auto_tokenizer:
        _require_auto_tokenizer(model.config, new)
    weights = plan_weights(model, renumbering)

    for owner, name, value in (*weights, *settings):  # Up to here, the model was only read.
        setattr(owner, name, value)

    if (spare := rows - old.vocab_size) > 0:
        progress.note(f"dropped {progress.format_count(spare, 'row')} of padding, past the ids of `old`")
    if renumbering.shortened:
        names = ", ".join(sorted(renumbering.shortened))
        progress.note(f"the model's {names} named tokens that are gone, and those were taken out")
    if fresh := new.vocab_size - len({now for was, now in renumbering.ids.moved.items() if was < rows}):
        progress.note(f"the model has {progress.format_count(fresh, 'new token')}; train it before you use it")


def _unwrap(model: Any) -> Any:
    """The `transformers` model itself, also from inside a wrapper such as that of `torch.compile`."""
    from transformers import PreTrainedModel

    modules = list(model.modules()) if hasattr(model, "modules") else []
    if any(type(module).__module__.partition(".")[0] == "peft" for module in modules):
        raise TokenmillError(
            "the model has adapters, and saving it may write only those, without the new rows; transplant before you "
            "add them, or call merge_and_unload() first"
        )
    for module in modules:
        if isinstance(module, PreTrainedModel):
            return module
    raise UsageError(f"transplant takes a transformers model first, not {type(model).__name__}")


def _count_rows(model: Any, old: Tokenizer) -> int:
    """The model's vocabulary size, which must fit `old`. Added tokens may lie past it, like Gemma 3's image token."""
    rows = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    if not isinstance(rows, int):
        raise TokenmillError(f"the configuration of {type(model).__name__} has no vocab_size; give its text model")
    mismatch = (
        f"the model has rows for {rows:,} ids, and the old tokenizer has {old.vocab_size:,}; give the tokenizer that "
        "the model has now as `old`"
    )
    readable = max([rows, *(len(layer.weight) for layer in find_layers(model))])  # Mllama reads more than it writes.
    added = get_spec(old).added
    if any(index >= readable and token not in added for token, index in get_spec(old).ids.items()):
        raise TokenmillError(mismatch)
    if rows - old.vocab_size > max(MAX_PADDING, rows * MAX_PADDING_SHARE):
        raise TokenmillError(
            f"{mismatch}, or if the other rows are unused, call model.resize_token_embeddings({old.vocab_size}) first"
        )
    return rows


def _require_auto_tokenizer(config: Any, new: Tokenizer) -> None:
    """Loads `new` as it will be saved, beside the model's configuration, and compares the ids.

    For some model types, such as qwen2, `AutoTokenizer` takes only the vocabulary, and splits text in its own way.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as folder:
        try:
            new.save(folder)
        except TokenmillError:  # Then the model's folder cannot hold it either.
            return
        config.to_json_file(Path(folder, MODEL_CONFIG))
        try:
            loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # A model's own class may raise anything on a vocabulary of another kind.
            fault: str | None = f"fail ({error})"
        else:
            fault = None if type(loaded) is PreTrainedTokenizerFast else _find_difference(loaded, new)
    if fault:
        raise TokenmillError(
            f"beside a {config.model_type} model, AutoTokenizer ignores the saved pipeline, and would {fault}; "
            f"{KEEP_TOKENS}, or pass auto_tokenizer=False and always load it with "
            "PreTrainedTokenizerFast.from_pretrained"
        )


def _find_difference(loaded: Any, new: Tokenizer) -> str | None:
    """How a tokenizer of `transformers` differs from `new`, on a few sentences and on the text of each token."""
    reference = get_spec(new).in_library()
    texts = [*PROBES, _DECOMPOSED, *reference.decode_batch([[index] for index in range(new.vocab_size)])]
    expected = reference.encode_batch(texts, add_special_tokens=False)
    for text, own, ids in zip(texts, expected, loaded(texts, add_special_tokens=False).input_ids, strict=True):
        if own.ids != ids:
            return f"give other ids for {text!r}"
    extra = loaded.get_vocab().keys() - get_spec(new).ids.keys()
    return f"add the token {min(extra)!r}" if extra else None
