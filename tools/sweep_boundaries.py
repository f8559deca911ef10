"""Checks that under `tokenmill.prepare` every causal family of `transformers` keeps documents apart, or is refused.

    python tools/sweep_boundaries.py [FAMILY...]

Each model is tiny and random. After `prepare`, its weights are shaken, as training moves them: a leak must not hide
behind a gate that starts at zero. Then a batch from the trainer's loader must give the logits of each document alone,
and changing the first document must change no other. The exit status is 1 if any family leaks.
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

import tokenmill

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.leaks import PAIRS, build_model, compute_batch_logits, make_documents, measure_leak
from support.stores import make_store
from support.tiny_models import CannotBuild, causal_families

LENGTHS = [70, 1, 50, 39, 17, 133, 10]  # Two blocks, far longer than those that `prepare` tries.
MAX_GAP, MAX_CHANGE = 1e-3, 1e-4  # Relative to the spread of the logits. Deep models round by a tenth of that.


def judge(family, documents, data, folder):
    """A verdict and its grounds."""
    try:
        model = build_model(family)
    except CannotBuild as error:
        return "unbuilt", str(error)
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **PAIRS), train_dataset=data)
    try:
        tokenmill.prepare(trainer)
    except tokenmill.TokenmillError as error:
        return "refused", str(error)
    for weights in model.parameters():
        if weights.is_floating_point():
            weights.data += 0.02 * torch.randn_like(weights)
    (batch,) = trainer.get_train_dataloader()
    gap, before = measure_leak(model, batch, documents), compute_batch_logits(model, batch)
    batch["input_ids"][0, : LENGTHS[0]] = torch.tensor(make_documents(LENGTHS, seed=1)[0])
    change = (compute_batch_logits(model, batch) - before)[LENGTHS[0] :].abs().max() / before.std()
    verdict = "right" if gap < MAX_GAP and change < MAX_CHANGE else "LEAKS"
    return verdict, f"gap {gap:.0e} change {change:.0e} {trainer.data_collator.packed}"


def main(families):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    verdicts, documents = Counter(), make_documents(LENGTHS)
    with tempfile.TemporaryDirectory() as folder:
        data = tokenmill.mix({"all": make_store(Path(folder, "tokens"), documents).blocks(160, boundaries=True)})
        if data.origin(0)["index"]:
            data = data[::-1]
        for family in families or [*causal_families(), "qwen2_5_vl"]:
            verdict, grounds = judge(family, documents, data, folder)
            verdicts[verdict] += 1
            print(f"{family:28} {verdict:8} {grounds[:200]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(verdicts)}")
    return bool(verdicts["LEAKS"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
