"""SentencePiece models get the ids of the library that defines them, or are refused."""

import io
import json
import random
import shutil
import sys
from functools import cache

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support.interrupted import SMALL
from support.pipelines import json_of
from support.real import mistral_model
from support.retraining import TEXTS, code_lines, library_ids, own_ids
from support.text import messy_documents
from transformers import AutoTokenizer

from tokenmill import Tokenizer, TokenmillError, extend, tokenize
from tokenmill.spec import library
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.tokenizer.tokenizer import get_config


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
    assert get_config(tokenizer).role("eos") == "</s>"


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
@pytest.mark.parametrize("name", ["240323.model.v3", "241114.model.v7"])
def test_mistrals_user_defined_pieces_and_leading_spaces(tmp_path, capsys, name):
    model = mistral_model(f"mistral_instruct_tokenizer_{name}")
    tokenizer, reference = Tokenizer.load(model), sentencepiece.SentencePieceProcessor(str(model))
    pieces = ["[REF]", "[/REF]", "[REFERENCE_DOC_1]", "[REFERENCE_DOC_19]", "[INST]", "<s>"]
    texts = ["    return x", *pieces, *messy_documents(3, 400, pieces)]
    assert own_ids(tokenizer, texts, parse_special=False) == reference.encode(texts)
    assert [tokenizer.encode(text).tolist() for text in texts] == reference.encode(texts)
    assert "sentencepiece" not in capsys.readouterr().err
    assert tokenizer.offsets("  ab") == [(0, 1), (1, 4)]
    with pytest.raises(TokenmillError, match="no offsets for text with a user-defined piece"):
        tokenizer.offsets("a[REFERENCE_DOC_1]b")
    with pytest.raises(TokenmillError, match=r"cannot save .* user-defined piece"):
        tokenizer.save(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def with_random_unused(content):
    rng, pieces = random.Random(0), ModelProto.FromString(content).pieces
    return with_unused(content, *(at.piece for at in pieces if at.type == at.NORMAL and rng.random() < 0.2))


def with_both_rules():
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    return with_random_unused(trained(model_type="bpe", user_defined_symbols="[X],\n,▁▁▁▁", **options))


@pytest.mark.kernels
def test_unused_pieces_merge_and_are_split_again(tmp_path):
    texts = [*code_lines()[:600], *messy_documents(4, 200, ["[X]"])]
    ours, theirs = both_ids(tmp_path, with_both_rules(), texts)
    assert ours == theirs
    tokenizer = Tokenizer.load(tmp_path)
    assert [tokenizer.encode(text).tolist() for text in texts] == theirs
    ours, theirs = both_ids(tmp_path, with_unused(trained(model_type="bpe"), "in", "▁t"), ["a thing in time"])
    assert ours == theirs
    with pytest.raises(TokenmillError, match=r"cannot save .* unused piece"):
        Tokenizer.load(tmp_path).save(tmp_path / "saved")


@pytest.mark.kernels
def test_a_store_and_an_export_keep_the_ids_that_tokenizer_json_cannot_give(tmp_path):
    (model := tmp_path / "both.model").write_bytes(with_both_rules())
    texts = ["[X]", " a[X]b", *filter(None, code_lines()[:200]), "  self.x[X] = in the\n" * 20_000]
    expected = sentencepiece.SentencePieceProcessor(str(model)).encode(texts)
    tokens = tokenize(texts, model, tmp_path / "store", bos=False, eos=False, memory=SMALL)
    assert [ids.tolist() for ids in tokens] == expected
    assert own_ids(Tokenizer.load(tokens.summary["tokenizer"]), texts) == expected
    export_tokenizer(model, tmp_path / "again.model", to="sentencepiece")
    assert sentencepiece.SentencePieceProcessor(str(tmp_path / "again.model")).encode(texts) == expected


@pytest.mark.kernels
def test_extending_such_a_model_gives_a_plain_tokenizer_json(tmp_path, capsys):
    (model := tmp_path / "both.model").write_bytes(content := with_both_rules())
    made = extend(["мельница мелет"] * 9, model, add=12, output=tmp_path / "more")
    assert "differs from sentencepiece on text with a user-defined piece" in capsys.readouterr().err
    texts = [" a[X]b", *code_lines()[:200]]
    ids = AutoTokenizer.from_pretrained(tmp_path / "more")(texts, add_special_tokens=False).input_ids
    assert own_ids(made, texts) == own_ids(Tokenizer.load(tmp_path / "more"), texts) == ids
    pieces = ModelProto.FromString(content).pieces
    unused = {index for index, at in enumerate(pieces) if at.type == at.UNUSED and len(at.piece) > 1}
    assert unused.isdisjoint(index for some in ids for index in some)


@pytest.mark.kernels
def test_a_model_whose_ids_cannot_be_matched_is_refused_with_an_example(tmp_path):
    """sentencepiece shields a user-defined piece from its normalizer, which would make a space of this one."""
    (tmp_path / "tokenizer.model").write_bytes(trained(model_type="bpe", user_defined_symbols="\n"))
    with pytest.raises(TokenmillError, match=r"other ids than sentencepiece gives it for .*, such as 'def f"):
        Tokenizer.load(tmp_path)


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


def test_an_unknown_class_is_passed_over_only_if_the_file_itself_is_given(tmp_path, capsys):
    (model := tmp_path / "tokenizer.model").write_bytes(content := trained(model_type="unigram"))
    write_spec(tmp_path / "tokenizer_config.json", {"tokenizer_class": "HomeMadeTokenizer"})
    with pytest.raises(TokenmillError, match=r"class \(homemade\) that may give other ids.*give the file .*\.model"):
        tokenize(TEXTS, tmp_path, tmp_path / "store")
    expected = sentencepiece.SentencePieceProcessor(model_proto=content).encode(TEXTS[0])
    assert tokenize(TEXTS, model, tmp_path / "store", eos=False)[0].tolist() == expected
    assert "its class (homemade) may not be" in capsys.readouterr().err
