"""llama.cpp's pre-tokenizers. A GGUF file holds no regex, only one of these names."""

from typing import NamedTuple

from tokenmill.spec.patterns import DEEPSEEK, GPT2, LLAMA3, O200K, QWEN2, QWEN3_5, TEKKEN

DIGIT = r"\p{N}"
BLOOM = r" ?[^(\s|[.,!?…。，、।۔،])]+"
SUPERWORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"

_CASES = "llama.cpp tells upper from lower case only in ASCII, so it may split a word of mixed case differently"
_MARKS = (
    "use llama.cpp 1.0.0 at commit f5e6915c2, or later: 0.5.0 and older builds, such as 9222, split words at combining "
    "marks, and so give other ids for scripts such as Hindi and Thai"
)
_ZONOS = "use llama.cpp 1.0.0 at commit f5e6915c2, or later: 0.5.0 and older builds lack the name zonos3"


class PreTokenizer(NamedTuple):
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
