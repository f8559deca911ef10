"""What the statistics count in the ids of each document."""

from dataclasses import dataclass

import numpy as np

from tokenmill.encode.encoder import Encoded
from tokenmill.jit.intrinsics import BLOCK, count_bits, low_bits
from tokenmill.jit.kernels import kernel
from tokenmill.store.manifest import StoreSettings
from tokenmill.store.statistics import CHARACTERS, DROPPED
from tokenmill.text.batch import Batch
from tokenmill.text.bits import mask_continuations
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Int64s


@dataclass(frozen=True)
class TokenCounter:
    settings: StoreSettings
    unknown_ids: list[int]  # One at most.
    is_byte_level: bool = False

    def count(self, encoded: Encoded, batch: Batch) -> dict[str, Int64s]:
        """Some of `COUNTS`, each with a count for each document. The one pass over all ids releases the GIL."""
        ids, lengths, bos, eos = encoded.ids, encoded.lengths, self.settings.bos, self.settings.eos
        counts = {"special_spellings": encoded.special_spellings}
        if encoded.dropped is not None:
            counts[DROPPED] = encoded.dropped
            if not self.is_byte_level:
                counts[CHARACTERS] = _count_characters(batch.documents)
        if encoded.mask is not None:
            targets = np.zeros(len(lengths), np.int64)
            targets[lengths > 0] = np.add.reduceat(
                encoded.mask, (lengths.cumsum() - lengths)[lengths > 0], dtype=np.int64
            )
            counts |= {"target_tokens": targets, "no_target": (targets == 0) & (lengths > 0)}
        unknown = np.flatnonzero(ids == self.unknown_ids[0]) if self.unknown_ids else lengths[:0]
        may_double = self.settings.parse_special and bool(bos or eos)
        if not len(ids) or not (len(unknown) or may_double):
            return counts
        # A document's own text lies between its BOS and EOS. A fragment may lack either.
        ends = lengths.cumsum()
        starts, stops = ends - lengths + len(bos) * (not batch.continued), ends - len(eos) * (not batch.continues)
        has_text = starts < stops
        counts["unknown"] = (unknown.searchsorted(stops) - unknown.searchsorted(starts)) * has_text
        if may_double and bos and not batch.continued:
            counts["doubled_bos"] = (ids.take(starts, mode="clip") == bos[-1]) & has_text
        if may_double and eos and not batch.continues:
            counts["doubled_eos"] = (ids.take(stops - 1, mode="clip") == eos[0]) & has_text
        return counts


def _count_characters(documents: Strings) -> Int64s:
    counts = documents.lengths
    _subtract_continuations(documents.text, documents.offsets, counts)
    return counts


@kernel
def _subtract_continuations(text: Bytes, offsets: Int64s, counts: Int64s) -> None:
    """Takes from `counts` [documents] the bytes of each document that start no character."""
    for document in range(len(counts)):
        end = offsets[document + 1]
        for position in range(offsets[document], end, BLOCK):
            counts[document] -= count_bits(mask_continuations(text, position) & low_bits(min(end - position, BLOCK)))
