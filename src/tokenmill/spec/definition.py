"""Everything that a tokenizer's folder holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tokenmill import progress
from tokenmill.spec.config import SENTENCEPIECE_RULES, Config
from tokenmill.spec.models import BYTE_TOKENS, Bpe
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.types import Json


@dataclass(frozen=True)
class Definition:
    spec: Spec
    config: Config = field(default_factory=Config)
    history: Json = field(default_factory=dict)  # How tokenmill made it.
    new_tokens: list[Json] = field(default_factory=list)  # What `extend` added.
    old_ids: tuple[int, ...] = ()  # After `prune`, the id that each token had before.

    def reserved_tokens(self) -> tuple[str, ...]:
        """The first ids after retraining: added tokens, others that the pipeline needs, then byte tokens."""
        spec, model = self.spec, self.spec.model
        needed = [*filter(None, [model.unk_token]), *(token for token, _ in spec.referenced_tokens())]
        return tuple(dict.fromkeys([*spec.added, *needed, *BYTE_TOKENS * model.byte_fallback]))

    def with_named_tokens(self) -> "Definition":
        """With the tokens that only the configuration names, which transformers would put past the vocabulary."""
        tokens = self.spec.added
        for token in self.config.named_tokens():
            tokens.setdefault(token.content, token)
        if len(tokens) == len(self.spec.added_tokens):
            return self
        return replace(self, spec=self.spec.with_added(tokens.values()))

    def as_base(self) -> "Definition":
        """As plain tokenizer.json, with a configuration that says nothing of the old class or the old ids."""
        spec, settings = self.spec, dict(self.config.portable(self.spec).settings)
        if rules := spec.sentencepiece:
            progress.note(f"the result is a tokenizer.json, which differs from sentencepiece on {rules.describe()}")
            del settings[SENTENCEPIECE_RULES]
            spec = replace(spec, sentencepiece=None)
            if isinstance(model := spec.model, Bpe):
                unused = {index for index, _ in rules.unused}
                merges = [pair for pair in model.merges if model.vocab["".join(pair)] not in unused]
                spec = replace(spec, model=replace(model, merges=merges))
        return replace(self, spec=spec, config=Config(settings))

    def with_specials(self, specials: list[AddedToken]) -> "Definition":
        """With more special tokens. One that it has already keeps its place and its flags."""
        tokens = self.spec.added
        for token in specials:
            tokens[token.content] = replace(tokens.get(token.content, token), special=True)
        config = self.config.with_specials([token.content for token in specials])
        return replace(self, spec=self.spec.with_added(tokens.values()), config=config)

    def renamed(self, names: Mapping[str, str]) -> "Definition":
        """With new texts for some added tokens. The vocabulary shrinks to what retraining reads of it."""
        reserved = dict.fromkeys(names.get(token, token) for token in self.reserved_tokens())
        unknown = self.spec.model.unk_token
        spec = self.spec.with_model(self.spec.model.blank(reserved, unknown and names.get(unknown, unknown)), names)
        return replace(self, spec=spec, config=self.config.renamed(names, list(self.spec.added)))
