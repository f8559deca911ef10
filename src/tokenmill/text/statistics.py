"""What a job has read. Readers of stores import this module, so it loads no kernel."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

LEFT_OUT = "left_out"  # The names of files that were not read. They travel with the guesses, but stand apart in JSON.
# The figures that only conversations have.
DROPPED_REASONING = "dropped_reasoning"  # Messages whose reasoning the template left out.
ADDED_STOPS = "added_stop_tokens"
SKIPPED_FOR = "skipped_"  # With a cause after it, a share of `skipped`.
_MORE = re.compile(r"/and [\d,]+ more$")  # Ends a long list of what was left out.


@dataclass(frozen=True)
class Statistics:
    """What was read. `documents` counts the empty and the skipped rows too, but not those that were `filtered`."""

    documents: int = 0
    bytes: int = 0
    empty: int = 0
    skipped: int = 0
    replaced: int = 0
    guessed: frozenset[tuple[str, str]] = frozenset()
    figures: Counter[str] = field(default_factory=Counter)  # Of those above.
    filtered: int = 0  # Rows that `--where` rejected.

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "Statistics":
        lists = record.get("guessed", {}) | {LEFT_OUT: record.get(LEFT_OUT, ())}
        guessed = frozenset((what, value) for what, values in lists.items() for value in values)
        counts = record["documents"], record["bytes"], record["empty"], record["skipped"], record.get("replaced", 0)
        names = (name for name in record if name.startswith((DROPPED_REASONING, ADDED_STOPS, SKIPPED_FOR)))
        return cls(*counts, guessed, Counter({name: record[name] for name in names}), record.get("filtered", 0))

    def to_json(self) -> dict[str, Any]:
        """For summaries and stored files. What follows the four counts is there only if it is not empty."""
        guessed: dict[str, list[str]] = {}
        for what, value in sorted(self.guessed, key=lambda pair: (bool(_MORE.search(pair[1])), pair)):
            guessed.setdefault(what, []).append(value)
        counts = {"documents": self.documents, "bytes": self.bytes, "empty": self.empty, "skipped": self.skipped}
        counts |= sorted(self.figures.items())
        optional: dict[str, Any] = {"filtered": self.filtered, "replaced": self.replaced}
        optional |= {LEFT_OUT: guessed.pop(LEFT_OUT, None), "guessed": guessed}
        return counts | {name: value for name, value in optional.items() if value}

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(
            self.documents + other.documents,
            self.bytes + other.bytes,
            self.empty + other.empty,
            self.skipped + other.skipped,
            self.replaced + other.replaced,
            self.guessed | other.guessed,
            self.figures + other.figures,
            self.filtered + other.filtered,
        )
