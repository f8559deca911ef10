import pytest
from support.command import run, write_jsonl
from support.text import stdlib_documents
from transformers import AutoTokenizer

import tokenmill
from tokenmill import TokenmillError

pytestmark = pytest.mark.kernels

TEXT = [text[:3000] for text in stdlib_documents(30_000)]
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}{% endfor %}"


def tokens_of(tokenizer):
    return [tokenizer.id_to_token(index) for index in range(tokenizer.vocab_size)]


@pytest.mark.parametrize("like", ["llama3", "mistral", "bert", "unigram"])
def test_spare_and_padding_tokens_lie_inside_the_size_first_or_last(like, tmp_path):
    options = {"like": like, "vocab_size": 600, "reserve": 5, "pad_token": "<nothing>"}
    first = tokenmill.train(TEXT, **options)
    last = tokenmill.train(tokenmill.count(TEXT, like=like), specials="last", output=tmp_path / "tok", **options)
    specials = list(first.summary["special_tokens"])
    assert specials[-6:] == ["<nothing>", *(f"<|reserved_special_token_{number}|>" for number in range(5))]
    assert tokens_of(first) == specials + tokens_of(last)[: 600 - len(specials)]
    assert tokens_of(last)[600 - len(specials) :] == specials
    loaded = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert len(loaded) == 600 and loaded.pad_token_id == last.pad_id == 594
    text = "def f(x): ☃ <|reserved_special_token_4|>"
    plain = loaded(text, add_special_tokens=False)["input_ids"]
    assert plain == last.encode(text, parse_special=True).tolist() and plain[-1] == 599
    assert set(loaded.convert_ids_to_tokens(loaded("")["input_ids"])) <= set(specials)


def test_spare_tokens_go_on_from_those_of_the_base():
    base = tokenmill.train(TEXT, vocab_size=300, reserve=2)
    assert tokens_of(tokenmill.train(TEXT, like=base, vocab_size=300, reserve=1))[4] == "<|reserved_special_token_2|>"


def test_the_command_saves_a_chat_template(tmp_path):
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = "--chat-template", tmp_path / "chat.jinja", "--vocab-size", "300", "--reserve", "2", "--specials", "last"
    done = run(
        "train",
        write_jsonl(tmp_path / "text.jsonl", TEXT),
        *flags,
        "--pad-token",
        "-",
        "--like",
        "mistral",
        "-o",
        tmp_path / "tok",
    )
    assert "<|turn|>, which stay plain text" in done.stderr
    loaded = AutoTokenizer.from_pretrained(tmp_path / "tok")
    assert loaded.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<|turn|>hi"


@pytest.mark.parametrize("like", ["gpt2", "mistral", "bert", "unigram"])
def test_extend_adds_special_tokens_among_the_new_ones(like, tmp_path):
    old, special = tokenmill.train(TEXT[:2], like=like, vocab_size=400), ["<a tool>", "<end>"]
    new = tokenmill.extend(TEXT, old, add=30, special=special, output=tmp_path / "tok")
    assert tokens_of(new)[:402] == tokens_of(old) + special and new.vocab_size == 430
    assert tokens_of(tokenmill.extend(tokenmill.count(TEXT, like=old), old, add=30, special=special)) == tokens_of(new)
    assert new.summary["new_tokens"] == 30
    assert AutoTokenizer.from_pretrained(tmp_path / "tok")("<end>", add_special_tokens=False)["input_ids"] == [401]
    assert 401 not in new.encode("<end>")
    assert tokenmill.extend(TEXT, old, add=2, special=special).vocab_size == 402


def test_mistakes_are_refused(tmp_path):
    (tmp_path / "empty.jinja").write_text("")
    for options, message in (
        ({"reserve": 100}, "at least 358"),
        ({"specials": "middle"}, "first, last"),
        ({"chat_template": tmp_path / "missing.jinja"}, "No such file"),
        ({"chat_template": tmp_path / "empty.jinja"}, "no Jinja"),
        ({"pad_token": ""}, "non-empty"),
    ):
        with pytest.raises(TokenmillError, match=message):
            tokenmill.train(TEXT, vocab_size=300, **options)
    old = tokenmill.train(TEXT, vocab_size=300)
    with pytest.raises(TokenmillError, match="at least 2"):
        tokenmill.extend(TEXT, old, add=1, special=["<a>", "<b>"])
    with pytest.raises(TokenmillError, match="ordinary token"):
        tokenmill.extend(TEXT, old, add=5, special=["a"])
