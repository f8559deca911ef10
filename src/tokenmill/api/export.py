"""Writes a token store or a tokenizer in another tool's format. The format says which of the two is meant."""

import os
from typing import Any

from tokenmill import progress
from tokenmill.api.info import is_token_store
from tokenmill.dataset.tokens import Tokens
from tokenmill.errors import UsageError, require_choice
from tokenmill.execution.resources import Resources
from tokenmill.export.formats import FORMATS as TOKEN_FORMATS
from tokenmill.export.formats import export_tokens
from tokenmill.store.manifest import TOKENIZER
from tokenmill.tokenizer.convert.export import FORMATS as TOKENIZER_FORMATS
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.types import Json


def export(
    source: str,
    out: str,
    *,
    to: str,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    quiet: bool = False,
    **blocks: Any,
) -> Json:
    """`blocks` are `block_size`, `packing` and `last`. A store that is exported as a tokenizer gives its own."""
    with progress.quietly(quiet):
        resources = Resources.of(threads, memory)
        if require_choice("--to", to, (*TOKEN_FORMATS, *TOKENIZER_FORMATS)) in TOKEN_FORMATS:
            return export_tokens(Tokens.open(source), out, to=to, overwrite=overwrite, resources=resources, **blocks)
        if blocks:
            raise UsageError(f"--to {to} writes a tokenizer, so leave out --block-size, --packing and --last")
        tokenizer = os.path.join(source, TOKENIZER) if is_token_store(source) else source
        return export_tokenizer(tokenizer, out, to=to, overwrite=overwrite)
