"""A model as encoding needs it: its tables, and only those few of its tokens that are asked for by name."""

from collections.abc import Collection

import numpy as np

from tokenmill.models.algorithms import WordEncoder, build_word_encoder, get_encoder_class
from tokenmill.spec.models import BYTE_TOKENS, Model
from tokenmill.spec.spec import Spec
from tokenmill.types import Int32s


class PreparedModel(Model):
    """Stands in for `spec.model`. Once it has built its encoder it lets the vocabulary go, and pickles as arrays.

    Given `names`, it knows those tokens, the unknown token, and those that the post-processor adds.
    """

    def __init__(self, spec: Spec, names: Collection[str] | None, *, with_widths: bool = False) -> None:
        self._whole: Model | None = (model := spec.model)
        self._encoder: tuple[frozenset[int], WordEncoder] | None = None
        self.encoder_class, self._id_count = get_encoder_class(model), model.id_count
        self.unk_token, self.byte_fallback = model.unk_token, model.byte_fallback
        self._may_drop = spec.may_drop
        self.widths = token_widths(spec) if with_widths else np.empty(0, np.int32)
        if names is not None:
            kept, numbers = {*names, model.unk_token}, {number for ids in spec.surroundings() for number in ids}
            self.vocab = {token: number for token, number in model.ids.items() if token in kept or number in numbers}

    @property
    def id_count(self) -> int:
        return self._id_count

    @property
    def is_built(self) -> bool:
        return self._whole is None

    def may_drop(self, gets_bytes: bool) -> bool:
        return self._may_drop

    def encoder(self, hidden: frozenset[int]) -> WordEncoder:
        if self._whole:
            self._encoder, self._whole = (hidden, build_word_encoder(self._whole, hidden)), None
        if self._encoder is None or self._encoder[0] != hidden:
            raise ValueError("a prepared model serves one choice of hidden ids")
        return self._encoder[1]


def token_widths(spec: Spec) -> Int32s:
    """The bytes of normalised text that each id stands for. Those of a word add up to the same, however it is cut."""
    widths, (prefix, suffix), ids = np.zeros(spec.id_count, np.int32), spec.model.affixes, spec.model.ids
    bare = [token.removeprefix(prefix).removesuffix(suffix) for token in ids] if prefix or suffix else ids
    widths[list(ids.values())] = list(map(len, bare if spec.is_byte_level else map(str.encode, bare)))
    if spec.model.byte_fallback:
        widths[[ids[token] for token in BYTE_TOKENS if token in ids]] = 1
    for token in spec.added_tokens:
        widths[token.id] = len(token.content.encode())
    return widths
