"""What the statistics count in the ids of each document, and the check that a tokenizer covers its corpus."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill import progress
from tokenmill.encode.encoder import Encoded, Encoder
from tokenmill.errors import TokenmillError
from tokenmill.jit.intrinsics import BLOCK, count_bits, low_bits
from tokenmill.jit.kernels import kernel
from tokenmill.spec.spec import Spec
from tokenmill.store.manifest import StoreSettings
from tokenmill.store.statistics import CHARACTERS, DROPPED
from tokenmill.text.batch import Batch
from tokenmill.text.bits import mask_continuations
from tokenmill.text.strings import Strings
from tokenmill.types import Bytes, Int64s

MAX_LOST_SHARE = 0.1
CHECKED_SHARD_BYTES = 32_000_000  # A smaller shard is judged only with the whole corpus.

_MANY_SCRIPTS = "Az09 é ß Ж λ ع א क ก 中 あ 한 😀"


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


class CoverageError(TokenmillError):
    """The tokenizer loses too much of the text. No rerun with the same options can finish, so the parts may go."""


def require_coverage(statistics: Mapping[str, Any], place: str = "the corpus") -> None:
    """Fails if over a tenth of the characters in `place` were dropped, or over a tenth of its tokens are unknown."""
    # A byte-level tokenizer drops single bytes, so its statistics have no count of characters.
    unit, size = ("character", statistics[CHARACTERS]) if CHARACTERS in statistics else ("byte", statistics["bytes"])
    dropped, unknown, tokens = statistics.get(DROPPED, 0), statistics.get("unknown", 0), statistics["tokens"]
    if dropped > MAX_LOST_SHARE * size:
        loss = f"drops {dropped:,} of the {progress.format_count(size, unit)} in {place}, having no token for them"
    elif unknown > MAX_LOST_SHARE * tokens:
        loss = f"gives the unknown token for {unknown:,} of the {progress.format_count(tokens, 'token')} in {place}"
    else:
        return
    raise CoverageError(
        f"the tokenizer {loss}; use one that covers this text (`tokenmill extend` can add to it), or accept the loss "
        "with --on-error skip"
    )


def require_shard_coverage(statistics: Mapping[str, Any], name: str) -> None:
    """Stops a long job at its first bad shard. Shards depend on the corpus alone, so no budget changes the outcome."""
    if statistics["bytes"] >= CHECKED_SHARD_BYTES:
        require_coverage(statistics, name)


def may_hide_loss(statistics: Mapping[str, Any], spec: Spec) -> bool:
    """Whether a store is from a release that checked no coverage, and has many unknown tokens or may lack a script."""
    if DROPPED in statistics:
        return False
    if statistics.get("unknown", 0) > MAX_LOST_SHARE * statistics["tokens"]:
        return True
    if not (spec.may_drop or spec.may_skip):
        return False
    with progress.quietly(True):
        dropped = Encoder(spec, cache_bytes=0).encode(Batch(Strings.of([_MANY_SCRIPTS]))).dropped
    return dropped is not None and bool(dropped.any())
