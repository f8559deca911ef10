"""Shuffled exports against a naive order, and the bulk reader against the plain one."""

import heapq
import json
import random
import re
from fractions import Fraction
from itertools import chain

import numpy as np
import pytest
from support.exports import real_store, run, with_eos
from support.stores import make_store, numbered

import tokenmill
from tokenmill import Tokens
from tokenmill.dataset.order import SHUFFLING, key_of, shuffled
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.exports import interleaving
from tokenmill.exports.writing import FORMATS
from tokenmill.store import gathering, view


def naive_shuffle(stores, weights, seed):
    end = min(sum(map(len, documents)) / weight for documents, weight in zip(stores, weights, strict=True) if weight)

    def turns(at):
        documents, taken = stores[at], 0
        for position in range(len(documents)):
            if taken <= int(end * weights[at]):
                ids = documents[shuffled(position, len(documents), key_of(seed, SHUFFLING, at))]
                yield taken / float(weights[at]), at, ids
                taken += len(ids)

    return [ids for _, _, ids in heapq.merge(*(turns(at) for at, weight in enumerate(weights) if weight))]


def ids_in(out, pattern="*_train_*.bin"):
    return [token for path in sorted(out.glob(pattern)) for token in np.fromfile(path, "<u2", offset=1024).tolist()]


@pytest.mark.kernels
@pytest.mark.parametrize("seed", range(12))
def test_the_order_of_a_seed_depends_on_no_capacity(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(interleaving, "MIN_RUN", 1)
    monkeypatch.setattr(interleaving, "RUN", rng.choice([1, 9, 1000]))
    monkeypatch.setattr(gathering, "WINDOW_TOKENS", rng.choice([7, 1000]))
    monkeypatch.setattr(gathering, "MIN_MAPPED", rng.choice([1, 2, 1000]))
    monkeypatch.setattr(view, "MAX_SPANS", rng.choice([3, 1000]))
    monkeypatch.setattr(view, "SMALL", rng.choice([0, 1000]))
    documents = numbered([3, 3, 3, *rng.choices([0, 0, 1, 2, 9, 70], k=80)])
    stores = [documents[at :: 1 + seed % 3] for at in range(1 + seed % 3)]
    paths = [make_store(tmp_path / str(at), some, part_tokens=150).summary["path"] for at, some in enumerate(stores)]
    weights = [rng.randint(at == 0, 5) for at in range(len(stores))]
    run(paths, tmp_path / "out", "llmc", rng.choice([1, 3]), rng.choice([16, 5000]), weights=weights, seed=seed)
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    assert ids_in(tmp_path / "out") == list(chain(*naive_shuffle(stores, shares, seed)))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"block_size": 7, "last": "pad", "seed": 1}])
def test_one_side_of_a_split_exports_only_its_own_documents(tmp_path, options):
    from datasets import load_from_disk

    side = make_store(tmp_path / "store", numbered([2, 5, 0, 9] * 10), part_tokens=30).split(0.3)[0].split(0.5)[1]
    run(side, tmp_path / "out", "arrow", **options)
    assert sorted(filter(None, chain(*load_from_disk(tmp_path / "out")["input_ids"]))) == [*np.concatenate([*side])]


@pytest.fixture
def mixed(tmp_path):
    documents = with_eos(numbered([1, 4, 0, 19, 6] * 12))
    sources = {name: real_store(tmp_path / name, documents[at::2]) for at, name in enumerate("ab")}
    blocks = {"a": sources["a"].blocks(8, last="pad", boundaries=True)}
    blocks["b"] = sources["b"].blocks(8, packing="best-fit", boundaries=True, pad_id=999)
    return tokenmill.mix(blocks, weights={"a": 2, "b": 3}, length=60, max_epochs=2)[3:], blocks, sources


@pytest.mark.kernels
@pytest.mark.parametrize(("batches", "stretches"), [(1, 1000), (3, 1000), (16, 20)])
def test_a_mix_is_exported_item_by_item(mixed, tmp_path, monkeypatch, batches, stretches):
    from datasets import load_from_disk

    monkeypatch.setattr("tokenmill.exports.blocks.SPARE_PER_BATCH", 1)
    monkeypatch.setattr("tokenmill.exports.blocks.GATHERED_BATCHES", batches)
    monkeypatch.setattr("tokenmill.exports.blocks.MAX_SPANS", stretches)
    data, fingerprints = mixed[0], set()
    for at, source in enumerate([data, data[::-1], mixed[1]["b"]]):
        assert run(source, tmp_path / str(at), "arrow")["blocks"] == len(source)
        rows = load_from_disk(tmp_path / str(at))
        fingerprints.add(rows._fingerprint)
        for name in ("input_ids", "labels", "position_ids"):
            assert list(rows[name]) == [item[name].tolist() for item in source]
    assert len(fingerprints) == 3


def whole_documents(data, blocks, sources):
    return [
        sources[item["source"]][stretch["document"]].tolist()
        for item in map(data.origin, range(len(data)))
        for stretch in blocks[item["source"]].origin(item["index"])
        if stretch["start"] == 0
    ]


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_that_cuts_its_own_blocks_gets_the_whole_documents_of_each_phase(mixed, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    _, blocks, sources = mixed
    full = {"a": sources["a"].blocks(8)}  # Even blocks with no padding would be misread at another length.
    unphased, phased = tokenmill.mix(full), make_phases(blocks).save(tmp_path / "mix")
    assert phased.summary["sources"]["b"]["epochs"] > 1
    summaries = [
        run(unphased, tmp_path / "one", "megatron"),
        *run(tmp_path / "mix", tmp_path / "two", "megatron")["phases"],
    ]
    for summary, data in zip(summaries, [(unphased, full), (phased[:9], blocks), (phased[9:], blocks)], strict=True):
        exported = IndexedDataset(summary["prefix"])
        assert [ids.tolist() for ids in exported[:]] == whole_documents(*data, sources)


def test_an_export_says_when_whole_documents_change_the_size_of_a_source(tmp_path, capsys):
    blocks = real_store(tmp_path / "long", with_eos(numbered([79]))).blocks(8)
    tokenmill.export(blocks, tmp_path / "all", to="megatron")
    assert "in place of" not in capsys.readouterr().err
    tokenmill.export(tokenmill.mix({"long": blocks[:2]}), tmp_path / "some", to="megatron")
    assert "80 tokens of the source 'long', in place of 16" in capsys.readouterr().err


def make_phases(blocks):
    return tokenmill.mix(blocks, weights=[(0, {"a": 1, "b": 0}), ("72", {"a": 1, "b": 5})], length=80, max_epochs=3)


@pytest.mark.parametrize("to", [name for name, form in FORMATS.items() if not form.text])
def test_each_phase_is_exported_as_its_slice_would_be(mixed, tmp_path, to):
    data = make_phases(mixed[1])
    for _ in range(2):
        summary = run(data, tmp_path / "out", to, overwrite=True)
    assert summary["path"] == str(tmp_path / "out")
    slices = [run(phase, tmp_path / str(at), to)["files"] for at, phase in enumerate([data[:9], data[9:]])]
    if to == "nanotron":  # It does not shuffle.
        first, second, whole = ((tmp_path / name / "data.ds").read_bytes() for name in ("0", "1", "out"))
        assert whole == first + second
        return
    for at, names in enumerate(slices):
        for name in (name for name in names if "tokenizer" not in name):
            assert (tmp_path / f"out/phase_{at}" / name).read_bytes() == (tmp_path / str(at) / name).read_bytes()
    if to == "olmo":
        config = json.loads((tmp_path / "out/phase_1/olmo_tokenizer.json").read_text())
        assert config["identifier"] == summary["tokenizer"] == str(tmp_path / "out/tokenizer")
    if to == "arrow":
        from datasets import load_from_disk

        rows = [ids for phase in load_from_disk(tmp_path / "out").values() for ids in phase["input_ids"]]
        assert rows == [item["input_ids"].tolist() for item in data]


def test_sources_that_cannot_be_exported(mixed, tmp_path):
    data, blocks, sources = mixed
    for source, options in [(data, {"seed": 1}), (blocks["a"], {"block_size": 4}), ([], {}), (sources, {}), (None, {})]:
        with pytest.raises(UsageError):
            run(source, tmp_path / "out", "arrow", **options)
    with pytest.raises(UsageError, match="cannot load a revision"):
        run(data, tmp_path / "out", "nanotron", tokenizer_name="org/model@main")
    with pytest.raises(TokenmillError, match="is empty"):
        run(data[:0], tmp_path / "out", "arrow")
    assert not (tmp_path / "out").exists()


def test_a_block_past_the_budget_is_refused_with_one_that_is_enough(tmp_path):
    make_store(tmp_path / "store", [[1, 2]])
    options = {"to": "megatron-bridge", "block_size": 1 << 24, "last": "pad", "quiet": True}
    with pytest.raises(TokenmillError, match=r"a block of 16,777,216 tokens needs more memory") as refusal:
        tokenmill.export(tmp_path / "store", output=tmp_path / "out", memory="400M", **options)
    budget = re.findall(r"\d+M", str(refusal.value))[-1]
    assert tokenmill.export(Tokens.open(tmp_path / "store"), tmp_path / "out", memory=budget, **options)["blocks"] == 1
