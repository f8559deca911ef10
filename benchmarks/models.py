"""The rows on today's models: large vocabularies, and their split patterns."""

import json
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.checks import same_merges, shared_tokens
from benchmarks.encoding import tokenize
from benchmarks.harness import GB, Bench, Entrants, Result, Run, row, speedup
from benchmarks.inputs import PIPELINES

LARGE = 128_000
SLOWEST_PEER = 8  # Times tokenmill's time. A training peer is stopped there.


@row
def models_pipelines(bench: Bench) -> Iterator[Result]:
    """Each distinct pipeline with a vocabulary of its own, trained on the text. Superwords are no single words."""
    corpus, seen, ratios = bench.inputs.head("code", 300), [], {}
    for name, steps in PIPELINES.items():
        if steps not in seen and name not in ("superbpe", "superbpe-paper"):
            seen.append(steps)
            jobs = (partial(tokenize, bench, corpus, model, keep=False) for model in (name, "smollm3"))
            own, llama3 = bench.by_turns(*jobs)
            ratios[name] = own.seconds / llama3.seconds
    worst, notes = max(ratios, key=ratios.__getitem__), [f"{name} {ratio:.2f}" for name, ratio in ratios.items()]
    job, figure = f"the slowest of {len(ratios)} published pipelines, 300 MB of code", f"{ratios[worst]:.2f} ({worst})"
    yield Result(job, f"{figure} of Llama 3's time", "1.5 at most", ratios[worst] <= 1.5, notes=notes)


@row
def models_train(bench: Bench) -> Iterator[Result]:
    """rustbpe takes one pattern, and DeepSeek splits by three in turn. gigabpe and gigatoken know only GPT-2's."""
    code, size = bench.inputs.whole("code"), bench.inputs.vocabulary(LARGE)
    for like in ("llama3", "deepseek"):
        job = partial(bench.tokenmill, "train", code, "--like", like, "--vocab-size", size)
        entrants = partial(_trainers, bench, code, size, like)
        ours, peers, notes = bench.race(job, entrants, lambda run: SLOWEST_PEER * run.seconds)
        check = {"tokenizers": same_merges, "rustbpe": shared_tokens}
        notes += [check[peer.who](ours, peer) for peer in peers if not peer.stopped]
        yield speedup(f"train `--like {like}`, {size:,} ids, code", ours, peers[0], 5, notes, under=GB)


def _trainers(bench: Bench, corpus: Path, size: int, like: str, ours: Run) -> Entrants:
    """They take the pipeline from a copy of tokenmill's result, so that their commands are the same in every round."""
    base = shutil.copytree(ours.out, bench.work / f"like-{like}", dirs_exist_ok=True)
    rustbpe = {"rustbpe": ("train_rustbpe", corpus, size, _pattern_of(base))} if like == "llama3" else {}
    return rustbpe | {"tokenizers": ("train_tokenizers", corpus, base)}


def _pattern_of(folder: Path) -> str:
    steps = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]["pretokenizers"]
    return steps[0]["pattern"]["Regex"]
