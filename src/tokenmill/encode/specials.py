"""Which special tokens are parsed: whose text in a document becomes their id."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from tokenmill.errors import UsageError
from tokenmill.spec.spec import Spec

ParseSpecial = bool | Collection[str]  # As users give it.
Parsed = bool | tuple[str, ...]  # All, none, or some in sorted order. Equal choices are equal values.

_MAX_CANDIDATES = 12


def parsed_specials(spec: Spec, choice: object) -> Parsed:
    """Checks the option `parse_special`. An added token that is not special is parsed whether it is named or not."""
    if isinstance(choice, str | bytes):
        raise UsageError(f"parse_special takes True, False or a list of special tokens, not the one string {choice!r}")
    if not isinstance(choice, Iterable):
        if choice not in (None, False, True):
            raise UsageError(f"parse_special takes True, False or a list of special tokens, not {choice!r}")
        return bool(choice)
    tokens, added, specials = list(choice), spec.added, spec.specials
    for token in tokens:
        if not isinstance(token, str) or token not in added:
            raise UsageError(
                f"cannot parse {token!r}, which is not a special token here; {describe_specials(list(specials))}"
            )
    chosen = specials.keys() & tokens
    return bool(chosen) if len(chosen) in (0, len(specials)) else tuple(sorted(chosen))


def apply_parse_special(spec: Spec, parsed: bool | Collection[str]) -> Spec:
    """`spec`, with the `parsed` tokens as ordinary added ones, which are always cut out. The rest stay special."""
    chosen = set(spec.specials if parsed is True else parsed or ())
    tokens = (replace(token, special=False) if token.content in chosen else token for token in spec.added_tokens)
    return replace(spec, added_tokens=tuple(tokens))


def describe_specials(specials: list[str]) -> str:
    """Lists the special tokens, for the end of an error's line."""
    if not specials:
        return "it has no special tokens"
    more = len(specials) - _MAX_CANDIDATES
    listed = ", ".join(map(repr, specials[:_MAX_CANDIDATES]))
    return f"its special tokens are {listed}" + (f" and {more:,} more" if more > 0 else "")
