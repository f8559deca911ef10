"""Trains a tiny Llama on conversations, with the loss on the assistant's turns alone.

    python examples/train_on_conversations.py RUN [CORPUS [TOKENIZER]]

The folder RUN gets the token store. Without a CORPUS, the conversations are made-up sums.
"""

import sys
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

import tokenmill

SUMS = [
    {"messages": [{"role": "user", "content": f"What is {a} + {b}?"}, {"role": "assistant", "content": f"{a + b}."}]}
    for a in range(20)
    for b in range(20)
]


def trainer_for(run, corpus=SUMS, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct", steps=30):
    tokens = tokenmill.tokenize(corpus, tokenizer, Path(run, "tokens"), chat=True)
    blocks = tokens.blocks(128)  # Whole conversations, with labels of -100 outside the targets.
    set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=tokens.summary["vocab_size"], **sizes))
    schedule = {"max_steps": steps, "per_device_train_batch_size": 2, "learning_rate": 0.02, "logging_steps": 5}
    arguments = TrainingArguments(run, **schedule, save_strategy="no", report_to="none", dataloader_pin_memory=False)
    return tokenmill.prepare(Trainer(model, arguments, train_dataset=blocks))


if __name__ == "__main__":
    trainer_for(*sys.argv[1:]).train()
