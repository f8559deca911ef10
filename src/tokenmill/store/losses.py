"""Stops a job whose tokenizer does not cover its corpus, and so would store blanks or unknown tokens."""

from collections.abc import Mapping
from typing import Any

from tokenmill import progress
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import TokenmillError
from tokenmill.spec.spec import Spec
from tokenmill.store.statistics import CHARACTERS, DROPPED
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

MAX_LOST_SHARE = 0.1
CHECKED_SHARD_BYTES = 32_000_000  # A smaller shard is judged only with the whole corpus.

_MANY_SCRIPTS = "Az09 é ß Ж λ ع א क ก 中 あ 한 😀"


class CoverageError(TokenmillError):
    """The tokenizer loses too much of the text. No rerun with the same options can finish, so the parts may go."""


def require_coverage(ledger: Mapping[str, Any], place: str = "the corpus") -> None:
    """Fails if over a tenth of the characters in `place` were dropped, or over a tenth of its tokens are unknown."""
    # A byte-level tokenizer drops single bytes, so its ledger has no count of characters.
    unit, size = ("character", ledger[CHARACTERS]) if CHARACTERS in ledger else ("byte", ledger["bytes"])
    dropped, unknown, tokens = ledger.get(DROPPED, 0), ledger.get("unknown", 0), ledger["tokens"]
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


def require_shard_coverage(ledger: Mapping[str, Any], name: str) -> None:
    """Stops a long job at its first bad shard. Shards depend on the corpus alone, so no budget changes the outcome."""
    if ledger["bytes"] >= CHECKED_SHARD_BYTES:
        require_coverage(ledger, name)


def may_hide_loss(ledger: Mapping[str, Any], spec: Spec) -> bool:
    """Whether a store is from a release that checked no coverage, and has many unknown tokens or may lack a script."""
    if DROPPED in ledger:
        return False
    if ledger.get("unknown", 0) > MAX_LOST_SHARE * ledger["tokens"]:
        return True
    if not (spec.may_drop or spec.may_skip):
        return False
    with progress.quietly(True):
        dropped = Encoder(spec, cache_bytes=0).encode(Batch(Strings.of([_MANY_SCRIPTS]))).dropped
    return dropped is not None and bool(dropped.any())
