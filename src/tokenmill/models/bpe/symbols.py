"""The symbols that a word starts as: its characters, with the model's affixes."""

from tokenmill.jit.decorators import inline
from tokenmill.spec.models import Affixes

# A character's role in its word is a sum of these.
CONTINUES, ENDS = 1, 2
ROLES = 4


def spell(affixes: Affixes, character: str, role: int) -> str:
    return (affixes.prefix if role & CONTINUES else "") + character + (affixes.suffix if role & ENDS else "")


@inline
def role_of(position: int, width: int, begin: int, end: int) -> int:
    return CONTINUES * (position > begin) + ENDS * (position + width == end)
