"""Blocks under real PyTorch and transformers."""

# ruff: noqa: F811
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path
from statistics import mean

import pytest
from support.command import write_jsonl
from support.stores import make_store, numbered, tokenizer_file  # noqa: F401
from support.text import stdlib_documents

from tokenmill import Tokens

EXAMPLES = Path(__file__).parents[2] / "examples"

# The ranks meet through a file, since PyTorch's TCP store would listen on every interface.
RANK = """if True:
    import functools, json, sys
    from torch import distributed
    from train_distributed import train
    rank, meeting, record, *arguments = sys.argv[1:]
    distributed.init_process_group = functools.partial(
        distributed.init_process_group, init_method=f"file://{meeting}", rank=int(rank), world_size=2
    )
    steps = [(batch["input_ids"].tolist(), loss) for batch, loss in train(*arguments)]
    with open(record, "w") as file:
        json.dump(steps, file)
"""


def test_two_ranks_tokenize_once_and_share_an_epoch(tokenizer_file, tmp_path):
    text = "".join(stdlib_documents(50_000))
    corpus = write_jsonl(tmp_path / "corpus.jsonl", [text[at : at + 500] for at in range(0, len(text), 500)])
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(EXAMPLES)}
    records, arguments = [tmp_path / "0.json", tmp_path / "1.json"], [corpus, tokenizer_file, tmp_path / "tokens"]
    commands = [[sys.executable, "-c", RANK, path.stem, tmp_path / "meeting", path, *arguments] for path in records]
    ranks = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for command in commands]
    try:
        said = "".join(rank.communicate(timeout=300)[1] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0], said
    assert (said.count("tokenmill: wrote"), said.count("tokenmill: reusing")) == (1, 1)

    first, second = (json.loads(path.read_text()) for path in records)
    assert len(first) == len(second) > 10
    unseen = [item["input_ids"].tolist() for item in Tokens.open(tmp_path / "tokens").blocks(64, packing="best-fit")]
    left_over = len(unseen) % 2
    for batch, _ in first + second:
        for block in batch:
            unseen.remove(block)
    assert len(unseen) == left_over
    for steps in (first, second):
        assert mean(loss for _, loss in steps[-3:]) < steps[0][1] - 0.5


def test_spawned_loader_workers(tmp_path):
    from torch.utils.data import DataLoader

    blocks = make_store(tmp_path, numbered([9, 3, 2, 1] * 5)).blocks(4, packing="best-fit", boundaries=True)
    (batch,) = DataLoader(blocks, len(blocks), num_workers=1, multiprocessing_context="spawn")
    assert {name: rows.tolist() for name, rows in batch.items()} == {
        name: [item[name].tolist() for item in blocks] for name in blocks[0]
    }


def tiny_model(family):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, intermediate_size=32, bos_token_id=0, eos_token_id=0)
    config.use_cache = False
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.filterwarnings("ignore")
def test_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    rng = random.Random(0)
    documents = [list(range(1, rng.randrange(3, 40))) for _ in range(120)]
    blocks = make_store(tmp_path / "tokens", documents).blocks(16, packing="best-fit", boundaries=True)
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = TrainingArguments(tmp_path / "run", num_train_epochs=1, learning_rate=0.02, logging_steps=1, **quiet)
    trainer = Trainer(tiny_model("gpt2"), arguments, train_dataset=blocks)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == -(-len(blocks) // 8)
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("boundaries", [True, False])
def test_boundaries_keep_a_document_from_its_neighbour(tmp_path, family, boundaries):
    import torch
    from torch.utils.data import default_collate

    model, logits = tiny_model(family).eval(), []
    for first in ([1, 2, 3], [7, 8, 9]):
        blocks = make_store(tmp_path, [first, [4, 5, 6, 4]]).blocks(8, last="pad", boundaries=boundaries)
        logits.append(model(**default_collate([blocks[0]])).logits[0, 3:7])
    assert torch.equal(*logits) == boundaries
