"""From stores to an export: which documents or blocks go into each split, and in what order."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks
from tokenmill.dataset.mixing import Mix, exact, mix
from tokenmill.dataset.order import MAX_SEED
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.split import sides_of
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.errors import TokenmillError, UsageError, require_choice, require_integer
from tokenmill.execution.resources import Resources
from tokenmill.export.formats import TRAIN, VALIDATION, Export
from tokenmill.export.shuffling import Shuffled
from tokenmill.export.staging import staging
from tokenmill.storage.folders import Location
from tokenmill.store.reader import Documents, Reader, Stream
from tokenmill.types import Json

FORMATS = ("arrow", "megatron", "nanotron", "llmc", "nanogpt")


_Filling = tuple[str | None, str | None, str | None]  # The options `packing`, `last` and `overlong`.


class _Split(NamedTuple):
    name: str
    sources: list[Documents]  # One for each store if they are shuffled; else one in all.
    shares: list[Fraction] | None
    seed: int | None  # None keeps the input order.


def export_tokens(
    tokens: Tokens,
    out: Location,
    *,
    to: str,
    block_size: int | None = None,
    packing: str | None = None,
    last: str | None = None,
    overlong: str | None = None,
    weights: Sequence[float] | None = None,
    seed: int | None = None,
    validation: float | None = None,
    tokenizer_name: str | None = None,
    overwrite: bool = False,
    resources: Resources,
) -> Json:
    """Writes the folder `out`. Any export fits the smallest memory budget.

    The stores of `tokens` stay in order, unless `weights` or a `seed` asks for a shuffle. `validation` holds out what
    `Tokens.split` would of the stores joined, so the weights do not change which documents those are.
    """
    whole = reader_of(tokens)
    _check(whole, to, block_size, (packing, last, overlong), tokenizer_name)
    shares = None if weights is None else _shares(weights, whole)
    shuffles = weights is not None or seed is not None
    seed = 0 if seed is None else require_integer("--seed", seed, minimum=0, maximum=MAX_SEED)
    sources: dict[str, list[Documents]] = {TRAIN: [Reader(store) for store in whole.stores] if shuffles else [whole]}
    if validation is not None:
        sides = [sides_of(source, validation, seed, first=first) for source, first in _numbered(sources[TRAIN])]
        sources = {TRAIN: [kept for kept, _ in sides], VALIDATION: [held_out for _, held_out in sides]}
    # Every held-out document is written, so only training has weights.
    splits = [
        _Split(name, some, shares if name == TRAIN else None, seed if shuffles else None)
        for name, some in sources.items()
    ]
    for each in splits:
        _require_tokens(each)
    filling = packing, last, overlong
    packed = {} if block_size is None else {each.name: _packed(each, block_size, filling) for each in splits}
    with staging(out, overwrite) as target:
        export = Export(target, whole.stores[0], resources, validation is not None, tokenizer_name)
        if shuffles or packed:
            _verify(whole, resources)
        summaries = {
            each.name: _write_blocks(export, each, packed[each.name]) if packed else _write_documents(export, each, to)
            for each in splits
        }
    unit = "tokens" if block_size is None else "blocks"
    held_out = f", and {summaries[VALIDATION][unit]:,} to validate on," if validation is not None else ""
    progress.note(f"wrote {summaries[TRAIN][unit]:,} {unit}{held_out} for {to} in {target.path}")
    return {"path": str(target.path), "format": to, **summaries.pop(TRAIN), **summaries, "files": target.names}


def _check(whole: Documents, to: str, block_size: int | None, filling: _Filling, name: str | None) -> None:
    require_choice("--to", to, FORMATS)
    masked = [store for store in whole.stores if (chat := store.manifest.settings.chat) and chat.loss != "all"]
    if masked and to != "arrow":
        raise UsageError(
            f"{to} cannot hold the loss masks of {masked[0].folder}, so a model would be trained on the prompts too; "
            "use --to arrow, or tokenize with --loss all"
        )
    is_filled = any(
        given not in (None, usual) for given, usual in zip(filling, ("concat", "drop", "split"), strict=True)
    )
    if to != "arrow" and (block_size is not None or is_filled):
        raise UsageError(
            f"{to} cuts its own blocks as it trains, so leave out --block-size, --packing, --last and --overlong"
        )
    if block_size is None and is_filled:
        raise UsageError("--overlong, --packing and --last are about blocks, so give --block-size too")
    if name is not None and (to != "nanotron" or not name):
        raise UsageError("--tokenizer-name takes the Hub id or path to record for --to nanotron; else leave it out")
    if to == "nanogpt" and whole.settings.dtype != "uint16":
        raise TokenmillError(
            f"nanoGPT reads 16-bit ids, and this tokenizer's go up to {whole.settings.vocab_size - 1:,}; "
            "use a vocabulary of at most 65,536, or another format"
        )


def _shares(weights: Sequence[float], whole: Documents) -> list[Fraction]:
    if len(weights) != len(whole.stores):
        raise UsageError(f"--weights has {len(weights)} values for {len(whole.stores)} stores; give one for each")
    shares = [exact("a weight", weight) for weight in weights]
    if not any(shares):
        raise UsageError("all --weights are 0; give some store a weight")
    return [share / sum(shares) for share in shares]


def _numbered(sources: list[Documents]) -> list[tuple[Documents, int]]:
    """Each source, with the number that its first document has when they are joined."""
    return list(zip(sources, accumulate((source.documents for source in sources), initial=0), strict=False))


def _require_tokens(split: _Split) -> None:
    name, sources, shares, _ = split
    needed = [source for source, share in zip(sources, shares, strict=True) if share] if shares else []
    empty = next((source for source in needed if not source.tokens), None)
    if empty or not any(source.tokens for source in sources):
        advice = "give --validation a larger share" if name == VALIDATION else "there is nothing to export from it"
        raise TokenmillError(f"{(empty or sources[0]).name} holds no tokens, so {advice}")


def _verify(whole: Documents, resources: Resources) -> None:
    """Reading out of order cannot verify the checksums, so this pass does."""
    with progress.phase("checking the store", whole.tokens, "tokens") as phase:
        for ids in whole.stream(resources.batch_bytes, resources.threads):
            phase.advance(len(ids))
        if whole.settings.chat:
            Stream(whole.stream(resources.batch_bytes, resources.threads, masks=True)).finish()


def _write_documents(export: Export, split: _Split, to: str) -> Json:
    name, sources, shares, seed = split
    write = getattr(export, to)
    if seed is None:
        return {"tokens": sources[0].tokens, **write(name, sources[0])}
    text = Shuffled(sources, shares or [Fraction(source.tokens) for source in sources], seed, export.target.scratch())
    taken = []
    for source, tokens in zip(sources, text.taken, strict=True):
        taken.append({"path": str(source.stores[0].folder), "tokens": tokens, "left_out": source.tokens - tokens})
        if tokens < source.tokens:
            progress.note(f"to keep to the weights, left out {source.tokens - tokens:,} tokens of {source.name}")
    return {"tokens": text.tokens, **write(name, text), "sources": taken}


def _packed(split: _Split, size: int, filling: _Filling) -> list[Packing]:
    packing, last, overlong = filling
    packed = [Packing(source, size, packing, last, None, overlong=overlong) for source in split.sources]
    for each in packed:
        each.report()
    if not any(each.blocks for each in packed):
        raise TokenmillError(
            f"no block of {size:,} tokens can be filled from {packed[0].reader.name}; use --last pad, or a smaller size"
        )
    return packed


def _write_blocks(export: Export, split: _Split, packed: list[Packing]) -> Json:
    name, _, shares, seed = split
    blocks: Blocks | Mix
    if seed is None:
        blocks, summary = Blocks(packed[0], boundaries=True), packed[0].summary
    else:
        named = {f"{at + 1}: {each.reader.name}": Blocks(each, boundaries=True) for at, each in enumerate(packed)}
        with progress.quietly(True):  # It would speak of `max_epochs`, which an export does not take.
            blocks = mix(named, weights=dict(zip(named, shares, strict=True)) if shares else None, seed=seed)
        summary = {"blocks": len(blocks), **blocks.summary}
        for each, source in zip(packed, summary["sources"].values(), strict=True):
            if left_out := each.blocks - source["items"]:
                progress.note(f"to keep to the weights, left out {left_out:,} blocks of {each.reader.name}")
    export.arrow_blocks(name, blocks, repr([[(each.reader.identity, each.summary) for each in packed], shares, seed]))
    return summary
