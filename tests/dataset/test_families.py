"""Under `prepare`, a model of each kind keeps documents apart or is refused. tools/sweep_boundaries.py tries them all.

Which of the two depends on the release of transformers, so the exact outcomes are checked only from the tested one on.
"""

import copy
from contextlib import nullcontext

import pytest
from support.stores import make_store

from tokenmill import TokenmillError, collate, collate_for, mix, prepare

pytestmark = pytest.mark.filterwarnings("ignore")

TESTED = (5, 27)
LENGTHS = [20, 1, 19, 7, 33]  # Two blocks of 40.
ROWS, FLAT, FOUR_AXES = (2, 40), (1, 80), (4, 2, 40)
KINDS = {  # The shape of the positions, or the words of the refusal.
    "llama": ROWS,
    "gpt2": ROWS,  # Learned positions, and dropout.
    "gpt_oss": ROWS,  # Experts, and a sliding window.
    "qwen2_5_vl": FOUR_AXES,
    "deepseek_v32": FLAT,
    "bloom": "see each other",  # Takes no positions.
    "bamba": "mamba",  # Only its GPU kernels heed seq_idx.
    "qwen3_5_text": "causal_conv1d",  # Linear attention.
    "roberta": "positions from 0",
}


@pytest.fixture
def documents():
    from support.leaks import make_documents

    return make_documents(LENGTHS)


@pytest.fixture
def blocks(tmp_path, documents):
    return make_store(tmp_path / "tokens", documents).blocks(40, boundaries=True)


def is_tested_release():
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= TESTED


@pytest.mark.parametrize(("family", "outcome"), KINDS.items())
def test_a_family_is_right_or_refused(tmp_path, documents, blocks, family, outcome):
    from support.leaks import PAIRS, build_model, measure_leak
    from support.tiny_models import causal_families
    from transformers import Trainer, TrainingArguments

    if not is_tested_release() and family not in [*causal_families(), "qwen2_5_vl"]:
        pytest.skip("this release of transformers lacks the family")
    model = build_model(family, num_hidden_layers=4)
    data = mix({"all": blocks})
    data = data[::-1] if data.origin(0)["index"] else data
    try:
        trainer = prepare(Trainer(model, TrainingArguments(tmp_path, **PAIRS), train_dataset=data))
    except TokenmillError as error:
        assert 'packing="document"' in str(error)
        assert not is_tested_release() or (isinstance(outcome, str) and outcome in str(error))
        batch = collate(list(blocks))
        batch = {name: batch[name] for name in ("input_ids", "position_ids", "use_cache")}  # On the rest, some raise.
        assert measure_leak(model, batch, documents) > 1e-4  # The refusal was needed.
        return
    (batch,) = trainer.get_train_dataloader()
    assert not is_tested_release() or batch["position_ids"].shape == outcome
    assert measure_leak(model, batch, documents) < 1e-4
    assert trainer.train().training_loss > 0


def test_a_kernel_that_heeds_seq_idx_is_given_it(documents, blocks, monkeypatch):
    """A stand-in for the GPU kernel of LFM2's convolution."""
    import torch
    from support.leaks import build_model, measure_leak
    from transformers.models.lfm2 import modeling_lfm2 as lfm2

    if not is_tested_release():
        pytest.skip("this release of transformers calls the kernel only on a GPU")
    plain, model = lfm2.causal_conv1d_fn, build_model("lfm2")

    def convolve(states, *weights, seq_idx=None, **options):
        if seq_idx is None:
            return plain(states, *weights, **options)
        assert seq_idx.dtype == torch.int32
        rows = [
            row[None].split(at.unique(return_counts=True)[1].tolist(), 2)
            for row, at in zip(states, seq_idx, strict=True)
        ]
        return torch.cat([torch.cat([plain(part, *weights, **options) for part in row], 2) for row in rows])

    with pytest.raises(TokenmillError, match="causal_conv1d"):
        collate_for(model)
    monkeypatch.setattr(lfm2, "causal_conv1d_fn", convolve)
    for collator in (collate, collate_for(model)):
        assert measure_leak(model, collator(list(blocks)), documents) < 1e-4


@pytest.mark.parametrize(("family", "shape"), [("llama", ROWS), ("gpt2", ROWS), ("stablelm", FLAT)])
def test_flash_attention(documents, blocks, monkeypatch, family, shape):
    """Its kernels need a GPU. So transformers' own code runs, down to stand-ins for the two kernels."""
    import torch
    from support.leaks import build_model, compute_batch_logits
    from transformers import modeling_flash_attention_utils as flash

    if not is_tested_release():
        pytest.skip("this release of transformers loads the kernels in another way")

    def attend(q, k, v, causal, softmax_scale=None):
        heads = (each.transpose(-2, -3) for each in (q, k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=causal, scale=softmax_scale)
        return attended.transpose(-2, -3).contiguous()

    def attend_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, softmax_scale=None):
        assert max_seqlen_q == max_seqlen_k == cu_seqlens_k.diff().max()
        parts = zip(*(each.split(cu_seqlens_q.diff().tolist()) for each in (q, k, v)), strict=True)
        return torch.cat([attend(*part, causal, softmax_scale) for part in parts])

    functions = (attend, attend_varlen, None, None, None), (flash._lazy_define_process_function(attend_varlen), None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *_: functions)
    model = build_model(family, num_hidden_layers=1).bfloat16()
    alone = torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents])
    model.config._attn_implementation = "flash_attention_2"
    batch = collate_for(model)(list(blocks))
    assert batch["input_ids"].shape == shape
    torch.testing.assert_close(compute_batch_logits(model, batch), alone, atol=1e-2, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_trial_leaves_no_trace(tmp_path, blocks, family):
    import torch
    from support.leaks import PAIRS, build_model
    from transformers import Trainer, TrainingArguments

    model = build_model(family, num_hidden_layers=1)
    model.register_buffer("calls", torch.zeros(()))  # As the running statistics of a router or a norm.
    model.register_forward_pre_hook(lambda module, _: module.calls.add_(1) and None)
    model.base_model.train()
    trainer = Trainer(model, TrainingArguments(tmp_path, **PAIRS), train_dataset=blocks)

    def read_state():
        modes = [module.training for module in model.modules()]
        return {"modes": modes, "random": torch.get_rng_state(), **copy.deepcopy(model.state_dict())}

    before = read_state()
    with pytest.raises(TokenmillError) if family == "bloom" else nullcontext():
        prepare(trainer)
    torch.testing.assert_close(read_state(), before, rtol=0, atol=0)
    assert all(weights.grad is None for weights in model.parameters())


def test_a_model_that_cannot_be_tried():
    import torch
    from support.leaks import build_model

    broken = build_model("llama", num_hidden_layers=1)
    broken.lm_head.weight.data.fill_(torch.nan)
    failing = build_model("llama", num_hidden_layers=1)
    failing.register_forward_pre_hook(lambda *_: 1 / 0)
    for model, match in [(broken, "not finite"), (failing, "ZeroDivisionError"), ("llama", "not a str")]:
        with pytest.raises(TokenmillError, match=match):
            collate_for(model)
