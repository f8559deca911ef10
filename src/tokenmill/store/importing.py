"""Makes a store of other tools' Megatron `.bin`/`.idx` pairs. They stay where they are, and are only read."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import xxhash

from tokenmill import progress
from tokenmill.encode.framing import Framing
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.files.folders import Folder, LocalFolder, Location, file_at, folder_at
from tokenmill.files.local import cache_folder
from tokenmill.spec.spec import Spec
from tokenmill.store.checksums import write_checksums
from tokenmill.store.copy import is_same_folder, staging
from tokenmill.store.inputs import Input, relate
from tokenmill.store.manifest import (
    CHECKSUMS,
    INDEX,
    MANIFEST,
    PART_FILE,
    Part,
    PartFile,
    StoreSettings,
    digest,
    part_name,
)
from tokenmill.store.megatron import HEADER, MAGIC, TYPE_CODES
from tokenmill.store.output import OutputFolder
from tokenmill.store.store import Store
from tokenmill.store.writer import Checkpoint
from tokenmill.tokenizer.folder import RECORD
from tokenmill.tokenizer.tokenizer import Tokenizer, files_of, get_config, get_spec
from tokenmill.types import Array, Int64s

RUN = 1 << 18  # Entries of an index that are read at once.
STEP = 1 << 22  # Bytes of ids.


def import_megatron(
    prefixes: Sequence[Location], tokenizer: Any, out: Location | None = None, *, overwrite: bool = False
) -> Store:
    """Reads all ids once, to check them and to take their checksums. Without `out`, the store is kept in the cache."""
    pairs, loaded = list(map(_Pair, prefixes)), Tokenizer.load(tokenizer)
    spec, files = get_spec(loaded), {name: content for name, content in files_of(loaded).items() if name != RECORD}
    framing, checksums = Framing(spec, get_config(loaded)), {name: digest(files[name]) for name in sorted(files)}
    corpus = digest(json.dumps([checksums, *(pair.version for pair in pairs)]).encode())
    folder = LocalFolder(cache_folder() / "imports" / corpus) if out is None else folder_at(out)
    if own := next(
        (at for at in pairs if PART_FILE.fullmatch(f"{at.name}.bin") and is_same_folder(at.folder, folder)), None
    ):
        raise UsageError(f"{own.prefix} lies in {folder}, under a name that a store uses; choose another folder")
    settings = StoreSettings(corpus, checksums, [], [], False, framing.vocab_size, 0, made_by="import")
    output = OutputFolder(folder, settings, overwrite or out is None)
    with output.locked():
        if not overwrite and folder.size(MANIFEST) and (store := Store(folder)).manifest.settings.corpus == corpus:
            return store
        scan = _Scan(spec, framing.vocab_size)
        with staging(output, files) as stage, progress.phase("checking the ids", sum(at.size for at in pairs)) as phase:
            parts = [scan.read(pair, part_name(at, 0), stage, phase) for at, pair in enumerate(pairs)]
            if not any(part.tokens for part in parts):
                raise TokenmillError(f"{pairs[0].prefix} holds no tokens; give the prefix of a dataset that has some")
        bos, eos = scan.find_framing()
        if not eos:
            progress.note(
                f"the documents of {pairs[0].prefix} do not all end with one special token, so none is taken for EOS"
            )
        output = replace(output, settings=replace(settings, bos=bos, eos=eos, pad_id=framing.pad(eos)))
        shards, inputs = [], []
        for pair, part in zip(pairs, parts, strict=True):
            dtype = None if part.dtype == settings.dtype else part.dtype
            shards.append(Checkpoint([replace(part, relative=relate(folder, pair.prefix), dtype=dtype)]))
            inputs.append(Input(f"{pair.prefix}.bin", pair.size, None, "{}", part.documents, part.documents))
        documents, tokens = sum(part.documents for part in parts), sum(part.tokens for part in parts)
        return output.finish(shards, {"documents": documents, "empty": scan.empty, "tokens": tokens}, inputs, None)


class _Pair:
    """A `.bin` file and its `.idx`, whose header has been read."""

    def __init__(self, prefix: Location) -> None:
        self.folder, name = file_at(prefix)
        stem, suffix = os.path.splitext(name)
        is_file = suffix in (".bin", ".idx") and self.folder.size(f"{name}.idx") is None
        self.name = stem if is_file else name
        self.prefix = f"{self.folder}/{self.name}"
        names = f"{self.name}.bin", f"{self.name}.idx"
        size, index_size = map(self.folder.size, names)
        if size is None or index_size is None:
            raise TokenmillError(
                f"there is no {self.folder}/{names[size is not None]}; give the path of a .bin and an .idx file, "
                "without the suffix, such as data/web_text_document"
            )
        self.size, self.index_size = size, index_size
        self.version = [self.prefix, size, index_size, *map(self.folder.modified, names)]
        head = self.folder.read(names[1], 0, min(HEADER.size, index_size)).ljust(HEADER.size, b"\0")
        magic, version, code, self.sequences, self.bounds = HEADER.unpack(head)
        if (magic, version) != (MAGIC, 1):
            self.refuse("is not a Megatron index of the mmap kind, version 1")
        dtype = next((name for name, known in TYPE_CODES.items() if known == code), None)
        if dtype is None:
            self.refuse(f"has the type code {code}, which stands for no type of integer")
        self.dtype = np.dtype(dtype)
        expected = HEADER.size + 12 * self.sequences + 8 * self.bounds
        if self.sequences and index_size == expected + self.sequences:
            self.refuse("is of a multimodal dataset, whose sequences need not be text")
        if index_size != expected or not self.bounds:
            self.refuse(f"has {index_size:,} bytes, where its header calls for {expected:,}")

    def refuse(self, cause: str) -> NoReturn:
        raise TokenmillError(f"{self.prefix}.idx {cause}; give a pair that Megatron's IndexedDatasetBuilder finished")

    def read_index(self, section: int, first: int, count: int) -> Int64s:
        """Some of the sequences' lengths (section 0), their starts in bytes (1), or the documents' bounds (2)."""
        dtype = np.dtype("<i8" if section else "<i4")
        start = HEADER.size + (0, 4, 12)[section] * self.sequences + first * dtype.itemsize
        content = self.folder.read(f"{self.name}.idx", start, start + count * dtype.itemsize)
        return np.frombuffer(content, dtype).astype(np.int64)

    def check_sequences(self) -> None:
        end = 0
        for first in range(0, self.sequences, RUN):
            count = min(RUN, self.sequences - first)
            sizes = self.read_index(0, first, count) * self.dtype.itemsize
            if sizes.min() < 0 or not np.array_equal(sizes.cumsum() - sizes + end, self.read_index(1, first, count)):
                self.refuse("has sequences that do not lie end to end")
            end += int(sizes.sum())
        if end != self.size:
            self.refuse(f"describes {end:,} bytes of ids, but the .bin file has {self.size:,}")

    def read_ends(self) -> Iterator[Int64s]:
        """Runs of the documents' ends, in tokens. A document may have any number of sequences, such as sentences."""
        if (self.read_index(2, 0, 1).item(), self.read_index(2, self.bounds - 1, 1).item()) != (0, self.sequences):
            self.refuse("has sequences that belong to no document")
        for first in range(0, self.bounds - 1, RUN):
            bounds = self.read_index(2, first, min(RUN + 1, self.bounds - first))
            if np.diff(bounds).min() < 0 or bounds[-1] > self.sequences:
                self.refuse("has documents that are out of order")
            ends = np.full(len(bounds) - 1, self.size)
            for start in range(bounds.item(0), min(bounds.item(-1) + 1, self.sequences), RUN):
                starts = self.read_index(1, start, min(RUN, self.sequences - start))
                within = slice(*bounds[1:].searchsorted([start, start + len(starts)]))
                ends[within] = starts[bounds[1:][within] - start]
            yield ends // self.dtype.itemsize

    def stream(self, suffix: str, size: int) -> Iterator[bytes]:
        return (self.folder.read(f"{self.name}.{suffix}", at, min(at + STEP, size)) for at in range(0, size, STEP))


class _Scan:
    """The one pass over all ids. It refuses those that the tokenizer lacks, and sees how documents begin and end."""

    def __init__(self, spec: Spec, vocab_size: int) -> None:
        self._specials, self._is_known = set(spec.specials.values()), np.zeros(vocab_size, np.bool_)
        self._is_known[list(spec.ids.values())] = True
        self._firsts, self._lasts = np.zeros((2, vocab_size), np.bool_)  # Which ids begin, and end, a document.
        self.empty = 0

    def read(self, pair: _Pair, name: str, stage: Folder, phase: progress.Phase) -> Part:
        pair.check_sequences()
        index, pages = xxhash.xxh3_64(), xxhash.xxh3_64()
        for content in pair.stream(INDEX, pair.index_size):
            index.update(content)

        def write(content: Any) -> None:
            file.write(content)
            pages.update(content)

        with stage.create(f"{name}.{CHECKSUMS}") as file:
            files = {"bin": write_checksums(self._check(pair, phase), write)}
            files[CHECKSUMS] = PartFile(file.tell(), pages.hexdigest())
        files[INDEX] = PartFile(pair.index_size, index.hexdigest())
        tokens = pair.size // pair.dtype.itemsize
        return Part(name, pair.bounds - 1, tokens, files, prefix=pair.prefix, dtype=pair.dtype.name)

    def find_framing(self) -> tuple[list[int], list[int]]:
        """The special token that all documents begin with, and that which all end with; each if there is one."""
        bos, eos = (np.flatnonzero(seen).tolist() for seen in (self._firsts, self._lasts))
        return bos * (len(bos) == 1 and bos[0] in self._specials), eos * (len(eos) == 1 and eos[0] in self._specials)

    def _check(self, pair: _Pair, phase: progress.Phase) -> Iterator[Array]:
        """Yields the ids, in pieces that each lie within one run of documents."""
        start = documents = 0
        for ends in pair.read_ends():
            starts = np.append(start, ends[:-1])
            firsts, lasts = starts[ends > starts], ends[ends > starts] - 1
            self.empty += len(ends) - len(firsts)
            while start < ends[-1]:
                stop, width = min(start + STEP // pair.dtype.itemsize, ends.item(-1)), pair.dtype.itemsize
                ids = np.frombuffer(pair.folder.read(f"{pair.name}.bin", start * width, stop * width), pair.dtype)
                if (place := self._find_unknown(ids)) is not None:
                    document = documents + int(ends.searchsorted(start + place, "right"))
                    raise TokenmillError(
                        f"{pair.prefix}.bin has the id {ids[place]:,} in document {document:,}, which is not among the "
                        f"tokenizer's {int(self._is_known.sum()):,} ids; give the tokenizer that the file was made with"
                    )
                for seen, places in ((self._firsts, firsts), (self._lasts, lasts)):
                    seen[ids[places[slice(*places.searchsorted([start, stop]))] - start]] = True
                phase.advance(ids.nbytes)
                yield ids
                start = stop
            documents += len(ends)

    def _find_unknown(self, ids: Array) -> int | None:
        size = len(self._is_known)
        if int(ids.min()) < 0 or int(ids.max()) >= size:
            return int(((ids < 0) | (ids >= size)).argmax())
        if self._is_known.all() or (is_known := self._is_known[ids]).all():
            return None
        return int(is_known.argmin())
