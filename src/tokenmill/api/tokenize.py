"""From a corpus, or from another tool's ids, to a token store."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Reading, as_rows
from tokenmill.counts.counts import as_text, check_keywords
from tokenmill.dataset.tokens import Tokens
from tokenmill.encode.framing import Framing, Mark, ParseSpecial, check_parse_special
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import RunOptions
from tokenmill.files.folders import Location, folder_at
from tokenmill.pretokenize.unicode_version import name_tables
from tokenmill.spec.spec import Spec
from tokenmill.store.builder import Outcome, StoreBuilder
from tokenmill.store.manifest import StoreSettings, digest, holds_store, is_plain_name
from tokenmill.store.reader import Reader
from tokenmill.store.sources import Sources
from tokenmill.store.statistics import format_amount
from tokenmill.tokenizer.preparing import prepare_tokenizer


def tokenize(
    corpus: Any,
    tokenizer: Any,
    out: Location,
    *,
    bos: Mark = None,
    eos: Mark = None,
    parse_special: ParseSpecial = False,
    chat: bool = False,
    chat_template: str | os.PathLike[str] | None = None,
    template_args: Mapping[str, Any] | None = None,
    loss: str | None = None,
    fingerprint: str | None = None,
    append: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    cluster: Any = None,
    quiet: bool = False,
    **reading: Unpack[Reading],
) -> Any:
    """Encodes every document of `corpus` into the folder or URL `out`, and gives the result as `Tokens`.

    Calling it again is safe, from any number of processes at once: a finished store of the same corpus, tokenizer and
    options is reused, and an unfinished one is completed. With `append`, a store of only some of the corpus's files
    gets the others after them. `overwrite` encodes everything again, and replaces any store.

    `bos` and `eos` are None (as the tokenizer does), a bool, or a token. A special token's text in a document
    becomes that token if `parse_special` is True or a collection that holds it. `fingerprint` names a corpus that can
    be read only once, such as a generator, so that it can be recognised.

    With `chat`, each row is a conversation. It is printed by the tokenizer's chat template, or by `chat_template` (a
    template's text or a path), and stored with a loss mask: `loss` is `"assistant"` (the default), `"last"` or `"all"`.
    The template gets `template_args` for all rows, such as `{"enable_thinking": False}`.

    A `datasets.DatasetDict` gives a dict of `Tokens`, each in a subfolder that is named as its split is.

    A `dry_run` writes nothing, and raises what would stop the job at its start. In place of `Tokens` it gives a dict
    with estimates of `documents`, `tokens`, `disk_bytes` and `seconds`, and the relative `margin` of the tokens.
    """
    began = perf_counter()
    check_keywords(tokenize, reading)
    with progress.quietly(quiet):
        if fingerprint is not None and not (isinstance(fingerprint, str) and fingerprint):
            raise UsageError(f"fingerprint must be a string that names this version of the corpus, not {fingerprint!r}")
        if append and overwrite:
            raise UsageError("--append keeps a store and --overwrite replaces it; give one of them")
        if not chat and (chat_template, template_args, loss) != (None, None, None):
            raise UsageError("--chat-template, --template-arg and --loss are about conversations, so give --chat too")
        if chat and (bos or eos):
            raise UsageError("with --chat, only the template puts in BOS and EOS; leave out --bos and --eos")
        run, folder, splits = RunOptions.of(threads, memory, cluster), folder_at(out), _splits_of(corpus)
        if splits is not None and holds_store(folder):
            raise TokenmillError(f"{folder} is a token store, and each split needs a subfolder; choose another folder")
        places = {folder: corpus} if splits is None else {folder_at(f"{folder}/{n}"): splits[n] for n in splits}
        texts = {} if chat else {place: as_text(each, **reading) for place, each in places.items()}
        loaded, resources = prepare_tokenizer(tokenizer, run.resources, parse_special, bos, eos, chat=bool(chat))
        spec, files, run = loaded.spec, loaded.files, replace(run, resources=resources)
        framing, made = Framing(spec, loaded.config), list[Any]()
        parsed = check_parse_special(spec, parse_special)
        bos, eos = (False, False) if chat else (bos, eos)
        for place, each in places.items():
            renderer = chat_settings = None
            if chat:
                from tokenmill.chat.options import make_renderer
                from tokenmill.store.conversations import date_for, replace_template, settings_of

                day = date_for(place, overwrite)
                renderer = make_renderer(
                    spec, loaded.config, chat_template, loss, parsed, day, template_args, hashes=True
                )
                files = files if chat_template is None else replace_template(files, *renderer.templates.values())
                texts[place], chat_settings = as_rows(each, renderer, **reading), settings_of(renderer)
            sources = Sources.of(texts[place], fingerprint)
            settings = StoreSettings(
                corpus=sources.fingerprint,
                tokenizer={name: digest(files[name]) for name in sorted(files)},
                bos=framing.bos(bos),
                eos=framing.eos(eos),
                parse_special=parsed if isinstance(parsed, bool) else list(parsed),
                vocab_size=framing.vocab_size,
                pad_id=framing.pad(framing.eos(eos)),
                chat=chat_settings,
                unicode_tables=name_tables(spec),
            )
            builder = StoreBuilder(place, settings, sources, spec, files, run, append, overwrite, renderer)
            if dry_run:
                from tokenmill.store.dry_run import preview_job

                made.append(preview_job(builder, began))
                began = perf_counter()
            else:
                made.append(Tokens(Reader((outcome := builder.build()).store), settings.pad_id))
                _report(outcome, spec)
        loaded.save()
        return made[0] if splits is None else dict(zip(splits, made, strict=True))


def import_files(
    prefixes: Sequence[Location], tokenizer: Any, out: Location, *, overwrite: bool = False, quiet: bool = False
) -> Tokens:
    """Makes `out` a store whose ids stay in the Megatron files at `prefixes`."""
    from tokenmill.store.importing import import_megatron

    with progress.quietly(quiet):
        store = import_megatron(prefixes, tokenizer, out, overwrite=overwrite)
        progress.note(f"{store.folder} refers to {format_amount(store.manifest.statistics)}, which stay where they are")
    return Tokens(Reader(store))


def _splits_of(corpus: Any) -> Mapping[str, Any] | None:
    """None unless it is a `DatasetDict`, which it cannot be if `datasets` was never imported."""
    datasets = sys.modules.get("datasets")
    if not (datasets and isinstance(corpus, datasets.DatasetDict | datasets.IterableDatasetDict)):
        return None
    splits = {str(name): dataset for name, dataset in corpus.items()}
    for name in splits:
        if not is_plain_name(name) or name == "." or {"/", "\\"} & set(name):
            raise UsageError(f"the split {name!r} cannot be the name of a subfolder; rename it")
    return splits


def _report(outcome: Outcome, spec: Spec) -> None:
    store = outcome.store
    statistics, settings = store.manifest.statistics, store.manifest.settings
    spellings = {number: token for token, number in spec.ids.items() if number in settings.bos + settings.eos}
    remarks = [f"{progress.format_size(statistics['bytes'])} of text"]
    remarks += [f"{count:,} {kind}" for kind in ("filtered", "empty", "skipped") if (count := statistics.get(kind))]
    if replaced := statistics.get("replaced"):
        remarks += [f"invalid characters replaced: {replaced:,}"]
    if settings.chat:
        from tokenmill.store.conversations import describe_figures

        for line in describe_figures(statistics):
            progress.note(line)
        remarks += [progress.format_count(statistics["target_tokens"], "target token")]
        remarks += [f"{statistics['no_target']:,} with no target"] if statistics["no_target"] else []
    for role, ids in () if settings.chat else (("BOS", settings.bos), ("EOS", settings.eos)):
        remarks += [f"{role} {' '.join(repr(spellings.get(token, token)) for token in ids)}" if ids else f"no {role}"]
    if unknown := statistics.get("unknown"):
        remarks += [f"{progress.format_count(unknown, 'unknown token')}, {unknown / statistics['tokens']:.2%} of all"]
    if dropped := statistics.get("dropped_characters"):
        remarks += [f"{progress.format_count(dropped, 'character')} dropped"]
    if statistics["special_spellings"] and settings.parse_special is not True:
        spelled = progress.format_count(statistics["special_spellings"], "spelling")
        remarks += [f"{spelled} of special tokens kept as text: see --parse-special"]
    for role, verb in (("bos", "begin"), ("eos", "end")):
        if doubled := statistics.get(f"doubled_{role}"):
            subject, their, have = (f"{verb}s", "its", "has") if doubled == 1 else (verb, "their", "have")
            progress.note(
                f"{progress.format_count(doubled, 'document')} {subject} with {role.upper()} in {their} own text, "
                f"and so {have} it twice; "
                f"use --no-{role} ({role}=False) if all do"
            )
    progress.note(f"{outcome.verb} {format_amount(statistics)} in {store.folder} ({', '.join(remarks)})")
