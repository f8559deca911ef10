"""The symbols that a word starts as: its characters, with the model's affixes."""

from typing import NamedTuple

from tokenmill.jit.decorators import inline
from tokenmill.types import Json

# A character's role in its word is a sum of these.
CONTINUES, ENDS = 1, 2
ROLES = 4


class Affixes(NamedTuple):
    prefix: str
    suffix: str

    @classmethod
    def of(cls, model: Json) -> "Affixes":
        return cls(model.get("continuing_subword_prefix") or "", model.get("end_of_word_suffix") or "")

    def spell(self, character: str, role: int) -> str:
        return (self.prefix if role & CONTINUES else "") + character + (self.suffix if role & ENDS else "")

    def join(self, left: str, right: str) -> str:
        return left + right[len(self.prefix) :]


@inline
def role_of(position: int, width: int, begin: int, end: int) -> int:
    return CONTINUES * (position > begin) + ENDS * (position + width == end)
