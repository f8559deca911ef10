"""The public face of a token store."""

import operator
from collections.abc import Iterator

from tokenmill.runtime.folders import Location, folder_at
from tokenmill.runtime.types import Array, Json
from tokenmill.tokens.manifest import TOKENIZER
from tokenmill.tokens.reader import Reader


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
        return self._reader.read([self._reader.document(range(len(self))[operator.index(index)])])

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"<Tokens at {self._reader.folder}: {len(self):,} documents, {self._reader.tokens:,} tokens>"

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
