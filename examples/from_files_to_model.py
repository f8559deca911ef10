"""From raw files to a tiny model: python examples/from_files_to_model.py RAW TOKENIZER RUN [STEPS]

write_raw_files.py makes RAW. Run this again with more STEPS, and it resumes. Without STEPS, it needs no PyTorch.
"""

import sys
from pathlib import Path

import tokenmill

raw, tokenizer, run, steps = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), sys.argv[4:]
if not (run / "mix/mix.json").exists():
    sources, blocks = {}, {}
    for name in ("prose", "code"):
        tokens = tokenmill.tokenize(raw / name, tokenizer, run / name, keep=["module", "meta.lines"])
        sources[name] = tokens.where("meta.lines >= 3 and n_tokens < 4096")
    for name, unique in tokenmill.dedup(sources, near=0.8).items():
        clean = tokenmill.decontaminate(unique, against=raw / "evals", column="question")
        kept, held_out = clean.split(0.05, by="module")
        held_out.save(run / f"{name}-held-out", overwrite=True)
        blocks[name] = kept.blocks(128, packing="best-fit", boundaries=True)
    phases = [(0, {"prose": 1, "code": 3}), ("80K", {"prose": 3, "code": 1})]
    tokenmill.mix(blocks, tokens="100K", weights=phases, max_epochs={"prose": 4}).save(run / "mix")
data = tokenmill.Mix.load(run / "mix")  # The same items at every start, even if the stores have grown.
print(data.summary)

if steps:
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=data.summary["vocab_size"], **sizes))
    schedule = {"max_steps": int(steps[0]), "learning_rate": 0.01, "lr_scheduler_type": "constant", "logging_steps": 1}
    arguments = TrainingArguments(run, **schedule, report_to="none", dataloader_pin_memory=False)
    trainer = tokenmill.prepare(Trainer(model, arguments, train_dataset=data))
    trainer.train(resume_from_checkpoint=any(run.glob("checkpoint-*")))
