"""Arrow files and streams, which `save_to_disk` and Feather write."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokenmill.corpus.readers.arrow_columns import column_at, text_path
from tokenmill.corpus.readers.table_file import TableReader

_BINARY = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}


class ArrowReader(TableReader):
    format = "Arrow"
    read_ahead = 1 << 23

    def columns(self, source: Any, batch_bytes: int) -> Iterator[Any]:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        reader = pa.ipc.open_file(source) if is_file else pa.ipc.open_stream(source)
        path = text_path(reader.schema, self.options, self.part.file.name)
        for index, batch in enumerate(map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader):
            self.consumed = source.size() * (index + 1) // reader.num_record_batches if is_file else source.tell()
            # Arrow trusts a file's offsets, so they are checked. As bytes: bad UTF-8 is left to be found by its row.
            batch.column(batch.schema.names.index(path[0])).validate()
            _as_binary(column := column_at(batch, path)).validate(full=True)
            yield column
        if not is_file and source.read(1):
            raise pa.ArrowInvalid("more follows the end of its stream")


def _as_binary(array: Any) -> Any:
    if pa.types.is_dictionary(array.type):
        return pa.DictionaryArray.from_arrays(array.indices, _as_binary(array.dictionary), safe=False)
    return array.view(_BINARY[array.type]) if array.type in _BINARY else array
