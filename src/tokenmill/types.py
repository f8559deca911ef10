"""One array type per concept."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
UInt16s = NDArray[np.uint16]
Ids = NDArray[np.uint32]
Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]  # Offsets, counts and hashes.
Floats = NDArray[np.float64]
Bits = NDArray[np.int64]  # Bit `i % 64` of item `i // 64` speaks of byte `i`.
Array = NDArray[Any]

Json = dict[str, Any]


def as_arrow(numbers: Int64s) -> Any:
    """The same numbers as a PyArrow array. `pyarrow.array` would import pandas."""
    import pyarrow as pa

    buffer = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [None, buffer])
