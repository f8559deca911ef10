"""A panic of the `tokenizers` library becomes one error, or is worked round, and its own lines never print."""

import json
import os

import pytest
import tokenizers
from support.command import run

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.spec.library import explaining_panics

MODEL = {"type": "BPE", "vocab": {"a": 0, "aa": 1, "?": 2}, "merges": [], "unk_token": "?"}
BACKTRACKING = "a" * 40 + "!"


def normalizers(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": list(steps)}}


def splitting(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}}


def added(content, **flags):
    unset = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"added_tokens": [{"id": 3, "content": content, **unset, **flags}]}


EMPTY_MATCH = normalizers({"type": "Replace", "pattern": {"String": ""}, "content": "é"}, {"type": "Lowercase"})
PIPELINES = {
    "an unreadable character map": normalizers({"type": "Precompiled", "precompiled_charsmap": ""}),
    "a hollow character map": normalizers({"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="}),
    "an empty match": EMPTY_MATCH,
    "an empty match in an added token": EMPTY_MATCH | added("the", normalized=True),
    "an empty prefix": normalizers({"type": "Prepend", "prepend": ""}, {"type": "NFKD"}),
    "a token that vanishes": normalizers({"type": "StripAccents"}) | added("\u0301", normalized=True),
    "a length of 0": {"pre_tokenizer": {"type": "FixedLength", "length": 0}},
    "a compiled pattern that backtracks": splitting("(a|aa|a+)+$"),
    "an uncompiled pattern that backtracks": splitting(r"(a|aa|a+)+\1$"),
    "a decoder that strips too much": {"decoder": {"type": "Strip", "content": "a", "start": 1, "stop": 1}},
}
TEXTS = ["a", "Hello é", BACKTRACKING]


def saved(name, folder):
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": MODEL, **PIPELINES[name]}))
    return folder


@pytest.mark.parametrize("name", PIPELINES)
def test_no_call_lets_a_panic_out(name, tmp_path, capfd):
    folder = saved(name, tmp_path)
    with pytest.raises(BaseException) as raised:
        library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        [library.decode(library.encode(text).ids) for text in TEXTS]
    assert raised.typename == "PanicException" and "panicked" in capfd.readouterr().err
    jobs = [
        lambda: [Tokenizer.load(folder).encode(text) for text in TEXTS],
        lambda: [Tokenizer.load(folder).offsets(text) for text in TEXTS],
        lambda: Tokenizer.load(folder).decode([0]),
        lambda: tokenmill.tokenize(TEXTS, folder, folder / "store", eos=False, on_error="skip"),
        lambda: tokenmill.compare(folder, on=TEXTS, html=folder / "page.html"),
        lambda: tokenmill.train(TEXTS, like=folder, vocab_size=40),
    ]
    for job in jobs:
        try:
            job()
        except TokenmillError as error:
            assert "\n" not in str(error) and ";" in str(error)
    assert "panicked" not in capfd.readouterr().err


def test_the_command_prints_one_error_with_the_place_and_the_way_out(tmp_path):
    (tmp_path / "text.txt").write_text(BACKTRACKING)
    folder = saved("an uncompiled pattern that backtracks", tmp_path)
    flags = ["--tokenizer", folder, "--no-eos", "-o", tmp_path / "out", "--quiet"]
    [line] = run("tokenize", tmp_path / "text.txt", *flags, status=1).stderr.splitlines()
    assert "text.txt" in line and "backtracks too much" in line


def test_other_output_is_passed_on(capfd):
    with pytest.raises(TokenmillError, match="crashed in a step"), explaining_panics("a step"):
        os.write(2, b"before\n")
        tokenizers.pre_tokenizers.FixedLength(0).pre_tokenize_str("a")
    os.write(2, b"after\n")
    assert capfd.readouterr().err == "before\nafter\n"
