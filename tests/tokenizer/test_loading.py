import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from support.pipelines import json_of
from support.real import BERT_CASED, BERT_UNCASED, GPT2, SMOLLM2, T5, hub_file, mistral_folder
from support.retraining import (
    TEXTS,
    library_ids,
    library_tokenizer,
    read_json,
    run_with_tokenizers_1,
)
from support.text import messy_documents
from transformers import AutoTokenizer

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.spec import library
from tokenmill.spec.presets import PRESETS
from tokenmill.tokenizer.tokenizer import files_of, get_config, get_spec
from tokenmill.training.base import load_base, parse_special_tokens

DEEPSEEK = ["<\uff5cbegin▁of▁sentence\uff5c>", "<\uff5cend▁of▁sentence\uff5c>", "<\uff5c▁pad▁\uff5c>"]
SPECIALS = {
    "llama3": (["<|begin_of_text|>", "<|end_of_text|>"], "<|begin_of_text|>", "<|end_of_text|>"),
    "gpt2": (["<|endoftext|>"], "", "<|endoftext|>"),
    "o200k": (["<|endoftext|>"], "", "<|endoftext|>"),
    "qwen2": (["<|endoftext|>", "<|im_start|>", "<|im_end|>"], "", "<|endoftext|>"),
    "qwen3.5": (["<|endoftext|>", "<|im_start|>", "<|im_end|>"], "", "<|endoftext|>"),
    "deepseek": (DEEPSEEK, *DEEPSEEK[:2]),
    "tekken": (["<unk>", "<s>", "</s>"], "<s>", "</s>"),
    "bert-cased": (["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], "[CLS]", "[SEP]"),
    "llama2": (["<unk>", "<s>", "</s>"], "<s>", "</s>"),
    "mistral": (["<unk>", "<s>", "</s>"], "<s>", "</s>"),
    "gemma": (["<pad>", "<eos>", "<bos>", "<unk>"], "<bos>", "<eos>"),
    "bert": (["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], "[CLS]", "[SEP]"),
    "unigram": (["<pad>", "</s>", "<unk>"], "", "</s>"),
}


def write_spec(path, spec):
    path.write_text(json.dumps(spec))
    return path


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_canonical_and_has_its_special_tokens(name):
    base = load_base(name).with_specials(parse_special_tokens(["<extra>"]))
    tokens, bos, eos = SPECIALS[name]
    reference = library.load(json_of(base))
    assert library.describe(reference) == json_of(base)
    assert [token["content"] for token in json_of(base)["added_tokens"]] == [*tokens, "<extra>"]
    ends = reference.encode("").tokens
    assert ends in ([bos] * bool(bos), [bos] * bool(bos) + [eos])
    assert eos in ends or base.config.role("eos") == eos


@pytest.mark.parametrize(("name", "repo"), [("gpt2", GPT2), ("bert", BERT_UNCASED), ("bert-cased", BERT_CASED)])
def test_a_preset_has_the_published_pipeline(name, repo):
    ours, published = json_of(load_base(name)), json_of(load_base(hub_file(repo)))
    assert all(ours[stage] == published[stage] for stage in ("normalizer", "pre_tokenizer", "decoder"))


def test_loading_needs_no_heavy_library():
    program = f"""
import sys, tokenmill, tokenmill.spec.presets
tokenmill.Tokenizer.load({str(hub_file(GPT2))!r}).summary
print(sorted({{"numba", "huggingface_hub", "transformers", "sentencepiece", "pyarrow"}} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("repo", [GPT2, BERT_UNCASED, T5, SMOLLM2])
def test_a_published_file_is_read_as_the_library_reads_it(repo):
    spec = json_of(Tokenizer.load(hub_file(repo)))
    expected = library.describe(library_tokenizer(hub_file(repo)))
    assert library.describe(library.load(spec)) == expected
    if repo != T5:  # The library rounds the last digit of some scores as it parses them.
        assert json.dumps(spec) == json.dumps(expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [("additional_special_tokens", "<a>"), ("added_tokens_decoder", {"x": "<a>"}), ("added_tokens_decoder", [1])],
)
def test_a_damaged_list_of_tokens_is_named(tmp_path, key, value):
    write_spec(tmp_path / "tokenizer.json", json_of(load_base("gpt2")))
    write_spec(tmp_path / "tokenizer_config.json", {key: value})
    with pytest.raises(TokenmillError, match=f"{key} setting"):
        load_base(tmp_path)


def test_added_tokens_get_the_ids_that_the_library_gives_them(tmp_path):
    spec = json_of(load_base("gpt2").with_specials(parse_special_tokens(["<a>", "<b>"])))
    spec["added_tokens"] = [{**token, "id": 90 - token["id"]} for token in reversed(spec["added_tokens"])]
    path = write_spec(tmp_path / "odd.json", spec)
    assert Tokenizer.load(path).summary["special_tokens"] == library_tokenizer(path).get_vocab()


def test_truncation_padding_and_dropout_are_saved_but_not_applied():
    live = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "aa": 1}, [("a", "a")], dropout=0.5))
    live.enable_truncation(2)
    live.enable_padding(length=9, pad_token="a")
    tokenizer = Tokenizer.load(live)
    assert library_ids(get_spec(tokenizer).in_library(), ["a" * 12]) == [[1] * 6]
    assert json.loads(files_of(tokenizer)["tokenizer.json"]) == library.describe(live)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: [spec], "has no model"),
        (lambda spec: {**spec, "version": "3.0"}, "upgrade tokenmill"),
        (lambda spec: {**spec, "model": {"type": "Morfessor"}}, "Morfessor"),
        (lambda spec: {**spec, "model": {"type": "BPE"}}, "'vocab' is missing"),
        (lambda spec: {**spec, "model": {**spec["model"], "vocab": {"a": -1}}}, "whole numbers"),
        (lambda spec: {**spec, "model": {**spec["model"], "vocab": {"a": "0"}}}, "whole numbers"),
        (lambda spec: {**spec, "model": {**spec["model"], "merges": ["a b"]}}, "merge of 'a' and 'b'"),
        (lambda spec: {**spec, "model": {**spec["model"], "unk_token": 3}}, "cannot load"),
        (lambda spec: {**spec, "model": {"vocab": [["a", 0]], "unk_id": 1}}, "unk_id"),
        (lambda spec: {**spec, "model": {"vocab": [["a", None]]}}, "damaged"),
        (lambda spec: {**spec, "normalizer": {"type": "Rot13"}}, "cannot load"),
        (lambda spec: {**spec, "normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}, "crashed in"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, change, message):
    path = write_spec(tmp_path / "tokenizer.json", change(json_of(load_base("gpt2"))))
    with pytest.raises(TokenmillError, match=message) as raised:
        Tokenizer.load(tmp_path)
    assert str(path) in str(raised.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no tokenizer.json"),
        ({"tokenizer.json": b'{"model": '}, "not valid JSON"),
        ({"tokenizer.json": b"{}", "tokenizer_config.json": b"[1"}, "tokenizer_config.json is not valid JSON"),
        ({"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "is a tiktoken rank file"),
        ({"tokenizer.model": b"\n\x0e\n\x05<unk"}, "not a whole SentencePiece model"),
        ({"a.model": b"", "b.model": b""}, "several"),
    ],
)
def test_a_folder_without_a_usable_tokenizer(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(TokenmillError, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("source", ["./missing", "missing/", "missing.json", "a/b/c", "", 7, None])
def test_what_is_neither_a_path_nor_a_hub_id(source):
    with pytest.raises(TokenmillError, match=r"does not exist|expected a path"):
        Tokenizer.load(source)


def test_a_preset_wins_over_a_folder_of_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(mistral_folder(), "gpt2")
    assert len(json_of(load_base("gpt2"))["model"]["vocab"]) == 1
    assert len(json_of(load_base("./gpt2"))["model"]["vocab"]) == Tokenizer.load("gpt2").vocab_size == 32000


def test_the_files_beside_a_configuration_are_read(tmp_path):
    write_spec(tmp_path / "tokenizer.json", json_of(load_base("qwen2")))
    write_spec(tmp_path / "tokenizer_config.json", {"chat_template": "old", "model_max_length": 10**30})
    write_spec(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<|im_end|>"}, "pad_token": "<pad>"})
    (tmp_path / "chat_template.jinja").write_text("new")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tools.jinja").write_text("tools")
    config = get_config(Tokenizer.load(tmp_path))
    assert config.role("eos") == "<|im_end|>"
    assert config.settings["model_max_length"] == 10**30
    assert config.settings["chat_template"] == [
        {"name": "default", "template": "new"},
        {"name": "tools", "template": "tools"},
    ]
    assert Tokenizer.load(tmp_path).summary["special_tokens"]["<pad>"] == 3
    assert json_of(load_base(tmp_path))["added_tokens"][-1]["content"] == "<pad>"


def test_the_layout_of_tokenizers_1_gives_the_same_tokenizer(tmp_path):
    gpt2 = json_of(Tokenizer.load(hub_file(GPT2)))
    roberta = {
        "type": "RobertaProcessing",
        "sep": ["b", 65],
        "cls": ["a", 64],
        "trim_offsets": True,
        "add_prefix_space": True,
    }
    variants = [
        {**gpt2, "pre_tokenizer": {**gpt2["pre_tokenizer"], "add_prefix_space": True}, "post_processor": roberta},
        {**gpt2, "pre_tokenizer": json_of(load_base("llama3"))["pre_tokenizer"], "normalizer": {"type": "NFC"}},
    ]
    old = [hub_file(repo) for repo in (BERT_UNCASED, T5, SMOLLM2)] + [mistral_folder() / "tokenizer.json"]
    old += [write_spec(tmp_path / f"variant{index}.json", spec) for index, spec in enumerate(variants)]
    pairs = [(path, tmp_path / f"new{index}.json") for index, path in enumerate(old)]
    run_with_tokenizers_1("result = [tokenizers.Tokenizer.from_file(old).save(new) for old, new in data]", pairs)
    for before, after in pairs:
        assert read_json(after)["version"] == "2.0"
        expected, actual = library_tokenizer(before), library.load(json_of(Tokenizer.load(after)))
        for text in TEXTS + messy_documents(1, 40):
            ours, theirs = actual.encode(text, "pair"), expected.encode(text, "pair")
            assert (ours.ids, ours.type_ids) == (theirs.ids, theirs.type_ids)
            assert actual.decode(ours.ids) == expected.decode(ours.ids)


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"50257": {"content": "<tool>", "special": False}}}),
        ("added_tokens.json", {"<tool>": 50257}),
    ],
)
def test_a_token_that_only_the_configuration_lists_has_its_id_in_every_command(tmp_path, name, settings):
    folder, text = tmp_path / "tok", "a<tool>b"
    folder.mkdir()
    shutil.copy(hub_file(GPT2), folder / "tokenizer.json")
    write_spec(folder / "tokenizer_config.json", {})
    write_spec(folder / name, settings)
    auto = AutoTokenizer.from_pretrained(folder)
    assert Tokenizer.load(folder).encode(text).tolist() == auto(text).input_ids == [64, 50257, 65]
    assert tokenmill.tokenize([text], folder, tmp_path / "store", eos=False)[0].tolist() == [64, 50257, 65]
    assert tokenmill.compare(folder, on=[text])["total"]["tokenizers"][0]["tokens"] == 3
    assert tokenmill.extend(["привет мир"], folder, add=4).vocab_size == len(auto) + 4


def test_a_url_is_not_said_to_be_missing():
    with pytest.raises(TokenmillError, match=r"^memory://store/tokenizer is a URL.*download it"):
        Tokenizer.load("memory://store/tokenizer")
