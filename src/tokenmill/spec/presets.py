"""The pipelines of well-known families, without their vocabularies. Importing this loads no kernel."""

import re
from collections.abc import Callable
from functools import partial

from tokenmill.spec import parts
from tokenmill.spec.base import Base, added_token, with_added_tokens
from tokenmill.spec.config import GENERIC_CLASS
from tokenmill.spec.parts import SPACE
from tokenmill.spec.patterns import LLAMA3, O200K, QWEN2
from tokenmill.types import Json

DEFAULT_PRESET = "llama3"
BERT_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]

_END_OF_TEXT = "<|endoftext|>"
_NO_AFFIXES = {"continuing_subword_prefix": "", "end_of_word_suffix": ""}


def preset(name: str) -> Base:
    return _MAKERS[name]()


def matching_preset(repository: str) -> str | None:
    """The preset with the pipeline that a model of this name is known to have."""
    name = repository.rpartition("/")[2].lower()
    return next((found for found, pattern in _FAMILIES if re.search(pattern, name)), None)


def _numbered(*tokens: str) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens)}


def _base(spec: Json, specials: dict[str, int], **config: object) -> Base:
    spec = with_added_tokens(spec, [added_token(token) for token in specials])
    return Base(spec, {**config, "tokenizer_class": GENERIC_CLASS})


def _byte_level(model: Json, regex: str | None, *after: Json, normalizer: Json | None = None) -> Json:
    splitter = [parts.split({"Regex": regex})] if regex else []
    return parts.document(
        model,
        normalizer=normalizer,
        pre_tokenizer=parts.sequence("pre_tokenizer", *splitter, parts.byte_level(use_regex=not regex)),
        post_processor=parts.sequence(
            "post_processor", parts.byte_level(add_prefix_space=True, trim_offsets=False), *after
        ),
        decoder=parts.byte_level(add_prefix_space=True),
    )


def _llama3() -> Base:
    bos, eos = ids = _numbered("<|begin_of_text|>", "<|end_of_text|>")
    spec = _byte_level(parts.bpe(vocab=ids, ignore_merges=True), LLAMA3, parts.surround([bos], [], ids))
    return _base(spec, ids, bos_token=bos, eos_token=eos)


def _gpt2() -> Base:
    ids = _numbered(_END_OF_TEXT)
    return _base(_byte_level(parts.bpe(vocab=ids, **_NO_AFFIXES), None), ids, eos_token=_END_OF_TEXT)


def _o200k() -> Base:
    ids = _numbered(_END_OF_TEXT)
    return _base(_byte_level(parts.bpe(vocab=ids, ignore_merges=True), O200K), ids, eos_token=_END_OF_TEXT)


def _qwen2() -> Base:
    ids = _numbered(_END_OF_TEXT, "<|im_start|>", "<|im_end|>")
    spec = _byte_level(parts.bpe(vocab=ids, **_NO_AFFIXES), QWEN2, normalizer={"type": "NFC"})
    return _base(spec, ids, eos_token=_END_OF_TEXT, pad_token=_END_OF_TEXT)


def _with_byte_fallback(ids: dict[str, int], bos: str, *, strip: bool, **components: Json | None) -> Json:
    return parts.document(
        parts.bpe(vocab=ids, unk_token="<unk>", fuse_unk=True, byte_fallback=True),
        post_processor=parts.surround([bos], [], ids),
        decoder=parts.piece_decoder(strip=strip),
        **components,
    )


def _llama_family(**components: Json | None) -> Base:
    unk, bos, eos = ids = _numbered("<unk>", "<s>", "</s>")
    spec = _with_byte_fallback(ids, bos, strip=True, **components)
    return _base(spec, ids, bos_token=bos, eos_token=eos, unk_token=unk)


def _gemma() -> Base:
    pad, eos, bos, unk = ids = _numbered("<pad>", "<eos>", "<bos>", "<unk>")
    splitter = parts.split({"String": " "}, "MergedWithPrevious")
    spec = _with_byte_fallback(ids, bos, strip=False, normalizer=parts.replace(" ", SPACE), pre_tokenizer=splitter)
    return _base(spec, ids, bos_token=bos, eos_token=eos, unk_token=unk, pad_token=pad)


def _bert() -> Base:
    pad, unk, cls, sep, mask = ids = _numbered("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
    spec = parts.document(
        {
            "type": "WordPiece",
            "unk_token": unk,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
        normalizer={
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        pre_tokenizer={"type": "BertPreTokenizer"},
        post_processor=parts.template([cls, "$A", sep], [cls, "$A", sep, "$B", sep], ids),
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
    roles = {"pad_token": pad, "unk_token": unk, "cls_token": cls, "sep_token": sep, "mask_token": mask}
    return _base(spec, ids, **roles, model_input_names=BERT_INPUTS)


def _unigram() -> Base:
    pad, eos, unk = ids = _numbered("<pad>", "</s>", "<unk>")
    spec = parts.document(
        {"type": "Unigram", "unk_id": ids[unk], "vocab": [[token, 0.0] for token in ids], "byte_fallback": False},
        normalizer={"type": "NFKC"},
        pre_tokenizer=parts.metaspace("always", splits=True),
        post_processor=parts.surround([], [eos], ids),
        decoder=parts.metaspace("always", splits=True),
    )
    return _base(spec, ids, eos_token=eos, unk_token=unk, pad_token=pad)


_MAKERS: dict[str, Callable[[], Base]] = {
    "llama3": _llama3,
    "gpt2": _gpt2,
    "o200k": _o200k,
    "qwen2": _qwen2,
    "llama2": partial(
        _llama_family, normalizer=parts.sequence("normalizer", parts.prepend_space(), parts.replace(" ", SPACE))
    ),
    "mistral": partial(_llama_family, pre_tokenizer=parts.metaspace("first", splits=False)),
    "gemma": _gemma,
    "bert": _bert,
    "unigram": _unigram,
}
PRESETS = tuple(_MAKERS)

_FAMILIES = (
    ("qwen2", r"qwen-?(1\.5|[23])"),
    ("llama3", r"llama-?3(?!\d*b)"),
    ("llama2", r"llama-?2|codellama|tinyllama"),
    ("mistral", r"mistral-7b|mixtral|^mistral$"),
    ("gemma", r"gemma"),
    ("gpt2", r"gpt-?2|phi-[12]"),
    ("o200k", r"gpt-oss|gpt-4o|o200k"),
    ("bert", r"^(distil)?bert\b(?!.*-cased)"),
)
