"""Everything that decides which words a text falls into."""

from dataclasses import dataclass
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec import library
from tokenmill.split.pipeline import Pipeline, never_splits
from tokenmill.types import Json

SPLITS = ("auto", "pipeline")
WORD_RULES = "words-1"  # Changing the rules of `--split auto` needs a new name here.

_MATCHING_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized")


@dataclass(frozen=True)
class WordSettings:
    spec: Json  # The `normalizer`, `pre_tokenizer` and `added_tokens` of a tokenizer.json.
    split: str
    rules: str | None  # What `split` adds to this pipeline.
    live: Any = None  # A library tokenizer whose components, written in Python, stand in for those of `spec`.

    @classmethod
    def of(cls, spec: Json, split: str, live: Any = None) -> "WordSettings":
        adds_rules = split == "auto" and never_splits(live or library.components(spec))
        parts = {stage: spec.get(stage) for stage in ("normalizer", "pre_tokenizer")}
        return cls(
            {**parts, "added_tokens": spec.get("added_tokens") or []}, split, WORD_RULES if adds_rules else None, live
        )

    def pipeline(self) -> Pipeline:
        return Pipeline(self.spec, parse_special=True, word_rules=self.rules is not None, live=self.live)

    def essence(self) -> Json:
        """The same for any two settings that give the same words."""
        cut_out = sorted([token[flag] for flag in _MATCHING_FLAGS] for token in self.spec["added_tokens"])
        return {
            "normalizer": self.spec["normalizer"],
            "pre-tokenizer": self.spec["pre_tokenizer"],
            "added and special tokens": cut_out,
            "split rules": self.rules,
        }

    def require_same(self, other: "WordSettings", failure: str) -> None:
        ours, theirs = self.essence(), other.essence()
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            raise TokenmillError(
                f"{failure}: they differ in {' and '.join(differing)}; "
                "use the same --like, --special and --split for both, or count again"
            )
