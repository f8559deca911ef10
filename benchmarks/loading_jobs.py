"""The jobs of loading.py. Usage: python -m benchmarks.loading_jobs JOB ARGUMENT..."""

import json
import math
import os
import runpy
import shutil
import sys
from functools import partial
from pathlib import Path
from timeit import timeit
from types import SimpleNamespace

import numpy as np

import tokenmill

TURNS = 5
BATCH = 8
READS, FIM_READS = 800, 200


def _weights(sources: int) -> list[float]:
    return [1 / (1 + number) for number in range(sources)]


def mix(folder: str, items: str, block_size: str) -> dict:
    sources = {
        path.name: tokenmill.Tokens.open(path).blocks(int(block_size), last="pad") for path in Path(folder).iterdir()
    }
    weights = dict(zip(sources, _weights(len(sources)), strict=True))
    make = partial(tokenmill.mix, sources, weights=weights, length=int(items), max_epochs=math.inf)
    return {"seconds": timeit(lambda: make()[-1], number=1)}


def blend(sources: str, items: str) -> dict:
    """The call that `BlendedDataset` makes to build its indexes."""
    from megatron.core.datasets.helpers import build_blending_indices

    weights, size = np.array(_weights(int(sources))), int(items)
    arguments = np.zeros(size, np.int16), np.zeros(size, np.int64), weights / weights.sum(), len(weights), size, False
    return {"seconds": timeit(partial(build_blending_indices, *arguments), number=1)}


def _megatron(prefix: str, block_size: int, classes: tuple | None = None, **options: object) -> object:
    """With no attention mask, which is its fastest setting. `classes` are another dataset and its configuration."""
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    dataset, configuration = classes or (GPTDataset, GPTDatasetConfig)
    options.setdefault("tokenizer", SimpleNamespace(eod=50256, vocab_size=50257, unique_identifiers={}))
    off = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"], False)
    config = configuration(0, block_size, ([prefix], None), split="1,0,0", path_to_cache="cache", **off, **options)
    stored = IndexedDataset(prefix)
    return dataset(stored, prefix, np.arange(len(stored), dtype=np.int32), None, Split.train, config)


def read(store: str, prefix: str, block_size: str) -> dict:
    """Blocks a second, in batches as a `DataLoader` fetches them. The readers take turns, with the files in memory."""
    blocks = tokenmill.Tokens.open(store).blocks(int(block_size))
    table = blocks.to_datasets().shuffle(seed=0, keep_in_memory=True)
    readers = {
        "tokenmill": tokenmill.mix({"all": blocks}),
        "megatron-core": _megatron(prefix, int(block_size)),
        "datasets in its default format": table,
        **{f"datasets in {form} format": table.with_format(form) for form in ("torch", "numpy")},
    }
    return _read_by_turns(readers, int(block_size))


def read_fim(store: str, prefix: str, block_size: str, source: str) -> dict:
    """As `read`. `source` is the file of `GPTFIMDataset`.

    It gets the `tokenizers` library directly, without Megatron's wrapper of transformers, which would slow it down.
    """
    from tokenizers import Tokenizer

    peer, tokens = runpy.run_path(source), tokenmill.Tokens.open(store)
    blocks, library = tokens.blocks(int(block_size), fim=0.5), Tokenizer.from_file(f"{store}/tokenizer/tokenizer.json")

    class Dataset(peer["GPTFIMDataset"]):
        def _query_document_sample_shuffle_indices(self, index: int) -> tuple:
            return super()._query_document_sample_shuffle_indices(index)[:2]  # The older base class takes two.

    methods = SimpleNamespace(
        tokens_to_ids=lambda names: list(map(library.token_to_id, names)),
        ids_to_text=lambda ids, **_: library.decode(ids.tolist()),
        text_to_ids=lambda text: library.encode(text, add_special_tokens=False).ids,
    )
    eod = tokens.summary["eos"][0]
    tokenizer = SimpleNamespace(eod=eod, vocab_size=library.get_vocab_size(), unique_identifiers={}, _tokenizer=methods)
    names = [*blocks.summary["fim_tokens"], *[library.id_to_token(eod)] * 2]
    markers = dict(zip(("prefix", "suffix", "middle", "pad", "eod"), names, strict=True))
    options = {"tokenizer": tokenizer, "fim_rate": 0.5, "fim_spm_rate": 0.5, "fim_extra_tokens": markers}
    theirs = _megatron(prefix, int(block_size), (Dataset, peer["GPTFIMDatasetConfig"]), **options)
    readers = {"tokenmill": tokenmill.mix({"all": blocks}), "megatron-core": theirs}
    return _read_by_turns(readers, int(block_size), FIM_READS, fresh=True)


def _read_by_turns(readers: dict, block_size: int, reads: int = READS, *, fresh: bool = False) -> dict:
    """If `fresh`, each turn reads other blocks, so that no cache of words has seen them."""
    reads = min(reads, *(len(data) // (TURNS if fresh else 1) for data in readers.values())) // BATCH * BATCH

    def fetch_all(data: object, start: int) -> None:
        for first in range(start, start + reads, BATCH):
            indices = list(range(first, first + BATCH))
            batch = data.__getitems__(indices) if hasattr(data, "__getitems__") else [data[at] for at in indices]
            assert len(batch[-1]["labels"]) == block_size

    starts = [turn * reads * fresh for turn in range(TURNS)]
    turns = [{who: timeit(partial(fetch_all, data, at), number=1) for who, data in readers.items()} for at in starts]
    return {who: reads / min(turn[who] for turn in turns) for who in readers}


def read_view(store: str, block_size: str, packing: str) -> dict:
    """Blocks a second from a store, and from a view of every other document, as in `read`."""
    tokens = tokenmill.Tokens.open(store)
    sources = {"store": tokens, "view": tokens[::2]}
    readers = {
        who: tokenmill.mix({"all": each.blocks(int(block_size), packing=packing)}) for who, each in sources.items()
    }
    return _read_by_turns(readers, int(block_size))


def append(folder: str, new: str, crumb: str, tokenizer: str) -> dict:
    """The best seconds of each. Start-up is the same call on one short document."""
    files = [*sorted(set(Path(folder).iterdir()) - {Path(new)}), Path(new)]
    tokenize = partial(tokenmill.tokenize, tokenizer=tokenizer, quiet=True)
    tokenize(files[:-1], out="old")
    calls = {
        "start-up": partial(tokenize, crumb),
        "append": partial(tokenize, files, append=True),
        "full": partial(tokenize, files),
    }
    best = dict.fromkeys(calls, math.inf)
    for _ in range(TURNS):
        for name, call in calls.items():
            shutil.rmtree(name, ignore_errors=True)
            if name == "append":
                shutil.copytree("old", name, copy_function=os.link)
            os.sync()
            best[name] = min(best[name], timeit(partial(call, out=name), number=1))
    grown, fresh = map(tokenmill.Tokens.open, ("append", "full"))
    same = np.array_equal(grown.lengths, fresh.lengths) and np.array_equal(grown[-1], fresh[-1])
    for name in (*calls, "old"):
        shutil.rmtree(name)
    return best | {"same": same}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
