"""The rows on memory, scaling, blocks and start-up."""

import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import tokenmill
from benchmarks.encoding import tokenize
from benchmarks.harness import GB, Bench, Failure, Result, Run, row
from benchmarks.inputs import MB
from benchmarks.scaling import require_same_output
from benchmarks.training import train
from tokenmill.execution.resources import Resources, available_cores
from tokenmill.progress import format_size

BLOCK_SIZE = 8192
CHECKPOINT_SECONDS = Resources.checkpoint_seconds
BUDGET = ("--memory", "1G")
BUDGET_BYTES = 1 << 30


def _count(bench: Bench, corpus: Path, *flags: object) -> Run:
    return bench.tokenmill("count", corpus, "--like", "gpt2", *flags)


def _tokenize(bench: Bench, corpus: Path, *flags: object) -> Run:
    return tokenize(bench, corpus, "GPT-2", *flags)


_SHARDED_JOBS = {"count": _count, "tokenize": _tokenize}


def _tenth_of_code(bench: Bench) -> Path:
    return bench.inputs.head("code", 125)


@row
def blocks_from_dataset(bench: Bench) -> Iterator[Result]:
    """tokenmill's rate is that of its whole process.

    The recipe is timed on a slice, so its imports are left out. So are the huge documents, which slow it threefold.
    """
    inputs, gpt2 = bench.inputs, bench.inputs.tokenizer("GPT-2")
    whole, part = inputs.whole("code"), inputs.short_documents("code", 20)
    ours, ours_on_part = (bench.library("blocks", inputs.dataset(path), gpt2, BLOCK_SIZE) for path in (whole, part))
    mapped = partial(bench.peer, "datasets.map", "map_datasets", inputs.dataset(part), gpt2, BLOCK_SIZE)
    peer, forked = mapped(0), mapped(available_cores())
    recipe, blocks = json.loads(peer.printed()), tokenmill.Tokens.open(ours_on_part.out).blocks(BLOCK_SIZE)
    if (len(blocks), blocks[-1]["input_ids"].tolist()) != (recipe["blocks"], recipe["last"]):
        raise Failure("the blocks of datasets.map are not tokenmill's")
    rates = [part.stat().st_size / MB / json.loads(run.printed())["seconds"] for run in (peer, forked)]
    own, theirs = whole.stat().st_size / MB / ours.seconds, max(rates)
    yield Result(
        "code from a `datasets.Dataset` to blocks; the peer on 20 MB, with or without `num_proc`",
        f"{own / theirs:.1f}× the rate, {format_size(ours.anonymous)} besides mapped files",
        "50×, under 1 GB",
        own >= 50 * theirs and ours.anonymous < GB,
        ours,
        peer if theirs == rates[0] else forked,
        [f"{own:.0f} MB/s against {rates[0]:.1f}, and {rates[1]:.1f} with `num_proc`", "the blocks agree"],
    )


@row
def blocks_best_fit(bench: Bench) -> Iterator[Result]:
    code = tokenize(bench, bench.inputs.whole("code"), "GPT-2")
    run = bench.library("plan", code.out, bench.inputs.number(10_000_000), BLOCK_SIZE)
    plan, sort = map(float, run.printed().split())
    job = "best-fit plan for 10 million documents with the lengths of code, against NumPy's argsort"
    yield Result(
        job, f"{plan / sort:.2f} of its time", "under 3", plan < 3 * sort, notes=[f"{plan:.2f} s, {sort:.2f} s"]
    )
    for name in ("prose", "code"):
        tokens = tokenmill.Tokens.open(tokenize(bench, bench.inputs.whole(name), "GPT-2").out)
        padding = 1 - tokens.summary["tokens"] / (len(tokens.blocks(BLOCK_SIZE, packing="best-fit")) * BLOCK_SIZE)
        yield Result(f"best-fit padding, {name}", f"{padding:.3%}", "under 1%", padding < 0.01)


def _within_budget(job: str, run: Callable[[Path], Run], tenth: Path, whole: Path) -> Iterator[Result]:
    small, large = run(tenth), run(whole)
    peak = max(small.peak, large.peak)
    yield Result(f"`--memory 1G`: {job}", f"{peak / (1 << 20):.0f} MiB", "1,024 at most", peak <= BUDGET_BYTES, large)
    growth = large.seconds / small.seconds
    yield Result("its time, against a tenth of the input", f"{growth:.1f}-fold", "12 at most", growth <= 12, small)


@row
def memory_bpe(bench: Bench) -> Iterator[Result]:
    corpora = _tenth_of_code(bench), bench.inputs.whole("code")
    return _within_budget("train GPT-2-style BPE, code", lambda path: train(bench, path, "gpt2", *BUDGET), *corpora)


@row
def memory_unigram(bench: Bench) -> Iterator[Result]:
    corpora = _tenth_of_code(bench), bench.inputs.whole("code")
    return _within_budget("train Unigram, code", lambda path: train(bench, path, "unigram", *BUDGET), *corpora)


@row
def memory_words(bench: Bench) -> Iterator[Result]:
    corpora = map(bench.inputs.distinct_words, (5, 50))
    return _within_budget("count 50 million distinct words", lambda path: _count(bench, path, *BUDGET), *corpora)


@row
def memory_documents(bench: Bench) -> Iterator[Result]:
    def run(path: Path) -> Run:
        return tokenize(bench, path, "GPT-2", "--documents", "line", *BUDGET, keep=False)

    return _within_budget("tokenize 50 million one-line documents", run, *map(bench.inputs.one_line_documents, (5, 50)))


@row
def memory_one_document(bench: Bench) -> Iterator[Result]:
    """With Mistral's pipeline, which never splits."""
    corpora = [bench.inputs.one_document(megabytes) for megabytes in (20, 200)]
    job = "one document of 200 MB, Mistral"
    yield from _within_budget(f"train on {job}", lambda path: train(bench, path, "mistral", *BUDGET), *corpora)
    yield from _within_budget(f"tokenize {job}", lambda path: tokenize(bench, path, "Mistral", *BUDGET), *corpora)


@row
def checkpoints(bench: Bench) -> Iterator[Result]:
    """These counts end before their first checkpoint is due, so it is brought forward. A token store needs none."""
    count = partial(bench.library, "count", bench.inputs.whole("code"))
    interval = f"{count(CHECKPOINT_SECONDS).seconds / 5:.2f}"
    without, forced = bench.by_turns(partial(count, CHECKPOINT_SECONDS), partial(count, interval))
    if int(without.printed()) or not (made := int(forced.printed())):
        raise Failure("one count was to have checkpoints, and the other none")
    each = (forced.seconds - without.seconds) / made
    share = each / CHECKPOINT_SECONDS
    job = f"a checkpoint when counting code, as a share of the {CHECKPOINT_SECONDS:.0f} s between two"
    notes = [f"{made} brought forward, {each:.2f} s each", f"with none: {without.cost()}"]
    yield Result(job, f"{share:.1%}" if share > 0 else "below the noise", "under 5%", share < 0.05, forced, notes=notes)


@row
def threads(bench: Bench) -> Iterator[Result]:
    """On one plain file. scaling.py has the same for many packed ones."""
    code, crumb = bench.inputs.whole("code"), bench.inputs.crumb("code")
    for name, job in _SHARDED_JOBS.items():
        one, two = bench.by_turns(partial(job, bench, code, "--threads", 1), partial(job, bench, code, "--threads", 2))
        require_same_output(one, two)
        idle, ratio = job(bench, crumb), one.seconds / two.seconds
        steady = (one.seconds - idle.seconds) / (two.seconds - idle.seconds)
        notes = [f"one thread: {one.cost()}", f"{steady:.2f}× without the {idle.seconds:.2f} s of start-up"]
        yield Result(f"{name} code, two threads against one", f"{ratio:.2f}×", "1.7×", ratio >= 1.7, two, notes=notes)


@row
def cluster(bench: Bench) -> Iterator[Result]:
    """Both sides time the call alone: imports are done, and the client is connected. Memory is the driver's."""
    from distributed import LocalCluster

    code, gpt2 = bench.inputs.whole("code"), bench.inputs.tokenizer("GPT-2")
    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=loopback
    ) as workers:
        for name in _SHARDED_JOBS:
            job = partial(bench.library, "timed", name, gpt2)
            small = job(_tenth_of_code(bench), workers.scheduler_address)
            large, local = bench.by_turns(partial(job, code, workers.scheduler_address), partial(job, code))
            require_same_output(large, local)
            there, here = float(large.printed()), float(local.printed())
            notes = [f"the call: {there:.2f} s against {here:.2f} s", f"the local process: {local.cost()}"]
            figure = f"{here / there:.0%} of the local rate"
            yield Result(f"{name} code on two Dask workers", figure, "75%", here / there >= 0.75, large, notes=notes)
    growth, job = large.peak / small.peak - 1, "the driver's memory when tokenizing, against a tenth"
    yield Result(job, f"{growth:+.1%}", "flat (within 5%)", growth < 0.05, small)


@row
def imports(bench: Bench) -> Iterator[Result]:
    for name, arguments in {
        "tokenmill --help": ("-m", "tokenmill", "--help"),
        "import tokenmill": ("-c", "import tokenmill"),
    }.items():
        run = bench.run("tokenmill", sys.executable, "-X", "importtime", *arguments)
        heavy = set(re.findall(r"\| +(numba|pyarrow|transformers)\b", run.printed("stderr")))
        yield Result(f"`{name}`: Numba, PyArrow or transformers", ", ".join(heavy) or "none", "none", not heavy, run)
