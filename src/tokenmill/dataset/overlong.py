"""What blocks lose of the documents that are longer than a block, unless those are split."""

from typing import BinaryIO, NamedTuple

import numpy as np

from tokenmill.dataset.plan import WINDOW, documents_in
from tokenmill.store.cache import cached, content_of
from tokenmill.store.reader import Documents
from tokenmill.types import Int64s

OVERLONG = ("split", "truncate", "drop")
READ_TOKENS = 1 << 22  # Of masks, at a time.


class Overlong(NamedTuple):
    documents: int
    without_target: int  # Of those, the ones that keep no target if they are truncated.


def overlong_in(reader: Documents, size: int) -> Overlong:
    """It is counted once, and kept with the plans."""

    def write(file: BinaryIO) -> None:
        documents = without_target = 0
        for starts, lengths in documents_in(reader, WINDOW):
            documents += len(long := starts[lengths > size])
            without_target += _without_target(reader, long, size) if reader.settings.chat else 0
        file.write(np.array([documents, without_target], "<i8").tobytes())

    path = cached(reader.stores[0].folder, f"{reader.identity}-overlong-{size}-v1.plan", write)
    return Overlong(*content_of(path).view("<i8").tolist())


def _without_target(reader: Documents, starts: Int64s, size: int) -> int:
    step, count = max(READ_TOKENS // size, 1), 0
    for first in range(0, len(starts), step):
        masks = reader.read([(start, size) for start in starts[first : first + step].tolist()], masks=True)
        count += int(np.count_nonzero(~masks.reshape(-1, size).any(axis=1)))
    return count
