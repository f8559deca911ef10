import json
import random

import pytest
from support import pipelines as p
from support.pipelines import assert_same_words
from support.real import hub_file
from support.text import messy_documents, stdlib_documents

import tokenmill
from tokenmill import Tokenizer, TokenmillError
from tokenmill.pretokenize.pipeline import Pipeline
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("family", p.FAMILIES)
def test_families_are_compiled_and_split_as_the_library_does(family):
    documents = [*messy_documents(1, 4000), *stdlib_documents(100_000)]
    assert assert_same_words(p.make_spec(*p.FAMILIES[family]), documents).is_compiled


def test_precompiled_normalizer():
    with open(hub_file("google-t5/t5-small"), encoding="utf-8") as file:
        normalizer = json.load(file)["normalizer"]
    assert assert_same_words(p.make_spec(normalizer), messy_documents(2, 4000)).is_compiled


def test_randomly_composed_pipelines_give_the_words_of_the_library():
    rng = random.Random(3)
    compiled = [
        assert_same_words(p.make_spec(*p.random_components(rng)), messy_documents(seed, 40)).is_compiled
        for seed in range(300)
    ]
    assert 220 < sum(compiled) < 300


def test_an_unknown_step_is_named_in_one_line(capsys):
    Pipeline(p.typed(p.make_spec(None, {"type": "UnicodeScripts"})), parse_special=True)
    [line] = [line for line in capsys.readouterr().err.splitlines() if "compiling" not in line]
    assert "UnicodeScripts" in line and "slower" in line


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        (".{20}a", '".{20}a", which has too many states'),
        ("(?x:a b)", '"(?x:a b)", which has a group that opens with `(?x`'),
        (r"(a)\1", r'"(a)\\1", which has the escape `\1`'),
    ],
)
def test_a_pattern_that_is_left_to_the_library_is_quoted(pattern, named, capsys):
    Pipeline(p.typed(p.make_spec(None, p.split(pattern))), parse_special=True)
    assert f"no compiled form of the Split at {named}:" in capsys.readouterr().err


def test_a_pattern_that_the_library_gives_up_on_is_quoted():
    pipeline = Pipeline(p.typed(p.make_spec(None, p.split(r"(a+)+\1b"))), parse_special=True)
    with pytest.raises(TokenmillError, match=r'crashed in the Split at "\(a\+\)\+.*backtracks too much'):
        pipeline.split(Batch(Strings.of(["a" * 60 + "cb"])))


@pytest.mark.parametrize(
    ("splitter", "model"),
    [
        (p.split(r"(a+)+\1b"), {"type": "BPE", "vocab": {"a": 0}, "merges": []}),
        (None, {"type": "BPE", "vocab": {"a": 0}, "merges": [], "unk_token": "?"}),
        (None, {"type": "Unigram", "vocab": [["a", -1.0]], "unk_id": None}),
        (None, {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "?"}),
    ],
    ids=["library", "BPE", "Unigram", "WordLevel"],
)
def test_a_job_names_the_file_whose_text_the_tokenizer_cannot_take(splitter, model, tmp_path):
    (tmp_path / "odd.txt").write_text("a" * 60 + "cb")
    tokenizer = p.in_library(p.make_spec(None, splitter, model=model))
    with pytest.raises(TokenmillError, match=r"odd\.txt: (the tokenizers library crashed|cannot encode|this tok)"):
        tokenmill.tokenize(tmp_path / "odd.txt", tokenizer, tmp_path / "out", eos=False, quiet=True)


@pytest.mark.parametrize("stage", ["normalizer", "pre_tokenizer", "decoder"])
def test_an_invalid_pattern_is_quoted(stage, tmp_path):
    steps = p.sequence("pretokenizers", p.split("a"), p.split("(abc"))
    spec = p.make_spec() | {stage: steps if stage == "pre_tokenizer" else p.replace("(abc", "", kind="Regex")}
    (file := tmp_path / "bad.json").write_text(json.dumps(spec, indent=1))
    with pytest.raises(TokenmillError, match=r'bad\.json: .* the pattern "\(abc" is invalid .*parenthesis\); mend it$'):
        Tokenizer.load(file)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("one two,  three", ["one", " two", ",", " ", " three"]),
        ("x = 42;\n\t\ty", ["x", " =", " ", "4", "2", ";\n\t\t", "y"]),
        ("if a:\n        b", ["if", " a", ":\n", "       ", " b"]),
        ("a \n\t b", ["a", " \n\t", " b"]),
        ("abcабв中文かなカーe\u0301é", ["abc", "абв", "中文かなカー", "e\u0301é"]),
        ("и\u0301a क्षि", ["и\u0301", "a", " क्षि"]),
    ],
)
def test_word_rules(text, words):
    pipeline = Pipeline(p.typed(p.make_spec()), parse_special=True, word_rules=True)
    for shift in range(64):  # At every place in a block.
        assert p.our_words(pipeline, ["7" * shift, text]) == ["7"] * shift + words
