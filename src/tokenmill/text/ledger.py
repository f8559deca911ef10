"""The account of what a job has read."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Ledger:
    """What was read. `documents` counts every row, the empty and the skipped ones too."""

    documents: int = 0
    bytes: int = 0
    empty: int = 0
    skipped: int = 0
    replaced: int = 0
    guessed: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def parse(cls, record: dict[str, Any]) -> "Ledger":
        guessed = frozenset((what, value) for what, values in record.get("guessed", {}).items() for value in values)
        replaced = record.get("replaced", 0)
        return cls(record["documents"], record["bytes"], record["empty"], record["skipped"], replaced, guessed)

    def to_json(self) -> dict[str, Any]:
        """For summaries and stored files. `replaced` and `guessed` are there only if something was."""
        guessed: dict[str, list[str]] = {}
        for what, value in sorted(self.guessed):
            guessed.setdefault(what, []).append(value)
        counts = {"documents": self.documents, "bytes": self.bytes, "empty": self.empty, "skipped": self.skipped}
        return counts | {name: value for name, value in (("replaced", self.replaced), ("guessed", guessed)) if value}

    def __add__(self, other: "Ledger") -> "Ledger":
        return Ledger(
            self.documents + other.documents,
            self.bytes + other.bytes,
            self.empty + other.empty,
            self.skipped + other.skipped,
            self.replaced + other.replaced,
            self.guessed | other.guessed,
        )
