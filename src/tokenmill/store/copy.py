"""Writes any documents as a store of their own, which says nothing of the documents that were left out."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import Resources
from tokenmill.files.folders import Folder, LocalFolder, Location, folder_at
from tokenmill.files.local import writing
from tokenmill.store.columns import COLUMNS, IDS, KEPT, MASK, ROW, TOKEN
from tokenmill.store.inputs import Input
from tokenmill.store.manifest import MANIFEST, holds_store
from tokenmill.store.output import REPLACE, OutputFolder
from tokenmill.store.reader import SOURCE_FILE, SOURCE_ROW, Documents, Stream
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import compare_tables
from tokenmill.store.writer import Checkpoint, ShardWriter, StoreWriter
from tokenmill.types import Array, Int64s, Json

RUN = 1 << 16
STAGE = ".tokenmill-staging"


def copy_documents(
    documents: Documents,
    out: Location,
    *,
    overwrite: bool = False,
    resources: Resources | None = None,
    pad_id: int | None = None,
) -> Store:
    """The store appears whole or not at all. Its documents keep their hashes, kept values, files and rows."""
    folder, first, resources = folder_at(out), documents.stores[0], resources or Resources.of()
    if any(is_same_folder(folder, store.folder) for store in documents.stores):
        raise UsageError(f"{folder} is the store that is being copied; copy to another folder, then delete this one")
    if difference := compare_tables(documents.stores):
        raise UsageError(
            f"cannot copy into one store what was made with {difference}; "
            "save a view, copy each store alone, or tokenize all with one version of tokenizers"
        )
    tables = next(filter(None, (store.manifest.settings.unicode_tables for store in documents.stores)), None)
    tokenizer = {name: first.tokenizer_file(name) for name in documents.settings.tokenizer}
    settings = replace(documents.settings, corpus=None, made_by="copy", unicode_tables=tables)
    output = OutputFolder(folder, settings if pad_id is None else replace(settings, pad_id=pad_id), overwrite)
    statistics = {"documents": documents.documents, "empty": 0, "tokens": documents.tokens}
    with output.locked():
        with staging(output, tokenizer) as stage, progress.phase("copying", documents.tokens, "tokens") as phase:
            inputs, checkpoint = _list_inputs(documents), Checkpoint()
            columns = _open_columns(documents, inputs, statistics, resources, phase)
            schema = _add_kept(documents, columns)
            with StoreWriter(stage, output.job, settings.dtype, resources) as store:
                writer = ShardWriter(store, 0, checkpoint)
                for lengths in documents.lengths(RUN):
                    writer.add(lengths, columns, {})
                    statistics["empty"] += int((lengths == 0).sum())
                for stream in columns.values():
                    stream.finish()
                writer.end(Checkpoint(read={}, schema=schema))
        return output.finish([checkpoint], statistics, inputs, None)


def is_same_folder(one: Folder, other: Folder) -> bool:
    if isinstance(one, LocalFolder) and isinstance(other, LocalFolder):
        return one.path.resolve() == other.path.resolve()
    return one == other


@contextmanager
def staging(output: OutputFolder, tokenizer: dict[str, bytes]) -> Iterator[Folder]:
    """Gives the folder to write parts in, under the lock. Afterwards `output` has them, and lacks only its manifest.

    An older local store stays whole until all parts are written. Object stores cannot rename, so there it goes first.
    """
    folder = output.folder
    if not holds_store(folder):
        output.require_room(tokenizer)
    elif not output.overwrite and (folder.size(MANIFEST) is not None or output.find_unfinished()):
        raise TokenmillError(f"{folder} already holds a token store; {REPLACE}")
    if not isinstance(folder, LocalFolder):
        output.prepare(tokenizer, [])
        yield folder
        return
    stage = LocalFolder(folder.path / STAGE)
    shutil.rmtree(stage.path, ignore_errors=True)
    try:
        yield stage
        output.prepare(tokenizer, [])
        with writing(folder):
            for name in (name for name, size in stage.sizes().items() if size is not None):
                (stage.path / name).replace(folder.path / name)
    finally:
        shutil.rmtree(stage.path, ignore_errors=True)


def _read_origins(documents: Documents) -> Iterator[tuple[list[str | None], Array, Int64s]]:
    """Runs of documents: their distinct files, each one's place among those, and its row."""
    for batch in documents.table_batches([SOURCE_FILE, SOURCE_ROW], RUN):
        files = batch[SOURCE_FILE].dictionary_encode(null_encoding="encode")
        yield files.dictionary.to_pylist(), files.indices.to_numpy(), batch[SOURCE_ROW].to_numpy()


def _list_inputs(documents: Documents) -> list[Input]:
    """Only the files that the documents came from, each as if it ended with the last of them."""
    found: dict[str | None, tuple[int, int]] = {}
    for files, places, rows in _read_origins(documents):
        np.maximum.at(ends := np.zeros(len(files), np.int64), places, rows + 1)
        for file, count, end in zip(files, np.bincount(places).tolist(), ends.tolist(), strict=True):
            before = found.get(file, (0, 0))
            found[file] = before[0] + count, max(before[1], end)
    return [Input(file, None, None, "{}", *counts) for file, counts in found.items()]


def _open_columns(
    documents: Documents, inputs: list[Input], statistics: Json, resources: Resources, phase: progress.Phase
) -> dict[str, Stream]:
    """Reading the masks adds their targets to `statistics`."""
    firsts = dict(
        zip((each.file for each in inputs), accumulate((each.rows for each in inputs), initial=0), strict=False)
    )

    def read_tokens(name: str) -> Iterator[Array]:
        for values in documents.stream(resources.batch_bytes, resources.threads, column=name):
            phase.advance(len(values) if name == IDS else 0)
            if name == MASK:
                statistics["target_tokens"] = statistics.get("target_tokens", 0) + int(np.count_nonzero(values))
            yield values

    def read_rows() -> Iterator[Int64s]:
        for files, places, rows in _read_origins(documents):
            yield np.array([firsts[file] for file in files], np.int64)[places] + rows

    columns: dict[str, Iterable[Any]] = {ROW: read_rows()}
    for name in filter(documents.has_column, COLUMNS.keys() - {ROW, KEPT}):
        columns[name] = read_tokens(name) if COLUMNS[name].per == TOKEN else documents.scan_column(name, RUN)
    return {name: Stream(runs) for name, runs in columns.items()}


def _add_kept(documents: Documents, columns: dict[str, Stream]) -> str | None:
    """Gives their encoded schema. The keys of objects are part of it, so those that these documents lack must go."""
    if not (names := documents.kept_names):
        return None
    import pyarrow as pa

    from tokenmill.store.kept import encode_schema
    from tokenmill.text.columns import conform, find_used_type, label_columns, unify_types

    kinds = {field.name: field.type for field in documents.schema_of(names)}
    if nested := [name for name in names if kinds[name].num_fields]:
        kinds |= dict.fromkeys(nested, pa.null())
        for batch in documents.table_batches(nested, RUN):
            kinds |= {name: unify_types(kinds[name], find_used_type(batch[name]), name, "") for name in nested}
    cells = {name for store in documents.stores for name in store.kept_cells}
    schema = label_columns(pa.Table.from_batches([], pa.schema(kinds)), None, cells).schema
    columns[KEPT] = Stream(conform(batch, schema) for batch in documents.table_batches(names, RUN))
    return encode_schema(schema)
