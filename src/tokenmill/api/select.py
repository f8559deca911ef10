"""Chooses documents of token stores, and saves them as a view or as a store of their own."""

from tokenmill import progress
from tokenmill.dataset.order import MAX_SEED
from tokenmill.dataset.tokens import Tokens
from tokenmill.errors import UsageError, require_count, require_integer
from tokenmill.execution.resources import Resources
from tokenmill.progress import format_count
from tokenmill.storage.folders import folder_at
from tokenmill.store.saved_view import require_room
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
