"""Runs `transplant` on a tiny random model of every causal family of the installed `transformers`.

Each must give a model that saves, loads and has its old logits, or be refused before anything changes.
"""

import argparse
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
import transformers
from support.tiny_models import CannotBuild, causal_families, compute_logits, tiny_model
from support.transplanting import check_transplant, extended, pruned, reloaded, trained

from tokenmill import progress

# Retraining moves the special tokens too. Its tokenizer has no padding token, and is as large as the old one.
NEW_TOKENIZERS = {
    "pruned": lambda: pruned("deepseek"),
    "extended": lambda: extended("deepseek"),
    "retrained": lambda: trained("qwen2"),
}


def try_family(family: str, how: str, auto_class: type) -> tuple[str, str]:
    """The outcome, and its reason."""
    old = trained("deepseek")
    try:
        model = tiny_model(family, old.vocab_size, auto_class=auto_class)
    except CannotBuild as error:
        return "not built", str(error)
    with tempfile.TemporaryDirectory() as folder, progress.quietly(True):
        try:
            refusal = check_transplant(model, old, NEW_TOKENIZERS[how](), folder)
        except Exception as error:
            if not survives_saving(tiny_model(family, old.vocab_size, auto_class=auto_class)):
                return "broken without transplant", repr(error)
            return "WRONG", repr(error)
    return ("refused", refusal) if refusal else ("right", "")


def survives_saving(model: torch.nn.Module) -> bool:
    ids = [5, 6, 7, 8]
    with tempfile.TemporaryDirectory() as folder:
        try:
            return torch.allclose(compute_logits(model, ids), compute_logits(reloaded(model, folder), ids), atol=1e-5)
        except Exception:
            return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="model types, such as llama (default: all causal ones)")
    parser.add_argument("--new", nargs="+", choices=NEW_TOKENIZERS, default=list(NEW_TOKENIZERS))
    parser.add_argument("--auto-class", default="AutoModelForCausalLM", help="such as AutoModelForSeq2SeqLM")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    wrong = 0
    for how in arguments.new:
        outcomes: Counter[str] = Counter()
        for family in arguments.families or causal_families():
            outcome, reason = try_family(family, how, getattr(transformers, arguments.auto_class))
            outcomes[outcome] += 1
            if reason:
                print(f"{family}, {how}: {outcome}: {reason[:240]}", flush=True)
        print(f"{how}: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}", flush=True)
        wrong += outcomes["WRONG"]
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
