"""For Megatron-LM: one `.bin` file of ids, and its index."""

from tokenmill import progress
from tokenmill.exports.writing import TRAIN, Export, Text
from tokenmill.store.megatron import index_bytes
from tokenmill.types import Json


def write_documents(export: Export, split: str, text: Text) -> Json:
    prefix = "data_text_document" if split == TRAIN else "valid_text_document"
    export.write_ids(f"{prefix}.bin", text)
    with export.target.create(f"{prefix}.idx") as file, progress.phase("writing the index"):
        file.writelines(index_bytes(lambda: export.lengths(text), export.dtype))
    return {"documents": text.documents, "prefix": str(export.target.path / prefix)}
