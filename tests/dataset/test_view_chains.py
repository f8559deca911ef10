# ruff: noqa: F811
"""Any chain of views against plain Python lists."""

import pickle
import tempfile
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stores import tokenizer_file  # noqa: F401
from support.views import listed, make_crawl
from xxhash import xxh64_intdigest

from tokenmill import TokenmillError, Tokens
from tokenmill.dataset import selecting, split
from tokenmill.dataset.order import SAMPLING, SHUFFLING, SPLITTING, Strata, draw, key_of, shuffled
from tokenmill.dataset.tokens import reader_of
from tokenmill.execution.resources import Resources
from tokenmill.store import gathering, view

pytestmark = pytest.mark.kernels

SEEDS = st.sampled_from([0, 1, 2**64 - 1])
CONDITIONS = {
    "meta.score >= 2.5": lambda each: (each["origin"]["meta.score"] or 0) >= 2.5,
    "repo < 'e' or n_tokens > 9": lambda each: (each["origin"]["repo"] or "z") < "e" or len(each["ids"]) > 9,
    "source_row % 3 <> 1": lambda each: each["origin"]["row"] % 3 != 1,
    "url like '%1%' and \"meta.score\" is not null": lambda each: (
        "1" in each["origin"]["url"] and each["origin"]["meta.score"] is not None
    ),
    "true": lambda each: True,
}
CAPACITIES = {
    "RUN": [1, 7, 1 << 16],
    "SMALL": [0, 1 << 10],
    "IN_MEMORY_BYTES": [8, 1 << 22],
    "MAX_NARROW": [0, 2**32 - 1],
    "MAX_NEARBY": [2, 1 << 14],
    "MAX_SPANS": [3, 1 << 18],
    "MIN_MAPPED": [1, 16],
    "WINDOW_TOKENS": [11, 1 << 22],
    "SQL_ROWS": [20, 1 << 18],
    "SQL_BYTES": [200, 1 << 23],
    "BUCKET_BITS": [1, 16],
}


class Pair(NamedTuple):
    tokens: Tokens
    documents: list
    splits: tuple = ()  # The seed and the rule of each earlier split.

    def then(self, tokens, documents):
        return Pair(tokens, list(documents), self.splits)


def row_of(document):
    file, row, *kept = document["origin"].items()
    return {"n_tokens": len(document["ids"]), "source_file": file[1], "source_row": row[1], **dict(kept)}


def where(pair, pick, _):
    sql = pick(st.sampled_from(list(CONDITIONS)))
    if chosen := list(filter(CONDITIONS[sql], pair.documents)):
        return pair.then(pair.tokens.where(sql), chosen)
    with pytest.raises(TokenmillError, match="is true of none"):
        pair.tokens.where(sql)
    return pair


def sliced(pair, pick, _):
    ends = st.none() | st.integers(-70, 70)
    which = slice(pick(ends), pick(ends), pick(st.sampled_from([None, 2, -1, -3])))
    which = which if pair.documents[which] else slice(None, None, which.step)
    return pair.then(pair.tokens[which], pair.documents[which])


def masked(pair, pick, _):
    mask = np.random.default_rng(pick(SEEDS)).random(len(pair.documents)) < 0.7
    given = pick(st.sampled_from([np.array, pa.array, np.ndarray.tolist]))(mask)
    return pair.then(pair.tokens[given], (each for each, kept in zip(pair.documents, mask, strict=True) if kept))


def indexed(pair, pick, _):
    count = len(pair.documents)
    indexes = np.random.default_rng(pick(SEEDS)).integers(-count, count or 1, pick(st.integers(0, 70)) * bool(count))
    given = pick(st.sampled_from([np.int8, pa.array, np.ndarray.tolist]))(indexes)
    return pair.then(pair.tokens[given], (pair.documents[index] for index in indexes))


def sampled(pair, pick, _):
    lengths, seed, chosen = [len(each["ids"]) for each in pair.documents], pick(SEEDS), []
    if not sum(lengths):
        return pair
    wanted = sum(lengths) - pick(st.integers(0, sum(lengths) - 1))
    for index in sorted(range(len(lengths)), key=lambda index: draw(key_of(seed, SAMPLING), index)):
        if sum(lengths[at] for at in chosen) < wanted:
            chosen.append(index)
    return pair.then(pair.tokens.sample(tokens=wanted, seed=seed), (pair.documents[at] for at in sorted(chosen)))


def shuffle(pair, pick, _):
    seed, count = pick(SEEDS), len(pair.documents)
    order = [shuffled(position, count, key_of(seed, SHUFFLING, 0)) for position in range(count)]
    return pair.then(pair.tokens.shuffle(seed=seed), (pair.documents[at] for at in order))


def sort(pair, pick, _):
    names = pick(st.lists(st.sampled_from(["repo", "meta.score", "n_tokens", "source_file"]), min_size=1, max_size=2))
    order = sorted(pair.documents, key=lambda each: [(row_of(each)[n] is None, row_of(each)[n] or 0) for n in names])
    return pair.then(pair.tokens.sort(*names), order)


def split_side(pair, pick, _):
    by, seed, side = pick(st.sampled_from(["text", "repo", "position"])), pick(SEEDS), pick(st.booleans())
    key, positions = key_of(seed, SPLITTING, pair.splits.count((seed, by))), {}

    def is_held_out(each):
        if by == "position":
            position = positions.setdefault((each["origin"]["url"], each.get("copy")), len(positions))
            return Strata(3, 8, key_of(seed, SPLITTING)).locate(position)[0]
        return draw(key, xxh64_intdigest((each["origin"].get(by) or each["text"]).encode())) < 3 * 2**61

    chosen = [each for each in pair.documents if is_held_out(each) == side]
    return Pair(pair.tokens.split(0.375, seed=seed, by=by)[side], chosen, (*pair.splits, (seed, by)))


def saved(pair, _, folder):
    return pair.then(pair.tokens.save(tempfile.mkdtemp(dir=folder)), pair.documents)


def doubled(pair, _, folder):
    path = pair.tokens.save(tempfile.mkdtemp(dir=folder)).summary["path"]
    return pair.then(Tokens.open(path, path), pair.documents * 2)


def copied(pair, _, folder):
    if not any(each["ids"] for each in pair.documents):
        return pair
    documents = [each | {"copy": number} for number, each in enumerate(pair.documents)]
    return Pair(pair.tokens.save(tempfile.mkdtemp(dir=folder), copy=True), documents)


def pickled(pair, *_):
    return pair.then(pickle.loads(pickle.dumps(pair.tokens)), pair.documents)


STEPS = [where, sliced, masked, indexed, sampled, shuffle, sort, split_side, saved, doubled, copied, pickled]


def in_parts(items, size):
    return [items[first : first + size] for first in range(0, len(items), size)]


def naive_blocks(documents, size, packing, last):
    """Each block as a list of (document, position in it). For best-fit, each piece instead, in no order."""
    places = [[(number, at) for at in range(len(each["ids"]))] for number, each in enumerate(documents)]
    blocks = (
        in_parts([*chain(*places)], size) if packing == "concat" else [*chain(*(in_parts(p, size) for p in places))]
    )
    return [block for block in blocks if last == "pad" or len(block) == size]


def check_blocks(tokens, documents, size, packing, last):
    blocks = tokens.blocks(size, packing=packing, last=last, boundaries=True, quiet=True)
    found = []
    for index, item in enumerate(blocks.__getitems__(range(len(blocks))[::-1])[::-1]):
        origins = blocks.origin(index)
        pieces = [[(each["document"], at) for at in range(each["start"], each["stop"])] for each in origins]
        ids = [documents[number]["ids"][at] for number, at in chain(*pieces)]
        assert item["input_ids"].tolist() == ids + [0] * (size - len(ids))
        assert np.trim_zeros(item["lengths"]).tolist() == list(map(len, pieces))
        assert all(each.items() >= documents[each["document"]]["origin"].items() for each in origins)
        found += pieces if packing == "best-fit" else [[*chain(*pieces)]]
    assert (sorted(found) if packing == "best-fit" else found) == naive_blocks(documents, size, packing, last)


@pytest.fixture(scope="module")
def crawl(tmp_path_factory, tokenizer_file):
    folder = tmp_path_factory.mktemp("chains")
    return folder, Pair(*make_crawl(folder, tokenizer_file, memory=Resources(1, 1 << 30, part_documents=16)))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(st.sampled_from(STEPS), min_size=1, max_size=5), st.sampled_from([7, 32, 200]))
def test_any_chain_of_views_is_like_a_list(crawl, data, steps, size):
    folder, pair = crawl
    with pytest.MonkeyPatch.context() as patch:
        for name, values in CAPACITIES.items():
            value = data.draw(st.sampled_from(values), label=name)
            for module in (gathering, view, selecting, split):
                if hasattr(module, name):
                    patch.setattr(module, name, value)
        for step in steps:
            pair = step(pair, data.draw, folder)
            assert [url.as_py() for url in pair.tokens.table()["url"]] == [e["origin"]["url"] for e in pair.documents]
        tokens, documents, _ = pair
        ids = [each["ids"] for each in documents]
        assert listed(tokens) == ids
        assert (tokens.lengths.tolist(), tokens.summary["tokens"]) == (list(map(len, ids)), sum(map(len, ids)))
        assert list(map(tokens.origin, range(len(tokens)))) == [each["origin"] for each in documents]
        assert tokens.table().to_pylist() == list(map(row_of, documents))
        assert [*chain(*reader_of(tokens).stream(14, 2))] == [*chain(*ids)]
        assert [*chain(*reader_of(tokens).hashes(9))] == [xxh64_intdigest(each["text"].encode()) for each in documents]
        for packing in ("concat", "document", "best-fit"):
            last = "pad" if packing == "best-fit" else data.draw(st.sampled_from(["drop", "pad"]))
            check_blocks(tokens, documents, size, packing, last)
