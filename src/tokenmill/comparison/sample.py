"""Passages from all over a source, for what is too slow to do on the whole of it."""

import numpy as np

from tokenmill.corpus.batch import Batch

PASSAGE_BYTES = 2000

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Multiples of it fall evenly over 2**64, however many are taken.


class Sample:
    """One passage from each of `size` documents, picked by their numbers alone, and so the same on every run."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: list[tuple[int, str]] = []

    @property
    def passages(self) -> list[str]:
        return [passage for _, passage in self._kept]

    def offer(self, batch: Batch, first_document: int) -> None:
        if batch.continued:
            return
        places = np.flatnonzero(batch.documents.lengths)
        ranks = (places + first_document + 1).astype(np.uint64) * _GOLDEN
        if len(self._kept) == self._size:
            better = ranks < np.uint64(self._kept[-1][0])
            places, ranks = places[better], ranks[better]
        for best in np.argsort(ranks)[: self._size]:
            rank = int(ranks[best])
            self._kept.append((rank, _passage(batch.documents[places[best]], rank)))
        self._kept = sorted(self._kept)[: self._size]


def _passage(document: bytes, seed: int) -> str:
    """All of a short document. Of a long one, a stretch from anywhere, since beginnings are often boilerplate."""
    if len(document) <= PASSAGE_BYTES:
        return document.decode()
    start = seed % (len(document) - PASSAGE_BYTES)
    start = max(start, document.find(b"\n", start, start + PASSAGE_BYTES // 2))
    stretch = document[start : start + PASSAGE_BYTES].decode(errors="ignore")  # Only a cut character is dropped.
    return stretch.lstrip() or stretch  # Some tokenizers lose a leading space, which the document may not have.
