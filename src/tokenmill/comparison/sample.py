"""Passages from all over a source, for what is too slow to do on the whole of it."""

import numpy as np

from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

PASSAGE_BYTES = 2000

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # Multiples of it fall evenly over 2**64, however many are taken.


class Sample:
    """Cuts documents into passages, and keeps `size`, picked by their numbers alone: the same whatever the batches."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: list[tuple[int, str]] = []
        self._numbered = 0
        self._unfinished = b""  # The start of a passage that goes on in the next fragment.
        self._begun = False  # Whether an earlier fragment of this document gave a passage.

    @property
    def passages(self) -> list[str]:
        return [passage for _, passage in self._kept if passage]

    def shrink(self, size: int) -> None:
        """Keeps what a sample of this smaller size would have."""
        self._size, self._kept = size, self._kept[:size]

    def offer(self, batch: Batch) -> None:
        if not batch.continued and not batch.continues:
            self._choose(batch.documents, begun=False)
            return
        text = self._unfinished + batch.documents[0]
        whole = len(text) - len(text) % PASSAGE_BYTES * batch.continues
        self._choose(Strings.of([text[:whole]]), begun=self._begun)
        self._unfinished, self._begun = text[whole:], batch.continues and (self._begun or whole > 0)

    def _choose(self, documents: Strings, *, begun: bool) -> None:
        firsts = np.append(0, np.cumsum(-(-documents.lengths // PASSAGE_BYTES)))  # Each document's first passage.
        places = np.arange(firsts[-1])
        ranks = (places + self._numbered + 1).astype(np.uint64) * _GOLDEN
        self._numbered += len(places)
        if len(self._kept) == self._size:
            better = ranks < np.uint64(self._kept[-1][0])
            places, ranks = places[better], ranks[better]
        for best in np.argsort(ranks)[: self._size]:
            document = np.searchsorted(firsts, places[best], side="right") - 1
            skipped = int(places[best] - firsts[document]) * PASSAGE_BYTES
            stretch = documents.text[documents.offsets[document] + skipped : documents.offsets[document + 1]]
            passage = _passage(stretch[:PASSAGE_BYTES].tobytes(), inside=begun or skipped > 0)
            self._kept.append((int(ranks[best]), passage))
        self._kept = sorted(self._kept)[: self._size]


def _passage(stretch: bytes, *, inside: bool) -> str:
    """Some tokenizers lose white space at a text's ends, so none is left where the document does not end."""
    passage = stretch.decode(errors="ignore")  # Only a cut character is dropped.
    if inside:
        passage = passage[passage.find("\n", 0, len(passage) // 2) + 1 :].lstrip()
    return passage.rstrip() if len(stretch) == PASSAGE_BYTES else passage
