"""The rows on views. Each step is a whole `tokenmill select`, which also saves its view."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Failure, Result, Run, row

MILLIONS = 50
BUDGET = "--memory", "1G"
BLOCK_SIZE = 8192


def _tokenize(bench: Bench, corpus: Path, *flags: str) -> Run:
    return bench.tokenmill("tokenize", corpus, "--tokenizer", bench.inputs.tokenizer("GPT-2"), *flags)


def _tokenize_lines(bench: Bench) -> Run:
    return _tokenize(bench, bench.inputs.scored_lines(MILLIONS), "--keep", "score", *BUDGET)


@row
def views_select(bench: Bench) -> Iterator[Result]:
    tokenizing = _tokenize_lines(bench)
    whole = json.loads(tokenizing.printed())
    steps = {  # The flags, and the share of the documents that they must leave.
        "where": (["--where", "score >= 2 and n_tokens > 1"], 0.6),
        "sample": (["--tokens", whole["tokens"] // 2], 0.5),
        "shuffle": (["--shuffle"], 1),
    }
    for name, (flags, expected) in steps.items():
        run = bench.tokenmill("select", tokenizing.out, *flags, *BUDGET, keep=False)
        chosen, share = json.loads(run.printed())["documents"], run.seconds / tokenizing.seconds
        if abs(chosen / whole["documents"] - expected) > 0.02:
            raise Failure(f"{name} chose {chosen:,} of {whole['documents']:,} documents")
        job, notes = f"{name} on {whole['documents']:,} one-line documents", [f"tokenizing: {tokenizing.cost()}"]
        met = share < 0.1 and run.peak < 1 << 30
        yield Result(job, f"{share:.1%} of tokenizing", "under 10%, under 1G", met, run, notes=notes)


@row
def views_blocks(bench: Bench) -> Iterator[Result]:
    stores = {"code": _tokenize(bench, bench.inputs.head("code", 125)), "one-line documents": _tokenize_lines(bench)}
    for name, store in stores.items():
        for packing in ("concat", "best-fit"):
            command = sys.executable, "-m", "benchmarks.loading_jobs", "read_view", store.out, BLOCK_SIZE, packing
            rates = json.loads(bench.run_once("tokenmill", *command).printed())
            job, ratio = (
                f"read shuffled blocks of every other document, {name}, {packing}",
                rates["view"] / rates["store"],
            )
            notes = [f"{rates['view']:,.0f} against the store's {rates['store']:,.0f} blocks/s"]
            yield Result(job, f"{ratio:.2f}×", "0.5×", ratio >= 0.5, notes=notes)
