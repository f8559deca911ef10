"""Reads evaluation items, and chooses the runs of words that stand for each.

An item has each run of `ngram` words, once the runs that many items share are cut out of it. If that leaves none, it
has its longest remaining stretch of at least `LEAST_WORDS`, or else its whole text.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenmill.corpus.corpus import Corpus, parts_of, shards_by_source, sources_of
from tokenmill.corpus.sources import Files
from tokenmill.curate.letters import END, WORD, Letters, fold
from tokenmill.curate.runs import RunSet, hash_runs, sort_distinct
from tokenmill.curate.texts import Texts
from tokenmill.execution.compiling import prepare
from tokenmill.execution.resources import Resources
from tokenmill.text.strings import Strings, offsets_of
from tokenmill.types import Array, Int64s

LEAST_WORDS = 5
MANY_ITEMS = 10  # Equal items count as one.
BYTES_PER_BYTE, BYTES_PER_WORD = 8, 160  # The peak of choosing the runs, for the items' text.
WHAT = "the text of the evaluation items"

# Why an item has no run.
SHORT, SHARED, UNKNOWN = "too_short", "shared", "unknown_characters"


@dataclass(frozen=True, eq=False)
class Items:
    texts: Strings
    files: list[str]
    firsts: Int64s  # Of each file, its first item; then the number of items.
    rows: Int64s  # Of each item, in its file.
    skipped: int

    def file_of(self, items: Array) -> Int64s:
        return self.firsts.searchsorted(items, "right") - 1


class Runs(NamedTuple):
    """An item that repeats an earlier one's letters has no runs of its own."""

    runs: RunSet
    firsts: Int64s  # For each run, where its items start in `items`; then the end.
    items: Int64s
    originals: Int64s  # For each item, the first with the same letters.
    counts: Int64s  # For each item, its distinct runs.


def read_items(corpus: Corpus, resources: Resources) -> Items:
    sources, fragments, parts, rows, ends = sources_of(corpus), [], [], [np.empty(0, np.int64)], [0]
    size = done = skipped = 0
    prepare(by_source := shards_by_source(sources, resources.shard_bytes))
    for source, shards in zip(sources, by_source, strict=True):
        for chunk in (
            chunk for shard in shards for chunk in shard.within(resources.memory).chunks(resources.batch_bytes)
        ):
            batch = chunk.parse()
            size, skipped = size + batch.size, skipped + batch.skipped
            resources.reserve(BYTES_PER_BYTE * size, WHAT)
            if batch.continued or batch.continues:
                fragments.append(batch.documents[0])
            if not batch.continues:
                parts.append(Strings.of([b"".join(fragments)]) if fragments else batch.documents)
                rows.append(
                    done + (np.arange(batch.rows_read) if batch.passed is None else np.flatnonzero(batch.passed))
                )
                fragments = []
            ends += [done + end for end in batch.file_ends] if isinstance(source, Files) else []
            done += batch.rows_read
        ends += [] if isinstance(source, Files) else [done]
    every = np.concatenate(rows)
    firsts = every.searchsorted(ends)
    files = [name for name, _ in parts_of(corpus)]
    return Items(Strings.concatenate(parts), files, firsts, every - np.repeat(ends[:-1], np.diff(firsts)), skipped)


def choose_runs(items: Strings, texts: Texts, ngram: int, resources: Resources) -> tuple[Runs, dict[str, Array], str]:
    """The runs; for each cause, a mask of the items that have none; and a run that many share, if there is one."""
    letters, is_lost = _fold_as_stored(items, texts)
    words = _Words(letters, resources)
    hashes = hash_runs(letters, letters.offsets[:-1], letters.offsets[1:] - 1)
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    originals = firsts[inverse]
    is_lost = is_lost[originals]
    is_used = (originals == np.arange(len(items))) & ~is_lost

    starts, stops = words.list_runs(ngram, is_used)
    shared = _is_shared(hash_runs(letters, words.places[starts], words.places[stops]), words.items[starts])
    example = words.spell(starts[shared][0], stops[shared][0]) if shared.any() else ""
    depth = np.bincount(starts[shared], minlength=len(words.items)) - np.bincount(
        stops[shared], minlength=len(words.items)
    )
    is_cut = depth.cumsum() > 0
    cut_before = offsets_of(is_cut)
    starts, stops = (each[cut_before[stops] == cut_before[starts]] for each in (starts, stops))

    is_used[words.items[starts]] = False
    least = WORD * min(LEAST_WORDS, ngram)
    short_starts, short_stops = words.find_longest_stretches(is_cut, least, is_used)
    kept = ~words.lies_in_many(short_starts, short_stops, originals)
    starts, stops = np.concatenate([starts, short_starts[kept]]), np.concatenate([stops, short_stops[kept]])

    runs = RunSet(letters, begins := words.places[starts], ends := words.places[stops])
    numbers = np.unique(hash_runs(letters, begins, ends), return_inverse=True)[1]
    numbers, owners = np.divmod(sort_distinct(numbers * len(items) + words.items[starts]), max(len(items), 1))
    counts = np.bincount(owners, minlength=len(items))[originals]
    is_short = (np.diff(words.before[words.firsts]) < least)[originals] & ~is_lost
    causes = {SHORT: is_short, SHARED: (counts == 0) & ~is_short & ~is_lost, UNKNOWN: is_lost}
    return Runs(runs, offsets_of(np.bincount(numbers)), owners, originals, counts), causes, example


def _fold_as_stored(items: Strings, texts: Texts) -> tuple[Letters, Array]:
    """Also a mask of the items of which the tokenizer loses over half, as the rest could match any text."""
    if texts.traits.is_exact:
        return fold(items), np.zeros(len(items), bool)
    if texts.traits.drops_spaces:
        pieces = [re.findall(r"\w+|\S", item) for item in items.to_list()]
        stored = texts.as_stored(Strings.of(piece for some in pieces for piece in some))[0]
        spaced = Strings.of(stored[at] + b" " for at in range(len(stored)))
        stored = Strings(spaced.text, spaced.offsets[offsets_of(np.array(list(map(len, pieces)), np.int64))])
    else:
        stored = texts.as_stored(items)[0]
    letters = fold(stored)
    return letters, 2 * (np.diff(letters.offsets) - 1) < np.diff(fold(items).offsets) - 1


def _is_shared(hashes: Int64s, items: Int64s) -> Array:
    """For each run, whether many items have it."""
    numbers, count = np.unique(hashes, return_inverse=True)[1], items.max(initial=0) + 1
    shared: Array = np.bincount(sort_distinct(numbers * count + items) // count)[numbers] >= MANY_ITEMS
    return shared


class _Words:
    """The words of all items, end to end. Each item's `END` is one too, of no length."""

    def __init__(self, letters: Letters, resources: Resources) -> None:
        edges = letters.edges[: letters.size]
        resources.reserve(BYTES_PER_BYTE * letters.size + BYTES_PER_WORD * int(np.count_nonzero(edges)), WHAT)
        self._letters, self.places = letters, np.flatnonzero(edges)
        self._is_end = letters.letters[self.places] == END
        self.before = offsets_of(edges[self.places] * ~self._is_end)  # The length of all earlier words.
        self.firsts = self.places.searchsorted(letters.offsets)
        self.items = np.arange(len(self.firsts) - 1).repeat(np.diff(self.firsts))

    def list_runs(self, ngram: int, is_used: Array) -> tuple[Int64s, Int64s]:
        """The first word of each run, and the one after its last."""
        stops = self.before.searchsorted(self.before[:-1] + WORD * ngram)
        starts = np.flatnonzero(is_used[self.items] & (stops < self.firsts[1:][self.items]))
        return starts, stops[starts]

    def find_longest_stretches(self, is_cut: Array, least: int, is_used: Array) -> tuple[Int64s, Int64s]:
        """One for each item that is long enough: its longest that is not cut, or the whole if that is under `least`."""
        bounds = np.flatnonzero(np.diff(~(is_cut | self._is_end), prepend=False))
        starts = np.concatenate([bounds[::2], self.firsts[:-1]])
        stops = np.concatenate([bounds[1::2], self.firsts[1:] - 1])
        lengths, items = self.before[stops] - self.before[starts], self.items[starts]
        order = np.lexsort((-lengths, np.arange(len(starts)) >= len(bounds) // 2, items))
        order = order[(lengths[order] >= least) & is_used[items[order]]]
        best = order[np.diff(items[order], prepend=-1) > 0]
        return starts[best], stops[best]

    def lies_in_many(self, starts: Int64s, stops: Int64s, originals: Int64s) -> Array:
        """For each stretch, whether many items hold it."""
        if not len(starts):
            return np.zeros(0, bool)
        runs = RunSet(self._letters, begins := self.places[starts], ends := self.places[stops])
        items, numbers = runs.find(self._letters)
        counts = np.bincount(sort_distinct(numbers * len(originals) + originals[items]) // len(originals))
        many: Array = counts[runs.hashes.searchsorted(hash_runs(self._letters, begins, ends))] >= MANY_ITEMS
        return many

    def spell(self, start: int, stop: int) -> str:
        return b" ".join(Strings(self._letters.letters, self.places)[at] for at in range(start, stop)).decode()
