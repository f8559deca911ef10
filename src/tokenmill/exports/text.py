"""The documents' text with their kept columns, as JSON Lines or Parquet.

Each text is checked against the hash that its store keeps. So it may be found the fast way, by joining the bytes that
its tokens seem to stand for, and the tokenizer's own decoder is asked only where that fails.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from xxhash import xxh64_intdigest

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.exports.writing import Export
from tokenmill.progress import format_count
from tokenmill.spec.token_texts import list_token_texts
from tokenmill.store.gathering import Spans, copy_spans
from tokenmill.store.reader import Documents, Stream
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.text.columns import cast_values, replace_leaves
from tokenmill.text.strings import offsets_of
from tokenmill.tokenizer.tokenizer import get_spec
from tokenmill.types import Array, Json

ROWS = 1 << 14  # In a batch, at most.
TOKEN_BYTES = 200  # For each token of the longest document, in the tokenizer's decoder.


def write_documents(export: Export, split: str, documents: Documents) -> Json:
    kept = documents.kept_names
    column = next(name for name in ("text" + "_" * count for count in range(len(kept) + 1)) if name not in kept)
    schema = pa.schema([(column, pa.large_string()), *documents.schema_of(kept)])
    longest = max(int(lengths.max()) for lengths in export.lengths(documents))
    export.resources.reserve(TOKEN_BYTES * longest, f"the text of a document of {longest:,} tokens")
    texts = _Texts(export, documents)
    with export.target.create(f"{split}.{export.to}") as file, closing(texts.read_batches(kept)) as batches:
        (_write_parquet if export.to == "parquet" else _write_jsonl)(file, schema, batches)
    if not documents.has_hashes:
        progress.note(f"{documents.name} has no hashes of its texts, so the decoded ones could not be checked")
    elif texts.inexact:
        done = "left out" if export.on_error == "skip" else "wrote the decoded text of"
        progress.note(f"{done} {format_count(texts.inexact, 'document')} that the tokenizer cannot give back exactly")
    written = documents.documents - texts.inexact * (export.on_error == "skip")
    return {"documents": written, "column": column, "inexact": texts.inexact if documents.has_hashes else None}


def _write_jsonl(file: Any, schema: Any, batches: Iterator[tuple[list[str], Any]]) -> None:
    kinds = [replace_leaves(kind, _without_nanoseconds) for kind in schema.types[1:]]
    for texts, columns in batches:
        for row in zip(texts, *(column.to_pylist() for column in map(cast_values, columns, kinds)), strict=True):
            file.write(orjson.dumps(dict(zip(schema.names, row, strict=True)), _spell, orjson.OPT_APPEND_NEWLINE))


def _without_nanoseconds(kind: Any) -> Any:
    """Python's times end at microseconds, so Arrow spells the finer ones."""
    return pa.string() if getattr(kind, "unit", "") == "ns" and not pa.types.is_duration(kind) else kind


def _spell(value: object) -> str:
    """For the types that JSON lacks. Bytes are written in hexadecimal."""
    return value.hex() if isinstance(value, bytes) else str(value)


def _write_parquet(file: Any, schema: Any, batches: Iterator[tuple[list[str], Any]]) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False) as writer:
        for texts, columns in batches:
            writer.write_batch(pa.record_batch([pa.array(texts, pa.large_string()), *columns], schema))


class _Texts:
    def __init__(self, export: Export, documents: Documents) -> None:
        self._export, self._documents, self._tokenizer = export, documents, tokenizer_of(export.store)
        self._framings = sorted(
            {_framing_of(store) for store in documents.stores}, key=lambda pair: -len(sum(pair, ()))
        )
        spellings = list_token_texts(get_spec(self._tokenizer), documents.settings.vocab_size)
        self._bytes = np.frombuffer(b"".join(spellings) + b"\0", np.uint8)
        self._offsets = offsets_of(np.array(list(map(len, spellings))))
        self.inexact = 0

    def read_batches(self, kept: list[str]) -> Generator[tuple[list[str], list[Any]]]:
        """Texts, and their kept columns. A batch ends with the document that fills it."""
        documents, size, done = self._documents, max(self._export.resources.batch_bytes // 4, 1), 0
        hashes = Stream(documents.hashes(ROWS)) if documents.has_hashes else None
        with closing(self._export.ids(documents)) as runs:
            ids = Stream(runs)
            for batch in documents.table_batches(["n_tokens", *kept], ROWS):
                while len(batch):
                    offsets = offsets_of(np.from_dlpack(batch[0]))
                    count = min(int(offsets.searchsorted(size)), len(batch))
                    some = np.concatenate([np.empty(0, np.int64), *ids.take(offsets.item(count))])
                    wanted = np.concatenate([*hashes.take(count)]).tolist() if hashes else [None] * count
                    texts = list(self._decode(some, offsets[: count + 1].tolist(), wanted, done))
                    rows, batch, done = batch[:count], batch[count:], done + count
                    if None in texts:
                        rows = rows.filter([text is not None for text in texts])
                    yield [text for text in texts if text is not None], rows.columns[1:]
            ids.finish()

    def _decode(self, ids: Array, offsets: list[int], hashes: list[Any], first: int) -> Iterator[str | None]:
        starts = self._offsets[ids]
        ends = offsets_of(lengths := self._offsets[ids + 1] - starts)
        copy_spans(self._bytes, Spans(starts, lengths, ends[:-1]), 1, content := np.empty(ends[-1], np.uint8))
        for at, wanted in enumerate(hashes):
            start, stop = self._strip_framing(ids, offsets[at], offsets[at + 1])
            joined = content.data[ends.item(start) : ends.item(stop)]
            if xxh64_intdigest(joined) == wanted:
                yield str(joined, "utf-8")
            elif joined and xxh64_intdigest(joined[1:]) == wanted:  # The tokenizer put a space in front.
                yield str(joined[1:], "utf-8")
            else:
                yield self._decode_slowly(ids[start:stop], wanted, first + at)

    def _decode_slowly(self, ids: Array, wanted: int | None, number: int) -> str | None:
        text = self._tokenizer.decode(ids)
        if wanted in (None, xxh64_intdigest(text.encode())):
            return text
        if self._export.on_error == "fail":
            origin = self._documents.origin(number)
            raise TokenmillError(
                f"the tokenizer cannot give back the exact text of document {number:,} of {self._documents.name} "
                f"(row {origin['row']:,} of {origin['file'] or 'its source'}), as it normalizes or drops characters; "
                "give --on-error replace to write such texts as they decode, or --on-error skip to leave them out"
            )
        self.inexact += 1
        return None if self._export.on_error == "skip" else text

    def _strip_framing(self, ids: Array, start: int, stop: int) -> tuple[int, int]:
        """Joined stores may differ in their BOS and EOS."""
        for bos, eos in self._framings if start < stop else ():
            inner = start + len(bos), stop - len(eos)
            if not self._framings[1:] or (tuple(ids[start : inner[0]]), tuple(ids[inner[1] : stop])) == (bos, eos):
                return inner
        return start, stop


def _framing_of(store: Store) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(store.manifest.settings.bos), tuple(store.manifest.settings.eos)
