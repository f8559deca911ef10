"""Which documents a split holds out. Like order.py, this must give the same in every release."""

import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np
from xxhash import xxh64_intdigest

from tokenmill import progress
from tokenmill.dataset.order import MAX_SEED, SPLITTING, Strata, draw, key_of
from tokenmill.dataset.selecting import find_types, read_columns
from tokenmill.errors import UsageError, require_integer
from tokenmill.store.reader import Documents, Stream
from tokenmill.store.view import (
    RUN,
    View,
    compute_in_any_order,
    keep,
    number_runs,
    scratch_array,
    splits_of,
    spool,
)
from tokenmill.types import Array, Int64s

MAX_DENOMINATOR = 10**9  # Of a share.
TEXT, POSITION = "text", "position"
_UNSEEN, _KEPT, _HELD_OUT = range(3)


class Split:
    """The two sides of `whole`. `is_held_out` has a value for each document."""

    def __init__(self, whole: Documents, share: Any, seed: int, by: str) -> None:
        if not isinstance(share, Real) or not 1 / MAX_DENOMINATOR <= float(share) <= 1 - 1 / MAX_DENOMINATOR:
            raise UsageError(f"the share to hold out must be a number between 0 and 1, such as 0.001, not {share!r}")
        self._whole, self._share = whole, Fraction(str(share)).limit_denominator(MAX_DENOMINATOR)
        self._seed = require_integer("seed", seed, minimum=0, maximum=MAX_SEED)
        if by not in (TEXT, POSITION):
            find_types(whole, [by], TEXT, POSITION)
        self.by = POSITION if by == TEXT and not whole.has_hashes else by
        if self.by != by:
            progress.note(
                f"{whole.name} is split by position, as an import or a store of an earlier release has no hashes "
                "of its texts; tokenize it again to keep equal texts on one side"
            )
        with progress.phase("splitting"):
            self.is_held_out = spool(
                self._choose_by_position() if self.by == POSITION else self._choose_by_hash(), bool
            )

    def side(self, held_out: bool, member: Documents | None = None, first: int = 0) -> View:
        """One side of the whole; or of one of its members, whose documents begin at `first`."""
        parent, share = member or self._whole, float(self._share)
        chosen = self.is_held_out[first : first + parent.documents]
        masks = (chosen[at : at + RUN] == held_out for at in range(0, len(chosen), RUN))
        view = keep(parent, masks, f"{'' if held_out else 'without the '}held-out {share:g}")
        view.splits.append({"share": share, "seed": self._seed, "by": self.by, "held_out": held_out})
        return view if member else view.record_step(parent, _make_side, share, self._seed, self.by, held_out)

    def _choose_by_hash(self) -> Iterable[Array]:
        """A hash draws a number, and the lowest `share` of all numbers is held out.

        One side of an earlier split has only low numbers, or none of them. So each such split changes the key.
        """
        earlier = sum((each["seed"], each["by"]) == (self._seed, self.by) for each in splits_of(self._whole))
        key, limit = key_of(self._seed, SPLITTING, earlier), np.uint64(int(self._share * 2**64))

        def choose(documents: Documents) -> Iterator[Array]:
            hashes = documents.hashes(RUN) if self.by == TEXT else _hash_column(documents, self.by)
            return (draw(key, run) < limit for run in hashes)

        return compute_in_any_order(self._whole, choose, np.bool_)

    def _choose_by_position(self) -> Iterator[Array]:
        """One document of each stratum. One that comes again takes its first side, and counts as no position."""
        whole, seen = self._whole, 0
        strata = Strata(self._share.numerator, self._share.denominator, key_of(self._seed, SPLITTING))
        starts, shifts = _find_repeated_parts(whole)
        if not shifts.any() and not (isinstance(whole, View) and not whole.is_ascending):
            yield from (strata.lefts(at, min(at + RUN, whole.documents)) for at in range(0, whole.documents, RUN))
            return
        sides = scratch_array(starts.item(-1), np.int8)
        for numbers in number_runs(whole):
            numbers = numbers + shifts[starts.searchsorted(numbers, "right") - 1]
            unseen = numbers[sides[numbers] == _UNSEEN]
            unseen = unseen[np.sort(np.unique(unseen, return_index=True)[1])]
            sides[unseen] = np.where(strata.lefts(seen, seen + len(unseen)), _HELD_OUT, _KEPT)
            seen += len(unseen)
            yield sides[numbers] == _HELD_OUT


def _make_side(whole: Documents, share: float, seed: int, by: str, held_out: bool) -> View:
    return Split(whole, share, seed, by).side(held_out)


def _find_repeated_parts(whole: Documents) -> tuple[Int64s, Int64s]:
    """Each part's first document, then the total; and how far it is to the same part, if its store is opened twice."""
    starts, shifts, firsts = [0], [], dict[tuple[str, str], int]()
    for store in whole.stores:
        place = str(store.folder) if store.is_remote else os.path.realpath(str(store.folder))
        for part in store.manifest.parts:
            shifts.append(firsts.setdefault((place, part.name), starts[-1]) - starts[-1])
            starts.append(starts[-1] + part.documents)
    return np.array(starts), np.array(shifts, np.int64)


def _hash_column(documents: Documents, name: str) -> Iterator[Array]:
    """A value is hashed as text, so that 3 stays on its side if an append makes it 3.0. A null goes by its text."""
    import pyarrow as pa

    if pa.types.is_nested(kind := find_types(documents, [name])[0]):
        raise UsageError(f"cannot split by {name!r}, which holds {kind}; name a column of strings or numbers")
    as_text = pa.large_binary() if "binary" in str(kind) else pa.large_string()
    texts = Stream(documents.hashes(RUN)) if documents.has_hashes else None
    for (values,) in read_columns(documents, [name], RUN):
        encoded = values.cast(as_text).dictionary_encode()
        by_value = np.array(
            [*map(xxh64_intdigest, encoded.dictionary.cast(pa.large_binary()).to_pylist()), 0], np.uint64
        )
        indexes: Array = np.from_dlpack(encoded.indices.fill_null(-1))
        yield np.where(indexes < 0, np.concatenate([*texts.take(len(values))]) if texts else 0, by_value[indexes])
