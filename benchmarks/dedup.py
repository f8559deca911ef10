"""The rows on deduplicating. No timed run finds signatures that an earlier one kept, unless its line says so."""

import json
import random
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import orjson

from benchmarks.encoding import tokenize
from benchmarks.harness import GB, Bench, Failure, Result, Run, row
from benchmarks.inputs import MB
from benchmarks.peers import documents_of

NEAR = "--near", 0.8
SLICE_FILES, SLICE_PAGES = 4, 500  # The slow peer reads only these files, which have all that is planted.
FILE_PAGES = 7000
GROUPS, WORDS = 25, 300  # Of each kind in each such file; in each planted document.
# The similarity of each document of a group to the one before, and how many should stay. A chain's ends are at 0.74.
KINDS = {
    "equal": ([1], 1),
    "at 0.95": ([0.95], 1),
    "at 0.86": ([0.86], 1),
    "at 0.7": ([0.7], 2),
    "at 0.6": ([0.6], 2),
    "chains": ([0.86, 0.86], 2),
}
LINE_WORDS = 12

Place = tuple[str, int]
Groups = dict[str, list[list[Place]]]


def _dedup(bench: Bench, store: Path, *flags: object, runs: int = 0, is_fresh: bool = True) -> Run:
    """The best of a few runs."""
    found = []
    command = sys.executable, "-m", "tokenmill", "dedup", store, *flags, "-o", "out", "--json"
    for _ in range(runs or bench.repeats):
        if is_fresh:
            shutil.rmtree(store / "cache", ignore_errors=True)
        found.append(bench.run_once("tokenmill", *command, limit=3600))
    return min(found, key=lambda run: run.seconds)


def _count_removed(run: Run) -> int:
    return json.loads(run.printed())["removed"]["documents"]


@row
def dedup_code(bench: Bench) -> Iterator[Result]:
    tokenizing = tokenize(bench, bench.inputs.whole("code"), "Llama 3")
    jobs = {
        "exact": (_dedup(bench, tokenizing.out), 0.5),
        "near 0.8": (_dedup(bench, tokenizing.out, *NEAR), 2),
        "near 0.7, with the signatures kept": (_dedup(bench, tokenizing.out, "--near", 0.7, is_fresh=False), 2),
    }
    for name, (run, most) in jobs.items():
        share, notes = (
            run.seconds / tokenizing.seconds,
            [f"tokenizing: {tokenizing.cost()}", f"{_count_removed(run):,} removed"],
        )
        target, met = f"{most:g} at most, under 1 GB", share <= most and run.peak < GB
        yield Result(f"dedup code, {name}", f"{share:.2f} of tokenizing", target, met, run, notes=notes)


def _list_words(bench: Bench) -> list[str]:
    words = (word for text in documents_of(bench.inputs.head("prose", 10)) for word in text.lower().split())
    return sorted({word for word in words if word.isascii() and word.isalpha() and len(word) < 9})


def _plant(bench: Bench) -> tuple[Path, Groups]:
    """Files of pages of code. A planted group is windows on a row of random words, which so match nothing else."""
    pages, words = documents_of(bench.inputs.in_pages(bench.inputs.whole("code"))), _list_words(bench)
    (folder := bench.work / "copies").mkdir()
    rng, groups = random.Random(0), defaultdict(list)

    def write(name: str, texts: list[str]) -> None:
        (folder / name).write_bytes(b"".join(orjson.dumps({"text": text}) + b"\n" for text in texts))

    for number in range(SLICE_FILES):
        name, texts = f"a{number}.jsonl", list(islice(pages, SLICE_PAGES))
        for kind, (similarities, _) in list(KINDS.items()) * GROUPS:
            whole = rng.choices(words, k=2 * WORDS)
            starts = np.cumsum([0, *(round((WORDS - 4) * (1 - each) / (1 + each)) for each in similarities)])
            groups[kind].append([(name, len(texts) + at) for at in range(len(starts))])
            texts += [" ".join(whole[start : start + WORDS]) for start in starts]
        write(name, texts)
    for number, texts in enumerate(iter(lambda: list(islice(pages, FILE_PAGES)), [])):
        write(f"b{number:03}.jsonl", texts)
    return folder, groups


def _score(who: str, removed: set[Place], groups: Groups) -> str:
    """By how many of a group stay, since a peer may keep another than the first."""
    found, wrong = [], []
    for kind, (_, wanted) in KINDS.items():
        staying = np.array([len(set(group) - removed) for group in groups[kind]])
        if wanted == 1:
            found.append(f"{(staying <= wanted).mean():.0%} {kind}")
        else:
            wrong.append(f"{(staying < wanted).mean():.0%} {kind}")
    return f"{who} found {', '.join(found)}, and wrongly removed {', '.join(wrong)}"


@row
def dedup_planted(bench: Bench) -> Iterator[Result]:
    """From text files to the list of removed documents. Rates are compared, as datatrove reads only a slice."""
    import tokenmill

    corpus, groups = _plant(bench)
    first = tokenize(bench, corpus, "Llama 3")
    second = _dedup(bench, first.out, *NEAR)
    ours = second.after(first)
    rows = tokenmill.Tokens.open(first.out).table().take(tokenmill.Tokens.open(second.out).removed()["document"])
    removed = {(Path(each["source_file"]).name, each["source_row"]) for each in rows.to_pylist()}

    def run_peer(who: str, *arguments: object) -> Run:
        return bench.run_once(who, bench.peers_python, "-m", "benchmarks.dedup_jobs", f"minhash_{who}", *arguments)

    def measure(pattern: str) -> int:
        return sum(path.stat().st_size for path in corpus.glob(pattern))

    crumb, rate = bench.inputs.crumb("prose"), measure("*") / ours.seconds
    start_up = run_peer("datatrove", crumb.parent, crumb.name).seconds
    peers = {
        "datatrove": (run_peer("datatrove", corpus, "a*"), "a*", start_up, 100),
        "rensa": (run_peer("rensa", corpus, NEAR[1]), "*", 0, 2),
    }
    for who, (peer, pattern, uncounted, times) in peers.items():
        theirs = measure(pattern) / (peer.seconds - uncounted)
        notes = [
            f"{rate / MB:,.0f} against {theirs / MB:,.2f} MB/s"
            + f", on {measure(pattern) / MB:.0f} MB and without {uncounted:.1f} s of start-up" * bool(uncounted),
            _score("tokenmill", removed, groups),
            _score(who, set(map(tuple, json.loads((peer.out / "removed.json").read_text()))), groups),
        ]
        job = f"tokenize and dedup {measure('*') / MB:,.0f} MB of pages of code"
        yield Result(job, f"{rate / theirs:,.1f}× the rate", f"{times}×", rate >= times * theirs, ours, peer, notes)
    shutil.rmtree(corpus)
    bench.discard(first)


def _write_lines(path: Path, count: int, words: list[str]) -> None:
    """Lines of random words. A tenth are copies of a line from anywhere before, and a tenth add a word to one."""
    choices, step = np.array(words, object), min(count // 10, 100_000)

    def make(seed: int, size: int) -> list[str]:
        return list(
            map(" ".join, choices[np.random.default_rng(seed).integers(0, len(words), (size, LINE_WORDS))].tolist())
        )

    rng = random.Random(0)
    with path.open("w") as file:
        for block in range(count // step):
            copies, near = (make(rng.randrange(block + 1), step // 5)[at::2] for at in (0, 1))
            file.write("\n".join([*make(block, step - step // 5), *copies, *(f"{line} {block}" for line in near), ""]))


@row
def huge_dedup(bench: Bench) -> Iterator[Result]:
    """Most lines are distinct, so that every step's work grows tenfold. It needs 30 GB of disk."""
    runs: dict[str, list[Run]] = {"exact": [], "near": []}
    budget, counts = ("--memory", "1G"), [bench.inputs.number(millions * MB) for millions in (5, 50)]
    for count in counts:
        _write_lines(lines := bench.work / f"lines-{count}.txt", count, _list_words(bench))
        command = "tokenize", lines, "--documents", "line", "--tokenizer", bench.inputs.tokenizer("GPT-2"), "-o", "out"
        store = bench.run_once("tokenmill", sys.executable, "-m", "tokenmill", *command).out
        lines.unlink()
        for name, flags, share in (("exact", (), 0.1), ("near", NEAR, 0.2)):
            runs[name].append(run := _dedup(bench, store, *flags, *budget, runs=1 + (count == counts[0])))
            if not 0.9 * share < _count_removed(run) / count <= share:
                raise Failure(f"{name} removed {_count_removed(run):,} of {count:,} documents")
        shutil.rmtree(store)
    for name, (small, large) in runs.items():
        job, ratio = f"dedup {counts[1]:,} short documents under `--memory 1G`, {name}", large.seconds / small.seconds
        met, notes = ratio <= 12 and large.peak <= 1 << 30, [f"a tenth: {small.cost()}"]
        yield Result(job, f"{ratio:.1f}× a tenth's time", "12× at most, inside", met, large, notes=notes)
