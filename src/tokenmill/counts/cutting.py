"""Counts long documents in parts, for a pipeline that may leave megabytes of plain sentences as one word.

Each cut depends only on the one before it, so a document is cut alike whether it comes whole or in fragments.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tokenmill.corpus.chunks import Deferred
from tokenmill.text.batch import Batch, Chunk, Shard
from tokenmill.text.strings import Strings


def cut_documents(documents: Strings, most: int) -> Strings:
    """Cuts each document of over `most` bytes. With 8, `to be or not to be` is `to be or`, ` not to`, ` be`."""
    offsets, text = documents.offsets, documents.text.data
    long = np.flatnonzero(documents.lengths > most)
    cuts = [cut for at in long for cut in _cuts(text, int(offsets[at]), int(offsets[at + 1]), most)]
    return Strings(documents.text, np.insert(offsets, offsets.searchsorted(cuts), cuts)) if cuts else documents


def _cuts(text: memoryview | bytearray, start: int, end: int, most: int) -> Iterator[int]:
    """A part ends before the last space in its second half, or else between two characters."""
    while end - start > most:
        half = start + most // 2 + 1
        space = bytes(text[half : start + most + 1]).rfind(b" ")
        start = half + space if space >= 0 else start + most
        while text[start] & 0xC0 == 0x80:
            start -= 1
        yield start


class CutShard(Shard):
    """The same documents, whose fragments end only where `cut_documents` would cut."""

    def __init__(self, shard: Shard, most: int) -> None:
        self._shard, self._most, self.name, self.size = shard, most, shard.name, shard.size

    def within(self, memory: int | None) -> "CutShard":
        return CutShard(self._shard.within(memory), self._most)

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        """Fragments are wrapped, so that `recut` looks for no other place to cut them."""
        held, source_bytes, continued = bytearray(), 0, False
        for chunk in self._shard.chunks(batch_bytes):
            if not isinstance(chunk, Batch) or not (chunk.continues or chunk.continued):
                yield chunk
                continue
            held += chunk.documents.text[: chunk.size].data
            source_bytes += chunk.source_bytes
            if cut := max(_cuts(held, 0, len(held), self._most), default=0) if chunk.continues else len(held):
                parts = replace(chunk, documents=Strings.of([bytes(held[:cut])]), continued=continued)
                yield Deferred(parts.parse, cut, source_bytes)
                held, source_bytes, continued = held[cut:], 0, chunk.continues
