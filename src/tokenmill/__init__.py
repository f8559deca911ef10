"""From a huge corpus of long documents to a tokenizer and to training-ready token blocks.

The names in `__all__` are the whole public surface. Each is imported at first use, so that importing is instant.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenmill.errors import TokenmillError
from tokenmill.version import __version__ as __version__

_HOMES = {
    "Blocks": "dataset.blocks",
    "Corpus": "corpus.corpus",
    "Counts": "counts.counts",
    "Mix": "dataset.mixing",
    "Tokenizer": "tokenizer.tokenizer",
    "Tokens": "dataset.tokens",
    "collate": "dataset.batches",
    "collate_for": "huggingface.layouts",
    "compare": "api.compare",
    "count": "api.count",
    "decontaminate": "api.decontaminate",
    "dedup": "api.curate",
    "export": "api.export",
    "extend": "api.adapt",
    "mix": "dataset.mixing",
    "prepare": "huggingface.preparing",
    "prune": "api.adapt",
    "tokenize": "api.tokenize",
    "train": "api.train",
    "train_from_iterator": "huggingface.dropins",
    "train_new_from_iterator": "huggingface.dropins",
    "transplant": "huggingface.transplant",
}

__all__ = [
    "Blocks",
    "Corpus",
    "Counts",
    "Mix",
    "Tokenizer",
    "TokenmillError",
    "Tokens",
    "collate",
    "collate_for",
    "compare",
    "count",
    "decontaminate",
    "dedup",
    "export",
    "extend",
    "mix",
    "prepare",
    "prune",
    "tokenize",
    "train",
    "train_from_iterator",
    "train_new_from_iterator",
    "transplant",
]

if TYPE_CHECKING:
    from tokenmill.api.adapt import extend, prune
    from tokenmill.api.compare import compare
    from tokenmill.api.count import count
    from tokenmill.api.curate import dedup
    from tokenmill.api.decontaminate import decontaminate
    from tokenmill.api.export import export
    from tokenmill.api.tokenize import tokenize
    from tokenmill.api.train import train
    from tokenmill.corpus.corpus import Corpus
    from tokenmill.counts.counts import Counts
    from tokenmill.dataset.batches import collate
    from tokenmill.dataset.blocks import Blocks
    from tokenmill.dataset.mixing import Mix, mix
    from tokenmill.dataset.tokens import Tokens
    from tokenmill.huggingface.dropins import train_from_iterator, train_new_from_iterator
    from tokenmill.huggingface.layouts import collate_for
    from tokenmill.huggingface.preparing import prepare
    from tokenmill.huggingface.transplant import transplant
    from tokenmill.tokenizer.tokenizer import Tokenizer
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
        return getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
