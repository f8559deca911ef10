"""Threads fill one word table from kernels that hold no GIL, while it grows and starts afresh."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from support import pipelines as p
from support import real

from tokenmill import Tokenizer
from tokenmill.encode.encoder import Encoder
from tokenmill.encode.lines import LineEncoder
from tokenmill.text.word_table import MAX_STORED
from tokenmill.tokenizer.tokenizer import get_spec

pytestmark = pytest.mark.kernels

THREADS = 12


@cache
def make_lines():
    """Their words lie on both sides of what a slot holds, and of what is stored at all."""
    rng = random.Random(0)
    sizes = rng.choices([5, 7, 8, 14, 15, 16, 17, 40], k=40_000) + list(range(MAX_STORED - 3, MAX_STORED + 3))
    words = ["".join(rng.choices("etaoinshr", k=size)) for size in sizes] + ["é字😀", "!\0", "!\0\0", "\x13"] * 50
    rng.shuffle(words)
    return [" ".join(words[at : at + 20] + rng.sample(words[: at + 20], 5)) for at in range(0, len(words), 20)]


@pytest.mark.parametrize("name", [real.GPT2, real.SMOLLM2, real.T5, real.BERT_UNCASED])
def test_batches_and_replays_share_a_table(name):
    spec, texts = get_spec(Tokenizer.load(real.hub_file(name))), make_lines()
    expected = p.library_ids(spec.in_library(), texts)
    encoder = Encoder(spec, dtype=np.int32, cache_bytes=2 << 20)
    lines, tables = LineEncoder(encoder), []

    def encode(seed):
        rng = random.Random(seed)
        for _ in range(40):
            chosen = rng.sample(range(len(texts)), rng.choice([1, 20, 60]))
            assert p.our_ids(encoder, [texts[at] for at in chosen]) == [expected[at] for at in chosen]
            for at in rng.sample(range(len(texts)), 5):
                ids = lines.encode(texts[at].encode())
                assert ids is None or ids.tolist() == expected[at]
            tables.append(encoder.cache.table)

    tables.append(encoder.cache.table)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(encode, range(THREADS)))
    assert len({table.size for table in tables}) > 1, "it grew"
    assert len({id(table.arena) for table in tables}) > 2, "it started afresh"
