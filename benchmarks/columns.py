"""The rows on what kept columns and conditions cost."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import tokenmill
from benchmarks.harness import Bench, Failure, Result, Run, row

KEEP, WHERE = "id,url,meta.score", "language = 'en' and meta.score >= 0"  # Every row passes, so the work is equal.
MOST_SLOWER = 1.15
LINES = "each line of 100 MB of code"  # The worst case, in which the kept values outweigh the text.


def _tokenize(bench: Bench, corpus: Path, *flags: str) -> Run:
    return bench.tokenmill("tokenize", corpus, "--tokenizer", bench.inputs.tokenizer("GPT-2"), *flags)


def _corpora(bench: Bench) -> dict[str, Path]:
    inputs, code = bench.inputs, bench.inputs.whole("code")
    corpora = {
        "code": code,
        "code in pages of 3 kB": inputs.in_pages(code),
        LINES: inputs.by_line(inputs.head("code", 100)),
    }
    return {name: inputs.with_fields(corpus) for name, corpus in corpora.items()}


def _slowdown(job: str, ours: Run, other: Run, most: float | None) -> Result:
    counts = [[json.loads(run.printed())[name] for name in ("documents", "tokens")] for run in (ours, other)]
    if counts[0] != counts[1]:
        raise Failure(f"{job}: the runs stored {counts[0]} and {counts[1]} documents and tokens")
    ratio, note = ours.seconds / other.seconds, f"{ours.processor_seconds / other.processor_seconds:.2f}× the CPU time"
    target, met = (f"at most {most:g}×", ratio <= most) if most else ("", None)
    return Result(job, f"{ratio:.2f}× the time", target, met, ours, other, [note])


@row
def columns_kept(bench: Bench) -> Iterator[Result]:
    for name, corpus in _corpora(bench).items():
        job = partial(_tokenize, bench, corpus)
        plain, kept, filtered = bench.by_turns(job, partial(job, "--keep", KEEP), partial(job, "--where", WHERE))
        tokens = tokenmill.Tokens.open(kept.out)
        if tokens.origin(len(tokens) - 1)["id"] != f"<urn:uuid:{len(tokens) - 1:032x}>":
            raise Failure("the last document has another row's columns")
        most = None if name == LINES else MOST_SLOWER
        yield _slowdown(f"tokenize {name} with three kept columns, against none", kept, plain, most)
        yield _slowdown("the same with a condition on two columns", filtered, plain, None)
        for run in (plain, kept, filtered):
            bench.discard(run)
