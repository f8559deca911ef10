"""The row on `tokenize --dry-run`. The true figures come from the runs that other rows time."""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.conversations import _conversations, _flags
from benchmarks.encoding import AS_PEERS_DO, tokenize
from benchmarks.harness import COMPILE_NOTICE, Bench, Result, Run, row
from benchmarks.inputs import FORMS
from benchmarks.peers import documents_of

MAX_ERROR, MAX_SECONDS = 0.05, 3


def _as_csv(bench: Bench, corpus: Path) -> Path:
    def write(path: Path) -> None:
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(documents_of(corpus))])

    return bench.inputs._made(f"{corpus.stem}.csv", write)


def _compare(bench: Bench, name: str, real: Run, corpus: Path, *flags: object) -> Result:
    """One run, not the best of several: its sample depends on the time."""
    command = "-m", "tokenmill", "tokenize", corpus, *flags, "-o", "out", "--dry-run", "--json"
    run = bench.run_once("tokenmill", sys.executable, *command)
    if COMPILE_NOTICE in run.printed("stderr"):
        run = bench.run_once("tokenmill", sys.executable, *command)
    dry, true = json.loads(run.printed()), json.loads(real.printed())
    tokens, documents = (dry[count] / true[count] - 1 for count in ("tokens", "documents"))
    margin = "no margin" if dry["margin"] is None else f"a margin of {dry['margin']:.1%}"
    notes = [f"{margin}, from {dry['read_share']:.0%} of the source", f"documents {documents:+.1%}"]
    met = abs(tokens) < MAX_ERROR and run.seconds < MAX_SECONDS
    return Result(f"dry run, {name}", f"tokens {tokens:+.1%}", "within 5%, under 3 s", met, run, notes=notes)


@row
def dry_run(bench: Bench) -> Iterator[Result]:
    inputs = bench.inputs
    code, prose = inputs.whole("code"), inputs.whole("prose")
    cases = [(name, inputs.whole(name), inputs.whole(name)) for name in ("code", "prose", "multi", "cjk")]
    cases += [(f"code in {FORMS[form]}", code, inputs.as_files(code, form)) for form in ("zst", "gz", "parquet")]
    forms = {"gzip": inputs.gzipped, "Parquet": inputs.parquet, "Arrow": inputs.dataset}
    cases += [(f"prose in {name}", prose, make(prose)) for name, make in forms.items()]
    cases += [("prose in CSV", prose, _as_csv(bench, prose)), ("prose as plain text", *[inputs.plain(prose)] * 2)]
    flags = "--tokenizer", inputs.tokenizer("GPT-2"), *AS_PEERS_DO
    reals = {corpus: tokenize(bench, corpus, "GPT-2") for corpus in {corpus for _, corpus, _ in cases}}
    for name, corpus, form in cases:
        yield _compare(bench, name, reals[corpus], form, *flags)
    corpus, flags = _conversations(bench, 100), _flags(bench, "Llama 3.1")
    yield _compare(bench, "conversations", bench.tokenmill("tokenize", corpus, *flags), corpus, *flags)
