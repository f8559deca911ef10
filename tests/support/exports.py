"""Small stores with a real tokenizer, and exports of them in batches that are smaller still."""

from support.masks import make_chat_store
from support.stores import make_store, small_tokenizer

from tokenmill.api.export import export
from tokenmill.execution.resources import Resources


def with_eos(documents):
    return [[*ids, 0] if ids else [] for ids in documents]


def real_store(path, documents, masks=None, **options):
    """One whose tokenizer can be loaded, and has the special token 0."""
    options = {"vocab_size": 1000, "tokenizer": small_tokenizer().to_str().encode(), "part_tokens": 60} | options
    return make_chat_store(path, documents, masks, **options) if masks else make_store(path, documents, **options)


def run(source, out, to, threads=1, batch_bytes=58, **options):
    return export(source, out, to=to, memory=Resources(threads, 300 << 20, batch_bytes, part_tokens=100), **options)
