"""What the ids of a store mean, and whether those of two stores mean the same."""

import tempfile
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import orjson

from tokenmill import progress
from tokenmill.errors import UsageError
from tokenmill.files.folders import folder_at
from tokenmill.pretokenize.unicode_names import describe_difference
from tokenmill.store.manifest import SPEC, is_plain_name
from tokenmill.store.store import Store

if TYPE_CHECKING:
    from tokenmill.tokenizer.tokenizer import Tokenizer

# The post-processor is not among these, since a store records its BOS and EOS as ids.
DECIDING_FIELDS = ("model", "added_tokens", "normalizer", "pre_tokenizer")


def tokenizer_of(store: Store) -> "Tokenizer":
    """It is loaded from a checked copy, since the store may be remote."""
    from tokenmill.tokenizer.tokenizer import Tokenizer

    with tempfile.TemporaryDirectory(prefix="tokenmill-") as copy:
        for name in filter(is_plain_name, store.manifest.settings.tokenizer):
            folder_at(copy).write(name, store.tokenizer_file(name))
        return Tokenizer.load(copy)


def require_one_tokenizer(stores: Mapping[str, Store]) -> None:
    """The keys name the stores in the error. Tokenizers are read only if their checksums differ."""
    (first_name, first), *others = stores.items()
    alike = {_key(first)}
    for name, store in others:
        if _key(store) not in alike:
            field = differing_field(first.tokenizer_file(SPEC), store.tokenizer_file(SPEC), DECIDING_FIELDS)
            if field or store.manifest.settings.vocab_size != first.manifest.settings.vocab_size:
                raise UsageError(
                    f"{first_name} and {name} were made with different tokenizers (their {field or 'vocab_size'} "
                    "differs), so their ids do not mean the same; tokenize both with one"
                )
            alike.add(_key(store))


def note_other_framing(stores: Sequence[Store]) -> None:
    """Speaks up if documents begin or end with other tokens in one store than in another, or are split otherwise.

    Conversations are left out, since their template frames them.
    """
    if difference := compare_tables(stores):
        progress.note(f"these stores were made with {difference}")
    plain = [store for store in stores if store.manifest.settings.chat is None]
    for option in ("bos", "eos"):
        ids = [getattr(store.manifest.settings, option) for store in plain]
        if other := next((at for at, found in enumerate(ids) if found != ids[0]), None):
            progress.note(
                f"{plain[0].folder} was made with {option}={ids[0]}, but {plain[other].folder} with {ids[other]}"
            )


def compare_tables(stores: Sequence[Store]) -> str | None:
    """How the Unicode tables differ that made these stores. Those of imported ids are not known."""
    settings = (store.manifest.settings for store in stores)
    return describe_difference(*(each.unicode_tables for each in settings if each.made_by != "import"))


def differing_field(one: bytes, other: bytes, fields: tuple[str, ...] | None = None) -> str | None:
    """The first of `fields`, by default of all, in which two JSON objects differ."""
    first, second = orjson.loads(one), orjson.loads(other)
    return next((name for name in fields or first | second if first.get(name) != second.get(name)), None)


def _key(store: Store) -> tuple[Any, ...]:
    return store.manifest.settings.tokenizer[SPEC], store.manifest.settings.vocab_size
