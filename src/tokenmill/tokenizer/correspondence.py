"""Which tokens of an old tokenizer stand for the text of each token of a new one."""

from functools import cached_property
from typing import Any, NamedTuple

from tokenmill.spec.definition import Definition
from tokenmill.spec.models import BYTE_TOKENS
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import BYTE_CHARACTERS, BYTE_OF, SPACE, Metaspace, Replace, flatten

ROLES = ("bos", "eos", "unk", "pad", "cls", "sep", "mask")
_BYTE_TOKENS = {token: bytes([byte]) for byte, token in enumerate(BYTE_TOKENS)}


class Correspondence(NamedTuple):
    moved: dict[int, int]  # For each old id whose token is still there, its new id.
    pieces: list[list[int]]  # For each new id: its old id, else the old ids that spell it, else nothing.
    roles: dict[str, tuple[int | None, int]]  # For each role of the new tokenizer, such as "eos": its old and new id.


def correspondence(old: Definition, new: Definition) -> Correspondence:
    """Tokens are matched by the text that they stand for, so GPT-2's `Ġthe` is Mistral's `▁the` and BERT's `the`.

    Added tokens are matched by their text, or else by their role, such as EOS.
    """
    before, after = _Vocabulary(old.spec), _Vocabulary(new.spec)
    old_roles, new_roles = (each.config.portable(each.spec) for each in (old, new))
    namesakes = {new_roles.role(role): old_roles.role(role) for role in ROLES[::-1] if old_roles.role(role)}
    old_ids, added, specials = old.spec.ids, new.spec.added, new.spec.specials
    moved: dict[int, int] = {}
    pieces: list[list[int]] = [[] for _ in range(new.spec.id_count)]
    for token, index in new.spec.ids.items():
        if token in old_ids and (token in added or before.notation == after.notation):
            moved[old_ids[token]], pieces[index] = index, [old_ids[token]]
        elif token in specials:
            if (same := old_ids.get(namesakes.get(token, ""))) is not None:
                pieces[index] = [same]
                moved.setdefault(same, index)
        elif (text := token.encode() if token in added else after.text_of(token)) in before.by_text:
            pieces[index] = [before.by_text[text]]
            moved.setdefault(before.by_text[text], index)
        else:
            pieces[index] = before.decompose(text)
    new_ids = new.spec.ids
    roles = {
        role: (old_ids.get(old_roles.role(role)), new_ids[new_roles.role(role)])
        for role in ROLES
        if new_roles.role(role) in new_ids
    }
    return Correspondence(moved, pieces, roles)


class _Vocabulary:
    """Translates between a tokenizer's way of writing tokens and plain bytes, in which a word follows a space."""

    def __init__(self, spec: Spec) -> None:
        self._spec, self._is_byte_level, self._affixes = spec, spec.is_byte_level, spec.model.affixes
        steps = flatten(spec.normalizer, spec.pre_tokenizer)
        markers = [step.replacement for step in steps if isinstance(step, Metaspace)]
        self._space = next(iter(markers), SPACE if Replace(" ", SPACE) in steps else " ")
        self.notation = self._is_byte_level, self._affixes, self._space

    def text_of(self, token: str) -> bytes:
        if self._spec.model.byte_fallback and token in _BYTE_TOKENS:
            return _BYTE_TOKENS[token]
        prefix, suffix = self._affixes
        lead = b" " * bool(prefix and not token.startswith(prefix))
        tail = b" " * bool(suffix and token.endswith(suffix))
        bare = token.removeprefix(prefix).removesuffix(suffix)
        if self._is_byte_level and BYTE_OF.keys() >= set(bare):
            return lead + bytes(map(BYTE_OF.__getitem__, bare)) + tail
        return lead + bare.replace(self._space, " ").encode() + tail

    @cached_property
    def by_text(self) -> dict[bytes, int]:
        """A byte token comes first, so that a character's own token replaces it."""
        specials = self._spec.specials
        tokens = sorted(self._spec.model.ids.items(), key=lambda item: item[0] not in _BYTE_TOKENS)
        return {self.text_of(token): index for token, index in tokens if token not in specials}

    def decompose(self, text: bytes) -> list[int]:
        """The model's own split of `text`. Where it cannot take that, as with half a character, longest first."""
        if not any(self._affixes):
            try:
                if self._is_byte_level:
                    word = "".join(BYTE_CHARACTERS[byte] for byte in text)
                else:
                    word = text.decode().replace(" ", self._space)
                return [token.id for token in self._model.tokenize(word)]
            except Exception:  # The library raises nothing finer when it lacks an unknown token.
                pass
        ids = []
        while text:
            length = next((n for n in range(len(text), 0, -1) if text[:n] in self.by_text), 0)
            ids += [self.by_text[text[:length]]] if length else []
            text = text[max(length, 1) :]
        return ids

    @cached_property
    def _model(self) -> Any:
        return Spec(self._spec.model).in_library().model
