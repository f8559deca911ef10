"""A corpus as the list of inputs that a store records, from which a run may take only some."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import numpy as np

from tokenmill import progress
from tokenmill.corpus.content import format_of
from tokenmill.corpus.corpus import Corpus, fingerprint_in, require_passed, shards_by_source, sources_of
from tokenmill.corpus.files import FORMATS, File
from tokenmill.corpus.sources import Files, Source
from tokenmill.execution.resources import Resources
from tokenmill.store.inputs import Input
from tokenmill.store.manifest import digest
from tokenmill.store.writer import Checkpoint
from tokenmill.text.batch import Shard
from tokenmill.text.statistics import Statistics
from tokenmill.types import Json


class Sources:
    """Each file is an input, and so is each other source. `name` is the user's `fingerprint`."""

    def __init__(self, sources: list[Source], identities: list[object], name: str | None) -> None:
        self.each, self._identities, self._name = sources, identities, name

    @classmethod
    def of(cls, corpus: Corpus, name: str | None) -> "Sources":
        sources = sources_of(corpus)
        with progress.phase("identifying the corpus"):
            return cls(sources, [source.identity() for source in sources], name)

    @cached_property
    def fingerprint(self) -> str | None:
        return fingerprint_in(self.each, self._identities, self._name)

    @property
    def skips(self) -> bool:
        return all(source.options.skips for source in self.each)

    @property
    def are_files(self) -> list[bool]:
        """For each source."""
        return [isinstance(source, Files) for source in self.each]

    @cached_property
    def inputs(self) -> list[Input]:
        inputs: list[Input] = []
        for source, identity in zip(self.each, self._identities, strict=True):
            named = {"fingerprint": self._name} if self._name else {}
            options = json.dumps(source.options.chosen | named, sort_keys=True)
            if isinstance(source, Files):
                inputs += [
                    Input(None if file.is_pipe else file.name, file.size, _version(file) or self._name, options)
                    for file in source.files
                ]
            else:
                version = self._name if identity is None else digest(json.dumps(identity, sort_keys=True).encode())
                inputs.append(Input(None, None, version, options))
        return inputs

    def only(self, positions: Iterable[int]) -> "Sources":
        """The inputs at some positions."""
        sources: list[Source] = []
        identities = []
        for at, places in groupby((self._places[position] for position in positions), key=lambda place: place[0]):
            source, identity = self.each[at], self._identities[at]
            if isinstance(source, Files):
                source = replace(source, files=[source.files[number] for _, number in places])
                identity = source.identity()
            sources.append(source)
            identities.append(identity)
        return Sources(sources, identities, self._name)

    def shards(self, resources: Resources, *, check: bool) -> list[Sequence[Shard]]:
        """Those of each source. Appended ones get no `check`: they may lack a column, or a row that passes."""
        return shards_by_source(self.each, resources.shard_bytes, memory=resources.memory, check=check)

    def require_passed(self, statistics: Json) -> None:
        require_passed(self.each, Statistics.parse(statistics))

    def counted(self, shards: list[Sequence[Shard]], checkpoints: list[Checkpoint]) -> list[Input]:
        """The inputs with their numbers of documents and rows, once all `shards` are stored."""
        ends, documents, rows, each = [(0, 0)], 0, 0, iter(checkpoints)
        for is_files, some in zip(self.are_files, shards, strict=True):
            for _, shard in zip(some, each, strict=False):
                ends += [(documents + end[0], rows + end[1]) for end in shard.file_ends]
                documents, rows = documents + shard.documents, rows + shard.rows
            if not is_files:
                ends.append((documents, rows))
        counts = zip(self.inputs, np.diff(ends, axis=0).tolist(), strict=True)
        return [given._replace(documents=count[0], rows=count[1]) for given, count in counts]

    def is_read_differently(self, position: int) -> bool:
        """Whether a file may give other documents now than it gave stores 1 and 2. This looks at its first bytes."""
        at, number = self._places[position]
        source = self.each[at]
        if not isinstance(source, Files) or not source.files[number].seekable:
            return True
        found = format_of(source.files[number], source.options)
        is_changed = found in FORMATS and FORMATS[found].module in ("record_formats", "archive")
        return is_changed or (found == "text" and source.options.separator is not None)

    @cached_property
    def _places(self) -> list[tuple[int, int]]:
        """For each input, its source and its number there."""
        counts = (len(source.files) if isinstance(source, Files) else 1 for source in self.each)
        return [(at, number) for at, count in enumerate(counts) for number in range(count)]


def _version(file: File) -> str | None:
    """A URL's query may be secret, yet decide the content. So only a checksum of it is kept."""
    if file.version is None or file.name == file.path:
        return file.version
    return digest(json.dumps([file.path, file.version]).encode())
