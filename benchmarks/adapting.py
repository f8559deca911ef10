"""The rows on pruning a vocabulary, and on what a model loses when it follows. Their jobs are in adapting_jobs.py."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

import tokenmill
from benchmarks.harness import Bench, Failure, Result, row, speedup
from benchmarks.peers import documents_of

SIZE = 32_000
TRIMBED_PYTHON = Path(__file__).parents[1] / ".venv-trimbed/bin/python"  # It needs Python 3.12, and its own versions.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED_CHARACTERS = 600  # Of each held-out document.
SCORED_DOCUMENTS = 14


def _tokens(tokenizer: Path, texts: list[str]) -> tuple[int, int]:
    """The number of tokens, and of unknown ones among them, which would hide a loss."""
    loaded = tokenmill.Tokenizer.load(tokenizer)
    encoded, unknown = loaded.encode_batch(texts), loaded.token_to_id("<unk>")
    return sum(map(len, encoded)), sum(int((ids == unknown).sum()) for ids in encoded)


def _cost(job: str, before: tuple[int, int], after: tuple[int, int]) -> Result:
    cost = after[0] / before[0] - 1
    notes = [f"{before[0]:,} to {after[0]:,} tokens", f"unknown: {before[1]:,} to {after[1]:,}"]
    return Result(f"{job}: held-out tokens", f"{cost:+.2%}", "under 2%", cost < 0.02, notes=notes)


@row
def prune(bench: Bench) -> Iterator[Result]:
    corpus, held_out, size = bench.inputs.head("prose"), bench.inputs.held_out("prose"), bench.inputs.vocabulary(SIZE)
    for name in ("Llama 3", "XLM-R"):
        old = bench.inputs.tokenizer(name)
        ours = bench.tokenmill("prune", corpus, "--tokenizer", old, "--vocab-size", size)
        job, before = f"prune {name} to {size:,} on prose", _tokens(old, held_out)
        yield _cost(job, before, _tokens(ours.out, held_out))

        if not TRIMBED_PYTHON.exists():
            raise Failure("trimbed is not installed; give `make bench` a TRIMBED_PYTHON of version 3.12 or 3.13")
        peer = bench.run_once("trimbed", TRIMBED_PYTHON, "-m", "benchmarks.adapting_jobs", "trim", corpus, old, size)
        kept = tokenizers.Tokenizer.from_file(str(peer.out / "tokenizer.json")).get_vocab_size()
        cost = _tokens(peer.out / "tokenizer.json", held_out)[0] / before[0] - 1
        yield speedup(job, ours, peer, 10, [f"trimbed keeps {kept:,} tokens, for {cost:+.2%} held-out tokens"])


def _is_russian(text: str) -> bool:
    mostly = 2 * len(re.findall("[а-яёА-ЯЁ]", text)) > len(text)
    return mostly and bool(re.search("[ыэ]", text)) and not re.search("[іїєўјљњџәөүһқңғ]", text)


def _russian(bench: Bench) -> tuple[list[str], list[str]]:
    """The Russian documents of `multi`: those to learn from, and every tenth, which is held out."""
    russian = list(filter(_is_russian, documents_of(bench.inputs.whole("multi"))))
    return [text for at, text in enumerate(russian) if at % 10], russian[::10]


@row
def prune_russian(bench: Bench) -> Iterator[Result]:
    (learned, held_out), size = _russian(bench), bench.inputs.vocabulary(SIZE)
    for name in ("Llama 3", "XLM-R"):
        old, new = bench.inputs.tokenizer(name), bench.work / f"russian {name}"
        tokenmill.prune(learned, old, vocab_size=size, output=new, quiet=True)
        yield _cost(f"prune {name} to {size:,} on Russian", _tokens(old, held_out), _tokens(new, held_out))


@row
def transplant(bench: Bench) -> Iterator[Result]:
    """Bits per byte with no training, on the middle of some held-out documents."""
    (learned, russian), prose = _russian(bench), bench.inputs.head("prose", 30)
    old, english = tokenmill.Tokenizer.load(MODEL), bench.inputs.held_out("prose")
    changes = {
        "pruned to 16,000, on prose": (tokenmill.prune(prose, old, vocab_size=16_000, quiet=True), english),
        "with 4,000 more tokens, on Russian": (tokenmill.extend(learned, old, add=4000, quiet=True), russian),
        "retrained, on prose": (tokenmill.train(prose, like=old, vocab_size=old.vocab_size, quiet=True), english),
    }
    model = Path(hf_hub_download(MODEL, "model.safetensors")).parent  # Loading its tokenizer has fetched the rest.
    for number, (name, (new, texts)) in enumerate(changes.items()):
        folder = bench.work / f"transplanted-{number}"
        new.save(folder)
        middles = [text[len(text) // 2 :][:SCORED_CHARACTERS] for text in texts[:SCORED_DOCUMENTS]]
        (folder / "texts.json").write_text(json.dumps(middles))
        run = bench.run_once("tokenmill", sys.executable, "-m", "benchmarks.adapting_jobs", "score", model, folder)
        before, after = json.loads(run.printed())
        yield Result(f"transplant SmolLM2-135M {name}", f"{before:.2f} to {after:.2f} bits per byte")
