"""The base of a new tokenizer: what `--like` names, whose pipeline and added tokens the new one takes over.

This loads a base, works out what it asks of its vocabulary, and assembles the finished definition round that.
"""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import count, islice
from typing import Any

from tokenmill import progress
from tokenmill.errors import UsageError, local_path, require_choice, require_integer
from tokenmill.models.algorithms import MAX_VOCABULARY, Recipe, get_extender
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Model, Unigram, number_tokens
from tokenmill.spec.presets import PRESETS, preset
from tokenmill.spec.spec import FLAGS, AddedToken
from tokenmill.spec.steps import BYTE_CHARACTERS
from tokenmill.tokenizer.loading import read_tokenizer
from tokenmill.tokenizer.tokenizer import Tokenizer, get_definition
from tokenmill.types import Json

_SPARE = "<|reserved_special_token_{}|>"  # As Llama 3 spells them.
_LOOKS_SPECIAL = re.compile(r"<\|\w+\|>")


def load_base(like: Any) -> Definition:
    """A preset, else a path, else a Hub id, or a tokenizer object."""
    if isinstance(like, str) and like in PRESETS:
        base = preset(like)
    else:
        base = get_definition(like) if isinstance(like, Tokenizer) else read_tokenizer(like, as_base=True)
    return base.as_base()


def parse_special_tokens(special: Iterable[Any]) -> list[AddedToken]:
    """Checks the special tokens that a user gave, as strings or as the library's `AddedToken` objects."""
    if isinstance(special, str | bytes) or not isinstance(special, Iterable):
        raise UsageError(f"special tokens must come as a list, such as ['<pad>'], not as {special!r}")
    tokens = []
    for token in sorted(special, key=str) if isinstance(special, set | frozenset) else special:
        content = getattr(token, "content", token)
        if not isinstance(content, str) or not content or any("\ud800" <= letter <= "\udfff" for letter in content):
            raise UsageError(f"a special token must be valid, non-empty text, not {token!r}")
        flags = {} if isinstance(token, str) else {flag: getattr(token, flag) for flag in FLAGS if flag != "special"}
        tokens.append(AddedToken(content, **flags))
    return tokens


def complete_recipe(base: Definition, recipe: Recipe) -> Recipe:
    """`recipe` with all the tokens that `base` relies on. Fails if those alone would not fit."""
    spec, reserved, alphabet = base.spec, base.reserved_tokens(), recipe.initial_alphabet
    if spec.is_byte_level and spec.model.has_pieces:
        if lookalikes := [token for token in spec.specials if len(token) == 1 and token in BYTE_CHARACTERS]:
            raise UsageError(
                f"the special token {lookalikes[0]!r} would share its id with a byte of ordinary text; "
                "choose a longer one"
            )
        if recipe.limit_alphabet in range(len(BYTE_CHARACTERS)):
            raise UsageError("a byte-level tokenizer would lose text with limit_alphabet below 256; leave that out")
        # A byte needs a token for each place in a word, whether or not the corpus has it there.
        prefix, suffix = spec.model.affixes
        forms = filter(any, [(prefix, ""), ("", suffix), (prefix, suffix)])
        affixed = [before + byte + after for before, after in forms for byte in BYTE_CHARACTERS]
        reserved = tuple(dict.fromkeys([*reserved, *affixed]))
        alphabet = "".join(dict.fromkeys(BYTE_CHARACTERS + alphabet))
    if (needed := len({*reserved, *alphabet})) > recipe.vocab_size:
        raise UsageError(
            f"a vocabulary of {recipe.vocab_size:,} cannot hold the {needed:,} added and single-character or byte "
            f"tokens that this base needs; raise --vocab-size to at least {needed:,}"
        )
    return replace(recipe, reserved=reserved, initial_alphabet=alphabet)


def make_extensible(base: Definition, add: int) -> Definition:
    """`base` with its added tokens inside the model, since the library renumbers those outside a model that grows."""
    model, known = base.spec.model, base.spec.model.ids
    if not model.has_pieces:
        raise UsageError(f"a {model.name} tokenizer has no pieces to build on; train a new one with --like instead")
    if base.spec.id_count + add > MAX_VOCABULARY:
        raise UsageError(
            f"this tokenizer's ids go up to {base.spec.id_count - 1:,}, and {add:,} more would pass tokenmill's limit "
            f"of {MAX_VOCABULARY:,}; add fewer, or train a new one with --like instead"
        )
    outside = {token.content: token.id for token in base.spec.added_tokens if token.content not in known}
    return replace(base, spec=replace(base.spec, model=model.with_tokens(outside)))


def add_specials(base: Definition, specials: list[AddedToken]) -> Definition:
    """Adds special tokens after `make_extensible`. One that was an ordinary token would change old ids."""
    known, names = base.spec.model.ids, dict.fromkeys(token.content for token in specials)
    if ordinary := [name for name in names if name in known and name not in base.spec.added]:
        raise UsageError(f"{ordinary[0]!r} is an ordinary token of this tokenizer already; choose another text")
    model = base.spec.model.with_tokens(
        number_tokens([name for name in names if name not in known], base.spec.id_count)
    )
    return replace(base, spec=replace(base.spec, model=model)).with_specials(specials)


def name_base(base: Definition) -> Json:
    """For the history of what is made from `base`: the commit of the Hub that it was read from, if any."""
    return {"base": hub} if (hub := base.history.get("hub")) else {}


def assemble(base: Definition, model: Model, history: Json, old: Definition | None = None) -> Definition:
    """`base` round a trained model. If that extends an `old` one, each new token is decomposed into old ids."""
    history = history | name_base(base)
    made = Definition(base.spec.with_model(model), base.config, history)
    if old is None:
        return made
    decompose, first = get_extender(model).build_decomposer(old.spec.model, model), old.spec.id_count
    added = sorted((index, token) for token, index in model.ids.items() if index >= first)
    as_text = old.spec.in_library() if base.spec.id_count > first else None

    def pieces(token: str) -> list[int]:
        """A special token's text has not been through the byte map."""
        return (
            as_text.encode(token, add_special_tokens=False).ids
            if as_text and token in base.spec.added
            else decompose(token)
        )

    new_tokens = [{"id": index, "token": token, "pieces": pieces(token)} for index, token in added]
    return replace(made, history=history | {"new_tokens": len(new_tokens)}, new_tokens=new_tokens)


@dataclass(frozen=True)
class FinishingOptions:
    """The last touches to a new tokenizer: spare and padding tokens, the place of the special ones, a chat template."""

    reserve: int = 0
    specials_last: bool = False
    chat_template: str | None = None
    pad_token: AddedToken | None = None

    @classmethod
    def of(cls, reserve: object, specials: object, chat_template: object, pad_token: object) -> "FinishingOptions":
        """Checks what the user gave."""
        return cls(
            require_integer("reserve", reserve, minimum=0, maximum=MAX_VOCABULARY),
            require_choice("specials", specials, ("first", "last")) == "last",
            None if chat_template is None else _read_template(chat_template),
            None if pad_token is None else parse_special_tokens([pad_token])[0],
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
        return type(model)(**vars(model) | {"vocab": number_tokens(sorted(model.vocab, key=specials.__contains__))})


def _read_template(given: object) -> str:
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

    from tokenmill.chat.sandbox import Sandbox

    try:
        Sandbox(datetime.now(UTC)).from_string(template)
    except (TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        cause = str(error).partition("\n")[0]
        raise UsageError(f"{place}{line}: not valid Jinja ({cause}); correct the template") from None


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
