"""The rows on exports."""

from collections.abc import Iterator
from pathlib import Path

import tokenmill
from benchmarks.harness import Bench, Result, row
from tokenmill.execution.resources import parse_size
from tokenmill.progress import format_size

MICROSECONDS = 2
BEST_FIT = ("--block-size", 8192, "--packing", "best-fit")
REORDERED = (
    ("--to", "megatron", "--seed", 0),
    ("--to", "olmo", "--seed", 0),
    ("--to", "arrow", "--seed", 0),
    ("--to", "arrow", *BEST_FIT),
    ("--to", "arrow", *BEST_FIT, "--seed", 0),
    ("--to", "megatron-bridge", *BEST_FIT, "--seed", 0),
)
HUGE_BLOCK, BUDGET = 8_388_608, "400M"


def _store(bench: Bench, corpus: Path, *flags: object) -> Path:
    return bench.tokenmill("tokenize", corpus, "--tokenizer", bench.inputs.tokenizer("GPT-2"), *flags).out


@row
def export_reordered(bench: Bench) -> Iterator[Result]:
    """The documents are short, so that the cost of each is not that of its bytes. The time is the whole process's."""
    store = _store(bench, bench.inputs.one_line_documents(10), "--documents", "line")
    lengths = tokenmill.Tokens.open(store).lengths
    for flags in REORDERED:
        run = bench.tokenmill("export", store, *flags, keep=False)
        each = run.seconds / len(lengths) * 1e6
        job = f"export {len(lengths):,} documents of {lengths.mean():.0f} tokens, `{' '.join(map(str, flags))}`"
        yield Result(job, f"{each:.2f} µs for each", f"under {MICROSECONDS} µs", each < MICROSECONDS, run)


@row
def export_huge_blocks(bench: Bench) -> Iterator[Result]:
    flags = ("--to", "arrow", "--block-size", HUGE_BLOCK, "--last", "pad", "--memory", BUDGET)
    run = bench.tokenmill("export", _store(bench, bench.inputs.head("code", 125)), *flags, keep=False)
    job = f"export code to Arrow in blocks of {HUGE_BLOCK:,}, `--memory {BUDGET}`"
    yield Result(job, format_size(run.peak), f"under {BUDGET}", run.peak < parse_size(BUDGET), run)
