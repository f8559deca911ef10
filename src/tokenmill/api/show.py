"""A document or a block of a token store as text, with its boundaries and origins."""

from tokenmill import progress
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.encode.chat.showing import bracket_targets, decode_runs
from tokenmill.errors import UsageError
from tokenmill.store.reader import position_of
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.terminal import printable
from tokenmill.types import Json

MARGIN = "| "  # Before each line of the corpus, so that none can pass for a heading.


def show(
    store: str,
    *,
    document: int | None = None,
    block: int | None = None,
    block_size: int | None = None,
    packing: str | None = None,
    quiet: bool = False,
) -> Json:
    """Each of the `pieces` is what `Blocks.origin` gives, with its `text`; a conversation's has its `runs` too."""
    if (document is None) == (block is None):
        raise UsageError("give either --document N, or --block N with --block-size N")
    if block is None and (block_size, packing) != (None, None):
        raise UsageError("--block-size and --packing are about blocks, so give --block instead of --document")
    if block is not None and block_size is None:
        raise UsageError("--block needs the --block-size that the blocks were made with")
    with progress.quietly(quiet):
        reader = reader_of(Tokens.open(store))
        summary: Json = {"path": reader.name}
        if document is not None:
            number = _existing(document, reader.documents, "document")
            pieces = [{"document": number, "start": 0, "stop": reader.document(number)[1], **reader.origin(number)}]
        elif block is not None and block_size is not None:
            packed = Packing(reader, block_size, packing, None, None)
            number = _existing(block, packed.blocks, "block")
            pieces = packed.origin(number)
            summary |= {"block": number, "padding": block_size - sum(each["stop"] - each["start"] for each in pieces)}
        tokenizer = tokenizer_of(reader.stores[0])
        for piece in pieces:
            first, piece["tokens"] = reader.document(piece["document"])
            span = first + piece["start"], piece["stop"] - piece["start"]
            piece["text"] = tokenizer.decode(ids := reader.read([span]))
            if reader.settings.chat:
                piece["runs"] = decode_runs(ids, reader.read([span], masks=True), tokenizer.decode)
        return summary | {"pieces": pieces}


def render(summary: Json) -> str:
    """For a terminal. The corpus's control characters are spelled as escapes, and its tabs kept."""
    lines = []
    for piece in summary["pieces"]:
        source = "text with no recorded file" if piece["file"] is None else printable(piece["file"])
        extent = f"tokens {piece['start']:,} to {piece['stop']:,} of {piece['tokens']:,}"
        lines.append(f"document {piece['document']}, {extent}: row {piece['row']} of {source}")
        if text := bracket_targets(piece["runs"]) if "runs" in piece else piece["text"]:
            lines += [MARGIN + "\t".join(map(printable, line.split("\t"))) for line in text.split("\n")]
    if summary.get("padding"):
        lines.append(f"{summary['padding']:,} tokens of padding")
    return "\n".join(lines)


def _existing(index: int, count: int, what: str) -> int:
    try:
        return position_of(index, count, what)
    except IndexError as error:
        raise UsageError(f"{error}; they count from 0") from None
