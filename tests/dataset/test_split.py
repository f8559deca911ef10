"""Splits and joins are views, so each must behave as a store of the same documents would."""

import pickle
import random

import numpy as np
import pytest
from support.stores import files_in, make_store, numbered

from tokenmill import Tokens
from tokenmill.dataset.split import sides_of
from tokenmill.dataset.tokens import reader_of
from tokenmill.errors import UsageError

WAYS = [("concat", "drop"), ("concat", "pad"), ("document", "drop"), ("document", "pad"), ("best-fit", "drop")]


def listed(tokens):
    return [ids.tolist() for ids in tokens]


def require_like_a_store(view, documents, path, size):
    store, view = make_store(path, documents), pickle.loads(pickle.dumps(view))
    assert listed(view) == documents
    assert (view.lengths.dtype, view.lengths.tolist()) == (np.int64, list(map(len, documents)))
    assert (view.summary["documents"], view.summary["tokens"]) == (len(documents), sum(map(len, documents)))
    assert [token for ids in reader_of(view).stream(14, 2) for token in ids] == [t for ids in documents for t in ids]
    for packing, last in WAYS:
        blocks, expected = (each.blocks(size, packing=packing, last=last, boundaries=True) for each in (view, store))
        order = random.Random(size).sample(range(len(blocks)), len(blocks))
        assert len(blocks) == len(expected)
        for index, item in zip(order, blocks.__getitems__(order), strict=True):
            assert {n: a.tolist() for n, a in item.items()} == {n: a.tolist() for n, a in expected[index].items()}
            pieces = [documents[each["document"]][each["start"] : each["stop"]] for each in blocks.origin(index)]
            assert [token for piece in pieces for token in piece] == item["input_ids"][: item["lengths"].sum()].tolist()
            assert list(map(len, pieces)) == np.trim_zeros(item["lengths"]).tolist()


@pytest.mark.parametrize("seed", range(12))
def test_the_sides_are_disjoint_and_complete(tmp_path, seed):
    rng = random.Random(seed)
    documents = numbered([rng.choice([0, 0, 1, 2, 7, 20]) for _ in range(rng.randrange(60))])
    tokens = make_store(tmp_path / "whole", documents, shard_documents=rng.choice([9, 100]))
    share = rng.choice([0.01, 0.1, 1 / 3, 0.5, 0.9])
    sides = [Tokens(side) for side in sides_of(reader_of(tokens), share, seed, run=rng.choice([1, 7, 1000]))]
    kept, held_out = rows = [[side.origin(index)["row"] for index in range(len(side))] for side in sides]
    assert sorted(kept + held_out) == list(range(len(documents)))
    assert abs(len(held_out) - share * len(documents)) <= 1
    for side, some in zip(sides, rows, strict=True):
        assert some == sorted(some)
        require_like_a_store(side, [documents[row] for row in some], tmp_path / "copy", rng.choice([3, 8]))


def test_held_out_documents_are_spread_and_no_id_is_copied(tmp_path):
    tokens = make_store(tmp_path, [[number] * 10 for number in range(5000)])
    before = files_in(tmp_path)
    choices = [[int(ids[0]) for ids in tokens.split(0.002, seed=seed)[1]] for seed in (0, 1)]
    assert [[number // 500 for number in chosen] for chosen in choices] == [list(range(10))] * 2
    assert choices[0] != choices[1]
    assert sum((tmp_path / name).stat().st_size for name in files_in(tmp_path).keys() - before.keys()) < 2000


def test_a_document_keeps_its_side_when_more_follow(tmp_path):
    documents = numbered([2] * 100)
    whole = [listed(side) for side in make_store(tmp_path, documents).split(0.13, seed=3)]
    for count in (1, 7, 8, 50, 99):
        for side, grown in zip(make_store(tmp_path, documents[:count]).split(0.13, seed=3), whole, strict=True):
            assert listed(side) == [ids for ids in grown if ids in documents[:count]]


def test_joined_stores_are_like_one_and_split_like_one(tmp_path):
    documents = numbered(random.Random(0).choices([0, 1, 5, 12], k=50))
    for name, some in {"a": documents[:20], "b": [], "c": documents[20:]}.items():
        make_store(tmp_path / name, some, shard_documents=8)
    joined = Tokens.open(*(tmp_path / name for name in "abc"))
    require_like_a_store(joined, documents, tmp_path / "one", 7)
    assert [joined.origin(index)["row"] for index in (19, 20, -1)] == [19, 0, 29]
    assert joined.summary["paths"] == [str(tmp_path / name) for name in "abc"]
    rest, test = joined.split(0.2)
    assert [listed(rest), listed(test)] == list(map(listed, Tokens.open(tmp_path / "one").split(0.2)))
    train, validation = rest.split(0.25)
    assert sorted(listed(train) + listed(validation) + listed(test)) == sorted(documents)
    require_like_a_store(train, listed(train), tmp_path / "train", 5)


def test_stores_of_different_tokenizers_do_not_join(tmp_path):
    make_store(tmp_path / "a", [[1]])
    make_store(tmp_path / "b", [[1]], tokenizer=b'{"normalizer": {"type": "NFC"}}')
    with pytest.raises(UsageError, match=r"a and .*b were made with different tokenizers \(their normalizer"):
        Tokens.open(tmp_path / "a", tmp_path / "b")


def test_a_store_that_is_joined_to_itself_is_said(tmp_path, capsys):
    for name in "ab":
        make_store(tmp_path / name, [[1], [2]])
    Tokens.open(tmp_path / "a", tmp_path / "b")
    assert "repeat" not in capsys.readouterr().err
    assert len(Tokens.open(tmp_path / "a", tmp_path / "b", f"{tmp_path}/a/")) == 6
    assert f"{tmp_path / 'a'} is named 2 times" in capsys.readouterr().err


def test_an_empty_side_is_said(tmp_path, capsys):
    assert [len(side) for side in make_store(tmp_path, numbered([2] * 3)).split(0.001)] == [3, 0]
    assert "(held-out 0.001) has no tokens" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0, 1, 10, -0.1, True, "0.1", float("nan"), None])
def test_bad_shares(tmp_path, share):
    with pytest.raises(UsageError, match="between 0 and 1"):
        make_store(tmp_path, [[1]]).split(share)
