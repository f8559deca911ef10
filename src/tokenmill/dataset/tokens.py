"""The public face of a token store."""

from collections.abc import Iterator

from tokenmill.dataset.blocks import Blocks
from tokenmill.dataset.packing import Packing
from tokenmill.storage.folders import Location, folder_at
from tokenmill.store.manifest import TOKENIZER
from tokenmill.store.reader import Reader, position_of
from tokenmill.types import Array, Json


class Tokens:
    """The ids of a tokenized corpus, by document and in input order. Make one with `tokenize` or `Tokens.open`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @classmethod
    def open(cls, path: Location) -> "Tokens":
        """Opens the output folder, or URL, of a finished `tokenize`."""
        reader = Reader(folder_at(path))
        reader.check_sizes()
        return cls(reader)

    def __len__(self) -> int:
        return self._reader.documents

    def __getitem__(self, index: int) -> Array:
        """A copy of one document's ids, with its BOS and EOS. An empty or skipped row has none at all."""
        return self._reader.read([self._reader.document(position_of(index, len(self), "document"))])

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<Tokens at {self._reader.folder}: {len(self):,} documents, {self._reader.tokens:,} tokens>"

    def blocks(
        self,
        size: int,
        *,
        packing: str = "concat",
        last: str = "drop",
        pad_id: int | None = None,
        boundaries: bool = False,
    ) -> Blocks:
        """The store as a dataset of blocks of `size` tokens. No id is copied or rewritten.

        Args:
            packing: `"concat"` runs the documents together. `"document"` never puts two in one block. `"best-fit"`
                cuts only documents that are longer than a block, and pads the little room that is left.
            last: Whether to `"drop"` or `"pad"` a partial block, under `"concat"` and `"document"`.
            pad_id: By default the tokenizer's padding token, else its EOS.
            boundaries: Adds `position_ids` and `lengths` to each item, for attention that stays inside a document.
        """
        packed = Packing(self._reader, size, packing, last, pad_id)
        packed.report()
        return Blocks(packed, bool(boundaries))

    @property
    def summary(self) -> Json:
        """What was read and written, ready for JSON."""
        manifest, folder = self._reader.manifest, self._reader.folder
        settings = manifest.settings
        return {
            "path": str(folder),
            **manifest.ledger,
            "shards": len(manifest.parts),
            "dtype": settings.dtype,
            "vocab_size": settings.vocab_size,
            "bos": list(settings.bos),
            "eos": list(settings.eos),
            "parse_special": settings.parse_special,
            "tokenizer": f"{folder}/{TOKENIZER}",
        }


def reader_of(tokens: Tokens) -> Reader:
    return tokens._reader
