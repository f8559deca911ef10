"""Encodes one short text, such as a line, by replaying an `Encoder`'s kernel calls without the Python between them.

The calls are recorded for a buffer that one section fills. A shorter text ends that section earlier, and the zeros
after it lie outside any section, as an added token's text does. Kernels scan them, and no word comes of them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenmill.encode.encoder import Encoder
from tokenmill.jit import replay
from tokenmill.jit.forks import delaying_forks
from tokenmill.jit.kernels import uses
from tokenmill.pretokenize.added import fill_sections
from tokenmill.pretokenize.sections import Sections, Words
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded
from tokenmill.text.word_cache import DONE, translate_words
from tokenmill.types import Int32s

MAX_BYTES = 4096

_SMALL_BYTES = 192  # A replay scans all of its buffer, so lines get a smaller one.
_MAX_GROWTH = 16  # Of the buffer, for what normalizers might add.
_ID_BYTES = 4

# The buffer for the text, the replay, the buffer of the ids, the cache's table in the recording, and what must live.
_Player = tuple[memoryview, Callable[[int], int], Int32s, Any, Any]


@uses(replay.Recording, fill_sections, Encoder)
class LineEncoder:
    """Thread-safe. `encoder` must give ids of 32 bits, with no prefix or suffix."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._cache, self._drops = encoder, encoder.cache, encoder.drops
        self._is_replayable = all(map(replay.is_replayable, encoder.pipeline.steps))
        self._idle: tuple[list[_Player], ...] = ([], [])  # Small and large. A call takes one out, and needs no lock.

    def encode(self, text: bytes) -> Int32s | None:
        """The ids of valid UTF-8. None if it is too long, or needs Python: to normalize a character, say."""
        if (size := len(text)) > MAX_BYTES:
            return None
        idle = self._idle[size > _SMALL_BYTES]
        try:
            player = idle.pop()
        except IndexError:
            if not (recorded := self._record(MAX_BYTES if size > _SMALL_BYTES else _SMALL_BYTES)):
                return None
            player = recorded
        buffer, play, found, table, _ = player
        buffer[:size] = text
        size = play(size)
        ids = None if size == replay.STOPPED else found[: size // _ID_BYTES].copy()
        if ids is None and table.is_full:
            with delaying_forks():
                self._cache.replace_table(table)
        if table is self._cache.table:  # An old table gives the right ids too, but takes no new words.
            idle.append(player)
        if self._drops and self._drops.has_marked and ids is not None:
            return self._drops.remove_markers(ids, np.array([len(ids)]))[0]
        return ids

    @delaying_forks()
    def _record(self, capacity: int) -> _Player | None:
        if not self._is_replayable:
            return None
        sections = Sections.of(batch := Batch(Strings(padded(capacity), np.array([0, capacity]))))
        recording, table, (scratch, translator) = replay.Recording(), self._cache.table, self._cache.new_scratch()
        with recording.running():
            replay.clear_past(sections.text, sections.ends)
            words = Words.whole(sections)
            for step in self.encoder.pipeline.steps:
                if (words := step(words)).sections.size > _MAX_GROWTH * capacity:
                    self._is_replayable = False
                    return None
            separators, _ = self.encoder.write_separator_ids(words.sections, batch)
            count = len(words.sections.begins)
            ids, offsets = padded(_ID_BYTES * (words.sections.size + count)), np.zeros(count + 1, np.int64)
            translate_words(table, scratch, words.layout, separators.text, separators.offsets, ids, offsets, False)
            replay.expect(DONE)
        return sections.text.data, recording.bind(sections.ends, offsets[-1:]), ids.view(np.int32), table, translator
