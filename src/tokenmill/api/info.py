"""Describes whatever tokenmill made at a path."""

import os

from tokenmill import progress
from tokenmill.counts.counts import summary_of_file
from tokenmill.counts.parquet import is_counts_file
from tokenmill.dataset.tokens import Tokens
from tokenmill.errors import TokenmillError
from tokenmill.storage.folders import folder_at
from tokenmill.store.manifest import JOB, MANIFEST
from tokenmill.store.saved_view import RECORD as VIEW
from tokenmill.tokenizer.folder import RECORD, SPEC
from tokenmill.tokenizer.tokenizer import Tokenizer
from tokenmill.types import Json


def info(path: str, *, quiet: bool = False) -> Json:
    """The summary of a token store, a saved view, a counts file or a tokenizer."""
    with progress.quietly(quiet):
        if path.endswith(".parquet") or ("://" not in path and is_counts_file(path)):
            return summary_of_file(path)
        if is_token_store(path):
            return Tokens.open(path).summary
        if os.path.isdir(path) and not any(name.endswith((SPEC, RECORD, ".model")) for name in os.listdir(path)):
            raise TokenmillError(f"{path} holds no tokenizer and no token store; give the -o of an earlier command")
        return Tokenizer.load(path).summary


def is_token_store(path: str) -> bool:
    """Finished or not, or a saved view. Tokenizers are never at URLs."""
    return "://" in path or any(folder_at(path).size(name) is not None for name in (MANIFEST, JOB, VIEW))
