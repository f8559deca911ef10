"""The ways to choose and order documents. Each gives a `View`, in memory that does not grow with the store.

A seed's shuffle and a seed's sample must be the same in every release: tests/dataset/test_order.py pins them.
"""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from math import isqrt
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenmill import progress
from tokenmill.dataset.order import MIN_SIDE, ROUND_PAIRS, SAMPLING, SHUFFLING, key_of
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.files.local import cache_folder, writing
from tokenmill.jit.intrinsics import shift_right, unsigned, wrapping_add, wrapping_multiply
from tokenmill.jit.kernels import kernel
from tokenmill.progress import format_count, list_names
from tokenmill.store.reader import Documents
from tokenmill.store.view import RUN, View, compute_in_any_order, keep, take
from tokenmill.types import Array, Int32s, Int64s, as_arrow

SQL_ROWS = 1 << 18  # That are read at once.
SQL_BYTES = 1 << 23  # In one call of DuckDB, which takes milliseconds however few the rows are.
BUCKET_BITS = 16  # Of a sample's histogram.

_SPLITMIX = tuple(np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64).view(np.int64))


def select_range(parent: Documents, indexes: range) -> View:
    runs = (indexes[first : first + RUN] for first in range(0, len(indexes), RUN))
    step = indexes.step if indexes[1:] else 1  # A slice's own may not fit in 64 bits.
    return take(parent, (np.arange(len(run)) * step + run.start for run in runs), "sliced")


def select_indexes(parent: Documents, given: Any) -> View:
    """By a mask or by indexes, in a list or in an array of NumPy, Arrow, pandas or PyTorch."""
    if getattr(given, "null_count", 0) and str(getattr(given, "type", "")) == "bool":
        given = given.fill_null(False)  # As in SQL.
    array, count = np.asarray(given), parent.documents
    if array.ndim != 1 or isinstance(given, tuple) or (len(array) and array.dtype.kind not in "biu"):
        found = f"{array.ndim}-dimensional {array.dtype}" if hasattr(given, "dtype") else type(given).__name__
        raise TypeError(
            f"documents are chosen by a whole number, a slice, or a flat list or array of indexes or booleans, "
            f"not by this {found}; for columns, use where() or table()"
        )
    runs = (array[first : first + RUN] for first in range(0, len(array), RUN))
    if array.dtype == bool:
        if len(array) != count:
            raise IndexError(f"the mask has {format_count(len(array), 'value')} for {format_count(count, 'document')}")
        return keep(parent, runs, "masked")
    for index in map(int, (array.min(), array.max()) if len(array) else ()):
        if not -count <= index < count:
            raise IndexError(f"there is no document {index:,}, only {format_count(count, 'document')}")
    return take(parent, (run.astype(np.int64) % count for run in runs), "indexed")


def select_where(parent: Documents, sql: str, resources: Resources) -> View:
    from tokenmill.execution.sql import Condition

    names = parent.column_names
    condition = Condition(sql, names)

    def masks(documents: Documents) -> Iterator[Array]:
        batches = documents.table_batches(condition.columns or names[:1], SQL_ROWS)
        with progress.phase("filtering", documents.documents, "documents") as phase:
            for mask in ordered_map(condition.mask, _gather_tables(batches), resources.threads):
                yield mask
                phase.advance(len(mask))

    view = keep(parent, compute_in_any_order(parent, masks, np.bool_), "filtered")
    if not view.documents:
        raise TokenmillError(
            f"--where {sql!r} is true of none of the {format_count(parent.documents, 'document')} of {parent.name}; "
            f"the columns are {list_names(names)}"
        )
    return view


def _gather_tables(batches: Iterable[Any]) -> Iterator[Any]:
    import pyarrow as pa

    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes + len(batch)) >= SQL_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def sort_by(parent: Documents, names: Sequence[str], resources: Resources) -> View:
    """Ascending and stable, with nulls last. DuckDB sorts, on disk if the budget is short."""
    import duckdb
    import pyarrow as pa

    from tokenmill.execution.sql import connect
    from tokenmill.text.cells import are_numbers

    fields, keys = [], []
    for at, (name, kind) in enumerate(zip(names, find_types(parent, names), strict=True)):
        fields.append((f"c{at}", kind))
        if kind == pa.string() and are_numbers(values for (values,) in read_columns(parent, [name], RUN)):
            keys += [f"nullif(try_cast(c{at} AS DOUBLE), 'nan')", f"try_cast(c{at} AS HUGEINT)"]  # For long integers.
        else:
            keys.append(f"c{at}")
    schema, errors = pa.schema([*fields, ("position", pa.int64())]), list[Exception]()

    def batches() -> Iterator[Any]:
        first = 0
        try:
            for columns in read_columns(parent, names, SQL_ROWS):
                yield pa.record_batch([*columns, as_arrow(np.arange(first, first + len(columns[0])))], schema)
                first += len(columns[0])
        except Exception as error:  # DuckDB would keep only its text.
            errors.append(error)

    query = f"SELECT position FROM source ORDER BY {', '.join(f'{key} NULLS LAST' for key in keys)}, position"
    with (
        progress.phase("sorting"),
        writing(cache_folder()),
        tempfile.TemporaryDirectory(dir=cache_folder()) as spill,
        connect(resources.free * 2 // 3, Path(spill), resources.threads) as connection,
    ):
        connection.register("source", pa.RecordBatchReader.from_batches(schema, batches()))
        try:
            order = pa.RecordBatchReader.from_stream(connection.sql(query))
            view = take(parent, (np.from_dlpack(batch[0]).view(np.int64) for batch in order), "sorted", parent.tokens)
        except (duckdb.Error, OSError) as error:
            cause = str(error).partition("\n")[0]
            raise TokenmillError(
                f"cannot sort {parent.name} ({cause}); give more --memory, or free the disk"
            ) from error
    if errors:
        raise errors[0]
    return view


def find_types(documents: Documents, names: Sequence[Any], *besides: str) -> list[Any]:
    """The type of each column, or of a field inside one, such as `meta.score`. Raises if there is none."""
    import pyarrow as pa

    def refuse(problem: str) -> UsageError:
        others = "".join(f", or give {word!r}" for word in besides)
        return UsageError(f"{problem}; the columns are {list_names(documents.column_names)}{others}")

    if not names:
        raise refuse("name a column")
    kinds = []
    for name in names:
        column, *steps = _find_path(documents, name)
        kind = documents.schema_of([column]).types[0] if column in documents.column_names else None
        for step in steps:
            kind = kind[step].type if isinstance(kind, pa.StructType) and step in kind.names else None
        if kind is None:
            raise refuse(f"{documents.name} has no column {name!r}")
        kinds.append(kind)
    return kinds


def read_columns(documents: Documents, names: Sequence[str], run: int) -> Iterator[list[Any]]:
    """As `table_batches`, for the names that `find_types` knows."""
    paths = [_find_path(documents, name) for name in names]
    for batch in documents.table_batches(list(dict.fromkeys(path[0] for path in paths)), run):
        yield [
            reduce(lambda at, step: at.flatten()[at.type.names.index(step)], steps, batch[column])
            for column, *steps in paths
        ]


def _find_path(documents: Documents, name: str) -> list[str]:
    """The longest start of a name that is a column, and then the steps into that."""
    starts = (str(name).rsplit(".", count) for count in range(str(name).count(".") + 1))
    return next((path for path in starts if path[0] in documents.column_names), [name])


def shuffle(parent: Documents, seed: int, source: int = 0) -> View:
    """`order.shuffled` for every position, with the key of a mix's `source`. Each round's amounts are hashed once."""
    count, key = parent.documents, key_of(seed, SHUFFLING, source)
    side = max(isqrt(max(count - 1, 0)) + 1, MIN_SIDE)
    hashes = (xxh3_64_intdigest(number.to_bytes(8, "little"), key) for number in range(2 * ROUND_PAIRS * side))
    amounts = np.array([bits % side for bits in hashes], np.int32).reshape(ROUND_PAIRS, 2, side)

    def permute(positions: Int64s) -> Int64s:
        """In place."""
        rows, columns = np.empty((2, len(positions)), np.int32)
        _place_in_grid(positions, side, rows, columns)
        for by_row, by_column in amounts:
            _rotate(columns, by_row, rows)
            _rotate(rows, by_column, columns)
        _number_from_grid(rows, columns, side, positions)
        return positions

    def runs() -> Iterator[Int64s]:
        with progress.phase("shuffling", count, "documents") as phase:
            for first in range(0, count, RUN):
                run = permute(np.arange(first, min(first + RUN, count)))
                spare = np.flatnonzero(run >= count)
                while len(spare):
                    run[spare] = permute(run[spare])
                    spare = spare[run[spare] >= count]
                yield run
                phase.advance(len(run))

    return take(parent, runs(), "shuffled", parent.tokens)


def sample(parent: Documents, tokens: int, seed: int) -> View:
    """Each document draws a number, and those with the lowest are taken until they have the `tokens`.

    That needs no sort of them all. A histogram of tokens by the draws' top bits tells in which bucket the count is
    reached, and only that bucket's documents are put in order. No two draws are equal, as SplitMix64 is a bijection.
    """
    if tokens > parent.tokens:
        raise UsageError(
            f"a sample of {format_count(tokens, 'token')} is more than the {parent.tokens:,} of {parent.name}; "
            "ask for fewer, or repeat documents with the max_epochs of tokenmill.mix"
        )
    key, shift = int(np.uint64(key_of(seed, SAMPLING)).view(np.int64)), np.uint64(64 - BUCKET_BITS)

    def draws() -> Iterator[tuple[int, Array]]:
        for first in range(0, parent.documents, RUN):
            _draw(key, first, run := np.empty(min(RUN, parent.documents - first), np.int64))
            yield first, run.view(np.uint64)

    with progress.phase("sampling"):
        histogram = np.zeros(1 << BUCKET_BITS, np.int64)
        for lengths, (_, drawn) in zip(parent.lengths(RUN), draws(), strict=True):
            np.add.at(histogram, (drawn >> shift).view(np.int64), lengths)
        bucket = int(histogram.cumsum().searchsorted(tokens))
        found = []
        for lengths, (_, drawn) in zip(parent.lengths(RUN), draws(), strict=True):
            places = np.flatnonzero(drawn >> shift == bucket)
            found.append((drawn[places], lengths[places]))
        drawn, lengths = map(np.concatenate, zip(*found, strict=True))
        order = drawn.argsort()
        totals = lengths[order].cumsum() + histogram[:bucket].sum()
        last = totals.searchsorted(tokens)
        highest = drawn[order[last]]
        return take(parent, (np.flatnonzero(run <= highest) + at for at, run in draws()), "sampled", totals.item(last))


@kernel
def _draw(key: int, first: int, out: Int64s) -> None:
    """`order.draw` for the numbers from `first`."""
    for at in range(len(out)):
        bits = wrapping_add(key, wrapping_multiply(first + at + 1, _SPLITMIX[0]))
        bits = wrapping_multiply(bits ^ shift_right(bits, 30), _SPLITMIX[1])
        bits = wrapping_multiply(bits ^ shift_right(bits, 27), _SPLITMIX[2])
        out[at] = bits ^ shift_right(bits, 31)


@kernel
def _place_in_grid(positions: Int64s, side: int, rows: Int32s, columns: Int32s) -> None:
    """Divides only where a position is in another row than the one before."""
    row = start = 0
    for at in range(len(positions)):
        if not start <= positions[at] < start + side:
            row = positions[at] // side
            start = row * side
        rows[at], columns[at] = row, positions[at] - start


@kernel
def _number_from_grid(rows: Int32s, columns: Int32s, side: int, positions: Int64s) -> None:
    for at in range(len(positions)):
        positions[at] = rows[at] * side + columns[at]


@kernel
def _rotate(places: Int32s, amounts: Int32s, lines: Int32s) -> None:
    """Moves each place along its line of the grid. Both terms are below the side, so subtracting does for `%`."""
    for at in range(len(places)):
        place = places[at] + amounts[unsigned(lines[at])]
        places[at] = place - len(amounts) * (place >= len(amounts))
