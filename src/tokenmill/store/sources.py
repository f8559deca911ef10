"""A corpus as the list of inputs that a store records, from which a run may take only some."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, pairwise

from tokenmill import progress
from tokenmill.corpus.corpus import Corpus, fingerprint_in, shards_by_source, sources_of
from tokenmill.corpus.files import File
from tokenmill.corpus.sources import Files, Source
from tokenmill.store.inputs import Input
from tokenmill.store.manifest import digest
from tokenmill.store.writer import Stored
from tokenmill.text.batch import Shard


class Sources:
    """Each file is an input, and so is each other source. `name` is the user's `fingerprint`."""

    def __init__(self, sources: list[Source], identities: list[object], name: str | None) -> None:
        self._sources, self._identities, self._name = sources, identities, name

    @classmethod
    def of(cls, corpus: Corpus, name: str | None) -> "Sources":
        sources = sources_of(corpus)
        with progress.phase("identifying the corpus"):
            return cls(sources, [source.identity() for source in sources], name)

    @cached_property
    def fingerprint(self) -> str | None:
        return fingerprint_in(self._sources, self._identities, self._name)

    @property
    def skips(self) -> bool:
        return all(source.options.skips for source in self._sources)

    @cached_property
    def inputs(self) -> list[Input]:
        inputs: list[Input] = []
        for source, identity in zip(self._sources, self._identities, strict=True):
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
            source, identity = self._sources[at], self._identities[at]
            if isinstance(source, Files):
                source = replace(source, files=[source.files[number] for _, number in places])
                identity = source.identity()
            sources.append(source)
            identities.append(identity)
        return Sources(sources, identities, self._name)

    def shards(self, shard_bytes: int) -> list[Sequence[Shard]]:
        """Those of each source."""
        return shards_by_source(self._sources, shard_bytes)

    def counted(self, shards: list[Sequence[Shard]], stored: list[Stored]) -> list[Input]:
        """The inputs with their numbers of documents, once all `shards` are `stored`."""
        ends, total, each = [0], 0, iter(stored)
        for source, some in zip(self._sources, shards, strict=True):
            for _, shard in zip(some, each, strict=False):
                ends += [total + end for end in shard.file_ends]
                total += sum(part.documents for part in shard.parts)
            if not isinstance(source, Files):
                ends.append(total)
        counts = (stop - start for start, stop in pairwise(ends))
        return [given._replace(documents=count) for given, count in zip(self.inputs, counts, strict=True)]

    @cached_property
    def _places(self) -> list[tuple[int, int]]:
        """For each input, its source and its number there."""
        counts = (len(source.files) if isinstance(source, Files) else 1 for source in self._sources)
        return [(at, number) for at, count in enumerate(counts) for number in range(count)]


def _version(file: File) -> str | None:
    """A URL's query may be secret, yet decide the content. So only a checksum of it is kept."""
    if file.version is None or file.name == file.path:
        return file.version
    return digest(json.dumps([file.path, file.version]).encode())
