"""The dataset that training reads, and its blocks and documents as text."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, overload

import numpy as np

from tokenmill.chat.showing import bracket_targets, decode_runs
from tokenmill.dataset.guards import guard_batch
from tokenmill.dataset.packing import IGNORED, Packing
from tokenmill.errors import TokenmillError
from tokenmill.progress import printable
from tokenmill.store.columns import MASK
from tokenmill.store.reader import Documents, position_of
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.types import Array, Int64s, Json

MARGIN = "| "  # Before each line of the corpus, so that none can pass for a heading.

_tokenizer_of = lru_cache(maxsize=1)(tokenizer_of)  # People look at one document after another.

Item = dict[str, Int64s]


def describe_document(reader: Documents, number: int) -> Json:
    return {"pieces": [_describe_piece(reader, number, 0, reader.document(number)[1])]}


def describe_block(packing: Packing, number: int, epoch: int = 0) -> Json:
    places = [(each["document"], each["start"], each["stop"]) for each in packing.origin(number)]
    padding = packing.size - sum(stop - start for _, start, stop in places)
    pieces = [_describe_piece(packing.reader, *at) for at in places]
    if packing.fim:
        ids, lengths, _ = packing.examples([number], epoch)
        padding, decode = packing.size - len(ids), _tokenizer_of(packing.reader.stores[0]).decode
        for piece, example in zip(pieces, np.split(ids, lengths.cumsum()[:-1]), strict=True):
            piece["text"] = decode(example)
    return {"block": number, "padding": padding, "pieces": pieces}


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


class Blocks:
    """A map-style dataset of blocks of one size. Make one with `Tokens.blocks`.

    It is a view of the store, pickles as a path, and needs no PyTorch: any `DataLoader`, sampler or `Trainer` takes it.
    A slice is another `Blocks`.
    """

    def __init__(self, packing: Packing, boundaries: bool, blocks: range | None = None, epoch: int = 0) -> None:
        self._packing, self._boundaries, self._epoch = packing, boundaries, epoch
        self._blocks = range(packing.blocks) if blocks is None else blocks
        self._is_guarded = boundaries or packing.reader.settings.chat is not None
        self._has_neighbours = boundaries and packing.packing != "document"

    def __len__(self) -> int:
        return len(self._blocks)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> "Blocks": ...
    def __getitem__(self, index: int | slice) -> "Item | Blocks":
        """Fresh int64 arrays, each as long as a block.

        `labels` are `input_ids`, unshifted, with -100 on padding and outside a conversation's targets. With
        `boundaries`, each document's first label is -100 too, `position_ids` start from 0 at each document and at the
        padding, and `lengths` has the tokens of each document in the block, then zeros.
        """
        if isinstance(index, slice):
            return Blocks(self._packing, self._boundaries, self._blocks[index], self._epoch)
        return self._read_items([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Item]:
        """Several items, read together. A `DataLoader` calls this for each batch."""
        items = self._read_items(indices)
        return guard_batch(items, has_neighbours=self._has_neighbours) if self._is_guarded else items

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        packing = self._packing
        rest = (
            f"a slice of {packing.blocks:,}"
            if self._is_slice
            else f"{packing.dropped:,} dropped, {packing.padded:,} padded"
        )
        rest += f", fim={packing.fim.options['fim']}" if packing.fim else ""
        return f"<Blocks at {packing.reader.name}: {len(self):,} of {packing.size:,} tokens, {packing.packing}, {rest}>"

    def origin(self, index: int) -> list[Json]:
        """Where a block's ids come from, in order: each is `tokens[document][start:stop]`, from a `file` and `row`.

        With `fim`, these are the ids before they are rearranged.
        """
        return self._packing.origin(self._locate(index))

    def show(self, index: int) -> str:
        """A block as text for a terminal, with each document's boundaries, origin, kept values and targets."""
        return render(describe_block(self._packing, self._locate(index), self._epoch))

    @property
    def summary(self) -> Json:
        """Ready for JSON. `kept` + `dropped` is the store's `tokens`, and `kept` + `padded` fills the blocks.

        A slice has its own number of `blocks`, and those counts under `slice_of`. With `fim`, `kept` counts stored
        tokens, and `padded` includes what the markers and the cuts add.
        """
        counts = self._packing.summary
        if self._is_slice:
            options = {name: counts.pop(name) for name in ("block_size", "packing", "last", "pad_id")}
            counts = {"blocks": len(self), **options, "slice_of": counts}
        counts |= {"boundaries": self._boundaries} | (self._packing.fim.options if self._packing.fim else {})
        return {"path": str(self._packing.reader.stores[0].folder), **counts}

    def to_datasets(self) -> Any:
        """The same items as a `datasets.Dataset`, which maps an Arrow file that is written at the first call.

        With `boundaries`, it also has TRL's `seq_lengths`.
        """
        try:
            from tokenmill.dataset.arrow import BlocksDataset, cache_blocks
        except ImportError as error:
            raise TokenmillError("to_datasets() needs datasets; pip install 'tokenmill[datasets]'") from error

        path = cache_blocks(self._packing, self._blocks, self._boundaries, partial(self._read_columns, dtype=np.int32))
        # Arrow stops at the stream's own end, and so never sees the cache's checksum.
        dataset = BlocksDataset.from_file(str(path))
        dataset.block_size = self._packing.size
        dataset.is_guarded, dataset.has_neighbours = self._is_guarded, self._has_neighbours
        return dataset

    @property
    def _is_slice(self) -> bool:
        return self._blocks != range(self._packing.blocks)

    def _locate(self, index: int) -> int:
        return self._blocks[position_of(index, len(self._blocks), "block")]

    def _read_items(self, indices: Iterable[int]) -> list[Item]:
        blocks = list(map(self._locate, indices))
        columns = self._read_columns(blocks, np.int64) if blocks else {}
        return [{name: rows[at] for name, rows in columns.items()} for at in range(len(blocks))]

    def _read_columns(self, blocks: Sequence[int], dtype: type[np.integer]) -> dict[str, Array]:
        columns = self._packing.columns(blocks, dtype, boundaries=self._boundaries, epoch=self._epoch)
        if self._boundaries:  # A model would predict a document's first token from the document before.
            columns["labels"][columns["position_ids"] == 0] = IGNORED
        return columns


def at_epoch(blocks: Blocks, epoch: int) -> Blocks:
    """As a mix reads them in an epoch, from 0. Fill-in-the-middle draws anew in each."""
    return Blocks(blocks._packing, blocks._boundaries, blocks._blocks, epoch) if has_fim(blocks) else blocks


def has_fim(blocks: Blocks) -> bool:
    """If so, their ids are no spans of the store."""
    return blocks._packing.fim is not None


def options_of(blocks: Blocks) -> Json:
    """The arguments of `Tokens.blocks` that make them again, before any slice. Saved mixes hold these."""
    packing = blocks._packing
    options = {name: getattr(packing, name) for name in ("size", "packing", "last", "overlong", "pad_id")}
    return options | {"boundaries": blocks._boundaries} | (packing.fim.options if packing.fim else {})


def is_later_rank() -> bool:
    """Whether torchrun started this process, and not as its first. All ranks would say the same of their data."""
    return os.environ.get("RANK", "0") != "0"


def may_share_rows(blocks: Blocks) -> bool:
    """Whether the blocks have boundaries, and a packing that may put several documents in one."""
    return blocks._has_neighbours


def numbers_of(blocks: Blocks) -> range:
    """Those that the blocks have in their packing."""
    return blocks._blocks


def packing_of(blocks: Blocks) -> Packing:
    return blocks._packing
