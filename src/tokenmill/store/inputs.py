"""What a store was made from. The list has a file of its own, so that a million inputs leave the manifest small."""

import gzip
import json
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from tokenmill.types import Json

UNLISTED = ""  # The `options` of an entry that stands for the documents of a store from before it listed its inputs.


class Input(NamedTuple):
    """A file of the corpus, or another source, such as a list."""

    file: str | None  # A path, or a URL without its query. None for text from memory or a pipe.
    size: int | None
    version: str | None  # Changes with the content. None if that cannot be known.
    options: str  # How it was read, as JSON.
    documents: int = 0


class Origins:
    """Leads from a store's documents back to its inputs."""

    def __init__(self, inputs: list[Input] | None) -> None:
        """A store that does not list its inputs counts as one source in memory."""
        self._files = [each.file for each in inputs] if inputs else [None]
        self._firsts = [0, *accumulate(each.documents for each in (inputs or [])[:-1])]

    def of(self, document: int) -> Json:
        at = bisect_right(self._firsts, document) - 1
        return {"file": self._files[at], "row": document - self._firsts[at]}


def inputs_bytes(inputs: list[Input]) -> bytes:
    """Compressed JSON, with a list for each field. The standard library's also holds names that are not UTF-8."""
    columns = {name: [each[at] for each in inputs] for at, name in enumerate(Input._fields)}
    return gzip.compress(json.dumps(columns).encode(), compresslevel=1, mtime=0)


def parse_inputs(content: bytes) -> list[Input]:
    columns = json.loads(gzip.decompress(content))
    return list(map(Input, *(columns[name] for name in Input._fields)))
