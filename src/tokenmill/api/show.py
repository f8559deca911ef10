"""A document or a block of token stores or saved views as text, with its boundaries and origins."""

from tokenmill import progress
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.showing import describe_block, describe_document
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.errors import UsageError
from tokenmill.store.reader import position_of
from tokenmill.types import Json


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
    if (document is None) == (block is None):
        raise UsageError("give either --document N, or --block N with --block-size N")
    if block is None and (block_size, packing) != (None, None):
        raise UsageError("--block-size and --packing are about blocks, so give --block instead of --document")
    if block is not None and block_size is None:
        raise UsageError("--block needs the --block-size that the blocks were made with")
    with progress.quietly(quiet):
        reader = reader_of(Tokens.open(*([stores] if isinstance(stores, str) else stores)))
        if block_size is None:
            return {"path": reader.name} | describe_document(reader, _existing(document, reader.documents, "document"))
        packed = Packing(reader, block_size, packing, None, None)
        return {"path": reader.name} | describe_block(packed, _existing(block, packed.blocks, "block"))


def _existing(index: int | None, count: int, what: str) -> int:
    try:
        return position_of(index or 0, count, what)
    except IndexError as error:
        raise UsageError(f"{error}; they count from 0") from None
