"""An option for designing a vocabulary that cannot do its work says so."""

import pytest
from support.text import stdlib_documents

import tokenmill
from tokenmill import Corpus, TokenmillError

pytestmark = pytest.mark.kernels

TEXT = [text[:3000] for text in stdlib_documents(30_000)]


def messages(capsys, corpus, **options):
    tokenmill.train(corpus, vocab_size=300, **options)
    return capsys.readouterr().err


@pytest.mark.parametrize("option", [{"alpha": 0.3}, {"weights": [2]}, {"parity": [1]}])
def test_one_source_cannot_be_balanced(option, capsys):
    assert "nothing to balance" in messages(capsys, TEXT, **option)


def test_parity_that_never_begins(capsys):
    corpus = Corpus(TEXT[:1], TEXT[1:])
    assert "all 42 merges came before" in messages(capsys, corpus, parity=[1, 1], parity_after=42)
    said = messages(capsys, corpus, parity=[1, 1], parity_after=41)
    assert "came before" not in said and "nothing to balance" not in said and "no text" not in said


def test_parity_for_a_language_without_text(capsys):
    assert "has no text" in messages(capsys, Corpus(TEXT, [""]), parity=[1, 1])


def test_a_share_of_superwords_that_rounds_to_none():
    with pytest.raises(TokenmillError, match="leaves none for superwords"):
        tokenmill.train(TEXT, vocab_size=300, superwords=0.001)


@pytest.mark.parametrize("slip", ["{% if %}", "{{ messages | no_such_filter }}"])
def test_a_chat_template_must_be_valid_jinja(slip, tmp_path):
    (tmp_path / "chat.jinja").write_text(f"\n{slip}")
    with pytest.raises(TokenmillError, match=r"chat\.jinja, line 2: not valid Jinja"):
        tokenmill.train(TEXT, vocab_size=300, chat_template=tmp_path / "chat.jinja")


def test_a_chat_template_may_use_the_tags_of_transformers():
    template = "{% for m in messages %}{% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    assert tokenmill.train(TEXT, vocab_size=300, chat_template=template).vocab_size == 300
