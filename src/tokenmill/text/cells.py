"""Strings that spell numbers, as the cells of CSV do. This module loads PyArrow.

A kept column of cells is of numbers only if each one gives its own text back. So when `00501` follows a million other
zip codes, they all become the strings that they were. Conditions and sorting still read `3.10` or `007` as numbers.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.text.columns import LONG_INTEGER, cast_values
from tokenmill.types import Array

# What a string is read as where a number or a truth value is wanted. The first that matches holds.
READINGS = {
    pa.int64(): r"-?\d{1,18}",
    LONG_INTEGER: r"-?\d{19,38}",
    pa.float64(): r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)",
    pa.bool_(): "true|false",
    pa.null(): r"|na|n/a|nan|null|none|\\n",
    pa.string(): "(?s).*",
}


def narrow_cells(cells: Any) -> Any:
    """Gives the strings as numbers or booleans if none would change."""
    for kind in (pa.int64(), LONG_INTEGER, pa.float64(), pa.bool_()) if cells.type == pa.string() else ():
        with suppress(pa.ArrowInvalid):
            values = cells.cast(kind)
            is_finite = kind != pa.float64() or pc.all(pc.is_finite(values)).as_py()
            if is_finite and cast_values(values, pa.string()).equals(cells):
                return values
    return cells


def find_readings(strings: Any) -> Array:
    """Gives for each string its place in `READINGS`."""
    places = np.where(is_true(strings.is_null()), list(READINGS).index(pa.null()), -1)
    for place, pattern in enumerate(READINGS.values()):
        if (is_open := places < 0).any():
            places[is_open & is_true(pc.match_substring_regex(strings, rf"(?i)^\s*({pattern})\s*$"))] = place
    return places


def read_as(strings: Any, place: int) -> Any:
    """For strings that all have this place in `READINGS`."""
    if (kind := list(READINGS)[place]) == pa.string():
        return strings
    return pa.nulls(len(strings)) if kind == pa.null() else pc.ascii_trim_whitespace(strings).cast(kind)


def are_numbers(runs: Iterator[Any]) -> bool:
    """Whether the strings all spell numbers, but for marks of a missing one such as `NA`."""
    others = [list(READINGS).index(kind) for kind in (pa.bool_(), pa.string())]
    return not any(np.isin(find_readings(strings), others).any() for strings in runs)


def is_true(values: Any) -> Array:
    """Null counts as false. This reads the bitmaps itself, since Arrow's conversions to NumPy import pandas."""
    if isinstance(values, pa.ChunkedArray):
        return np.concatenate([np.zeros(0, bool), *map(is_true, values.chunks)])
    valid, bits = (
        np.unpackbits(np.frombuffer(at, np.uint8), bitorder="little")[values.offset :][: len(values)] if at else 1
        for at in values.buffers()
    )
    return np.broadcast_to(valid & bits, len(values)).astype(bool)
