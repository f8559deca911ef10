"""The rows on input whose shape would make a reader pass the budget. Each job must stay inside it, or refuse."""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from benchmarks.harness import Bench, Result, row

MIB = 1 << 20
BUDGET_MIB = 400


def _short_then_long_rows(path: Path, scaled: Callable[[int], int]) -> None:
    letters = np.frombuffer(b"abcd ", np.uint8)
    text = np.random.default_rng(0).choice(letters, 100_000).tobytes().decode()
    texts = ["short"] * 22_000 + [f"{number} {text}" for number in range(scaled(10_000))]
    pq.write_table(pa.table({"text": texts}), path)


def _books(write: Callable[[pa.Table, Path], None], folder: Path, scaled: Callable[[int], int]) -> None:
    """Four files, each with one page or record batch of 225 MB."""
    folder.mkdir()
    text = np.random.default_rng(0).choice(np.frombuffer(b"abcd ", np.uint8), scaled(220_000)).tobytes().decode()
    for file in range(4):
        table = pa.table({"text": [f"{file} {number} {text}" for number in range(1024)]})
        write(table, folder / f"{file}{folder.suffixes[0]}")


def _write_stream(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table)


def _row_of_spaces(path: Path, scaled: Callable[[int], int]) -> None:
    with zstandard.open(path, "wb") as file:
        file.write(b'{"text": "first"}\n{"id": 1,')
        for _ in range(scaled(1500)):
            file.write(b" " * 1_000_000)
        file.write(b'"text": "second"}\n')


def _unclosed_quote(path: Path, scaled: Callable[[int], int]) -> None:
    path.write_bytes(b'id,text\n1,"never closed\n' + b"2,a row of some thirty bytes.\n" * scaled(5_000_000))


def _empty_lines(path: Path, scaled: Callable[[int], int]) -> None:
    path.write_bytes(b"first\n" + b"\n" * scaled(31_000_000))


# What it is, its file, how to write it, and the flags.
_CASES = [
    ("Parquet with 22,000 short rows, then 10,000 of 100 kB", "skewed.parquet", _short_then_long_rows, ()),
    ("4 Parquet files of books, 8 threads", "books.parquet", partial(_books, pq.write_table), ("--threads", 8)),
    ("4 Arrow files of books, 8 threads", "books.arrow", partial(_books, _write_stream), ("--threads", 8)),
    ("a JSON row with 1.5 GB of spaces, from zstd", "spaces.jsonl.zst", _row_of_spaces, ()),
    ("31 million empty lines", "empty-lines.txt", _empty_lines, ("--documents", "line")),
    ("a CSV of 150 MB with one unclosed quote", "unclosed.csv", _unclosed_quote, ()),
]


def _tokenize(bench: Bench, job: str, budget: int, *arguments: object) -> tuple[Result, int | None]:
    """The line for one run, and the budget that it asked for if it refused."""
    command = ("tokenize", *arguments, "--tokenizer", bench.inputs.tokenizer("GPT-2"), "--memory", f"{budget}M")
    run = bench.run_once("tokenmill", sys.executable, "-m", "tokenmill", *command, "-o", "out", check=False)
    is_done, asked = (run.out / "manifest.json").exists(), re.search(r"give --memory (\d+)M", run.printed("stderr"))
    bench.discard(run)
    figure = f"{run.peak / MIB:.0f} MiB" + ("" if is_done else ", and refused")
    met = run.peak <= budget * MIB and (is_done or "never closed" in run.printed("stderr") or bool(asked))
    return Result(f"`--memory {budget}M`: {job}", figure, f"{budget} at most", met, run), asked and int(asked[1])


@row
def memory_reading(bench: Bench) -> Iterator[Result]:
    """A job that is refused runs once more, with the budget that its error named."""
    for job, name, write, flags in _CASES:
        corpus = bench.inputs._made(name, partial(write, scaled=bench.inputs.number))
        result, asked = _tokenize(bench, job, BUDGET_MIB, corpus, *flags)
        yield result
        if asked:
            yield _tokenize(bench, job, asked, corpus, *flags)[0]
