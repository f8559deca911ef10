"""Other tools' files load with the ids of the library that defines them. GGUF has its own tests."""

import base64
import gzip
import json
import pickle
import random
import shutil

import pytest
import tiktoken
from support.real import BERT_CASED, GPT2, hub_file, mistral_model
from support.retraining import TEXTS, code_lines, own_ids, read_json, russian_documents
from support.text import messy_documents
from support.words import random_words
from tiktoken.load import load_tiktoken_bpe

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.spec.steps import BYTE_OF, LLAMA3
from tokenmill.tokenizer.convert.export import export_tokenizer

SAMPLE = [*TEXTS, "".join(code_lines()[:1500]), *russian_documents(1, 10), *messy_documents(0, 30)]
BYTES = {bytes([byte]): byte for byte in range(256)}
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)


def write_ranks(path, ranks, **settings):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    if settings:
        path.with_name(f"{path.name}.json").write_text(json.dumps(settings))
    return path


def ranks_of(repository, count):
    vocab = read_json(hub_file(repository))["model"]["vocab"]
    return {bytes(map(BYTE_OF.__getitem__, token)): index for token, index in vocab.items() if index < count}


def tiktoken_ids(ranks, pattern, texts):
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return list(map(encoding.encode_ordinary, texts))


@pytest.mark.parametrize("like", ["llama3", "gpt2", "o200k"])
def test_our_own_tiktoken_export(like, tmp_path):
    tokenizer = tokenmill.train(code_lines(), like=like, vocab_size=1500, quiet=True)
    export_tokenizer(tokenizer, tmp_path, to="tiktoken")
    loaded = Tokenizer.load(tmp_path)
    assert loaded.summary["special_tokens"] == tokenizer.summary["special_tokens"]
    assert own_ids(loaded, SAMPLE) == own_ids(tokenizer, SAMPLE)


@pytest.mark.parametrize(("between", "end"), [(b" ", b" \n"), (b"\t", b"\r\n"), (b"  ", b"\n\n")])
def test_loose_lines_and_an_empty_token_are_read_as_tiktoken_reads_them(between, end, tmp_path, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    file = write_ranks(tmp_path / "x.tiktoken", {}, pat_str=LLAMA3, special_tokens={"<|endoftext|>": 601, "<|x|>": 602})
    tokens = [*map(base64.b64encode, ranks_of(GPT2, 600)), b"="]
    file.write_bytes(end.join(token + between + b"%d" % rank for rank, token in enumerate(tokens)))
    loaded, ranks = Tokenizer.load(file), load_tiktoken_bpe(str(file))
    assert own_ids(loaded, SAMPLE) == tiktoken_ids(ranks, LLAMA3, SAMPLE)
    assert loaded.decode([64, 600, 65]) == "ab"
    assert tokenmill.tokenize(["a"], file, tmp_path / "store")[0].tolist() == [64, 601]
    export_tokenizer(loaded, tmp_path / "again.tiktoken", to="tiktoken")
    assert load_tiktoken_bpe(str(tmp_path / "again.tiktoken")) == ranks


def test_the_tokenizer_model_of_llama_3(tmp_path):
    ranks = ranks_of("HuggingFaceTB/SmolLM3-3B", 128_000)
    loaded = Tokenizer.load(write_ranks(tmp_path / "tokenizer.model", ranks))
    assert own_ids(loaded, SAMPLE, parse_special=False) == tiktoken_ids(ranks, LLAMA3, SAMPLE)
    assert (loaded.vocab_size, loaded.bos_id, loaded.eos_id) == (128_256, 128_000, 128_001)
    assert loaded.token_to_id("<|eot_id|>") == 128_009
    assert tokenmill.tokenize(["a"], loaded, tmp_path / "store")[0].tolist() == [128_000, 64, 128_001]


@pytest.mark.parametrize("pattern", [CL100K, r"^\w|\w\w|[$^]"], ids=["possessive", "with gaps"])
def test_a_pattern_means_what_it_does_in_tiktoken(pattern, tmp_path, capsys):
    ranks, texts = ranks_of(GPT2, 5000), [*TEXTS, "200020002000 a \n\n b \n", "then\nthen $^"]
    file = write_ranks(tmp_path / "x.tiktoken", ranks, pat_str=pattern, special_tokens={"<|end|>": 5005})
    loaded = Tokenizer.load(file)
    assert own_ids(loaded, texts) == tiktoken_ids(ranks, pattern, texts)
    assert own_ids(loaded, ["<|end|>"]) == [[5005]]
    assert "does not match gets no tokens" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(10))
def test_ranks_in_any_order(seed, tmp_path):
    rng = random.Random(seed)
    tokens = [word.encode() for word in dict.fromkeys(random_words(rng, "ab", 60, 5)) if len(word) > 1]
    ranks, texts = BYTES | {token: rank for rank, token in enumerate(tokens, 256)}, random_words(rng, "ab", 300, 25)
    loaded = Tokenizer.load(write_ranks(tmp_path / "ranks", ranks, pat_str="(?s).+"))
    assert own_ids(loaded, texts) == tiktoken_ids(ranks, "(?s).+", texts)


def test_tekken(tmp_path):
    """Mistral's library hands the first tokens to tiktoken, and adds the number of special tokens to each id."""
    file = mistral_model("tekken_240911.json")
    raw, loaded = read_json(file), Tokenizer.load(file)
    ranks = {base64.b64decode(token["token_bytes"]): token["rank"] for token in raw["vocab"][:130_072]}
    expected = [[1000 + index for index in ids] for ids in tiktoken_ids(ranks, raw["config"]["pattern"], SAMPLE)]
    assert own_ids(loaded, SAMPLE, parse_special=False) == expected
    assert (loaded.vocab_size, loaded.bos_id, loaded.eos_id, loaded.token_to_id("[INST]")) == (131_072, 1, 2, 3)
    assert tokenmill.tokenize(SAMPLE[:1], loaded, tmp_path)[0].tolist() == [1, *expected[0], 2]


@pytest.mark.parametrize(
    ("repository", "names", "settings"),
    [
        (GPT2, ["vocab.json", "merges.txt"], {"tokenizer_class": "GPT2Tokenizer"}),
        (BERT_CASED, ["vocab.txt"], {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
    ],
)
def test_bare_vocabularies_need_a_class(repository, names, settings, tmp_path):
    for name in names:
        shutil.copy(hub_file(repository, name), tmp_path / name)
    with pytest.raises(TokenmillError, match=f"tokenizer_config.json .*{settings['tokenizer_class']}"):
        Tokenizer.load(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    expected = own_ids(Tokenizer.load(hub_file(repository)), SAMPLE)
    for source in (tmp_path, tmp_path / names[-1]):
        assert own_ids(Tokenizer.load(source), SAMPLE) == expected
    if len(names) > 1:
        (tmp_path / "merges.txt").unlink()
        with pytest.raises(TokenmillError, match=r"has no merges\.txt"):
            Tokenizer.load(tmp_path)


def test_an_spm_file(tmp_path):
    from sentencepiece import SentencePieceProcessor

    file = shutil.copy(mistral_model(), tmp_path / "source.spm")
    expected = SentencePieceProcessor(str(file)).encode(TEXTS)
    assert own_ids(Tokenizer.load(file), TEXTS) == own_ids(Tokenizer.load(tmp_path), TEXTS) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.tiktoken", b"IQ== 0\nIg== 1\n", r"holds no pattern or special tokens; supply them in .*x\.tiktoken\.json"),
        ("x.tiktoken", b"IQ== 0\nIg==\n", "line 2, is not a token"),
        ("tekken.json", b'{"config": {}, "vocab": []}', "damaged tekken.json"),
        ("tokenizer.json", b"", "is empty"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", b"<!DOCTYPE html>", "a web page"),
        ("tokenizer.json.gz", gzip.compress(b"{}", mtime=0), "compressed"),
        ("model.safetensors", b'\x10\0\0\0\0\0\0\0{"a":', "weights"),
        ("tokenizer.pkl", pickle.dumps({}), "pickle"),
        ("corpus.jsonl", b'{"text": "a"}\n{"text": "b"}\n', "JSON Lines"),
        ("notes.txt", b"Dear reader", "is text in no format of a tokenizer"),
        ("blob", b"\x01\0\x02", "is binary in no format"),
        ("config.json", b'{"model_type": "llama"}', "a configuration"),
        ("encoder.json", b'{"a": 0}', "a bare vocabulary"),
    ],
)
def test_a_file_is_named_for_what_it_is(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TokenmillError, match=message):
        Tokenizer.load(tmp_path / name)
