"""From stores, blocks or a mix to an export: what goes into each split, and in what order."""

import os
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from fractions import Fraction
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, packing_of
from tokenmill.dataset.mix_summary import summarize
from tokenmill.dataset.mixing import Mix, exact, mix, parts_of, sources_of
from tokenmill.dataset.order import MAX_SEED
from tokenmill.dataset.packing import HIGH_LOSS
from tokenmill.dataset.split import TEXT, Split
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.errors import TokenmillError, UsageError, require_choice, require_integer
from tokenmill.execution.resources import Resources
from tokenmill.exports.blocks import BlockReader, Sequences, Unpacked
from tokenmill.exports.eos import choose_eos, require_same_eos, write_tokenizer
from tokenmill.exports.interleaving import interleave
from tokenmill.exports.writing import FORMATS, TRAIN, VALIDATION, Export, Staging, Text, staging
from tokenmill.files.folders import Location
from tokenmill.progress import format_count
from tokenmill.store.manifest import TOKENIZER
from tokenmill.store.reader import Documents
from tokenmill.store.store import Store
from tokenmill.store.view import members_of
from tokenmill.types import Json

_USUAL_FILLING = {"packing": "concat", "last": "drop", "overlong": "split"}


class _Split(NamedTuple):
    """What is written, and what the summary says of it."""

    content: Text | BlockReader
    summary: Json


class _Choice(NamedTuple):
    """The documents of one split."""

    sources: Sequence[Documents]  # One for each store or saved view if they are shuffled; else one in all.
    shares: list[Fraction] | None
    seed: int | None  # None keeps the input order.


def export_tokens(
    data: Tokens | Blocks | Mix,
    out: Location,
    *,
    to: str,
    block_size: int | None = None,
    weights: Sequence[float] | None = None,
    seed: int | None = None,
    validation: float | None = None,
    tokenizer_name: str | None = None,
    on_error: str | None = None,
    overwrite: bool = False,
    resources: Resources,
    **filling: Any,
) -> Json:
    """Writes the folder `out`. `filling` are the options `packing`, `last` and `overlong` of `Tokens.blocks`."""
    form = FORMATS[require_choice("--to", to, tuple(FORMATS))]
    sources = [reader_of(data)] if isinstance(data, Tokens) else BlockReader(data, resources).sources
    stores = list({store.identity: store for source in sources for store in source.stores}.values())
    _check_stores(stores, to, tokenizer_name)
    if on_error is not None and not form.text:
        raise UsageError("--on-error is about the text that --to jsonl and parquet give back; else leave it out")
    on_error = require_choice("--on-error", on_error or "fail", ("fail", "skip", "replace"))
    if form.text and not (isinstance(data, Tokens) and block_size is None):
        raise UsageError(f"{to} holds whole documents, so give it a store or a view, and no blocks or --block-size")
    choices, packed = {}, {}
    if isinstance(data, Tokens):
        _check_filling(to, block_size, filling)
        choices = _choose_documents(sources[0], weights, seed, validation)
        if block_size is not None:
            packed = {name: _pack(choice, block_size, filling, resources) for name, choice in choices.items()}
    elif any(option is not None for option in (block_size, weights, seed, validation, *filling.values())):
        raise UsageError(
            f"a {type(data).__name__} is exported as it is, so leave out the options that pack, shuffle and split; "
            "give those to Tokens.blocks, tokenmill.mix and Tokens.split"
        )
    elif not len(data):
        raise TokenmillError(f"{data!r} is empty, so there is nothing to export")
    has_masks = any(store.manifest.settings.chat for store in stores)
    with staging(out, overwrite) as target:
        splits = packed or {name: _order(each) for name, each in choices.items()}
        whole: Text = sources[0]
        phases: dict[str, _Split] = {}
        if not isinstance(data, Tokens):
            content, whole = _choose_content(data, to, target, resources)
            splits = {TRAIN: _Split(content, _describe(data, content))}
            phases = {} if form.keeps_order else _split_phases(data, content, target, resources)
        # An EOS that is added would follow each padded block, and shift all later ones.
        may_add_eos = has_masks and not isinstance(splits[TRAIN].content, Sequences)
        eos = choose_eos(whole, stores[0], to, may_add_eos, resources) if form.splits_at_eos else None
        summary: Json = {"path": str(target.path), "format": to}
        if eos:
            if tokenizer_name:
                require_same_eos(tokenizer_name, stores[0], eos)
            write_tokenizer(target, stores[0], eos)
            summary |= {"tokenizer": str(target.path / TOKENIZER), "eos": eos.id, "eos_added": eos.is_added}
        export = Export(
            to, target, stores[0], resources, has_masks, VALIDATION in splits, tokenizer_name, eos, on_error
        )
        if phases:
            summaries = {TRAIN: splits[TRAIN].summary | {"phases": _write_phases(export, phases)}}
        else:
            summaries = {name: _write(export, name, split) for name, split in splits.items()}
    _report(summaries, to, target)
    return {**summary, **summaries.pop(TRAIN), **summaries, "files": target.names}


def _write(export: Export, name: str, split: _Split) -> Json:
    module = import_module(f"tokenmill.exports.{FORMATS[export.to].module}")
    write = module.write_blocks if isinstance(split.content, BlockReader) else module.write_documents
    written: Json = write(export, name, split.content)
    return split.summary | written


def _write_phases(export: Export, phases: dict[str, _Split]) -> list[Json]:
    """Each in a subfolder, since a trainer that shuffles one export of them all would undo them."""
    summaries = []
    for name, split in phases.items():
        inner = replace(export, target=export.target.within(name))
        summaries.append({"path": str(inner.target.path)} | _write(inner, TRAIN, split))
    if export.to == "arrow":
        import_module("tokenmill.exports.arrow").write_dataset_dict(export.target, list(phases))
    flag = ", with `--phase-transition-iterations`" if export.to == "megatron" else ""
    progress.note(f"the trainers that read {export.to} shuffle, so train on {', '.join(phases)} in turn{flag}")
    return summaries


def _check_stores(stores: list[Store], to: str, tokenizer_name: str | None) -> None:
    form, vocab_size = FORMATS[to], stores[0].manifest.settings.vocab_size
    if form.text and (chats := [store for store in stores if store.manifest.settings.chat]):
        raise UsageError(
            f"{chats[0].folder} holds conversations as their template printed them, and cannot give their messages "
            "back; take the rows that table() names from the source files, or use --to arrow"
        )
    masked = [store for store in stores if (chat := store.manifest.settings.chat) and chat.loss != "all"]
    if masked and not form.masks:
        raise UsageError(
            f"{to} cannot hold the loss masks of {masked[0].folder}, so a model would be trained on the prompts too; "
            f"use {' or '.join(f'--to {name}' for name, other in FORMATS.items() if other.masks)}"
        )
    if tokenizer_name is not None and not (form.names_tokenizer and tokenizer_name):
        raise UsageError("--tokenizer-name takes the Hub id or path to record for --to nanotron; else leave it out")
    if tokenizer_name and re.fullmatch(r"[\w.-]+(/[\w.-]+)?@.+", tokenizer_name) and not os.path.exists(tokenizer_name):
        raise UsageError("nanotron cannot load a revision; leave out --tokenizer-name, and it loads the export's copy")
    if form.max_vocab_size and vocab_size > form.max_vocab_size:
        raise TokenmillError(
            f"{to} reads {(form.max_vocab_size - 1).bit_length()}-bit ids, and this tokenizer's go up to "
            f"{vocab_size - 1:,}; use a vocabulary of at most {form.max_vocab_size:,}, or another format"
        )


def _check_filling(to: str, block_size: int | None, filling: Json) -> None:
    is_filled = any(given not in (None, _USUAL_FILLING[name]) for name, given in filling.items())
    if not FORMATS[to].blocks and (block_size is not None or is_filled):
        raise UsageError(
            f"{to} cuts its own blocks as it trains, so leave out --block-size, --packing, --last and --overlong"
        )
    if block_size is None and not FORMATS[to].documents:
        raise UsageError(f"{to} reads packed blocks; give --block-size N, with the length of the run's sequences")
    if block_size is None and is_filled:
        raise UsageError("--overlong, --packing and --last are about blocks, so give --block-size too")


def _choose_documents(
    whole: Documents, weights: Sequence[float] | None, seed: int | None, validation: float | None
) -> dict[str, _Choice]:
    """`validation` holds out what `Tokens.split` would of the stores joined, whatever the weights."""
    shuffles = weights is not None or seed is not None
    seed = 0 if seed is None else require_integer("--seed", seed, minimum=0, maximum=MAX_SEED)
    sources = list(members_of(whole)) if shuffles else [whole]
    shares = None if weights is None else _parse_shares(weights, len(sources))
    choices = {TRAIN: _Choice(sources, shares, seed if shuffles else None)}
    if validation is not None:
        firsts = accumulate((source.documents for source in sources), initial=0)
        split, members = Split(whole, validation, seed, TEXT), list(zip(sources, firsts, strict=False))
        kept, held_out = ([split.side(side, *member) for member in members] for side in (False, True))
        # Every held-out document is written, so only training has weights.
        choices[TRAIN] = choices[TRAIN]._replace(sources=kept)
        choices[VALIDATION] = choices[TRAIN]._replace(sources=held_out, shares=None)
    for name, choice in choices.items():
        _require_tokens(name, choice)
    return choices


def _parse_shares(weights: Sequence[float], sources: int) -> list[Fraction]:
    if isinstance(weights, Mapping) or not isinstance(weights, Sized):
        raise UsageError(f"--weights takes a list with a number for each store, not {weights!r}")
    if len(weights) != sources:
        raise UsageError(
            f"--weights has {format_count(len(weights), 'value')} for {format_count(sources, 'source')}; "
            "give one for each"
        )
    shares = [exact("a weight", weight) for weight in weights]
    if not any(shares):
        raise UsageError("all --weights are 0; give some store a weight")
    return [share / sum(shares) for share in shares]


def _require_tokens(name: str, choice: _Choice) -> None:
    sources, shares, _ = choice
    needed = [source for source, share in zip(sources, shares, strict=True) if share] if shares else []
    empty = next((source for source in needed if not source.tokens), None)
    if empty or not any(source.tokens for source in sources):
        advice = "give --validation a larger share" if name == VALIDATION else "there is nothing to export from it"
        raise TokenmillError(f"{(empty or sources[0]).name} holds no tokens, so {advice}")


def _order(choice: _Choice) -> _Split:
    sources, shares, seed = choice
    if seed is None:
        return _Split(sources[0], {"tokens": sources[0].tokens})
    text, counts = interleave(sources, shares or [Fraction(source.tokens) for source in sources], seed)
    taken = []
    for source, tokens in zip(sources, counts, strict=True):
        taken.append({"path": str(source.stores[0].folder), "tokens": tokens, "left_out": source.tokens - tokens})
        _note_left_out(source, source.tokens - tokens, "token")
    return _Split(text, {"tokens": sum(counts), "sources": taken})


def _pack(choice: _Choice, size: int, filling: Json, resources: Resources) -> _Split:
    sources, shares, seed = choice
    packed = [Tokens(source).blocks(size, boundaries=True, **filling) for source in sources]
    if not any(map(len, packed)):
        advice = "use a larger size" if sources[0].settings.chat else "use --last pad, or a smaller size"
        raise TokenmillError(f"no block of {format_count(size, 'token')} can be made from {sources[0].name}; {advice}")
    if seed is None:
        return _Split(BlockReader(packed[0], resources), packing_of(packed[0]).summary)
    named = {f"{at + 1}: {source.name}": packed[at] for at, source in enumerate(sources)}
    with progress.quietly(True):  # It would speak of `max_epochs`, which an export does not take.
        data = mix(named, weights=dict(zip(named, shares, strict=True)) if shares else None, seed=seed)
    summary = {"blocks": len(data), **summarize(*parts_of(data), is_brief=True)}
    for source, given in zip(sources, summary["sources"].values(), strict=True):
        _note_left_out(source, given["blocks"] - given["items"], "block")
    return _Split(BlockReader(data, resources), summary)


def _note_left_out(source: Documents, count: int, unit: str) -> None:
    if count:
        progress.note(f"to keep to the weights, left out {format_count(count, unit)} of {source.name}")


def _choose_content(
    data: Blocks | Mix, to: str, target: Staging, resources: Resources
) -> tuple[Text | BlockReader, Text]:
    """What the format gets of some blocks, and the documents whose ends show the EOS.

    Blocks that lie end to end are misread at another sequence length: pieces run into each other, with no EOS. So
    trainers that cut their own blocks get whole documents, unless that would lose fill-in-the-middle.
    """
    form, blocks = FORMATS[to], BlockReader(data, resources)
    if form.blocks:
        return blocks, blocks.sources[0]
    split = [at for at, each in enumerate(blocks.packings) if each.overlong == "split"]
    if any(blocks.sources[at].settings.chat for at in split):
        raise UsageError(f"{to} needs whole conversations; make their blocks with the default packing and overlong")
    if blocks.has_fim and form.sample_offset is None:
        raise UsageError(
            f"{to} reads from random places, which would split the examples of fill-in-the-middle; use --to llmc, "
            "or blocks without fim"
        )
    is_sparse = any(each.packing == "document" and each.last == "pad" for each in blocks.packings)
    if blocks.has_fim and is_sparse and to != "megatron":
        raise UsageError(
            f"with fim, {to} gets padded blocks, and would train on the padding after each document; "
            'use packing="best-fit", or --to arrow'
        )
    documents = Unpacked(blocks, target.scratch("order"))
    if not blocks.has_fim:
        if split:
            progress.note(f"{to} cuts its own blocks, so each document is written whole, where the blocks begin it")
        return documents, documents
    advice = f"give {to} a sequence length of {blocks.size + (form.sample_offset or 0)}"
    if to == "megatron":
        advice += ", and `--eod-mask-loss` unless the tokenizer has a padding token of its own"
    progress.note(f"for fill-in-the-middle, the blocks are written with their padding, so {advice}")
    return Sequences(blocks), documents if documents.tokens else blocks.sources[0]


def _split_phases(
    data: Blocks | Mix, whole: Text | BlockReader, target: Staging, resources: Resources
) -> dict[str, _Split]:
    """By the names of their subfolders, and in the form of the `whole`. None if there is only one."""
    if not isinstance(data, Mix):
        return {}
    _, schedule, items = parts_of(data)
    slices, phases = schedule.split_phases(items), {}
    for number, some in slices.items() if len(slices) > 1 else ():
        name, blocks = f"phase_{number:0{len(str(max(slices)))}d}", BlockReader(data[some], resources)
        content: Text | BlockReader = Sequences(blocks) if isinstance(whole, Sequences) else blocks
        if isinstance(whole, Unpacked):
            content = Unpacked(blocks, target.scratch(name))
        start = {"phase": number, "first_item": some.start, "first_token": some.start * blocks.size}
        known = {key: value for key, value in _describe(data[some], content).items() if key != "phases"}
        phases[name] = _Split(content, start | known)
    return phases


def _describe(data: Blocks | Mix, content: Text | BlockReader) -> Json:
    if isinstance(content, Unpacked):
        if not content.tokens:
            raise TokenmillError(f"no document begins in {data!r}, so there is nothing to export; use --to arrow")
        _note_drift(data, content)
        return {"tokens": content.tokens}
    known = summarize(*parts_of(data), is_brief=True) if isinstance(data, Mix) else data.summary
    known = {key: value for key, value in known.items() if key != "path"}
    return {"blocks": len(data), **known} | ({"tokens": content.tokens} if isinstance(content, Sequences) else {})


def _note_drift(data: Blocks | Mix, documents: Unpacked) -> None:
    """Part of an epoch may begin more or fewer long documents than it has pieces of."""
    names = [f"the source {name!r}" for name in sources_of(data)] if isinstance(data, Mix) else ["these blocks"]
    for name, held, whole in zip(names, documents.held.tolist(), documents.taken.tolist(), strict=True):
        if abs(whole - held) > HIGH_LOSS * held:
            progress.note(
                f"whole documents give {format_count(whole, 'token')} of {name}, in place of {held:,}; "
                "--to arrow keeps the blocks"
            )


def _report(summaries: dict[str, Json], to: str, target: Staging) -> None:
    unit = "block" if "blocks" in summaries[TRAIN] else "token"
    counts = {name: summary[f"{unit}s"] for name, summary in summaries.items()}
    held_out = f", and {counts[VALIDATION]:,} to validate on," if VALIDATION in counts else ""
    progress.note(f"wrote {format_count(counts[TRAIN], unit)}{held_out} for {to} in {target.path}")
