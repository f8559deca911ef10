"""Writes a tokenizer in the format of another library, once that library has given the same ids with it."""

import os
from pathlib import Path
from typing import Any

from tokenmill import progress
from tokenmill.errors import TokenmillError, local_path, require_choice
from tokenmill.files.local import write_file, writing
from tokenmill.tokenizer.check import Conversion, UnsupportedByFormat
from tokenmill.tokenizer.convert import to_gguf, to_sentencepiece, to_tiktoken
from tokenmill.tokenizer.folder import check_writable, read_bytes
from tokenmill.tokenizer.tokenizer import Tokenizer, get_definition
from tokenmill.types import Json

_EXPORTERS = {"sentencepiece": to_sentencepiece, "tiktoken": to_tiktoken, "gguf": to_gguf}
FORMATS = tuple(_EXPORTERS)
_MARKED_WITHIN = 1 << 28  # No export is larger. A whole model may be, and is not read to its end.


def export_tokenizer(tokenizer: Any, out: str | os.PathLike[str], *, to: str, overwrite: bool = False) -> Json:
    """`out` is the file to write if it has the format's suffix, and otherwise a folder to write in."""
    exporter = _EXPORTERS[require_choice("to", to, FORMATS)]
    paths = _choose_paths(local_path("out", out), exporter.SUFFIXES)
    folder = paths[exporter.SUFFIXES[0]].parent
    check_writable(folder)
    if existing := {suffix: read_bytes(path, _MARKED_WITHIN) for suffix, path in paths.items() if path.exists()}:
        first = paths[next(iter(existing))]
        if not exporter.is_own(existing):
            raise TokenmillError(f"{first} exists, and tokenmill replaces only what it wrote; choose another place")
        if not overwrite:
            raise TokenmillError(f"{first} exists; choose another place, or pass --overwrite")
    tokenizer = Tokenizer.load(tokenizer)
    try:
        with progress.phase(f"converting to {to}"):
            conversion = exporter.convert(get_definition(tokenizer))
        checker = conversion.checker or to
        ties = _compare(tokenizer, conversion, checker)
    except UnsupportedByFormat as reason:
        raise TokenmillError(f"the {to} format cannot express this tokenizer: {reason}; keep tokenizer.json") from None
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for suffix, content in reversed(conversion.files.items()):  # The main file comes last.
        write_file(paths[suffix], content)
    differences = conversion.differences + ["of two splits with the same score, it may pick the other"] * bool(ties)
    for difference in differences:
        progress.note(f"one known difference: {difference}")
    files = [str(path) for path in paths.values()]
    remark = f"; {conversion.remark}" if conversion.remark else ""
    progress.note(f"wrote {' and '.join(files)}, checked with {checker} on {len(conversion.texts):,} texts{remark}")
    return {
        "format": to,
        "files": files,
        "vocab_size": tokenizer.vocab_size,
        "texts_checked": len(conversion.texts),
        "differences": differences,
    }


def _choose_paths(out: Path, suffixes: tuple[str, ...]) -> dict[str, Path]:
    stem = out.with_suffix("") if out.suffix == suffixes[0] and not out.is_dir() else out / "tokenizer"
    return {suffix: stem.with_name(stem.name + suffix) for suffix in suffixes}


def _compare(tokenizer: Tokenizer, conversion: Conversion, name: str) -> int:
    """Fails unless the ids agree. Returns the number of texts on which they differ only by a tie."""
    ties = 0
    with progress.phase(f"checking with {name}", len(conversion.texts), "texts") as phase:
        for text, ids in zip(conversion.texts, tokenizer.encode_batch(conversion.texts), strict=True):
            ours, theirs = ids.tolist(), conversion.encode(text)
            if ours != theirs and not conversion.is_tie(ours, theirs):
                raise UnsupportedByFormat(f"{name} would encode {text[:40]!r} as {theirs[:12]}, not {ours[:12]}")
            ties += ours != theirs
            phase.advance()
    return ties
