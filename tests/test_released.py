"""What each release stored must open, whole, in every later one. Add samples; never rewrite them."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import xxhash
from support.counting import as_counter

import tokenmill
from tokenmill.dataset.tokens import reader_of

RELEASED = Path(__file__).with_name("released")
DOCUMENTS = ["the first sample, and the second sample", "", "naïve 中文 <s> sample\n\tend", "the end"]


@pytest.fixture(params=["0.1", "0.2"])
def release(request, tmp_path):
    return shutil.copytree(RELEASED / request.param, tmp_path / "copy")


def test_counts(release):
    counts, fresh = tokenmill.Counts.load(release / "counts.parquet"), tokenmill.count(DOCUMENTS, like="mistral")
    assert as_counter(counts)["▁sample"] == 3
    assert as_counter(counts + fresh) == as_counter(fresh) + as_counter(fresh)
    assert tokenmill.train(counts, vocab_size=300).summary["documents"] == len(DOCUMENTS)


def test_a_tokenizer(release):
    tokenizer = tokenmill.Tokenizer.load(release / "tokenizer")
    library = tokenizers.Tokenizer.from_file(str(release / "tokenizer" / "tokenizer.json"))
    assert (tokenizer.vocab_size, tokenizer.summary["new_tokens"]) == (313, 3)
    assert tokenizer.encode(DOCUMENTS[0]).tolist() == library.encode(DOCUMENTS[0], add_special_tokens=False).ids


def test_a_token_store(release, capsys):
    tokens, tokenizer = tokenmill.Tokens.open(release / "tokens"), tokenmill.Tokenizer.load(release / "tokenizer")
    expected = [[1, *tokenizer.encode(text), 2] if text else [] for text in DOCUMENTS]
    assert [ids.tolist() for ids in tokens] == expected
    assert tokens.blocks(8, packing="best-fit").summary["kept"] == sum(map(len, expected))
    tokenmill.tokenize(DOCUMENTS, tokenizer, release / "tokens")
    assert "reusing" in capsys.readouterr().err


def test_a_token_store_splits_mixes_and_grows(release):
    tokens = tokenmill.Tokens.open(release / "tokens")
    assert tokens.origin(2) == {"file": None, "row": 2}
    sides = dict(zip("ab", tokens.split(0.5), strict=True))
    data = tokenmill.mix({name: side.blocks(4, packing="best-fit") for name, side in sides.items()})
    mixed = [token for item in data for token in item["labels"].tolist() if token >= 0]
    assert sorted(mixed) == sorted(token for ids in tokens for token in ids.tolist())
    corpus = tokenmill.Corpus(DOCUMENTS, DOCUMENTS[:1])
    grown = tokenmill.tokenize(corpus, release / "tokenizer", release / "tokens", append=True)
    assert [ids.tolist() for ids in grown] == [ids.tolist() for ids in (*tokens, tokens[0])]


def test_a_store_that_was_appended_to():
    folder = RELEASED / "0.2"
    tokens, whole = (tokenmill.Tokens.open(folder / name) for name in ("appended", "tokens"))
    assert [ids.tolist() for ids in tokens] == [ids.tolist() for ids in whole]
    assert [tuple(tokens.origin(index).values()) for index in range(4)] == [
        *(("memory://corpus/b.jsonl", row) for row in range(3)),
        ("memory://corpus/a.txt", 0),
    ]


@pytest.mark.parametrize("version", ["0.2", "0.3"])
def test_a_store_of_conversations(tmp_path, version):
    folder = shutil.copytree(RELEASED / version / "conversations", tmp_path / "copy")
    tokens, tokenizer = tokenmill.Tokens.open(folder), tokenmill.Tokenizer.load(folder / "tokenizer")
    assert tokens.summary["chat"] == {"loss": "assistant", "date": None}
    assert tokenizer.decode(tokens[0]) == "<s>[INST] the first [/INST] sample</s>[INST] and [/INST] the end</s>"
    labels = [item["labels"] for item in tokens.blocks(64, packing="document")]
    assert [tokenizer.decode(some[some >= 0]) for some in labels] == ["sample</s> the end</s>", "naïve 中文</s>"]
    if version == "0.3":
        assert tokens.origin(1) == {"file": "memory://corpus/chats.jsonl", "row": 1, "id": 8}
        messages = '[{"content":"second","role":"user"},{"content":"naïve 中文","role":"assistant"}]'
        assert next(reader_of(tokens).hashes(2))[1] == xxhash.xxh64_intdigest(messages.encode())


def test_a_store_with_kept_columns_and_a_filter():
    tokens, older = (tokenmill.Tokens.open(RELEASED / version / "tokens") for version in ("0.3", "0.2"))
    assert [ids.tolist() for ids in tokens] == [ids.tolist() for ids in older]
    assert tokens.table().to_pydict() == {
        "n_tokens": older.lengths.tolist(),
        "source_file": [f"memory://corpus/{name}.jsonl" for name in "aaab"],
        "source_row": [0, 2, 3, 1],
        "id": ["a0", "a2", "a3", "b1"],
        "meta.score": [3.0, None, 1.0, 2.5],
    }
    assert tokens.summary["filtered"] == 2
    assert next(reader_of(tokens).hashes(4)).tolist() == [xxhash.xxh64_intdigest(text.encode()) for text in DOCUMENTS]
    view = tokenmill.Tokens.open(RELEASED / "0.3" / "view")
    assert [view.origin(at)["id"] for at in range(len(view))] == ["b1", "a0", "a3", "a0"]
