"""The rows on designing a vocabulary."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.checks import bytes_per_token, judge_of, same_ids, same_merges, sentencepiece_of, unigram_judge_of
from benchmarks.encoding import AS_PEERS_DO, ENCODERS
from benchmarks.harness import GB, Bench, Failure, Result, Run, row, speedup
from benchmarks.inputs import lines_of
from benchmarks.make_corpora import documents_in
from benchmarks.peers import documents_of
from benchmarks.training import SAME_RULES, _quality, _sentencepiece, train

SUPERWORDS = ("--superwords", 0.2)
PARITY_MERGES = 8_000
HELD_OUT_PAGES = 10  # One in so many.
SMALL_FILES = 10_000
DISCOUNT = 0.75


def _plain_and_superwords(bench: Bench, name: str) -> tuple[Run, Run]:
    corpus = bench.inputs.head(name)
    return train(bench, corpus, "o200k", size=128_000), train(bench, corpus, "o200k", *SUPERWORDS, size=128_000)


def _fewer_tokens(bench: Bench, name: str) -> Result:
    runs, held_out = _plain_and_superwords(bench, name), bench.inputs.held_out(name)
    plain, spanning = (bytes_per_token(judge_of(run.out), held_out) for run in runs)
    saved, notes = 1 - plain / spanning, [f"bytes per token: {spanning:.3f} against {plain:.3f}"]
    job = f"`--superwords 0.2` against plain o200k, 128,000 ids, held-out {name}"
    return Result(job, f"{saved:.1%} fewer tokens", "20%", saved >= 0.2, runs[1], notes=notes)


@row
def superwords_prose(bench: Bench) -> Iterator[Result]:
    yield _fewer_tokens(bench, "prose")


@row
def superwords_code(bench: Bench) -> Iterator[Result]:
    yield _fewer_tokens(bench, "code")
    plain, ours = _plain_and_superwords(bench, "code")
    ratio, size = ours.seconds / plain.seconds, json.loads(ours.printed())["bytes"]
    notes = [f"{ours.seconds / size * GB:.1f} s per GB", f"plain training: {plain.cost()}"]
    met = ratio <= 10 and ours.peak < 4 * GB
    yield Result("training that", f"{ratio:.1f}× the plain time", "10× at most, under 4 GB", met, ours, notes=notes)


@row
def superwords_tokenize(bench: Bench) -> Iterator[Result]:
    """A peer counts only if it gives the same ids. The peers are spared the parsing of JSON."""
    corpus = bench.inputs.head("prose", 50)
    folder = train(bench, bench.inputs.head("prose"), "o200k", *SUPERWORDS, size=128_000).out
    tokenize = partial(bench.tokenmill, "tokenize", corpus, "--tokenizer", folder, *AS_PEERS_DO)
    entrants = {who: (job, bench.inputs.separated(corpus), folder / "tokenizer.json") for who, job in ENCODERS.items()}
    ours, peers, notes = bench.race(tokenize, lambda _: entrants, lambda run: max(4 * run.seconds, 5))
    verdicts = {peer: same_ids(ours, peer, folder, corpus) for peer in peers if not peer.stopped}
    right = [peer for peer in peers if peer.stopped or verdicts[peer].endswith("agrees")]
    notes += verdicts.values()
    job = "tokenize 50 MB of prose with superwords"
    yield speedup(job, ours, right[0], 1, notes) if right else Result(job, "no peer is right", ours=ours, notes=notes)


def _languages(bench: Bench) -> tuple[list[Path], list[list[str]]]:
    """The handbook of multi, which has the same pages in every language: a file for each, and its held-out pages."""

    def write(folder: Path) -> None:
        folder.mkdir()
        with tempfile.TemporaryDirectory() as work:
            subprocess.run(["apt-get", "download", "-qq", "debian-handbook"], cwd=work, check=True)
            subprocess.run(["dpkg", "-x", next(Path(work).glob("*.deb")), work], check=True)
            for language in Path(work).glob("**/html/*-*/"):
                pages = ["".join(documents_in(page)) for page in sorted(language.glob("*.html"))]
                (folder / f"{language.name}.held-out").write_text(json.dumps(pages[::HELD_OUT_PAGES]))
                del pages[::HELD_OUT_PAGES]
                rows = (f"{json.dumps({'text': page})}\n" for page in pages[: bench.inputs.number(len(pages))])
                (folder / f"{language.name}.jsonl").write_text("".join(rows))

    files = sorted(bench.inputs._made("handbook", write).glob("*.jsonl"))
    return files, [json.loads(file.with_suffix(".held-out").read_text()) for file in files]


@row
def parity(bench: Bench) -> Iterator[Result]:
    """The pages are parallel, so each language's size is its ratio, and its tokens are what the same content costs."""
    files, held_out = _languages(bench)
    ratios = ",".join(str(len("".join(documents_of(file)).encode())) for file in files)
    flags = "--like", "gpt2", "--vocab-size", 257 + PARITY_MERGES
    ours, plain = (bench.tokenmill("train", *files, *flags, *more) for more in (("--parity", ratios), ()))
    job = sys.executable, "-m", "benchmarks.parity_peer", "train_parity", PARITY_MERGES, ratios, *files
    peer, notes = bench.run("ParityBpeTrainer", *job, limit=90), []
    for name, run in (("parity", ours), ("plain BPE", plain)):
        judge = judge_of(run.out)
        tokens = np.array([sum(map(len, judge.encode_batch_fast(pages))) for pages in held_out])
        gini = np.abs(tokens[:, None] - tokens).mean() / (2 * tokens.mean())
        notes.append(f"{name}: Gini {gini:.4f}, {tokens.sum():,} held-out tokens")
    job = f"parity-aware BPE, {PARITY_MERGES:,} merges, the {len(files)} languages of multi"
    yield speedup(job, ours, peer, 10, [same_merges(ours, peer), *notes])


@row
def characters_or_merges(bench: Bench) -> Iterator[Result]:
    """Both get the same lines and reserved ids, and a piece is any 16 characters within a word."""
    inputs = bench.inputs
    spec = json.loads(inputs.unigram_base("identity", []).read_text())
    spec["model"] = {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "vocab": {"<unk>": 0}, "merges": []}
    (base := bench.work / "falling-back.json").write_text(json.dumps(spec))
    rules = SAME_RULES | {"model_type": "bpe", "byte_fallback": True, "auto_character_coverage": True}
    del rules["character_coverage"]
    for name in ("cjk", "multi"):
        corpus = bench.work / f"{name}-spaced.jsonl"
        lines = _single_spaced(documents_of(inputs.head(name, 6)))
        corpus.write_text("".join(f"{json.dumps({'text': line})}\n" for line in lines))
        held_out = _single_spaced(inputs.held_out(name))
        ours, default = (
            train(bench, corpus, base, "--max-token-length", 16, "--characters", choice, size=8_000)
            for choice in ("compete", "first")
        )
        peer = _sentencepiece(bench, corpus, 8_000, rules)
        theirs = len("".join(held_out).encode()) / sum(map(len, sentencepiece_of(peer).encode(held_out)))
        own, usual = (bytes_per_token(judge_of(run.out), held_out) for run in (ours, default))
        notes = [f"`--characters first`: {usual:.3f}", *(f"{run.who}: {run.cost()}" for run in (ours, peer))]
        yield _quality(f"`--characters compete`, 8,000 ids, 6 MB of {name}", own, {peer.who: theirs}, 0, notes)


def _single_spaced(documents: Iterable[str]) -> list[str]:
    """The two libraries mark a line's leading spaces in different ways."""
    return list(filter(None, (" ".join(line.split()) for line in lines_of(documents))))


def bigram_bits(training: np.ndarray, held_out: np.ndarray, size: int) -> float:
    """The bits in `held_out` under interpolated Kneser-Ney smoothing, over a vocabulary of `size`."""
    pairs, counts = np.unique(training[:-1] * size + training[1:], return_counts=True)
    totals, followers = np.bincount(training[:-1], minlength=size), np.bincount(pairs // size, minlength=size)
    lower = (np.bincount(pairs % size, minlength=size) + 1) / (len(pairs) + size)
    before, after = held_out[:-1], held_out[1:]
    places = np.minimum(np.searchsorted(pairs, before * size + after), len(pairs) - 1)
    seen = np.where(pairs[places] == before * size + after, counts[places] - DISCOUNT, 0)
    mixed = (seen + DISCOUNT * followers[before] * lower[after]) / np.maximum(totals[before], 1)
    return float(-np.log2(np.where(totals[before] > 0, mixed, lower[after])).sum())


@row
def bits_per_byte(bench: Bench) -> Iterator[Result]:
    """All learn from the same lines. Held-out lines with a new character are left out."""
    inputs, base = bench.inputs, bench.inputs.unigram_base("identity", [])
    lines, corpus = _single_spaced(documents_of(inputs.head("prose", 8))), bench.work / "prose-spaced.jsonl"
    corpus.write_text("".join(f"{json.dumps({'text': line})}\n" for line in lines))
    known = set("".join(lines))
    held_out = [line for line in _single_spaced(inputs.held_out("prose")) if known.issuperset(line)]
    judges = {
        "tokenmill's Unigram": judge_of(train(bench, corpus, base, size=8_000).out),
        "sentencepiece's Unigram": unigram_judge_of(_sentencepiece(bench, corpus, 8_000, SAME_RULES), base),
        "o200k BPE": judge_of(train(bench, corpus, "o200k", size=8_000).out),
        "o200k BPE with superwords": judge_of(train(bench, corpus, "o200k", *SUPERWORDS, size=8_000).out),
    }
    size = sum(len(line.encode()) + 1 for line in held_out)
    for name, judge in judges.items():
        end = judge.get_vocab_size()  # One more id ends each line.
        training, testing = (
            np.array(
                [
                    token
                    for each in judge.encode_batch_fast(some, add_special_tokens=False)
                    for token in (*each.ids, end)
                ]
            )
            for some in (lines, held_out)
        )
        figure = f"{bigram_bits(training, testing, end + 1) / size:.4f} bits per byte"
        notes = [f"{size / len(testing):.3f} bytes per token, line ends included"]
        yield Result(f"a bigram model on {name}, 8,000 ids, 8 MB of prose, held out", figure, notes=notes)


@row
def compare_small_files(bench: Bench) -> Iterator[Result]:
    def write(folder: Path) -> None:
        folder.mkdir()
        for number, text in enumerate(
            islice(documents_of(bench.inputs.whole("code")), bench.inputs.number(SMALL_FILES))
        ):
            (folder / f"{number:05}.txt").write_text(text[:4000])

    files, gpt2 = bench.inputs._made("small-files-of-code", write), bench.inputs.tokenizer("GPT-2")
    ours = bench.run("tokenmill", sys.executable, "-m", "tokenmill", "compare", gpt2, "--on", files)
    plain = bench.tokenmill("tokenize", files, "--tokenizer", gpt2)
    ratio, job = ours.seconds / plain.seconds, f"compare on {SMALL_FILES:,} small files, against tokenizing them"
    yield Result(job, f"{ratio:.2f} of that time", "2 at most", ratio <= 2, ours, notes=[f"tokenize: {plain.cost()}"])


@row
def memory_compare(bench: Bench) -> Iterator[Result]:
    """It is refused once, and then given just the budget that its error names."""
    five = map(bench.inputs.tokenizer, ("GPT-2", "Mistral", "T5", "BERT", "XLM-R"))
    command = (
        sys.executable,
        "-m",
        "tokenmill",
        "compare",
        *five,
        "--on",
        bench.inputs.head("multi", 10),
        "--html",
        "page",
    )
    refused = bench.run_once("tokenmill", *command, "--memory", "400M", check=False)
    if not (named := re.search(r"give --memory (\d+)M", refused.printed("stderr"))):
        raise Failure("five tokenizers were not refused under 400M")
    ours, budget = bench.run_once("tokenmill", *command, "--memory", f"{named[1]}M"), int(named[1])
    job, notes = "compare five tokenizers, at the `--memory` that its refusal names", [f"refused in {refused.cost()}"]
    yield Result(job, f"{ours.peak >> 20:,} MiB", f"{budget:,} at most", ours.peak <= budget << 20, ours, notes=notes)
