"""The ids that count when documents are compared: not their BOS and EOS, nor what a chat template prints."""

from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tokenmill.curate.shingles import PAD, SHINGLE, count_slots, find_slot, index_shingles
from tokenmill.jit.intrinsics import unsigned
from tokenmill.jit.kernels import kernel
from tokenmill.store.manifest import digest
from tokenmill.store.reader import Documents
from tokenmill.store.store import Store
from tokenmill.store.view import numbers_at
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.tokenizer.tokenizer import get_spec
from tokenmill.types import Ids, Int64s

PROBES = (
    "user assistant",
    "user assistant user assistant",
    "system user assistant",
    "user thought",
    "user call tool assistant",
)
FIRST_UNIQUE = 2**31  # No vocabulary has the ids from here up to `PAD`.


class Boilerplate(NamedTuple):
    """What one store adds to its documents."""

    bos: tuple[int, ...]
    eos: tuple[int, ...]
    template: tuple[tuple[int, ...], ...]  # The runs of ids that stand around the messages.

    @classmethod
    def of(cls, store: Store) -> "Boilerplate":
        settings = store.manifest.settings
        return cls(tuple(settings.bos), tuple(settings.eos), _find_template_runs(store) if settings.chat else ())

    @property
    def identity(self) -> str:
        return digest(repr(tuple(self)).encode())

    def strip(self, ids: Ids, starts: Int64s, stops: Int64s) -> None:
        """Changes all three in place, so that `ids[starts[i]:stops[i]]` is a document's own."""
        if self.bos or self.eos:
            _trim(ids, starts, stops, np.array(self.bos, np.uint32), np.array(self.eos, np.uint32))
        if self.template:
            long = np.array([each for run in self.template if run[SHINGLE - 1 :] for each in (*run, PAD)], np.uint32)
            short = np.array([(*run, *[PAD] * SHINGLE)[:SHINGLE] for run in self.template if len(run) < SHINGLE])
            table = np.empty(count_slots(len(long)), np.int64)
            _cut_template(ids, starts, stops, long, table, short.astype(np.uint32).ravel())


class Content:
    """Strips the documents of any stores. It pickles."""

    def __init__(self, documents: Documents) -> None:
        found: dict[str, Boilerplate] = {}
        self.by_store = []
        for store in documents.stores:
            settings = store.manifest.settings
            key = repr((settings.bos, settings.eos, settings.chat))
            self.by_store.append(found.get(key) or found.setdefault(key, Boilerplate.of(store)))
        self._kinds = list(dict.fromkeys(self.by_store))
        self._kind_of = np.array(list(map(self._kinds.index, self.by_store)))
        sizes = (sum(part.documents for part in store.manifest.parts) for store in documents.stores)
        self._ends = np.array(list(accumulate(sizes)))
        self.identity = " ".join(each.identity for each in self.by_store)

    def strip(self, documents: Documents, indexes: Int64s, ids: Ids, starts: Int64s, stops: Int64s) -> None:
        """As `Boilerplate.strip`, for the documents at `indexes`."""
        if len(self._kinds) == 1:
            return self._kinds[0].strip(ids, starts, stops)
        kinds = self._kind_of[self._ends.searchsorted(numbers_at(documents, indexes), "right")]
        for kind in np.unique(kinds).tolist():
            own = starts[kinds == kind], stops[kinds == kind]
            self._kinds[kind].strip(ids, *own)
            starts[kinds == kind], stops[kinds == kind] = own


def find_unknown_ids(documents: Documents) -> list[int]:
    """The unknown token's id, unless the stores counted none. Copies and imports have no such count."""
    if all(store.manifest.statistics.get("unknown") == 0 for store in documents.stores):
        return []
    return get_spec(tokenizer_of(documents.stores[0])).model.unknown_ids


def make_unique(ids: Ids, wanted: int, position: int) -> None:
    """Gives each `wanted` id a value from its own position, so that no shingle with it equals another."""
    places = np.flatnonzero(ids == wanted)
    ids[places] = FIRST_UNIQUE + (position + places) % (PAD - FIRST_UNIQUE)


def _find_template_runs(store: Store) -> tuple[tuple[int, ...], ...]:
    """Renders probes as the store's rows were rendered. What lies between their made-up words is the template's."""
    from tokenmill.chat.probes import WORD, probe
    from tokenmill.chat.renderer import COUNT, Renderer
    from tokenmill.corpus.options import BadRow

    chat, tokenizer = store.manifest.settings.chat, tokenizer_of(store)
    assert chat
    render = Renderer(chat.templates, chat.tokens, chat.date or "2000-01-01", "all", chat.arguments or {})
    runs = set()
    for script in PROBES:
        with suppress(BadRow):  # Not every template takes every role.
            conversation = probe(script)
            marked = render({"messages": conversation.messages, **conversation.variables}).partition(COUNT)[0]
            for text in WORD.split(marked.decode(errors="ignore"))[:: WORD.groups + 1]:
                for variant in {text, text.rstrip(" "), text.strip()}:  # White space may merge with a message's.
                    if variant.strip():
                        runs.add(tuple(tokenizer.encode(variant, parse_special=True).tolist()))
    return tuple(sorted(filter(None, runs)))


@kernel
def _trim(ids: Ids, starts: Int64s, stops: Int64s, bos: Ids, eos: Ids) -> None:
    """An empty document has neither, and an imported one may lack them."""
    for document in range(len(starts)):
        for at in range(len(bos)):
            starts[document] += starts[document] < stops[document] and ids[starts[document]] == bos[at]
        for at in range(len(eos) - 1, -1, -1):
            stops[document] -= starts[document] < stops[document] and ids[stops[document] - 1] == eos[at]


@kernel
def _cut_template(ids: Ids, starts: Int64s, stops: Int64s, long: Ids, table: Int64s, short: Ids) -> None:
    """Drops each id that lies in a shingle of the `long` runs, or in a whole `short` run, and closes the gaps."""
    mask, _ = index_shingles(long, len(long), table, table[:0])
    for document in range(len(starts)):
        kept = covered = starts[document]
        stop = stops[document]
        for at in range(starts[document], stop):
            if at + SHINGLE <= stop and table[unsigned(find_slot(table, mask, long, ids, at)[0])]:
                covered = at + SHINGLE
            for run in range(0, len(short), SHINGLE):
                size = 0
                while at + size < stop and ids[unsigned(at + size)] == short[unsigned(run + size)]:
                    size += 1
                if short[unsigned(run + size)] == PAD:
                    covered = max(covered, at + size)
            if at >= covered:
                ids[unsigned(kept)], kept = ids[unsigned(at)], kept + 1
        stops[document] = kept
