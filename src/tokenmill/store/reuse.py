"""Whether a finished store is the one that a job would write, or the start of it; and if not, what differs."""

import json
import os
from collections import defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from tokenmill.encode.encoder import Encoded, Encoding
from tokenmill.execution.resources import Resources
from tokenmill.execution.threads import ordered_map
from tokenmill.store.inputs import UNLISTED, Input
from tokenmill.store.manifest import MANIFEST, SPEC, StoreSettings
from tokenmill.store.reader import Reader
from tokenmill.store.sources import Sources
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import DECIDING_FIELDS, differing_field
from tokenmill.text.batch import Chunk

SEARCHED_INPUTS = 1 << 21  # In all tries together, to find the files of a store that does not list them.

_ANOTHER = "made from another corpus"


class Differs(Exception):
    """Completes the sentence "This is a token store ...", and may offer a way out besides replacing it."""

    def __init__(self, difference: str, remedy: str = "") -> None:
        self.difference, self.remedy = difference, remedy


class Match(NamedTuple):
    """How the inputs of a corpus, by their positions, relate to those of a store."""

    kept: list[Input]  # The store's, in its order, with the versions that they have now.
    positions: list[int]  # Of those.
    touched: list[tuple[int, range]]  # Inputs to encode again and compare, with their documents in the store.
    new: list[int]


def require_same_options(found: StoreSettings, wanted: StoreSettings) -> None:
    if (found.chat is None) != (wanted.chat is None):
        raise Differs(f"made {'with' if found.chat else 'without'} --chat")
    if (old := found.chat) and (new := wanted.chat):
        if old.loss != new.loss:
            raise Differs(f"made with --loss {old.loss}, not {new.loss}")
        if old.templates != new.templates:
            raise Differs("made with another chat template")
        if old.date != new.date:
            raise Differs(f"whose date is {old.date}")
        before, after = old.tokens | (old.arguments or {}), new.tokens | (new.arguments or {})
        if found.is_outdated:  # It may not list the EOS, which is now added to some turns. Its ids will be compared.
            before = new.tokens | before
        if before != after:
            name = min(name for name in before | after if before.get(name, ...) != after.get(name, ...))
            raise Differs(f"whose chat template got {f'{name}={before[name]!r}' if name in before else f'no {name}'}")
    for option in ("bos", "eos", "parse_special", "vocab_size"):
        if getattr(found, option) != getattr(wanted, option):
            raise Differs(f"made with {option}={getattr(found, option)}, not {getattr(wanted, option)}")


def require_same_job(found: StoreSettings, wanted: StoreSettings) -> None:
    """For a store of which only the settings are known."""
    for name in sorted(found.tokenizer | wanted.tokenizer):
        if found.tokenizer.get(name) != wanted.tokenizer.get(name):
            raise Differs(f"made with another tokenizer (its {name} differs)")
    require_same_options(found, wanted)
    if found.is_outdated:
        raise Differs("begun by a release that renders conversations otherwise")
    if found.corpus != wanted.corpus or wanted.corpus is None:
        raise _another_corpus(found.corpus, wanted.corpus)


def harmless_difference(store: Store, files: dict[str, bytes]) -> str | None:
    """Where the files of a tokenizer differ from the store's. Raises if that could change an id."""
    held = {name: store.tokenizer_file(name) for name in store.manifest.settings.tokenizer}
    if held[SPEC] != files[SPEC] and (field := differing_field(held[SPEC], files[SPEC], DECIDING_FIELDS)):
        raise Differs(f"made with another tokenizer ({field} differs in {SPEC})")
    for name in sorted(held | files):
        if held.get(name) != files.get(name):
            with suppress(ValueError, TypeError, AttributeError):  # Not every file is a JSON object.
                if field := differing_field(held.get(name, b"{}"), files.get(name, b"{}")):
                    return f"{field} in {name}"
            return name
    return None


def match(store: Store, sources: Sources, append: bool) -> Match:
    """Raises unless the corpus has all of the store's inputs and, unless it is to `append`, no others."""
    found, given = store.manifest.settings.corpus, sources.inputs
    held = store.inputs()
    if held is None and append:
        held = _recognised(store, sources)
    if held is None or any(each.version is None and each.options != UNLISTED for each in held):
        raise _another_corpus(found, sources.fingerprint, [given[at] for at in _younger(store, given)[:1]])
    is_counted = all(each.options != UNLISTED for each in held)
    waiting: dict[tuple[str | None, str | None], deque[int]] = defaultdict(deque)
    for position, each in enumerate(given):
        waiting[_key(each)].append(position)
    result, first = Match([], [], [], []), 0
    for old in held:
        if old.options != UNLISTED:
            if not waiting[_key(old)]:
                raise _missing(old, found, sources.fingerprint, append)
            result.positions.append(position := waiting[_key(old)].popleft())
            _require_alike(old, now := given[position], append)
            if now.version != old.version or store.manifest.settings.is_outdated:
                if not (is_counted or old.documents):  # There is no telling which documents to compare.
                    raise Differs(f"{_ANOTHER} ({_named(old)} was touched or changed)")
                result.touched.append((position, range(first, first + old.documents)))
                old = old._replace(version=now.version)
        result.kept.append(old)
        first += old.documents
    result.new.extend(sorted(position for positions in waiting.values() for position in positions))
    if not append and result.new:
        raise Differs(f"{_ANOTHER} ({_named(given[result.new[0]])} is new)", "use --append to add to it")
    if not append and result.positions != sorted(result.positions):
        raise Differs("that has these inputs in another order", "use --append to take it as it is")
    return result


def require_same_ids(
    reader: Reader, documents: range, source: Sources, encoder: Encoding, resources: Resources
) -> None:
    """Encodes a file that was touched, and raises unless that gives the store's `documents`.

    Only the ids can show that a file is unchanged: a checksum of each input would slow down every first run.
    """
    changed = Differs(f"{_ANOTHER} ({_named(source.inputs[0])} has changed)")
    if reader.settings.is_outdated:
        changed = Differs(f"from another release, with other ids or masks than {_named(source.inputs[0])} now gives")
    numbers, position, left = iter(documents), 0, -1  # `left` is what a document has yet to show; -1 between them.
    with closing(_encoded(source, encoder, resources)) as batches:
        for encoded, continues in batches:
            for length in encoded.lengths.tolist():
                if left < 0:
                    if (number := next(numbers, None)) is None:
                        raise changed
                    start, left = reader.document(number)
                    position = start if number == documents.start else position
                if length > left or (length < left and not continues):
                    raise changed
                left = left - length if continues else -1
            spans = [(position, len(encoded.ids))]
            if not np.array_equal(reader.read(spans), encoded.ids):
                raise changed
            if encoded.mask is not None and not np.array_equal(reader.read(spans, masks=True), encoded.mask):
                raise changed
            position += len(encoded.ids)
    if next(numbers, None) is not None:
        raise changed


def _encoded(source: Sources, encoder: Encoding, resources: Resources) -> Generator[tuple[Encoded, bool]]:
    def encode(chunk: Chunk) -> tuple[Encoded, bool]:
        batch = chunk.parse()
        return encoder.encode(batch), batch.continues

    (shards,) = source.shards(resources.shard_bytes)
    chunks = (chunk for shard in shards for chunk in encoder.chunks(shard, resources.batch_bytes, resources.memory))
    return ordered_map(encode, chunks, resources.threads if (source.inputs[0].size or 0) > resources.batch_bytes else 1)


def _recognised(store: Store, sources: Sources) -> list[Input] | None:
    """The inputs of a store that has only their fingerprint. Which document came from which of them stays unknown."""
    for positions in _likely_subsets(store, sources.inputs):
        if store.manifest.settings.corpus and sources.only(positions).fingerprint == store.manifest.settings.corpus:
            unlisted = Input(None, None, None, UNLISTED, Reader(store).documents)
            return [unlisted, *(sources.inputs[position] for position in positions)]
    return None


def _likely_subsets(store: Store, inputs: list[Input]) -> Iterator[Sequence[int]]:
    """The files that are older than the store, and then ever fewer of the first inputs."""
    yield sorted(set(range(len(inputs))) - set(_younger(store, inputs)))
    for count in range(len(inputs), 0, -1)[: SEARCHED_INPUTS // len(inputs) + 1]:
        yield range(count)


def _younger(store: Store, inputs: list[Input]) -> list[int]:
    """The positions of the files that were modified after the store was written. Only local ones tell."""
    with suppress(OSError):
        written = os.path.getmtime(f"{store.folder}/{MANIFEST}")
        return [at for at, each in enumerate(inputs) if each.file and os.path.getmtime(each.file) > written]
    return []


def _key(each: Input) -> tuple[str | None, str | None]:
    """A file goes by its name, and anything else by its content."""
    return each.file, None if each.file else each.version


def _named(each: Input) -> str:
    return each.file or "a source that is not a file"


def _require_alike(old: Input, now: Input, append: bool) -> None:
    if old.options != now.options:
        before, after = json.loads(old.options), json.loads(now.options)
        if append and "on_error" not in before:  # Then it had no bad row, so a new file may need another `on_error`.
            after.pop("on_error", None)
        if option := next((name for name in sorted(before | after) if before.get(name) != after.get(name)), None):
            then = f"with {option}={before[option]!r}" if option in before else f"without {option}={after[option]!r}"
            remedy = "append with the options that it was read with" if append else ""
            raise Differs(f"{_ANOTHER} ({_named(old)} was read {then})", remedy)
    if old.size != now.size:
        raise Differs(f"{_ANOTHER} ({_named(old)} has changed)")


def _missing(old: Input, found: str | None, wanted: str | None, append: bool) -> Differs:
    if old.file is None and wanted is None:
        return _another_corpus(found, wanted)
    remedy = "give --append the old inputs as well as the new" if append else ""
    return Differs(f"{_ANOTHER} ({_named(old)} is {'missing' if old.file else 'changed or missing'})", remedy)


def _another_corpus(found: str | None, wanted: str | None, younger: Sequence[Input] = ()) -> Differs:
    if wanted is None:
        return Differs("that may or may not be of this corpus, which can be read only once (name it with fingerprint=)")
    if found is None:
        return Differs("that may or may not be of this corpus, since it was made without a fingerprint=")
    if younger:
        return Differs(f"{_ANOTHER} ({_named(younger[0])} was added, touched or changed since)")
    return Differs(f"{_ANOTHER} (its files, reading options or fingerprint have changed)")
