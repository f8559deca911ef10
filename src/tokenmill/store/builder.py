"""An output folder from the first look to the manifest: reuse it, go on with it, clear it, or refuse it."""

from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace

import orjson

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import PARTIAL_SUFFIX, cache_folder
from tokenmill.storage.folders import Folder, LocalFolder
from tokenmill.storage.locks import exclusively
from tokenmill.store.manifest import (
    CACHE,
    JOB,
    LOCK,
    MANIFEST,
    PART_FILE,
    TOKENIZER,
    UNFINISHED,
    Manifest,
    Part,
    StoreSettings,
    digest,
    holds_store,
    is_plain_name,
    seal,
    settings_in,
    unseal,
)
from tokenmill.store.reader import Reader, stream_part
from tokenmill.store.writer import Stored, receipt_name, stored_of
from tokenmill.types import Json

CACHE_SUFFIXES = (".plan", ".arrow", ".lock", PARTIAL_SUFFIX)
_REPLACE = "use --overwrite to replace it, or choose another folder"


@dataclass(frozen=True)
class StoreBuilder:
    """Where a store with these settings is to stand."""

    folder: Folder
    settings: StoreSettings
    layout: str = ""  # Covers whatever else decides the bytes of a part: how this release cuts this corpus.

    @property
    def job(self) -> str:
        return digest(orjson.dumps([asdict(self.settings), self.layout]))

    def locked(self) -> AbstractContextManager[None]:
        """Object stores have no locks. Machines that race to build one store there write the same bytes."""
        if isinstance(self.folder, LocalFolder):
            return exclusively(self.folder.path / LOCK, self.folder)
        return exclusively(cache_folder() / "locks" / digest(str(self.folder).encode()), self.folder)

    def finished(self, overwrite: bool) -> Reader | None:
        """The store that stands here, if it is the one wanted. Raises if it is another that may not be replaced."""
        if self.folder.size(MANIFEST) is None:
            return None
        try:
            reader = Reader(self.folder)
            if difference := self._difference(reader.manifest.settings):
                raise TokenmillError(f"{self.folder} holds a token store {difference}; {_REPLACE}")
            reader.check_sizes()
            for name in self.settings.tokenizer:
                reader.tokenizer_file(name)
        except TokenmillError:
            if overwrite:
                return None
            raise
        if overwrite:
            with progress.phase("checking the store", reader.tokens, "tokens") as phase:
                if not all(self._is_intact(part, phase) for part in reader.manifest.parts):
                    return None
        return reader

    def prepare(self, shards: int, tokenizer: dict[str, bytes], overwrite: bool, verify: bool) -> list[Stored]:
        """Makes ready to write, and returns what an earlier run stored of each shard. Call it under the lock."""
        earlier = self._record(JOB)
        resumable = earlier is not None and earlier["job"] == self.job and self.settings.corpus is not None
        if not resumable or self.folder.size(MANIFEST) is not None:
            self._clear(earlier, tokenizer, overwrite)
            self._write_job(self.settings, self.job)
        for name, content in tokenizer.items():
            self.folder.write(f"{TOKENIZER}/{name}", content)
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

    def require_begun(self) -> None:
        """Raises unless this process sees the folder that `prepare` made ready."""
        record = self._record(JOB)
        if record is None or record["job"] != self.job:
            raise TokenmillError(f"{self.folder}/{JOB} is missing or belongs to another run")

    def is_present(self, part: Part) -> bool:
        return all(self.folder.size(name) == size for name, size in part.file_sizes(self.settings.dtype).items())

    def finish(self, shards: Iterable[Stored]) -> Reader:
        ledger = Counter(dict.fromkeys(["documents", "bytes", "empty", "skipped", "tokens", "special_spellings"], 0))
        parts: list[Part] = []
        for stored in shards:
            ledger.update(stored.ledger)
            ledger.update(tokens=sum(part.tokens for part in stored.parts), special_spellings=stored.special_spellings)
            parts += stored.parts
        self.folder.write(MANIFEST, Manifest(self.settings, dict(ledger), parts).to_bytes())
        self.tidy()
        return Reader(self.folder)

    def tidy(self) -> None:
        """Removes what only an unfinished store needs. The job's record goes last, as the sign that there is any."""
        self._remove_partial_files()
        self.folder.remove(self._receipts())
        self.folder.remove([JOB])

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
        self.folder.remove(filter(PART_FILE.fullmatch, names))
        self.folder.remove(f"{TOKENIZER}/{name}" for name in older_settings.tokenizer if is_plain_name(name))
        self.folder.remove(name for name in self.folder.sizes(CACHE) if name.endswith(CACHE_SUFFIXES))

    def _give_up(self, earlier: Json, overwrite: bool) -> None:
        settings = settings_in(earlier)
        if settings.corpus is None:
            progress.note("starting again: the unfinished run had no fingerprint= to show that its corpus is this one")
        elif not overwrite:
            difference = self._difference(settings) or "begun by another version of tokenmill"
            raise TokenmillError(f"{self.folder} holds an unfinished token store {difference}; {_REPLACE}")

    def _require_room(self, names: list[str], tokenizer: dict[str, bytes], overwrite: bool) -> None:
        taken = [name for name in names if name == MANIFEST or PART_FILE.fullmatch(name)]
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

    def _difference(self, found: StoreSettings) -> str | None:
        wanted = self.settings
        if found.tokenizer != wanted.tokenizer:
            return "made with another tokenizer"
        for option in ("bos", "eos", "parse_special"):
            if getattr(found, option) != getattr(wanted, option):
                return f"made with {option}={getattr(found, option)}, not {getattr(wanted, option)}"
        if wanted.corpus is None:
            return "that may or may not be of this corpus, which can be read only once (name it with fingerprint=)"
        if found.corpus is None:
            return "that may or may not be of this corpus, since it was made without a fingerprint="
        if found.corpus != wanted.corpus:
            return "made from another corpus (its files, reading options or fingerprint have changed)"
        return None

    def _is_intact(self, part: Part, phase: progress.Phase) -> bool:
        try:
            for ids in stream_part(self.folder, part, self.settings.dtype):
                phase.advance(len(ids))
            return digest(self.folder.read(f"{part.name}.idx")) == part.idx_xxh3
        except (TokenmillError, FileNotFoundError):
            return False

    def _write_job(self, settings: StoreSettings, job: str) -> None:
        self.folder.write(JOB, seal({"job": job, **asdict(settings)}))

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
