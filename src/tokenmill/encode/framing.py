"""Which ids open a document, close it, and pad a block."""

from tokenmill.errors import UsageError
from tokenmill.spec.base import id_count, token_ids
from tokenmill.types import Json

Mark = bool | str | None
MAX_CANDIDATES = 12


class Framing:
    """Reads a tokenizer.json and its tokenizer_config.json."""

    def __init__(self, spec: Json, config: Json) -> None:
        self._ids = token_ids(spec)
        self._specials = [token["content"] for token in spec["added_tokens"] if token["special"]]
        self._config = config
        self._prefix, self._suffix = _surroundings(spec.get("post_processor"))
        self.vocab_size = max([id_count(spec) - 1, *self._prefix, *self._suffix]) + 1

    def bos(self, choice: Mark) -> list[int]:
        return self._prefix if choice is None else self._resolve("bos", choice, self._prefix)

    def eos(self, choice: Mark) -> list[int]:
        return self._resolve("eos", True if choice is None else choice, self._suffix)

    def pad(self, eos: list[int]) -> int:
        """Any id would do, since padding is masked by position."""
        return (self._configured("pad") or eos or self._configured("eos") or [0])[-1]

    def _resolve(self, role: str, choice: bool | str, template: list[int]) -> list[int]:
        if choice is False:
            return []
        if isinstance(choice, str):
            if choice not in self._ids:
                raise UsageError(f"the {role.upper()} token {choice!r} is not in the vocabulary; {self._candidates()}")
            return [self._ids[choice]]
        if choice is not True:
            raise UsageError(f"{role} must be True, False, None or a token's spelling, not {choice!r}")
        if found := template or self._configured(role):
            return found
        if len(self._specials) == 1:
            return [self._ids[self._specials[0]]]
        raise UsageError(
            f"the tokenizer does not say which token is its {role.upper()}; name one with --{role}-token "
            f"({role}=TOKEN) or do without with --no-{role} ({role}=False); {self._candidates()}"
        )

    def _configured(self, role: str) -> list[int]:
        token = self._config.get(f"{role}_token")
        spelling = token.get("content") if isinstance(token, dict) else token
        return [self._ids[spelling]] if isinstance(spelling, str) and spelling in self._ids else []

    def _candidates(self) -> str:
        if not self._specials:
            return "it has no special tokens"
        more = len(self._specials) - MAX_CANDIDATES
        listed = ", ".join(map(repr, self._specials[:MAX_CANDIDATES]))
        return f"its special tokens are {listed}" + (f" and {more:,} more" if more > 0 else "")


def _surroundings(processor: Json | None) -> tuple[list[int], list[int]]:
    """The ids that a post-processor puts before and after a single text."""
    before: list[int] = []
    after: list[int] = []
    match processor:
        case {"type": "Sequence", "processors": steps}:
            for prefix, suffix in map(_surroundings, steps):
                before, after = prefix + before, after + suffix
        case {"type": "BertProcessing" | "RobertaProcessing", "cls": [_, first], "sep": [_, last]}:
            before, after = [first], [last]
        case {"type": "TemplateProcessing", "single": pieces, "special_tokens": specials}:
            side = before
            for piece in pieces:
                if "SpecialToken" in piece:
                    side.extend(specials[piece["SpecialToken"]["id"]]["ids"])
                else:
                    side = after
    return before, after
