"""BPE's shortcuts, against the library: lanes, the perfect hash, and leaving out merges that never happen."""

import random

import numpy as np
import pytest
from support import pipelines as p

from tokenmill.encode.encoder import Encoder
from tokenmill.jit.kernels import kernel
from tokenmill.models.algorithms import MAX_VOCABULARY
from tokenmill.models.bpe.apply import MergeScratch, apply_merges
from tokenmill.models.bpe.ranks import build_ranks
from tokenmill.spec.steps import BYTE_CHARACTERS

pytestmark = pytest.mark.kernels

LETTERS = "abc"


def tiktoken_style(rng, *, ignore_merges):
    """Every way to cut a token in two is a merge. Some tokens have none, and some are made only of a neighbour's."""
    tokens = list(LETTERS)
    for _ in range(rng.choice([5, 60, 200])):
        tokens.append("".join(rng.choices(tokens[: rng.choice([6, 30, 300])], k=rng.choice([2, 2, 2, 3]))))
    tokens += ["ab" * 2**power for power in range(9)]
    vocab = {token: index for index, token in enumerate(dict.fromkeys([*BYTE_CHARACTERS, *tokens]))}
    cuts = ([token[:at], token[at:]] for token in vocab for at in range(1, len(token)))
    merges = [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]
    if rng.random() < 0.3:
        rng.shuffle(merges)
    return {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": ignore_merges}


@pytest.mark.parametrize("ignore_merges", [False, True])
@pytest.mark.parametrize("pre_tokenizer", [None, p.byte_level()])
def test_words_of_every_length_and_every_token_in_context(pre_tokenizer, ignore_merges):
    for seed in range(12):
        rng = random.Random(seed)
        model = tiktoken_style(rng, ignore_merges=ignore_merges)
        spec, tokens = p.make_spec(None, pre_tokenizer, model=model), list(model["vocab"])[256:]
        words = ["".join(rng.choices(LETTERS, k=length)) for length in range(1, 135)]
        words += ["a" * length for length in (14, 15, 30, 31, 62, 63, 126, 127)]
        words += [start + token + end for token in tokens for start, end in (("", ""), ("c", ""), ("", "a"))]
        assert p.our_ids(Encoder(p.typed(spec)), words) == p.library_ids(p.in_library(spec), words), seed


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_hidden_tokens_are_as_if_the_model_lacked_them(ignore_merges):
    for seed in range(12):
        rng = random.Random(seed)
        model = tiktoken_style(rng, ignore_merges=ignore_merges)
        tokens = list(model["vocab"])[256:]
        hidden = set(rng.sample(tokens, len(tokens) // 5))
        without = model | {
            "vocab": {token: index for token, index in model["vocab"].items() if token not in hidden},
            "merges": [pair for pair in model["merges"] if not hidden & {*pair, "".join(pair)}],
        }
        ids = frozenset(model["vocab"][token] for token in hidden)
        encoder = Encoder(p.typed(p.make_spec(None, p.byte_level(), model=model)), hidden=ids)
        library = p.in_library(p.make_spec(None, p.byte_level(), model=without))
        words = [*tokens, *("".join(rng.choices(tokens, k=3)) for _ in range(100))]
        assert p.our_ids(encoder, words) == p.library_ids(library, words), seed


@kernel
def merge_pairs(ranks, symbols, offsets, lengths, scratch):
    apply_merges(ranks, symbols, offsets, lengths, scratch)


@pytest.mark.parametrize("count", [0, 1, 2, 5, 100, 4095, 4096, 70_000])
def test_the_table_has_each_pair_and_no_other(count):
    rng, highest = np.random.default_rng(count), MAX_VOCABULARY - 1
    ids = np.concatenate([[0, highest], rng.integers(0, highest, int(count**0.5))])
    merges = np.c_[rng.choice(ids, (count, 2)), rng.integers(0, highest, count)].astype(np.int32)
    results = {(left, right): [result] for left, right, result in merges.tolist()}  # Of equal pairs, the last.
    pairs = [(left, right) for left in ids.tolist() for right in ids.tolist()]
    symbols, offsets = np.array(pairs, np.int32).ravel(), np.arange(0, 2 * len(pairs) + 1, 2)
    merge_pairs(build_ranks(merges), symbols, offsets, np.diff(offsets), MergeScratch.of(2))
    found = [word.tolist() for word in np.split(symbols[: offsets[-1]], offsets[1:-1])]
    assert found == [results.get(pair, list(pair)) for pair in pairs]
