"""Brings a folder to hold the store of a corpus: by reusing what is there, by adding to it, or from nothing."""

import os
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import orjson

from tokenmill import progress
from tokenmill.corpus.checking import NoRows
from tokenmill.errors import TokenmillError
from tokenmill.execution.executor import execute, executor_for
from tokenmill.execution.jobs import resources_for_shards
from tokenmill.execution.resources import RunOptions
from tokenmill.files.folders import Folder, LocalFolder
from tokenmill.pretokenize.unicode_names import describe_difference
from tokenmill.spec.spec import Spec
from tokenmill.store import reuse
from tokenmill.store.job import StoreJob, encoder_for
from tokenmill.store.manifest import MANIFEST, Manifest, StoreSettings, digest, holds_store, shard_of
from tokenmill.store.output import REPLACE, OutputFolder, schema_in
from tokenmill.store.rechecking import recheck
from tokenmill.store.reuse import Differs, Match
from tokenmill.store.sources import Sources
from tokenmill.store.statistics import combine_statistics, format_amount, sum_shards
from tokenmill.store.store import Store
from tokenmill.store.token_counts import CoverageError, may_hide_loss, require_coverage
from tokenmill.store.writer import Checkpoint
from tokenmill.text.batch import Shard
from tokenmill.types import Json
from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.chat.renderer import Renderer


class Outcome(NamedTuple):
    store: Store
    verb: str  # What was done, as the closing line begins.


class ExistingStore(NamedTuple):
    """A finished store that may be kept."""

    store: Store
    match: Match  # Empty if the corpus is plainly the same.
    tokenizer_difference: str | None


class _WouldWrite(Exception):
    pass


class _ReadOnly:
    """Stands in for a folder, and ends a step at its first change, which comes after all its checks."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def __getattr__(self, name: str) -> Any:
        if name not in ("read", "size", "sizes", "modified"):
            raise _WouldWrite
        return getattr(self._folder, name)


@dataclass
class StoreBuilder:
    folder: Folder
    settings: StoreSettings
    sources: Sources
    spec: Spec
    tokenizer: dict[str, bytes]  # Its files.
    run: RunOptions
    append: bool
    overwrite: bool
    renderer: "Renderer | None" = None  # For conversations.
    _first_seen: float | None = field(init=False)  # When the manifest that was there at the start was written.

    def __post_init__(self) -> None:
        self._first_seen = self.folder.modified(MANIFEST) if self.overwrite else None

    def build(self) -> Outcome:
        """Each step looks at the folder again once it has the lock, since another process may have done the work."""
        try:
            # This first look needs no lock, no cluster and no text, so a read-only store can be reused.
            existing = self._find_existing()
            if existing and (existing.match.touched or existing.match.doubtful):
                existing = self._recheck()
            if existing:
                existing.store.verify_modified()
            if existing and not existing.match.new:
                return self._reuse(existing)
            return self._write(existing) or self.build()
        except Differs as found:
            raise found.as_error(f"{self.folder} holds a token store", REPLACE) from None

    def preview(self) -> tuple[str, Manifest | None, Sources]:
        """What `build` would do, the store that it would keep, and what it would encode. Raises as `build` would."""
        try:
            existing = self._find_existing()
        except Differs as found:
            raise found.as_error(f"{self.folder} holds a token store", REPLACE) from None
        if existing:
            self._remark_on(existing)
            match = existing.match
            if changed := len({*match.touched, *match.doubtful}):
                files = progress.format_count(changed, "input")
                progress.note(f"the job would first encode {files} again, and stop unless the store has the same ids")
            return "append" if match.new else "reuse", existing.store.manifest, self.sources.only(match.new)
        output, difference = OutputFolder(self.folder, self.settings, self.overwrite), None
        if unfinished := output.find_unfinished():
            with progress.quietly(True):
                output, _, _, difference = self._lay_out(None, list(range(len(self.sources.inputs))))
        with suppress(_WouldWrite):
            replace(output, folder=cast(Folder, _ReadOnly(self.folder))).prepare(self.tokenizer, [], difference)
        is_replaced = self.overwrite and holds_store(self.folder)
        return (
            "overwrite" if is_replaced else "resume" if unfinished and not difference else "write",
            None,
            self.sources,
        )

    @property
    def guarded(self) -> tuple[str, ...]:
        return self.renderer.guarded if self.renderer else ()

    def _find_existing(self) -> ExistingStore | None:
        """Raises if another store stands here that may not be replaced."""
        if self.folder.size(MANIFEST) is None or (self.overwrite and not self._is_fresh()):
            return None
        try:
            store = Store(self.folder)
            found = store.manifest.settings
            difference = reuse.harmless_difference(store, self.tokenizer)
            reuse.require_same_options(found, self.settings)
            store.check_sizes()
            if may_hide_loss(store.manifest.statistics, self.spec):
                raise Differs("made before dropped characters were counted, with a tokenizer that loses text")
            if self.overwrite:
                reuse.require_same_job(found, self.settings)
            match = reuse.match_store(store, self.sources, self.append)
            if match.new:
                reuse.require_same_tables(found, self.settings)
            return ExistingStore(store, match, difference)
        except (TokenmillError, Differs):
            if self.overwrite:
                return None
            raise

    def _is_fresh(self) -> bool:
        """Whether another rank has just built the store, so that `overwrite` need not replace it once more."""
        written = self.folder.modified(MANIFEST)
        return written is not None and (written != self._first_seen or written > _find_launch_time())

    def _reuse(self, existing: ExistingStore) -> Outcome:
        manifest = existing.store.manifest
        require_usable(manifest.statistics, self.sources, is_added=False)  # It may be an older one.
        with suppress(TokenmillError):  # The folder may be read-only.
            OutputFolder(self.folder, manifest.settings).tidy_after_kill()
        self._remark_on(existing)
        return Outcome(existing.store, "reusing")

    def _remark_on(self, existing: ExistingStore) -> None:
        if difference := existing.tokenizer_difference:
            progress.note(f"this tokenizer has another {difference}, which changes no id; {self.folder} keeps its own")
        tables = existing.store.manifest.settings.unicode_tables
        if difference := describe_difference(tables, self.settings.unicode_tables):
            progress.note(f"{self.folder} and this job have {difference}; the store keeps its ids")

    def _recheck(self) -> ExistingStore | None:
        """Encodes the inputs that may have changed. If nothing differs, the store takes note of that, if it can."""
        output, resources = OutputFolder(self.folder, self.settings), self.run.resources
        is_read_only = isinstance(self.folder, LocalFolder) and not os.access(self.folder.path, os.W_OK)
        with nullcontext() if is_read_only else output.locked():
            existing = self._find_existing()
            if existing and ((match := existing.match).touched or match.doubtful):
                store, manifest = existing.store, existing.store.manifest
                recheck(
                    store,
                    match,
                    self.sources,
                    lambda: encoder_for(self.spec, self.settings, resources, self.guarded),
                    resources,
                )
                with suppress(TokenmillError):
                    output.publish(replace(manifest, settings=self._renew(manifest, match.positions)), match.kept)
            return existing

    def _renew(self, manifest: Manifest, positions: list[int]) -> StoreSettings:
        """The settings of a store that is known to be what this release makes of the inputs at `positions`."""
        corpus = self.sources.only(positions).fingerprint
        return replace(manifest.settings, corpus=corpus, chat=self.settings.chat, readers=self.settings.readers)

    def _choose_inputs(self, wanted: list[int]) -> tuple[list[int], str | None, Differs | None]:
        """Those to encode now. If they are a stopped run's, also its fingerprint; and if not, what differs.

        Under `append`, a run that had only some of the `wanted` inputs is finished first, and the others then follow.
        """
        if unfinished := OutputFolder(self.folder, self.settings).find_unfinished():
            try:
                positions = reuse.match_unfinished(unfinished[1], self.sources, self.folder, self.append)
            except Differs as difference:
                return wanted, None, difference
            if set(positions) <= set(wanted):
                return positions, unfinished[0], None
        return wanted, None, None

    def _lay_out(
        self, existing: ExistingStore | None, wanted: list[int]
    ) -> tuple[OutputFolder, Sources, list[Sequence[Shard]], Differs | None]:
        """The output for the next of the `wanted` inputs, those, their shards, and how a stopped run's differ."""
        resources, base = self.run.resources, existing.store.manifest if existing else None
        chosen, begun_as, difference = self._choose_inputs(wanted)
        sources = self.sources.only(chosen) if base or chosen != wanted else self.sources
        settings, first_shard = replace(self.settings, corpus=sources.fingerprint), 0
        if existing and base:
            settings = self._renew(base, existing.match.positions + chosen)
            settings = replace(settings, unicode_tables=self.settings.unicode_tables)
            first_shard = shard_of(base.parts[-1].name) + 1 if base.parts else 0
        grouped = sources.shards(resources, check=not base)
        sizes = [resources.part_tokens, resources.part_documents, *(shard.size for some in grouped for shard in some)]
        layout = digest(orjson.dumps([__version__, existing and existing.store.identity, sizes]))
        return (
            OutputFolder(self.folder, settings, self.overwrite, layout, first_shard, begun_as),
            sources,
            grouped,
            difference,
        )

    def _write(self, existing: ExistingStore | None) -> Outcome | None:
        """Encodes what `existing` lacks. Gives None if the folder has changed meanwhile, or if more is left to do."""
        resources, base = self.run.resources, existing.store.manifest if existing else None
        wanted = existing.match.new if existing else list(range(len(self.sources.inputs)))
        output, sources, grouped, difference = self._lay_out(existing, wanted)
        shards, after = [shard for some in grouped for shard in some], existing and existing.store.identity
        with executor_for(self.run, shards) as executor, output.locked():
            now = self._find_existing()
            if (now and now.store.identity) != after or (now and not now.match.new):
                return None
            if base:
                output.prepare_append(base, sources.inputs)
            else:
                output.prepare(self.tokenizer, sources.inputs, difference)
            checkpoints = output.resume(len(shards), verify=self.run.cluster is None)
            if stored := sum(each.documents for each in checkpoints):
                progress.note(f"resuming after {progress.format_count(stored, 'stored document')}")
            executor.require(output.require_begun, f"write to {self.folder}")
            job = self._make_job(output, dict(enumerate(checkpoints)), sources, base)
            if self.run.cluster is None:
                with progress.phase("preparing"):
                    job.encoder(shards, resources_for_shards(resources, dict(enumerate(shards))))
            try:
                execute(executor, job, shards, {at for at, each in enumerate(checkpoints) if each.read}, "tokenizing")
                added = sum_shards(checkpoints := list(job.checkpoints.values()), output.settings)
                require_usable(added, sources, is_added=bool(base))
            except (CoverageError, NoRows):
                output.discard(base)
                raise
            inputs = (existing.match.kept if existing else []) + sources.counted(grouped, checkpoints)
            statistics = combine_statistics([base.statistics, added]) if base else added
            store = output.finish(checkpoints, statistics, inputs, base, resources.threads)
        if len(sources.inputs) < len(wanted):
            return None
        if not existing:
            return Outcome(store, "wrote")
        self._remark_on(existing)
        return Outcome(store, f"appended {format_amount(added)}, which makes")

    def _make_job(
        self, output: OutputFolder, checkpoints: dict[int, Checkpoint], sources: Sources, base: Manifest | None
    ) -> StoreJob:
        job = StoreJob(output, self.spec, checkpoints, self.guarded, accepts_loss=sources.skips)
        if schema := schema_in(base):
            from tokenmill.store.kept import decode_schema

            job.schema = decode_schema(schema)
        if self.renderer:
            from tokenmill.store.conversations import announce

            job.show = announce(self.renderer, self.spec, on_cluster=self.run.cluster is not None)
        return job


def _find_launch_time() -> float:
    """When this process started, if it is one of the ranks of torchrun or a like launcher; else never."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        with suppress(OSError), open("/proc/self/stat") as status:
            since_boot = int(status.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
    return float("inf")


def require_usable(statistics: Json, sources: Sources, *, is_added: bool) -> None:
    """Fails if what a run stored is no use for training. What `is_added` to a store may be empty."""
    if not sources.skips:
        require_coverage(statistics)
    if not (statistics["tokens"] or is_added):
        sources.require_passed(statistics)
        found = [progress.format_count(statistics["documents"], "document")]
        found += [f"{count:,} {kind}" for kind in ("empty", "skipped", "filtered") if (count := statistics.get(kind))]
        remedy = "run without --on-error skip to see why" if statistics["skipped"] else "check the files and --column"
        raise CoverageError(f"the corpus gives no tokens ({', '.join(found)}); {remedy}")
    if statistics.get("target_tokens") == 0 and not is_added:
        raise CoverageError(
            "no conversation has an answer to train on; name the columns of the prompt and the answer (--column), "
            "check marks such as train or weight, or use --loss all to train on every token"
        )
