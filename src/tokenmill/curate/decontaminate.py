"""Finds the documents that share a run of words with an evaluation item."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus
from tokenmill.curate.items import (
    LEAST_WORDS,
    MANY_ITEMS,
    SHARED,
    SHORT,
    UNKNOWN,
    WHAT,
    Items,
    Runs,
    choose_runs,
    read_items,
)
from tokenmill.curate.letters import WORD, fold
from tokenmill.curate.results import SHOWN, remove
from tokenmill.curate.runs import RunSet, sort_distinct
from tokenmill.curate.scan import IdBatch, scan
from tokenmill.curate.spill import Spill, SpilledArray
from tokenmill.curate.texts import Texts
from tokenmill.errors import TokenmillError
from tokenmill.execution.compiling import expecting
from tokenmill.execution.resources import RunOptions, release_freed_memory
from tokenmill.jit.kernels import uses
from tokenmill.progress import format_count
from tokenmill.store.gathering import ViewIndex
from tokenmill.store.manifest import digest
from tokenmill.store.reader import Documents
from tokenmill.store.removals import REMOVAL, Removals
from tokenmill.store.view import View
from tokenmill.text.strings import offsets_of
from tokenmill.types import Array, Int64s, Json

REASON = "contaminated"
MATCH = np.dtype([("document", "<i8"), ("item", "<i8"), ("similarity", "<f8")])
BYTES_PER_RUN = 40
SHOWN_CHARACTERS = 60  # Of an item.


@uses(Texts, fold, RunSet)
@dataclass(frozen=True, eq=False)
class _Matcher:
    texts: Texts
    runs: Runs

    def __call__(self, batch: IdBatch) -> Array:
        """A `MATCH` for each document and each item that it has a run of, by ascending document."""
        runs, letters, pending, matches = self.runs.runs, None, np.empty(0, np.int64), [np.empty(0, MATCH)]
        for first, window in self.texts.windows(batch):
            letters = fold(window.documents, letters if window.continued else None, runs.longest, window.continues)
            if self.texts.traits.drops_spaces:
                letters.edges[: letters.size] = WORD
            documents, numbers = runs.find(letters)
            pending = sort_distinct(np.concatenate([pending, documents * len(runs.hashes) + numbers]))
            if len(pending) and not window.continues:
                documents, numbers = np.divmod(pending, len(runs.hashes))
                matches.append(self._count(documents + first, numbers))
                pending = pending[:0]
        return np.concatenate(matches)

    def _count(self, documents: Int64s, numbers: Int64s) -> Array:
        """The similarity is the share of the item's runs that the document has."""
        runs, total = self.runs, len(self.runs.counts)
        sizes = runs.firsts[numbers + 1] - runs.firsts[numbers]
        items = runs.items[np.arange(sizes.sum()) + (runs.firsts[numbers] - offsets_of(sizes)[:-1]).repeat(sizes)]
        pairs, counts = np.unique((documents - documents[0]).repeat(sizes) * total + items, return_counts=True)
        matches = np.empty(len(pairs), MATCH)
        matches["document"], matches["item"] = pairs // total + documents[0], pairs % total
        matches["similarity"] = counts / runs.counts[matches["item"]]
        return matches


def remove_contaminated(sources: Sequence[Documents], against: Corpus, ngram: int, options: RunOptions) -> list[View]:
    """The sources have one tokenizer."""
    with expecting(options.resources, _Matcher, ViewIndex, Spill), progress.phase("reading the evaluation items"):
        items, texts = read_items(against, options.resources), Texts(sources[0], options.resources)
        runs, causes, shared_run = choose_runs(items.texts, texts, ngram, options.resources)
    _report_unchecked(items, causes, shared_run, min(LEAST_WORDS, ngram))
    release_freed_memory()
    resources = options.resources.reserve(items.texts.size + BYTES_PER_RUN * len(runs.items), WHAT)
    options = RunOptions(resources, options.cluster)
    return [_remove(documents, items, runs, causes, ngram, options) for documents in sources]


def _remove(
    documents: Documents, items: Items, runs: Runs, causes: dict[str, Array], ngram: int, options: RunOptions
) -> View:
    is_found, matcher = np.zeros(len(items.rows), bool), _Matcher(Texts(documents, options.resources), runs)
    key = " ".join(digest(each.data) for each in (runs.runs.hashes, runs.firsts, runs.items, runs.counts))

    removals = SpilledArray(REMOVAL)
    for matches in scan(documents, matcher, MATCH, options, "decontaminating", f"decontaminate {key}"):
        is_found[matches["item"]] = True
        matches = matches[np.lexsort((-matches["similarity"], matches["document"]))]
        best = matches[np.diff(matches["document"], prepend=-1) > 0]  # The most similar item, and of those the first.
        rows = np.zeros(len(best), REMOVAL)
        rows["document"], rows["similarity"] = best["document"], best["similarity"]
        rows["match"], rows["match_source"] = items.rows[best["item"]], items.file_of(best["item"])
        removals.append(rows)

    def describe_match(file: int, row: int) -> str:
        first, stop = items.firsts[file : file + 2]
        return _describe(items, first + items.rows[first:stop].searchsorted(row))

    removed = Removals(removals, [REASON], items.files)
    files = _summarize(items, is_found[runs.originals], causes)
    view = remove(documents, removed, "decontaminated", describe_match, {"ngram": ngram, "evaluations": files})
    found = {name: file for name, file in files.items() if file["found"]}
    for name, file in found.items():
        progress.note(f"{name}: found {file['found']:,} of {format_count(file['items'], 'item')}")
    if others := [file["items"] for name, file in files.items() if name not in found]:
        where = format_count(len(others), "other file" if found else "file")
        progress.note(f"found none of the {format_count(sum(others), 'item')} in {where}")
    return view


def _summarize(items: Items, is_found: Array, causes: dict[str, Array]) -> Json:
    files = {}
    for name, first, stop in zip(items.files, items.firsts.tolist(), items.firsts[1:].tolist(), strict=False):
        masks = {"found": is_found, **causes}
        rows = {kind: items.rows[first:stop][mask[first:stop]].tolist() for kind, mask in masks.items()}
        files[name] = {
            "items": stop - first,
            "found": len(rows["found"]),
            "unchecked": sum(len(rows[kind]) for kind in causes),
        }
        files[name] |= {f"{kind}_rows": some for kind, some in rows.items() if some}
    return files


def _report_unchecked(items: Items, causes: dict[str, Array], shared_run: str, least: int) -> None:
    reasons = {
        SHORT: f"under {format_count(least, 'word')}",
        SHARED: f"only text that {MANY_ITEMS} or more items share",
        UNKNOWN: "mostly characters that the tokenizer has no token for",
    }
    lines = []
    for cause, mask in causes.items():
        if len(some := np.flatnonzero(mask)):
            named = ", ".join(_describe(items, item) for item in some[:SHOWN]) + ", ..." * (len(some) > SHOWN)
            have = "has" if len(some) == 1 else "have"
            lines.append(f"{len(some):,} of {format_count(len(mask), 'item')} {have} {reasons[cause]}: {named}")
    if sum(mask.sum() for mask in causes.values()) == len(items.rows):
        raise TokenmillError(
            f"no evaluation item can be looked for, as {'; '.join(lines) or 'there is none'}; "
            "name the column of the questions with --column NAME"
        )
    if items.skipped:
        progress.note(f"skipped {format_count(items.skipped, 'bad row')} of the evaluation items")
    for line in lines:
        progress.note(f"not looked for, as {line}")
    if shared_run:
        progress.note(f"runs that {MANY_ITEMS} or more items share remove nothing, such as {shared_run!r}")


def _describe(items: Items, item: int) -> str:
    text = items.texts[item].decode()
    shown = text if len(text) <= SHOWN_CHARACTERS else f"{text[:SHOWN_CHARACTERS]}..."
    return f"row {items.rows[item]} of {items.files[items.file_of(np.array(item)).item()]} ({shown!r})"
