import os
import pickle
import random
from collections import Counter
from itertools import chain, groupby

import numpy as np
import pytest
from support.masks import make_chat_store, random_masks
from support.stores import PAD, PartLimits, files_in, make_store, numbered

from tokenmill.dataset import overlong, plan
from tokenmill.dataset.blocks import Blocks
from tokenmill.dataset.packing import Packing
from tokenmill.dataset.tokens import reader_of
from tokenmill.errors import UsageError

WAYS = [("concat", "drop"), ("concat", "pad"), ("document", "drop"), ("document", "pad"), ("best-fit", "drop")]


def cut(ids, size):
    return [ids[first : first + size] for first in range(0, len(ids), size)]


def naive_best_fit(lengths, size):
    """How full each block is."""
    blocks = [size] * sum(length // size for length in lengths)
    for piece in sorted(filter(None, (length % size for length in lengths)), reverse=True):
        fitting = [at for at, used in enumerate(blocks) if used + piece <= size]
        if fitting:
            blocks[max(fitting, key=blocks.__getitem__)] += piece
        else:
            blocks.append(piece)
    return blocks


def text_of(item):
    is_text = slice(item["lengths"].sum()) if "lengths" in item else item["labels"] != -100
    return item["input_ids"][is_text].tolist()


def check_item(item, size, owner):
    assert [(array.dtype, array.shape) for array in item.values()] == [(np.int64, (size,))] * 4
    text = text_of(item)
    padding = size - len(text)
    lengths = [len(list(run)) for _, run in groupby(text, owner.get)]
    assert item["input_ids"].tolist() == text + [PAD] * padding
    assert item["labels"].tolist() == np.where(item["position_ids"], text + [-100] * padding, -100).tolist()
    assert item["lengths"].tolist() == lengths + [0] * (size - len(lengths))
    assert item["position_ids"].tolist() == [at for length in [*lengths, padding] for at in range(length)]


@pytest.mark.parametrize("seed", range(40))
def test_every_token_appears_once_or_is_counted_as_dropped(tmp_path, seed):
    rng = random.Random(seed)
    size, longest = rng.choice([1, 2, 4, 7, 16, 50]), rng.choice([3, 10, 60])
    documents = numbered([rng.choice([0, size, *rng.choices(range(longest), k=5)]) for _ in range(rng.randrange(50))])
    window = rng.choice([7, 1000, 1000])
    tokens = make_store(tmp_path, documents, limits=PartLimits(rng.choice([200, 10**6]), 20), shard_documents=30)
    owner = {token: number for number, document in enumerate(documents) for token in document}
    for packing, last in WAYS:
        packed = Packing(reader_of(tokens), size, packing, last, None, window)
        blocks = Blocks(packed, boundaries=True)
        items = list(blocks)
        for item in items:
            check_item(item, size, owner)
        texts, summary = list(map(text_of, items)), blocks.summary
        assert texts == list(map(text_of, Blocks(packed, boundaries=False)))
        assert summary["kept"] == sum(map(len, texts)) == len(set(chain(*texts)))
        assert summary["kept"] + summary["dropped"] == len(owner)
        assert summary["kept"] + summary["padded"] == len(items) * size
        pieces = [piece for document in documents for piece in cut(document, size)]
        if packing == "best-fit":
            assert sorted(list(run) for text in texts for _, run in groupby(text, owner.get)) == pieces
            naive = (naive_best_fit(list(map(len, some)), size) for some in cut(documents, window))
            assert Counter(map(len, texts)) == Counter(chain(*naive))
        else:
            expected = pieces if packing == "document" else cut(list(owner), size)
            assert texts == [text for text in expected if last == "pad" or len(text) == size]


def test_best_fit_loses_nothing(tmp_path):
    blocks = make_store(tmp_path, numbered([9, 3, 2, 1])).blocks(4, packing="best-fit")
    assert sorted(map(text_of, blocks)) == [[1, 2, 3, 4], [5, 6, 7, 8], [10, 11, 12, 9], [13, 14, 15]]
    assert (blocks.summary["dropped"], blocks.summary["padded"]) == (0, 1)


def test_padding_is_masked_by_position_and_items_are_fresh(tmp_path):
    blocks = make_store(tmp_path, [[5, 9], [9]]).blocks(5, last="pad", pad_id=9, boundaries=True)
    item = blocks[0]
    item["input_ids"][:] = 1
    assert blocks[0]["input_ids"].tolist() == [5, 9, 9, 9, 9]
    assert item["labels"].tolist() == [-100, 9, -100, -100, -100]
    assert item["lengths"].tolist() == [2, 1, 0, 0, 0]


def test_loss_is_reported_with_a_hint_when_it_is_high(tmp_path, capsys):
    tokens = make_store(tmp_path, numbered([3] * 33 + [101]))
    tokens.blocks(100)
    assert capsys.readouterr().err == ""
    tokens.blocks(99)
    assert (
        capsys.readouterr().err
        == f"tokenmill: 2 blocks of 99 from {tmp_path}: 198 tokens kept, 2 dropped, 0 of padding\n"
    )
    tokens.blocks(100, packing="document")
    assert '100 dropped, 0 of padding; packing="best-fit"' in capsys.readouterr().err
    assert len(tokens.blocks(201)) == 0
    assert "shorter than one block" in capsys.readouterr().err


def test_blocks_pickle_as_a_path_and_plan_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = make_store("store", numbered([5, 9, 2] * 1000)).blocks(8, packing="best-fit", boundaries=True)
    expected, pickled = blocks[-1], pickle.dumps(blocks)
    monkeypatch.chdir("/")
    monkeypatch.delattr(plan, "_write")
    assert len(pickled) < 1000
    np.testing.assert_equal(pickle.loads(pickled)[-1], expected)


@pytest.mark.parametrize("keep", [0, 20, -8])
def test_a_damaged_plan_is_made_again(tmp_path, keep):
    tokens = make_store(tmp_path, numbered([9, 3, 2, 1]))
    expected = list(map(text_of, tokens.blocks(4, packing="best-fit")))
    (path,) = tmp_path.glob("cache/*.plan")
    path.write_bytes(path.read_bytes()[:keep])
    assert list(map(text_of, tokens.blocks(4, packing="best-fit"))) == expected


@pytest.mark.parametrize("suffix", ["plan", "offsets"])
def test_any_changed_bit_in_a_cached_file_is_noticed(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr("tokenmill.store.view.SMALL", 0)
    tokens = make_store(tmp_path, numbered([9, 3, 2, 1, 6, 2]))

    def texts():
        return list(map(text_of, tokens.split(0.3)[0].blocks(4, packing="best-fit")))

    expected, path = texts(), max(tmp_path.glob(f"cache/*.{suffix}"))
    content = path.read_bytes()
    for at in range(0, len(content), 8):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        assert (texts(), path.read_bytes()) == (expected, content)


def test_a_plan_under_anothers_name_is_made_again(tmp_path):
    tokens = make_store(tmp_path, numbered([9, 3, 2, 1]))
    assert [len(tokens.blocks(size, packing="best-fit")) for size in (4, 8)] == [4, 2]
    first, second = sorted(tmp_path.glob("cache/*.plan"))
    second.write_bytes(first.read_bytes())
    assert len(tokens.blocks(8, packing="best-fit")) == 2


def test_a_read_only_store_keeps_its_plan_in_the_users_cache(tmp_path, monkeypatch):
    store = tmp_path / "store"
    tokens = make_store(store, numbered([9, 3, 2, 1]))
    before = files_in(store)
    monkeypatch.setattr("tokenmill.store.store.cache_folder", lambda: tmp_path / "cache")
    store.chmod(0o555)
    if os.geteuid() == 0:  # Whom no permission stops.
        allowed = os.access
        monkeypatch.setattr(os, "access", lambda path, mode: path != store and allowed(path, mode))
    assert len(tokens.blocks(4, packing="best-fit")) == 4
    store.chmod(0o755)
    assert files_in(store) == before
    assert len(list(tmp_path.glob("cache/stores/*.plan"))) == 1


@pytest.mark.parametrize(
    "options", [{"size": 0}, {"size": 2.0}, {"size": 2**40}, {"packing": "bfd"}, {"last": "keep"}, {"pad_id": -1}]
)
def test_bad_options(tmp_path, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        make_store(tmp_path, [[1]]).blocks(**{"size": 4} | options)


@pytest.mark.parametrize(("pad_id", "is_said"), [(99, False), (100, True)])
def test_padding_with_an_id_that_the_tokenizer_lacks_is_said(tmp_path, capsys, pad_id, is_said):
    blocks = make_store(tmp_path, [[5, 9]], vocab_size=100).blocks(3, last="pad", pad_id=pad_id)
    assert blocks[0]["input_ids"].tolist() == [5, 9, pad_id]
    assert ("past the tokenizer's 100 ids" in capsys.readouterr().err) == is_said


def whole_turns(mask, size):
    """How many tokens `truncate` keeps."""
    ends = [end for end in range(1, len(mask)) if mask[end - 1] > mask[end] and end <= size]
    return len(mask) if len(mask) <= size else max(ends, default=0)


@pytest.mark.parametrize("seed", range(20))
def test_conversations_are_cut_after_a_whole_turn_and_every_block_has_a_target(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(overlong, "READ_TOKENS", rng.choice([1, 30, 10**6]))
    size, masks = rng.choice([2, 5, 12, 20]), random_masks(rng, 40)
    documents = numbered(list(map(len, masks)))
    tokens = make_chat_store(tmp_path, documents, masks, part_tokens=100)
    targets = {token for token, is_target in zip(chain(*documents), chain(*masks), strict=True) if is_target}
    truncated = [ids[: whole_turns(mask, size)] for ids, mask in zip(documents, masks, strict=True)]
    for packing, how, candidates in [
        ("best-fit", "truncate", truncated),
        ("document", "truncate", truncated),
        ("best-fit", "drop", [ids for ids in documents if len(ids) <= size]),
        ("best-fit", "split", [piece for ids in documents for piece in cut(ids, size)]),
    ]:
        packed = Packing(reader_of(tokens), size, packing, None, None, rng.choice([7, 1000]), how)
        blocks = Blocks(packed, boundaries=True)
        found = [
            documents[at["document"]][at["start"] : at["stop"]] for i in range(len(blocks)) for at in blocks.origin(i)
        ]
        assert sorted(found) == [ids for ids in candidates if targets & set(ids[1:])]
        assert all((item["labels"][1:] != -100).any() for item in blocks)
        assert blocks.summary["without_target"] == sum(map(bool, candidates)) - len(found)
        assert blocks.summary["kept"] == sum(map(len, found))
    summary, long = tokens.blocks(size).summary, [mask for mask in masks if len(mask) > size]
    assert summary["truncated_documents"] == len(long)
    assert summary["truncated_to_no_target"] == sum(not whole_turns(mask, size) for mask in long)
    joined = [item["input_ids"][item["input_ids"] != PAD].tolist() for item in tokens.blocks(size, packing="concat")]
    assert joined == [ids for ids in cut(list(chain(*documents)), size) if targets & set(ids[1:])]


def test_what_conversations_lose_is_reported(tmp_path, capsys):
    masks = [[0, 1, 0, 1, 1], [0, 0, 0, 1, 1], [0, 0], [0, 1]]
    blocks = make_chat_store(tmp_path, numbered([5, 5, 2, 2]), masks).blocks(4)
    assert [item["input_ids"].tolist() for item in blocks] == [[1, 2, 13, 14]]
    assert capsys.readouterr().err == (
        f"tokenmill: 1 block of 4 from {tmp_path}: 4 tokens kept, 10 dropped, 0 of padding; truncated 1 document "
        "longer than a block; left out 1 conversation whose first target does not fit in a block; left out 1 "
        "conversation without a target\n"
    )


def test_a_long_conversation_that_is_all_targets_keeps_its_start(tmp_path):
    blocks = make_chat_store(tmp_path, numbered([6]), [[1] * 6], loss="all").blocks(4)
    assert [item["input_ids"].tolist() for item in blocks] == [[1, 2, 3, 4]]


@pytest.mark.parametrize(("packing", "hint"), [("document", 'packing="best-fit"'), ("best-fit", "shorter than one")])
def test_a_corpus_is_called_too_short_only_if_it_gives_one_block(tmp_path, capsys, packing, hint):
    make_store(tmp_path, numbered([2, 3, 4])).blocks(16, packing=packing, last="pad")
    assert hint in capsys.readouterr().err
