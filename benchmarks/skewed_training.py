"""The rows on training under a small budget. Each run has a work folder of its own, and so counts afresh."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.harness import Bench, Result, row
from benchmarks.skewed_budgets import follow_refusals

LANGUAGES = 200
AFRESH = ("--work-dir", "work")


def _deal_out(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    for number in range(LANGUAGES):
        with corpus.open("rb") as lines:
            (folder / f"{number:03}.jsonl").write_bytes(b"".join(islice(lines, number, None, LANGUAGES)))


@row
def memory_parity(bench: Bench) -> Iterator[Result]:
    sources = sorted(bench.inputs._made("languages", partial(_deal_out, bench.inputs.whole("multi"))).iterdir())
    options = "--parity", ",".join(["1"] * LANGUAGES), "--vocab-size", bench.inputs.vocabulary(32_000), *AFRESH
    return follow_refusals(bench, f"`--parity` with {LANGUAGES} sources", "train", *sources, *options)


@row
def memory_superwords(bench: Bench) -> Iterator[Result]:
    options = "--like", "o200k", "--superwords", 0.2, "--vocab-size", bench.inputs.vocabulary(64_000), *AFRESH
    return follow_refusals(bench, "`--superwords`, prose", "train", bench.inputs.whole("prose"), *options)


@row
def memory_old_vocabulary(bench: Bench) -> Iterator[Result]:
    corpus, old = bench.inputs.whole("multi"), bench.inputs.tokenizer("XLM-R")
    jobs = {
        "prune XLM-R to 240,000": ("prune", corpus, "--tokenizer", old, "--vocab-size", 240_000),
        "prune XLM-R to 32,000": ("prune", corpus, "--tokenizer", old, "--vocab-size", 32_000),
        "extend XLM-R by 2,000": ("extend", corpus, "--tokenizer", old, "--add", 2000),
        "train like XLM-R": ("train", corpus, "--like", old, "--vocab-size", bench.inputs.vocabulary(32_000)),
    }
    for job, arguments in jobs.items():
        yield from follow_refusals(bench, job, *arguments, *AFRESH)
