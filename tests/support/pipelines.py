"""Pipelines, and the words that tokenmill and the library make with them."""

import json

import tokenizers

from tokenmill.spec import patterns
from tokenmill.spec.reading import read_spec
from tokenmill.split.classes import BEHAVIORS
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import spec_of


def sequence(key, *steps):
    return {"type": "Sequence", key: list(steps)}


def byte_level(*, regex=True, prefix=False):
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


def split(pattern, behavior="Isolated", *, kind="Regex", invert=False):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def metaspace(scheme="always", *, splits=True, marker="▁"):
    return {"type": "Metaspace", "replacement": marker, "prepend_scheme": scheme, "split": splits}


def replace(pattern, content, *, kind="String"):
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def regex_bytes(pattern):
    return sequence("pretokenizers", split(pattern), byte_level(regex=False))


def bert_normalizer(lowercase=True):
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    return {"type": "BertNormalizer", **flags}


def added(content, index=0, **flags):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": index, "content": content, **off, **flags}


FAMILIES = {
    "gpt2": (None, byte_level()),
    "llama3": (None, regex_bytes(patterns.LLAMA3)),
    "qwen2": ({"type": "NFC"}, regex_bytes(patterns.QWEN2)),
    "o200k": (None, regex_bytes(patterns.O200K)),
    "smollm": (None, sequence("pretokenizers", {"type": "Digits", "individual_digits": True}, byte_level())),
    "llama2": (sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")), None),
    "mistral": (None, metaspace("first", splits=False)),
    "gemma": (replace(" ", "▁"), split(" ", "MergedWithPrevious", kind="String")),
    "bert": (bert_normalizer(), {"type": "BertPreTokenizer"}),
    "unigram": ({"type": "NFKC"}, metaspace()),
}


def make_spec(normalizer=None, pre_tokenizer=None, added_tokens=(), model=None):
    """As the library writes it, so with the ids that it gives the added tokens."""
    spec = {
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "added_tokens": list(added_tokens),
        "model": model or {"type": "BPE", "vocab": {}, "merges": []},
    }
    return json.loads(in_library(spec).to_str())


def typed(spec):
    return read_spec(spec, "the test's tokenizer")


def json_of(holder):
    """The tokenizer.json of a `Tokenizer`, or of what `load_base` gives."""
    return json.loads(json.dumps((getattr(holder, "spec", None) or spec_of(holder)).to_json()))


def in_library(spec):
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def library_words(tokenizer, text):
    pieces = tokenizers.PreTokenizedString(text)
    if tokenizer.normalizer:
        pieces.normalize(tokenizer.normalizer.normalize)
    pieces.split(lambda _, piece: [piece[:]] if piece.normalized else [])  # As cutting out added tokens does.
    if tokenizer.pre_tokenizer:
        tokenizer.pre_tokenizer.pre_tokenize(pieces)
    return [word for word, _, _ in pieces.get_splits(offset_type="byte")]


def our_words(pipeline, documents):
    """The words of all documents, split as one batch."""
    return pipeline.spell(Strings.of(pipeline.split(Batch(Strings.of(documents))).to_list())).to_list()


def our_ids(encoder, documents):
    encoded = encoder.encode(Batch(Strings.of(documents)))
    ids, ends = encoded.ids.tolist(), encoded.lengths.cumsum().tolist()
    return [ids[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]


def library_ids(tokenizer, documents):
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(documents), add_special_tokens=False)]


NORMALIZERS = [
    *({"type": kind} for kind in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt"]),
    *({"type": "Strip", "strip_left": left, "strip_right": right} for left, right in [(True, False), (True, True)]),
    *({"type": "Prepend", "prepend": text} for text in ["▁", "a "]),
    *(replace(*pair) for pair in [(" ", "▁"), (" ", "▁"), ("  ", " "), ("'s", ""), ("\n", " <nl> "), ("中", "x" * 70)]),
    bert_normalizer(True),
    bert_normalizer(False),
    replace(" {2,}", " ", kind="Regex"),
]
PRE_TOKENIZERS = [
    *({"type": kind} for kind in ["Whitespace", "WhitespaceSplit", "BertPreTokenizer"]),
    *({"type": "Punctuation", "behavior": behavior} for behavior in BEHAVIORS),
    *({"type": "Digits", "individual_digits": single} for single in [True, False]),
    *(metaspace(scheme, splits=splits) for scheme in ["always", "first", "never"] for splits in [True, False]),
    *(split(character, behavior, kind="String") for character, behavior in zip(" 中/a ", BEHAVIORS, strict=True)),
    *(split(pattern) for pattern in [patterns.GPT2, patterns.LLAMA3, patterns.QWEN2, patterns.O200K, r"\d{2}"]),
    split(patterns.LLAMA3, "Removed", invert=True),
    byte_level(),
    byte_level(regex=False, prefix=True),
    metaspace(marker="_"),
    {"type": "CharDelimiterSplit", "delimiter": "-"},
]


def random_components(rng):
    normalizers, splitters = rng.sample(NORMALIZERS, rng.randint(0, 3)), rng.sample(PRE_TOKENIZERS, rng.randint(0, 3))
    return sequence("normalizers", *normalizers), sequence("pretokenizers", *splitters)
