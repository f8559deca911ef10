"""The inputs of the benchmark. Each is made once, from the real corpora or from a seed, and kept in the data folder."""

import gzip
import json
import random
import shutil
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from itertools import chain, count, islice
from pathlib import Path

import numpy as np
import orjson

from benchmarks.make_corpora import build
from benchmarks.peers import SEPARATOR, documents_of

MB = 1_000_000
HELD_OUT_BYTES = 2 * MB
SMALLEST_SLICE = 300_000
SMALLEST_VOCABULARY = 4_000
FILES = 60
FORMS = {"jsonl": "JSON Lines", "zst": "zstd", "gz": "gzip", "parquet": "Parquet"}
HUB = {
    "GPT-2": "openai-community/gpt2",
    "T5": "google-t5/t5-small",
    "BERT": "google-bert/bert-base-uncased",
    "XLM-R": "FacebookAI/xlm-roberta-base",
    "Llama 3": "HuggingFaceTB/SmolLM3-3B",
}
PIPELINES = json.loads((Path(__file__).parents[1] / "tests" / "support" / "pipelines.json").read_text())


class Inputs:
    """`scale` shrinks every input, and the vocabularies with them: for trying the benchmark itself."""

    def __init__(self, data: Path, scale: float) -> None:
        self._data, self._scale = data, scale
        self._folder = data / f"derived-{scale:g}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def number(self, full: int) -> int:
        return max(int(full * self._scale), 1)

    def vocabulary(self, full: int) -> int:
        return min(full, max(self.number(full), SMALLEST_VOCABULARY))

    def whole(self, name: str) -> Path:
        source = self._source(name)
        return source if self._scale == 1 else self.head(name, source.stat().st_size / MB)

    def head(self, name: str, megabytes: float | None = None) -> Path:
        """The first documents of a corpus, or all of them but those held out."""
        source = self._source(name)
        size = source.stat().st_size - HELD_OUT_BYTES
        size = max(self.number(int(min(size, (megabytes or size) * MB))), SMALLEST_SLICE)
        return self._written(f"{name}-{size}.jsonl", lambda: _up_to(size, _lines(source)))

    def short_documents(self, name: str, megabytes: float) -> Path:
        """The first documents of under 100 kB."""
        size = max(self.number(int(megabytes * MB)), SMALLEST_SLICE)
        lines = (line for line in _lines(self._source(name)) if len(line) < 100_000)
        return self._written(f"{name}-short-{size}.jsonl", lambda: _up_to(size, lines))

    def held_out(self, name: str) -> list[str]:
        """The last documents of a corpus."""
        with self._source(name).open("rb") as file:
            file.seek(-HELD_OUT_BYTES, 2)
            return [orjson.loads(line)["text"] for line in file.readlines()[1:]]

    def crumb(self, name: str) -> Path:
        """One short document: a job on it costs only its start-up."""
        return self._jsonl(f"{name}-crumb.jsonl", lambda: [self.held_out(name)[0][:1000]])

    def plain(self, corpus: Path) -> Path:
        """For peers that read lines of text."""
        return self._written(f"{corpus.stem}.txt", lambda: (f"{text}\n".encode() for text in documents_of(corpus)))

    def separated(self, corpus: Path) -> Path:
        """For peers that read documents from plain text."""
        return self._written(
            f"{corpus.stem}-separated.txt", lambda: (text.encode() + SEPARATOR for text in documents_of(corpus))
        )

    def by_line(self, corpus: Path) -> Path:
        """Each line as a document."""
        return self._jsonl(f"{corpus.stem}-lines.jsonl", lambda: lines_of(documents_of(corpus)))

    def in_pages(self, corpus: Path) -> Path:
        """Cut into documents of the length of a web page."""
        pages = (text[at : at + 3000] for text in documents_of(corpus) for at in range(0, len(text), 3000))
        return self._jsonl(f"{corpus.stem}-pages.jsonl", lambda: pages)

    def with_fields(self, corpus: Path) -> Path:
        """With made-up fields round each text, of the kinds that a web crawl has."""

        def rows() -> Iterator[bytes]:
            for number, text in enumerate(documents_of(corpus)):
                mixed = number * 0x9E3779B97F4A7C15 % (1 << 64)
                url = f"https://www.site{mixed % 99991}.example/articles/{mixed:x}.html"
                row = {"id": f"<urn:uuid:{number:032x}>", "text": text, "url": url, "language": "en"}
                meta = {"date": "2024-05-01T12:00:00Z", "score": mixed % 5000 / 1000}
                yield orjson.dumps(row | {"meta": meta}, option=orjson.OPT_APPEND_NEWLINE)

        return self._written(f"{corpus.stem}-fields.jsonl", rows)

    def planted(self, corpus: Path, text: str) -> Path:
        """With one more row."""
        return self._written(f"{corpus.stem}-planted.jsonl", lambda: chain([_row(text)], _lines(corpus)))

    def without(self, corpus: Path, *spellings: str) -> Path:
        """Only the documents that hold none of the spellings."""
        return self._jsonl(
            f"{corpus.stem}-without.jsonl",
            lambda: (text for text in documents_of(corpus) if not any(spelling in text for spelling in spellings)),
        )

    def gzipped(self, corpus: Path) -> Path:
        def write(path: Path) -> None:
            with corpus.open("rb") as source, gzip.open(path, "wb", compresslevel=6) as target:
                shutil.copyfileobj(source, target)

        return self._made(f"{corpus.name}.gz", write)

    def parquet(self, corpus: Path) -> Path:
        import pyarrow.parquet

        return self._made(
            f"{corpus.stem}.parquet",
            lambda path: pyarrow.parquet.write_table(_table(corpus, "text"), path, row_group_size=1000),
        )

    def as_files(self, corpus: Path, form: str) -> Path:
        """A folder of files of about equal size, each written with its tool's defaults."""
        import pyarrow.parquet

        def write(folder: Path) -> None:
            folder.mkdir()
            lines = _lines(corpus)
            for number in range(FILES):
                size = corpus.stat().st_size // FILES if number < FILES - 1 else corpus.stat().st_size
                rows = list(_up_to(size, lines))
                if form == "parquet":
                    table = pyarrow.table({"text": [orjson.loads(line)["text"] for line in rows]})
                    pyarrow.parquet.write_table(table, folder / f"{number:02}.parquet")
                elif form == "jsonl":
                    (folder / f"{number:02}.jsonl").write_bytes(b"".join(rows))
                else:
                    codec = pyarrow.Codec("zstd", 3) if form == "zst" else pyarrow.Codec("gzip", 6)
                    (folder / f"{number:02}.jsonl.{form}").write_bytes(codec.compress(b"".join(rows)))

        return self._made(f"{corpus.stem}-{form}", write)

    def dataset(self, corpus: Path) -> Path:
        """A `save_to_disk` folder with the column `content`."""
        import datasets

        datasets.disable_progress_bars()
        return self._made(
            f"{corpus.stem}.dataset",
            lambda path: datasets.Dataset(_table(corpus, "content"), fingerprint=corpus.stem).save_to_disk(path),
        )

    def dna(self, megabytes: int) -> Path:
        """Random reads of 10,000 bases."""
        rng, bases = np.random.default_rng(0), np.frombuffer(b"ACGT", np.uint8)
        reads = range(self.number(megabytes * 100))
        return self._jsonl(
            f"dna-{megabytes}.jsonl", lambda: (rng.choice(bases, 10_000).tobytes().decode() for _ in reads)
        )

    def distinct_words(self, millions: int) -> Path:
        """Words of seven letters, each once, in a scattered order, 10,000 to a document."""

        def document(first: int) -> str:
            numbers = np.arange(first, first + 10_000) * 1_000_000_007 % 26**7  # One to one: the factor is a prime.
            letters = numbers[:, None] // 26 ** np.arange(7) % 26 + ord("a")
            return np.insert(letters, 0, ord(" "), axis=1).astype(np.uint8).tobytes().decode()

        firsts = range(0, self.number(millions * MB), 10_000)
        return self._jsonl(f"words-{millions}.jsonl", lambda: map(document, firsts))

    def one_line_documents(self, millions: int) -> Path:
        """A text file of the lines of prose, over and over."""
        return self._written(
            f"lines-{millions}.txt",
            lambda: (
                f"{line}\n".encode() for line in islice(lines_of(self._endless_prose()), self.number(millions * MB))
            ),
        )

    def scored_lines(self, millions: int) -> Path:
        """The same lines as JSON Lines, each with a `score` from 0 to 4."""

        def rows() -> Iterator[bytes]:
            rng = random.Random(0)
            for line in islice(lines_of(self._endless_prose()), self.number(millions * MB)):
                yield orjson.dumps({"text": line, "score": rng.randrange(5)}) + b"\n"

        return self._written(f"scored-{millions}.jsonl", rows)

    def one_document(self, megabytes: int) -> Path:
        """Prose as one JSON row."""
        pieces = _up_to(self.number(megabytes * MB), map(str.encode, self._endless_prose()))
        return self._jsonl(f"document-{megabytes}.jsonl", lambda: [b"".join(pieces).decode()])

    def tokenizer(self, name: str) -> Path:
        """A folder with a real model's tokenizer.json, or with 128,000 ids trained in a published pipeline."""

        def download(path: Path) -> None:
            from huggingface_hub import hf_hub_download

            path.mkdir()
            shutil.copy(hf_hub_download(HUB[name], "tokenizer.json"), path)

        def train(path: Path) -> None:
            import tokenmill

            steps = PIPELINES[name]
            base = {"version": "1.0", **steps, "model": {**steps["model"], "vocab": {}, "merges": []}}
            like = self._written(f"{name}-base.json", lambda: [json.dumps(base).encode()])
            corpus = tokenmill.Corpus(self.head("prose", 30), self.head("code", 30), self.head("multi", 10))
            tokenmill.train(corpus, like=like, vocab_size=self.vocabulary(128_000), output=path, quiet=True)

        converters = {"Mistral": _convert_mistral, "Tekken": _convert_tekken}
        return self._made(name, download if name in HUB else converters.get(name, train))

    def unigram_base(self, name: str, normalizers: list[dict]) -> Path:
        """The pipeline of a Unigram tokenizer that is yet to be trained."""
        metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        spec = {
            "version": "1.0",
            "added_tokens": [{"id": 0, "content": "<unk>", "special": True, **flags}],
            "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
            "pre_tokenizer": metaspace,
            "decoder": metaspace,
            "model": {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0.0]]},
        }
        return self._written(f"{name}.json", lambda: [json.dumps(spec).encode()])

    def _source(self, name: str) -> Path:
        path = self._data / f"{name}.jsonl"
        if not path.exists():
            build(name, path)
        return path

    def _endless_prose(self) -> Iterator[str]:
        for _ in count():
            yield from documents_of(self._source("prose"))

    def _jsonl(self, name: str, documents: Callable[[], Iterable[str]]) -> Path:
        return self._written(name, lambda: map(_row, documents()))

    def _written(self, name: str, pieces: Callable[[], Iterable[bytes]]) -> Path:
        def write(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines(pieces())

        return self._made(name, write)

    def _made(self, name: str, write: Callable[[Path], object]) -> Path:
        path, partial = self._folder / name, self._folder / f"{name}.partial"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            write(partial)
            partial.rename(path)
        return path


def lines_of(documents: Iterable[str]) -> Iterator[str]:
    """The lines that are not blank, without tabs or carriage returns, which sentencepiece never learns."""
    for text in documents:
        yield from filter(str.strip, text.replace("\t", " ").replace("\r", "").split("\n"))


def _row(text: str) -> bytes:
    return orjson.dumps({"text": text}, option=orjson.OPT_APPEND_NEWLINE)


def _lines(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from file


def _up_to(size: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        yield piece
        size -= len(piece)
        if size <= 0:
            return


def _table(corpus: Path, column: str):
    """In chunks of 1,000 rows, as `datasets` writes them."""
    import pyarrow

    documents = documents_of(corpus)
    chunks = [pyarrow.array(rows, pyarrow.string()) for rows in iter(lambda: list(islice(documents, 1000)), [])]
    return pyarrow.table({column: pyarrow.chunked_array(chunks)})


def _convert_mistral(folder: Path) -> None:
    """Mistral's own package ships its SentencePiece model."""
    from transformers import LlamaTokenizer

    folder.mkdir()
    model = metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    copy = Path(shutil.copy(model, folder / "tokenizer.model"))
    LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
    copy.unlink()


def _convert_tekken(folder: Path) -> None:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    folder.mkdir()
    file = metadata.distribution("mistral-common").locate_file("mistral_common/data/tekken_240911.json")
    # This file leaves its special tokens to code that is not installed. The converter makes up those not named.
    named = [{"rank": rank, "token_str": token} for rank, token in enumerate(["<unk>", "<s>", "</s>"])]
    (copy := folder / "tekken.json").write_bytes(
        orjson.dumps(orjson.loads(file.read_bytes()) | {"special_tokens": named})
    )
    MistralConverter(str(copy)).converted().save(str(folder / "tokenizer.json"))
    copy.unlink()
