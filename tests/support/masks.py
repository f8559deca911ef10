"""Stores of conversations with chosen ids and loss masks."""

from support.stores import make_store

from tokenmill.store.manifest import ChatSettings


def random_masks(rng, count):
    """Prompts and answers in turn. Some conversations are empty, have no answer, or end with a prompt."""
    return [[turn % 2 for turn in range(rng.randrange(8)) for _ in range(rng.randint(1, 6))] for _ in range(count)]


def make_chat_store(path, documents, masks, *, loss="assistant", **options):
    return make_store(path, documents, masks=masks, chat=ChatSettings(loss, None, {}, {}), **options)
