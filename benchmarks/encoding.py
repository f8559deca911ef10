"""The rows on tokenizing."""

import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.checks import require_exact, same_ids
from benchmarks.harness import GB, Bench, Entrants, Failure, Result, Run, row, speedup
from benchmarks.inputs import FORMS, MB
from benchmarks.peers import documents_of

ENCODERS = {
    "gigatoken": "encode_gigatoken",
    "snaptokens": "encode_snaptokens",
    "tokenizers 1.0": "encode_tokenizers",
    "tokie": "encode_tokie",
}
NAMES = {"qwen3.5": "Qwen 3.5", "deepseek-v3": "DeepSeek"}
FILES_PER_CALL = 3  # Of 20 MB each. With 2 or 6, gigatoken is as fast.
WRITE_BYTES = 4 << 20
NOISE = 1.25  # A ratio can move by this much from run to run.
AS_PEERS_DO = ("--parse-special", "--no-bos", "--no-eos")


def tokenize(bench: Bench, corpus: Path, model: str, *flags: object, keep: bool = True) -> Run:
    """An untimed job on one document comes first, and leaves the tokenizer's tables in the cache."""
    options = "--tokenizer", bench.inputs.tokenizer(model), *AS_PEERS_DO
    warm_up = "-m", "tokenmill", "tokenize", bench.inputs.crumb("prose"), *options, "-o", "out"
    bench.run_once("warm-up", sys.executable, *warm_up)
    return bench.tokenmill("tokenize", corpus, *options, *flags, keep=keep)


def _entrants(bench: Bench, source: Path, model: str) -> Entrants:
    """Only gigatoken can read compressed files or Parquet. It gets a folder both in parts and at once."""
    able = list(ENCODERS) if source.name.endswith(("jsonl", ".txt")) else ["gigatoken"]
    entrants = {who: (ENCODERS[who], source, bench.inputs.tokenizer(model) / "tokenizer.json") for who in able}
    few = {"gigatoken (in parts)": (*entrants["gigatoken"], FILES_PER_CALL)} if source.is_dir() else {}
    return few | entrants


def race(bench: Bench, corpus: Path, model: str, form: Path | None = None) -> tuple[Run, list[Run], list[str]]:
    """tokenmill's run, the peers' with the fastest first, and notes.

    All read `corpus`, or else that `form` of it.
    """
    job, folder = partial(tokenize, bench, form or corpus, model), bench.inputs.tokenizer(model)
    entrants = _entrants(bench, form or corpus, model)
    ours, peers, notes = bench.race(job, lambda _: entrants, lambda run: max(12 * run.seconds, 5))
    return ours, peers, notes + [same_ids(ours, peer, folder, corpus) for peer in peers if not peer.stopped]


def _in_files(bench: Bench, name: str, model: str, times: float, form: str = "jsonl") -> Result:
    corpus = bench.inputs.whole(name)
    ours, peers, notes = race(bench, corpus, model, bench.inputs.as_files(corpus, form))
    bench.discard(ours)
    job = f"tokenize {name}, {NAMES.get(model, model)}" + f", {FORMS[form]}" * (form != "jsonl")
    return speedup(job, ours, peers[0], times, notes, under=GB)


def _in_all_forms(bench: Bench, model: str) -> Iterator[Result]:
    for name in ("prose", "code"):
        for form, times in (("jsonl", 2.25), ("zst", 2.25), ("parquet", 1.75)):
            yield _in_files(bench, name, model, times, form)


@row
def tokenize_llama3(bench: Bench) -> Iterator[Result]:
    return _in_all_forms(bench, "Llama 3")


@row
def tokenize_qwen(bench: Bench) -> Iterator[Result]:
    return _in_all_forms(bench, "qwen3.5")


@row
def tokenize_deepseek(bench: Bench) -> Iterator[Result]:
    return _in_all_forms(bench, "deepseek-v3")


@row
def tokenize_tekken(bench: Bench) -> Iterator[Result]:
    return _in_all_forms(bench, "Tekken")


@row
def tokenize_disk(bench: Bench) -> Iterator[Result]:
    """No peer writes its ids. This is the time of writing as many bytes as tokenmill does, and of nothing else."""
    ours = tokenize(bench, bench.inputs.whole("code"), "Llama 3", "--overwrite")  # No other row discards this one.
    size = sum(path.stat().st_size for path in ours.out.glob("*.bin"))
    bench.discard(ours)
    flags = f"bs={WRITE_BYTES}", f"count={size // WRITE_BYTES}", "oflag=direct", "conv=fsync"
    disk = bench.run("dd", shutil.which("dd"), "if=/dev/zero", "of=out", *flags)
    disk.out.unlink()
    figure = f"{disk.seconds / ours.seconds:.0%} of tokenizing"
    yield Result(f"write {size / MB:,.0f} MB, the size of the code's ids with Llama 3", figure, ours=ours, peer=disk)


@row
def tokenize_gpt2(bench: Bench) -> Iterator[Result]:
    yield _in_files(bench, "code", "GPT-2", 3)


@row
def tokenize_mistral(bench: Bench) -> Iterator[Result]:
    yield _in_files(bench, "code", "Mistral", 8)


@row
def tokenize_t5(bench: Bench) -> Iterator[Result]:
    yield _in_files(bench, "code", "T5", 6)


@row
def tokenize_bert(bench: Bench) -> Iterator[Result]:
    yield _in_files(bench, "code", "BERT", 6)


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
    cases = {
        "20 MB of DNA, GPT-2": (inputs.dna(20), "GPT-2", 1),
        "each line of 60 MB of prose, GPT-2": (inputs.by_line(inputs.head("prose", 60)), "GPT-2", None),
        "one short document, GPT-2": (inputs.crumb("prose"), "GPT-2", 1),
        "one short document, Llama 3": (inputs.crumb("prose"), "Llama 3", 1),
    }
    for name, (corpus, model, times) in cases.items():
        ours, peers, notes = race(bench, corpus, model)
        yield speedup(f"tokenize {name}", ours, peers[0], times, notes)


@row
def tokenize_exactly(bench: Bench) -> Iterator[Result]:
    for model in ("T5", "XLM-R", "BERT"):
        for name in ("multi", "cjk"):
            corpus = bench.inputs.whole(name)
            ours = tokenize(bench, corpus, model)
            require_exact(ours, bench.inputs.tokenizer(model), enumerate(documents_of(corpus)))
            yield Result(f"every id of {name}, {model}, against tokenizers", "equal", "equal", True, ours)
