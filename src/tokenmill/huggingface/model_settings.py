"""Renumbers the token ids and the vocabulary size in the configurations of a `transformers` model."""

import re
from functools import cached_property
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer.correspondence import ROLES, correspondence
from tokenmill.tokenizer.tokenizer import Tokenizer, get_definition

KEEP_TOKENS = "make the new tokenizer from the old one, with prune, extend or train(like=old)"

# Settings are known by their names, since any number may equal an id or the size by chance.
_ROLE = re.compile(rf"({'|'.join(ROLES)})_(?:token_id|index)")
_NEEDED_IDS = re.compile(
    r"(?!codebook_|codec_|t2u_|tts_codec_)"  # These number sounds.
    r"(.*_token_(id|ids|index)|(.*_)?(start|end|newline|(sub)?patch|low_res)_id"
    r"|(lang|task)_to_id|text_decoder_lang_to_code_id)"
)
_SEQUENCES = ("bad_words_ids", "force_words_ids")
# With these, a model gives a meaning to a range of ids, or keeps a copy of the vocabulary.
_UNSUPPORTED = re.compile(r"vocab_offset|.*_token_offset|additional_vocab_size|vocabulary_map|vocab_list|id_to_text")


class Assignment(NamedTuple):
    """A change that is worked out, and not made yet."""

    owner: Any
    name: str
    value: Any


def find_configs(holder: Any) -> list[Any]:
    """A configuration and those inside it, or all that a model's modules hold. Some modules keep a copy."""
    from transformers import GenerationConfig, PreTrainedConfig

    found, waiting = {}, list(holder.modules()) if hasattr(holder, "modules") else [holder]
    while waiting:
        each = waiting.pop()
        if isinstance(each, GenerationConfig | PreTrainedConfig):
            found[id(each)] = each
        waiting += [value for value in vars(each).values() if isinstance(value, GenerationConfig | PreTrainedConfig)]
    return list(found.values())


class Renumbering:
    """The way from a model with `rows` rows for the tokenizer `old` to one with `new_rows` for `new`."""

    def __init__(self, old: Tokenizer, new: Tokenizer, rows: int, new_rows: int) -> None:
        self.old, self.new, self.rows, self.new_rows = old, new, rows, new_rows
        self.ids = correspondence(get_definition(old), get_definition(new))
        self.shortened: set[str] = set()  # The settings that lose a token which the model can do without.

    def plan_settings(self, holder: Any) -> list[Assignment]:
        """The changes to a configuration, or to all those of a model. Raises if one cannot follow."""
        changes, top = [], getattr(holder, "config", holder)
        for config in find_configs(holder):
            size = vars(config).get("vocab_size") or self.rows
            for name, value in vars(config).items():
                # A part with another vocabulary, such as one of sounds, may still name text tokens past its own ids.
                is_text = config is top or size == self.rows or (isinstance(value, int) and value > size)
                if value is not None and (is_text or self.is_size(name, value)):
                    renumbered = self._renumber(name, value)
                    changes += [] if renumbered is value else [Assignment(config, name, renumbered)]
        return changes

    def is_size(self, name: str, value: Any) -> bool:
        """Whether a setting is the number of rows."""
        return "vocab_size" in name and value == self.rows

    def _renumber(self, name: str, value: Any) -> Any:
        if name == "unpadded_vocab_size":
            return self.new.vocab_size
        if self.is_size(name, value):
            return self.new_rows
        if value and (_UNSUPPORTED.fullmatch(name) or name == "vocab_size_per_layer_input"):
            raise TokenmillError(
                f"this model's {name} gives some ids a meaning of their own, which transplant cannot carry over; "
                "keep its tokenizer"
            )
        if name == "share_encoder_decoder_embeddings" and not value:
            raise TokenmillError(
                "this model's encoder and decoder have a vocabulary each, and transplant refits only one"
            )
        if name == "no_timestamps_token_id":
            self._require_timestamps_last(value)
        if role := _ROLE.fullmatch(name):
            return self._renumber_role(name, value, role[1])
        if name.endswith("suppress_tokens"):
            return self._keep(name, value, [self.ids.moved.get(index) for index in value])
        if name in _SEQUENCES:
            return self._respell(name, value)
        if name == "sequence_bias":  # Either [[ids, bias], ...] or {ids: bias}.
            pairs = value.items() if isinstance(value, dict) else value
            kept = [[ids, bias] for was, bias in pairs if (ids := self._respell(name, was))]
            return ({tuple(ids): bias for ids, bias in kept} if isinstance(value, dict) else kept) or None
        if name == "forced_decoder_ids":
            return [[position, self._renumber_needed(name, index)] for position, index in value]
        return self._renumber_needed(name, value) if _NEEDED_IDS.fullmatch(name) else value

    def _renumber_needed(self, name: str, value: Any) -> Any:
        """Renumbers ids that the model cannot work without, such as the one that stands for an image."""
        if isinstance(value, dict):
            return {key: self._renumber_needed(name, index) for key, index in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._renumber_needed(name, index) for index in value)
        if not isinstance(value, int) or not 0 <= value < max(self.rows, self.new_rows, self.old.vocab_size):
            return value  # It names no token, before or after.
        if value in self.ids.moved:
            return self.ids.moved[value]
        if (token := self.old.id_to_token(value)) is None:
            raise TokenmillError(
                f"the model's {name} has the id {value}, which the old tokenizer lacks; give the tokenizer that the "
                "model has now as `old`, or correct that setting"
            )
        raise TokenmillError(f"the model's {name} needs the token {token!r}, which is gone; {KEEP_TOKENS}")

    def _renumber_role(self, name: str, value: Any, role: str) -> Any:
        """Renumbers the id or ids of a role such as "eos". The old tokenizer's own becomes the new tokenizer's."""
        was, now = self.ids.roles.get(role, (None, None))
        listed = value if isinstance(value, list | tuple) else [value]
        ids = [index if index < 0 else now if index == was else self.ids.moved.get(index) for index in listed]
        kept = self._keep(name, listed, ids) or ([] if now is None else [now])
        return (kept or None) if listed is value else next(iter(kept), None)

    def _respell(self, name: str, value: Any) -> Any:
        """Renumbers a sequence of ids, or a list of sequences. A token that is gone becomes its new pieces."""
        if not all(isinstance(index, int) for index in value):
            return self._keep(name, value, [self._respell(name, inner) for inner in value])
        pieces = [[self.ids.moved[at]] if at in self.ids.moved else self._new_pieces.get(at, []) for at in value]
        if all(pieces):
            return [index for own in pieces for index in own]
        self.shortened.add(name)
        return None

    @cached_property
    def _new_pieces(self) -> dict[int, list[int]]:
        return dict(enumerate(correspondence(get_definition(self.new), get_definition(self.old)).pieces))

    def _keep(self, name: str, before: Any, after: list[Any]) -> Any:
        """The items of `after` that are not None, or None if a list has lost them all."""
        kept = [item for item in after if item is not None]
        if len(kept) < len(before):
            self.shortened.add(name)
        return kept or (None if before else before)

    def _require_timestamps_last(self, no_timestamps: int) -> None:
        """Whisper takes the id before this one for "no speech", and all ids after it for times."""
        last = range(no_timestamps - 1, self.rows)
        if [self.ids.moved.get(index) for index in last] != list(range(self.new_rows - len(last), self.new_rows)):
            raise TokenmillError(
                "this model takes every id after its no_timestamps_token_id for a time, so those tokens must stay "
                "last and in order; make the new tokenizer from the old one with prune"
            )
