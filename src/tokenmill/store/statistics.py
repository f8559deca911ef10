"""The statistics of a store: how those of shards and stores add up, and when they show that text was lost."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenmill import progress
from tokenmill.encode.encoder import Encoder
from tokenmill.errors import TokenmillError
from tokenmill.spec.spec import Spec
from tokenmill.store.manifest import StoreSettings
from tokenmill.text.batch import Batch
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import Strings
from tokenmill.types import Json

if TYPE_CHECKING:
    from tokenmill.store.writer import Checkpoint

DROPPED = "dropped_characters"
CHARACTERS = "characters"  # Counted only where some may be dropped.
COUNTS = ("special_spellings", "unknown", DROPPED, "doubled_bos", "doubled_eos")
CHAT_COUNTS = ("target_tokens", "no_target")  # The second counts the conversations that have ids but no target.

MAX_LOST_SHARE = 0.1
CHECKED_SHARD_BYTES = 32_000_000  # A smaller shard is judged only with the whole corpus.

_MANY_SCRIPTS = "Az09 é ß Ж λ ع א क ก 中 あ 한 😀"


def sum_shards(shards: "Sequence[Checkpoint]", settings: StoreSettings) -> Json:
    """What one run read and wrote."""
    names = ("documents", "bytes", "empty", "skipped", "tokens", *COUNTS, *(CHAT_COUNTS if settings.chat else ()))
    counts = Counter(dict.fromkeys(names, 0))
    for shard in shards:
        counts.update(shard.counts, tokens=sum(part.tokens for part in shard.parts))
    return dict(counts) | sum((Statistics.parse(shard.read or {}) for shard in shards), Statistics()).to_json()


def combine_statistics(stores: Sequence[Json]) -> Json:
    """Adds up those of several stores. A figure that one of them did not count would be too low, and is left out."""
    names = [name for name, count in stores[0].items() if isinstance(count, int) and all(name in at for at in stores)]
    counts = {name: sum(each[name] for each in stores) for name in names}
    if "bytes" not in counts:  # A copy or an import has read no text.
        return counts
    return counts | sum(map(Statistics.parse, stores), Statistics()).to_json()


def format_amount(statistics: Json) -> str:
    return " of ".join(progress.format_count(statistics[f"{noun}s"], noun) for noun in ("token", "document"))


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
