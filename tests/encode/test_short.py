"""A short string gets a batch's ids, by a replay or from the library, and the library's offsets."""

import gc
import random
import weakref

import numpy as np
import pytest
import tokenizers
from support import pipelines as p
from support import real
from support.text import messy_documents, stdlib_documents

from tokenmill import Tokenizer, TokenmillError
from tokenmill.encode.encoder import Encoder
from tokenmill.encode.lines import MAX_BYTES, LineEncoder
from tokenmill.jit.kernels import is_plain
from tokenmill.spec.steps import BYTE_CHARACTERS
from tokenmill.tokenizer.tokenizer import get_spec

LINES = [line for text in stdlib_documents(10_000) for line in text.splitlines(keepends=True)]


def load(*components, **parts):
    return Tokenizer.load(p.in_library(p.make_spec(*components, **parts)))


def assert_any_way_agrees(tokenizer, texts, parse_special):
    """Returns the shares of `texts` that a replay and the library answer."""
    batch, parsed = tokenizer.encode_batch(texts, parse_special=parse_special), tokenizer._parsed(parse_special)
    lines, reference, answered = tokenizer._encoders._line_encoder(parsed), tokenizer._encoders.reference(parsed), []
    for text, ids in zip(texts, batch, strict=True):
        ways = [
            lines.encode(text.encode()),
            reference.encode(text),
            tokenizer.encode(text, parse_special=parse_special),
        ]
        assert all(each is None or each.tolist() == ids.tolist() for each in ways), text
        assert len(tokenizer.offsets(text, parse_special=parse_special)) == len(ids), text
        answered.append([ways[0] is not None or is_plain(), ways[1] is not None])
    return np.mean(answered, axis=0)


@pytest.mark.parametrize("name", [real.GPT2, real.SMOLLM2, real.T5, real.BERT_UNCASED, "mistral"])
def test_published_tokenizers(name):
    path = real.mistral_folder() / "tokenizer.json" if name == "mistral" else real.hub_file(name)
    tokenizer, library = Tokenizer.load(path), tokenizers.Tokenizer.from_file(str(path))
    specials = list(tokenizer.summary["special_tokens"])[:4]
    texts = [*messy_documents(5, 200, [*specials, "＜/s＞"]), *LINES]
    texts += ["!a" * size + tail for size in (96, 384, MAX_BYTES // 2) for tail in ("", "é")]
    for parse_special in (False, True, specials[-1:]):
        assert min(assert_any_way_agrees(tokenizer, texts, parse_special)) > 0.6
    for text in texts:
        assert tokenizer.offsets(text, parse_special=True) == library.encode(text, add_special_tokens=False).offsets


@pytest.mark.kernels
def test_random_pipelines():
    rng = random.Random(0)
    vocab = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *BYTE_CHARACTERS, "▁", "▁▁", "ĠĠ", "th", "'s"]
    merges = [["▁", "▁"], ["Ġ", "Ġ"], ["t", "h"], ["'", "s"]]
    ids = {token: index for index, token in enumerate(vocab)}
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"}
    added = [p.added("<s>", special=True), p.added("The", normalized=True), p.added("fox", lstrip=True)]
    shares = []
    for seed in range(60):
        tokenizer = load(*p.random_components(rng), added_tokens=added, model=model)
        texts = [*messy_documents(seed, 30, ["<s>"]), *rng.sample(LINES, 20)]
        shares.append(assert_any_way_agrees(tokenizer, texts, seed % 2 == 0))
    assert min(np.mean(shares, axis=0)) > 0.5


@pytest.mark.kernels
@pytest.mark.parametrize("name", p.PUBLISHED)
def test_published_pipelines_replay_lines(name):
    vocab = {token: index for index, token in enumerate(["<unk>", *BYTE_CHARACTERS, "▁", "▁▁", "ĠĠ", "th"])}
    model = {"type": "BPE", "vocab": vocab, "merges": [["▁", "▁"], ["Ġ", "Ġ"], ["t", "h"]], "unk_token": "<unk>"}
    stages = (p.PUBLISHED[name].get(stage) for stage in ("normalizer", "pre_tokenizer"))
    tokenizer = load(*stages, [p.added("<s>", special=True)], model)
    assert assert_any_way_agrees(tokenizer, [*LINES, "<s>a <s><s> b<s>", "हिन्दी भाषा, e\u0301 中文"], True)[0] == 1
    assert_any_way_agrees(tokenizer, [*messy_documents(2, 50, ["<s>"]), "<s>" * 60], True)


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


@pytest.mark.skipif(is_plain(), reason="nothing is replayed")
@pytest.mark.parametrize("start", ["a", "the international organization"])  # Many ids for each byte, and few.
def test_replays_follow_a_cache_that_fills_up(start):
    spec = get_spec(Tokenizer.load(real.hub_file(real.GPT2)))
    lines, texts = LineEncoder(Encoder(spec, dtype=np.int32, cache_bytes=0)), [f"{start} {at}" for at in range(20_000)]
    assert lines.encode(b"long " * 500) is not None
    stops, first_table = 0, weakref.ref(lines.encoder.cache.table.slots)
    for text, expected in zip(texts, p.library_ids(spec.in_library(), texts), strict=True):
        if (ids := lines.encode(text.encode())) is None:
            stops, [ids] = stops + 1, p.our_ids(lines.encoder, [text])
        assert list(ids) == expected
    assert 0 < stops < 40
    assert first_table() is None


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


def test_only_a_few_choices_of_special_tokens_keep_their_encoders():
    specials = [f"<{number}>" for number in range(9)]
    added = [p.added(token, special=True) for token in specials]
    tokenizer = load(None, None, added, {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"})
    encoders = weakref.WeakSet()
    for number, token in enumerate(specials):
        encoders.add(tokenizer._encoders.encoder(parsed := tokenizer._parsed([token])))
        if number < 4:
            tokenizer._encoders._line_encoder(parsed)
        assert tokenizer.encode_batch([token], parse_special=[token])[0].tolist() == [tokenizer.token_to_id(token)]
    gc.collect()
    assert len(encoders) == 4
