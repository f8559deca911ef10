"""What `tokenize` would do, found without writing anything."""

import io
import os
import shutil
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import orjson

from tokenmill import progress
from tokenmill.chat.showing import bracket_targets, decode_runs
from tokenmill.corpus.columns import TEXT_COLUMN
from tokenmill.corpus.corpus import check_shards
from tokenmill.corpus.options import ReadState
from tokenmill.corpus.readers.iterables import Items
from tokenmill.corpus.regions import list_shards
from tokenmill.corpus.sources import Files, Source
from tokenmill.encode.encoder import Encoding
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.compiling import expecting
from tokenmill.execution.executor import executor_for
from tokenmill.files.folders import Folder, LocalFolder
from tokenmill.progress import format_size, format_time
from tokenmill.spec.spec import Spec
from tokenmill.store.builder import StoreBuilder, require_usable
from tokenmill.store.checksums import CRC_BYTES, PAGE
from tokenmill.store.estimating import ENCODING, READING, SOURCE, UNTIMED, Estimate, Sampler, batch_bytes_for
from tokenmill.store.job import encoder_for
from tokenmill.store.manifest import SPEC, Manifest, StoreSettings
from tokenmill.store.statistics import CHARACTERS, format_amount
from tokenmill.store.text_hashes import hash_texts
from tokenmill.store.token_counts import TokenCounter, require_coverage
from tokenmill.text.batch import Batch
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import Strings
from tokenmill.types import Array, Json

SHOWN_FIRST, SHOWN_LAST = 100, 20  # The tokens of a long first document.
DOCUMENT_BYTES, ROW_BYTES = 20 + 8, 8  # In the index and for the hash; for the row's number, if some are filtered.
_VERBS = {"overwrite": "replace the store with", "resume": "finish a stopped run of"}
_ALWAYS = ("documents", "tokens", "bytes", "empty", "skipped")
_NOTHING_READ: Json = dict.fromkeys(["column", "first_document", "free_bytes"])
_NOTHING_READ |= {"margin": 0.0, "at_least": False, "read_share": 0.0, "assumed_share": 0.0}


def preview_job(builder: StoreBuilder, began: float) -> Json:
    """Raises what would stop the job at its start. The call `began` at this `perf_counter`, as the job's would."""
    _refuse_iterators(builder.sources.each)
    files = _describe_files(builder.sources.each)
    action, base, sources = builder.preview()
    folder, settings, resources = builder.folder, builder.settings, builder.run.resources
    summary: Json = {"path": str(folder), "action": action} | files
    stored_bytes = sum(map(len, builder.tokenizer.values())) + (_measure_store(base) if base else 0)
    if base and not sources.each:
        progress.note(f"a dry run: would {action} {format_amount(base.statistics)} in {folder}")
        stored = {name: value for name, value in base.statistics.items() if name not in summary}
        stored |= {"disk_bytes": stored_bytes, "seconds": round(perf_counter() - began, 1)}
        return summary | _NOTHING_READ | stored
    free = _require_writable(folder)
    is_slow = any(source.options.convert for source in sources.each)
    said: set[tuple[str, str]] = set()
    every = [list_shards(source, batch_bytes_for(resources, is_slow=is_slow), said) for source in sources.each]
    shards = [
        shard for some in (every if base else check_shards(sources.each, every, resources.memory)) for shard in some
    ]
    needed = expecting(resources, shards, TokenCounter, hash_texts, Strings)
    with executor_for(builder.run, shards), progress.phase("preparing"), needed:
        encoder = encoder_for(builder.spec, settings, resources, builder.guarded)
    counter = TokenCounter(settings, builder.spec.model.unknown_ids, builder.spec.is_byte_level)
    sampler, preparing = Sampler(encoder, counter, resources, is_slow=is_slow), perf_counter() - began
    with progress.phase("sampling"):
        estimate = sampler.estimate(shards)
    found = {name: round(count) for name, count in estimate.figures.items()}
    found = dict.fromkeys(_ALWAYS, 0) | {
        at: found[at] for at in sorted(found.keys() - {SOURCE, READING, ENCODING, UNTIMED})
    }
    if estimate.margin == 0:
        require_usable(found, sources, is_added=bool(base))
    elif not sources.skips:
        require_coverage(found, "the corpus, going by a sample")
    disk = _estimate_disk(found, settings, sampler.latest)
    seconds = preparing + estimate.seconds
    _report(
        f"{_VERBS.get(action, action)} {'about ' * (estimate.margin != 0)}{format_amount(found)}",
        estimate,
        disk if base else disk + stored_bytes,
        seconds,
        free,
    )
    if builder.renderer:
        from tokenmill.store.conversations import announce

        announce(builder.renderer, builder.spec, on_cluster=False)
    if base:
        summary["stored"] = {name: base.statistics[name] for name in ("documents", "tokens")}
        found = {name: count + base.statistics.get(name, 0) for name, count in found.items()}
    return {
        **summary,
        **_describe_reading(sources.each, said),
        "first_document": sampler.first and _describe_first(sampler.first[1], encoder, builder),
        **{name: count for name, count in found.items() if name in _ALWAYS or (count and name != CHARACTERS)},
        "disk_bytes": disk + stored_bytes,
        "free_bytes": free,
        "seconds": round(seconds, 1),
        "margin": estimate.margin,
        "at_least": estimate.is_open,
        "read_share": None if estimate.is_open else estimate.read,
        "assumed_share": estimate.assumed,
    }


def _refuse_iterators(sources: Sequence[Source]) -> None:
    for source in sources:
        if isinstance(source, Items) and source.is_iterator:
            raise UsageError(
                f"{source.name} can be read only once, so a dry run would take rows from the real one; "
                "give it a list of some of the rows"
            )


def _describe_files(sources: Sequence[Source]) -> Json:
    listed = [source for source in sources if isinstance(source, Files)]
    for source in listed:
        while source.left_out.notices:
            progress.note(source.left_out.notices.pop(0))
    return {
        "files": [file.name for source in listed for file in source.files],
        "left_out": [name for source in listed for name in source.left_out.names],
    }


def _require_writable(folder: Folder) -> int | None:
    """Gives the free bytes of a local folder's disk. Only writing would show whether a remote one takes files."""
    if not isinstance(folder, LocalFolder):
        return None
    nearest = next(path for path in (folder.path, *folder.path.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        problem = "may not be written to" if nearest.is_dir() else "is not a folder"
        raise TokenmillError(f"cannot write {folder}: {nearest} {problem}; choose another folder")
    return shutil.disk_usage(nearest).free


def _describe_reading(sources: Sequence[Source], said: set[tuple[str, str]]) -> Json:
    """Batches tell of the guesses only at a file's end, which a sample may never reach. So it asks the readers."""
    states = (getattr(source, "state", source.options) for source in sources)
    guesses = said.union(*(state.guesses for state in states if isinstance(state, ReadState)))
    guessed = Statistics(guessed=frozenset(guess for guess in guesses if guess[0])).to_json().get("guessed", {})
    found = ["text"] * (TEXT_COLUMN in guesses) + guessed.pop("column", [])
    columns = found or filter(None, sources[0].options.columns)
    return {"column": ", ".join(columns) or None} | ({"guessed": guessed} if guessed else {})


def _describe_first(batch: Batch, encoder: Encoding, builder: StoreBuilder) -> Json:
    """Its text is decoded from its ids. The middle of a long one is left out, and its end too if no batch holds it."""
    encoded, decode = encoder.encode(batch), _make_decoder(builder.spec, builder.tokenizer[SPEC])
    row = int((encoded.lengths > 0).argmax())
    count = encoded.lengths.item(row)

    def show(start: int, stop: int) -> str:
        ids = encoded.ids[start:stop]
        return (
            decode(ids) if encoded.mask is None else bracket_targets(decode_runs(ids, encoded.mask[start:stop], decode))
        )

    ranges = [(0, count)]
    if batch.continues or count > SHOWN_FIRST + SHOWN_LAST:
        ranges = [(0, min(SHOWN_FIRST, count)), (count if batch.continues else count - SHOWN_LAST, count)]
    described = {
        "text": " … ".join(show(*each) for each in ranges),
        "ids": encoded.ids[: ranges[0][1]].tolist(),
        "tokens": None if batch.continues else count,
    }
    if (table := batch.upcoming_columns if batch.continues else batch.columns) is not None:
        described["columns"] = orjson.loads(orjson.dumps(table[row : row + 1].to_pylist()[0], default=str))
    return described


def _make_decoder(spec: Spec, content: bytes) -> Callable[[Array], str]:
    """A prepared `spec` lacks the vocabulary, and the library would take a second to load a large one."""
    vocabulary = orjson.loads(content)["model"]["vocab"]
    pairs = (
        enumerate(piece for piece, _ in vocabulary)
        if isinstance(vocabulary, list)
        else zip(vocabulary.values(), vocabulary, strict=True)
    )
    tokens = dict(pairs) | {token.id: token.content for token in spec.added_tokens}
    decoder = Spec(decoder=spec.decoder).in_library().decoder
    join: Callable[[list[str]], str] = decoder.decode if decoder else " ".join
    return lambda ids: join([tokens.get(number, "") for number in ids.tolist()]) if len(ids) else ""


def _estimate_disk(found: Json, settings: StoreSettings, batches: Sequence[Batch]) -> int:
    size = found["tokens"] * (np.dtype(settings.dtype).itemsize + bool(settings.chat))
    size += found["documents"] * (DOCUMENT_BYTES + ROW_BYTES * bool(found.get("filtered")))
    if tables := [batch.columns for batch in batches if batch.columns is not None and len(batch.columns)]:
        size += found["documents"] * sum(map(_measure_kept, tables)) / sum(map(len, tables))
    return int(size * (1 + CRC_BYTES / PAGE))


def _measure_kept(table: Any) -> int:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(sink := io.BytesIO(), table.schema, compression="zstd", write_statistics=False) as writer:
        writer.write_table(table)
        return sink.tell()  # Without the footer.


def _measure_store(manifest: Manifest) -> int:
    return sum(file.size for part in manifest.parts for file in part.own_files.values())


def _report(what: str, estimate: Estimate, disk: int, seconds: float, free: int | None) -> None:
    progress.note(f"a dry run: would {what}, {format_size(disk)}, in roughly {format_time(seconds)}")
    if estimate.is_open:
        progress.note("those figures are too low: they end where reading stopped in an input of unknown length")
    elif estimate.margin is None:
        progress.note(
            f"those figures may be far off: the {estimate.read:.2%} of the source that was read says too little"
        )
    elif estimate.margin:
        sure = f"the tokens are within {max(estimate.margin, 0.001):.1%}, with a confidence of 95%"
        if estimate.assumed >= 0.01:
            sure += f", if files go on as they begin: {estimate.assumed:.0%} of the source was beyond reach"
        progress.note(f"{sure}; {estimate.read:.2%} was read")
    if free is not None and disk > free:
        progress.note(f"that will not fit: the disk has {format_size(free)} free")
