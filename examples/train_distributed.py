"""Trains a tiny Llama on a mix of corpora, with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py RUN STEPS [TOKENIZER CORPUS...]

The folder RUN gets a token store for each corpus, the saved mix and a checkpoint. Run it again with more STEPS, on any
number of processes that divides the global batch, and it goes on with the very batches that an unbroken run would have
seen. Corpora that give another mix are refused. Without any, it reads the saved mix, even after an append to a store.
"""

import sys
from pathlib import Path

import torch
from torch import distributed
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import tokenmill

BLOCK_SIZE = 64
GLOBAL_BATCH = 12


def save_mix(run, tokenizer, *corpora):
    sources = {}
    for corpus in map(Path, corpora):
        tokens = tokenmill.tokenize(corpus, tokenizer, Path(run, corpus.stem))  # One rank builds it; the others wait.
        kept, _held_out = tokens.split(0.01)
        sources[corpus.stem] = kept.blocks(BLOCK_SIZE, packing="best-fit", boundaries=True)
    data = tokenmill.mix(sources, weights=dict.fromkeys(sources, 1), max_epochs=4)
    return data.save(Path(run, "mix"))  # If another mix is there, the error names the difference.


def train(run, steps, *inputs):
    """Yields each step's number, this rank's batch and its loss."""
    data = save_mix(run, *inputs) if inputs else tokenmill.Mix.load(Path(run, "mix"))
    if len(data) < int(steps) * GLOBAL_BATCH:
        sys.exit(f"the mix lasts for only {len(data) // GLOBAL_BATCH} steps")

    distributed.init_process_group("gloo")  # After tokenizing, which may take longer than a process group waits.
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if GLOBAL_BATCH % ranks:
        sys.exit(f"{ranks} processes cannot share a batch of {GLOBAL_BATCH}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=data.summary["vocab_size"], **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    checkpoint, step = Path(run, "checkpoint.pt"), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]  # Beside the saved mix, this is all the state that the data has.

    collate = tokenmill.collate_for(model)  # Tries the model, so that no document can see its neighbour.
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    mine = data[step * GLOBAL_BATCH : int(steps) * GLOBAL_BATCH][rank::ranks]
    for batch in DataLoader(mine, GLOBAL_BATCH // ranks, collate_fn=collate, num_workers=1):
        # The loss is a mean over the global batch's targets, so that it does not depend on the number of ranks.
        targets = (batch["labels"] != -100).sum()
        distributed.all_reduce(targets)
        loss = parallel(**batch, num_items_in_batch=targets / ranks).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield step, batch, loss.item()
        step += 1
    if rank == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, checkpoint)
    distributed.destroy_process_group()


if __name__ == "__main__":
    for step, _, loss in train(*sys.argv[1:]):
        if step % 10 == 0:
            print(f"rank {distributed.get_rank()}, step {step}: loss {loss:.2f}")
