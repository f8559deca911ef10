"""What adds up over the batches of a comparison, for every source, and the figures that follow from it."""

from collections.abc import Sequence

import numpy as np

from tokenmill.comparison.counting import Usage, mark_used
from tokenmill.types import Int64s, Json


class Totals:
    """One tokenizer's counts by source. Only `open_sources` neighbouring sources can be under way at once."""

    def __init__(self, vocab_size: int, sources: int, open_sources: int) -> None:
        self.vocab_size = vocab_size
        self.tokens, self.unknown, self.fallbacks, self.dropped = np.zeros((4, sources), np.int64)
        self.used, self.failures = np.zeros((2, sources), np.int64)
        self.seen = np.zeros(vocab_size, np.uint8)  # In any source.
        self._bits, self._owners = np.zeros(open_sources * (vocab_size // 64 + 1), np.int64), np.arange(open_sources)

    def add(self, usage: Usage, sources: Int64s) -> None:
        """`sources` has the source of each segment of `usage`."""
        np.add.at(self.tokens, sources, usage.tokens)
        np.add.at(self.unknown, sources, usage.unknown)
        np.add.at(self.fallbacks, sources, usage.fallbacks)
        np.add.at(self.dropped, sources, usage.dropped)
        mark_used(usage.distinct, usage.ends, sources, self._bits, self._owners, self.used, self.seen)

    def rows(self, count: int) -> list[list[int]]:
        """For all sources together, and then for each of the first `count`: the arguments of `figures`."""
        each = np.stack([self.tokens, self.unknown, self.fallbacks, self.dropped, self.failures, self.used])[:, :count]
        return [[*each[:-1].sum(axis=1).tolist(), int(np.count_nonzero(self.seen))], *each.T.tolist()]

    def figures(self, row: list[int], baseline: int, source: Json) -> Json:
        tokens, unknown, fallbacks, dropped, failures, used = row
        return {
            "vocab_size": self.vocab_size,
            "tokens": tokens,
            "tokens_saved": _ratio(baseline - tokens, baseline),
            "bytes_per_token": _ratio(source["bytes"], tokens),
            "tokens_per_word": _ratio(tokens, source["words"]),
            "unknown_rate": _ratio(unknown, tokens),
            "dropped_characters": dropped,
            "byte_fallback_rate": _ratio(fallbacks, tokens),
            "vocabulary_used": _ratio(used, self.vocab_size),
            "round_trip_failures": failures,
        }


def fairness(sources: Sequence[Json], number: int) -> Json:
    """How evenly the tokenizer of that `number` serves the sources that have text."""
    costs = {index: at["tokenizers"][number]["tokens"] / at["bytes"] for index, at in enumerate(sources) if at["bytes"]}
    if len(costs) < 2 or not any(costs.values()):
        return {"gini": None, "worst_source": None}
    worst = sources[max(costs, key=costs.__getitem__)]
    rate = worst["tokenizers"][number]["bytes_per_token"]
    return {"gini": gini(list(costs.values())), "worst_source": {"name": worst["name"], "bytes_per_token": rate}}


def gini(values: Sequence[float]) -> float:
    """Half the mean difference between two of the values, as a share of their mean: 0 if all are equal."""
    count = len(values)
    return float(np.sort(values) @ (2 * np.arange(count) - count + 1) / (count * sum(values)))


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
