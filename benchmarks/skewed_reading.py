"""The rows on input whose shape would make a reader pass the budget. Each job must stay inside it, or refuse."""

import io
import lzma
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from benchmarks.harness import Bench, Result, row
from benchmarks.skewed_budgets import MIB, follow_refusals


def _text(size: int) -> str:
    return np.random.default_rng(0).choice(np.frombuffer(b"abcd ", np.uint8), size).tobytes().decode()


def _short_then_long_rows(path: Path, scaled: Callable[[int], int]) -> None:
    text = _text(100_000)
    texts = ["short"] * 22_000 + [f"{number} {text}" for number in range(scaled(10_000))]
    pq.write_table(pa.table({"text": texts}), path)


def _run_of_huge_rows(path: Path, scaled: Callable[[int], int]) -> None:
    """Pages are small, so only the number of rows that are decoded at once matters."""
    text = _text(scaled(900_000))
    texts = ["short"] * 22_000 + [f"{number} {text}" for number in range(400)]
    pq.write_table(pa.table({"text": texts}), path, write_batch_size=1, compression="zstd")


def _books(write: Callable[[pa.Table, Path], None], folder: Path, scaled: Callable[[int], int]) -> None:
    """Four files, each with one page or record batch of 225 MB."""
    folder.mkdir()
    text = _text(scaled(220_000))
    for file in range(4):
        table = pa.table({"text": [f"{file} {number} {text}" for number in range(1024)]})
        write(table, folder / f"{file}{folder.suffixes[0]}")


def _write_stream(table: pa.Table, path: Path, compression: str | None = None) -> None:
    with pa.ipc.new_stream(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)


def _after_small_pages(table: pa.Table, path: Path) -> None:
    notes = pa.table({"text": [f"{number} {'a note ' * 160}" for number in range(10 * 1024)]})
    if path.suffix == ".parquet":
        pq.write_table(pa.concat_tables([notes, table]), path, use_dictionary=False)
    else:
        _write_stream(pa.Table.from_batches([*notes.to_batches(1024), *table.to_batches()]), path)


def _tiny_members(path: Path, scaled: Callable[[int], int]) -> None:
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as archive:
        for number in range(scaled(200_000)):
            member, content = tarfile.TarInfo(f"notes/{number}.txt"), f"note number {number}".encode()
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _large_dictionary(path: Path, scaled: Callable[[int], int]) -> None:
    """With enough text to fill it."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 512 * MIB}]
    row = f'{{"text": "{_text(10_000)}"}}\n'.encode()
    with lzma.open(path, "wb", filters=filters) as file:
        file.writelines([row] * scaled(55_000))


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
_EIGHT = ("--threads", 8)
_PARQUET_BOOKS = ("4 Parquet files of books, 8 threads", "books.parquet", partial(_books, pq.write_table), _EIGHT)
_ARROW_BOOKS = ("4 Arrow files of books, 8 threads", "books.arrow", partial(_books, _write_stream), _EIGHT)
_ROWS = [
    ("Parquet with 22,000 short rows, then 10,000 of 100 kB", "skewed.parquet", _short_then_long_rows, ()),
    ("Parquet with 22,000 short rows, then 400 of 900 kB", "sudden.parquet", _run_of_huge_rows, ()),
    ("a JSON row with 1.5 GB of spaces, from zstd", "spaces.jsonl.zst", _row_of_spaces, ()),
    ("31 million empty lines", "empty-lines.txt", _empty_lines, ("--documents", "line")),
]
_write_packed = partial(_write_stream, compression="zstd")
_PAGES = [
    _PARQUET_BOOKS,
    _ARROW_BOOKS,
    ("4 Arrow files of books in zstd batches, 8 threads", "packed.arrow", partial(_books, _write_packed), _EIGHT),
    ("4 Parquet files of notes, then books, 8 threads", "late.parquet", partial(_books, _after_small_pages), _EIGHT),
    ("4 Arrow files of notes, then books, 8 threads", "late.arrow", partial(_books, _after_small_pages), _EIGHT),
]
_ARCHIVES = [
    ("a tar of 200,000 tiny files", "notes.tar", _tiny_members, ()),
    ("xz with a 512M dictionary", "dictionary.jsonl.xz", _large_dictionary, ()),
]


def _made(bench: Bench, name: str, write: Callable[..., None]) -> Path:
    return bench.inputs._made(name, partial(write, scaled=bench.inputs.number))


def _tokenize(bench: Bench, job: str, *arguments: object) -> Iterator[Result]:
    return follow_refusals(bench, job, "tokenize", *arguments, "--tokenizer", bench.inputs.tokenizer("GPT-2"))


def _tokenize_each(bench: Bench, cases: list[tuple]) -> Iterator[Result]:
    for job, name, write, flags in cases:
        yield from _tokenize(bench, job, _made(bench, name, write), *flags)


@row
def memory_rows(bench: Bench) -> Iterator[Result]:
    """No budget makes the CSV file readable, so its refusal is not followed."""
    yield from _tokenize_each(bench, _ROWS)
    unclosed = _made(bench, "unclosed.csv", _unclosed_quote)
    yield next(_tokenize(bench, "a CSV of 150 MB with one unclosed quote", unclosed))


@row
def memory_pages(bench: Bench) -> Iterator[Result]:
    return _tokenize_each(bench, _PAGES)


@row
def memory_archives(bench: Bench) -> Iterator[Result]:
    return _tokenize_each(bench, _ARCHIVES)


class _RangeHandler(SimpleHTTPRequestHandler):
    """Serves a range of a file where one is asked for, as an object store does."""

    def do_GET(self) -> None:
        path = Path(self.translate_path(self.path))
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        size = path.stat().st_size
        start, stop = int(first), min(int(last or size) + 1, size)
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.end_headers()
        with path.open("rb") as file, suppress(ConnectionError):
            self.connection.sendfile(file, start, stop - start)

    def log_message(self, *_: object) -> None:
        """Nothing is logged."""


@contextmanager
def _served(folder: Path) -> Iterator[list[str]]:
    """The URLs of the folder's files."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_RangeHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}/{file.name}" for file in sorted(folder.iterdir())]
        finally:
            server.shutdown()


@row
def memory_remote_pages(bench: Bench) -> Iterator[Result]:
    for job, name, write, flags in (_PARQUET_BOOKS, _ARROW_BOOKS):
        with _served(_made(bench, name, write)) as urls:
            yield from _tokenize(bench, f"{job}, over HTTP", *urls, *flags)
