"""The last touches to a new tokenizer: spare and padding tokens, the place of the special ones, a chat template."""

import os
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import count, islice

from tokenmill import progress
from tokenmill.errors import UsageError, local_path, require_choice, require_integer
from tokenmill.models.recipe import MAX_VOCABULARY
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Model, Unigram, numbered
from tokenmill.spec.spec import AddedToken
from tokenmill.tokenizer.bases import special_tokens

_SPARE = "<|reserved_special_token_{}|>"  # As Llama 3 spells them.
_LOOKS_SPECIAL = re.compile(r"<\|\w+\|>")


@dataclass(frozen=True)
class Finishing:
    reserve: int = 0
    specials_last: bool = False
    chat_template: str | None = None
    pad_token: AddedToken | None = None

    @classmethod
    def of(cls, reserve: object, specials: object, chat_template: object, pad_token: object) -> "Finishing":
        """Checks what the user gave."""
        return cls(
            require_integer("reserve", reserve, minimum=0, maximum=MAX_VOCABULARY),
            require_choice("specials", specials, ("first", "last")) == "last",
            None if chat_template is None else _template(chat_template),
            None if pad_token is None else special_tokens([pad_token])[0],
        )

    def prepare(self, base: Definition) -> Definition:
        """`base` with the tokens and settings that it gains. They come before training, and so lie inside the size."""
        if pad := self.pad_token:
            base = replace(base, config=base.config | {"pad_token": pad.content}).with_specials([pad])
            if base.spec.padding:  # Its id is brought up to date with all others.
                base = replace(base, spec=replace(base.spec, padding=base.spec.padding | {"pad_token": pad.content}))
        if self.reserve:
            taken = base.spec.added
            spare = (name for name in map(_SPARE.format, count()) if name not in taken)
            tokens = [*taken.values(), *map(AddedToken, islice(spare, self.reserve))]
            base = replace(base, spec=replace(base.spec, added_tokens=tuple(tokens)))
        if self.chat_template is not None:
            base = replace(base, config=base.config | {"chat_template": self.chat_template})
            if plain := sorted(set(_LOOKS_SPECIAL.findall(self.chat_template)) - base.spec.added.keys()):
                progress.note(
                    f"the chat template has {', '.join(plain)}, which stay plain text unless given as --special"
                )
        return base

    def arrange(self, model: Model, base: Definition) -> Model:
        """A newly trained `model` with the special tokens in their place. All other tokens keep their order."""
        if not self.specials_last:
            return model
        specials = base.spec.specials
        if isinstance(model, Unigram):
            pieces = sorted(model.vocab, key=lambda piece: piece[0] in specials)
            unk_id = None if model.unk_id is None else pieces.index(model.vocab[model.unk_id])
            return replace(model, vocab=pieces, unk_id=unk_id)
        return type(model)(**vars(model) | {"vocab": numbered(sorted(model.vocab, key=specials.__contains__))})


def _template(given: object) -> str:
    """A template's text, or the path of a file that holds one."""
    place = "the chat template"
    if not isinstance(given, str) or not _is_jinja(given):
        path = local_path("chat_template", given)
        place = str(path)
        try:
            given = path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "it is not UTF-8"
            raise UsageError(f"cannot read the chat template {path} ({cause}); name a Jinja file") from error
        if not _is_jinja(given):
            raise UsageError(f"{path} is not a chat template, for it has no Jinja in it; name a Jinja file")
    _require_valid_jinja(given, place)
    return given


def _require_valid_jinja(template: str, place: str) -> None:
    """A slip would otherwise show only when the finished tokenizer meets its first conversation."""
    from jinja2 import TemplateSyntaxError

    from tokenmill.encode.chat.sandbox import Sandbox

    try:
        Sandbox(datetime.now(UTC)).from_string(template)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{place}{line}: not valid Jinja ({cause}); correct the template") from None


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
