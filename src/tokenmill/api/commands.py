"""The commands that open a stored thing and call its methods, and so have no Python function: info, show, select."""

import os
from contextlib import suppress
from typing import Any

from tokenmill import progress
from tokenmill.counts.counts import read_summary
from tokenmill.counts.parquet import is_counts_file
from tokenmill.dataset.blocks import describe_block, describe_document, numbers_of, packing_of
from tokenmill.dataset.mixing import Mix, sources_of
from tokenmill.dataset.order import MAX_SEED
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.saved_mix import holds_mix
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.errors import TokenmillError, UsageError, require_count, require_integer
from tokenmill.execution.resources import Resources
from tokenmill.files.folders import folder_at
from tokenmill.progress import format_count
from tokenmill.store.manifest import JOB, MANIFEST
from tokenmill.store.reader import position_of
from tokenmill.store.saved_view import RECORD as VIEW
from tokenmill.store.saved_view import require_room
from tokenmill.tokenizer.folder import RECORD, SPEC
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.types import Json


def select(
    stores: list[str],
    output: str,
    *,
    where: str | None = None,
    tokens: int | str | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    copy: bool = False,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    quiet: bool = False,
) -> Json:
    """Filters, then samples, then shuffles. Gives the summary of what was saved."""
    if seed is not None and tokens is None and not shuffle:
        raise UsageError("--seed is for a sample or a shuffle, so give --tokens N or --shuffle too")
    seed = require_integer("--seed", seed or 0, minimum=0, maximum=MAX_SEED)
    count = None if tokens is None else require_count("--tokens", tokens)
    Resources.of(threads, memory)
    if not copy:
        require_room(folder_at(output), overwrite)
    with progress.quietly(quiet):
        chosen = whole = Tokens.open(*stores)
        if where is not None:
            chosen = chosen.where(where, threads=threads, memory=memory)
        if count is not None:
            chosen = chosen.sample(tokens=count, seed=seed)
        if shuffle:
            chosen = chosen.shuffle(seed=seed)
        summary = chosen.save(output, copy=copy, overwrite=overwrite, threads=threads, memory=memory).summary
        progress.note(
            f"saved {len(chosen):,} of {format_count(len(whole), 'document')}, with "
            f"{format_count(summary['tokens'], 'token')}, as a {'store' if copy else 'view'} in {summary['path']}"
        )
        return summary


def show(
    stores: str | list[str],
    *,
    document: int | None = None,
    block: int | None = None,
    block_size: int | None = None,
    packing: str | None = None,
    quiet: bool = False,
) -> Json:
    """Each of the `pieces` has its origin, its `text` and any kept `columns`; a conversation's has its `runs` too."""
    paths = [stores] if isinstance(stores, str) else stores
    if len(paths) == 1 and is_saved_mix(paths[0]):
        if block is None or (document, block_size, packing) != (None, None, None):
            raise UsageError(
                f"{paths[0]} is a saved mix, which has its own blocks; give only --block N, for its item N"
            )
        with progress.quietly(quiet):
            return {"path": str(folder_at(paths[0]))} | _describe_item(Mix.load(paths[0]), block)
    if (document is None) == (block is None):
        raise UsageError("give either --document N, or --block N with --block-size N")
    if block is None and (block_size, packing) != (None, None):
        raise UsageError("--block-size and --packing are about blocks, so give --block instead of --document")
    if block is not None and block_size is None:
        raise UsageError("--block needs the --block-size that the blocks were made with")
    with progress.quietly(quiet):
        reader = reader_of(Tokens.open(*paths))
        if block_size is None:
            return {"path": reader.name} | describe_document(reader, _existing(document, reader.documents, "document"))
        packed = Packing(reader, block_size, packing, None, None)
        return {"path": reader.name} | describe_block(packed, _existing(block, packed.blocks, "block"))


def _describe_item(data: Mix, index: int) -> Json:
    origin = data.origin(item := _existing(index, len(data), "item"))
    blocks = sources_of(data)[origin["source"]]
    return {"item": item, **origin} | describe_block(
        packing_of(blocks), numbers_of(blocks)[origin["index"]], origin["epoch"]
    )


def _existing(index: int | None, count: int, what: str) -> int:
    try:
        return position_of(index or 0, count, what)
    except IndexError as error:
        raise UsageError(f"{error}; they count from 0") from None


def info(path: str, *, quiet: bool = False) -> Json:
    """The summary of a token store, a saved view or mix, a counts file or a tokenizer."""
    with progress.quietly(quiet):
        if path.endswith(".parquet") or ("://" not in path and is_counts_file(path)):
            return read_summary(path)
        if is_saved_mix(path):
            return Mix.load(path).summary
        if is_token_store(path):
            return Tokens.open(path).summary
        if os.path.isdir(path) and not any(name.endswith((SPEC, RECORD, ".model")) for name in os.listdir(path)):
            raise TokenmillError(f"{path} holds no tokenizer and no token store; give the -o of an earlier command")
        return Tokenizer.load(path).summary


def is_saved_mix(source: Any) -> bool:
    with suppress(TokenmillError):  # It is no path, or a server refuses to say that a file is missing.
        return holds_mix(folder_at(source))
    return False


def is_token_store(path: str) -> bool:
    """Finished or not, or a saved view. Tokenizers are never at URLs."""
    return "://" in path or any(folder_at(path).size(name) is not None for name in (MANIFEST, JOB, VIEW))
