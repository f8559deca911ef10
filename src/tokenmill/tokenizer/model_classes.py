"""Says where a tokenizer class of transformers would split text differently from the tokenizer.json beside it.

From version 5 on, such a class takes only the vocabulary from the file, and builds a pipeline of its own. SmolLM2's
folder names GPT2Tokenizer, for example, which lacks the file's step that splits off digits.
"""

from pathlib import Path

from tokenmill import progress
from tokenmill.spec.config import Config
from tokenmill.spec.library import words_of
from tokenmill.spec.models import Bpe
from tokenmill.spec.patterns import QWEN2, QWEN3_5
from tokenmill.spec.presets import byte_level
from tokenmill.spec.spec import Spec
from tokenmill.spec.steps import SPACE, ByteLevel, Metaspace, Other, chain

PROBES = ("Steps:\n\n1. Boil", " indented", "in 12345, DON'T (go)", "e\u0301 क्षि")
_NFC = Other("NFC")


def note_class_difference(spec: Spec, config: Config, path: Path) -> None:
    """Says so, with an example, if the class that `config` names is known to differ from `spec`."""
    name = str(config.settings.get("tokenizer_class")).removesuffix("Fast")
    rebuilt = _pipeline_of(name, config.settings.get("add_prefix_space"))
    # AutoTokenizer itself passes over a LlamaTokenizer whose file is byte-level.
    if rebuilt is None or rebuilt.is_byte_level != spec.is_byte_level:
        return
    ours, theirs = spec.text_steps().in_library(), rebuilt.text_steps().in_library()
    if text := next((text for text in PROBES if words_of(ours, text) != words_of(theirs, text)), None):
        progress.note(
            f"tokenmill follows {path}, but the {name} of transformers 5 does not, and splits {text!r} differently; "
            "there, load the folder with PreTrainedTokenizerFast.from_pretrained"
        )


def _pipeline_of(name: str, add_prefix_space: object) -> Spec | None:
    """What the class builds, as of transformers 5.27. None for the other classes."""
    in_bytes = ByteLevel(add_prefix_space=bool(add_prefix_space))
    match name.removesuffix("Tokenizer"):
        case "GPT2" | "CodeGen" | "Roberta":
            return Spec(pre_tokenizer=in_bytes)
        case "GPTNeoX":
            return Spec(normalizer=_NFC, pre_tokenizer=in_bytes)
        case "Cohere":
            digits = Other("Digits", {"individual_digits": True})
            return Spec(normalizer=_NFC, pre_tokenizer=chain("pretokenizers", digits, in_bytes))
        case "Qwen2":
            return byte_level(Bpe(), [QWEN2], normalizer=_NFC)
        case "Qwen3_5":
            return byte_level(Bpe(), [QWEN3_5], normalizer=_NFC)
        case "Llama":
            return Spec(pre_tokenizer=Metaspace(SPACE, "never" if add_prefix_space is False else "first", split=False))
    return None
