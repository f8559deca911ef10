import pytest
import sentencepiece
from support.pipelines import json_of
from support.real import BERT_UNCASED, GPT2, SMOLLM2, T5, hub_file, mistral_model
from support.retraining import TEXTS, code_lines, own_ids, run_example
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.spec import library
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.training.base import load_base

pytestmark = pytest.mark.kernels

HELD_OUT = [*TEXTS, *stdlib_documents(200_000)[-2:]]


def trained(like):
    return tokenmill.train(code_lines(), like=like, vocab_size=800, quiet=True)


def edited(tokenizer, **fields):
    return library.load({**json_of(tokenizer), **fields})


@pytest.mark.parametrize("source", ["llama3", "o200k", GPT2])
def test_tiktoken_gives_the_same_ids(tmp_path, monkeypatch, source):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    tokenizer = Tokenizer.load(hub_file(GPT2)) if source == GPT2 else trained(source)
    monkeypatch.chdir(tmp_path)
    assert export_tokenizer(tokenizer, "tok.tiktoken", to="tiktoken")["files"] == ["tok.tiktoken", "tok.tiktoken.json"]
    encoding = run_example("load_tiktoken_bpe")["encoding"]
    texts = [*HELD_OUT, *messy_documents(5, 200, tokenizer.summary["special_tokens"])]
    assert encoding.n_vocab == tokenizer.vocab_size
    assert [encoding.encode(text, allowed_special="all") for text in texts] == own_ids(tokenizer, texts)
    assert [encoding.encode_ordinary(text) for text in texts] == own_ids(tokenizer, texts, parse_special=False)


@pytest.mark.parametrize("like", ["llama2", "mistral", "gemma", "unigram"])
def test_sentencepiece_gives_the_same_ids(tmp_path, like):
    tokenizer = trained(like)
    summary = export_tokenizer(tokenizer, tmp_path / "new.model", to="sentencepiece")
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "new.model"))
    texts = [*TEXTS, "a</s><eos>"] if like == "unigram" else [*HELD_OUT, *messy_documents(6, 200, ["<s>", "<eos>"])]
    marks_once = any("starts with a space" in difference for difference in summary["differences"])
    assert marks_once == (like in ("mistral", "unigram"))
    texts = [text.lstrip(" ▁") for text in texts] if marks_once else texts
    assert processor.encode(texts) == own_ids(tokenizer, texts, parse_special=False)
    assert processor.id_to_piece(processor.eos_id()) in ("</s>", "<eos>")
    assert processor.vocab_size() == tokenizer.vocab_size


def test_mistrals_model_survives_import_and_export(tmp_path):
    export_tokenizer(mistral_model(), tmp_path, to="sentencepiece")
    new, old = (
        sentencepiece.SentencePieceProcessor(str(path)) for path in (tmp_path / "tokenizer.model", mistral_model())
    )
    assert new.encode(HELD_OUT) == old.encode(HELD_OUT)


def test_t5_exports_with_its_character_map(tmp_path):
    export_tokenizer(hub_file(T5), tmp_path, to="sentencepiece")
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert processor.encode(TEXTS) == own_ids(Tokenizer.load(hub_file(T5)), TEXTS)


def out_of_order():
    model = json_of(tokenizer := trained("gpt2"))["model"]
    return edited(tokenizer, model={**model, "merges": model["merges"][::-1]})


def with_gaps_in_its_pattern():
    pre_tokenizer = json_of(load_base("llama3"))["pre_tokenizer"]
    pre_tokenizer["pretokenizers"][0]["pattern"] = {"Regex": r"\w+"}
    return edited(trained("llama3"), pre_tokenizer=pre_tokenizer)


@pytest.mark.parametrize(
    ("make", "to", "reason"),
    [
        (lambda: trained("mistral"), "tiktoken", "only byte-level BPE"),
        (lambda: trained("qwen2"), "tiktoken", "NFC"),
        (lambda: hub_file(SMOLLM2), "tiktoken", "Digits"),
        (out_of_order, "tiktoken", "another order"),
        (with_gaps_in_its_pattern, "tiktoken", "tiktoken would encode"),
        (lambda: trained("gpt2"), "sentencepiece", "byte-level"),
        (lambda: hub_file(BERT_UNCASED), "sentencepiece", "not WordPiece"),
        (lambda: edited(trained("mistral"), normalizer={"type": "Lowercase"}), "sentencepiece", "Lowercase"),
    ],
)
def test_what_a_format_cannot_express_is_refused(tmp_path, make, to, reason):
    with pytest.raises(TokenmillError, match=f"cannot express this tokenizer: .*{reason}"):
        export_tokenizer(make(), tmp_path / "out", to=to)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("like", "to", "name"), [("gpt2", "tiktoken", "a.tiktoken"), ("llama2", "sentencepiece", "a.model")]
)
def test_overwrite_replaces_only_an_earlier_export(tmp_path, like, to, name):
    tokenizer = trained(like)
    (tmp_path / name).write_bytes(mistral_model().read_bytes())
    with pytest.raises(TokenmillError, match="only what it wrote"):
        export_tokenizer(tokenizer, tmp_path / name, to=to, overwrite=True)
    first = export_tokenizer(tokenizer, tmp_path, to=to)
    with pytest.raises(TokenmillError, match="--overwrite"):
        export_tokenizer(tokenizer, tmp_path, to=to)
    assert export_tokenizer(tokenizer, tmp_path, to=to, overwrite=True) == first
