"""The rows on decontaminating and searching.

The questions are random walks over the pairs of words in the prose. So they read like English, and the corpus holds one
only where it was planted.
"""

import json
import random
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import orjson
import pyarrow.parquet as pq

from benchmarks.encoding import tokenize
from benchmarks.harness import GB, Bench, Failure, Result, Run, row, speedup
from benchmarks.peers import documents_of

DECON_PYTHON = Path(__file__).parents[1] / ".venv-decon/bin/python"  # It needs Python 3.12.
ITEMS = 10_000
PLANTED = 200  # Of each kind.
SLICE_MEGABYTES = 100
FILES = 16
PHRASE = "spin_lock"
INSTRUCTION = "Read the following question with care, think step by step, and then give only the final answer."

# What becomes of a question's words when it is planted. A document with one of the decoys must stay.
COPIES = {
    "verbatim": " ".join,
    "restyled": lambda words: textwrap.fill(", ".join(words).upper(), 40, break_long_words=False),
    "one word changed": lambda words: " ".join([*words[: len(words) // 2], "thing", *words[len(words) // 2 + 1 :]]),
    "first half": lambda words: " ".join(words[: len(words) // 2]),
}
DECOYS = {"instruction": lambda _: INSTRUCTION, "eight words": lambda words: " ".join(words[2:10])}


def _make_questions(bench: Bench) -> list[list[str]]:
    """Of 20 to 60 words, since decon passes over shorter ones."""
    rng, followers = random.Random(0), defaultdict(set)
    for text in documents_of(bench.inputs.head("prose", 10)):
        for word, follower in pairwise(word for word in text.lower().split() if word.isascii() and word.isalpha()):
            followers[word].add(follower)
    choices = {word: sorted(some) for word, some in followers.items()}
    every = sorted(choices)

    def walk(length: int) -> Iterator[str]:
        word = ""
        for _ in range(length):
            yield (word := rng.choice(choices[word] if len(choices.get(word, ())) > 2 else every))

    return [list(walk(rng.randrange(20, 61))) for _ in range(ITEMS)]


def _write_questions(bench: Bench, questions: list[list[str]]) -> Path:
    """Every fifth begins with the instruction. The other fields are those that decon asks for."""
    (folder := bench.work / "evaluations").mkdir(exist_ok=True)
    with (folder / "questions.jsonl").open("wb") as file:
        for number, words in enumerate(questions):
            text = f"{INSTRUCTION} " * (number % 5 == 4) + " ".join(words).capitalize() + "?"
            names = {"eval_key": "made", "eval_instance_index": number, "split": "test", "fingerprint": str(number)}
            file.write(orjson.dumps({"question": text, "doc_id": number, **names}) + b"\n")
    return folder


def _plant(bench: Bench, questions: list[list[str]]) -> tuple[Path, dict[tuple[str, int], str]]:
    """Files of pages of prose, and by file and row the kind of what was planted there."""
    pages, rng = (
        list(documents_of(bench.inputs.in_pages(bench.inputs.head("prose", SLICE_MEGABYTES)))),
        random.Random(1),
    )
    makers, kinds = COPIES | DECOYS, {}
    count = min(PLANTED * len(makers), len(pages))
    plain = [words for number, words in enumerate(questions) if number % 5 != 4]
    for turn, (at, words) in enumerate(zip(rng.sample(range(len(pages)), count), plain, strict=False)):
        kind, cut = list(makers)[turn % len(makers)], rng.randrange(len(pages[at]))
        pages[at] = f"{pages[at][:cut]}\n{makers[kind](words)}\n{pages[at][cut:]}"
        kinds[f"{at % FILES:02}.jsonl", at // FILES] = kind
    (folder := bench.work / "planted").mkdir()
    for number in range(FILES):
        rows = (orjson.dumps({"text": page}) + b"\n" for page in pages[number::FILES])
        (folder / f"{number:02}.jsonl").write_bytes(b"".join(rows))
    return folder, kinds


def _score(who: str, removed: set[tuple[str, int]], kinds: dict[tuple[str, int], str]) -> str:
    shares = []
    for kind in COPIES:
        planted = {place for place in kinds if kinds[place] == kind}
        shares.append(f"{len(planted & removed) / len(planted):.1%} {kind}")
    return f"{who} found {', '.join(shares)}, and removed {sum(kinds.get(at) not in COPIES for at in removed)} others"


def _share(job: str, run: Run, tokenizing: Run, most: float, note: str) -> Result:
    share = run.seconds / tokenizing.seconds
    met, notes = share <= most and run.peak < GB, [f"tokenizing: {tokenizing.cost()}", note]
    return Result(job, f"{share:.2f} of tokenizing", f"{most:g} at most, under 1 GB", met, run, notes=notes)


@row
def decontaminate_code(bench: Bench) -> Iterator[Result]:
    tokenizing = tokenize(bench, bench.inputs.whole("code"), "Llama 3")
    against = "--against", _write_questions(bench, _make_questions(bench)), "--column", "question"
    run = bench.tokenmill("decontaminate", tokenizing.out, *against)
    removed = json.loads(run.printed())["removed"]["documents"]
    yield _share(f"decontaminate code against {ITEMS:,} items", run, tokenizing, 2, f"{removed:,} removed")


@row
def search_code(bench: Bench) -> Iterator[Result]:
    tokenizing = tokenize(bench, corpus := bench.inputs.whole("code"), "Llama 3")
    run = bench.run("tokenmill", sys.executable, "-m", "tokenmill", "search", tokenizing.out, "--phrase", PHRASE)
    hits, expected = run.printed().count("\n") // 2, sum(text.count(PHRASE) for text in documents_of(corpus))
    if hits != expected:
        raise Failure(f"search found {hits:,} of {expected:,} hits")
    yield _share(f"search code for {PHRASE}", run, tokenizing, 0.5, f"{hits:,} hits")


@row
def decontaminate_planted(bench: Bench) -> Iterator[Result]:
    import tokenmill

    if not DECON_PYTHON.exists():
        raise Failure("decontaminate is not installed; give `make bench` a TRIMBED_PYTHON of version 3.12 or 3.13")
    evaluations = _write_questions(bench, questions := _make_questions(bench))
    corpus, kinds = _plant(bench, questions)
    first = tokenize(bench, corpus, "Llama 3")
    second = bench.tokenmill("decontaminate", first.out, "--against", evaluations, "--column", "question")
    ours = second.after(first)
    origins = map(tokenmill.Tokens.open(first.out).origin, pq.read_table(second.out / "removed.parquet")[0].to_pylist())
    notes = [_score("tokenmill", {(Path(origin["file"]).name, origin["row"]) for origin in origins}, kinds)]

    peer = bench.run("decon", DECON_PYTHON, "-m", "benchmarks.decontaminating_jobs", "detect", corpus, evaluations)
    reports = [json.loads(line) for path in peer.out.rglob("*.jsonl") for line in path.read_bytes().splitlines()]
    notes.append(
        _score("decon", {(Path(each["training_file"]).name, each["training_line"]) for each in reports}, kinds)
    )
    size = sum(path.stat().st_size for path in corpus.iterdir())
    yield speedup(f"tokenize and decontaminate {size / 1e6:.0f} MB of prose", ours, peer, 3, notes)
