"""From a corpus to a token store."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Unpack

import orjson

from tokenmill import progress
from tokenmill.corpus.corpus import Reading, fingerprint_of, shards_of
from tokenmill.counts.sources import as_text
from tokenmill.dataset.tokens import Tokens
from tokenmill.encode.framing import Framing, Mark
from tokenmill.errors import UsageError
from tokenmill.execution.cluster import Workers
from tokenmill.execution.resources import Resources
from tokenmill.execution.shards import workers_for
from tokenmill.spec.spec import Spec
from tokenmill.storage.folders import Location, folder_at
from tokenmill.store import writer
from tokenmill.store.builder import StoreBuilder
from tokenmill.store.job import Encoding, Task
from tokenmill.store.manifest import JOB, StoreSettings, digest
from tokenmill.store.writer import Stored
from tokenmill.text.batch import Shard
from tokenmill.tokenizer.folder import RECORD
from tokenmill.tokenizer.tokenizer import Tokenizer, config_of, files_of, spec_of
from tokenmill.version import __version__


def tokenize(
    corpus: Any,
    tokenizer: Any,
    out: Location,
    *,
    bos: Mark = None,
    eos: Mark = None,
    parse_special: bool = False,
    fingerprint: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Tokens:
    """Encodes every document of `corpus` into the folder or URL `out`, and opens the result.

    Calling it again is safe, from any number of processes at once: a finished store of the same corpus, tokenizer and
    options is reused, and an unfinished one is completed. Any other store is replaced only with `overwrite`.

    `bos` and `eos` are None (the tokenizer's habit), a bool, or a token. With `parse_special`, a special token's
    spelling in the text becomes that token. `fingerprint` names a corpus that can be read only once, such as a
    generator, so that it can be recognised.
    """
    with progress.quietly(quiet):
        if fingerprint is not None and not (isinstance(fingerprint, str) and fingerprint):
            raise UsageError(f"fingerprint must be a string that names this version of the corpus, not {fingerprint!r}")
        resources, folder = Resources.of(threads, memory), folder_at(out)
        source, loaded = as_text(corpus, **reading), Tokenizer.load(tokenizer)
        spec, files = spec_of(loaded), files_of(loaded)
        del files[RECORD]  # How a tokenizer came about does not make it another one.
        marks = Framing(spec, config_of(loaded))
        settings = StoreSettings(
            corpus=fingerprint_of(source, fingerprint),
            tokenizer={name: digest(files[name]) for name in sorted(files)},
            bos=marks.bos(bos),
            eos=marks.eos(eos),
            parse_special=bool(parse_special),
            vocab_size=marks.vocab_size,
            pad_id=marks.pad(marks.eos(eos)),
        )
        builder = StoreBuilder(folder, settings)
        # This first look needs no lock, no cluster and no text, so a read-only store can be reused.
        if folder.size(JOB) is None and (reader := builder.finished(overwrite)):
            return _report("reusing", Tokens(reader))
        shards = shards_of(source)
        layout = [__version__, list(writer.PART_LIMITS), [shard.size for shard in shards]]
        builder = replace(builder, layout=digest(orjson.dumps(layout)))
        with workers_for(cluster, shards) if cluster is not None else nullcontext() as workers, builder.locked():
            if reader := builder.finished(overwrite):
                builder.tidy()
                return _report("reusing", Tokens(reader))
            stored = builder.prepare(len(shards), files, overwrite, verify=cluster is None)
            _encode(builder, spec, shards, stored, resources, workers)
            return _report("wrote", Tokens(builder.finish(stored)))


def _encode(
    builder: StoreBuilder,
    spec: Spec,
    shards: list[Shard],
    stored: list[Stored],
    resources: Resources,
    workers: Workers | None,
) -> None:
    """Completes `stored`."""
    tasks = [Task(number, shard, stored[number]) for number, shard in enumerate(shards) if not stored[number].ledger]
    if kept := sum(part.documents for each in stored for part in each.parts):
        progress.note(f"resuming: {kept:,} documents are already stored")
    sizes = [shard.size for shard in shards]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    done = sum(size or 0 for size, each in zip(sizes, stored, strict=True) if each.ledger)
    encoding = Encoding(builder, spec, writer.PART_LIMITS)
    with progress.phase("tokenizing", total, done=done) as phase:
        if workers is None:
            encoding.run(tasks, resources, phase.advance)
            return
        workers.require(builder.require_begun, f"write to {builder.folder}")
        for task, result in zip(tasks, workers.map(encoding.run_on_worker, tasks, phase), strict=True):
            stored[task.number] = result


def _report(verb: str, tokens: Tokens) -> Tokens:
    summary = tokens.summary
    remarks = [f"{progress.format_size(summary['bytes'])} of text"]
    remarks += [f"{summary[kind]:,} {kind}" for kind in ("empty", "skipped") if summary[kind]]
    if summary["special_spellings"] and not summary["parse_special"]:
        remarks += [f"{summary['special_spellings']:,} spellings of special tokens kept as text: see --parse-special"]
    progress.note(
        f"{verb} {summary['tokens']:,} tokens of {summary['documents']:,} documents in {summary['path']} "
        f"({', '.join(remarks)})"
    )
    return tokens
