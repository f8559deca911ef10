"""A bare vocabulary beside the name of a class that cannot read it."""

import pytest

from tokenmill import Tokenizer, TokenmillError


def test_a_class_that_does_not_fit_the_file_is_named_as_the_cause(tmp_path):
    (tmp_path / "vocab.txt").write_text("[UNK]\na\n")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(TokenmillError, match=r"class named beside it .* check tokenizer_class in tokenizer_config"):
        Tokenizer.load(tmp_path)
