import pytest

import tokenmill
from tokenmill import TokenmillError


def test_a_message_spells_control_characters():
    assert str(TokenmillError("a\x1b[2J\r\x9b\tb\nc")) == "a\\x1b[2J\\r\\x9b\tb\nc"


def test_an_error_that_names_a_file_cannot_drive_the_terminal(tmp_path):
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    (odd := corpus / "a\x1b[2J.txt").write_text("one")
    (corpus / "b.txt").write_text("two")
    tokenizer = tokenmill.train(["one two"], like="gpt2", vocab_size=260)
    tokenmill.tokenize(corpus, tokenizer, tmp_path / "out")
    odd.unlink()
    with pytest.raises(TokenmillError, match=r"a\\x1b\[2J\.txt is missing"):
        tokenmill.tokenize(corpus, tokenizer, tmp_path / "out", append=True)
