"""From a corpus to a token store."""

from dataclasses import replace
from typing import Any, Unpack

import orjson

from tokenmill import progress
from tokenmill.corpus.corpus import Reading, fingerprint_of, shards_of
from tokenmill.counts.sources import as_text
from tokenmill.dataset.tokens import Tokens
from tokenmill.encode.framing import Framing, Mark
from tokenmill.errors import UsageError
from tokenmill.execution.executor import execute, executor_for
from tokenmill.execution.options import RunOptions
from tokenmill.storage.folders import Location, folder_at
from tokenmill.store.builder import StoreBuilder
from tokenmill.store.job import StoreJob
from tokenmill.store.manifest import JOB, StoreSettings, digest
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
        run, folder = RunOptions.of(threads, memory, cluster), folder_at(out)
        source, loaded = as_text(corpus, **reading), Tokenizer.load(tokenizer)
        spec, files = spec_of(loaded), files_of(loaded)
        del files[RECORD]  # How a tokenizer came about does not make it another one.
        framing = Framing(spec, config_of(loaded))
        settings = StoreSettings(
            corpus=fingerprint_of(source, fingerprint),
            tokenizer={name: digest(files[name]) for name in sorted(files)},
            bos=framing.bos(bos),
            eos=framing.eos(eos),
            parse_special=bool(parse_special),
            vocab_size=framing.vocab_size,
            pad_id=framing.pad(framing.eos(eos)),
        )
        builder = StoreBuilder(folder, settings)
        # This first look needs no lock, no cluster and no text, so a read-only store can be reused.
        if folder.size(JOB) is None and (reader := builder.finished(overwrite)):
            return _report("reusing", Tokens(reader))
        shards = shards_of(source, run.resources.shard_bytes)
        limits = [run.resources.part_tokens, run.resources.part_documents]
        builder = replace(builder, layout=digest(orjson.dumps([__version__, limits, [shard.size for shard in shards]])))
        with executor_for(run, shards) as executor, builder.locked():
            if reader := builder.finished(overwrite):
                builder.tidy()
                return _report("reusing", Tokens(reader))
            stored = builder.prepare(len(shards), files, overwrite, verify=cluster is None)
            if kept := sum(part.documents for each in stored for part in each.parts):
                progress.note(f"resuming: {kept:,} documents are already stored")
            executor.require(builder.require_begun, f"write to {folder}")
            job = StoreJob(builder, spec, dict(enumerate(stored)))
            execute(executor, job, shards, {number for number, each in enumerate(stored) if each.ledger}, "tokenizing")
            return _report("wrote", Tokens(builder.finish(job.stored.values())))


def _report(verb: str, tokens: Tokens) -> Tokens:
    summary = tokens.summary
    reframing = [f"{progress.format_size(summary['bytes'])} of text"]
    reframing += [f"{summary[kind]:,} {kind}" for kind in ("empty", "skipped") if summary[kind]]
    if summary["special_spellings"] and not summary["parse_special"]:
        reframing += [f"{summary['special_spellings']:,} spellings of special tokens kept as text: see --parse-special"]
    progress.note(
        f"{verb} {summary['tokens']:,} tokens of {summary['documents']:,} documents in {summary['path']} "
        f"({', '.join(reframing)})"
    )
    return tokens
