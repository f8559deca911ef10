import json
import math
import pickle
import random
from collections import Counter

import numpy as np
import pytest
from support.stores import make_store, numbered, tokenizer_file  # noqa: F401

from tokenmill import Mix, TokenmillError, Tokens, mix, tokenize
from tokenmill.errors import UsageError

SIZES = {"web": 50, "code": 21, "math": 4}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Each id is in one place only: those of the sources start from 1,000, 2,000 and 3,000."""
    folder, made = tmp_path_factory.mktemp("sources"), {}
    for number, (name, blocks) in enumerate(SIZES.items(), 1):
        documents = [[1000 * number + token for token in ids] for ids in numbered([1, 3] * blocks)]
        made[name] = make_store(folder / name, documents, shard_documents=9)
    return made


@pytest.fixture
def sources(stores):
    return {name: tokens.blocks(4, boundaries=True) for name, tokens in stores.items()}


def origins(data):
    return [tuple(data.origin(item).values()) for item in range(len(data))]


@pytest.mark.parametrize("seed", range(12))
def test_shares_epochs_and_phases(sources, seed):
    rng = random.Random(seed)
    firsts = [0, *sorted(rng.sample(range(1, 300), seed % 4))]
    phases = [(first, {name: rng.choice([0, 1, 2.5, 7]) for name in SIZES} | {"code": 1}) for first in firsts]
    data = mix(sources, weights=phases, length=400, seed=seed, max_epochs=100)
    places = origins(data)
    for (first, weights), stop in zip(phases, [*firsts[1:], 400], strict=True):
        counts = Counter(name for name, _, _ in places[first:stop])
        for name, weight in weights.items():
            assert abs(counts[name] - (stop - first) * weight / sum(weights.values())) < (2 if weight else 1)
    for name, blocks in SIZES.items():
        taken = [(index, epoch) for source, index, epoch in places if source == name]
        assert [epoch for _, epoch in taken] == [at // blocks for at in range(len(taken))]
        assert len(set(taken)) == len(taken)
        assert {index for index, _ in taken} <= set(range(blocks))
        assert data.summary["sources"][name] == {
            "blocks": blocks,
            "items": len(taken),
            "tokens": 4 * len(taken),
            "real_tokens": 4 * len(taken),
            "target_tokens": 2 * len(taken),
            "padding_tokens": 0,
            "share": len(taken) / 400,
            "epochs": len(taken) / blocks,
        }
    expected = [sources[name][index] for name, index, _ in places[:40]]
    np.testing.assert_equal(list(data[:40]), expected)
    np.testing.assert_equal(data.__getitems__([*range(40), 3, -400]), [*expected, expected[3], expected[0]])


@pytest.mark.parametrize("epochs", [1, 3])
def test_by_default_each_epoch_has_every_block_once(sources, epochs, capsys):
    data = mix(sources, max_epochs=epochs)
    every = [(name, index, epoch) for name in SIZES for index in range(SIZES[name]) for epoch in range(epochs)]
    assert sorted(origins(data)) == sorted(every)
    assert json.loads(json.dumps(data.summary))["tokens"] == 4 * 75 * epochs
    assert capsys.readouterr().err == ""


def test_every_seed_and_epoch_has_an_order_of_its_own(sources):
    orders = {
        tuple(index for _, index, _ in origins(mix({"web": sources["web"]}, seed=seed, max_epochs=3)[first:][:50]))
        for seed in range(3)
        for first in (0, 50, 100)
    }
    assert len(orders - {tuple(range(50))}) == 9


def test_an_item_does_not_depend_on_units_names_length_or_later_phases(sources):
    def order(sources, weights, length=60):
        data = mix(sources, weights=weights, length=length, max_epochs=math.inf)
        return [item["input_ids"].tolist() for item in data[:60]]

    weights = {"web": 7, "code": 2, "math": 1}
    expected = order(sources, weights)
    assert order(sources, {"math": np.float64(0.1), "web": 0.7, "code": 0.2}) == expected
    assert order(sources, [(0, weights), (60, {"math": 1})], 10**12) == expected
    assert order(*({name.upper(): each[name] for name in SIZES} for each in (sources, weights))) == expected


def test_a_weight_of_a_thousandth_is_in_every_few_thousand_items(sources):
    data = mix(sources, weights={"web": 0.7, "code": 0.299, "math": 0.001}, length=10**9, max_epochs=math.inf)
    for first in range(0, 10**9 - 3000, 9_999_991):
        assert 2 <= data[first : first + 3000].summary["sources"]["math"]["items"] <= 4


def test_no_rank_of_a_strided_sampler_is_stuck_with_one_source(sources):
    data = mix(sources, weights={"web": 1, "code": 1, "math": 0}, length=1000, max_epochs=100)
    assert 0.4 < data[::2].summary["sources"]["web"]["share"] < 0.6


@pytest.mark.parametrize("seed", range(10))
def test_slices_are_views_of_the_same_items(sources, seed):
    rng, data = random.Random(seed), mix(sources, max_epochs=2)
    expected = origins(data)
    for _ in range(3):
        ends = (rng.choice([None, rng.randrange(-len(data) - 2, len(data) + 2)]) for _ in range(2))
        taken = slice(*ends, rng.choice([None, None, -1, 3]))
        data, expected = pickle.loads(pickle.dumps(data[taken])), expected[taken]
        assert isinstance(data, Mix)
        assert origins(data) == expected
        counts = Counter(name for name, _, _ in expected)
        assert {name: each["items"] for name, each in data.summary["sources"].items()} == {n: counts[n] for n in SIZES}
    with pytest.raises(IndexError):
        data[len(data)]


def test_a_mix_pickles_small_whatever_its_length(sources):
    data = mix(sources, length=10**12, max_epochs=math.inf)
    assert len(pickle.dumps(data)) < 2500
    np.testing.assert_equal(pickle.loads(pickle.dumps(data))[-1], data[10**12 - 1])


@pytest.mark.parametrize("max_epochs", [0.5, 1, 4])
def test_the_mix_ends_where_a_source_would_pass_its_epochs(sources, max_epochs, capsys):
    options = {"weights": {"web": 3, "code": 1, "math": 2}, "max_epochs": max_epochs}
    data = mix(sources, **options)
    assert data.summary["sources"]["math"]["epochs"] == max_epochs
    assert (
        f"ends after {len(data)} items ({4 * len(data)} tokens), when 'math' reaches max_epochs"
        in capsys.readouterr().err
    )
    assert origins(mix(sources, length=len(data), **options)) == origins(data)
    with pytest.raises(
        TokenmillError, match=f"needs {max_epochs + 0.25} epochs of the source 'math'.* {len(data)} items"
    ):
        mix(sources, length=len(data) + 1, **options)


@pytest.mark.parametrize("seed", range(8))
def test_counts_of_tokens_round_up_to_whole_blocks(sources, seed):
    rng, late = random.Random(seed), {"code": 1, "math": 1}
    start, tokens = rng.randrange(1, 500), rng.randrange(500, 999)
    data = mix(sources, weights=[("0", SIZES), (str(start), late)], tokens=f"0.{tokens}K", max_epochs=99)
    length, first = math.ceil(tokens / 4), math.ceil(start / 4)
    assert origins(data) == origins(mix(sources, weights=[(0, SIZES), (first, late)], length=length, max_epochs=99))
    assert 0 <= data.summary["tokens"] - tokens < 4 and 0 <= data.summary["phases"][1]["first_token"] - start < 4


@pytest.mark.parametrize(
    ("max_epochs", "last"),
    [({"math": 3}, "math"), ({"math": math.inf}, "code"), ({"math": 99, "code": 9, "web": 0.5}, "web")],
)
def test_each_source_has_its_own_epochs(sources, max_epochs, last):
    options = {"weights": dict.fromkeys(SIZES, 1), "max_epochs": max_epochs}
    data = mix(sources, **options)
    epochs = {name: each["epochs"] for name, each in data.summary["sources"].items()}
    assert epochs[last] == max_epochs.get(last, 1) and all(epochs[name] <= max_epochs.get(name, 1) for name in SIZES)
    with pytest.raises(UsageError, match=f"epochs of the source '{last}'"):
        mix(sources, tokens=4 * len(data) + 1, **options)


def test_the_summary_prints_as_a_table(stores):
    sources = {"网": stores["web"].blocks(7, last="pad", boundaries=True)}
    sources["a\x1bb"] = stores["math"].blocks(7, packing="document", last="pad", boundaries=True)
    data = mix(sources, weights=[(0, {"网": 1}), ("203", {"a\x1bb": 1})], tokens=315, max_epochs={"a\x1bb": 2})
    assert str(data.summary).splitlines() == [
        "mix: 45 blocks of 7 tokens, seed 0",
        "  source  items   share  epochs  tokens  real  targets  padding",
        "  网         29   64.4%    1.00     203   200       86        3",
        "  a\\x1bb     16   35.6%    2.00     112    32       16       80",
        "  total      45                     315   232      102       83",
        "phase 0, from token 0 (item 0)",
        "  网         29  100.0%    1.00     203   200       86        3",
        "  a\\x1bb      0    0.0%    0.00       0     0        0        0",
        "  total      29                     203   200       86        3",
        "phase 1, from token 203 (item 29)",
        "  网          0    0.0%    0.00       0     0        0        0",
        "  a\\x1bb     16  100.0%    2.00     112    32       16       80",
        "  total      16                     112    32       16       80",
    ]


def test_a_phase_that_is_never_reached_is_said(sources, capsys):
    mix(sources, weights=[(0, SIZES), (500, {"math": 1})])
    assert "ends after 75 items (300 tokens), before the phase that starts at item 500" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"web": 1, "code": 1}}, "leaves out the source 'math'"),
        ({"weights": SIZES | {"wbe": 1}}, "names 'wbe'"),
        *(({"weights": SIZES | {"web": bad}}, "weight of 'web'") for bad in (-1, math.nan, math.inf, "1", True, None)),
        ({"weights": dict.fromkeys(SIZES, 0)}, "all weights are 0"),
        ({"weights": [7, 2, 1]}, "must be a dict"),
        ({"weights": []}, "must be a dict"),
        ({"weights": [(1, SIZES)]}, "start at item 0"),
        ({"weights": [(0, SIZES), (9, SIZES), (9, SIZES)]}, "cannot start at item 9"),
        ({"weights": [(0, SIZES), ("5", SIZES), ("8", SIZES)]}, "item 2, which is where '8' tokens end in blocks of 4"),
        ({"weights": [(0, SIZES), (1e3, SIZES)]}, "at an item, as an int, or at tokens"),
        ({"weights": [(0, SIZES), ("soon", SIZES)]}, "the start of a phase"),
        ({"tokens": "1G"}, "tokens must be a whole number"),
        ({"tokens": 8, "length": 2}, "give one of them"),
        ({"tokens": "1K"}, r"250 items \(1,000 tokens\) needs .* at most 75 items \(300 tokens\)"),
        ({"max_epochs": {"wbe": 2}}, "max_epochs names 'wbe'"),
        ({"max_epochs": {"web": 0}}, r"max_epochs\['web'\] must be more than 0"),
        ({"max_epochs": {"web": math.inf}, "weights": [(0, SIZES), (9, {"web": 1})]}, "never end"),
        ({"length": 1e6}, "length must be a whole number"),
        ({"seed": -1}, "seed"),
        ({"max_epochs": 0}, "max_epochs"),
        ({"max_epochs": 1e30}, "give a length"),
        ({"max_epochs": math.inf}, "give a length"),
    ],
)
def test_bad_options(sources, options, message):
    with pytest.raises(UsageError, match=message):
        mix(sources, **options)


def test_sources_must_be_alike(stores, sources, tmp_path):
    other = make_store(tmp_path / "other", [[1] * 8], tokenizer=b'{"model": {"vocab": {"a": 1}}}')
    for bad, message in [
        (stores["code"], "'bad' is a Tokens"),
        (stores["code"].blocks(8, boundaries=True), "'web' has block_size=4 and 'bad' has block_size=8"),
        (stores["code"].blocks(4), "boundaries=False"),
        (other.blocks(4, boundaries=True), r"'web' and 'bad' were made with different tokenizers \(their model"),
    ]:
        with pytest.raises(UsageError, match=message):
            mix({"web": sources["web"], "bad": bad})
    with pytest.raises(UsageError, match="takes a dict"):
        mix(list(sources.values()))
    respelled = make_store(tmp_path / "same", [[1] * 8], tokenizer=b'{"decoder": null}').blocks(4, boundaries=True)
    assert len(mix({"web": sources["web"], "same": respelled})) == 52


def test_a_source_without_blocks_cannot_have_a_weight(stores):
    sources = {name: tokens.blocks(20) for name, tokens in stores.items()}
    assert len(mix(sources)) == 10 + 4
    with pytest.raises(UsageError, match="'math' has no blocks"):
        mix(sources, weights=SIZES)


def test_sources_whose_documents_end_differently_are_said(tokenizer_file, tmp_path, capsys):  # noqa: F811
    made = {name: tokenize(["some text"], tokenizer_file, tmp_path / name, eos=name != "c") for name in "abc"}
    blocks = {name: tokens.blocks(1) for name, tokens in made.items()}
    mix({name: blocks[name] for name in "ab"})
    assert "was made with" not in capsys.readouterr().err
    mix(blocks)
    Tokens.open(*(tmp_path / name for name in made))
    assert capsys.readouterr().err.count(f"{tmp_path / 'a'} was made with eos=[0], but {tmp_path / 'c'} with []") == 2
