"""An output folder while a store is built in it: clear it or go on with it, and at the end write the manifest."""

from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import orjson
import xxhash

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.resources import BATCH_BYTES
from tokenmill.storage.files import PARTIAL_SUFFIX, cache_folder
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.storage.locks import exclusively
from tokenmill.store.empty import without_empty
from tokenmill.store.inputs import Input, inputs_bytes
from tokenmill.store.manifest import (
    CACHE,
    INPUTS_FILE,
    JOB,
    LOCK,
    MANIFEST,
    PART_FILE,
    REBUILD,
    TOKENIZER,
    UNFINISHED,
    Manifest,
    Part,
    StoreSettings,
    digest,
    holds_store,
    inputs_name,
    is_plain_name,
    seal,
    settings_in,
    unseal,
)
from tokenmill.store.reuse import Differs, require_same_job
from tokenmill.store.store import Store
from tokenmill.store.tally import CHAT_TALLIES, TALLIES
from tokenmill.store.writer import Stored, receipt_name, stored_of
from tokenmill.text.ledger import Ledger
from tokenmill.types import Json

LEDGER = ("documents", "bytes", "empty", "skipped", "tokens", *TALLIES)
CACHE_SUFFIXES = (".plan", ".runs", ".arrow", ".lock", PARTIAL_SUFFIX)
REPLACE = "use --overwrite to replace it, or choose another folder"


@dataclass(frozen=True)
class StoreBuilder:
    """Where a store with these settings is to stand."""

    folder: Folder
    settings: StoreSettings
    layout: str = ""  # Covers whatever else decides the bytes of a part: how this release cuts this corpus.
    first_shard: int = 0  # Past those of the store that is appended to.

    @property
    def job(self) -> str:
        return digest(orjson.dumps([self.settings.to_json(), self.layout]))

    def locked(self) -> AbstractContextManager[None]:
        """Object stores have no locks. Machines that race to build one store there write the same bytes."""
        if isinstance(self.folder, LocalFolder):
            return exclusively(self.folder.path / LOCK, self.folder)
        return exclusively(cache_folder() / "locks" / digest(str(self.folder).encode()), self.folder)

    def prepare(self, shards: int, tokenizer: dict[str, bytes], overwrite: bool, verify: bool) -> list[Stored]:
        """Makes ready to write, and returns what an earlier run stored of each shard. Call it under the lock."""
        earlier = self._record(JOB)
        if not self._is_resumable(earlier) or self.folder.size(MANIFEST) is not None:
            self._clear(earlier, tokenizer, overwrite)
            self._write_job(self.settings, self.job)
        for name, content in tokenizer.items():
            self.folder.write(f"{TOKENIZER}/{name}", content)
        return self._resume(shards, verify)

    def prepare_append(self, shards: int, base: Manifest, verify: bool) -> list[Stored]:
        """As `prepare`, for parts that are to follow those of `base`. Nothing of that store is touched."""
        if not self._is_resumable(self._record(JOB)):
            self.tidy(base)
            self._write_job(self.settings, self.job)
        return self._resume(shards, verify)

    def require_intact(self, store: Store) -> None:
        """Verifies every checksum of a finished store."""
        store.inputs()
        parts = store.manifest.parts
        with progress.phase("checking the store", sum(part.tokens for part in parts), "tokens") as phase:
            if part := next((part for part in parts if not self._is_intact(part, phase)), None):
                raise TokenmillError(f"{self.folder}/{part.name} is damaged; {REBUILD}")

    def require_begun(self) -> None:
        """Raises unless this process sees the folder that `prepare` made ready."""
        record = self._record(JOB)
        if record is None or record["job"] != self.job:
            raise TokenmillError(f"{self.folder}/{JOB} is missing or belongs to another run")

    def is_present(self, part: Part) -> bool:
        return all(self.folder.size(name) == size for name, size in part.file_sizes(self.settings.dtype).items())

    def ledger_of(self, shards: list[Stored]) -> Json:
        """What one run read and wrote."""
        tallies = Counter(dict.fromkeys(LEDGER + (CHAT_TALLIES if self.settings.chat else ()), 0))
        for stored in shards:
            tallies.update(stored.tallies, tokens=sum(part.tokens for part in stored.parts))
        return dict(tallies) | sum((Ledger.parse(stored.ledger or {}) for stored in shards), Ledger()).to_json()

    def finish(self, shards: list[Stored], inputs: list[Input], base: Manifest | None = None) -> Store:
        parts = without_empty([part for stored in shards for part in stored.parts], self.folder, self.settings.dtype)
        ledger = self.ledger_of(shards)
        if base:  # A figure that the older store lacks would be too low, and so is left out.
            counts = {name: old for name, old in base.ledger.items() if isinstance(old, int) and name in ledger}
            read = Ledger.parse(base.ledger) + Ledger.parse(ledger)
            parts, ledger = (
                base.parts + parts,
                {name: old + ledger[name] for name, old in counts.items()} | read.to_json(),
            )
        self.publish(parts, ledger, inputs)
        self.tidy((store := Store(self.folder)).manifest)
        return store

    def publish(self, parts: list[Part], ledger: dict[str, int], inputs: list[Input]) -> None:
        """Writes the manifest, which is the one step that makes a store appear or grow."""
        content = inputs_bytes(inputs)
        self.folder.write(name := inputs_name(digest(content)), content)
        self.folder.write(MANIFEST, Manifest(self.settings, ledger, parts, digest(content)).to_bytes())
        self.folder.remove([other for other in self.folder.sizes() if INPUTS_FILE.fullmatch(other) and other != name])

    def tidy(self, manifest: Manifest) -> None:
        """Removes what only unfinished work needs. The job's record goes last, as the sign that there is any."""
        self._remove_partial_files()
        self.folder.remove(self._receipts())
        listed = {name for part in manifest.parts for name in part.file_sizes(manifest.settings.dtype)}
        listed.add(inputs_name(manifest.inputs_xxh3 or ""))
        self.folder.remove(filter(_is_store_file, self.folder.sizes().keys() - listed))
        self.folder.remove([JOB])

    def discard(self, base: Manifest | None) -> None:
        """Removes what this run wrote, so that a run with other options needs no `--overwrite`."""
        if not base:
            self.folder.remove(f"{TOKENIZER}/{name}" for name in self.settings.tokenizer)
        self.tidy(base or Manifest(self.settings, {}, [], None))

    def tidy_after_kill(self) -> None:
        """For a finished store. Where there are no locks, the work of another job may be an append that still runs."""
        if self.folder.size(JOB) is None:
            return
        with self.locked():
            record = self._record(JOB)
            if isinstance(self.folder, LocalFolder) or (record and record["corpus"] == self.settings.corpus):
                self.tidy(Store(self.folder).manifest)

    def _is_resumable(self, earlier: Json | None) -> bool:
        return earlier is not None and earlier["job"] == self.job and self.settings.corpus is not None

    def _clear(self, earlier: Json | None, tokenizer: dict[str, bytes], overwrite: bool) -> None:
        """Deletes an older store, and nothing else."""
        names = [name for name in self.folder.sizes() if not name.startswith(".")]
        if not holds_store(self.folder):
            self._require_room(names, tokenizer, overwrite)
            return
        if earlier is not None and MANIFEST not in names and self._receipts():
            self._give_up(earlier, overwrite)
        older = earlier or self._record(MANIFEST)
        older_settings = settings_in(older) if older else self.settings
        # Should this be cut short, the record still marks the files as ours, and matches no job.
        self._write_job(replace(older_settings, corpus=None), "")
        self.folder.remove([MANIFEST, *self._receipts()])
        self.folder.remove(filter(_is_store_file, names))
        self.folder.remove(f"{TOKENIZER}/{name}" for name in older_settings.tokenizer if is_plain_name(name))
        self.folder.remove(name for name in self.folder.sizes(CACHE) if name.endswith(CACHE_SUFFIXES))

    def _give_up(self, earlier: Json, overwrite: bool) -> None:
        settings = settings_in(earlier)
        if settings.corpus is None:
            progress.note("starting again: the unfinished run had no fingerprint= to show that its corpus is this one")
        elif not overwrite:
            difference = "begun by another version of tokenmill"
            try:
                require_same_job(settings, self.settings)
            except Differs as found:
                difference = found.difference
            raise TokenmillError(f"{self.folder} holds an unfinished token store {difference}; {REPLACE}")

    def _require_room(self, names: list[str], tokenizer: dict[str, bytes], overwrite: bool) -> None:
        taken = [name for name in names if name == MANIFEST or _is_store_file(name)]
        taken += [name for name in (JOB, *(f"{TOKENIZER}/{name}" for name in tokenizer)) if self.folder.size(name)]
        if taken:
            raise TokenmillError(
                f"{self.folder}/{taken[0]} is in the way, and nothing shows that tokenmill wrote it; "
                "move it, or choose another folder"
            )
        if (others := sorted(set(names) - {UNFINISHED})) and not overwrite:
            raise TokenmillError(
                f"{self.folder} holds other files, such as {others[0]}; "
                "choose an empty folder, or use --overwrite to write beside them"
            )

    def _resume(self, shards: int, verify: bool) -> list[Stored]:
        self._remove_partial_files()
        receipts, sizes = self.folder.sizes(UNFINISHED), self.folder.sizes()
        with progress.phase("checking what an earlier run stored", unit="tokens") as phase:

            def is_sound(part: Part) -> bool:
                present = part.file_sizes(self.settings.dtype).items() <= sizes.items()
                if present and (not verify or self._is_intact(part, phase)):
                    return True
                progress.note(f"{self.folder}/{part.name} was damaged since it was written, and is made again")
                return False

            return [
                stored_of(self.folder, self.job, shard, is_sound) if receipt_name(shard, 0) in receipts else Stored()
                for shard in range(shards)
            ]

    def _is_intact(self, part: Part, phase: progress.Phase) -> bool:
        try:
            for name, size in part.file_sizes(self.settings.dtype).items():
                checksum = xxhash.xxh3_64()
                for start in range(0, size, BATCH_BYTES):
                    checksum.update(content := self.folder.read(name, start, min(start + BATCH_BYTES, size)))
                    phase.advance(len(content) * part.tokens // size if name.endswith(".bin") else 0)
                if checksum.hexdigest() != part.checksums[name]:
                    return False
            return True
        except (TokenmillError, FileNotFoundError):
            return False

    def _write_job(self, settings: StoreSettings, job: str) -> None:
        self.folder.write(JOB, seal({"job": job, **settings.to_json()}))

    def _record(self, name: str) -> Json | None:
        try:
            return unseal(self.folder.read(name), f"{self.folder}/{name}")
        except FileNotFoundError:
            return None

    def _receipts(self) -> list[str]:
        names = self.folder.sizes(UNFINISHED)
        return [name for name in names if PART_FILE.fullmatch(name.partition("/")[2].replace(".json", ".bin"))]

    def _remove_partial_files(self) -> None:
        for subfolder in ("", TOKENIZER, UNFINISHED):
            names = self.folder.sizes(subfolder)
            hidden = (name for name in names if name.rpartition("/")[2].startswith("."))
            self.folder.remove(name for name in hidden if name.endswith(PARTIAL_SUFFIX))


def _is_store_file(name: str) -> bool:
    """Whether it is one of the files that the manifest lists."""
    return bool(PART_FILE.fullmatch(name) or INPUTS_FILE.fullmatch(name))
