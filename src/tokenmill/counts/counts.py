"""How often each distinct word occurs in a corpus, and whether a job was given text or such saved counts."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus, Reading, arguments_of, as_corpus, files_of, sources_of
from tokenmill.counts import parquet
from tokenmill.counts.parquet import is_counts_file
from tokenmill.counts.runs import MemoryRun, Run, TemporaryFiles, WordCounts, sum_runs
from tokenmill.counts.weights import MAX_WEIGHTED_BYTES, ScaledRun, is_number
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.compiling import prepare_early
from tokenmill.files.folders import LocalFolder, Location, file_at
from tokenmill.files.local import cache_folder, remove_partial_files
from tokenmill.files.remote import shown
from tokenmill.pretokenize.pipeline import Pipeline, never_splits
from tokenmill.pretokenize.unicode_names import describe_difference
from tokenmill.pretokenize.unicode_version import name_tables
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import Regex, Split, flatten
from tokenmill.text.hashing import hash_strings
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import Strings
from tokenmill.types import Json

SPLITS = ("auto", "pipeline")
WORD_RULES = "words-1"  # Changing the rules of `--split auto` needs a new name here.

_MIXED_TEXT = "One, two... 12345\n\n  three  (four)!"
_MATCHING_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized")

_LOADED_IN_MEMORY = 32 << 20  # The rest of a file waits on the local disk.


@dataclass(frozen=True)
class WordSettings:
    """Everything that decides which words a text is split into."""

    spec: Spec  # Only its normalizer, pre-tokenizer and added tokens.
    split: str
    rules: str | None  # What `split` adds to this pipeline.
    live: Any = None  # A library tokenizer whose components, written in Python, stand in for those of `spec`.
    max_document_bytes: int | None = None  # Longer documents are counted in parts.
    unicode_tables: str | None = None  # From `name_tables`. Earlier releases recorded none.

    @classmethod
    def of(cls, spec: Spec, split: str, live: Any = None) -> "WordSettings":
        steps = spec.text_steps()
        rules = WORD_RULES if split == "auto" and _needs_rules(steps, live) else None
        return cls(
            replace(steps, added_tokens=spec.added_tokens), split, rules, live, unicode_tables=name_tables(steps)
        )

    @classmethod
    def parse(cls, description: Json) -> "WordSettings":
        spec, tables = Spec.parse(description["pipeline"]), description.get("unicode_tables")
        return cls(spec, description["split"], description["rules"], unicode_tables=tables)

    def to_json(self) -> Json:
        """As a counts file describes them."""
        raw = self.spec.to_json()
        pipeline = {key: raw[key] for key in ("normalizer", "pre_tokenizer", "added_tokens")}
        tables = {"unicode_tables": self.unicode_tables} if self.unicode_tables else {}
        return {"pipeline": pipeline, "split": self.split, "rules": self.rules, **tables}

    def pipeline(self) -> Pipeline:
        return Pipeline(self.spec, parse_special=True, word_rules=self.rules is not None, live=self.live)

    def identity(self) -> Json:
        """The same for any two settings that give the same words under the same Unicode tables."""
        raw = self.spec.to_json()
        cut_out = sorted([token[flag] for flag in _MATCHING_FLAGS] for token in raw["added_tokens"])
        return {
            "normalizer": raw["normalizer"],
            "pre-tokenizer": raw["pre_tokenizer"],
            "added and special tokens": cut_out,
            "split rules": self.rules,
        }

    def require_same(self, other: "WordSettings", failure: str) -> None:
        ours, theirs = self.identity(), other.identity()
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            raise TokenmillError(
                f"{failure}: they differ in {' and '.join(differing)}; "
                "use the same --like, --special and --split for both, or count again"
            )


def require_same_tables(*settings: WordSettings) -> None:
    if difference := describe_difference(*(each.unicode_tables for each in settings)):
        raise TokenmillError(
            f"cannot add up words that are counted with {difference}; count all text with one version of tokenizers"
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


class _Totals(NamedTuple):
    distinct_words: int
    words: int


class Counts:
    """Exact word counts, from `count` or `Counts.load`. `a + b` is the counts of both corpora; `train` takes either.

    `counts * 3` is the counts of a corpus that holds the text three times. A factor such as 2.5 rounds each count up
    or down, the same way on every run. `len(counts)` is the number of distinct words.
    """

    def __init__(self, settings: WordSettings, statistics: Statistics, runs: Sequence[Run], threads: int = 1) -> None:
        self._settings, self._statistics, self._runs, self._threads = settings, statistics, list(runs), threads
        self._totals: _Totals | None = None

    @classmethod
    def load(cls, path: Location) -> "Counts":
        """Reads a counts file, from a path or a URL."""
        description = _read_description(path)
        try:
            settings = WordSettings.parse(description)
            statistics, distinct_words = _parse_statistics(description), description["distinct_words"]
        except (KeyError, TypeError) as error:
            raise parquet.DamagedCounts(
                f"the description in {shown(str(path))} is damaged ({error}); count again"
            ) from error
        prepare_early(WordCounts, Strings, hash_strings)
        runs: list[Run] = []
        nbytes, overflow = 0, None
        with progress.phase("loading counts", distinct_words, "words") as phase:
            for tally in parquet.read(path):
                nbytes += tally.nbytes
                if nbytes > _LOADED_IN_MEMORY:
                    overflow = overflow or TemporaryFiles(cache_folder()).new_file()
                runs.append(overflow.append(MemoryRun.of(tally)) if overflow else MemoryRun.of(tally))
                phase.advance(len(tally.counts))
        return cls(settings, statistics, runs)

    def save(self, path: Location, *, overwrite: bool = False) -> None:
        """Writes a Parquet file, to a path or a URL. With `overwrite` it may replace another counts file."""
        check_output(path, overwrite=overwrite)
        folder, name = file_at(path)
        if isinstance(folder, LocalFolder):
            remove_partial_files(folder.path / name)
        with progress.phase("saving counts", unit="words") as phase, folder.create(name) as file:
            parquet.write(file, iter_tallies(self, self._threads, phase), self._describe)

    @property
    def summary(self) -> Json:
        return _summarize(self._describe())

    def __len__(self) -> int:
        return self._summed().distinct_words

    def __add__(self, other: "Counts") -> "Counts":
        if not isinstance(other, Counts):
            return NotImplemented
        self._settings.require_same(other._settings, "cannot add counts that were made under different settings")
        require_same_tables(self._settings, other._settings)
        return Counts(self._settings, self._statistics + other._statistics, self._runs + other._runs, self._threads)

    def __radd__(self, other: int) -> "Counts":
        """For `sum`, which starts from 0."""
        return self if other == 0 else NotImplemented

    def __mul__(self, factor: float) -> "Counts":
        if isinstance(factor, Counts | str):
            return NotImplemented
        if not is_number(factor) or not 0 < factor <= MAX_WEIGHTED_BYTES / max(self._statistics.bytes, 1):
            raise UsageError(
                f"counts can be multiplied by a number above 0 that does not overflow them, not {factor!r}"
            )
        exact, read = Fraction(float(factor)), self._statistics
        figures: Json = {name: round(figure * exact) for name, figure in vars(read).items() if isinstance(figure, int)}
        statistics = replace(read, **figures)
        return Counts(self._settings, statistics, [ScaledRun(self._runs, exact)], self._threads)

    __rmul__ = __mul__

    def __repr__(self) -> str:
        documents = progress.format_count(self._statistics.documents, "document")
        return f"<Counts of {documents}, {progress.format_size(self._statistics.bytes)}>"

    def _summed(self) -> _Totals:
        if self._totals is None:
            with progress.phase("summing counts", unit="words") as phase:
                for _ in iter_tallies(self, self._threads, phase):
                    pass
        assert self._totals is not None
        return self._totals

    def _describe(self) -> Json:
        read = self._statistics.to_json()  # Older releases refuse further keys inside `read`.
        beside: Json = {name: read.pop(name) for name in ("replaced", "guessed", "left_out") if name in read}
        return {**self._settings.to_json(), "read": read, **beside, **self._summed()._asdict()}


def get_settings(counts: Counts) -> WordSettings:
    return counts._settings


def get_statistics(counts: Counts) -> Statistics:
    return counts._statistics


def bound_distinct_words(counts: Counts) -> int:
    """An upper bound of `len(counts)` that takes no pass over the words."""
    return sum(int(run.index[0, -1]) for run in counts._runs)


def sum_weighted(parts: Sequence[Counts], factors: Sequence[Fraction]) -> Counts:
    """Unlike `*`, it leaves the figures of what was read as they are. The caller has compared the settings."""
    runs: list[Run] = []
    for part, factor in zip(parts, factors, strict=True):
        runs += part._runs if factor == 1 else [ScaledRun(part._runs, factor)]
    return Counts(parts[0]._settings, sum(map(get_statistics, parts), Statistics()), runs, parts[0]._threads)


def move_to_disk(counts: Counts, folder: Path) -> None:
    """Frees the memory that the words take. The counts stay the same."""
    if any(isinstance(run, MemoryRun) for run in counts._runs):
        file = TemporaryFiles(folder).new_file()
        counts._runs = [file.append(run) if isinstance(run, MemoryRun) else run for run in counts._runs]


def iter_tallies(counts: Counts, threads: int, phase: progress.Phase) -> Iterator[WordCounts]:
    """Every distinct word once, in an order that depends on the words alone."""
    distinct = words = 0
    for tally in sum_runs(counts._runs, threads):
        distinct, words = distinct + len(tally.counts), words + int(tally.counts.sum())
        phase.advance(len(tally.counts))
        yield tally
    counts._totals = _Totals(distinct, words)


def read_summary(path: Location) -> Json:
    """`Counts.load(path).summary`, without reading the words."""
    return _summarize(_read_description(path))


def check_output(path: Location, *, overwrite: bool) -> None:
    folder, name = file_at(path)
    if folder.size(name) is not None:
        if not parquet.is_counts_file(path):
            raise TokenmillError(f"{path} exists and is not a counts file, so it is left alone; choose another name")
        if not overwrite:
            raise TokenmillError(f"{path} already holds counts; pass --overwrite to replace them")
    elif not name or folder.sizes().get(name, 0) is None:
        raise TokenmillError(f"{path} is a folder; name a file, such as counts.parquet")


def _read_description(path: Location) -> Json:
    if (description := parquet.read_description(path)) is None:
        raise TokenmillError(f"{shown(str(path))} is not a counts file; make one with `tokenmill count`")
    return description


def _parse_statistics(description: Json) -> Statistics:
    return Statistics.parse({**description, **description["read"]})


def _summarize(description: Json) -> Json:
    cut_out = [token["content"] for token in description["pipeline"]["added_tokens"]]
    figures = {name: description[name] for name in ("distinct_words", "words", "split", "rules")}
    return {"kind": "counts", **_parse_statistics(description).to_json(), **figures, "cut_out": cut_out}


Sources = Mapping[str, Corpus | Counts]  # By their names.


def check_keywords(job: Callable[..., object], reading: Mapping[str, object]) -> None:
    """Fails if what a public function took for `**reading` is no option at all, and lists those that it has."""
    if unknown := sorted(reading.keys() - Reading.__annotations__.keys()):
        own = [name for name, given in inspect.signature(job).parameters.items() if given.kind is given.KEYWORD_ONLY]
        known = [*own, *Reading.__annotations__]
        guess = "".join(f"did you mean {name!r}? " for name in get_close_matches(unknown[0], known, 1))
        raise UsageError(f"{job.__name__} has no option {unknown[0]!r}; {guess}its options are {', '.join(known)}")
    if reading.get("keep") and job.__name__ != "tokenize":
        raise UsageError(f"{job.__name__} stores no documents, so --keep does not apply; --where needs none")


def as_sources(corpus: Any, *, apart: bool = False, **reading: Unpack[Reading]) -> Sources:
    """What to train on: all as one source, or with each of a corpus's arguments or a list's `Counts` `apart`."""
    if isinstance(corpus, list | tuple) and corpus and all(isinstance(item, Counts) for item in corpus):
        if apart:
            return {f"counts {number}": counts for number, counts in enumerate(corpus, 1)}
        corpus = sum(corpus)
    if not apart or isinstance(corpus, Counts):
        return {"the corpus": _open_source(corpus, **reading)}
    return {name: _open_source(argument) for name, argument in arguments_of(corpus, **reading)}


def _open_source(corpus: Any, **reading: Unpack[Reading]) -> Corpus | Counts:
    """Counts files, given one or several, are added up."""
    text = None if isinstance(corpus, Counts) else as_corpus(corpus, **reading)
    if text and not _holds_counts(text):
        return text
    if reading.get("where") or (text and any(source.options.where for source in sources_of(text))):
        raise UsageError("counts have no rows, so --where does not apply; give it when you count the text")
    first, *others = (Counts.load(file.path) for file in files_of(text)) if text else [corpus]
    return sum(others, first)


def as_text(corpus: Any, **reading: Unpack[Reading]) -> Corpus:
    """A counts file is Parquet with one string column, so it would pass for a corpus."""
    if isinstance(corpus, Counts) or _holds_counts(text := as_corpus(corpus, **reading)):
        given = "this" if isinstance(corpus, Counts) else files_of(text)[0].name
        raise TokenmillError(f"{given} holds counts, and this job needs text; give the corpus itself")
    return text


def _holds_counts(corpus: Corpus) -> bool:
    return any(map(is_counts_file, files_of(corpus)[:1]))
