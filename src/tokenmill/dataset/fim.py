"""Fill-in-the-middle: the stretches of packed blocks as examples in which the middle comes last.

    stored   BOS prefix middle suffix EOS
    PSM      BOS <PRE> prefix <SUF> suffix <MID> middle EOS
    SPM      BOS <PRE> <SUF> suffix <MID> prefix middle EOS

The packing leaves room for the markers, so no example is trimmed.
"""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tokenmill.dataset.cutting import Cutter, Parts
from tokenmill.dataset.order import MAX_SEED, draw, key_of
from tokenmill.encode.framing import describe_specials
from tokenmill.errors import UsageError, require_integer
from tokenmill.store.manifest import SPEC
from tokenmill.store.reader import Documents
from tokenmill.store.store import Store
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.tokenizer.tokenizer import get_spec
from tokenmill.types import Array, Int64s, Json

# The markers of the prefix, the suffix and the middle, and of the middle's end if a family has one.
FAMILIES = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma.
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder.
    tuple(f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end")),  # DeepSeek, between full-width bars.
    ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"),  # Code Llama.
)

# A saved mix's items follow from these numbers.
INFILLING = 16  # Its use of the seed, beside those in `order.py`.
CUT_TOKENS = 3  # The room of each stretch for what its two cuts add. A block's stretches share their room.
SPARE_TOKENS = 8  # More of that for each block, but at most a sixteenth of it.
MIN_SIZE = 16

_DRAWS = 4  # For each stretch: whether it becomes an example, its order, and its two cuts.
_RANGE = 2**64  # Of a draw.


class _Vocabulary:
    """What all sources with one tokenizer and one choice of markers share."""

    def __init__(self, store: Store, given: tuple[str | int, ...] | None) -> None:
        tokenizer = tokenizer_of(store)
        spec = get_spec(tokenizer)
        ids = spec.ids
        names = given or next((family for family in FAMILIES if ids.keys() >= set(family)), None)
        if names is None:
            flags = " ".join(f"--special '{name}'" for name in FAMILIES[0])
            raise UsageError(
                f"the tokenizer of {store.folder} has no markers for fill-in-the-middle; add them with "
                f"`tokenmill extend --tokenizer TOKENIZER {flags} -o DIR` and tokenize with that one, "
                "or name three spare special tokens with fim_tokens=(prefix, suffix, middle)"
            )
        self.names = [name if isinstance(name, str) else tokenizer.id_to_token(name) or "" for name in names]
        for name, found in zip(names, self.names, strict=True):
            if found not in ids:
                specials = describe_specials(list(spec.specials))
                raise UsageError(f"fim_tokens has {name!r}, which the tokenizer of {store.folder} lacks; {specials}")
        self.markers = [ids[name] for name in self.names]
        added = {token.id for token in spec.added_tokens}
        is_family = tuple(self.names) in FAMILIES  # Whether it was found or, as by a saved mix, named.
        for name, number in zip(self.names[:3], self.markers, strict=False):
            # Every span that has it would pass for an example, and stay as it is.
            if not is_family and number not in added and number in tokenizer.encode(tokenizer.decode([number])):
                raise UsageError(f"fim_tokens has {name!r}, which is a token of ordinary text; name special tokens")
        self.bos, self.eos = tokenizer.bos_id, tokenizer.eos_id
        self.cutter = Cutter(spec, store.manifest.settings.vocab_size, self.markers)


_vocabularies: WeakValueDictionary[object, _Vocabulary] = WeakValueDictionary()


class Infilling:
    """The options of `Tokens.blocks` that are about fill-in-the-middle, and their effect."""

    def __init__(self, reader: Documents, rate: float, spm: float, tokens: Any, seed: int) -> None:
        self._reader, self._rate, self._spm = reader, _require_share("fim", rate), _require_share("fim_spm", spm)
        self._seed = require_integer("seed", seed, minimum=0, maximum=MAX_SEED)
        if reader.settings.chat:
            raise UsageError(f"{reader.name} holds conversations, whose turns must stay in order; leave out fim")
        is_list = isinstance(tokens, list | tuple) and all(isinstance(token, str | Integral) for token in tokens)
        if tokens is not None and not (is_list and len(tokens) in (3, 4)):
            raise UsageError(f"fim_tokens must be the three tokens (prefix, suffix, middle), not {tokens!r}")
        key = reader.settings.tokenizer[SPEC], reader.settings.vocab_size, (given := tokens and tuple(tokens))
        self._given = given
        self._vocabulary = found = _vocabularies.get(key) or _Vocabulary(reader.stores[0], given)
        _vocabularies[key] = found
        settings = [store.manifest.settings for store in reader.stores]
        self._bos = {found.bos, *(number for each in settings for number in each.bos)}
        self._eos = {found.eos, *(number for each in settings for number in each.eos)}
        if len(set(found.markers[:3]) - self._bos - self._eos - set(found.markers[3:])) < 3:
            raise UsageError(f"fim_tokens must differ from each other and from BOS and EOS, unlike {found.names}")
        self.room = len(found.markers) + CUT_TOKENS  # What each stretch takes up beside its stored tokens.
        self.identity = "-".join(map(str, ["fim", self._rate, self._spm, self._seed, *found.markers]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Infilling, (self._reader, self._rate, self._spm, self._given, self._seed)

    @property
    def options(self) -> Json:
        return {"fim": self._rate, "fim_spm": self._spm, "fim_tokens": [*self._vocabulary.names], "seed": self._seed}

    def longest_stretch(self, size: int) -> int:
        """In a block of `size` tokens."""
        require_integer("with fim, the block size", size, minimum=MIN_SIZE)
        return size - min(SPARE_TOKENS, size // MIN_SIZE) - self.room

    def apply(
        self, ids: Array, lengths: Int64s, filled: Int64s, blocks: Sequence[int], size: int, epoch: int
    ) -> tuple[Array, Int64s, Int64s]:
        """Takes and gives what `Packing.examples` does. No block's result depends on the other blocks."""
        ends, markers = lengths.cumsum(), self._vocabulary.markers
        rows = filled.cumsum().searchsorted(ends)
        stretches = [ids[end - length : end] for end, length in zip(ends, lengths, strict=True)]
        keys = [key_of(self._seed, INFILLING, epoch, block) for block in blocks]
        chosen, spans, draws = [], [], []
        for at, (row, number) in enumerate(zip(rows.tolist(), _number_within(rows).tolist(), strict=True)):
            if draw(keys[row], _DRAWS * number) < self._rate * _RANGE:
                start, stop = self._find_text(stretches[at])
                # A stretch that has a marker is an example already, or would make an ambiguous one.
                if start < stop and not any(marker in stretches[at][start:stop] for marker in markers):
                    order, *cuts = (draw(keys[row], _DRAWS * number + use) for use in range(1, _DRAWS))
                    chosen.append((at, row, start, stop, order < self._spm * _RANGE))
                    spans.append(stretches[at][start:stop])
                    draws.append(cuts)
        free = size - filled - len(markers) * np.bincount([row for _, row, *_ in chosen], minlength=len(blocks))
        for (at, row, start, stop, is_spm), cut in zip(chosen, self._vocabulary.cutter.cut(spans, draws), strict=True):
            if cut:
                parts = cut.at_tokens
                if cut.at_characters and (added := sum(map(len, cut.at_characters)) - (stop - start)) <= free[row]:
                    parts, free[row] = cut.at_characters, free[row] - added
                stretches[at] = self._arrange(stretches[at][:start], parts, stretches[at][stop:], is_spm)
        lengths = np.array(list(map(len, stretches)))
        filled = np.add.reduceat(lengths, rows.searchsorted(np.arange(len(blocks))))
        return np.concatenate(stretches), lengths, filled

    def _find_text(self, ids: Array) -> tuple[int, int]:
        """Where a stretch's BOS ends and its EOS begins."""
        start, stop = 0, len(ids)
        while stop and ids.item(stop - 1) in self._eos:
            stop -= 1
        while start < stop and ids.item(start) in self._bos:
            start += 1
        return start, stop

    def _arrange(self, bos: Array, parts: Parts, eos: Array, is_spm: bool) -> Array:
        (prefix, middle, suffix), (pre, suf, mid, *end) = parts, ([marker] for marker in self._vocabulary.markers)
        order = [pre, suf, suffix, mid, prefix, middle] if is_spm else [pre, prefix, suf, suffix, mid, middle]
        end = [] if end == [eos[:1].tolist()] else end
        pieces: list[Any] = [bos, *order, *end, eos]
        return np.concatenate(pieces, dtype=bos.dtype, casting="unsafe")


def _number_within(rows: Int64s) -> Int64s:
    """For the rows 0 0 1 1 1, the numbers 0 1 0 1 2."""
    return np.arange(len(rows)) - rows.searchsorted(rows)


def _require_share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise UsageError(f"{name} must be a share from 0 to 1, such as 0.5, not {value!r}")
    return float(value)
