"""Whole rows of Python iterables."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import orjson
import xxhash

from tokenmill.corpus.options import BadRow
from tokenmill.corpus.readers.iterables import Items, elements, is_batch, is_instance
from tokenmill.corpus.readers.whole_rows import converted_batches
from tokenmill.text.batch import Chunk


def digest_of_rows(rows: Iterable[Any]) -> str:
    checksum = xxhash.xxh3_128()
    for row in rows:
        checksum.update(content if isinstance(content := _as_json(row), bytes) else ascii(row).encode())
    return checksum.hexdigest()


class RowItems(Items):
    """An iterable of rows, or of batches of rows. A list of messages is one row."""

    def identity(self) -> object | None:
        return digest_of_rows(self._whole_rows(elements(self._items))) if self.is_stored else None

    def chunks(self, batch_bytes: int) -> Iterator[Chunk]:
        iterator, self._started = self._started or self._start(), None
        # A template may call the methods of whatever it is given, so it gets nothing but JSON data.
        copies = (
            orjson.loads(row) if isinstance(row, bytes) else row for row in map(_as_json, self._whole_rows(iterator))
        )
        return converted_batches(copies, self.name, self.state, batch_bytes)

    def _whole_rows(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            if is_instance(item, "pandas", "DataFrame"):
                yield from item.to_dict("records")
            elif is_instance(item, "pyarrow", "Table", "RecordBatch"):
                from tokenmill.corpus.readers.arrow_rows import rows_of

                yield from rows_of(item)
            elif is_batch(item) and not hasattr(item, "model_dump"):
                rows = list(elements(item))
                is_one = not rows or (isinstance(rows[0], Mapping) and not {"role", "from"}.isdisjoint(rows[0]))
                yield from [rows] if is_one else rows
            else:
                yield item


def _as_json(row: Any) -> bytes | BadRow:
    try:
        return orjson.dumps(row, _plain, orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE)
    except TypeError as error:
        return row if isinstance(row, BadRow) else BadRow(f"the row is not JSON data ({error})")


def _plain(value: Any) -> Any:
    """Anything that is not data, such as an image, stands as the name of its type, as it does in transformers."""
    if isinstance(value, BadRow):
        raise TypeError
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if type(value).__name__ == "NAType":
        return None
    return value.model_dump() if hasattr(value, "model_dump") else f"<{type(value).__name__}>"
