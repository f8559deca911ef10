"""What a base asks of its new vocabulary, and the finished definition round that vocabulary."""

from dataclasses import replace

from tokenmill.errors import UsageError
from tokenmill.models.algorithms import extender
from tokenmill.models.recipe import MAX_VOCABULARY, Recipe
from tokenmill.spec.definition import Definition
from tokenmill.spec.models import Model, numbered
from tokenmill.spec.spec import AddedToken
from tokenmill.spec.spelling import BYTE_CHARACTERS
from tokenmill.types import Json


def recipe_for(base: Definition, recipe: Recipe) -> Recipe:
    """`recipe` with all the tokens that `base` relies on. Fails if those alone would not fit."""
    spec, reserved, alphabet = base.spec, base.reserved_tokens(), recipe.initial_alphabet
    if spec.is_byte_level and spec.model.has_pieces:
        if lookalikes := [token for token in spec.specials if len(token) == 1 and token in BYTE_CHARACTERS]:
            raise UsageError(
                f"the special token {lookalikes[0]!r} would share its id with a byte of ordinary text; "
                "choose a longer spelling"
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


def extensible(base: Definition, add: int) -> Definition:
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


def with_new_specials(base: Definition, specials: list[AddedToken]) -> Definition:
    """An `extensible` base with more special tokens. One that it had as an ordinary token would change old ids."""
    known, names = base.spec.model.ids, dict.fromkeys(token.content for token in specials)
    if ordinary := [name for name in names if name in known and name not in base.spec.added]:
        raise UsageError(f"{ordinary[0]!r} is an ordinary token of this tokenizer already; choose another spelling")
    model = base.spec.model.with_tokens(numbered([name for name in names if name not in known], base.spec.id_count))
    return replace(base, spec=replace(base.spec, model=model)).with_specials(specials)


def assemble(base: Definition, model: Model, history: Json, old: Definition | None = None) -> Definition:
    """`base` round a trained model. If that extends an `old` one, each new token is spelled in old ids."""
    made = Definition(base.spec.with_model(model), base.config, history)
    if old is None:
        return made
    spell, first = extender(model).speller(old.spec.model, model), old.spec.id_count
    added = sorted((index, token) for token, index in model.ids.items() if index >= first)
    as_text = old.spec.in_library() if base.spec.id_count > first else None

    def pieces(token: str) -> list[int]:
        """A special token is not in the model's spelling."""
        return (
            as_text.encode(token, add_special_tokens=False).ids
            if as_text and token in base.spec.added
            else spell(token)
        )

    new_tokens = [{"id": index, "token": token, "pieces": pieces(token)} for index, token in added]
    return replace(made, history=history | {"new_tokens": len(new_tokens)}, new_tokens=new_tokens)
