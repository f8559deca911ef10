"""Special tokens in encoding: which are parsed in text, and which open a document, close it and pad a block."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from tokenmill import progress
from tokenmill.errors import UsageError
from tokenmill.spec.definition import Config
from tokenmill.spec.spec import Spec

ParseSpecial = bool | Collection[str]  # As users give it.
Parsed = bool | tuple[str, ...]  # All, none, or some in sorted order. Equal choices are equal values.

_MAX_CANDIDATES = 12

Mark = bool | str | None
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_END_OF_TURN = re.compile(r"<\|(im_end|eot_id|eot|end|return|END_OF_TURN_TOKEN)\|>|<end_of_turn>")


def check_parse_special(spec: Spec, choice: object) -> Parsed:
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


class Framing:
    def __init__(self, spec: Spec, config: Config) -> None:
        self._ids, self._specials, self._config = spec.ids, list(spec.specials), config
        self._prefix, self._suffix = spec.surroundings()
        self.vocab_size = max([spec.id_count - 1, *self._prefix, *self._suffix]) + 1
        self._said_end_of_turn = False

    def bos(self, choice: Mark) -> list[int]:
        return self._prefix if choice is None else self._resolve("bos", choice, self._prefix)

    def eos(self, choice: Mark) -> list[int]:
        """A chat model names the end of a turn as its EOS, which is seldom what is wanted between documents."""
        token = self._config.role("eos")
        if choice is None and not self._suffix and _END_OF_TURN.fullmatch(token) and not self._said_end_of_turn:
            self._said_end_of_turn = True
            other = next((repr(name) for name in _ENDS_OF_TEXT if name in self._specials), "TOKEN")
            progress.note(f"the EOS {token!r} ends a turn of a chat; for plain text, consider --eos-token {other}")
        return self._resolve("eos", True if choice is None else choice, self._suffix)

    def pad(self, eos: list[int]) -> int:
        """Any id would do, since padding is masked by position."""
        return (self._configured("pad") or eos or self._configured("eos") or [0])[-1]

    def _resolve(self, role: str, choice: bool | str, template: list[int]) -> list[int]:
        if choice is False:
            return []
        if isinstance(choice, str):
            if choice not in self._ids:
                specials = describe_specials(self._specials)
                raise UsageError(f"the {role.upper()} token {choice!r} is not in the vocabulary; {specials}")
            return [self._ids[choice]]
        if choice is not True:
            raise UsageError(f"{role} must be True, False, None or a token's text, not {choice!r}")
        if found := template or self._configured(role):
            return found
        if len(self._specials) == 1:
            return [self._ids[self._specials[0]]]
        raise UsageError(
            f"the tokenizer does not say which token is its {role.upper()}; name one with --{role}-token TOKEN "
            f"or do without with --no-{role}; {describe_specials(self._specials)}"
        )

    def _configured(self, role: str) -> list[int]:
        token = self._config.role(role)
        return [self._ids[token]] if token and token in self._ids else []
