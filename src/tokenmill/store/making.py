"""Brings a folder to hold the store of a corpus: by reusing what is there, by adding to it, or from nothing."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import orjson

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.executor import execute, executor_for
from tokenmill.execution.job import fitted
from tokenmill.execution.options import RunOptions
from tokenmill.spec.spec import Spec
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.store import losses, reuse
from tokenmill.store.builder import REPLACE, StoreBuilder
from tokenmill.store.job import StoreJob, encoder_for
from tokenmill.store.manifest import MANIFEST, Manifest, StoreSettings, digest, shard_of
from tokenmill.store.reader import Reader
from tokenmill.store.reuse import Differs, Match
from tokenmill.store.sources import Sources
from tokenmill.store.store import Store
from tokenmill.types import Json
from tokenmill.version import __version__

if TYPE_CHECKING:
    from tokenmill.encode.chat.renderer import Renderer


class Outcome(NamedTuple):
    store: Store
    verb: str  # What was done, as the closing line begins.


class _Standing(NamedTuple):
    """A finished store that may be kept."""

    store: Store
    match: Match | None  # None if the corpus is plainly the same.
    tokenizer_difference: str | None


@dataclass(frozen=True)
class Making:
    folder: Folder
    settings: StoreSettings
    sources: Sources
    spec: Spec
    tokenizer: dict[str, bytes]  # Its files.
    run: RunOptions
    append: bool
    overwrite: bool
    renderer: "Renderer | None" = None  # For conversations.

    def store(self) -> Outcome:
        """Each step looks at the folder again once it has the lock, since another process may have done the work."""
        try:
            # This first look needs no lock, no cluster and no text, so a read-only store can be reused.
            standing = self._standing()
            if standing and standing.match and standing.match.touched:
                standing = self._check_touched()
            if standing and not (standing.match and standing.match.new):
                return self._reused(standing)
            return self._write(standing) or self.store()
        except Differs as found:
            remedy = f"{found.remedy}, {REPLACE}" if found.remedy else REPLACE
            raise TokenmillError(f"{self.folder} holds a token store {found.difference}; {remedy}") from None

    @property
    def _guarded(self) -> tuple[str, ...]:
        return self.renderer.guarded if self.renderer else ()

    def _standing(self) -> _Standing | None:
        """Raises if another store stands here that may not be replaced."""
        if self.folder.size(MANIFEST) is None:
            return None
        try:
            store = Store(self.folder)
            found = store.manifest.settings
            difference = reuse.harmless_difference(store, self.tokenizer)
            reuse.require_same_options(found, self.settings)
            store.check_sizes()
            if losses.may_hide_loss(store.manifest.ledger, self.spec):
                raise Differs("made before dropped characters were counted, with a tokenizer that drops some")
            if self.overwrite:
                reuse.require_same_job(found, self.settings)
                StoreBuilder(self.folder, found).require_intact(store)
            is_same = found.corpus is not None and found.corpus == self.settings.corpus and not found.is_outdated
            return _Standing(store, None if is_same else reuse.match(store, self.sources, self.append), difference)
        except (TokenmillError, Differs):
            if self.overwrite:
                return None
            raise

    def _reused(self, standing: _Standing) -> Outcome:
        _require_usable(standing.store.manifest.ledger, self.sources.skips, is_added=False)  # It may be an older one.
        with suppress(TokenmillError):  # The folder may be read-only.
            StoreBuilder(self.folder, standing.store.manifest.settings).tidy_after_kill()
        self._remark_on(standing)
        return Outcome(standing.store, "reusing")

    def _remark_on(self, standing: _Standing) -> None:
        if difference := standing.tokenizer_difference:
            progress.note(f"this tokenizer has another {difference}, which changes no id; {self.folder} keeps its own")

    def _check_touched(self) -> _Standing | None:
        """Encodes the files that were touched, or all if another release rendered their conversations.

        If no id differs, the store takes note of their versions and of this release's rules, if it can.
        """
        builder, resources = StoreBuilder(self.folder, self.settings), self.run.resources
        is_read_only = isinstance(self.folder, LocalFolder) and not os.access(self.folder.path, os.W_OK)
        with nullcontext() if is_read_only else builder.locked():
            standing = self._standing()
            if not (standing and (match := standing.match) and match.touched):
                return standing
            reader, inputs = Reader(standing.store), self.sources.inputs
            encoder = encoder_for(self.spec, self.settings, resources, self._guarded)
            total = sum(inputs[position].size or 0 for position, _ in match.touched)
            with progress.phase("comparing files with the store", total) as phase:
                for position, documents in match.touched:
                    reuse.require_same_ids(reader, documents, self.sources.only([position]), encoder, resources)
                    phase.advance(inputs[position].size or 0)
            manifest, kept = standing.store.manifest, self.sources.only(match.positions)
            if manifest.settings.is_outdated:
                progress.note(f"{self.folder} is from another release, and this one gives the same ids and masks")
            else:
                more = f" and {len(match.touched) - 1:,} more were" if match.touched[1:] else " was"
                progress.note(f"{inputs[match.touched[0][0]].file}{more} touched, but no id has changed")
            with suppress(TokenmillError):
                settings = replace(manifest.settings, corpus=kept.fingerprint, chat=self.settings.chat)
                replace(builder, settings=settings).publish(manifest.parts, manifest.ledger, match.kept)
            return standing._replace(match=match._replace(touched=[]))

    def _write(self, standing: _Standing | None) -> Outcome | None:
        """Encodes what `standing` lacks. Gives None if the folder has changed meanwhile."""
        sources, builder, resources = self.sources, StoreBuilder(self.folder, self.settings), self.run.resources
        base: Manifest | None = None
        if standing and standing.match:
            base, sources = standing.store.manifest, self.sources.only(standing.match.new)
            corpus = self.sources.only(standing.match.positions + standing.match.new).fingerprint
            first_shard = shard_of(base.parts[-1].name) + 1 if base.parts else 0
            settings = replace(base.settings, corpus=corpus, chat=self.settings.chat)
            builder = StoreBuilder(self.folder, settings, first_shard=first_shard)
        grouped = sources.shards(resources.shard_bytes)
        shards = [shard for some in grouped for shard in some]
        layout = [__version__, [resources.part_tokens, resources.part_documents], [shard.size for shard in shards]]
        builder = replace(builder, layout=digest(orjson.dumps(layout + ([builder.first_shard] if base else []))))
        with executor_for(self.run, shards) as executor, builder.locked():
            now = self._standing()
            if (now and now.store.identity) != (standing and standing.store.identity) or (now and not now.match):
                return None
            if base:
                stored = builder.prepare_append(len(shards), base, verify=self.run.cluster is None)
            else:
                stored = builder.prepare(len(shards), self.tokenizer, self.overwrite, verify=self.run.cluster is None)
            if kept := sum(part.documents for each in stored for part in each.parts):
                progress.note(f"resuming: {kept:,} documents are already stored")
            executor.require(builder.require_begun, f"write to {self.folder}")
            job = StoreJob(builder, self.spec, dict(enumerate(stored)), self._guarded, accepts_loss=sources.skips)
            if self.renderer:
                from tokenmill.store.conversations import announce

                job.show = announce(self.renderer, self.spec, on_cluster=self.run.cluster is not None)
            if self.run.cluster is None:
                with progress.phase("preparing"):
                    job.encoder(shards, fitted(resources, dict(enumerate(shards))))
            finished = {number for number, each in enumerate(stored) if each.ledger}
            try:
                execute(executor, job, shards, finished, "tokenizing")
                _require_usable(
                    builder.ledger_of(stored := list(job.stored.values())), sources.skips, is_added=bool(base)
                )
            except losses.CoverageError:
                builder.discard(base)
                raise
            old = standing.match.kept if standing and standing.match else []
            store = builder.finish(stored, old + sources.counted(grouped, stored), base)
        if not (standing and base):
            return Outcome(store, "wrote")
        self._remark_on(standing)
        added = {name: store.manifest.ledger[name] - base.ledger[name] for name in ("tokens", "documents")}
        return Outcome(store, f"appended {format_amount(added)}, which makes")


def _require_usable(ledger: Json, accepts_loss: bool, *, is_added: bool) -> None:
    """Fails if what a run stored is no use for training. What `is_added` to a store may be empty."""
    if not accepts_loss:
        losses.require_coverage(ledger)
    if not (ledger["tokens"] or is_added):
        found = [progress.format_count(ledger["documents"], "document")]
        found += [f"{ledger[kind]:,} {kind}" for kind in ("empty", "skipped") if ledger[kind]]
        remedy = "run without --on-error skip to see why" if ledger["skipped"] else "check the files and --column"
        raise losses.CoverageError(f"the corpus gives no tokens ({', '.join(found)}); {remedy}")
    if ledger.get("target_tokens") == 0 and not is_added:
        raise losses.CoverageError(
            "no conversation has an answer to train on; name the columns of the prompt and the answer (--column), "
            "or use --loss all to train on every token"
        )


def format_amount(ledger: dict[str, int]) -> str:
    return " of ".join(progress.format_count(ledger[f"{noun}s"], noun) for noun in ("token", "document"))
