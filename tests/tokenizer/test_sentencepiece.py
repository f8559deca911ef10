"""SentencePiece models get the ids of the library that defines them, or a line that says where they do not."""

import io
import json
import shutil
import sys
from functools import cache

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.pipelines import json_of
from support.real import mistral_model
from support.retraining import TEXTS, code_lines, library_ids, own_ids
from support.text import messy_documents
from transformers import AutoTokenizer

from tokenmill import Tokenizer, TokenmillError
from tokenmill.spec import library
from tokenmill.tokenizer.tokenizer import config_of


def write_spec(path, spec):
    path.write_text(json.dumps(spec))


@cache
def trained(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(code_lines()[:1500]), model_writer=model, vocab_size=600, minloglevel=2, **options
    )
    return model.getvalue()


def both_ids(folder, content, texts):
    (folder / "tokenizer.model").write_bytes(content)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=content).encode(texts)
    return own_ids(Tokenizer.load(folder), texts, parse_special=False), theirs


def with_unused(content, *spellings):
    proto = ModelProto.FromString(content)
    unused = [piece for piece in proto.pieces if piece.piece in spellings]
    assert len(unused) == len(spellings)
    for piece in unused:
        piece.type = piece.UNUSED
    return proto.SerializeToString()


def test_mistrals_sentencepiece_model_alone_gives_its_ids(tmp_path):
    shutil.copy(mistral_model(), tmp_path / "tokenizer.model")
    tokenizer = Tokenizer.load(tmp_path)
    converted = library.load(json_of(tokenizer))
    texts = [*TEXTS, *messy_documents(2, 300), *code_lines()[:1500]]
    assert library_ids(converted, texts) == sentencepiece.SentencePieceProcessor(str(mistral_model())).encode(texts)
    assert converted.encode("a").tokens == ["<s>", "▁a"]
    assert converted.decode(converted.encode(TEXTS[1]).ids) == TEXTS[1]
    assert config_of(tokenizer).role("eos") == "</s>"


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"model_type": "unigram", "normalization_rule_name": "identity", "byte_fallback": True},
        {"model_type": "bpe", "add_dummy_prefix": False, "user_defined_symbols": "self", "control_symbols": "<c>"},
    ],
)
def test_other_sentencepiece_models_give_their_ids(tmp_path, options):
    model = trained(**options)
    (tmp_path / "spiece.model").write_bytes(model)
    write_spec(tmp_path / "tokenizer_config.json", {"extra_ids": 2})
    tokenizer = Tokenizer.load(tmp_path)
    texts = [*TEXTS, "def f(self): return self.name"]
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
    assert library_ids(library.load(json_of(tokenizer)), texts) == expected
    assert tokenizer.summary["special_tokens"]["<extra_id_0>"] == 601


@pytest.mark.kernels
def test_unused_pieces_byte_spellings_and_rare_white_space_in_a_unigram_model(tmp_path, capsys):
    content = with_unused(trained(model_type="unigram", byte_fallback=True), "▁the")
    ours, theirs = both_ids(tmp_path, content, ["in the end", "a <0x41> b", "a\x85b", "  a \u3000 b\n"])
    assert ours == theirs
    assert "sentencepiece" not in capsys.readouterr().err


@pytest.mark.kernels
def test_what_tokenizer_json_cannot_say_is_named_with_an_example(tmp_path, capsys):
    ours, theirs = both_ids(tmp_path, mistral_model().read_bytes(), ["  the end"])
    assert ours == theirs and "sentencepiece" not in capsys.readouterr().err

    version3 = mistral_model("mistral_instruct_tokenizer_240323.model.v3").read_bytes()
    ours, theirs = both_ids(tmp_path, version3, ["the end", "  the end"])
    assert ours[0] == theirs[0] and ours[1] != theirs[1]
    assert "for text that starts with a space, such as ' the end'" in capsys.readouterr().err

    ours, theirs = both_ids(tmp_path, with_unused(mistral_model().read_bytes(), "▁t", "▁th", "in"), ["a treatment"])
    assert ours != theirs and "other ids than sentencepiece" in capsys.readouterr().err


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("config.json", {"model_type": "xlm-roberta"}),
        ("tokenizer_config.json", {"tokenizer_class": "CamembertTokenizer"}),
    ],
)
def test_a_class_that_renumbers_the_pieces_is_heeded(tmp_path, monkeypatch, name, settings):
    (tmp_path / "sentencepiece.bpe.model").write_bytes(content := trained(model_type="unigram"))
    write_spec(tmp_path / name, settings)
    expected = AutoTokenizer.from_pretrained(tmp_path)(TEXTS, add_special_tokens=False).input_ids
    assert own_ids(Tokenizer.load(tmp_path), TEXTS) == expected
    assert expected[0] != sentencepiece.SentencePieceProcessor(model_proto=content).encode(TEXTS[0])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(TokenmillError, match=r"renumbers its pieces.*pip install"):
        Tokenizer.load(tmp_path)


def test_an_unknown_class_is_named(tmp_path, capsys):
    (tmp_path / "tokenizer.model").write_bytes(trained(model_type="unigram"))
    write_spec(tmp_path / "tokenizer_config.json", {"tokenizer_class": "HomeMadeTokenizer"})
    assert Tokenizer.load(tmp_path).vocab_size == 600
    assert "its class (homemade) may not be" in capsys.readouterr().err
