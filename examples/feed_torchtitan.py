"""Feeds torchtitan from token stores, with their masks and boundaries. Nothing is exported.

    STORES=web-tokens:chat-tokens torchrun --nproc-per-node 8 -m torchtitan.train --module feed_torchtitan --config run

This file must be on PYTHONPATH. torchtitan keeps documents apart by their positions, under its `flex` and `varlen`
attention. For a model of your own, take the `dataloader` from `run` below.
"""

import os
from dataclasses import dataclass

import numpy as np

import tokenmill


def join_blocks(blocks):
    """One flat microbatch. Its labels are shifted, as torchtitan does not shift them.

    Each document's first label is -100, so after the shift no token predicts the next document.
    """
    ids, labels, positions = (
        np.concatenate([block[name] for block in blocks]) for name in ("input_ids", "labels", "position_ids")
    )
    return {"input_ids": ids, "labels": np.roll(labels, -1), "positions": positions}


@dataclass(frozen=True)
class StoresConfig:
    """A torchtitan `DatasetConfig`. The ranks take the mix's items in turn, so that its order holds for the run."""

    paths: tuple[str, ...]

    def build(self, *, context, dataset_iteration_policy):
        import grain.python as grain
        from torchtitan.components.data.dataset import TextSequence

        policy, size = dataset_iteration_policy, context.max_context_length
        sources = {
            path: tokenmill.Tokens.open(path).blocks(size, packing="best-fit", boundaries=True) for path in self.paths
        }
        data = grain.MapDataset.source(tokenmill.mix(sources, seed=policy.seed))
        data = (data.repeat() if policy.repeat else data)[policy.dp_rank :: policy.dp_world_size]
        return data.batch(context.num_tokens_per_batch // size, batch_fn=lambda some: TextSequence(**join_blocks(some)))


def run():
    """torchtitan's smallest Llama, which has room for 2,048 ids."""
    from torchtitan.components.data import GrainDataLoader
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    config.dataloader = GrainDataLoader.Config(dataset=StoresConfig(tuple(os.environ["STORES"].split(os.pathsep))))
    return config
