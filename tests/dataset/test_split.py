"""No document is on both sides of a split, or changes sides. Sides and joins behave as stores would."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.stores import make_store, numbered, tokenizer_file  # noqa: F401
from support.views import listed, write_rows

import tokenmill
from tokenmill import Tokens
from tokenmill.dataset.tokens import reader_of
from tokenmill.errors import UsageError

WAYS = [("concat", "drop"), ("concat", "pad"), ("document", "drop"), ("document", "pad"), ("best-fit", "drop")]


@pytest.fixture
def tokenize(tmp_path, tokenizer_file):  # noqa: F811
    def make(rows, name="store", tokenizer=tokenizer_file, **options):
        path = write_rows(tmp_path / f"{name}.jsonl", [{"id": at} | row for at, row in enumerate(rows)])
        return tokenmill.tokenize(path, tokenizer, tmp_path / name, keep=["id", *options.pop("keep", [])], **options)

    return make


def column(tokens, name="id"):
    return set(tokens.table()[name].to_pylist())


def test_no_deletion_order_view_or_framing_moves_a_document(tokenize):
    rows = [{"id": number, "text": f"document {number}"} for number in range(414)]
    tokens = tokenize(rows)
    held_out = column(tokens.split(0.05)[1])
    assert 10 < len(held_out) < 35
    assert column(tokenize(rows[:3] + rows[4:], "deleted").split(0.05)[1]) == held_out - {3}
    assert column(tokenize(rows[::-1], "reversed", eos=False).split(0.05)[1]) == held_out
    assert column(tokens.shuffle()[:200].split(0.05)[1]) == held_out & column(tokens.shuffle()[:200])
    assert column(tokens.split(0.02)[1]) < held_out != column(tokens.split(0.05, seed=1)[1])


def test_equal_texts_are_on_one_side(tokenize):
    texts = [f"document {number}" for number in range(1478)]
    texts += random.Random(0).choices(texts, k=150)
    kept, held_out = (list(map(tuple, side)) for side in tokenize([{"text": text} for text in texts]).split(0.1))
    assert (len(kept) + len(held_out), set(kept) & set(held_out)) == (1628, set())
    assert 120 < len(held_out) < 210


def test_a_side_splits_again_with_the_same_share_and_seed(tokenize, tmp_path):
    rest, test = tokenize([{"text": f"document {number}"} for number in range(1000)]).split(0.2)
    assert 120 < len(rest.split(0.2)[1]) < 200
    assert 20 < len(test.split(0.2)[1]) < 65
    assert listed(rest.save(tmp_path / "rest").split(0.2)[1]) == listed(rest.split(0.2)[1])


def test_a_split_by_a_column_keeps_its_values_together(tokenize):
    rows = [{"text": f"file {at}", "repo": at % 50 if at % 7 else None, "tags": ["a"]} for at in range(700)]
    tokens = tokenize(rows, keep=["repo", "tags"])
    kept, held_out = (column(side, "repo") for side in tokens.split(0.3, by="repo"))
    assert (kept & held_out, len(kept | held_out)) == ({None}, 51)
    with_a_float = tokenize([{"text": "x", "repo": 0.5}, *rows[::-1]], "floats", keep=["repo"])
    assert column(with_a_float.split(0.3, by="repo")[1], "repo") - {0.5} == held_out
    with pytest.raises(UsageError, match="cannot split by 'tags'"):
        tokens.split(0.3, by="tags")


@pytest.mark.parametrize("by", ["text", "position"])
def test_a_store_that_is_opened_twice_does_not_leak(tokenize, tmp_path, by):
    tokens = tokenize([{"text": f"document {number}"} for number in range(101)])
    (tmp_path / "link").symlink_to(tmp_path / "store")
    held_out = listed(tokens.split(0.1, by=by)[1])
    assert listed(Tokens.open(tmp_path / "store", tmp_path / "link").split(0.1, by=by)[1]) == held_out * 2
    kept, held_out = tokens[np.arange(303) * 7 % 101].split(0.1, by=by)
    assert column(held_out)
    assert not column(kept) & column(held_out)


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_earlier_stores_keep_their_split(tmp_path, capsys, release):
    path = shutil.copytree(Path(__file__).parents[1] / "released" / release / "tokens", tmp_path / "copy")
    sides = Tokens.open(path).split(0.5)
    assert [side.table()["source_row"].to_pylist() for side in sides] == [[0, 2], [1, 3]]
    assert (sides[1].summary["split"]["by"], "is split by position" in capsys.readouterr().err) == ("position", True)
    assert listed(Tokens.open(path, path).split(0.5)[1]) == listed(sides[1]) * 2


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
    sides = tokens.split(share, seed=seed, by="position")
    kept, held_out = rows = [[side.origin(index)["row"] for index in range(len(side))] for side in sides]
    assert sorted(kept + held_out) == list(range(len(documents)))
    assert abs(len(held_out) - share * len(documents)) <= 1
    for side, some in zip(sides, rows, strict=True):
        assert some == sorted(some)
        require_like_a_store(side, [documents[row] for row in some], tmp_path / "copy", rng.choice([3, 8]))


def test_held_out_documents_are_spread(tmp_path):
    tokens = make_store(tmp_path, [[number] * 10 for number in range(5000)])
    choices = [[int(ids[0]) for ids in tokens.split(0.002, seed=seed, by="position")[1]] for seed in (0, 1)]
    assert [[number // 500 for number in chosen] for chosen in choices] == [list(range(10))] * 2
    assert choices[0] != choices[1]


def test_a_document_keeps_its_side_when_more_follow(tmp_path):
    documents = numbered([2] * 100)
    whole = [listed(side) for side in make_store(tmp_path, documents).split(0.13, seed=3, by="position")]
    for count in (1, 7, 8, 50, 99):
        for side, grown in zip(
            make_store(tmp_path, documents[:count]).split(0.13, seed=3, by="position"), whole, strict=True
        ):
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
