"""Blocks under real PyTorch and transformers."""

# ruff: noqa: F811
import json
import os
import random
import runpy
import socket
import sys
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
from support.command import run, write_jsonl
from support.stores import make_store, numbered, tokenizer_file  # noqa: F401
from support.text import stdlib_documents

from tokenmill import TokenmillError, collate
from tokenmill.api.export import export

EXAMPLES = Path(__file__).parents[2] / "examples"

# Each run has processes of its own, forked from one that has paid for the imports. The ranks meet through a file, since
# PyTorch's TCP store would listen on every interface.
RUNS = """if True:
    import functools, json, multiprocessing, pathlib, shutil, sys
    import torch._dynamo
    from torch import distributed
    import tokenmill
    from train_distributed import train
    folder, arguments = pathlib.Path(sys.argv[1]), sys.argv[2:]

    def work(name, steps, rank, ranks):
        distributed.init_process_group = functools.partial(
            distributed.init_process_group, init_method=f"file://{folder}/{name}.met", rank=rank, world_size=ranks
        )
        run = train(folder / name, steps, *([] if name == "one" else arguments))
        seen = [(step, batch["input_ids"].tolist(), loss) for step, batch, loss in run]
        (folder / f"{name}-{rank}.json").write_text(json.dumps(seen))

    for name, steps, ranks in [("stopped", 6, 2), ("one", 15, 1), ("three", 15, 3), ("unbroken", 15, 2)]:
        if name != "stopped":
            left_out = shutil.ignore_patterns("*.pt") if name == "unbroken" else None
            shutil.copytree(folder / "stopped", folder / name, ignore=left_out)
        if name == "one":  # It resumes from the saved mix, after an append.
            grown = tokenmill.Corpus(arguments[1], arguments[2])
            tokenmill.tokenize(grown, arguments[0], folder / name / "big", append=True, quiet=True)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=work, args=(name, steps, rank, ranks)) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
            process.kill()
        assert [process.exitcode for process in processes] == [0] * ranks
"""


def test_a_run_resumes_on_any_number_of_ranks(tokenizer_file, tmp_path):
    text = "".join(stdlib_documents(50_000))
    documents = [text[at : at + 150] for at in range(0, 50_000, 150)]
    corpora = [
        write_jsonl(tmp_path / "big.jsonl", documents[30:]),
        write_jsonl(tmp_path / "small.jsonl", documents[:30]),
    ]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    paths = os.pathsep.join(filter(None, [str(EXAMPLES), os.environ.get("PYTHONPATH")]))
    env = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    said = run("-c", RUNS, tmp_path, tokenizer_file, *corpora, command=[sys.executable], env=env).stderr
    assert (said.count("tokenmill: wrote"), said.count("tokenmill: reusing")) == (2, 2 * 7 - 2)

    save_mix = runpy.run_path(str(EXAMPLES / "train_distributed.py"))["save_mix"]
    with pytest.raises(TokenmillError, match="the sources were 'big', 'small', and are now 'small', 'big'"):
        save_mix(tmp_path / "three", tokenizer_file, *corpora[::-1])

    def steps_of(name):
        """The number, the global batch and the loss of each."""
        ranks = [json.loads(path.read_text()) for path in sorted(tmp_path.glob(f"{name}-*.json"))]
        for step in zip(*ranks, strict=True):
            numbers, batches, losses = zip(*step, strict=True)
            yield numbers[0], [row for rows in zip(*batches, strict=True) for row in rows], mean(losses)

    unbroken = list(steps_of("unbroken"))
    assert [(number, len(batch)) for number, batch, _ in unbroken] == [(number, 12) for number in range(15)]
    assert unbroken[-1][2] < unbroken[0][2] - 0.5
    for name in ("one", "three"):
        resumed = [*steps_of("stopped"), *steps_of(name)]
        assert [step[:2] for step in resumed] == [step[:2] for step in unbroken]
        assert [step[2] for step in resumed] == pytest.approx([step[2] for step in unbroken], abs=1e-3)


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
    from support.leaks import QUIET
    from transformers import Trainer, TrainingArguments

    rng = random.Random(0)
    documents = [list(range(1, rng.randrange(3, 40))) for _ in range(120)]
    blocks = make_store(tmp_path / "tokens", documents).blocks(16, packing="best-fit", boundaries=True)
    arguments = TrainingArguments(tmp_path / "run", num_train_epochs=1, learning_rate=0.02, logging_steps=1, **QUIET)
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


def two_blocks(path, first):
    """The second block starts with `first`, and ends with padding."""
    return make_store(path, [[3, 4, 5], [6, 7, 8, 9, 3], first, [4, 5, 6, 4]]).blocks(8, last="pad", boundaries=True)


def test_a_batch(tmp_path):
    items = list(two_blocks(tmp_path, [1, 2]))
    batch = collate(items)
    assert {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()} == {
        "input_ids": [[3, 4, 5, 6, 7, 8, 9, 3], [1, 2, 4, 5, 6, 4, 0, 0]],
        "labels": [[-100, 4, 5, -100, 7, 8, 9, 3], [-100, 2, -100, 5, 6, 4, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 3, 4], [0, 1, 0, 1, 2, 3, 0, 1]],
        "seq_idx": [[0, 0, 0, 1, 1, 1, 1, 1], [2, 2, 3, 3, 3, 3, 4, 4]],
        **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], [0, 3, 8, 10, 14, 16]),  # noqa: RUF024
        **dict.fromkeys(["max_length_q", "max_length_k"], 5),
        "use_cache": False,
    }
    assert [item["labels"].tolist() for item in items] == batch["labels"].tolist()


def test_collate_without_boundaries_and_with_unlike_items(tmp_path):
    tokens = make_store(tmp_path, numbered([3, 5]))
    assert collate(list(tokens.blocks(4)))["labels"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    for others in (tokens.blocks(2), tokens.blocks(4, boundaries=True)):
        with pytest.raises(TokenmillError, match="blocks of one size"):
            collate([tokens.blocks(4)[0], others[0]])
    for no_blocks in (tokens.blocks(4)[0], [tokens[0]], [{"input_ids": [1, 2]}]):
        with pytest.raises(TokenmillError, match="each with input_ids and labels"):
            collate(no_blocks)


def test_collate_keeps_the_documents_of_an_arrow_export_apart(tmp_path):
    from datasets import load_from_disk

    tokens = make_store(tmp_path / "tokens", numbered([3, 2, 6, 1, 1]))
    export([str(tmp_path / "tokens")], str(tmp_path / "out"), to="arrow", block_size=5, last="pad")
    rows, wanted = load_from_disk(tmp_path / "out"), collate(list(tokens.blocks(5, last="pad", boundaries=True)))
    for batch in (collate(list(rows)), collate(list(rows.with_format("torch")))):
        assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 4], [0, 0, 0, 0, 1]]
        assert batch.keys() == wanted.keys()
        assert all(np.array_equal(batch[name], wanted[name]) for name in wanted)


def test_flash_attention_gets_what_transformers_would_give_it(tmp_path):
    import torch
    from transformers import DataCollatorWithFlattening

    batch = collate(list(two_blocks(tmp_path, [1, 2])))
    sequences = [{"input_ids": ids} for ids in batch["input_ids"].flatten().split([3, 5, 2, 4, 2])]
    theirs = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(sequences)
    torch.testing.assert_close(batch["seq_idx"].view(1, -1), theirs["seq_idx"])
    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"):
        assert type(batch[name]) is type(theirs[name])
        torch.testing.assert_close(batch[name], theirs[name])
