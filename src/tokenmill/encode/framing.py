"""Which ids open a document, close it, and pad a block."""

import re

from tokenmill import progress
from tokenmill.encode.specials import describe_specials
from tokenmill.errors import UsageError
from tokenmill.spec.config import Config
from tokenmill.spec.spec import Spec

Mark = bool | str | None
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_END_OF_TURN = re.compile(r"<\|(im_end|eot_id|eot|end|return|END_OF_TURN_TOKEN)\|>|<end_of_turn>")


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
