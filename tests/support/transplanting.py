"""Tokenizers to transplant between, and the check that a transplant is right or changes nothing."""

import copy
from functools import cache

import torch
from support.retraining import code_lines, russian_documents
from support.tiny_models import compute_logits

import tokenmill
from tokenmill.tokenizer.tokenizer import get_spec


@cache
def trained(like="llama3", size=900):
    return tokenmill.train(code_lines(), like=like, vocab_size=size, quiet=True)


@cache
def pruned(like="llama3"):
    return tokenmill.prune(code_lines()[:200], trained(like), vocab_size=500, quiet=True)


@cache
def extended(like="llama3"):
    return tokenmill.extend(russian_documents(0, 50), trained(like), add=20, quiet=True)


def reloaded(model, folder):
    model.save_pretrained(folder)
    again, problems = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    return again


def transplant_or_leave(model, old, new, **options):
    """Returns the message of a refusal, after checking that the model is as it was. Else returns None."""

    def describe():
        numbers = [(name, n) for each in model.modules() for name, n in vars(each).items() if isinstance(n, int)]
        return model.config.to_dict(), vars(getattr(model, "generation_config", None) or model.config), numbers

    tensors, settings = copy.deepcopy((model.state_dict(), describe()))
    try:
        tokenmill.transplant(model, old, new, **options)
    except tokenmill.TokenmillError as error:
        torch.testing.assert_close(model.state_dict(), tensors, rtol=0, atol=0, equal_nan=True)
        assert describe() == settings
        return str(error)
    return None


def check_transplant(model, old, new, folder, **options):
    """Like `transplant_or_leave`. A changed model must have its old logits, also when it is saved and loaded again.

    The two tokenizers must spell tokens alike. The text is of tokens that both have.
    """
    old_ids, new_ids = get_spec(old).ids, get_spec(new).ids
    shared = sorted(old_ids.keys() & new_ids.keys() - get_spec(old).added.keys(), key=old_ids.get)
    was, now = ([ids[token] for token in shared] for ids in (old_ids, new_ids))
    for parameter in model.parameters():
        if not parameter.any():  # Zeros, as in a new bias, would hide a wrong row.
            parameter.data.normal_(std=0.02)
    expected = compute_logits(model, was[-8:])[..., was]
    if refusal := transplant_or_leave(model, old, new, **options):
        return refusal
    for each in (model, reloaded(model, folder)):
        logits = compute_logits(each, now[-8:])
        assert logits.shape[-1] >= new.vocab_size
        torch.testing.assert_close(logits[..., now], expected, rtol=1e-4, atol=1e-5)
    return None
