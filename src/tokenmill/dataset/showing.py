"""Documents and blocks as text, with their boundaries, targets and origins."""

import json
from functools import lru_cache

from tokenmill.dataset.packing import Packing
from tokenmill.encode.chat.showing import bracket_targets, decode_runs
from tokenmill.store.columns import MASK
from tokenmill.store.reader import Documents
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.terminal import printable
from tokenmill.types import Json

MARGIN = "| "  # Before each line of the corpus, so that none can pass for a heading.

_tokenizer_of = lru_cache(maxsize=1)(tokenizer_of)  # People look at one document after another.


def describe_document(reader: Documents, number: int) -> Json:
    return {"pieces": [_describe_piece(reader, number, 0, reader.document(number)[1])]}


def describe_block(packing: Packing, number: int) -> Json:
    places = [(each["document"], each["start"], each["stop"]) for each in packing.origin(number)]
    padding = packing.size - sum(stop - start for _, start, stop in places)
    return {"block": number, "padding": padding, "pieces": [_describe_piece(packing.reader, *at) for at in places]}


def _describe_piece(reader: Documents, number: int, start: int, stop: int) -> Json:
    """The kept values stand apart, under `columns`, so that none can take the place of a key such as `text`."""
    (first, tokens), kept = reader.document(number), dict(reader.origin(number))
    piece = {"document": number, "start": start, "stop": stop, "file": kept.pop("file"), "row": kept.pop("row")}
    decode, spans = _tokenizer_of(reader.stores[0]).decode, [(first + start, stop - start)]
    piece |= {"tokens": tokens, "text": decode(ids := reader.read(spans))}
    if reader.settings.chat:
        piece["runs"] = decode_runs(ids, reader.read(spans, column=MASK), decode)
    if kept:  # Dates and decimals become text, and NaN becomes null, so that this is ready for JSON.
        piece["columns"] = json.loads(json.dumps(kept, default=str), parse_constant=lambda _: None)
    return piece


def render(description: Json) -> str:
    """For a terminal. The corpus's control characters are spelled as escapes, and its tabs kept."""
    lines = []
    for piece in description["pieces"]:
        source = "text with no recorded file" if piece["file"] is None else printable(piece["file"])
        extent = f"tokens {piece['start']:,} to {piece['stop']:,} of {piece['tokens']:,}"
        lines.append(f"document {piece['document']}, {extent}: row {piece['row']} of {source}")
        for name, value in piece.get("columns", {}).items():
            lines.append(printable(f"  {name} = {json.dumps(value, ensure_ascii=False)}"))
        if text := bracket_targets(piece["runs"]) if "runs" in piece else piece["text"]:
            lines += [MARGIN + "\t".join(map(printable, line.split("\t"))) for line in text.split("\n")]
    if padding := description.get("padding"):
        lines.append(f"{padding:,} token{'s' * (padding > 1)} of padding")
    return "\n".join(lines)
