"""An output folder while a store is built in it: clear it or go on with it, and at the end write the manifest."""

import zlib
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import orjson

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.execution.threads import ordered_map
from tokenmill.files.folders import Folder, LocalFolder
from tokenmill.files.local import PARTIAL_SUFFIX, cache_folder, exclusively
from tokenmill.store.checksums import CheckedFile
from tokenmill.store.columns import COLUMNS, IDS, KEPT
from tokenmill.store.inputs import Input, inputs_bytes, parse_inputs
from tokenmill.store.manifest import (
    CACHE,
    CHECKSUMS,
    INDEX,
    INPUTS_FILE,
    JOB,
    JOB_INPUTS,
    LOCK,
    MANIFEST,
    PART_FILE,
    TOKENIZER,
    UNFINISHED,
    VERSION,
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
from tokenmill.store.writer import Checkpoint, checkpoint_name, read_checkpoint, widen_kept
from tokenmill.types import Json

REPLACE = "use --overwrite to replace it, or choose another folder"

_SUFFIXES = {INDEX, CHECKSUMS, *(column.suffix for column in COLUMNS.values())}


@dataclass(frozen=True)
class OutputFolder:
    """Where a store with these settings is to stand."""

    folder: Folder
    settings: StoreSettings
    overwrite: bool = False
    layout: str = ""  # Covers whatever else decides the bytes of a part: how this release cuts this corpus.
    first_shard: int = 0  # Past those of the store that is appended to.
    begun_as: str | None = None  # The corpus's fingerprint when the job began, which was before any move.

    @property
    def job(self) -> str:
        return digest(orjson.dumps([self._job_settings.to_json(), self.layout]))

    @property
    def _job_settings(self) -> StoreSettings:
        return replace(self.settings, corpus=self.begun_as or self.settings.corpus)

    def locked(self) -> AbstractContextManager[None]:
        """Object stores have no locks. Machines that race to build one store there write the same bytes."""
        if isinstance(self.folder, LocalFolder):
            return exclusively(self.folder.path / LOCK, self.folder)
        return exclusively(cache_folder() / "locks" / digest(str(self.folder).encode()), self.folder)

    def find_unfinished(self) -> tuple[str, list[Input]] | None:
        """The fingerprint and the inputs of a job that was stopped here, if it can be recognised."""
        with suppress(OSError, EOFError, zlib.error):  # The list is damaged if gzip says so.
            if (record := self._record(JOB)) and record["corpus"] and "made_by" not in record:
                return record["corpus"], parse_inputs(self.folder.read(JOB_INPUTS))
        return None

    def prepare(self, tokenizer: dict[str, bytes], inputs: list[Input], difference: Differs | None = None) -> None:
        """Makes ready to write, under the lock. `difference` says why the corpus is not that of an unfinished job."""
        earlier = self._record(JOB)
        if not self._is_resumable(earlier) or self.folder.size(MANIFEST) is not None:
            self._clear(earlier, tokenizer, difference)
            self._begin(inputs)
        for name, content in tokenizer.items():
            self.folder.write(f"{TOKENIZER}/{name}", content)

    def prepare_append(self, base: Manifest, inputs: list[Input]) -> None:
        """As `prepare`, for parts that are to follow those of `base`. Nothing of that store is touched."""
        if not self._is_resumable(self._record(JOB)):
            self.tidy(base)
            self._begin(inputs)

    def resume(self, shards: int, verify: bool = True) -> list[Checkpoint]:
        """What an earlier run stored of each shard."""
        self._remove_partial_files()
        names, sizes = self.folder.sizes(UNFINISHED), self.folder.sizes()
        with progress.phase("checking what an earlier run stored") as phase:

            def is_sound(part: Part) -> bool:
                present = all(sizes.get(name) == file.size for name, file in part.own_files.items())
                if present and (not verify or self._is_intact(part, phase)):
                    return True
                progress.note(f"{self.folder}/{part.name} was damaged since it was written, and is made again")
                return False

            return [
                read_checkpoint(self.folder, self.job, at, is_sound)
                if checkpoint_name(at, 0) in names
                else Checkpoint()
                for at in range(shards)
            ]

    def require_begun(self) -> None:
        """Raises unless this process sees the folder that `prepare` made ready."""
        record = self._record(JOB)
        if record is None or record["job"] != self.job:
            raise TokenmillError(f"{self.folder}/{JOB} is missing or belongs to another run")

    def require_room(self, tokenizer: dict[str, bytes]) -> None:
        """Raises if a folder that holds no store has files in the way, or files that the user may have overlooked."""
        names = [name for name in self.folder.sizes() if not name.startswith(".")]
        if saved := next((kind for kind in ("view", "mix") if f"{kind}.json" in names), None):
            raise TokenmillError(f"{self.folder} is a saved {saved}, and cannot be a store too; choose another folder")
        taken = [name for name in names if name == MANIFEST or _is_store_file(name)]
        taken += [name for name in (JOB, *(f"{TOKENIZER}/{name}" for name in tokenizer)) if self.folder.size(name)]
        if taken:
            raise TokenmillError(
                f"{self.folder}/{taken[0]} is in the way, and nothing shows that tokenmill wrote it; "
                "move it, or choose another folder"
            )
        if (others := sorted(set(names) - {UNFINISHED})) and not self.overwrite:
            raise TokenmillError(
                f"{self.folder} holds other files, such as {others[0]}; "
                "choose an empty folder, or use --overwrite to write beside them"
            )

    def is_present(self, part: Part) -> bool:
        return all(self.folder.size(name) == file.size for name, file in part.own_files.items())

    def finish(
        self, shards: list[Checkpoint], statistics: Json, inputs: list[Input], base: Manifest | None, threads: int = 1
    ) -> Store:
        """Publishes the parts of `shards`, after those of `base`."""
        parts, columns = list(base.parts if base else ()), {}
        rows = sum(each.rows for each in inputs) - sum(shard.rows for shard in shards) if base else 0
        if schemas := [text for text in (schema_in(base), *(shard.schema for shard in shards)) if text]:
            columns[KEPT] = self._unify_kept(shards, schemas, threads)
        for shard in shards:
            parts += [replace(part, first_row=rows + part.first_row) for part in shard.parts]
            rows += shard.rows
        for name, column in COLUMNS.items():
            if name == IDS or any(column.suffix in part.files for part in parts):
                dtype = column.dtype or (self.settings.dtype if name == IDS else None)
                columns[name] = {"suffix": column.suffix, "per": column.per, "dtype": dtype} | columns.pop(name, {})
        self.publish(Manifest(self.settings, statistics, parts, None, columns), inputs)
        self.tidy((store := Store(self.folder)).manifest)
        return store

    def publish(self, manifest: Manifest, inputs: list[Input]) -> None:
        """Writes the manifest, which is the one step that makes a store appear or grow."""
        content = inputs_bytes(inputs, self.folder)
        self.folder.write(name := inputs_name(digest(content)), content)
        self.folder.write(MANIFEST, replace(manifest, inputs_xxh3=digest(content)).to_bytes())
        self.folder.remove([other for other in self.folder.sizes() if INPUTS_FILE.fullmatch(other) and other != name])

    def tidy(self, manifest: Manifest) -> None:
        """Removes what only unfinished work needs. The job's record goes last, as the sign that there is any."""
        self._remove_partial_files()
        self.folder.remove(self._list_checkpoints())
        listed = {name for part in manifest.parts for name in part.own_files}
        listed.add(inputs_name(manifest.inputs_xxh3 or ""))
        self.folder.remove(filter(_is_store_file, self.folder.sizes().keys() - listed))
        self.folder.remove([JOB_INPUTS, JOB])

    def discard(self, base: Manifest | None) -> None:
        """Removes what this run wrote, so that a run with other options needs no `--overwrite`."""
        if not base:
            self.folder.remove(f"{TOKENIZER}/{name}" for name in self.settings.tokenizer)
        self.tidy(base or Manifest(self.settings, {}, []))

    def tidy_after_kill(self) -> None:
        """For a finished store. Where there are no locks, the work of another job may be an append that still runs."""
        if self.folder.size(JOB) is None:
            return
        with self.locked():
            record = self._record(JOB)
            if isinstance(self.folder, LocalFolder) or (record and record["corpus"] == self.settings.corpus):
                self.tidy(Store(self.folder).manifest)

    def _unify_kept(self, shards: list[Checkpoint], schemas: list[str], threads: int) -> Json:
        """Gives all new parts the same types, and says what those are. Raises if the types of two shards clash."""
        from tokenmill.store.kept import decode_schema, encode_schema, identify_schema
        from tokenmill.text.columns import unify_schemas

        schema = reduce(unify_schemas, map(decode_schema, dict.fromkeys(schemas)))
        as_wanted = (None, identify_schema(schema))
        places = [(at, number) for at, shard in enumerate(shards) for number in range(len(shard.parts))]
        narrow = [(at, number) for at, number in places if shards[at].parts[number].schema not in as_wanted]

        def widen(place: tuple[int, int]) -> None:
            parts, number = shards[place[0]].parts, place[1]
            parts[number] = widen_kept(self.folder, parts[number], checkpoint_name(*place), schema)

        with progress.phase("giving kept columns one type", len(narrow), "parts") as phase:
            for _ in ordered_map(widen, narrow, max(min(threads, len(narrow)), 1)):
                phase.advance(1)
        return {"types": {field.name: str(field.type) for field in schema}, "schema": encode_schema(schema)}

    def _is_resumable(self, earlier: Json | None) -> bool:
        """`--overwrite` encodes everything again, but does go on with a run that was itself doing that."""
        is_same = earlier is not None and earlier["job"] == self.job and self.settings.corpus is not None
        return is_same and (not self.overwrite or bool(earlier and earlier["overwrite"]))

    def _clear(self, earlier: Json | None, tokenizer: dict[str, bytes], difference: Differs | None) -> None:
        """Deletes an older store, and nothing else."""
        if not holds_store(self.folder):
            self.require_room(tokenizer)
            return
        names = self.folder.sizes()
        if earlier is not None and MANIFEST not in names and self._list_checkpoints():
            self._give_up(settings_in(earlier), difference)
        older = earlier or self._record(MANIFEST)
        older_settings = settings_in(older) if older else self.settings
        # Should this be cut short, the record still marks the files as ours, and matches no job.
        self._write_job(replace(older_settings, corpus=None), "")
        self.folder.remove([MANIFEST, *self._list_checkpoints()])
        self.folder.remove(filter(_is_store_file, names))
        self.folder.remove(f"{TOKENIZER}/{name}" for name in older_settings.tokenizer if is_plain_name(name))
        self.folder.remove(name for name, size in self.folder.sizes(CACHE).items() if size is not None)

    def _give_up(self, earlier: StoreSettings, difference: Differs | None) -> None:
        if earlier.made_by:
            return
        if earlier.corpus is None:
            progress.note("starting again: the unfinished run had no fingerprint= to show that its corpus is this one")
        elif not self.overwrite:
            try:
                require_same_job(earlier, self._job_settings, difference)
                raise Differs("begun by another version of tokenmill")
            except Differs as found:
                raise found.as_error(f"{self.folder} holds an unfinished token store", REPLACE) from None

    def _is_intact(self, part: Part, phase: progress.Phase) -> bool:
        try:
            for name, file in part.own_files.items():
                for content in CheckedFile(self.folder, name, file, "").stream():
                    phase.advance(len(content))
        except TokenmillError:
            return False
        return True

    def _begin(self, inputs: list[Input]) -> None:
        self._write_job(self._job_settings, self.job)
        self.folder.write(JOB_INPUTS, inputs_bytes(inputs, self.folder))

    def _write_job(self, settings: StoreSettings, job: str) -> None:
        self.folder.remove([JOB_INPUTS] if self.folder.size(JOB_INPUTS) is not None else [])
        self.folder.write(
            JOB, seal({"version": VERSION, "job": job, "overwrite": self.overwrite, **settings.to_json()})
        )

    def _record(self, name: str) -> Json | None:
        try:
            return unseal(self.folder.read(name), f"{self.folder}/{name}")
        except FileNotFoundError:
            return None

    def _list_checkpoints(self) -> list[str]:
        names = self.folder.sizes(UNFINISHED)
        return [name for name in names if name.endswith(".json") and PART_FILE.fullmatch(name.partition("/")[2])]

    def _remove_partial_files(self) -> None:
        for subfolder in ("", TOKENIZER, UNFINISHED):
            names = self.folder.sizes(subfolder)
            hidden = (name for name in names if name.rpartition("/")[2].startswith("."))
            self.folder.remove(name for name in hidden if name.endswith(PARTIAL_SUFFIX))


def schema_in(manifest: Manifest | None) -> Any:
    """The types of its kept columns, as `encode_schema` gave them; or None."""
    return manifest and manifest.columns.get(KEPT, {}).get("schema")


def _is_store_file(name: str) -> bool:
    """Whether it is one of the files that the manifest lists."""
    return bool(((found := PART_FILE.fullmatch(name)) and found["suffix"] in _SUFFIXES) or INPUTS_FILE.fullmatch(name))
