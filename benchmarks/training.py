"""The rows on training. Slow peers get a slice, and tokenmill the same one, where its start-up weighs more."""

import json
import re
import sys
from collections.abc import Iterator
from functools import partial, wraps
from pathlib import Path

from benchmarks.checks import (
    bytes_per_token,
    judge_of,
    same_merges,
    sentencepiece_of,
    shared_tokens,
    unigram_judge_of,
)
from benchmarks.harness import GB, Bench, Failure, Result, Row, Run, row, speedup
from benchmarks.inputs import lines_of
from benchmarks.peers import documents_of

SIZE = 32_768
MISTRAL_SETTINGS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
    "character_coverage": 0.99995,
}
# As in tokenizers and tokenmill: every character is kept, and a piece is any 16 characters within a word.
SAME_RULES = {
    "character_coverage": 1.0,
    "split_by_unicode_script": False,
    "split_by_number": False,
    "max_sentence_length": 1 << 20,
    "bos_id": -1,
    "eos_id": -1,
}


def train(bench: Bench, corpus: Path, like: object, *flags: object, size: int = SIZE) -> Run:
    return bench.tokenmill("train", corpus, "--like", like, "--vocab-size", bench.inputs.vocabulary(size), *flags)


def _sentencepiece(bench: Bench, corpus: Path, size: int, options: dict) -> Run:
    arguments = bench.inputs.plain(corpus), bench.inputs.vocabulary(size), json.dumps(options)
    return bench.peer("sentencepiece", "train_sentencepiece", *arguments)


def _run_once(function: Row) -> Row:
    """For a row whose gap is wide, or which is not about time: neither side takes the best of several runs."""

    @wraps(function)
    def run(bench: Bench) -> Iterator[Result]:
        repeats, bench.repeats = bench.repeats, 1
        try:
            yield from function(bench)
        finally:
            bench.repeats = repeats

    return run


def _byte_level(bench: Bench, corpus: Path, *names: str, limit: float = 120) -> tuple[Run, Run, list[str]]:
    """tokenmill's run, that of the fastest of these peers, and notes. Name the likely winner first."""
    inputs, size = bench.inputs, bench.inputs.vocabulary(SIZE)
    texts = {name: inputs.plain(corpus) if name == "gigabpe" else inputs.separated(corpus) for name in names}
    entrants = {name: (f"train_{name}", text, size) for name, text in texts.items()}
    ours, peers, notes = bench.race(partial(train, bench, corpus, "gpt2"), lambda _: entrants, lambda _: limit)
    return ours, peers[0], notes + [shared_tokens(ours, peer) for peer in peers if not peer.stopped]


def _quality(job: str, ours: float, theirs: dict[str, float], least: float, notes: list[str]) -> Result:
    best = max(theirs, key=theirs.__getitem__)
    figures = ", ".join(f"{who} {figure:.3f}" for who, figure in {"tokenmill": ours, **theirs}.items())
    gain = ours / theirs[best] - 1
    return Result(
        f"{job}: held-out bytes per token",
        f"{gain:+.2%} against {best}",
        f"{least:+.1%} or more",
        gain >= least,
        notes=[figures, *notes],
    )


@row
def train_gpt2_code(bench: Bench) -> Iterator[Result]:
    ours, peer, notes = _byte_level(bench, bench.inputs.whole("code"), "gigatoken", "gigabpe")
    yield speedup("train GPT-2-style BPE, code", ours, peer, 4, notes, under=GB)


@row
@_run_once
def train_gpt2_prose(bench: Bench) -> Iterator[Result]:
    ours, peer, notes = _byte_level(bench, bench.inputs.whole("prose"), "gigabpe", "gigatoken")
    yield speedup("train GPT-2-style BPE, prose", ours, peer, 2, notes)
    ours = train(bench, corpus := bench.inputs.head("prose", 10), "gpt2")
    upstream = bench.peer("tokenizers", "train_tokenizers", corpus, ours.out)
    yield speedup("the same on 10 MB, against tokenizers", ours, upstream, None, [same_merges(ours, upstream)])


@row
@_run_once
def train_gpt2_dna(bench: Bench) -> Iterator[Result]:
    ours, peer, notes = _byte_level(bench, bench.inputs.dna(2), "rustbpe", "gigatoken", "gigabpe", limit=15)
    yield speedup("train GPT-2-style BPE, 2 MB of DNA", ours, peer, None, notes)


@row
def train_mistral(bench: Bench) -> Iterator[Result]:
    corpus = bench.inputs.head("prose")
    ours, peer = train(bench, corpus, "mistral"), _sentencepiece(bench, corpus, SIZE, MISTRAL_SETTINGS)
    yield speedup("train Mistral-style BPE, prose: whole documents, against their lines", ours, peer, 20, [], under=GB)


@row
@_run_once
def train_mistral_quality(bench: Bench) -> Iterator[Result]:
    """sentencepiece cannot learn a newline or the indentation after it, so neither side sees or is scored on any."""
    head = bench.inputs.head("prose", 20)
    corpus = bench.work / f"{head.stem}-stripped.jsonl"
    with corpus.open("w") as file:
        file.writelines(f"{json.dumps({'text': line.strip()})}\n" for line in lines_of(documents_of(head)))
    held_out = [line.strip() for line in lines_of(bench.inputs.held_out("prose"))]
    ours = train(bench, corpus, "mistral")
    peer = _sentencepiece(bench, corpus, SIZE, MISTRAL_SETTINGS | {"max_sentence_length": 1 << 20})
    theirs = len("".join(held_out).encode()) / sum(map(len, sentencepiece_of(peer).encode(held_out)))
    job = "Mistral-style BPE, both trained and scored on stripped lines of 20 MB of prose"
    yield _quality(job, bytes_per_token(judge_of(ours.out), held_out), {peer.who: theirs}, -0.005, [])


@row
@_run_once
def train_mistral_unsplit(bench: Bench) -> Iterator[Result]:
    """tokenizers would learn from a special token's spelling, which tokenmill cuts out. So neither gets any."""
    corpus = bench.inputs.without(bench.inputs.head("prose", 1), "<unk>", "<s>", "</s>")
    ours = train(bench, corpus, "mistral", "--split", "pipeline")
    peer = bench.peer("tokenizers", "train_tokenizers", corpus, ours.out, limit=150)
    yield speedup("train Mistral-style BPE unsplit, 1 MB of prose", ours, peer, None, [same_merges(ours, peer)])


@row
def train_unigram(bench: Bench) -> Iterator[Result]:
    """Speed alone: the two have different default piece rules, so their vocabularies are not comparable."""
    corpus = bench.inputs.head("prose", 20)
    ours, peer = train(bench, corpus, "unigram", size=16_000), _sentencepiece(bench, corpus, 16_000, {})
    job = "train Unigram 16,000, 20 MB of prose, each under its default piece rules"
    yield speedup(job, ours, peer, 25, [], under=GB)


@row
@_run_once
def train_unigram_quality(bench: Bench) -> Iterator[Result]:
    """All three get the same lines, pipeline and piece rules. The slice is what tokenizers can finish."""
    inputs, base = bench.inputs, bench.inputs.unigram_base("identity", [])
    for name in ("prose", "multi", "cjk"):
        corpus, held_out = inputs.by_line(inputs.head(name, 1)), list(lines_of(inputs.held_out(name)))
        ours = train(bench, corpus, base, size=8_000)
        google = _sentencepiece(bench, corpus, 8_000, SAME_RULES)
        upstream = bench.peer("tokenizers", "train_tokenizers", corpus, ours.out, limit=15)
        judges = {google.who: unigram_judge_of(google, base)}
        if not upstream.stopped:
            judges[upstream.who] = judge_of(upstream.out)
        theirs = {who: bytes_per_token(judge, held_out) for who, judge in judges.items()}
        notes = [f"{run.who}: {run.cost()}" for run in (ours, google, upstream)]
        job = f"Unigram 8,000, 1 MB of {name}, all on the same lines and piece rules"
        yield _quality(job, bytes_per_token(judge_of(ours.out), held_out), theirs, 0, notes)


@row
@_run_once
def train_unigram_code(bench: Bench) -> Iterator[Result]:
    inputs = bench.inputs
    replaces = [{"type": "Replace", "pattern": {"String": quotes}, "content": '"'} for quotes in ("``", "''")]
    corpus = inputs.planted(inputs.head("code", 100), "a row with <UNK> in it")
    ours = train(bench, corpus, inputs.unigram_base("replacing", replaces), size=10_000)
    notes = [f"{judge_of(ours.out).get_vocab_size():,} pieces load in tokenizers"]
    job = "train Unigram 10,000 on 100 MB of code with `<UNK>`"
    yield Result(job, f"{ours.peak / GB:.2f} GB", "under 1 GB", ours.peak < GB, ours, notes=notes)


@row
@_run_once
def train_wordpiece(bench: Bench) -> Iterator[Result]:
    corpus, held_out = bench.inputs.head("prose", 20), bench.inputs.held_out("prose")
    ours = train(bench, corpus, "bert")
    peer = bench.peer("tokenizers", "train_tokenizers", corpus, ours.out)
    yield speedup("train WordPiece, 20 MB of prose", ours, peer, None, [])
    own, theirs = (bytes_per_token(judge_of(run.out), held_out) for run in (ours, peer))
    yield _quality("the same", own, {peer.who: theirs}, -0.005, [])


@row
@_run_once
def train_drop_in(bench: Bench) -> Iterator[Result]:
    """Both sides import transformers, load the base, read the same generator and save the result."""
    inputs = bench.inputs
    corpus, size = inputs.head("prose", 20), inputs.vocabulary(SIZE)
    ours, mistral = (bench.library("retrain", corpus, inputs.tokenizer(base), size) for base in ("GPT-2", "Mistral"))
    peer = bench.peer("transformers", "retrain_transformers", corpus, inputs.tokenizer("GPT-2"), size)
    own, theirs = (float(run.printed().split()[-1]) for run in (ours, peer))
    notes = [same_merges(ours, peer), f"the call alone: {own:.2f} s against {theirs:.1f} s, {theirs / own:.1f}×"]
    yield speedup("`train_new_from_iterator`, GPT-2 base, 20 MB of prose", ours, peer, None, notes)
    ratio = mistral.seconds / ours.seconds
    yield Result("the same, Mistral base", f"{ratio:.2f} of that time", "1.5 at most", ratio <= 1.5, mistral)


@row
@_run_once
def memory_many_ids(bench: Bench) -> Iterator[Result]:
    """Each training is refused once, and then given just the budget that its error names."""
    corpus, size = bench.inputs.head("multi", 10), 250_000
    for like in ("gpt2", "unigram"):
        command = "train", corpus, "--like", like, "--vocab-size", size, "--work-dir", "work", "-o", "out"
        refused = bench.run_once(
            "tokenmill", sys.executable, "-m", "tokenmill", *command, "--memory", "400M", check=False
        )
        if not (named := re.search(r"give --memory (\d+)M", refused.printed("stderr"))):
            raise Failure(f"{size:,} ids like {like} were not refused under 400M")
        ours, budget = bench.tokenmill(*command[:-2], "--memory", f"{named[1]}M"), int(named[1])
        job = f"train up to {size:,} ids like {like}, 10 MB of multi, at the `--memory` that its refusal names"
        yield Result(job, f"{ours.peak >> 20:,} MiB", f"{budget:,} at most", ours.peak <= budget << 20, ours)
