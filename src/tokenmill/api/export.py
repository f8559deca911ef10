"""Writes tokens or a tokenizer in another tool's format. The format says which of the two is meant."""

import os
from collections.abc import Sequence
from typing import Any

from tokenmill import progress
from tokenmill.api.commands import is_saved_mix, is_token_store
from tokenmill.dataset.blocks import Blocks, packing_of
from tokenmill.dataset.mixing import Mix, sources_of
from tokenmill.dataset.tokens import Tokens, reader_of
from tokenmill.errors import UsageError, require_choice
from tokenmill.execution.resources import Resources
from tokenmill.exports.stores import export_tokens
from tokenmill.exports.writing import FORMATS as TOKEN_FORMATS
from tokenmill.files.folders import folder_at
from tokenmill.store.manifest import TOKENIZER
from tokenmill.store.saved_view import holds_view
from tokenmill.store.vocabulary import tokenizer_of
from tokenmill.tokenizer.convert.export import FORMATS as TOKENIZER_FORMATS
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.types import Json


def export(
    source: Any,
    output: str | os.PathLike[str],
    *,
    to: str,
    block_size: int | None = None,
    packing: str | None = None,
    last: str | None = None,
    overlong: str | None = None,
    weights: Sequence[float] | None = None,
    seed: int | None = None,
    validation: float | None = None,
    tokenizer_name: str | None = None,
    on_error: str | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    memory: int | str | None = None,
    quiet: bool = False,
) -> Json:
    """Writes `source` for another tool, and gives a summary that is ready for JSON.

    Args:
        source: For a trainer's format: the path of a store or view, a list of such, the path of a saved mix, `Tokens`,
            `Blocks` or a `Mix`. For a tokenizer's format: whatever `Tokenizer.load` takes, or any of those, which gives
            its own tokenizer.
        to: `"arrow"`, `"megatron"`, `"megatron-bridge"`, `"olmo"`, `"nanotron"`, `"llmc"` or `"nanogpt"`; for text
            with its kept columns, `"jsonl"` or `"parquet"`; or `"sentencepiece"`, `"tiktoken"` or `"gguf"`.
        block_size: Writes blocks of so many tokens, filled by `packing`, `last` and `overlong` as in `Tokens.blocks`.
        weights: Shuffles, with such a share for each store.
        seed: Shuffles by this seed. It also chooses what `validation` holds out.
        validation: Holds out such a share of the documents, in the format's own validation files.
        tokenizer_name: The Hub id or path from which nanotron is to load the tokenizer.
        on_error: For a text that the tokenizer cannot give back exactly: `"fail"`, the default, `"skip"` it, or
            `"replace"` it by what it decodes to.
    """
    options: Json = {"block_size": block_size, "packing": packing, "last": last, "overlong": overlong}
    options |= {"weights": weights, "seed": seed, "validation": validation, "tokenizer_name": tokenizer_name}
    options |= {"on_error": on_error}
    sources = list(source) if isinstance(source, list | tuple) and source else [source]
    with progress.quietly(quiet):
        if len(sources) == 1 and is_saved_mix(sources[0]):
            sources = [Mix.load(sources[0])]
        resources = Resources.of(threads, memory)
        if require_choice("--to", to, (*TOKEN_FORMATS, *TOKENIZER_FORMATS)) in TOKEN_FORMATS:
            return export_tokens(_open(sources), output, to=to, overwrite=overwrite, resources=resources, **options)
        given = [f"--{name.replace('_', '-')}" for name, value in options.items() if value is not None]
        if extra := [*map(str, sources[1:]), *given]:
            raise UsageError(f"--to {to} writes one tokenizer, so leave out {', '.join(extra)}")
        return export_tokenizer(_find_tokenizer(sources[0]), output, to=to, overwrite=overwrite)


def _open(sources: list[Any]) -> Tokens | Blocks | Mix:
    if len(sources) == 1 and isinstance(sources[0], Tokens | Blocks | Mix):
        return sources[0]
    if not all(isinstance(each, str | os.PathLike) for each in sources):
        raise UsageError(
            "give export one Tokens, Blocks or Mix, or the paths of token stores; join several with Tokens.open or mix"
        )
    return Tokens.open(*sources)


def _find_tokenizer(source: Any) -> Any:
    if isinstance(source, str | os.PathLike) and is_token_store(os.fspath(source)):
        if not holds_view(folder_at(source)):
            return os.path.join(source, TOKENIZER)
        source = Tokens.open(source)
    if isinstance(source, Mix):
        source = next(iter(sources_of(source).values()))
    if isinstance(source, Blocks):
        return tokenizer_of(packing_of(source).reader.stores[0])
    return tokenizer_of(reader_of(source).stores[0]) if isinstance(source, Tokens) else source
