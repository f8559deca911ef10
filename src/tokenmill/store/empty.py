"""Megatron cannot open a part with no tokens, so the empty documents of such a part go to its neighbour."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from tokenmill.storage.folders import Folder
from tokenmill.store.manifest import Part
from tokenmill.store.megatron import Index
from tokenmill.store.writer import INDEX_RUN, write_index
from tokenmill.types import Int64s


def without_empty(parts: list[Part], folder: Folder, dtype: str) -> list[Part]:
    """Parts with the same documents, each with some tokens if any has. Only indexes are rewritten."""
    hosts: list[Part] = []
    empties = [0]  # The documents to move in before the first host, and after each.
    for part in parts:
        if part.tokens:
            hosts.append(part)
            empties.append(0)
        else:
            empties[-1] += part.documents
    for at, host in enumerate(hosts):
        before, after = 0 if at else empties[0], empties[at + 1]
        if before or after:
            hosts[at] = _widened(host, before, after, folder, dtype)
    return hosts or parts


def _widened(part: Part, before: int, after: int, folder: Folder, dtype: str) -> Part:
    lengths = Index(folder.read(f"{part.name}.idx"), dtype, part.tokens).lengths(0, part.documents)

    def zeros(count: int) -> Iterator[Int64s]:
        return (np.zeros(min(INDEX_RUN, count - first), np.int64) for first in range(0, count, INDEX_RUN))

    size, checksum = write_index(folder, part.name, lambda: chain(zeros(before), [lengths], zeros(after)), dtype)
    return part._replace(documents=before + part.documents + after, idx_bytes=size, idx_xxh3=checksum)
