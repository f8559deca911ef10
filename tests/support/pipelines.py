"""Pipelines, and the words that tokenmill and the library make with them."""

import json
from pathlib import Path

import pytest
import tokenizers

from tokenmill.pretokenize.classes import BEHAVIORS
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.spec.reading import read_spec
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.tokenizer.tokenizer import get_spec

# The normalizers, pre-tokenizers and model flags that published models have.
PUBLISHED = json.loads(Path(__file__).with_name("pipelines.json").read_text(encoding="utf-8"))


def patterns_of(model):
    steps = PUBLISHED[model]["pre_tokenizer"].get("pretokenizers", [])
    return [step["pattern"]["Regex"] for step in steps if step["type"] == "Split"]


def is_pattern(text):
    try:
        tokenizers.Regex(text)
    except Exception:
        return False
    return True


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


[LLAMA3], [QWEN2], [O200K] = map(patterns_of, ["smollm3", "qwen3", "gpt-oss"])
FAMILIES = {
    "gpt2": (None, byte_level()),
    "llama3": (None, regex_bytes(LLAMA3)),
    "qwen2": ({"type": "NFC"}, regex_bytes(QWEN2)),
    "o200k": (None, regex_bytes(O200K)),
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
    return json.loads(json.dumps((getattr(holder, "spec", None) or get_spec(holder)).to_json()))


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
    return pipeline.map_bytes(Strings.of(pipeline.split(Batch(Strings.of(documents))).to_list())).to_list()


def assert_same_words(spec, documents):
    pipeline, tokenizer = Pipeline(typed(spec), parse_special=True), in_library(spec)
    expected = [library_words(tokenizer, document) for document in documents]
    if our_words(pipeline, documents) != [word for words in expected for word in words]:
        for document, words in sorted(zip(documents, expected, strict=True), key=lambda pair: len(pair[0])):
            assert our_words(pipeline, [document]) == words, (document, spec["normalizer"], spec["pre_tokenizer"])
        pytest.fail("each document is right on its own, but not beside the others")
    return pipeline


def our_ids(encoder, documents):
    encoded = encoder.encode(Batch(Strings.of(documents)))
    ids, ends = encoded.ids.tolist(), encoded.lengths.cumsum().tolist()
    return [ids[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]


def library_ids(tokenizer, documents):
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(list(documents), add_special_tokens=False)]


NORMALIZERS = [
    *({"type": kind} for kind in ["NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "ByteLevel"]),
    *({"type": "Strip", "strip_left": left, "strip_right": right} for left, right in [(True, False), (True, True)]),
    *({"type": "Prepend", "prepend": text} for text in ["▁", "a "]),
    *(replace(*pair) for pair in [(" ", "▁"), (" ", "▁"), ("  ", " "), ("'s", ""), ("\n", " <nl> "), ("中", "x" * 70)]),
    bert_normalizer(True),
    bert_normalizer(False),
    *(replace(*pair, kind="Regex") for pair in [(" {2,}", " "), (r"\s+", " "), (r"\A +| +\z", ""), (r"(\d)\1", "#")]),
]
PRE_TOKENIZERS = [
    *({"type": kind} for kind in ["Whitespace", "WhitespaceSplit", "BertPreTokenizer"]),
    *({"type": "Punctuation", "behavior": behavior} for behavior in BEHAVIORS),
    *({"type": "Digits", "individual_digits": single} for single in [True, False]),
    *(metaspace(scheme, splits=splits) for scheme in ["always", "first", "never"] for splits in [True, False]),
    *(split(character, behavior, kind="String") for character, behavior in zip(" 中/a ", BEHAVIORS, strict=True)),
    *(
        split(pattern)
        for pattern in [LLAMA3, QWEN2, O200K, *patterns_of("deepseek-v3"), *patterns_of("superbpe"), r"\d{2}"]
    ),
    split(LLAMA3, "Removed", invert=True),
    split(r"[▁Ġ]\w", "MergedWithNext"),
    split("'s", "Removed", kind="String"),
    {"type": "FixedLength", "length": 5},
    {"type": "UnicodeScripts"},
    byte_level(),
    byte_level(regex=False, prefix=True),
    metaspace(marker="_"),
    {"type": "CharDelimiterSplit", "delimiter": "-"},
]


def random_components(rng):
    normalizers, splitters = rng.sample(NORMALIZERS, rng.randint(0, 3)), rng.sample(PRE_TOKENIZERS, rng.randint(0, 3))
    return sequence("normalizers", *normalizers), sequence("pretokenizers", *splitters)
