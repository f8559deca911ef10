"""The rows on skewed input: a job must stay inside `--memory`, or refuse before it passes it."""

import random
import sys
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

import orjson

from benchmarks.harness import Bench, Failure, Result, row
from benchmarks.inputs import MB, Inputs
from tokenmill.execution.resources import parse_size

SEEDS = range(24)
# Runs that no pipeline can cut, marks that a normalizer must take together, and characters that NFKC makes 11 and 4
# times as long.
RUNS = ("a", "ACGT", " ", "\n", "\r", "7", "中", "\u0301", "\ufdfa", "\u3316", "😀", "a b ")
ANY_TEXT = "--no-eos", "--on-error", "skip"  # The tokenizer need not cover it.
JOBS = (
    *(("tokenize", model) for model in ("GPT-2", "Llama 3", "Mistral", "T5", "BERT", "XLM-R")),
    *(("count", like) for like in ("gpt2", "qwen2", "mistral", "bert", "unigram", "deepseek")),
)


def _within(bench: Bench, job: str, budget: str, *arguments: object) -> Result:
    output = {"count": ("-o", "out.parquet"), "compare": ()}.get(arguments[0], ("-o", "out"))
    command = sys.executable, "-m", "tokenmill", *arguments, *output, "--memory", budget
    run = bench.run_once("tokenmill", *command, check=False)
    if "compiling" in run.printed("stderr"):
        run = bench.run_once("tokenmill", *command, check=False)
    bench.discard(run)
    error = run.printed("stderr").partition("tokenmill: error: ")[2].strip()
    if run.stopped or "Traceback" in run.printed("stderr") or (error and "--memory" not in error):
        raise Failure(f"{job}: {error or 'it did not end'}")
    figure = f"{run.peak >> 20} MiB" + ", refused" * bool(error)
    return Result(f"`--memory {budget}`: {job}", figure, "inside", run.peak <= parse_size(budget), run, notes=[error])


def _arguments(inputs: Inputs, command: str, model: str, corpus: Path) -> tuple[object, ...]:
    if command == "count":
        return command, corpus, "--like", model
    return command, corpus, "--tokenizer", inputs.tokenizer(model), *ANY_TEXT


def _skewed_documents(rng: random.Random, prose: str) -> Iterator[str]:
    """About 100 MB: stretches of tiny rows, of ordinary ones, and of giant runs."""
    run = rng.choice(RUNS)
    yield "a"  # A corpus of nothing but white space may give no tokens, which is an error.
    for _ in range(4):
        size = int(2 ** rng.uniform(0, 24))
        unit = rng.choice([run, run, prose])
        text = (unit * (size // len(unit.encode()) + 1))[: max(size * len(unit) // len(unit.encode()), 1)]
        yield from [text] * (25 * MB // (size + 20) + 1)


@row
def skewed_seeded(bench: Bench) -> Iterator[Result]:
    results, prose = [], "".join(bench.inputs.held_out("prose"))
    for seed in SEEDS:
        rng, (command, model) = random.Random(seed), JOBS[seed % len(JOBS)]
        corpus = bench.work / "skewed.jsonl"
        with corpus.open("wb") as file:
            file.writelines(orjson.dumps({"text": text}) + b"\n" for text in _skewed_documents(rng, prose))
        arguments = *_arguments(bench.inputs, command, model, corpus), "--threads", rng.choice([1, 2, 16])
        results.append(_within(bench, f"seed {seed}, {command}, {model}", rng.choice(["400M", "1G"]), *arguments))
    over = [f"{result.job}: {result.figure}" for result in results if not result.met]
    refused = sum("refused" in result.figure for result in results)
    figure = f"{len(over)} over their budget, {refused} refused"
    yield Result(f"{len(results)} seeded skewed corpora, at 400M or 1G", figure, "none over", not over, notes=over)


@row
def skewed_runs(bench: Bench) -> Iterator[Result]:
    inputs = bench.inputs
    cases = {
        "80 MiB of U+0301, count like qwen2": ("count", "qwen2", "\u0301" * (40 << 20), 1),
        "23 MiB of carriage returns, BERT": ("tokenize", "BERT", "\r" * (23 << 20), 1),
        "12 runs of 20 MB of DNA, GPT-2, 8 threads": ("tokenize", "GPT-2", "ACGT" * (5 * MB), 12),
        "12 runs of 20 MB of DNA, count like gpt2, 8 threads": ("count", "gpt2", "ACGT" * (5 * MB), 12),
    }
    for job, (command, model, text, documents) in cases.items():
        corpus = bench.work / "runs.jsonl"
        corpus.write_bytes(b"".join(orjson.dumps({"text": "T" * at + text}) + b"\n" for at in range(documents)))
        yield _within(bench, job, "1G", *_arguments(inputs, command, model, corpus), "--threads", 8)


@row
def skewed_pages(bench: Bench) -> Iterator[Result]:
    """Each open file holds its decoded pages, which are large where documents are long."""
    corpus = bench.inputs.as_files(bench.inputs.whole("code"), "parquet")
    for command, model in (("tokenize", "GPT-2"), ("count", "gpt2")):
        arguments = *_arguments(bench.inputs, command, model, corpus), "--threads", 16
        yield _within(bench, f"{command} code as Parquet files, 16 threads", "1G", *arguments)


@row
def skewed_vocabularies(bench: Bench) -> Iterator[Result]:
    inputs, corpus = bench.inputs, bench.inputs.whole("multi")
    million = bench.work / "million.json"
    million.write_bytes(orjson.dumps(_bpe_of(inputs.number(MB))))
    for budget in ("400M", "1G"):
        yield _within(bench, "tokenize, a million ids", budget, "tokenize", corpus, "--tokenizer", million, *ANY_TEXT)
    yield _within(bench, "tokenize, XLM-R", "400M", *_arguments(inputs, "tokenize", "XLM-R", corpus))
    five = [inputs.tokenizer(model) for model in ("GPT-2", "Mistral", "T5", "BERT", "XLM-R")]
    for budget in ("400M", "1G"):
        yield _within(bench, "compare five tokenizers", budget, "compare", *five, "--on", corpus)


def _bpe_of(size: int) -> dict:
    """Every string of small letters, shortest first."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    tokens = list(islice(("".join(each) for length in range(1, 6) for each in product(letters, repeat=length)), size))
    vocab = {token: index for index, token in enumerate([*tokens, "?"])}
    merges = [[token[:-1], token[-1]] for token in tokens[len(letters) :]]
    model = {"type": "BPE", "unk_token": "?", "vocab": vocab, "merges": merges}
    return {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
