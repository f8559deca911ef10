import json

import pytest
from tokenizers import Tokenizer, models, processors

from tokenmill.encode.framing import Framing
from tokenmill.errors import UsageError
from tokenmill.spec.definition import Config
from tokenmill.spec.reading import read_spec

SPECIALS = [("<s>", 1), ("</s>", 2), ("<x>", 3)]


def build(processor=None, specials=("<s>", "</s>", "<x>")):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, **dict(SPECIALS)}, "a"))
    tokenizer.add_special_tokens(list(specials))
    if processor:
        tokenizer.post_processor = processor
    return tokenizer


def marks_of(tokenizer, **config):
    return Framing(read_spec(json.loads(tokenizer.to_str()), "tokenizer"), Config(config))


def template(single):
    return processors.TemplateProcessing(single, special_tokens=SPECIALS)


@pytest.mark.parametrize(
    "processor",
    [
        template("<s> $A </s>"),
        template("$A </s> <x>"),
        processors.BertProcessing(("</s>", 2), ("<s>", 1)),
        processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
        processors.Sequence([processors.ByteLevel(), template("<s> <x> $A </s>")]),
    ],
)
def test_auto_follows_the_post_processor(processor):
    tokenizer = build(processor)
    marks = marks_of(tokenizer, eos_token="<x>", bos_token="<x>")
    assert [*marks.bos(None), 0, *marks.eos(None)] == tokenizer.encode("a").ids


def test_then_the_configuration_then_the_only_special_token():
    marks = marks_of(build(), bos_token="<s>", eos_token={"content": "</s>"})
    assert (marks.bos(None), marks.bos(True), marks.eos(None), marks.eos(True)) == ([], [1], [2], [2])
    marks = marks_of(build(specials=["<x>"]))
    assert (marks.bos(None), marks.bos(True), marks.eos(None)) == ([], [3], [3])


def test_a_choice_replaces_the_tokenizers_own():
    marks = marks_of(build(template("<s> $A </s>")))
    assert (marks.bos(False), marks.eos(False), marks.bos("<x>"), marks.eos("a")) == ([], [], [3], [0])


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (None, "--eos-token.*--no-eos.*'<s>', '</s>', '<x>'"),
        ("<y>", "not in the vocabulary.*'<x>'"),
        (2, "a token's text"),
    ],
)
def test_errors_show_the_way_out(choice, message):
    with pytest.raises(UsageError, match=message):
        marks_of(build()).eos(choice)


def test_padding_and_the_highest_id():
    assert [marks_of(build(), **config).pad([2]) for config in ({}, {"pad_token": "<x>"})] == [2, 3]
    assert marks_of(build(specials=["<new>"])).vocab_size == 5


def test_the_end_of_a_turn_as_eos_is_said_once(capsys):
    chat = build(specials=["<|endoftext|>", "<|im_end|>"])
    marks_of(chat, eos_token="<|im_end|>").eos("<|im_end|>")
    marks_of(chat, eos_token="<|endoftext|>").eos(None)
    marks = marks_of(chat, eos_token="<|im_end|>")
    assert not capsys.readouterr().err
    assert marks.eos(None) == marks.eos(None) == [5]
    [line] = capsys.readouterr().err.splitlines()
    assert "'<|im_end|>' ends a turn" in line and "--eos-token '<|endoftext|>'" in line
