"""A library tokenizer that leaves special tokens as text exactly as tokenmill does, to take character spans from."""

from dataclasses import replace
from typing import Any

from tokenmill.spec.models import BYTE_TOKENS, Bpe, Model, Unigram
from tokenmill.spec.spec import Spec

_NEVER_IN_TEXT = "\U0010ffff\ufffe" * 4  # Two code points that Unicode reserves for a program's own use.


def library_keeping_specials(spec: Spec) -> Any:
    """Only its spans are right, not its ids.

    The library's own switch stops it from cutting a special token out. But its model may then find the same token in
    its vocabulary, as T5's finds `</s>`. So the model's copy gets another name.
    """
    tokenizer = replace(spec, model=_without(spec.model, set(spec.specials))).in_library()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _without(model: Model, hidden: set[str]) -> Model:
    if model.byte_fallback:
        hidden = hidden - set(BYTE_TOKENS)
    elif isinstance(model, Bpe) and not model.unk_token:  # Nothing else could stand for such a character.
        hidden = {token for token in hidden if len(token) > 1}

    def renamed(token: Any) -> Any:
        return _NEVER_IN_TEXT + token if token in hidden else token

    if isinstance(model, Unigram):
        return replace(model, vocab=[(renamed(piece), score) for piece, score in model.vocab])
    changes = {"vocab": {renamed(token): index for token, index in model.vocab.items()}}
    changes["unk_token"] = renamed(model.unk_token)
    if isinstance(model, Bpe):
        join = model.affixes.join
        model = replace(model, merges=[pair for pair in model.merges if hidden.isdisjoint([*pair, join(*pair)])])
    return type(model)(**vars(model) | changes)
