import math
import random

import numpy as np
import pytest
from support import unigram
from support.words import LETTERS, as_arrays, random_words

from tokenmill.models.unigram import expectation, lattice, seeds
from tokenmill.models.unigram.lattice import Lattice, cut_words

pytestmark = pytest.mark.kernels


def random_counts(rng, letters, words=8):
    return {word: rng.choice([1, 1, 2, 7, 1000]) for word in random_words(rng, letters, words, 9)}


def lattice_of(counted, pieces):
    return Lattice(cut_words(*as_arrays(counted)), list(pieces), threads=1)


def check_against_enumeration(lattice, counted, probabilities):
    values = np.array([*probabilities.values()])
    expected = unigram.expect(counted, probabilities)
    reports = []
    found = lattice.expect(values, reports.append)
    assert sum(reports) == sum(map(len, counted))
    assert found.tolist() == pytest.approx([*expected.values()], rel=1e-9, abs=1e-9)
    for piece, score, size in zip(probabilities, *lattice.alternatives(np.log(values)), strict=True):
        others = [split for split in unigram.splits(piece, probabilities) if len(split) > 1]
        scored = [(sum(math.log(probabilities[part]) for part in split), len(split)) for split in others]
        assert (score, size) == pytest.approx(max(scored, default=(-math.inf, 0)))


@pytest.mark.parametrize("power", [1, 30])  # The higher one reaches sums that need an exponent of their own.
def test_counts_and_alternatives_agree_with_enumeration_before_and_after_pruning(power):
    rng = random.Random(power)
    for _ in range(100):
        letters = rng.sample(LETTERS, rng.randint(1, 3))
        counted = random_counts(rng, letters)
        pieces = sorted({*letters, *random_words(rng, letters, 20, 4)})
        rng.shuffle(pieces)
        lattice = lattice_of(counted, pieces)
        for _ in range(3):
            check_against_enumeration(lattice, counted, {piece: rng.uniform(0.1, 1) ** power for piece in pieces})
            kept = [len(piece) == 1 or rng.random() < 0.6 for piece in pieces]
            lattice.keep(np.array(kept))
            pieces = [piece for piece, keep in zip(pieces, kept, strict=True) if keep]


@pytest.mark.parametrize("probability", [1e-40, 0.01, 1e40])
def test_a_word_whose_probability_is_out_of_the_range_of_floats(probability):
    lattice = lattice_of({"ab" * 2000: 3}, ["a", "b", "ab"])
    counts = lattice.expect(np.array([probability, probability, 3 * probability**2]), [].append)
    assert counts.tolist() == pytest.approx([1500, 1500, 4500])


@pytest.mark.parametrize("max_rows", [1, 40, expectation.MAX_ROWS])
@pytest.mark.parametrize("power", [1, 12])  # With the higher one, many words are too improbable for a batch.
def test_batches_give_the_counts_of_the_loop_over_edges_to_the_last_bit(monkeypatch, max_rows, power):
    rng = random.Random(power)
    counted = {word: rng.randint(1, 9) for word in [*random_words(rng, "ab", 300, 150), "a" * 128, "a" * 129]}
    pieces = sorted({"a", "b", *("a" * length for length in range(2, 20)), *random_words(rng, "ab", 300, 12)})
    probabilities = np.array([rng.uniform(0.001, 0.5) ** (power * math.sqrt(len(piece))) for piece in pieces])
    monkeypatch.setattr(expectation, "MAX_ROWS", max_rows)
    in_batches = lattice_of(counted, pieces).expect(probabilities, [].append)
    monkeypatch.setattr(expectation, "_SHORT", 0)
    assert in_batches.tolist() == lattice_of(counted, pieces).expect(probabilities, [].append).tolist()


def test_long_words_are_cut_between_characters_and_lose_nothing():
    counted = {"a": 2, "a" + "中😀" * 5000: 3, "b" * lattice.SEQUENCE_BYTES: 5, "é" * 4096 + "c": 7}
    counts = lattice_of(counted, "abcé中😀").expect(np.full(6, 0.1), [].append)
    assert counts.tolist() == pytest.approx([5, 5 * lattice.SEQUENCE_BYTES, 7, 7 * 4096, 15_000, 15_000])


def seeds_of(counted, letters, **options):
    return seeds.find_seeds(cut_words(*as_arrays(counted)), np.array([*map(ord, letters)], np.int64), **options)


def test_seeds_are_the_most_frequent_substrings():
    rng = random.Random(0)
    for _ in range(200):
        letters = rng.sample(LETTERS, rng.randint(1, 4))
        counted = random_counts(rng, [*letters * 5, "z"], 20)
        rules = {"max_length": rng.randint(1, 7), "branching": rng.random() < 0.5}
        limit, min_count = rng.choice([1, 10, 1000]), rng.choice([1, 2, 8])
        every = {seed: n for seed, n in unigram.substrings(counted, letters, **rules).items() if n >= min_count}
        rules |= {"task_size": 20}
        found = seeds_of(counted, letters, limit=limit, min_count=min_count, threads=1, **rules)
        assert found.items() <= every.items()
        assert [*found.values()] == sorted(every.values(), reverse=True)[:limit]
        assert [*found] == [*seeds_of(counted, letters, limit=limit, min_count=min_count, threads=3, **rules)]


def test_seeds_from_more_distinct_counts_than_have_a_rank():
    counted = {f"{number:05}ab": number for number in range(1, 70_000)}
    found = seeds_of(counted, "ab", limit=9, max_length=16, min_count=1, branching=True, threads=1)
    assert found == {"ab": pytest.approx(sum(counted.values()), rel=1e-3)}
