"""One side of a split by document. No id is copied: a table says which runs of the whole belong to the side."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from numbers import Real
from typing import Any, BinaryIO

import numpy as np

from tokenmill import progress
from tokenmill.dataset.order import MAX_SEED, SPLITTING, Strata, key_of
from tokenmill.errors import UsageError, require_integer
from tokenmill.store.cache import cached, content_of
from tokenmill.store.manifest import digest
from tokenmill.store.reader import Documents, Span, in_runs
from tokenmill.types import Array, Int64s, Json

RUN = 1 << 18  # The documents that are looked at together.
MAX_DENOMINATOR = 10**9  # Of a share. Like all in order.py, this decides what a seed gives.


def sides_of(whole: Documents, share: float, seed: int, *, first: int = 0, run: int = RUN) -> tuple["Side", "Side"]:
    """The documents that are kept, and the `share` of them that is held out. They are numbered from `first`."""
    if not isinstance(share, Real) or not 1 / MAX_DENOMINATOR <= share <= 1 - 1 / MAX_DENOMINATOR:
        raise UsageError(f"the share to hold out must be a number between 0 and 1, such as 0.001, not {share!r}")
    exact = Fraction(str(share)).limit_denominator(MAX_DENOMINATOR)
    seed = require_integer("seed", seed, minimum=0, maximum=MAX_SEED)
    return Side(whole, exact, seed, False, first, run), Side(whole, exact, seed, True, first, run)


class Side(Documents):
    """A document's side follows from its number, the share and the seed, so documents that come later change nothing.

    The table has a row for each run of neighbours: its first document and first token, here and in the whole. A last
    row has the totals. If the whole has documents of 5, 2, 4 and 3 tokens, and the second is on the other side:

        document  token  whole's document  whole's token
               0      0                 0              0
               1      5                 2              7
               3     12                 4             14
    """

    def __init__(self, whole: Documents, share: Fraction, seed: int, held_out: bool, first: int, run: int) -> None:
        self.whole, self.share, self.seed, self.held_out = whole, share, seed, held_out
        self._first, self._run = first, run
        self._strata = Strata(share.numerator, share.denominator, key_of(seed, SPLITTING))
        self.name = f"{whole.name} ({'' if held_out else 'without the '}held-out {float(share):g})"
        self.identity = digest(f"{whole.identity} {share} {seed} {held_out} {first}".encode())
        self.stores, self.settings = whole.stores, whole.settings
        path = cached(self.stores[0].folder, f"{self.identity}-v1.runs", self._write_table)
        table = content_of(path).view("<i8").reshape(-1, 4)
        self._documents, self._tokens, self._whole_documents, self._whole_tokens = table.T
        self.documents, self.tokens = self._documents.item(-1), self._tokens.item(-1)

    def __reduce__(self) -> tuple[Any, ...]:
        return Side, (self.whole, self.share, self.seed, self.held_out, self._first, self._run)

    def document(self, number: int) -> Span:
        at = _row(self._documents, number)
        start, length = self.whole.document(self._in_whole(number, at))
        return start - self._whole_tokens.item(at) + self._tokens.item(at), length

    def document_at(self, position: int) -> int:
        at = _row(self._tokens, position)
        number = self.whole.document_at(position - self._tokens.item(at) + self._whole_tokens.item(at))
        return int(number - self._whole_documents.item(at) + self._documents.item(at))

    def origin(self, number: int) -> Json:
        return self.whole.origin(self._in_whole(number, _row(self._documents, number)))

    def read(self, spans: Iterable[Span], *, masks: bool = False) -> Array:
        return self.whole.read(self._spans_in_whole(spans), masks=masks)

    def cuts(self, spans: Iterable[Span]) -> Int64s:
        return self.whole.cuts(self._spans_in_whole(spans))

    def lengths(self, run: int) -> Iterator[Int64s]:
        return in_runs((lengths[here] for lengths, here in self._scan()), run)

    def stream(self, batch_bytes: int, threads: int = 1, *, masks: bool = False) -> Iterator[Array]:
        start = done = 0
        for ids in self.whole.stream(batch_bytes, threads, masks=masks):
            stop = self._tokens_before(start + len(ids))
            if spans := list(self._spans_in_whole([(done, stop - done)])):
                yield np.concatenate([ids[first - start : first - start + length] for first, length in spans])
            start, done = start + len(ids), stop

    def _in_whole(self, number: int, at: int) -> int:
        return int(number - self._documents.item(at) + self._whole_documents.item(at))

    def _tokens_before(self, position: int) -> int:
        """How many of the whole's ids before `position` are on this side."""
        at = _row(self._whole_tokens[:-1], position)
        if at < 0:
            return 0
        return int(min(self._tokens.item(at) + position - self._whole_tokens.item(at), self._tokens.item(at + 1)))

    def _spans_in_whole(self, spans: Iterable[Span]) -> Iterator[Span]:
        for start, length in spans:
            stop, at = start + length, _row(self._tokens, start)
            while start < stop:
                end = min(stop, self._tokens.item(at + 1))
                yield start - self._tokens.item(at) + self._whole_tokens.item(at), end - start
                start, at = end, at + 1

    def _scan(self) -> Iterator[tuple[Int64s, Array]]:
        """Runs of the whole's documents: their lengths, and which are on this side."""
        first = self._first
        for lengths in self.whole.lengths(self._run):
            yield lengths, self._strata.lefts(first, first + len(lengths)) == self.held_out
            first += len(lengths)

    def _write_table(self, file: BinaryIO) -> None:
        totals, previous = np.zeros(4, np.int64), False
        with progress.phase("splitting", self.whole.documents, "documents") as phase:
            for lengths, here in self._scan():
                steps = np.stack([here, lengths * here, np.ones_like(lengths), lengths])
                ends = steps.cumsum(axis=1)
                begins_run = np.flatnonzero(here & ~np.append(previous, here[:-1]))
                file.write((totals + (ends[:, begins_run] - steps[:, begins_run]).T).astype("<i8").tobytes())
                totals, previous = totals + ends[:, -1], here[-1]
                phase.advance(len(lengths))
        file.write(totals.astype("<i8").tobytes())


def runs_of(side: Side) -> tuple[Int64s, Int64s]:
    """The first token of each run, and at the end the total: on this side, and in the whole."""
    return side._tokens, side._whole_tokens


def _row(column: Int64s, value: int) -> int:
    """The last row that starts at or before `value`."""
    return int(column.searchsorted(value, "right")) - 1
