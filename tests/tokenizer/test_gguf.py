"""GGUF vocabularies, written and read, against llama.cpp's own tokenizer and converter."""

import json
import re
import sys
from functools import cache
from pathlib import Path

import pytest
from support.command import run, summary_of
from support.llama_cpp import converter_folder, llama_ids, run_program
from support.pipelines import PUBLISHED
from support.real import SMOLLM2, T5, hub_file, mistral_folder
from support.retraining import TEXTS, code_lines, library_tokenizer, own_ids, russian_documents

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.spec.presets import PRESETS
from tokenmill.tokenizer.convert.export import export_tokenizer
from tokenmill.tokenizer.convert.gguf_file import read_metadata

NAMES = {
    "llama3": "llama-bpe",
    "gpt2": "gpt-2",
    "o200k": "gpt-4o",
    "qwen2": "qwen2",
    "qwen3.5": "qwen35",
    "deepseek": "deepseek-v3",
    "tekken": "tekken",
    **dict.fromkeys(["llama2", "mistral", "gemma", "bert", "unigram"], "default"),
}
CORPUS = [*code_lines(), *russian_documents(0, 100), *TEXTS * 20]
TEXT = "\n".join([*TEXTS, *russian_documents(1, 10), "".join(code_lines()[:300]), "I'LL pay 1234567 for it's 中文。"])


@cache
def trained(like):
    return tokenmill.train(CORPUS, like=like, vocab_size=1200, quiet=True)


def exported(tokenizer, folder):
    export_tokenizer(tokenizer, folder / "tok.gguf", to="gguf")
    return folder / "tok.gguf"


def metadata_of(file):
    with file.open("rb") as opened:
        return read_metadata(opened)


def framed_ids(tokenizer, folder, text):
    tokenizer.save(folder)
    return library_tokenizer(folder).encode(text).ids


def published(name, folder):
    steps = PUBLISHED[name]
    (folder / "base.json").write_text(json.dumps({**steps, "model": {**steps["model"], "vocab": {}, "merges": []}}))
    return tokenmill.train(CORPUS, like=folder / "base.json", vocab_size=800, special=["<|end|>"], quiet=True)


def test_every_preset_is_exported_or_refused():
    assert set(PRESETS) == {*NAMES, "bert-cased"}


@pytest.mark.parametrize("like", NAMES)
def test_an_export_names_its_pre_tokenizer_and_loads_again(like, tmp_path):
    tokenizer = trained(like)
    file = exported(tokenizer, tmp_path)
    assert metadata_of(file)["tokenizer.ggml.pre"] == NAMES[like]
    loaded = Tokenizer.load(file)
    assert loaded.summary["special_tokens"] == tokenizer.summary["special_tokens"]
    assert loaded.eos_id == tokenizer.eos_id
    assert framed_ids(loaded, tmp_path / "loaded", TEXT) == framed_ids(tokenizer, tmp_path / "saved", TEXT)


@pytest.mark.parametrize("like", NAMES)
def test_llama_cpp_gives_our_ids(like, tmp_path):
    tokenizer = trained(like)
    found = llama_ids(exported(tokenizer, tmp_path), TEXT)
    found += [tokenizer.eos_id] * (like == "unigram")  # That program adds no EOS unless it adds a BOS.
    assert found == framed_ids(tokenizer, tmp_path / "saved", TEXT)


@pytest.mark.parametrize("name", ["olmo2", "starcoder2", "bloom", "glm-4"])
def test_llama_cpp_gives_our_ids_in_published_pipelines(name, tmp_path):
    tokenizer, text = published(name, tmp_path), f"{TEXT}<|end|> more"
    assert [llama_ids(exported(tokenizer, tmp_path), text)] == own_ids(tokenizer, [text])


@pytest.mark.parametrize("source", [mistral_folder, lambda: hub_file(T5)], ids=["Mistral", "T5"])
def test_a_real_vocabulary_has_the_ids_of_llama_cpp_both_ways(source, tmp_path):
    tokenizer = Tokenizer.load(source())
    file = exported(tokenizer, tmp_path)
    assert [llama_ids(file, TEXT, "--no-bos")] == own_ids(tokenizer, [TEXT]) == own_ids(Tokenizer.load(file), [TEXT])


@pytest.mark.parametrize("like", ["o200k", "tekken"])
def test_the_build_that_keeps_combining_marks_is_named(like, tmp_path, capsys):
    hindi = "किताबें मेज़ पर रखी हैं"
    tokenizer = tokenmill.train([hindi] * 3, like=like, vocab_size=290, quiet=True)
    file = exported(tokenizer, tmp_path)
    said = capsys.readouterr().err
    assert re.search("f5e6915c2, or later: .* such as 9222, split words at combining marks", said)
    assert "holds the vocabulary and no weights" in said
    assert len(llama_ids(file, hindi, "--no-bos")) > len(tokenizer.encode(hindi))  # The tests' build is 9222.


def test_superwords_get_their_name(tmp_path):
    assert metadata_of(exported(published("superbpe", tmp_path), tmp_path))["tokenizer.ggml.pre"] == "zonos3"


@pytest.mark.parametrize(
    ("name", "reason"), [("nanochat", "knows no name for Split on"), ("falcon", "no name"), ("clip", "normalise")]
)
def test_a_pipeline_with_no_name_is_refused(name, reason, tmp_path):
    with pytest.raises(TokenmillError, match=f"gguf format cannot express this tokenizer: .*{reason}"):
        exported(published(name, tmp_path), tmp_path)
    assert not (tmp_path / "tok.gguf").exists()


def test_cased_word_pieces_are_refused(tmp_path):
    with pytest.raises(TokenmillError, match="lowers case"):
        exported(trained("bert-cased"), tmp_path)


def test_a_token_that_needs_ignore_merges_is_refused_under_a_name_without_it(tmp_path):
    trained("o200k").save(tmp_path)
    spec = json.loads((tmp_path / "tokenizer.json").read_text())
    spec["model"]["vocab"]["zqxzqx"] = 1200
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    with pytest.raises(TokenmillError, match="would encode 'zqxzqx' as"):
        exported(tmp_path, tmp_path)


def test_the_command_lists_differences_and_replaces_only_its_own_files(tmp_path):
    trained("qwen2").save(tmp_path)
    command = "export", tmp_path, "--to", "gguf", "-o", tmp_path / "tok.gguf"
    assert "NFC" in summary_of(*command)["differences"][0]
    assert export_tokenizer(tmp_path, tmp_path / "tok.gguf", to="gguf", overwrite=True)["vocab_size"] == 1200
    model = (tmp_path / "tok.gguf").read_bytes().replace(b"tokenmill vocabulary", b"somebody's own model")
    (tmp_path / "tok.gguf").write_bytes(model)
    with pytest.raises(TokenmillError, match="replaces only what it wrote"):
        export_tokenizer(tmp_path, tmp_path / "tok.gguf", to="gguf", overwrite=True)


def test_the_reader_agrees_with_the_gguf_package(tmp_path):
    import gguf

    file = exported(trained("mistral"), tmp_path)
    fields = gguf.GGUFReader(file).fields.values()
    wanted = [field for field in fields if not field.name.startswith("GGUF.")]
    assert metadata_of(file) == {field.name: field.contents() for field in wanted}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:5000], "damaged GGUF file .it ends inside its metadata"),
        (lambda content: content[:4] + b"\x09" + content[5:], "its version is 9"),
        (lambda content: content.replace(b"llama-bpe", b"llama-xyz"), "does not know the name 'llama-xyz'; give"),
        (lambda content: content.replace(b"ggml.tokens", b"ggml.others"), "holds no vocabulary"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(damage, message, tmp_path):
    file = exported(trained("llama3"), tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(TokenmillError, match=message):
        Tokenizer.load(file)


@pytest.mark.parametrize("how", ["pruned", "retrained"])
def test_a_whole_model_crosses_by_the_documented_way(how, tmp_path, monkeypatch):
    llama_cpp = converter_folder()
    import transformers

    if how == "pruned":
        old = Tokenizer.load(SMOLLM2)
        new = tokenmill.prune(CORPUS, tokenmill.extend(CORPUS, old, add=200, quiet=True), vocab_size=1500, quiet=True)
    else:
        old, new = Tokenizer.load(mistral_folder()), trained("mistral")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=old.vocab_size + 64, **sizes))
    tokenmill.transplant(model, old, new)
    assert model.config.vocab_size > new.vocab_size
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    expected = framed_ids(new, tmp_path / "model", TEXT)

    root = Path(__file__).parents[2]
    blocks = re.findall(r"```sh\n(.*?)```", (root / "docs/exporting.md").read_text(encoding="utf-8"), re.DOTALL)
    export, convert = map(str.split, next(block for block in blocks if "convert_to_gguf" in block).splitlines())
    Path("llama.cpp").symlink_to(llama_cpp)
    run(*export[1:])
    run(root / convert[1], *convert[2:], command=[sys.executable])

    assert llama_ids("model.gguf", TEXT) == expected
    assert framed_ids(Tokenizer.load("model.gguf"), tmp_path / "again", TEXT) == expected
    assert "class" in run_program("llama-simple", "-m", "model.gguf", "-n", "4", "class")

    if how == "pruned":
        other = exported(trained("llama3"), tmp_path)
        refusal = run(root / convert[1], "llama.cpp", other, *convert[4:], command=[sys.executable], status=1)
        assert "is not the vocabulary of model" in refusal.stderr
