"""Some documents of stores, in any order. No id is copied: a view is an array of the documents' numbers.

A view of a view refers straight to the stores, so a chain of any length reads as fast as one step. Making a view writes
only those numbers. What leads from a token's position to the stores is worked out at the first read.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, BinaryIO

import numpy as np

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.files.local import cache_folder, mapped, writing
from tokenmill.store.columns import IDS
from tokenmill.store.gathering import MAX_SPANS, STRIDE, Gatherer, Spans, ViewIndex, locate, read_nearby
from tokenmill.store.manifest import digest
from tokenmill.store.reader import Documents, Reader, Span, in_runs
from tokenmill.store.store import cached, content_of
from tokenmill.types import Array, Int64s, Json, as_arrow

RUN = 1 << 16  # The documents that are looked at together. Their arrays stay in the processor's cache.
SMALL = 1 << 10  # A view of so few documents needs no file, neither to be read nor to be pickled.
IN_MEMORY_BYTES = 1 << 22  # A larger array is kept in a temporary file.
MAX_NARROW = 2**32 - 1  # The documents that 32-bit numbers serve for.
MAX_NEARBY = 1 << 13  # A read of more documents goes to the `Gatherer`.
GATHERED_BATCHES = 16  # The more is read at once, the more documents share the cost of mapping each window.
TABLE_BYTES = 1 << 24  # Of one batch of rows that are put in order.

Recipe = Callable[[], Documents]


class View(Documents):
    def __init__(
        self, base: Reader, numbers: Array, name: str, splits: Sequence[Json] = (), tokens: int | None = None
    ) -> None:
        """`numbers` are those of documents in `base`. `splits` are the ones that they went through, first to last."""
        self.base, self.numbers, self.name, self.splits = base, numbers, name, list(splits)
        self.stores, self.settings, self.documents = base.stores, base.settings, len(numbers)
        self.members: Sequence[Documents] = ()  # What `join` made it of.
        self.path: str | None = None  # Of a saved view.
        self.recipe: Recipe | None = None  # Makes it again, if it can be put in a few bytes.
        self.removals: Callable[[], Iterator[Any]] | None = None  # Of the step that made it, as Arrow record batches.
        self.curation: Json = {}  # What that step adds to the summary.
        if tokens is not None:
            self.tokens = tokens

    def __reduce__(self) -> tuple[Any, ...]:
        """The numbers go through the cache, so that the workers of a `DataLoader` share one copy."""
        known = ("name", "splits", "members", "path", "recipe", "tokens", "identity", "is_ascending", "curation")
        state = {name: getattr(self, name) for name in known}
        if self.path or self.curation.get("removed", {}).get("documents", 0) <= SMALL:
            state["removals"] = self.removals
        if self.documents <= SMALL:
            return View, (self.base, np.array(self.numbers), self.name), state
        cached(self.stores[0].folder, name := f"{self.identity}-v1.view", lambda file: file.write(self.numbers.data))
        return _unpickle, (self.base, name, self.recipe), state

    def record_step(self, parent: Documents, step: Callable[..., "View"], *arguments: object) -> "View":
        """Notes that this is `step(parent, *arguments)`, for a machine that does not share the cache."""
        if before := parent.recipe if isinstance(parent, View) else partial(Reader, *parent.stores):
            self.recipe = partial(_replay, before, step, arguments)
        return self

    @cached_property
    def identity(self) -> str:  # type: ignore[override]
        return digest(f"{self.base.identity} {digest(self.numbers.data)}".encode())

    @cached_property
    def tokens(self) -> int:  # type: ignore[override]
        return sum(int(lengths.sum()) for lengths in self.lengths(RUN))

    @cached_property
    def is_ascending(self) -> bool:
        """Whether the documents are in the stores' order, and none repeats."""
        runs = (self.numbers[first : first + RUN + 1] for first in range(0, self.documents, RUN))
        return all((run[1:] > run[:-1]).all() for run in runs)

    def document(self, number: int) -> Span:
        lengths = self._index.lengths(number - number % STRIDE, number + 1).tolist()
        return self._index.marks.item(number // STRIDE) + sum(lengths[:-1]), lengths[-1]

    def document_at(self, position: int) -> int:
        marks = self._index.marks
        first = (int(marks.searchsorted(position, "right")) - 1) * STRIDE
        ends = self._index.lengths(first, first + STRIDE).cumsum() + marks[first // STRIDE]
        return first + int(ends.searchsorted(position, "right"))

    def origin(self, number: int) -> Json:
        return self.base.origin(self.numbers.item(number))

    def locate(self, spans: Spans) -> Spans:
        """The same ids in the base, with a span for each document that they lie in."""
        tokens = sum(spans.lengths.tolist())
        return locate(self._index, spans, 2 * (len(spans.starts) + tokens * self.documents // max(self.tokens, 1)))

    def read(self, spans: Iterable[Span], *, column: str = IDS) -> Array:
        found = self.locate(Spans.end_to_end(spans))
        values = np.empty(
            found.targets.item(-1) + found.lengths.item(-1) if len(found.starts) else 0, self.stores[0].dtype_of(column)
        )
        if len(found.starts) > MAX_NEARBY and not any(store.is_remote for store in self.stores):
            Gatherer(self.base).copy(found, values, column)
        else:
            read_nearby(self.base, found, values, column)
        return values

    def cuts(self, spans: Iterable[Span]) -> Int64s:
        return self.locate(Spans.end_to_end(spans)).lengths

    def lengths(self, run: int) -> Iterator[Int64s]:
        if self.documents > SMALL and self.is_ascending:
            return in_runs(self._pick(self.base.lengths(RUN), np.take), run)
        return (self._unmarked.lengths(first, first + run) for first in range(0, self.documents, run))

    def stream(self, batch_bytes: int, threads: int = 1, *, column: str = IDS) -> Iterator[Array]:
        gatherer, dtype = Gatherer(self.base, threads), self.stores[0].dtype_of(column)
        step, marks, start = max(batch_bytes // dtype.itemsize, 1), self._index.marks, 0
        while start < self.tokens:
            last_mark = min(int(marks.searchsorted(start, "right")) + MAX_SPANS // STRIDE, len(marks) - 1)
            values = np.empty(min(step * GATHERED_BATCHES, marks.item(last_mark) - start), dtype)
            gatherer.copy(self.locate(Spans.end_to_end([(start, len(values))])), values, column)
            yield from (values[first : first + step] for first in range(0, len(values), step))
            start += len(values)

    def scan_column(self, column: str, run: int) -> Iterator[Array]:
        if self.is_ascending:
            return in_runs(self._pick(self.base.scan_column(column, RUN), np.take), run)
        dtype = self.stores[0].dtype_of(column).type
        return in_runs(compute_in_any_order(self, lambda distinct: distinct.scan_column(column, RUN), dtype), run)

    def table_batches(self, names: Sequence[str], run: int) -> Iterator[Any]:
        if self.is_ascending:
            return self._pick(self.base.table_batches(names, run), lambda batch, at: batch.take(as_arrow(at)))
        return _reorder_rows(self, names, run)

    def _pick(self, runs: Iterable[Any], take: Callable[[Any, Array], Any]) -> Iterator[Any]:
        """This ascending view's share of each run of the base's documents."""
        start = first = 0
        for run in runs:
            if first == self.documents:
                return
            # NumPy would convert all the numbers to the type of a Python int.
            stop = int(self.numbers.searchsorted(self.numbers.dtype.type(start + len(run))))
            if stop > first:
                yield take(run, np.subtract(self.numbers[first:stop], start, dtype=np.int64))
            start, first = start + len(run), stop

    @cached_property
    def _unmarked(self) -> ViewIndex:
        if self.documents <= SMALL:
            bounds = np.array(list(map(self.base.document, self.numbers.tolist())), np.int64).reshape(-1, 2)
            return ViewIndex.of(np.arange(0, bounds.size, 2, dtype=np.uint32), bounds.cumsum(axis=1).ravel())
        return ViewIndex.of(self.numbers, map_offsets(self.base))

    @cached_property
    def _index(self) -> ViewIndex:
        return self._unmarked._replace(marks=map_offsets(self, STRIDE))


def as_view(documents: Documents) -> View:
    return documents if isinstance(documents, View) else join([documents])


def base_of(documents: Documents) -> Reader:
    base = documents.base if isinstance(documents, View) else documents
    assert isinstance(base, Reader)
    return base


def splits_of(documents: Documents) -> list[Json]:
    return documents.splits if isinstance(documents, View) else []


def members_of(documents: Documents) -> Sequence[Documents]:
    """The stores and views that were opened together."""
    if isinstance(documents, View):
        return documents.members or [documents]
    return [Reader(store) for store in documents.stores]


def number_type(base: Reader) -> np.dtype[Any]:
    return np.dtype("<u4" if base.documents <= MAX_NARROW else "<i8")


def numbers_at(documents: Documents, indexes: Int64s) -> Array:
    """The numbers in the base of some of the documents."""
    return documents.numbers[indexes] if isinstance(documents, View) else indexes


def number_runs(documents: Documents) -> Iterator[Int64s]:
    """The numbers in the base of all the documents, `RUN` at a time."""
    for first in range(0, documents.documents, RUN):
        indexes = np.arange(first, min(first + RUN, documents.documents))
        yield numbers_at(documents, indexes).astype(np.int64, copy=False)


def take(parent: Documents, indexes: Iterable[Int64s], label: str, tokens: int | None = None) -> View:
    """The documents at runs of `indexes`, which count from 0 and are in range."""
    base = base_of(parent)
    numbers = spool((numbers_at(parent, run) for run in indexes), number_type(base))
    return View(base, numbers, f"{parent.name} ({label})", splits_of(parent), tokens)


def keep(parent: Documents, masks: Iterable[Array], label: str) -> View:
    """The documents for which runs of `masks` are true."""

    def indexes() -> Iterator[Int64s]:
        first = 0
        for mask in masks:
            for start in range(0, len(mask), RUN):  # Short runs stay in the processor's cache, and need no fresh pages.
                yield np.flatnonzero(mask[start : start + RUN]) + (first + start)
            first += len(mask)

    return take(parent, indexes(), label)


def join(members: Sequence[Documents], numbers: Iterable[Int64s] | None = None) -> View:
    """One after the other; or in the order of `numbers`, which count through all the members' bases."""
    base = Reader(*chain(*(member.stores for member in members)))
    firsts = accumulate((base_of(member).documents for member in members), initial=0)
    in_order = (run + first for member, first in zip(members, firsts, strict=False) for run in number_runs(member))
    name, splits = " + ".join(member.name for member in members), max(map(splits_of, members), key=len)
    view = View(base, spool(numbers or in_order, number_type(base)), name, splits)
    if not numbers:
        view.members, view.recipe = members, partial(join, members)
    return view


def compute_in_any_order(
    documents: Documents, compute: Callable[[Documents], Iterable[Array]], dtype: type[np.generic]
) -> Iterable[Array]:
    """Runs of a value for each document, which `compute` may work out in the order in which the stores hold them."""
    if not isinstance(documents, View) or documents.is_ascending:
        return compute(documents)
    values, distinct, first = scratch_array(documents.base.documents, dtype), _distinct(documents), 0
    for run in compute(distinct):
        values[distinct.numbers[first : first + len(run)]] = run
        first += len(run)
    return (values[run] for run in number_runs(documents))


def map_offsets(documents: Documents, stride: int = 1) -> Int64s:
    """The tokens before every `stride`th document, and at the end the total. Many are kept in the cache."""

    def runs() -> Iterator[Int64s]:
        total = 0
        with progress.phase("indexing documents", documents.documents, "documents") as phase:
            for lengths in documents.lengths(RUN * stride):
                ends = lengths.cumsum() + total
                yield (ends - lengths)[::stride].copy()
                total = ends.item(-1)
                phase.advance(len(lengths))
        yield np.array([total])

    if documents.documents <= SMALL:
        with progress.quietly(True):
            return np.concatenate([*runs()])
    name = f"{documents.identity}-{stride}-v1.offsets"
    path = cached(documents.stores[0].folder, name, lambda file: file.writelines(run.data for run in runs()))
    return content_of(path).view(np.int64)


def spool(runs: Iterable[Array], dtype: Any) -> Array:
    """The runs as one array. A large one is mapped from a file without a name, which goes when the array does."""
    rest, held, size = (np.ascontiguousarray(run, dtype) for run in runs), [np.empty(0, dtype)], 0
    while size <= IN_MEMORY_BYTES:
        if (run := next(rest, None)) is None:
            return np.concatenate(held)
        held.append(run)
        size += run.nbytes
    with _temporary_file() as file:
        file.writelines(run.data for run in chain(held, rest))
        file.flush()
        values: Array = mapped(file).view(dtype)
    return values


def scratch_array(count: int, dtype: type[np.generic]) -> Array:
    """Zeros that may be written. A large file's are written out, since a mapping cannot report a full disk."""
    size = count * np.dtype(dtype).itemsize
    if size <= IN_MEMORY_BYTES:
        return np.zeros(count, dtype)
    with _temporary_file() as file:
        file.writelines(bytes(min(1 << 20, size - start)) for start in range(0, size, 1 << 20))
        file.flush()
        values: Array = np.memmap(file, dtype, "r+").view(np.ndarray)
    return values


@contextmanager
def _temporary_file() -> Iterator[BinaryIO]:
    with writing(cache_folder()), tempfile.TemporaryFile(dir=cache_folder()) as file:
        yield file


def _distinct(view: View) -> View:
    """Its documents once each, in the stores' order."""
    is_member = scratch_array(view.base.documents, np.bool_)
    for run in number_runs(view):
        is_member[run] = True
    return keep(view.base, (is_member[first : first + RUN] for first in range(0, len(is_member), RUN)), "distinct")


def _reorder_rows(view: View, names: Sequence[str], run: int) -> Iterator[Any]:
    """The view's rows wait in a temporary Arrow file in the stores' order, from which they are read at random."""
    import pyarrow as pa

    distinct, schema = _distinct(view), view.schema_of(names)
    with _temporary_file() as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in distinct.table_batches(names, RUN):
                writer.write_batch(batch)
        file.flush()
        batches = list(pa.ipc.open_stream(pa.py_buffer(mapped(file))))
    firsts = np.cumsum([0, *map(len, batches)])
    run = min(run, max(TABLE_BYTES * distinct.documents // (sum(batch.nbytes for batch in batches) + 1), 1))
    for first in range(0, view.documents, run):
        order = view.numbers[first : first + run].argsort()
        rows = distinct.numbers.searchsorted(view.numbers[first : first + run][order])
        ends, back = rows.searchsorted(firsts), np.empty_like(order)
        back[order] = np.arange(len(order))
        some = (
            batches[at].take(as_arrow(rows[ends[at] : ends[at + 1]] - firsts[at])) for at in np.diff(ends).nonzero()[0]
        )
        yield pa.concat_batches(list(some)).take(as_arrow(back))


def _replay(before: Recipe, step: Callable[..., View], arguments: tuple[object, ...]) -> View:
    return step(before(), *arguments)


def _unpickle(base: Reader, name: str, recipe: Callable[[], View] | None) -> View:
    def make_again(file: BinaryIO) -> None:
        view = recipe and recipe()
        if not view or not name.startswith(view.identity):
            raise TokenmillError(
                f"the documents of this view of {base.name} are no longer in the cache, or it is another machine's; "
                "save the view, and give its folder to Tokens.open"
            )
        file.write(view.numbers.data)

    return View(base, content_of(cached(base.stores[0].folder, name, make_again)).view(number_type(base)), base.name)
