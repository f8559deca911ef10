"""For nanotron: datatrove's `.ds` file of ids, with its index and metadata."""

import numpy as np

from tokenmill import progress
from tokenmill.errors import UsageError
from tokenmill.exports.writing import TRAIN, Export, Text
from tokenmill.store.manifest import TOKENIZER
from tokenmill.types import Json


def write_documents(export: Export, split: str, text: Text) -> Json:
    """The reader searches subfolders too, so neither split's folder may lie inside the other's."""
    name, tokenizer = f"{export.folder(split)}data.ds", export.tokenizer_name or str(export.target.root / TOKENIZER)
    if "|" in tokenizer or "\n" in tokenizer:
        raise UsageError(f"nanotron's metadata cannot name a tokenizer with '|' or a line end: {tokenizer!r}")
    export.write_ids(name, text)
    documents = position = 0
    with export.target.create(f"{name}.index") as file, progress.phase("writing the index"):
        for lengths in export.lengths(text):
            # The reader's positions go wrong if an end is repeated, so empty documents are left out.
            file.write((lengths[lengths > 0].cumsum() + position).astype("<u8").data)
            documents, position = documents + int(np.count_nonzero(lengths)), position + int(lengths.sum())
    lines = [f"{tokenizer}|{np.dtype(export.dtype).itemsize}", str(text.tokens), _format_tokens(text.tokens)]
    export.target.write(f"{name}.metadata", "\n".join(lines).encode(errors="surrogateescape"))
    if split == TRAIN and not export.tokenizer_name:
        progress.note(f"any other export for the same nanotron run needs --tokenizer-name {tokenizer!r}")
    return {"documents": documents, "tokenizer": tokenizer}


def _format_tokens(tokens: int) -> str:
    """As datatrove prints a count, with the unit T."""
    thousands = min((len(str(tokens)) - 1) // 3, 5)
    return f"{tokens / 1000**thousands:.3g} {' kMGTP'[thousands].strip()}T"
