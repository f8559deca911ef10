"""The metadata of a GGUF file, where llama.cpp keeps a model's vocabulary.

The `gguf` package writes it. Reading is done here, since that package makes an array of every string, which takes
many seconds for a vocabulary, and refuses a model with a kind of tensor that is newer than itself.
"""

import struct
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

from tokenmill.errors import TokenmillError
from tokenmill.types import Json

MAGIC = b"GGUF"
KEY = "tokenizer.ggml."
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # By type.


def read_metadata(file: BinaryIO) -> Json:
    """Each key with its value. The tensors are never read. Raises ValueError if the file is damaged."""
    size = file.seek(0, 2)
    file.seek(len(MAGIC))

    def take(length: int) -> bytes:
        if length > size or len(content := file.read(length)) < length:
            raise ValueError("it ends inside its metadata")
        return content

    def number(length: int) -> int:
        return int.from_bytes(take(length), "little")

    def values(kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [take(number(8)).decode() for _ in range(count)]
        if kind == _ARRAY:
            return [values(number(4), number(8)) for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown type {kind}")
        content = take(count * struct.calcsize(f"<{_NUMBERS[kind]}"))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", content))

    if (version := number(4)) not in _VERSIONS:
        raise ValueError(f"its version is {version}, and tokenmill reads little-endian files of versions 2 and 3")
    _tensors, keys = number(8), number(8)
    return {values(_STRING, 1)[0]: values(number(4), 1)[0] for _ in range(keys)}


def vocabulary_file(metadata: Json, chat_template: Any) -> bytes:
    """A file with no tensors. Whole numbers are unsigned, but signed in a list, as llama.cpp wants them."""
    try:
        import gguf
    except ImportError as error:
        raise TokenmillError("writing GGUF needs the gguf package; run: pip install 'tokenmill[gguf]'") from error
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder, "vocabulary"), "llama")  # Any architecture would do.
        adders = {str: writer.add_string, bool: writer.add_bool, int: writer.add_uint32}
        for key, value in metadata.items():
            adders.get(type(value), writer.add_array)(key, value)
        if chat_template:
            writer.add_chat_template(chat_template)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(folder, "vocabulary").read_bytes()
