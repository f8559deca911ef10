"""The public face of a token store."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.dataset.blocks import Blocks, is_later_rank
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.split import RUN, Side, sides_of
from tokenmill.errors import UsageError
from tokenmill.progress import format_count
from tokenmill.storage.folders import Location, folder_at
from tokenmill.store.manifest import TOKENIZER
from tokenmill.store.reader import Documents, Reader, position_of
from tokenmill.store.statistics import combine_statistics
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import note_other_framing, require_one_tokenizer
from tokenmill.types import Array, Int64s, Json


class Tokens:
    """The ids of a tokenized corpus, by document and in input order. Make one with `tokenize` or `Tokens.open`."""

    def __init__(self, reader: Documents, pad_id: int | None = None) -> None:
        """`pad_id` takes the place of the one that the store was made with."""
        self._reader, self._pad_id = reader, pad_id

    @classmethod
    def open(cls, path: Location, *more: Location) -> "Tokens":
        """Opens the output folder, or URL, of a finished `tokenize`; or several of one tokenizer, joined."""
        stores = [Store(folder_at(location)) for location in (path, *more)]
        require_one_tokenizer({str(store.folder): store for store in stores})
        for store in stores:
            store.check_sizes()
        kinds = {store.manifest.settings.chat is None: store.folder for store in stores}
        if len(kinds) > 1:
            raise UsageError(
                f"{kinds[False]} holds conversations and {kinds[True]} plain text, which are packed differently; "
                "open each on its own, and give their blocks to tokenmill.mix"
            )
        note_other_framing(stores)
        for folder, times in Counter(str(store.folder) for store in stores).items():
            if times > 1:
                progress.note(
                    f"{folder} is named {times:,} times, so its documents repeat, "
                    "and a split would hold out some that are also trained on"
                )
        return cls(Reader(*stores))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self._reader, self._pad_id)

    def __len__(self) -> int:
        return self._reader.documents

    def __getitem__(self, index: int) -> Array:
        """A copy of one document's ids, with its BOS and EOS. An empty or skipped row has none at all."""
        return self._reader.read([self._reader.document(position_of(index, len(self), "document"))])

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        documents, tokens = format_count(len(self), "document"), format_count(self._reader.tokens, "token")
        return f"<Tokens at {self._reader.name}: {documents}, {tokens}>"

    @cached_property
    def lengths(self) -> Int64s:
        """The number of ids in each document, read-only."""
        lengths = np.empty(len(self), np.int64)
        for at, run in enumerate(self._reader.lengths(RUN)):
            lengths[at * RUN : (at + 1) * RUN] = run
        lengths.flags.writeable = False
        return lengths

    def origin(self, index: int) -> Json:
        """The `file` that a document came from, and its `row` among that file's documents, from 0.

        `file` is None for text from memory or a pipe, and in a store that does not record its files.
        """
        return self._reader.origin(position_of(index, len(self), "document"))

    def split(self, share: float, *, seed: int = 0) -> tuple["Tokens", "Tokens"]:
        """Holds out a `share` of the documents, spread evenly. Gives the rest, then those. No id is copied.

        A document's side depends only on its index, `share` and `seed`, so it stays there when the store grows.
        """
        kept, held_out = sides_of(self._reader, share, seed)
        documents = format_count(len(self), "document")
        for side in (kept, held_out):
            if not side.tokens:
                progress.note(f"{side.name} has no tokens, as the split is of only {documents}")
        return Tokens(kept, self._pad_id), Tokens(held_out, self._pad_id)

    def blocks(
        self,
        size: int,
        *,
        packing: str | None = None,
        last: str | None = None,
        overlong: str | None = None,
        pad_id: int | None = None,
        boundaries: bool | None = None,
        quiet: bool = False,
    ) -> Blocks:
        """The store as a dataset of blocks of `size` tokens. No id is copied or rewritten.

        Args:
            packing: `"concat"` runs the documents together. `"document"` never puts two in one block. `"best-fit"`
                cuts only documents that are longer than a block, and pads the little room that is left. The default
                is `"concat"`, and for conversations `"best-fit"`.
            last: Whether to `"drop"` or `"pad"` a partial block, under `"concat"` and `"document"`. The default is
                `"drop"`, and for conversations `"pad"`.
            overlong: Whether to `"split"`, `"truncate"` or `"drop"` a document that is longer than a block, under
                `"best-fit"` and `"document"`. The default is `"split"`, and for conversations `"truncate"`.
            pad_id: By default the tokenizer's padding token, else its EOS.
            boundaries: Adds `position_ids` and `lengths` to each item, for attention that stays inside a document.
                The default is False, and for conversations True.
            quiet: Says nothing. Under torchrun, only the first rank speaks in any case.
        """
        pad_id = self._pad_id if pad_id is None else pad_id
        settings = self._reader.settings
        with progress.quietly(quiet or is_later_rank()):
            packed = Packing(self._reader, size, packing, last, pad_id, overlong=overlong)
            if pad_id is not None and packed.padded and packed.pad_id >= (ids := settings.vocab_size):
                progress.note(f"pad_id={pad_id} is past the tokenizer's {ids:,} ids, so the model needs a row for it")
            packed.report()
        return Blocks(packed, settings.chat is not None if boundaries is None else bool(boundaries))

    @property
    def summary(self) -> Json:
        """What was read and written, ready for JSON. One side of a split knows only its documents and tokens."""
        reader = self._reader
        stores, settings, folder = reader.stores, reader.settings, reader.stores[0].folder
        counts = combine_statistics([store.manifest.statistics for store in stores])
        if isinstance(reader, Side):
            how = {"share": float(reader.share), "seed": reader.seed, "held_out": reader.held_out}
            counts = {"documents": reader.documents, "tokens": reader.tokens, "split": how}
        return {
            "path": str(folder),
            **({"paths": [str(store.folder) for store in stores]} if stores[1:] else {}),
            **counts,
            "shards": sum(len(store.manifest.parts) for store in stores),
            "dtype": settings.dtype,
            "vocab_size": settings.vocab_size,
            "bos": list(settings.bos),
            "eos": list(settings.eos),
            "parse_special": settings.parse_special,
            **({"chat": {"loss": chat.loss, "date": chat.date}} if (chat := settings.chat) else {}),
            "tokenizer": f"{folder}/{TOKENIZER}",
        }


def reader_of(tokens: Tokens) -> Documents:
    return tokens._reader
