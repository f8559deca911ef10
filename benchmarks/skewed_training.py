"""The rows on training under a small budget. Each run has a work folder of its own, and so counts afresh."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.harness import Bench, Result, row
from benchmarks.inputs import MB, Inputs
from benchmarks.peers import documents_of
from benchmarks.skewed_budgets import follow_refusals

LANGUAGES = 200
AFRESH = ("--work-dir", "work")


def _deal_out(corpus: Path, folder: Path) -> None:
    folder.mkdir()
    for number in range(LANGUAGES):
        with corpus.open("rb") as lines:
            (folder / f"{number:03}.jsonl").write_bytes(b"".join(islice(lines, number, None, LANGUAGES)))


def _plain_sentences(inputs: Inputs, path: Path) -> None:
    """The words of prose without its numbers and punctuation, so that the pattern of superwords never splits."""
    texts = (re.findall("[A-Za-z]+", text) for text in documents_of(inputs.whole("prose")))
    path.write_text("".join(f"{' '.join(words)}. " for words in texts if words)[: inputs.number(80 * MB)])


@row
def memory_parity(bench: Bench) -> Iterator[Result]:
    sources = sorted(bench.inputs._made("languages", partial(_deal_out, bench.inputs.whole("multi"))).iterdir())
    options = "--parity", ",".join(["1"] * LANGUAGES), "--vocab-size", bench.inputs.vocabulary(32_000), *AFRESH
    return follow_refusals(bench, f"`--parity` with {LANGUAGES} sources", "train", *sources, *options)


@row
def memory_superwords(bench: Bench) -> Iterator[Result]:
    options = "--like", "o200k", "--superwords", 0.2, "--vocab-size", bench.inputs.vocabulary(64_000), *AFRESH
    yield from follow_refusals(bench, "`--superwords`, prose", "train", bench.inputs.whole("prose"), *options)
    plain = bench.inputs._made("sentences.txt", partial(_plain_sentences, bench.inputs))
    yield from follow_refusals(bench, "`--superwords`, 80 MB of plain sentences in one file", "train", plain, *options)


@row
def memory_ranking(bench: Bench) -> Iterator[Result]:
    """With no `--max-words`, even a number for each word would pass the budget. Only the refusal is measured."""
    options = "--like", "gpt2", "--split", "pipeline", *AFRESH
    yield next(follow_refusals(bench, "train on 20 million words", "train", bench.inputs.distinct_words(20), *options))


@row
def memory_old_vocabulary(bench: Bench) -> Iterator[Result]:
    corpus, old, bpe = bench.inputs.whole("multi"), *map(bench.inputs.tokenizer, ("XLM-R", "Llama 3"))
    jobs = {
        "prune XLM-R to 240,000": ("prune", corpus, "--tokenizer", old, "--vocab-size", 240_000),
        "prune XLM-R to 32,000": ("prune", corpus, "--tokenizer", old, "--vocab-size", 32_000),
        "extend XLM-R by 2,000": ("extend", corpus, "--tokenizer", old, "--add", 2000),
        "prune Llama 3 to 120,000": ("prune", corpus, "--tokenizer", bpe, "--vocab-size", 120_000),
        "extend Llama 3 by 2,000": ("extend", corpus, "--tokenizer", bpe, "--add", 2000),
        "train like XLM-R": ("train", corpus, "--like", old, "--vocab-size", bench.inputs.vocabulary(32_000)),
    }
    for job, arguments in jobs.items():
        yield from follow_refusals(bench, job, *arguments, *AFRESH)
