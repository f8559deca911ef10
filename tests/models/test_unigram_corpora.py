"""Corpora on which other Unigram trainers fail, through the whole job."""

import math
import random

import orjson
import pytest
from tokenizers import Tokenizer, models, trainers

import tokenmill

pytestmark = pytest.mark.kernels


def trained(documents, size, folder):
    """The saved tokenizer, as the library loads it."""
    tokenmill.train(iter(documents), like="unigram", vocab_size=size, output=folder / "tok", quiet=True)
    path = folder / "tok" / "tokenizer.json"
    vocab = orjson.loads(path.read_bytes())["model"]["vocab"]
    assert all(math.isfinite(score) for _, score in vocab)
    assert len(dict(vocab)) == len(vocab) <= size
    return Tokenizer.from_file(str(path))


@pytest.mark.parametrize("text", ["<UNK>", "a <UNK> b", "a<UNK>b <unk> c<unk>d", "\0", "a\0b \0\0 a\0b"])
def test_spellings_that_trainers_keep_for_themselves(text, tmp_path):
    tokenizer = trained([text], 40, tmp_path)
    for part in text.split("<unk>"):
        assert tokenizer.decode(tokenizer.encode(part).ids).strip(" ") == part.strip(" ")


@pytest.mark.parametrize(
    ("letters", "length", "per_token"), [("abcdefghij", 10**6, 2), ("a", 10**6, 15), ("ACGT", 10**7, 3.3)]
)
def test_one_giant_word(letters, length, per_token, tmp_path):
    text = "".join(random.Random(0).choices(letters, k=length))
    tokenizer = trained([text], 30 if len(letters) == 1 else 200, tmp_path)
    ids = tokenizer.encode(text[-10_000:]).ids
    assert tokenizer.decode(ids) == text[-10_000:]
    assert len(ids) < 10_000 / per_token


def test_a_repeated_word_becomes_a_piece(tmp_path):
    assert trained(["hello"] * 1000, 9, tmp_path).encode("hello", add_special_tokens=False).tokens == ["▁hello"]


def test_a_vocabulary_just_as_large_as_the_alphabet():
    tokenizer = Tokenizer(models.Unigram())
    tokenmill.train_from_iterator(tokenizer, ["abc"], trainers.UnigramTrainer(vocab_size=3, show_progress=False))
    vocab = orjson.loads(tokenizer.to_str())["model"]["vocab"]
    assert dict(vocab) == pytest.approx(dict.fromkeys("abc", -math.log(3)), abs=0.01)
    assert Tokenizer.from_str(tokenizer.to_str()).encode("cab").tokens == ["c", "a", "b"]


@pytest.mark.parametrize(("text", "size"), [("abc", 3), ("".join(map(chr, range(0x4E00, 0x5000))), 300)])
def test_an_alphabet_that_does_not_fit_is_a_clear_error(text, size, tmp_path):
    with pytest.raises(tokenmill.TokenmillError, match="raise --vocab-size to at least"):
        trained([text], size, tmp_path)
