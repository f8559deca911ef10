"""Encodes one short text, such as a line, by replaying an `Encoder`'s kernel calls without the Python between them.

The calls are recorded for a buffer that one section fills. A shorter text ends that section earlier, and the zeros
after it lie outside any section, as an added token's text does. Kernels scan them, and no word comes of them.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from tokenmill.encode.encoder import Encoder
from tokenmill.jit import replay
from tokenmill.jit.forks import delaying_forks
from tokenmill.jit.kernels import is_plain, uses
from tokenmill.pretokenize.added import fill_sections
from tokenmill.pretokenize.sections import Sections, Words
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings, padded
from tokenmill.text.word_cache import WordCache
from tokenmill.types import Int32s

MAX_BYTES = 4096

_CAPACITIES = (192, 768, MAX_BYTES)  # A replay scans all of its buffer, so it gets the least that will do.
_MAX_GROWTH = 32  # Of the buffer, for what normalizers might add.
_ID_BYTES = 4

# The buffer for the text, the replay, the buffer of the ids, and `WordCache.generation` before the recording.
_Player = tuple[memoryview, Callable[[int], int], Int32s, int]


@uses(replay.bind_replay, fill_sections, Encoder)
class LineEncoder:
    """Thread-safe. `encoder` must give ids of 32 bits, with no prefix or suffix."""

    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._drops = encoder, encoder.drops
        self._is_replayable = not is_plain() and all(map(replay.is_replayable, encoder.pipeline.steps))
        self._idle = [list[_Player]() for _ in _CAPACITIES]  # A call takes one out, so it needs no lock.

    def encode(self, text: bytes) -> Int32s | None:
        """The ids of valid UTF-8. None if it is too long, or needs Python: for a normalizer's new unit, say."""
        if (size := len(text)) > MAX_BYTES:
            return None
        idle = self._idle[kind := bisect_left(_CAPACITIES, size)]
        try:
            player = idle.pop()
        except IndexError:
            if not (recorded := self._record(_CAPACITIES[kind])):
                return None
            player = recorded
        buffer, play, found, generation = player
        buffer[:size] = text
        if (size := play(size)) == replay.STOPPED:
            if generation == WordCache.generation:
                idle.append(player)
            else:  # A player that is seldom needed would keep its old table in memory.
                for players in self._idle:
                    players.clear()
            return None
        ids = found[: size // _ID_BYTES].copy()
        idle.append(player)
        if self._drops and self._drops.has_marked:
            return self._drops.remove_markers(ids, np.array([len(ids)]))[0]
        return ids

    @delaying_forks()
    def _record(self, capacity: int) -> _Player | None:
        if not self._is_replayable:
            return None
        sections = Sections.of(batch := Batch(Strings(padded(capacity), np.array([0, capacity]))))
        generation = WordCache.generation
        with replay.recording(calls := replay.Calls()):
            replay.clear_past(sections.text, sections.ends)
            words = Words.whole(sections)
            for step in self.encoder.pipeline.steps:
                if (words := step(words)).sections.size > _MAX_GROWTH * capacity:
                    self._is_replayable = False
                    return None
            separators, _ = self.encoder.write_separator_ids(words.sections, batch)
            room = _ID_BYTES * (words.sections.size + len(words.sections.begins))
            ids = self.encoder.cache.record(words.layout, room, separators)
        play = replay.bind_replay(calls, sections.ends, ids.offsets[-1:])
        return sections.text.data, play, ids.text.view(np.int32), generation
