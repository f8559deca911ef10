"""A model as encoding needs it: its tables, and only those few of its tokens that are asked for by name."""

from collections.abc import Collection

from tokenmill.models.algorithms import WordEncoder, encoder_class, word_encoder
from tokenmill.spec.models import Model
from tokenmill.spec.spec import Spec


class PreparedModel(Model):
    """Stands in for `spec.model`. Once it has built its encoder it lets the vocabulary go, and pickles as arrays.

    Given `names`, it knows those tokens, the unknown token, and those that the post-processor adds.
    """

    def __init__(self, spec: Spec, names: Collection[str] | None) -> None:
        self._whole: Model | None = (model := spec.model)
        self._encoder: tuple[frozenset[int], WordEncoder] | None = None
        self.encoder_class, self._id_count = encoder_class(model), model.id_count
        self.unk_token, self.byte_fallback = model.unk_token, model.byte_fallback
        if names is not None:
            kept, numbers = {*names, model.unk_token}, {number for ids in spec.surroundings() for number in ids}
            self.vocab = {token: number for token, number in model.ids.items() if token in kept or number in numbers}

    @property
    def id_count(self) -> int:
        return self._id_count

    @property
    def is_built(self) -> bool:
        return self._whole is None

    def encoder(self, hidden: frozenset[int]) -> WordEncoder:
        if self._whole:
            self._encoder, self._whole = (hidden, word_encoder(self._whole, hidden)), None
        if self._encoder is None or self._encoder[0] != hidden:
            raise ValueError("a prepared model serves one choice of hidden ids")
        return self._encoder[1]
