"""The weighted counts of several sources, each of which is text or saved counts. Every job that learns starts here.

sources = as_sources(corpus, apart=bool(weighting), **reading)
with mixed(sources, settings, weighting, run) as mixture:
    learn_from(mixture.counts)
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path

from tokenmill import progress
from tokenmill.counts.counter import Inspect
from tokenmill.counts.counts import (
    Counts,
    Sources,
    WordSettings,
    get_settings,
    get_statistics,
    move_to_disk,
    require_same_tables,
    sum_weighted,
)
from tokenmill.counts.job import CountResult, count_corpus
from tokenmill.counts.weights import Weighting, require_one_each
from tokenmill.errors import TokenmillError
from tokenmill.execution.compiling import prepare
from tokenmill.execution.resources import RunOptions, release_freed_memory
from tokenmill.files.local import cache_folder
from tokenmill.types import Json

WORTH_KEEPING_SECONDS = 3.0  # Counts that took this long are saved if the job fails.


class WordsExceedMemory(TokenmillError):
    """The words do not fit in memory. A rerun with other options can use the same counts."""


@dataclass(frozen=True)
class Mixture:
    counts: Counts  # Weighted and summed. Its statistics are of what was really read.
    parts: dict[str, Counts]  # Of each source, as counted.
    factors: list[Fraction]
    sample: list[str]  # Some of the text, unless it all came as counts.

    def describe(self) -> list[Json]:
        """Each source's size, and its share of the weighted bytes."""
        all_statistics = [get_statistics(part) for part in self.parts.values()]
        weighted = [statistics.bytes * factor for statistics, factor in zip(all_statistics, self.factors, strict=True)]
        return [
            {
                "name": name,
                "documents": statistics.documents,
                "bytes": statistics.bytes,
                "share": float(size / sum(weighted)),
            }
            for name, statistics, size in zip(self.parts, all_statistics, weighted, strict=True)
        ]


@contextmanager
def count_mixture(
    sources: Sources,
    settings: WordSettings,
    weighting: Weighting,
    run: RunOptions,
    inspect: Inspect | None = None,
    *,
    optional: Collection[str] = (),
    alone: bool = True,
) -> Iterator[Mixture]:
    """Counts the sources in turn. Counts that were costly outlive a block that fails.

    Saved counts need not have had the `optional` added tokens cut out. Unless the mixture is `alone` in its job, or
    if it has several sources, counts wait on disk and leave the memory to the next count.
    """
    require_one_each("weights", weighting.weights, len(sources))
    saved = {name: source for name, source in sources.items() if isinstance(source, Counts)}
    for counts in saved.values():
        _require_same_settings(get_settings(counts), settings, optional)
    require_same_tables(*map(get_settings, saved.values()), *[settings] * (len(saved) < len(sources)))
    if len(saved) == len(sources):
        with progress.quietly(True):
            pipeline = settings.pipeline()  # Only a final check splits text.
        prepare(pipeline)
    alone, parts, made = alone and len(sources) == 1, {}, list[CountResult]()
    with ExitStack() as stack:
        for name, source in sources.items():
            if not isinstance(source, Counts):
                built = made[-1].pipeline if made else None
                made.append(stack.enter_context(count_corpus(source, settings, run, inspect, built)))
                _save_if_due(made, run)
                source = made[-1].counts
            if not alone:
                move_to_disk(source, run.work_dir or cache_folder())
                release_freed_memory()
            parts[name] = source
        try:
            factors = weighting.factors({name: get_statistics(part).bytes for name, part in parts.items()})
            sample = [text for counted in made for text in counted.sample]
            yield Mixture(sum_weighted(list(parts.values()), factors), parts, factors, sample)
        except Exception as error:
            _save_after_failure(made, error, alone)
            raise


def _require_same_settings(counted: WordSettings, wanted: WordSettings, optional: Collection[str]) -> None:
    def without_optional(settings: WordSettings) -> WordSettings:
        tokens = tuple(token for token in settings.spec.added_tokens if token.content not in optional)
        return replace(settings, spec=replace(settings.spec, added_tokens=tokens))

    failure = "these counts were not made under this training's settings"
    without_optional(counted).require_same(without_optional(wanted), failure)


def _save_if_due(made: list[CountResult], run: RunOptions) -> None:
    """Many quick sources add up to a long count too."""
    if run.work_dir or sum(counted.seconds for counted in made) >= run.resources.checkpoint_seconds:
        for counted in made:
            if counted is made[-1] or not counted.work.has_counts:
                progress.note(f"the counts are saved in {_save(counted)} until the training is done")


def _save_after_failure(made: list[CountResult], error: Exception, alone: bool) -> None:
    """Saves the counts of a failed job if they are worth it, and says so."""
    costly = sum(counted.seconds for counted in made) >= WORTH_KEEPING_SECONDS
    if made and (costly or isinstance(error, WordsExceedMemory) or made[0].work.has_counts):
        with suppress(TokenmillError):  # The first error matters more.
            paths = " and ".join(str(_save(counted)) for counted in made)
            use = (
                "which `train` takes in place of the corpus" if alone else "where a rerun on the same files finds them"
            )
            kept = f"the counts are kept in {paths}, {use}"
            if isinstance(error, TokenmillError):
                error.args = (f"{error.args[0]}; {kept}",)
            else:
                progress.note(kept)


def _save(counted: CountResult) -> Path:
    if not counted.work.has_counts:
        counted.counts.save(counted.work.counts_file())
    return counted.work.counts_file()
