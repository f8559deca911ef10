"""The rows on feeding a training run. Their jobs, in loading_jobs.py, time themselves and print JSON."""

import json
import shutil
import sys
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from benchmarks.harness import Bench, Failure, Result, Run, row
from benchmarks.inputs import MB
from tokenmill.progress import format_size, format_time

SOURCES, ITEMS = 2000, 500_000_000
BLEND_SLICE = 1_000_000  # Of the items. Megatron's loop takes the same time for each.
BLOCK_SIZE = 8192
FILES = 100
FIM_RELEASE = "0.19.2"


def _job(bench: Bench, who: str, *arguments: object) -> tuple[Run, dict]:
    run = bench.run_once(who, sys.executable, "-m", "benchmarks.loading_jobs", *arguments)
    return run, json.loads(run.printed().splitlines()[-1])


def _store(bench: Bench, corpus: Path) -> Path:
    return bench.tokenmill("tokenize", corpus, "--tokenizer", bench.inputs.tokenizer("GPT-2")).out


@row
def mix(bench: Bench) -> Iterator[Result]:
    """The stores are small and their epochs unlimited, since a mix's cost does not depend on the sources' sizes."""
    folder, store = bench.work / "sources", _store(bench, bench.inputs.short_documents("prose", 0.3))
    sources, items, timed = map(bench.inputs.number, (SOURCES, ITEMS, BLEND_SLICE))
    for number in range(sources):
        shutil.copytree(store, folder / str(number), copy_function=lambda old, new: Path(new).hardlink_to(old))
    ours, found = _job(bench, "tokenmill", "mix", folder, items, BLOCK_SIZE)
    blend = _job(bench, "megatron-core", "blend", sources, timed)[1]["seconds"] * items / timed
    share = ours.seconds / blend
    notes = [
        f"the whole process, which opens each store; mix() and its last item take {found['seconds']:.3f} s",
        f"megatron-core would take {format_time(blend)}, going by {timed:,} items, and {format_size(10 * items)}",
    ]
    job, met = f"mix {sources:,} sources into {items:,} items", share < 0.01 and ours.peak < 50 * MB
    yield Result(job, f"{share:.3%} of the time", "under 1%, under 50 MB", met, ours, notes=notes)


@row
def shuffled_blocks(bench: Bench) -> Iterator[Result]:
    store = _store(bench, bench.inputs.head("code", 125))
    prefix = bench.tokenmill("export", store, "--to", "megatron").out / "data_text_document"
    rates = _job(bench, "all", "read", store, prefix, BLOCK_SIZE)[1]
    ours = rates.pop("tokenmill")
    for peer, rate in rates.items():
        job, times = f"read shuffled blocks of {BLOCK_SIZE:,}, against {peer}", 1 if peer == "megatron-core" else 5
        notes = [f"{ours:,.0f} against {rate:,.0f} blocks/s"]
        yield Result(job, f"{ours / rate:.2f}×", f"{times}×", ours >= times * rate, notes=notes)


@row
def fim_blocks(bench: Bench) -> Iterator[Result]:
    """`GPTFIMDataset` is only in releases that need Python 3.12, so its one file is taken from such a wheel."""

    def download(path: Path) -> None:
        flags = "--no-deps", "--only-binary", ":all:", "--python-version", "3.12", "-d", "."
        run = bench.run_once("pip", sys.executable, "-m", "pip", "download", *flags, f"megatron-core=={FIM_RELEASE}")
        with zipfile.ZipFile(next(run.folder.glob("*.whl"))) as wheel:
            path.write_bytes(wheel.read("megatron/training/datasets/fim_dataset.py"))

    source = bench.inputs._made(f"fim_dataset-{FIM_RELEASE}.py", download)
    markers = (flag for name in ("prefix", "suffix", "middle") for flag in ("--special", f"<fim_{name}>"))
    tokenizer = bench.tokenmill("extend", "--tokenizer", bench.inputs.tokenizer("GPT-2"), *markers).out
    flags = "--tokenizer", tokenizer, "--eos-token", "<|endoftext|>"
    store = bench.tokenmill("tokenize", bench.inputs.head("code", 125), *flags).out
    prefix = bench.tokenmill("export", store, "--to", "megatron").out / "data_text_document"
    rates = _job(bench, "both", "read_fim", store, prefix, BLOCK_SIZE, source)[1]
    ours, theirs = rates["tokenmill"], rates["megatron-core"]
    job = f"read shuffled blocks of {BLOCK_SIZE:,} with fim=0.5, against GPTFIMDataset"
    notes = [f"{ours:,.0f} against {theirs:,.0f} blocks/s", f"the class of megatron-core {FIM_RELEASE}"]
    yield Result(job, f"{ours / theirs:.1f}×", "10×", ours >= 10 * theirs, notes=notes)


@row
def append(bench: Bench) -> Iterator[Result]:
    """Every hundredth document goes to the same file, so that the new file is like the others."""
    corpus, folder = bench.inputs.whole("code"), bench.work / "hundredths"
    folder.mkdir()
    with corpus.open("rb") as lines:
        while rows := list(islice(lines, 10 * FILES)):
            for number in range(FILES):
                with (folder / f"{number:02}.jsonl").open("ab") as file:
                    file.writelines(rows[number::FILES])
    sizes = {path: path.stat().st_size for path in folder.iterdir()}
    new = min(sizes, key=lambda path: abs(sizes[path] - corpus.stat().st_size / FILES))
    arguments = folder, new, bench.inputs.crumb("code"), bench.inputs.tokenizer("GPT-2")
    found = _job(bench, "tokenmill", "append", *arguments)[1]
    shutil.rmtree(folder)
    if not found["same"]:
        raise Failure("the appended store differs from a fresh one")
    share = (found["append"] - found["start-up"]) / (found["full"] - found["start-up"])
    notes = [f"{name} {found[name]:.3f} s" for name in ("full", "append", "start-up")]
    job = f"append {sizes[new] / sum(sizes.values()):.1%} to code"
    yield Result(job, f"{share:.1%} of a full run", "under 5%", share < 0.05, notes=notes)
