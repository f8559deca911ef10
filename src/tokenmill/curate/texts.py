"""The text of stored documents, from a table of each token's text, and outside text as a store would hold it.

A tokenizer may lower-case, normalize or lose characters. So what is looked for goes through the same tokenizer and the
same table first. The table follows the encoding steps, and so needs no decoder.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.curate.scan import IdBatch
from tokenmill.execution.resources import Resources
from tokenmill.files.cache_files import read_checked, try_write_checked
from tokenmill.files.local import cache_folder
from tokenmill.jit.intrinsics import BLOCK, copy16, copy64, copy_bytes, load8, rarely, unsigned
from tokenmill.jit.kernels import inline, kernel
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import ByteLevel, Split, flatten
from tokenmill.spec.token_texts import UNKNOWN, list_token_texts
from tokenmill.store.manifest import SPEC, TOKENIZER
from tokenmill.store.reader import Documents
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.text.batch import Batch
from tokenmill.text.strings import PADDING, Strings, is_continuation, offsets_of, padded, read_character
from tokenmill.types import Array, Bytes, Ids, Int64s

WINDOW_TOKENS = 1 << 19  # That are decoded at once. Their text stays in the processor's cache.
ENCODED_BYTES = 1 << 20  # Of outside text, at once.
LENGTH_BITS = 24

_CACHE_BYTES = 8 << 20  # Of the words of outside text.
_COPY = 16  # The bytes of one vector copy.
_SPACE = ord(" ")

Filter = Callable[[Ids, Int64s, Int64s], Array]  # From ranges of ids to a mask.


class Traits(NamedTuple):
    is_exact: bool  # Whether every text comes back as it was.
    adds_space: bool  # Whether a space is put before a text.
    drops_spaces: bool  # Whether the ids do not tell where words end, as in BPE with no mark for a space.


class Table(NamedTuple):
    text: Bytes
    rows: Int64s  # For each id and one more: where its text begins, above its length.
    adds_space: bool


class Texts:
    """Decodes the documents of one tokenizer. Special tokens are spelled, but for a document's BOS and EOS."""

    def __init__(self, documents: Documents, resources: Resources) -> None:
        self._store, self._resources, settings = documents.stores[0], resources, documents.settings
        path = cache_folder() / "token-texts" / f"{settings.tokenizer[SPEC]}-{settings.vocab_size}-v1"
        saved: memoryview | bytes | None = read_checked(path)
        if not saved:
            try_write_checked(path, saved := self._build_table())
        content = np.frombuffer(saved, np.uint8)
        start = len(Traits._fields) + settings.vocab_size + 1
        numbers = content[: 8 * start].view(np.int64)
        self.traits = Traits(*map(bool, numbers[: len(Traits._fields)]))
        self.table = Table(content[8 * start :], numbers[len(self.traits) :], self.traits.adds_space)
        every = [store.manifest.settings for store in documents.stores]  # Joined stores may differ in these.
        self._bos = sorted({tuple(each.bos) for each in every if each.bos}, key=len)
        self._eos = sorted({tuple(each.eos) for each in every if each.eos}, key=len)

    def windows(self, batch: IdBatch, overlap: int = 0, is_wanted: Filter | None = None) -> Iterator[tuple[int, Batch]]:
        """The batch's text in pieces, each with the index of its first document.

        A long document comes in fragments, of which each repeats the last `overlap` bytes of the one before. A
        document of which `is_wanted` is false has no text.
        """
        offsets, at = batch.offsets, 0
        while at < len(batch):
            start = offsets.item(at)
            stop = int(offsets.searchsorted(start + WINDOW_TOKENS, "right")) - 1
            if stop > at:
                ids, bounds = batch.read(start, offsets.item(stop)), offsets[at : stop + 1] - start
                begins, stops = self._strip_framing(ids, bounds[:-1], bounds[1:])
                stops = np.where(is_wanted(ids, begins, stops), stops, begins) if is_wanted else stops
                yield batch.first + at, Batch(self._join(ids, begins, stops))
            else:
                stop = at + 1
                end = offsets.item(stop)
                pieces = (
                    batch.read(to, min(to + WINDOW_TOKENS + overlap, end)) for to in range(start, end, WINDOW_TOKENS)
                )
                if not is_wanted or any(is_wanted(ids, np.array([0]), np.array([len(ids)])) for ids in pieces):
                    yield from ((batch.first + at, each) for each in self._fragments(batch, start, end, overlap))
            at = stop

    def as_stored(self, texts: Strings) -> tuple[Strings, Any]:
        """The texts as they come back from the store's tokenizer, and for each the characters that it lost."""
        if self.traits.is_exact:
            return texts, np.zeros(len(texts), np.int64)
        from tokenmill.encode.encoder import Encoder
        from tokenmill.tokenizer.preparing import prepare_tokenizer

        settings = self._store.manifest.settings
        parse_special = settings.chat is not None or settings.parse_special
        loaded = prepare_tokenizer(self._locate_tokenizer(), self._resources, parse_special)[0]
        spec, encoder = loaded.spec, Encoder(loaded.spec, parse_special=parse_special, cache_bytes=_CACHE_BYTES)
        loaded.save()
        cuts = np.unique([*texts.offsets.searchsorted(np.arange(0, texts.size, ENCODED_BYTES)), 0, len(texts)])
        parts, lost = [], [np.empty(0, np.int64)]
        for first, stop in pairwise(cuts.tolist()):
            encoded = encoder.encode(Batch(texts.slice(first, stop)))
            offsets = offsets_of(encoded.lengths)
            parts.append(self._join(encoded.ids, offsets[:-1], offsets[1:]))
            unknown = np.diff(offsets_of(np.isin(encoded.ids, spec.model.unknown_ids))[offsets])
            lost.append(unknown if encoded.dropped is None else unknown + encoded.dropped)
        return Strings.concatenate(parts), np.concatenate(lost)

    def _fragments(self, batch: IdBatch, start: int, stop: int, overlap: int) -> Iterator[Batch]:
        """Each ends with a whole character, though a token may not."""
        frame = min(max(map(len, self._bos + self._eos), default=0), stop - start)
        ends = np.concatenate([batch.read(start, start + frame), batch.read(stop - frame, stop)])
        begins, stops = self._strip_framing(ends, np.array([0]), np.array([len(ends)]))
        start, stop, held = start + begins.item(), stop - len(ends) + stops.item(), None
        for at in range(start, stop, WINDOW_TOKENS):
            ids, continues = batch.read(at, min(at + WINDOW_TOKENS, stop)), at + WINDOW_TOKENS < stop
            joined = self._join(ids, np.array([0]), np.array([len(ids)]), held)
            text, size = joined.text, joined.size
            leads = (lead for lead in reversed(range(max(size - 3, 0), size)) if text[lead] >= 0xC0)
            cut = next(leads, size) if continues else size
            held = text[max(cut - overlap, 0) : size]
            yield Batch(Strings(text, np.array([0, cut])), continued=at > start, continues=continues)

    def _strip_framing(self, ids: Ids, begins: Int64s, stops: Int64s) -> tuple[Int64s, Int64s]:
        """The longest BOS and EOS that each document has."""
        inner_begins, inner_stops = begins, stops
        for bos in self._bos if len(ids) else ():
            inner_begins = np.where(_lies_at(ids, begins, bos), np.minimum(begins + len(bos), stops), inner_begins)
        for eos in self._eos if len(ids) else ():
            inner_stops = np.where(_lies_at(ids, stops - len(eos), eos), stops - len(eos), inner_stops)
        return inner_begins, np.maximum(inner_stops, inner_begins)

    def _join(self, ids: Ids, begins: Int64s, stops: Int64s, held: Bytes | None = None) -> Strings:
        """The first text goes on from the `held` one."""
        table = self.table if held is None else self.table._replace(adds_space=False)
        offsets, spare, size = np.zeros(len(begins) + 1, np.int64), len(ids), 0 if held is None else len(held)
        while not _join_texts(
            table, ids, begins, stops, text := padded(size + _COPY * len(ids) + spare), size, offsets
        ):
            spare *= 4
        text[:size] = 0 if held is None else held
        return Strings(text, offsets)

    def _locate_tokenizer(self) -> Any:
        """Its folder, by which the cache knows it, unless that is remote."""
        if self._store.is_remote:
            return tokenizer_of(self._store)
        self._store.tokenizer_file(SPEC)  # Checks it.
        return f"{self._store.folder}/{TOKENIZER}"

    def _build_table(self) -> bytes:
        """The traits, the rows, and the padded text."""
        from tokenmill.tokenizer.preparing import load_within
        from tokenmill.tokenizer.tokenizer import get_spec

        spec = get_spec(load_within(self._locate_tokenizer(), self._resources)[0])
        texts = list_token_texts(spec, self._store.manifest.settings.vocab_size)
        steps = flatten(spec.pre_tokenizer)
        is_exact = spec.is_byte_level and not (spec.normalizer or spec.may_drop or spec.may_skip)
        is_exact &= not (spec.model.unk_token or any(spec.model.affixes))
        is_exact &= all(map(_keeps_text, steps)) and not any(at.lstrip or at.rstrip for at in spec.added_tokens)
        probe = b"a a" if is_exact else _probe_spaces(spec, texts)
        strings, traits = Strings.of(texts), Traits(is_exact, probe.startswith(b" "), b" " not in probe.strip())
        rows = strings.offsets[:-1] << LENGTH_BITS | strings.lengths
        return b"".join([np.array(traits, np.int64).data, rows.data, strings.text[: strings.size + PADDING].data])


def _keeps_text(step: object) -> bool:
    if isinstance(step, ByteLevel):
        return not step.add_prefix_space
    return isinstance(step, Split) and step.behavior != "Removed"


def _probe_spaces(spec: Spec, texts: list[bytes]) -> bytes:
    """What comes back of two words that the tokenizer knows."""
    words = (text.strip().decode(errors="replace") for text in texts)
    word = "a" if b"a" in texts or b" a" in texts else next(filter(str.isalpha, words), "a")
    return b"".join(
        texts[number] for number in spec.in_library().encode(f"{word} {word}", add_special_tokens=False).ids
    )


def _lies_at(ids: Ids, places: Int64s, wanted: tuple[int, ...]) -> Any:
    return (ids.take(places[:, None] + np.arange(len(wanted)), mode="clip") == wanted).all(axis=1)


@inline
def read_any_character(text: Bytes, position: int, stop: int) -> tuple[int, int]:
    """As `read_character`, for imported ids, whose text need not be UTF-8. A stray byte is `UNKNOWN`."""
    code, width = read_character(text, position)
    is_sound = position + width <= stop and not is_continuation(load8(text, position))
    for later in range(1, width):
        is_sound &= is_continuation(load8(text, position + later))
    return (code, width) if is_sound else (UNKNOWN, 1)


@inline
def look_up(table: Array, ids: Ids, at: int) -> int:
    """An id's entry. The last serves any id that the vocabulary lacks."""
    token: Any = np.int64(ids[unsigned(at)])
    entry: Any = np.int64(table[unsigned(min(token, len(table) - 1))])
    return entry  # type: ignore[no-any-return]


@inline
def _append(text: Bytes, size: int, spare: int, source: Bytes, row: int) -> tuple[int, int]:
    """Gives the new `size` and `spare`. Once that is negative, no more long tokens are written."""
    begin, length = row >> LENGTH_BITS, row & ((1 << LENGTH_BITS) - 1)
    copy16(text, size, source, begin)
    if rarely(length > _COPY):
        spare -= length - _COPY
        length *= spare >= 0
        for done in range(0, length, BLOCK):
            copy64(text, size + done, source, begin + done)
    return size + length, spare


@kernel
def _join_texts(table: Table, ids: Ids, begins: Int64s, stops: Int64s, text: Bytes, size: int, offsets: Int64s) -> bool:
    """Writes the text of each range of ids, after the first `size` bytes. False if the long tokens need more room.

    Four ids are looked up before any is copied, since a read may have to wait until all earlier writes have a place.
    """
    rows, spare = table.rows, len(text) - PADDING - size - _COPY * len(ids)
    for document in range(len(begins)):
        start, stop = begins[document], stops[document]
        rest = stop - (stop - start) % 4
        for at in range(start, rest, 4):
            first, second = look_up(rows, ids, at), look_up(rows, ids, at + 1)
            third, fourth = look_up(rows, ids, at + 2), look_up(rows, ids, at + 3)
            size, spare = _append(text, size, spare, table.text, first)
            size, spare = _append(text, size, spare, table.text, second)
            size, spare = _append(text, size, spare, table.text, third)
            size, spare = _append(text, size, spare, table.text, fourth)
        for at in range(rest, stop):
            size, spare = _append(text, size, spare, table.text, look_up(rows, ids, at))
        begin = offsets[document]
        if table.adds_space and size > begin and text[begin] == _SPACE:
            size -= 1
            copy_bytes(text, begin, text, begin + 1, size - begin)
        offsets[document + 1] = size
    return spare >= 0
