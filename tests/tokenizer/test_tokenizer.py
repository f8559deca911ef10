import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from support.real import BERT_CASED, GPT2, T5, hub_file, mistral_folder
from support.retraining import TEXTS, library_ids, library_tokenizer, own_ids
from support.text import messy_documents, stdlib_documents

from tokenmill import Tokenizer, TokenmillError
from tokenmill.execution.resources import BATCH_BYTES
from tokenmill.spec.steps import Template
from tokenmill.tokenizer.check import check
from tokenmill.training.base import load_base

pytestmark = pytest.mark.kernels


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer.load(hub_file(GPT2))


def test_encode_and_decode(gpt2):
    ids = gpt2.encode("Hello world")
    assert (ids.tolist(), ids.dtype) == ([15496, 995], np.int32)
    assert [gpt2.decode(gpt2.encode(text)) for text in TEXTS] == TEXTS
    assert gpt2.decode(iter([50256])) == "<|endoftext|>"
    assert gpt2.encode_batch([]) == []


def test_a_special_spelling_stays_text_unless_asked(gpt2):
    assert 50256 not in gpt2.encode("a<|endoftext|>")
    assert gpt2.encode("a<|endoftext|>", parse_special=True).tolist() == [64, 50256]


def test_a_collection_names_the_special_tokens_to_parse():
    t5, text = Tokenizer.load(hub_file(T5)), "<pad></s>"
    pad, eos = 0, 1
    for choice, parsed in [([], []), ({"</s>"}, [eos]), (("<pad>",), [pad]), (["</s>", "<pad>"], [pad, eos])]:
        for ids in (t5.encode(text, parse_special=choice), *t5.encode_batch([text], parse_special=choice)):
            assert [each for each in ids.tolist() if each in (pad, eos)] == parsed


def test_tokens_and_ids(gpt2):
    assert (gpt2.id_to_token(np.int32(995)), gpt2.token_to_id("Ġworld")) == ("Ġworld", 995)
    assert (gpt2.id_to_token(50256), gpt2.token_to_id("<|endoftext|>")) == ("<|endoftext|>", 50256)
    assert [gpt2.id_to_token(50257), gpt2.id_to_token(-1), gpt2.token_to_id(" world")] == [None] * 3
    assert gpt2.decode([15496, 50256, 995], skip_special=True) == "Hello world"
    assert gpt2.offsets("Hi there") == [(0, 2), (2, 8)]


@pytest.mark.parametrize(
    ("source", "roles"),
    [
        (lambda: hub_file(GPT2), (50256, 50256, None)),
        (lambda: hub_file(T5), (None, 1, 0)),
        (lambda: hub_file(BERT_CASED), (101, 102, 0)),
        (mistral_folder, (1, 2, None)),
    ],
)
def test_the_ids_of_bos_eos_and_padding(source, roles):
    tokenizer = Tokenizer.load(source())
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == roles


@pytest.mark.parametrize("source", [lambda: hub_file(GPT2), mistral_folder])
def test_a_large_batch_with_documents_of_any_size(source):
    texts = [
        *messy_documents(3, 100),
        *stdlib_documents(60_000),
        "",
        "é" * 5000,
        "word é\n" * (BATCH_BYTES // 7),
        "end",
    ]
    assert own_ids(Tokenizer.load(source()), iter(texts)) == library_ids(library_tokenizer(source()), texts)


def test_it_pickles_after_use_and_cannot_be_changed(gpt2):
    ids = gpt2.encode(TEXTS[0])
    assert pickle.loads(pickle.dumps(gpt2)).encode(TEXTS[0]).tolist() == ids.tolist()
    gpt2.summary["special_tokens"].clear()
    assert json.loads(json.dumps(gpt2.summary))["special_tokens"] == {"<|endoftext|>": 50256}
    with pytest.raises(AttributeError):
        gpt2.vocab_size = 1
    public = [name for name in dir(gpt2) if not name.startswith("_")]
    assert public == [
        *("bos_id", "decode", "decode_batch", "encode", "encode_batch", "eos_id", "id_to_token", "load", "offsets"),
        *("pad_id", "save", "summary", "token_to_id", "vocab_size"),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tokenizer: tokenizer.encode(["a"]), "encode_batch"),
        (lambda tokenizer: tokenizer.encode_batch("abc"), "use encode"),
        (lambda tokenizer: tokenizer.encode_batch(["a", None]), "text 1 is NoneType"),
        (lambda tokenizer: tokenizer.encode_batch(["a", "b\ud800"]), "text 1, character 1"),
        (lambda tokenizer: tokenizer.decode([1, 50257]), "no id 50257"),
        (lambda tokenizer: tokenizer.decode([-100]), "no id -100"),
        (lambda tokenizer: tokenizer.decode([[1], [2]]), "one sequence"),
        (lambda tokenizer: tokenizer.decode([[1], [2, 3]]), "one sequence"),
        (lambda tokenizer: tokenizer.decode(np.array([2**32 + 1])), "no id 4294967297"),
        (lambda tokenizer: tokenizer.decode([1] * 5000 + [2**70]), f"no id {2**70}"),
        (lambda tokenizer: tokenizer.decode(np.array([1.0])), "whole numbers"),
        (lambda tokenizer: tokenizer.decode_batch([[1], [50257]]), "sequence 1: .* no id 50257"),
        (lambda tokenizer: tokenizer.decode_batch([1, 2]), "sequence 0: .* one sequence"),
        (lambda tokenizer: tokenizer.decode([1.5]), "whole numbers"),
        (lambda tokenizer: tokenizer.decode([1], skip_special="no"), "True or False"),
        (lambda tokenizer: tokenizer.encode("b\ud800"), "character 1"),
        (lambda tokenizer: tokenizer.offsets("b\ud800"), "character 1"),
        (lambda tokenizer: tokenizer.offsets(["a"]), "one str"),
        (lambda tokenizer: tokenizer.id_to_token("a"), "whole number"),
        (lambda tokenizer: tokenizer.token_to_id(1), "one str"),
        (lambda tokenizer: tokenizer.encode("a", parse_special="none"), "not the one string 'none'"),
        (lambda tokenizer: tokenizer.encode_batch(["a"], parse_special=2), "True, False or a list"),
        (lambda tokenizer: tokenizer.encode("a", parse_special=["<s>"]), "'<s>', which is not a special.*endoftext"),
        (lambda tokenizer: Tokenizer("tok/"), "Tokenizer.load"),
    ],
)
def test_misuse_gets_a_clear_error(gpt2, call, message):
    with pytest.raises(TokenmillError, match=message):
        call(gpt2)


def test_the_self_check_passes_a_real_tokenizer_and_finds_planted_faults(monkeypatch):
    base = load_base(mistral_folder())
    check(base, messy_documents(4, 50))

    stale = Template.surround(["<s>"], [], {"<s>": 50256})
    with pytest.raises(TokenmillError, match="'<s>' is said to have the id 50256"):
        check(replace(base, spec=replace(base.spec, post_processor=stale)), [])

    letters = ["<unk>", "<s>", "</s>", *"▁Thequick"]
    model = base.spec.model.blank(letters, base.spec.model.unk_token)
    with pytest.raises(TokenmillError, match="does not come back"):  # Byte fallback without its tokens.
        check(replace(base, spec=replace(base.spec, model=model)), [])

    monkeypatch.setattr(Tokenizer, "encode_batch", lambda self, texts, parse_special: [np.zeros(1) for _ in texts])
    with pytest.raises(TokenmillError, match="differently"):
        check(base, [])
