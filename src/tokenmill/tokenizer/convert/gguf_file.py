"""The metadata of a GGUF file, where llama.cpp keeps a model's vocabulary.

The `gguf` package writes it. Reading is done here, since that package makes an array of every string, which takes
many seconds for a vocabulary, and refuses a model with a kind of tensor that is newer than itself.
"""

import struct
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.spec.steps import DEEPSEEK, GPT2, LLAMA3, O200K, QWEN2, QWEN3_5, SUPERWORDS, TEKKEN
from tokenmill.types import Json

MAGIC = b"GGUF"
KEY = "tokenizer.ggml."
_VERSIONS = (2, 3)
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # By type.

DIGIT = r"\p{N}"
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"

_CASES = "llama.cpp tells upper from lower case only in ASCII, so it may split a word of mixed case differently"
_MARKS = (
    "use llama.cpp 1.0.0 at commit f5e6915c2, or later: 0.5.0 and older builds, such as 9222, split words at combining "
    "marks, and so give other ids for scripts such as Hindi and Thai"
)
_ZONOS = "use llama.cpp 1.0.0 at commit f5e6915c2, or later: 0.5.0 and older builds lack the name zonos3"


class PreTokenizer(NamedTuple):
    """One of llama.cpp's pre-tokenizers. A GGUF file holds no regex, only one of these names."""

    names: tuple[str, ...]  # They mean the same. The first is the one to write.
    regexes: tuple[str, ...]  # Each splits what the one before it left.
    ignore_merges: bool = False
    adds_bos: bool = False  # Unless the file says otherwise.
    differences: tuple[str, ...] = ()  # From what the regexes say.


PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2", "roberta-bpe", "modern-bert", "mpt", "olmo", "jais"), (GPT2,)),
    PreTokenizer(("smollm", "starcoder", "command-r", "refact", "codeshell", "exaone"), (DIGIT, GPT2)),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"), (LLAMA3,), True, True),
    PreTokenizer(("dbrx", "smaug-bpe", "chatglm-bpe"), (LLAMA3,)),
    PreTokenizer(("glm4", "glm5"), (LLAMA3,), True),
    PreTokenizer(("qwen2", "deepseek-r1-qwen", "stablelm2", "hunyuan"), (QWEN2,)),
    PreTokenizer(("qwen35",), (QWEN3_5,)),
    PreTokenizer(("deepseek-v3", "hunyuan-dense"), DEEPSEEK),
    PreTokenizer(("gpt-4o", "llama4", "minimax-m2"), (O200K,), differences=(_MARKS, _CASES)),
    PreTokenizer(("tekken",), (TEKKEN,), True, True, (_MARKS, _CASES)),
    PreTokenizer(("bloom", "poro-chat", "gpt3-finnish"), (BLOOM,)),
    PreTokenizer(("zonos3",), (SUPERWORDS,), differences=(_ZONOS,)),
)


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


def write_vocabulary(metadata: Json, chat_template: Any) -> bytes:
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
