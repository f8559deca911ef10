"""A short string takes another way than a batch. Its ids must be the same, and its offsets the library's."""

import random

import pytest
import tokenizers
from support import pipelines as p
from support import real
from support.text import every_character, messy_documents, stdlib_documents

from tokenmill import Tokenizer, TokenmillError
from tokenmill.encode.short import MAX_CHARACTERS, ShortEncoder, build_short_splitter
from tokenmill.spec.steps import BYTE_CHARACTERS
from tokenmill.tokenizer.tokenizer import get_spec

LINES = [line for text in stdlib_documents(10_000) for line in text.splitlines(keepends=True)]


def load(*components, **parts):
    return Tokenizer.load(p.in_library(p.make_spec(*components, **parts)))


def assert_any_length_agrees(tokenizer, texts, parse_special):
    """Returns the share of `texts` that needed no kernel."""
    for text, ids in zip(texts, tokenizer.encode_batch(texts, parse_special=parse_special), strict=True):
        assert tokenizer.encode(text, parse_special=parse_special).tolist() == ids.tolist(), text
        assert len(tokenizer.offsets(text, parse_special=parse_special)) == len(ids), text
    short = tokenizer._encoders.short_encoder(tokenizer._parsed(parse_special))
    return sum(short.encode(text) is not None for text in texts) / len(texts)


@pytest.mark.parametrize("name", [real.GPT2, real.SMOLLM2, real.T5, real.BERT_UNCASED, "mistral"])
def test_published_tokenizers(name):
    path = real.mistral_folder() / "tokenizer.json" if name == "mistral" else real.hub_file(name)
    tokenizer, library = Tokenizer.load(path), tokenizers.Tokenizer.from_file(str(path))
    specials = list(tokenizer.summary["special_tokens"])[:4]
    texts = [*messy_documents(5, 200, [*specials, "＜/s＞"]), *LINES, "a b" * MAX_CHARACTERS]
    for parse_special in (False, True, specials[-1:]):
        assert assert_any_length_agrees(tokenizer, texts, parse_special) > 0.6
    for text in texts:
        assert tokenizer.offsets(text, parse_special=True) == library.encode(text, add_special_tokens=False).offsets


def test_random_pipelines():
    rng = random.Random(0)
    vocab = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *BYTE_CHARACTERS, "▁", "▁▁", "ĠĠ", "th", "'s"]
    merges = [["▁", "▁"], ["Ġ", "Ġ"], ["t", "h"], ["'", "s"]]
    ids = {token: index for index, token in enumerate(vocab)}
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    added = [p.added("<s>", special=True), p.added("The", normalized=True), p.added("fox", lstrip=True)]
    for seed in range(40):
        tokenizer = load(*p.random_components(rng), added_tokens=added, model=model)
        assert assert_any_length_agrees(tokenizer, messy_documents(seed, 30, ["<s>"]), seed % 2 == 0) > 0.3


SPLITTERS = [
    *(p.FAMILIES[name][1] for name in ("gpt2", "llama3", "qwen2", "o200k")),
    p.byte_level(prefix=True),
    *map(p.metaspace, ("always", "first", "never")),
    p.sequence("pretokenizers", {"type": "WhitespaceSplit"}, p.metaspace()),
]


@pytest.mark.parametrize("pre_tokenizer", SPLITTERS)
def test_words_are_the_librarys(pre_tokenizer):
    spec = p.make_spec(None, pre_tokenizer)
    splitter, library = build_short_splitter(p.typed(spec)), p.in_library(spec).pre_tokenizer
    characters = every_character()[: 0x10000 - 0x800]
    texts = [f"a{each}1 {each}'{each}A{each}\n" for each in characters[:0x3100]]
    texts += ["".join(characters[at : at + 64]) for at in range(0, len(characters), 64)]
    texts += [*filter(None, messy_documents(1, 1000)), *LINES]
    split = {text: words for text in texts if (words := splitter.split(text)) is not None}
    assert len(split) > 0.9 * len(texts)
    for text, words in split.items():
        assert list(map(splitter.map_bytes, words)) == [word for word, _ in library.pre_tokenize_str(text)], text


def test_offsets_of_a_special_token_that_stays_text():
    t5, text = Tokenizer.load(real.hub_file(real.T5)), "é </s> a"
    tokens = list(map(t5.id_to_token, t5.encode(text)))
    assert tokens == ["▁", "é", "▁", "<unk>", "/", "s", ">", "▁", "a"]
    assert [text[start:stop] for start, stop in t5.offsets(text)] == ["é", "é", "<", "<", "/", "s", ">", "a", "a"]


def test_a_special_token_that_only_merges_would_make():
    vocab = {token: index for index, token in enumerate(["Ġ", "x", "y", "Ġx", "Ġxy"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["Ġ", "x"], ["Ġx", "y"]]}
    tokenizer = load(None, p.byte_level(), [p.added("Ġx", special=True)], model)
    assert (tokenizer.encode(" xy").tolist(), tokenizer.offsets(" xy")) == ([0, 1, 2], [(0, 1), (1, 2), (2, 3)])
    assert tokenizer.encode(" xy", parse_special=True).tolist() == [4]


def test_what_the_kernels_would_say_is_said(capsys):
    assert load(model={"type": "BPE", "vocab": {"a": 0}, "merges": []}).encode("aba").tolist() == [0, 0]
    assert "U+0062" in capsys.readouterr().err
    with pytest.raises(TokenmillError, match="no unknown token"):
        load(model={"type": "Unigram", "vocab": [["a", -1.0]], "unk_id": None}).encode("aba")


def test_a_full_cache_starts_afresh():
    spec = get_spec(Tokenizer.load(real.hub_file(real.GPT2)))
    library = spec.in_library()
    encoder = ShortEncoder(spec, library, cached_words=5)
    assert [encoder.encode(line).tolist() for line in LINES] == p.library_ids(library, LINES)
    assert 0 < len(encoder._ids_of_match.__self__) <= 5


def test_a_fault_of_the_library_gives_the_right_ids_or_an_error():
    """The library loses its place when a Replace matches the empty string at the start of a text."""

    def replacing_before(pre_tokenizer, content="_"):
        vocab = {character: index for index, character in enumerate(sorted(BYTE_CHARACTERS))}
        library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        library.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"^\s*"), content)
        library.pre_tokenizer = pre_tokenizer
        library.add_tokens([tokenizers.AddedToken("<x>", normalized=False)])
        return Tokenizer.load(library)

    tokenizer = replacing_before(tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False))
    assert list(map(tokenizer.id_to_token, tokenizer.encode("ab<x>"))) == ["_", "a", "b", "<x>"]
    assert tokenizer.offsets(" a") == [(0, 1), (1, 2)]
    with pytest.raises(TokenmillError, match="finds no offsets"):  # It writes "__ab".
        tokenizer.offsets("ab")
    panics = replacing_before(tokenizers.pre_tokenizers.ByteLevel(), "$1é")
    with pytest.raises(TokenmillError, match="finds no offsets"):
        panics.offsets("Hello")
    in_library = [tokenizers.pre_tokenizers.ByteLevel(), tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")]
    with pytest.raises(TokenmillError, match="the tokenizers library crashed"):
        replacing_before(tokenizers.pre_tokenizers.Sequence(in_library), "$1é").encode("Hello")
