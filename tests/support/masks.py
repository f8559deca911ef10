"""Stores of conversations with chosen ids and loss masks."""

from dataclasses import replace
from itertools import chain, islice

from support.stores import make_store

from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.store.manifest import MANIFEST, ChatSettings, digest


def random_masks(rng, count):
    """Prompts and answers in turn. Some conversations are empty, have no answer, or end with a prompt."""
    return [[turn % 2 for turn in range(rng.randrange(8)) for _ in range(rng.randint(1, 6))] for _ in range(count)]


def make_chat_store(path, documents, masks, *, loss="assistant", **options):
    manifest, flags, parts = reader_of(make_store(path, documents, **options)).stores[0].manifest, chain(*masks), []
    for part in manifest.parts:
        (path / f"{part.name}.mask").write_bytes(content := bytes(islice(flags, part.tokens)))
        parts.append(part._replace(mask_xxh3=digest(content)))
    settings = replace(manifest.settings, chat=ChatSettings(loss, None, {}, {}))
    (path / MANIFEST).write_bytes(replace(manifest, settings=settings, parts=parts).to_bytes())
    return Tokens.open(path)
