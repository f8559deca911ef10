"""A job declares the kernels that it calls, all at once before it starts, and few others."""

from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.command import write_jsonl
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill.counts.counter import WordCounter
from tokenmill.execution import compiling
from tokenmill.jit.kernels import Kernel

DOCUMENTS = [*stdlib_documents(40_000), *messy_documents(0, 20)]
SIZE = 1500


def train(like, corpus="a.jsonl", **options):
    return lambda: tokenmill.train(corpus, like=like, vocab_size=SIZE, **options)


JOBS = {
    **{f"train {like}": train(like) for like in ("llama3", "gpt2", "o200k", "deepseek", "mistral", "bert", "unigram")},
    "train on text": train("gpt2", "a.txt"),
    "train on a list": train("qwen2", DOCUMENTS),
    "train with parity": lambda: train("gpt2", tokenmill.Corpus("a.jsonl", "a.parquet"), parity=[1, 1])(),
    "train superwords": train("llama3", superwords=0.1),
    "train on counts": lambda: train("gpt2", tokenmill.Counts.load("counts"))(),
    "count": lambda: tokenmill.count("a.parquet", like="gemma"),
    "count with a filter": lambda: tokenmill.count("a.jsonl", where="length(text) > 9"),
    "compare": lambda: tokenmill.compare("llama3", "unigram", "bert", on="a.jsonl"),
    "tokenize with columns": lambda: tokenmill.tokenize("a.jsonl", "llama3", "kept", keep=["text"]),
    "decontaminate": lambda: tokenmill.decontaminate(tokenmill.Tokens.open("store")[::2], against="a.jsonl"),
    "search": lambda: tokenmill.Tokens.open("store").search("import"),
    "dedup": lambda: tokenmill.dedup("twice", near=0.8),
    "tokenize a table": lambda: tokenmill.tokenize(pa.table({"text": DOCUMENTS}), "llama3", "table"),
}
# These first check the columns, or load the counts.
WITH_EARLY_STEP = ("count with a filter", "tokenize with columns", "train on counts")
for name in ("llama3", "unigram", "bert"):
    JOBS[f"tokenize {name}"] = lambda name=name: tokenmill.tokenize("a.jsonl", name, f"{name}-tokens")
    JOBS[f"extend {name}"] = lambda name=name: tokenmill.extend("a.txt", name, add=20)
    JOBS[f"prune {name}"] = lambda name=name: tokenmill.prune("a.txt", name, vocab_size=SIZE - 100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    write_jsonl(folder / "a.jsonl", DOCUMENTS)
    (folder / "a.txt").write_text("\n".join(DOCUMENTS))
    pq.write_table(pa.table({"text": DOCUMENTS}), folder / "a.parquet")
    for like in ("llama3", "unigram", "bert"):
        tokenmill.train(DOCUMENTS, like=like, vocab_size=SIZE, output=folder / like)
    tokenmill.count(DOCUMENTS, like="gpt2", output=folder / "counts")
    tokenmill.tokenize(DOCUMENTS, folder / "llama3", folder / "store")
    tokenmill.tokenize([*DOCUMENTS * 2, DOCUMENTS[0] + "!"], folder / "llama3", folder / "twice")
    return folder


@pytest.fixture
def seen(folder, monkeypatch):
    """Each set of kernels that would be a phase of compiling on a new machine, and the kernels that were called."""
    seen = SimpleNamespace(phases=[], called=set(), undeclared=set())
    compile_missing, call = compiling.compile_missing, Kernel.__call__

    def record_declared(kernels, *rest):
        if new := {kernel.name for kernel in kernels}.difference(*seen.phases):
            seen.phases.append(new)
        compile_missing(kernels, *rest)

    def record_call(kernel, *arguments):
        seen.called.add(kernel.name)
        seen.undeclared |= {kernel.name}.difference(*seen.phases)
        return call(kernel, *arguments)

    monkeypatch.setattr(compiling, "compile_missing", record_declared)
    monkeypatch.setattr(Kernel, "__call__", record_call)
    monkeypatch.chdir(folder)
    return seen


@pytest.mark.parametrize("job", JOBS)
def test_a_job_declares_what_it_calls(seen, job):
    JOBS[job]()
    assert seen.undeclared == set()
    assert len(seen.phases) == (2 if job in WITH_EARLY_STEP else 1)
    assert sum(map(len, seen.phases)) <= 1.75 * len(seen.called)  # Some are for input that these jobs lack.


def test_an_undeclared_kernel_is_noticed_here_and_still_runs(seen, monkeypatch):
    declared = tokenmill.count("a.txt").summary["words"]
    seen.phases.clear()
    monkeypatch.setattr(WordCounter, "uses", ())
    assert tokenmill.count("a.txt").summary["words"] == declared
    assert any(name.endswith(":_count") for name in seen.undeclared)
