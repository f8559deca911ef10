"""The pipelines of well-known families, without their vocabularies. Importing this loads no kernel."""

import re
from collections.abc import Callable, Sequence
from functools import partial

from tokenmill.spec import steps
from tokenmill.spec.definition import GENERIC_CLASS, Config, Definition
from tokenmill.spec.models import Bpe, Unigram, WordPiece, number_tokens
from tokenmill.spec.spec import AddedToken, Spec
from tokenmill.spec.steps import (
    DEEPSEEK,
    GPT2,
    LLAMA3,
    O200K,
    QWEN2,
    QWEN3_5,
    SPACE,
    TEKKEN,
    ByteLevel,
    Metaspace,
    Other,
    Regex,
    Replace,
    Split,
    Step,
    Template,
    chain,
)

DEFAULT_PRESET = "llama3"
BERT_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]

_END_OF_TEXT = "<|endoftext|>"
_GENERIC = {"tokenizer_class": GENERIC_CLASS}
_MARK_SPACES = Replace(" ", SPACE)
_bpe_with_empty_affixes = partial(Bpe, continuing_subword_prefix="", end_of_word_suffix="")


def preset(name: str) -> Definition:
    return _MAKERS[name]()


def match_preset(repository: str) -> str | None:
    """The preset with the pipeline that a model of this name is known to have."""
    name = repository.rpartition("/")[2].lower()
    return next((found for found, pattern in _FAMILIES if re.search(pattern, name)), None)


def _define(spec: Spec, **config: object) -> Definition:
    """The few tokens of a preset's model are its special ones."""
    return Definition(spec.with_added(map(AddedToken, spec.model.ids)), Config(config | _GENERIC))


def build_byte_level(model: Bpe, regexes: Sequence[str], *after: Step, normalizer: Step | None = None) -> Spec:
    """Splits by each regex in turn, or by GPT-2's if there is none. `after` are further post-processors."""
    if regexes and regexes[-1] == GPT2:
        regexes, use_regex = regexes[:-1], True
    else:
        use_regex = not regexes
    splitter = chain("pretokenizers", *(Split(Regex(regex)) for regex in regexes), ByteLevel(use_regex=use_regex))
    processor = chain("processors", ByteLevel(add_prefix_space=True, trim_offsets=False), *after)
    return Spec(model, normalizer, splitter, processor, ByteLevel(add_prefix_space=True))


def _llama3() -> Definition:
    bos, eos = ids = number_tokens(["<|begin_of_text|>", "<|end_of_text|>"])
    spec = build_byte_level(Bpe(vocab=ids, ignore_merges=True), [LLAMA3], Template.surround([bos], [], ids))
    return _define(spec, bos_token=bos, eos_token=eos)


def _gpt2() -> Definition:
    return _define(build_byte_level(_bpe_with_empty_affixes(vocab={_END_OF_TEXT: 0}), []), eos_token=_END_OF_TEXT)


def _o200k() -> Definition:
    return _define(build_byte_level(Bpe(vocab={_END_OF_TEXT: 0}, ignore_merges=True), [O200K]), eos_token=_END_OF_TEXT)


def _qwen(regex: str) -> Definition:
    model = _bpe_with_empty_affixes(vocab=number_tokens([_END_OF_TEXT, "<|im_start|>", "<|im_end|>"]))
    return _define(
        build_byte_level(model, [regex], normalizer=Other("NFC")), eos_token=_END_OF_TEXT, pad_token=_END_OF_TEXT
    )


def _deepseek() -> Definition:
    names = ["begin▁of▁sentence", "end▁of▁sentence", "▁pad▁"]
    bos, eos, pad = ids = number_tokens([f"<\uff5c{name}\uff5c>" for name in names])  # Between full-width bars.
    spec = build_byte_level(Bpe(vocab=ids), DEEPSEEK, Template.surround([bos], [], ids))
    return _define(spec, bos_token=bos, eos_token=eos, pad_token=pad)


def _tekken() -> Definition:
    unk, bos, eos = ids = number_tokens(["<unk>", "<s>", "</s>"])
    spec = build_byte_level(Bpe(vocab=ids, ignore_merges=True), [TEKKEN], Template.surround([bos], [], ids))
    return _define(spec, bos_token=bos, eos_token=eos, unk_token=unk)


def _build_sentencepiece(
    ids: dict[str, int], bos: str, normalizer: Step | None, splitter: Step | None, strip: bool
) -> Spec:
    model = Bpe(vocab=ids, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    return Spec(model, normalizer, splitter, Template.surround([bos], [], ids), steps.build_piece_decoder(strip=strip))


def _llama_family(normalizer: Step | None = None, splitter: Step | None = None) -> Definition:
    unk, bos, eos = ids = number_tokens(["<unk>", "<s>", "</s>"])
    spec = _build_sentencepiece(ids, bos, normalizer, splitter, strip=True)
    return _define(spec, bos_token=bos, eos_token=eos, unk_token=unk)


def _gemma() -> Definition:
    pad, eos, bos, unk = ids = number_tokens(["<pad>", "<eos>", "<bos>", "<unk>"])
    spec = _build_sentencepiece(ids, bos, _MARK_SPACES, Split(" ", "MergedWithPrevious"), strip=False)
    return _define(spec, bos_token=bos, eos_token=eos, unk_token=unk, pad_token=pad)


def _bert(*, lowercase: bool) -> Definition:
    pad, unk, cls, sep, mask = ids = number_tokens(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    template = Template.of([cls, "$A", sep], [cls, "$A", sep, "$B", sep], ids)
    decoder = Other("WordPiece", {"prefix": "##", "cleanup": True})
    spec = Spec(WordPiece(vocab=ids), Other("BertNormalizer", cleaning), Other("BertPreTokenizer"), template, decoder)
    roles = {"pad_token": pad, "unk_token": unk, "cls_token": cls, "sep_token": sep, "mask_token": mask}
    return _define(spec, **roles, model_input_names=BERT_INPUTS)


def _unigram() -> Definition:
    pad, eos, unk = ids = number_tokens(["<pad>", "</s>", "<unk>"])
    model = Unigram(ids[unk], [(token, 0.0) for token in ids])
    spec = Spec(model, Other("NFKC"), Metaspace(), Template.surround([], [eos], ids), Metaspace())
    return _define(spec, eos_token=eos, unk_token=unk, pad_token=pad)


_MAKERS: dict[str, Callable[[], Definition]] = {
    "llama3": _llama3,
    "gpt2": _gpt2,
    "o200k": _o200k,
    "qwen2": partial(_qwen, QWEN2),
    "qwen3.5": partial(_qwen, QWEN3_5),
    "deepseek": _deepseek,
    "tekken": _tekken,
    "llama2": partial(_llama_family, normalizer=chain("normalizers", steps.Prepend(SPACE), _MARK_SPACES)),
    "mistral": partial(_llama_family, splitter=Metaspace(prepend_scheme="first", split=False)),
    "gemma": _gemma,
    "bert": partial(_bert, lowercase=True),
    "bert-cased": partial(_bert, lowercase=False),
    "unigram": _unigram,
}
PRESETS = tuple(_MAKERS)

_FAMILIES = (
    ("qwen3.5", r"qwen-?3\.[5-9](?!\d*b)"),
    ("qwen2", r"qwen-?(1\.5|[23])"),
    ("llama3", r"llama-?3(?!\d*b)"),
    ("llama2", r"llama-?2|codellama|tinyllama"),
    ("mistral", r"mistral-7b|mixtral|^mistral$"),
    ("tekken", r"tekken|mistral-nemo"),
    ("deepseek", r"deepseek-(v[34]|r1(?!-distill))"),
    ("gemma", r"gemma"),
    ("gpt2", r"gpt-?2|phi-[12]"),
    ("o200k", r"gpt-oss|gpt-4o|o200k"),
    ("bert", r"^(distil)?bert\b(?!.*-cased)"),
    ("bert-cased", r"^(distil)?bert\b"),
)
