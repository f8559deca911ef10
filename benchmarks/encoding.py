"""The rows on tokenizing."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.checks import require_exact, same_ids
from benchmarks.harness import GB, Bench, Entrants, Failure, Result, Run, row, speedup
from benchmarks.inputs import MB
from benchmarks.peers import documents_of

ENCODERS = {
    "gigatoken": "encode_gigatoken",
    "snaptokens": "encode_snaptokens",
    "tokenizers 1.0": "encode_tokenizers",
    "tokie": "encode_tokie",
}
NOISE = 1.25  # A ratio can move by this much from run to run.
AS_PEERS_DO = ("--parse-special", "--no-bos", "--no-eos")


def tokenize(bench: Bench, corpus: Path, model: str, *flags: object, keep: bool = True) -> Run:
    """An untimed job on one document comes first, and leaves the tokenizer's tables in the cache."""
    options = "--tokenizer", bench.inputs.tokenizer(model), *AS_PEERS_DO
    warm_up = "-m", "tokenmill", "tokenize", bench.inputs.crumb("prose"), *options, "-o", "out"
    bench.run_once("warm-up", sys.executable, *warm_up)
    return bench.tokenmill("tokenize", corpus, *options, *flags, keep=keep)


def _entrants(bench: Bench, source: Path, model: str) -> Entrants:
    """Only gigatoken can read compressed files or Parquet."""
    able = list(ENCODERS) if source.suffix in (".jsonl", ".txt") else ["gigatoken"]
    return {who: (ENCODERS[who], source, bench.inputs.tokenizer(model) / "tokenizer.json") for who in able}


def race(
    bench: Bench, corpus: Path, model: str, form: Path | None = None, *, plain: bool = False
) -> tuple[Run, list[Run], list[str]]:
    """tokenmill's run, the peers' with the fastest first, and notes.

    All read `corpus`, or else that `form` of it. With `plain`, the peers are spared the parsing of JSON.
    """
    job, folder = partial(tokenize, bench, form or corpus, model), bench.inputs.tokenizer(model)
    theirs = bench.inputs.separated(corpus) if plain else form or corpus
    ours, peers, notes = bench.race(job, lambda _: _entrants(bench, theirs, model), lambda run: max(8 * run.seconds, 5))
    return ours, peers, notes + [same_ids(ours, peer, folder, corpus) for peer in peers if not peer.stopped]


def _code(bench: Bench, model: str) -> Iterator[Result]:
    ours, peers, notes = race(bench, bench.inputs.whole("code"), model)
    yield speedup(f"tokenize code, {model}", ours, peers[0], 2, notes, under=GB)


@row
def tokenize_code_gpt2(bench: Bench) -> Iterator[Result]:
    yield from _code(bench, "GPT-2")
    ours, peers, notes = race(bench, bench.inputs.whole("code"), "GPT-2", plain=True)
    yield speedup("the same, the peers given plain text in place of JSON", ours, peers[0], None, notes)


@row
def tokenize_code_mistral(bench: Bench) -> Iterator[Result]:
    return _code(bench, "Mistral")


@row
def tokenize_code_t5(bench: Bench) -> Iterator[Result]:
    return _code(bench, "T5")


@row
def tokenize_code_bert(bench: Bench) -> Iterator[Result]:
    return _code(bench, "BERT")


def _steady(bench: Bench, name: str) -> Iterator[Result]:
    """The steady rate leaves out the time of the same job on one short document. Word caches still start empty."""
    corpus, crumb = bench.inputs.whole(name), bench.inputs.crumb(name)

    def rate(whole: Callable[[], Run], start_up: Callable[[], Run]) -> float:
        long, short = bench.by_turns(whole, start_up)
        if long.seconds < 1.1 * short.seconds:
            raise Failure(f"the machine is too noisy to tell the work of {long.who} from its start-up")
        return corpus.stat().st_size / MB / (long.seconds - short.seconds)

    for model in ("GPT-2", "Mistral"):
        ours, peers, notes = race(bench, corpus, model)
        yield speedup(f"tokenize {name}, {model}: whole process", ours, peers[0], None, notes)
        jobs = [_entrants(bench, path, model) for path in (corpus, crumb)]
        rates = {peer.who: rate(*(partial(bench.peer, peer.who, *job[peer.who]) for job in jobs)) for peer in peers}
        own = rate(*(partial(tokenize, bench, path, model) for path in (corpus, crumb)))
        best, notes = max(rates, key=rates.__getitem__), [f"{who} {rates[who]:.0f} MB/s" for who in rates]
        figure = f"{own:.0f} MB/s, {own / rates[best]:.2f}× {best}"
        is_tie = 1 / NOISE < own / rates[best] < NOISE
        yield Result("the same, steady rate", figure + ", a tie" * is_tie, notes=notes)


@row
def tokenize_cjk(bench: Bench) -> Iterator[Result]:
    return _steady(bench, "cjk")


@row
def tokenize_multi(bench: Bench) -> Iterator[Result]:
    return _steady(bench, "multi")


@row
def tokenize_hard(bench: Bench) -> Iterator[Result]:
    """The inputs that encoders do worst on."""
    inputs = bench.inputs
    prose = inputs.whole("prose")
    cases = {
        "20 MB of DNA": (inputs.dna(20), None),
        "each line of 60 MB of prose as a document": (inputs.by_line(inputs.head("prose", 60)), None),
        "prose in gzip": (prose, inputs.gzipped(prose)),
        "prose in Parquet": (prose, inputs.parquet(prose)),
        "one short document (start-up)": (inputs.crumb("prose"), None),
    }
    for name, (corpus, form) in cases.items():
        ours, peers, notes = race(bench, corpus, "GPT-2", form)
        yield speedup(f"tokenize {name}, GPT-2", ours, peers[0], None, notes)


@row
def tokenize_exactly(bench: Bench) -> Iterator[Result]:
    for model in ("T5", "XLM-R", "BERT"):
        for name in ("multi", "cjk"):
            corpus = bench.inputs.whole(name)
            ours = tokenize(bench, corpus, model)
            require_exact(ours, bench.inputs.tokenizer(model), enumerate(documents_of(corpus)))
            yield Result(f"every id of {name}, {model}, against tokenizers", "equal", "equal", True, ours)
