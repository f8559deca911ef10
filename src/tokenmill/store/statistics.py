"""The statistics of a store, and how those of shards and of stores add up. It loads no kernel."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenmill import progress
from tokenmill.store.manifest import StoreSettings
from tokenmill.text.statistics import Statistics
from tokenmill.types import Json

if TYPE_CHECKING:
    from tokenmill.store.writer import Checkpoint

DROPPED = "dropped_characters"
CHARACTERS = "characters"  # Counted only where some may be dropped.
COUNTS = ("special_spellings", "unknown", DROPPED, "doubled_bos", "doubled_eos")
CHAT_COUNTS = ("target_tokens", "no_target")  # The second counts the conversations that have ids but no target.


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
