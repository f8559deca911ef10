"""The arithmetic behind mixes and splits. The literal values are a promise to users: never change them."""

import random
from collections import Counter
from fractions import Fraction
from itertools import pairwise, permutations

import numpy as np
import pytest
from support.stores import make_store, numbered

import tokenmill
from tokenmill.dataset.mixing import Phase, Schedule
from tokenmill.dataset.order import Interleaving, Strata, draw, key_of, shuffled


def test_draw_is_splitmix64():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [draw(0, number) for number in range(3)] == draw(0, np.arange(3, dtype=np.uint64)).tolist() == published


def test_a_seeds_mix_never_changes(tmp_path):
    sizes = {"a": 7, "b": 4, "c": 100}
    sources = {name: make_store(tmp_path / name, numbered([size])).blocks(1) for name, size in sizes.items()}

    def order(**options):
        data = tokenmill.mix(sources, length=16, max_epochs=3, **options)
        return " ".join("{source}{index}".format(**data.origin(item)) for item in range(16))

    assert order() == "a5 c13 c54 c62 c37 c71 c77 c82 c59 c5 c91 c81 c56 c87 c0 c99"
    phases = [(0, {"a": 0.5, "b": 0.3, "c": 0.2}), (10, {"b": 3, "c": 1})]
    assert order(weights=phases, seed=2**64 - 1) == "a6 c84 b3 a4 a0 b1 b2 a3 c28 a2 c53 b0 b2 b3 b1 c42"


def test_a_seeds_order_never_changes_at_real_size():
    lengths = [10**9 + source for source in range(2000)]
    schedule = Schedule(lengths, [Phase(0, [Fraction(source + 1, 7) for source in range(2000)])], 1234)
    assert [schedule.locate(item) for item in (0, 499_999_999, 10**13)] == [
        (1687, 459677681, 0),
        (605, 224528977, 0),
        (1263, 988848336, 6),
    ]


def test_a_seeds_views_never_change(tmp_path):
    tokens = make_store(tmp_path, [[number] for number in range(3000)], hashes=list(range(3000)))
    views = [tokens.shuffle(seed=7), tokens.sample(tokens=30, seed=7), tokens.split(0.01, seed=7)[1]]
    views += [views[2].split(0.5, seed=7)[1], tokens.split(0.01, by="source_row")[1]]
    assert [[int(ids[0]) for ids in view[:4]] for view in views] == [
        [2312, 1747, 2505, 2819],
        [23, 79, 113, 141],
        [178, 277, 318, 424],
        [178, 277, 318, 424],
        [235, 347, 519, 701],
    ]


def test_a_seeds_split_never_changes(tmp_path):
    tokens = make_store(tmp_path, [[number] for number in range(3000)])

    def held_out(share, **options):
        return [int(ids[0]) for ids in tokens.split(share, **options)[1]][:8]

    assert held_out(0.001) == [459, 1381, 2871]
    assert held_out(0.3, seed=7) == [2, 3, 8, 12, 15, 17, 20, 24]
    assert held_out(2 / 3, seed=7) == [0, 1, 4, 5, 7, 8, 9, 10]


@pytest.mark.parametrize("count", [1, 2, 3, 63, 64, 65, 1000, 4097])
def test_a_shuffle_loses_nothing(count):
    assert sorted(shuffled(position, count, key_of(count)) for position in range(count)) == list(range(count))


def test_all_orders_of_a_few_are_about_equally_likely():
    seen = Counter(tuple(shuffled(position, 4, key_of(seed)) for position in range(4)) for seed in range(1200))
    chi_squared = sum((seen[order] - 50) ** 2 / 50 for order in permutations(range(4)))
    assert chi_squared < 50  # With 23 degrees of freedom, chance passes this 999 times in 1,000.


def test_neighbours_in_a_shuffle_come_from_anywhere():
    order = [shuffled(position, 10**6, key_of(0)) // 10**5 for position in range(5001)]
    seen = Counter(pairwise(order))
    assert sum((seen[first, second] - 50) ** 2 / 50 for first in range(10) for second in range(10)) < 150


@pytest.mark.parametrize("seed", range(20))
def test_strata_count_what_they_deal(seed):
    rng = random.Random(seed)
    total = rng.choice([2, 10, 97, 10**9])
    left, first = rng.randrange(1, total), rng.choice([0, 5, 10**15])
    strata = Strata(left, total, key_of(seed))
    sides, counts = zip(*map(strata.locate, range(first, first + 300)), strict=True)
    assert strata.lefts(first, first + 300).tolist() == list(sides)
    assert [after - before for before, after in pairwise(counts)] == list(sides[:-1])
    assert all(abs(count - Fraction(left, total) * at) <= 1 for at, count in enumerate(counts, first))


@pytest.mark.parametrize("sources", [1, 2, 5, 2000])
def test_shares_hold_in_every_few_thousand_items(sources):
    rng = random.Random(sources)
    weights = [Fraction(rng.choice([0, 1, 10, 999])) if source else Fraction(1) for source in range(sources)]
    interleaving, total = Interleaving(weights, key_of(0)), sum(weights)
    for first in (0, 3000, 499_000_000):
        counts = interleaving.counts(first)
        for position in range(first, first + 3000):
            source, taken = interleaving.locate(position)
            assert taken == counts[source]
            counts[source] += 1
        assert counts == interleaving.counts(first + 3000)
        strays = (count - (first + 3000) * weight / total for count, weight in zip(counts, weights, strict=True))
        assert max(map(abs, strays)) < 3
        assert not any(count for count, weight in zip(counts, weights, strict=True) if not weight)
