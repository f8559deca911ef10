"""Everything that decides which words a text falls into."""

from dataclasses import dataclass, replace
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import Regex, Split, flatten
from tokenmill.split.pipeline import Pipeline, never_splits
from tokenmill.types import Json

SPLITS = ("auto", "pipeline")
WORD_RULES = "words-1"  # Changing the rules of `--split auto` needs a new name here.

_MIXED_TEXT = "One, two... 12345\n\n  three  (four)!"
_MATCHING_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized")


@dataclass(frozen=True)
class WordSettings:
    spec: Spec  # Only its normalizer, pre-tokenizer and added tokens.
    split: str
    rules: str | None  # What `split` adds to this pipeline.
    live: Any = None  # A library tokenizer whose components, written in Python, stand in for those of `spec`.
    max_document_bytes: int | None = None  # Longer documents are counted in parts.

    @classmethod
    def of(cls, spec: Spec, split: str, live: Any = None) -> "WordSettings":
        steps = spec.text_steps()
        rules = WORD_RULES if split == "auto" and _needs_rules(steps, live) else None
        return cls(replace(steps, added_tokens=spec.added_tokens), split, rules, live)

    @classmethod
    def parse(cls, description: Json) -> "WordSettings":
        return cls(Spec.parse(description["pipeline"]), description["split"], description["rules"])

    def to_json(self) -> Json:
        """As a counts file describes them."""
        raw = self.spec.to_json()
        pipeline = {key: raw[key] for key in ("normalizer", "pre_tokenizer", "added_tokens")}
        return {"pipeline": pipeline, "split": self.split, "rules": self.rules}

    def pipeline(self) -> Pipeline:
        return Pipeline(self.spec, parse_special=True, word_rules=self.rules is not None, live=self.live)

    def essence(self) -> Json:
        """The same for any two settings that give the same words."""
        raw = self.spec.to_json()
        cut_out = sorted([token[flag] for flag in _MATCHING_FLAGS] for token in raw["added_tokens"])
        return {
            "normalizer": raw["normalizer"],
            "pre-tokenizer": raw["pre_tokenizer"],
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


def _needs_rules(steps: Spec, live: Any) -> bool:
    """Whether a pipeline has no notion of a word. One that splits by a regex has, even if its words hold spaces."""
    regexes = [
        step for step in flatten(steps.pre_tokenizer) if isinstance(step, Split) and isinstance(step.pattern, Regex)
    ]
    splitters = (Spec(pre_tokenizer=step).in_library().pre_tokenizer for step in regexes)
    return never_splits(live or steps.in_library()) and all(
        len(at.pre_tokenize_str(_MIXED_TEXT)) == 1 for at in splitters
    )
