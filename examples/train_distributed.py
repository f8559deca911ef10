"""Trains a tiny causal model on blocks, with PyTorch's DistributedDataParallel.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_distributed.py CORPUS TOKENIZER TOKENS

Every rank calls `tokenize`: one builds the store in the folder TOKENS while the others wait for it.
"""

import sys

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

import tokenmill

BLOCK_SIZE = 64
BATCH_SIZE = 8
WIDTH = 32


class TinyModel(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(BLOCK_SIZE, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, input_ids, labels):
        causal = nn.Transformer.generate_square_subsequent_mask(BLOCK_SIZE)
        logits = self.head(self.layer(self.tokens(input_ids) + self.positions.weight, causal, is_causal=True))
        # Labels come unshifted, and cross-entropy leaves out the -100 of padding.
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def train(corpus, tokenizer, out):
    """Yields each batch of one epoch, with its loss."""
    tokens = tokenmill.tokenize(corpus, tokenizer, out)
    blocks = tokens.blocks(BLOCK_SIZE, packing="best-fit")

    distributed.init_process_group("gloo")  # After tokenizing, which may take longer than a process group waits.
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(TinyModel(tokens.summary["vocab_size"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    sampler = DistributedSampler(blocks, drop_last=True)  # Otherwise it evens the ranks out by repeating blocks.
    for batch in DataLoader(blocks, BATCH_SIZE, sampler=sampler, num_workers=2):
        loss = model(**batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield batch, loss.item()
    distributed.destroy_process_group()


if __name__ == "__main__":
    for step, (_, loss) in enumerate(train(*sys.argv[1:])):
        if step % 10 == 0:
            print(f"rank {distributed.get_rank()}, step {step}: loss {loss:.2f}")
