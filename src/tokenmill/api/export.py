"""Writes token stores or a tokenizer in another tool's format. The format says which of the two is meant."""

import os
from typing import Any

from tokenmill import progress
from tokenmill.api.info import is_token_store
from tokenmill.dataset.tokens import Tokens
from tokenmill.errors import UsageError, require_choice
from tokenmill.execution.resources import Resources
from tokenmill.export.stores import FORMATS as TOKEN_FORMATS
from tokenmill.export.stores import export_tokens
from tokenmill.store.manifest import TOKENIZER
from tokenmill.tokenizer.convert.export import FORMATS as TOKENIZER_FORMATS
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.types import Json


def export(
    sources: list[str],
    out: str,
    *,
    to: str,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    quiet: bool = False,
    **options: Any,
) -> Json:
    """`options` are those of `export_tokens`. A store that is exported as a tokenizer gives its own."""
    with progress.quietly(quiet):
        resources = Resources.of(threads, memory)
        if require_choice("--to", to, (*TOKEN_FORMATS, *TOKENIZER_FORMATS)) in TOKEN_FORMATS:
            return export_tokens(Tokens.open(*sources), out, to=to, overwrite=overwrite, resources=resources, **options)
        source, *others = sources
        if extra := others or [f"--{name.replace('_', '-')}" for name in options]:
            raise UsageError(f"--to {to} writes one tokenizer, so leave out {', '.join(extra)}")
        tokenizer = os.path.join(source, TOKENIZER) if is_token_store(source) else source
        return export_tokenizer(tokenizer, out, to=to, overwrite=overwrite)
