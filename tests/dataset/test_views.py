# ruff: noqa: F811
"""What views promise beyond their documents: errors, pickles, showing, and slices of blocks."""

import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support.masks import make_chat_store
from support.stores import EOS, files_in, make_store, numbered, tokenizer_file  # noqa: F401
from support.views import listed, make_crawl, write_rows

import tokenmill
from tokenmill import TokenmillError, Tokens
from tokenmill.errors import UsageError, require_count

COLUMNS = "'n_tokens', 'source_file', 'source_row', 'url', 'repo', 'meta.score'"


@pytest.fixture(scope="module")
def crawl(tmp_path_factory, tokenizer_file):
    return make_crawl(tmp_path_factory.mktemp("views"), tokenizer_file)


@pytest.fixture
def many(tmp_path):
    return make_store(tmp_path / "many", [[number] * (number % 5) for number in range(9000)])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tokens: tokens.where("meta.score >"), "not one expression"),
        (lambda tokens: tokens.where("score > 3"), "no column 'score'"),
        (lambda tokens: tokens.where("url > 3"), "url > 3"),
        (lambda tokens: tokens.where("n_tokens"), "not true or false"),
        (lambda tokens: tokens.shuffle().where("meta.score > 99"), "true of none of the 60 documents"),
        (lambda tokens: tokens.sort("repo", "Path"), "no column 'Path'"),
        (lambda tokens: tokens.sort(), "name a column"),
        (lambda tokens: tokens.split(0.1, by="domain"), "no column 'domain'"),
    ],
)
def test_a_mistake_gets_one_line_with_the_columns(crawl, call, cause):
    with pytest.raises(TokenmillError, match=cause) as error:
        call(crawl[0])
    assert COLUMNS in str(error.value)
    assert "\n" not in str(error.value)


def test_a_condition_sees_only_the_views_rows(crawl):
    view = crawl[0].where("source_row = 7").shuffle()
    assert len(view.where("case when source_row = 7 then '1' else url end::int = 1")) == 2


def test_a_mask_from_the_table_indexes_the_tokens(crawl):
    tokens = crawl[0].shuffle()
    mask = pc.greater_equal(tokens.table()["meta.score"], 3)
    assert mask.null_count
    assert listed(tokens[mask]) == listed(tokens.where("meta.score >= 3"))
    assert tokens[np.int64(3)].tolist() == tokens[[3]][0].tolist() == tokens[3 : 9 : 10**30][0].tolist()


@pytest.mark.parametrize(
    ("index", "error"),
    [
        *((index, IndexError) for index in ([0, 60], [-61], [True] * 59, np.array([2**64 - 1], np.uint64))),
        *((index, TypeError) for index in ("url", 1.0, [1.0], [[1]], (1, 2), None, {1}, pa.array([1, None]))),
    ],
)
def test_bad_indexes(crawl, index, error):
    with pytest.raises(error, match="document"):
        crawl[0][index]


def test_counts():
    written = [7, "7", "100K", "1.5m", "20B", "2T", "1_000", "4.1B", 1e9, np.int64(3)]
    assert [require_count("tokens", each) for each in written] == [
        *(7, 7, 10**5, 15 * 10**5, 2 * 10**10, 2 * 10**12, 1000, 41 * 10**8, 10**9, 3)
    ]
    for bad in (0, -1, 0.5, "1.2345K", "1G", "", "K", None, True, float("inf")):
        with pytest.raises(UsageError, match="such as 5000, 100K"):
            require_count("tokens", bad)


def test_a_smaller_sample_lies_inside_a_larger_and_is_spread(many):
    small, large = (many.sample(tokens=tokens, seed=3).table()["source_row"].to_pylist() for tokens in ("1K", "9K"))
    assert set(small) < set(large)
    assert 1000 <= many[small].summary["tokens"] < 1004
    assert min(np.bincount(np.array(large) // 900)) > 400
    assert many.sample(tokens="1K", seed=4).table()["source_row"].to_pylist() != small
    with pytest.raises(UsageError, match="18,001 tokens is more than the 18,000"):
        many.sample(tokens=18_001)


def test_making_a_view_writes_nothing_into_the_store(many, tmp_path):
    before = files_in(tmp_path)
    assert many[::2].where("n_tokens > 1").sample(tokens=99).shuffle()[0].any()
    assert files_in(tmp_path) == before


def test_a_pickle_is_small_and_outlives_the_cache_where_it_can(many, tmp_path):
    views = [many[::2].shuffle(seed=1).split(0.1)[0].where("n_tokens < 4"), many[many.lengths > 1][::-1]]
    pickles = [pickle.dumps(view.blocks(64)) for view in views]
    assert max(map(len, pickles)) < 2000
    for view, content in zip(views, pickles, strict=True):
        assert pickle.loads(content)[-1]["input_ids"].tolist() == view.blocks(64)[-1]["input_ids"].tolist()
    shutil.rmtree(tmp_path / "many" / "cache")
    assert pickle.loads(pickles[0])[-1]["input_ids"].tolist() == views[0].blocks(64)[-1]["input_ids"].tolist()
    with pytest.raises(TokenmillError, match="save the view"):
        pickle.loads(pickles[1])


@pytest.mark.parametrize("step", [2, -2])
def test_a_flipped_bit_is_found_by_a_bulk_read(many, tmp_path, step):
    (path,) = (tmp_path / "many").glob("*.bin")
    content = path.read_bytes()
    path.write_bytes(content[:999] + bytes([content[999] ^ 1]) + content[1000:])
    view = Tokens.open(tmp_path / "many")[::step]
    with pytest.raises(TokenmillError, match="is damaged"):
        view.save(tmp_path / "copy", copy=True)
    with pytest.raises(TokenmillError, match="is damaged"):
        tokenmill.export(view, tmp_path / "out", to="llmc")


def test_a_view_of_conversations_keeps_their_masks(tmp_path):
    documents = numbered([4, 9, 2, 6, 3] * 4)
    masks = [[int(token % 3 > 0 or token == ids[-1]) for token in ids] for ids in documents]
    view = make_chat_store(tmp_path / "chat", documents, masks)[::-3]
    expected = make_chat_store(tmp_path / "same", documents[::-3], masks[::-3])
    for tokens in (view, view.save(tmp_path / "copy", copy=True)):
        for packing in ("concat", "best-fit", "document"):
            ours, theirs = (
                [item["labels"].tolist() for item in t.blocks(8, packing=packing)] for t in (tokens, expected)
            )
            assert ours == theirs


def test_show_follows_a_split_a_join_blocks_and_a_mix(crawl):
    tokens, documents = crawl
    by_url = {each["origin"]["url"]: each for each in documents}
    side = Tokens.open(*[tokens.summary["path"]] * 2).split(0.5)[1].where("n_tokens between 1 and 30")
    blocks = side.blocks(64, packing="document", last="pad")
    for index in range(len(side)):
        origin, text = (by_url[side.origin(index)["url"]][name] for name in ("origin", "text"))
        heading, url, _, _, *lines = side.show(index).split("\n")
        assert heading.startswith(f"document {index}, ")
        assert heading.endswith(f"row {origin['row']} of {origin['file']}")
        assert (url, lines) == (f'  url = "{origin["url"]}"', [f"| {line}" for line in (text + EOS).split("\n")])
        assert blocks.show(index) == f"{side.show(index)}\n{64 - len(side[index])} tokens of padding"
    data = tokenmill.mix({"web": blocks[3:]})[2:]
    block = data.origin(1)["index"]
    assert data.show(1) == f"block {block} of 'web', in epoch 0\n{blocks.show(block + 3)}"


def test_kept_values_stay_text(tmp_path, tokenizer_file):
    row = {"text": "a", "t\x1b": "\x1b[2J\x9b\u202e\ndocument 9, forged", "tags": ["é\r"]}
    path = write_rows(tmp_path / "a.jsonl", [row])
    tokens = tokenmill.tokenize(path, tokenizer_file, tmp_path / "tokens", keep=["t\x1b", "tags"])
    assert tokens.show(0).split("\n")[1:] == [
        '  t\\x1b = "\\u001b[2J\\x9b\\u202e\\ndocument 9, forged"',
        '  tags = ["é\\r"]',
        f"| a{EOS}",
    ]


@pytest.mark.parametrize("which", [slice(3, None), slice(None, None, -2), slice(4, 6)])
def test_a_slice_of_blocks_is_blocks_everywhere(crawl, tmp_path, which):
    from datasets import load_from_disk

    blocks = crawl[0].blocks(32, packing="best-fit", boundaries=True)
    some, expected = pickle.loads(pickle.dumps(blocks[1:][which])), [b["labels"].tolist() for b in blocks][1:][which]
    assert [item["labels"].tolist() for item in some] == expected
    assert some.origin(-1) == blocks.origin(range(len(blocks))[1:][which][-1])
    assert (some.summary["blocks"], some.summary["slice_of"]["blocks"]) == (len(expected), len(blocks))
    assert len(blocks.to_datasets()) == len(blocks)
    assert list(some.to_datasets()["labels"]) == expected
    data = tokenmill.mix({"some": some})
    mixed = [item["labels"].tolist() for item in data]
    assert sorted(mixed) == sorted(expected)
    for name, source, labels in (("blocks", some, expected), ("mix", data, mixed)):
        tokenmill.export(source, tmp_path / name, to="arrow")
        assert list(load_from_disk(tmp_path / name)["labels"]) == labels
