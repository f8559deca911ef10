"""tokenmill's jobs that the command cannot run. Usage: python -m benchmarks.library_jobs JOB ARGUMENT..."""

import time
from dataclasses import replace
from timeit import timeit
from types import SimpleNamespace

import tokenmill
from benchmarks.peers import OUT, batches_of, run_job


def retrain(corpus: str, base: str, size: str) -> None:
    """Prints the time of the call alone."""
    from transformers import PreTrainedTokenizerFast

    old = PreTrainedTokenizerFast.from_pretrained(base)
    started = time.perf_counter()
    new = tokenmill.train_new_from_iterator(old, batches_of(corpus), int(size))
    print(time.perf_counter() - started)
    new.save_pretrained(OUT)


def blocks(dataset: str, tokenizer: str, block_size: str) -> None:
    import datasets

    tokens = tokenmill.tokenize(datasets.load_from_disk(dataset), tokenizer, OUT, column="content", parse_special=True)
    made = tokens.blocks(int(block_size))
    print(len(made), made[len(made) - 1]["input_ids"][-1])


def plan(store: str, documents: str, block_size: str) -> None:
    """Prints the seconds to plan and save best-fit blocks for lengths drawn from a store's, and to argsort them."""
    import numpy as np

    from tokenmill.dataset.plan import WINDOW, _write
    from tokenmill.dataset.tokens import reader_of

    reader = reader_of(tokenmill.Tokens.open(store))
    lengths = np.random.default_rng(0).choice(next(reader.lengths(reader.documents)), int(documents))
    drawn = SimpleNamespace(
        documents=len(lengths),
        lengths=lambda run: (lengths[at : at + run].copy() for at in range(0, len(lengths), run)),
    )
    with (OUT / "plan").open("wb") as file:
        planning = timeit(lambda: _write(file, drawn, int(block_size), "best-fit", WINDOW), number=1)
    print(planning, timeit(lengths.argsort, number=1))


def timed(job: str, tokenizer: str, corpus: str, address: str = "") -> None:
    """Counts or tokenizes on a cluster, or else on two threads. Prints the time of the call alone."""
    options, count, tokenize = {"threads": 2}, tokenmill.count, tokenmill.tokenize
    if address:
        from distributed import Client

        options = {"cluster": Client(address)}
    started = time.perf_counter()
    if job == "count":
        count(corpus, like="gpt2", output="out.parquet", **options)
    else:
        tokenize(corpus, tokenizer, OUT, **options)
    print(time.perf_counter() - started)


def count(corpus: str, interval: str) -> None:
    """Counts with the first checkpoint after so many seconds. Prints how many there were."""
    from unittest import mock

    from tokenmill.counts.job import WorkFolder
    from tokenmill.execution.resources import Resources

    resources = replace(Resources.of(), checkpoint_seconds=float(interval))
    with mock.patch.object(WorkFolder, "checkpoint", autospec=True, side_effect=WorkFolder.checkpoint) as watched:
        tokenmill.count(corpus, like="gpt2", output="out.parquet", work_dir="work", memory=resources)
    print(watched.call_count)


if __name__ == "__main__":
    run_job(globals())
