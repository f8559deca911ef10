"""Each layout is read back by the package that trains on it, where there is one."""

import pickle
import random
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import pytest
from support.stores import PartLimits, files_in, make_store, numbered

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.execution.resources import Resources
from tokenmill.export.formats import FORMATS, export_tokens

DOCUMENTS = numbered([0, *random.Random(0).choices([0, 1, 3, 8, 21], k=40), 0])


def run(tokens, out, to, **options):
    return export_tokens(
        tokens, out, to=to, resources=Resources(1, 1 << 30, batch_bytes=58, part_tokens=100), **options
    )


@pytest.fixture
def tokens(tmp_path):
    return make_store(tmp_path / "store", DOCUMENTS, limits=PartLimits(60, 100))


@pytest.fixture(params=[0, 70_000], ids=["narrow", "wide"])
def either(request, tmp_path):
    documents = [[token + request.param for token in document] for document in DOCUMENTS]
    size = 1000 + request.param
    return make_store(tmp_path / "store", documents, vocab_size=size, limits=PartLimits(60, 100)), documents


@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_the_export_and_the_store_itself(either, tmp_path):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    def read(prefix):
        data = IndexedDataset(str(prefix))
        bounds = data.document_indices.tolist()
        return [[token for at in range(*pair) for token in data[at].tolist()] for pair in pairwise(bounds)]

    tokens, documents = either
    assert read(run(tokens, tmp_path / "out", "megatron")["prefix"]) == documents
    assert [ids for path in sorted(tmp_path.glob("store/*.idx")) for ids in read(path.with_suffix(""))] == documents


def test_datatrove_reads_the_nanotron_export(either, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset

    (tokens, documents), out = either, tmp_path / "out"
    run(tokens, out, "nanotron")
    head, count, metric = (out / "data.ds.metadata").read_text().split("\n")
    tokenizer, width = head.split("|")
    ids, positions = list(chain(*documents)), [at for document in documents for at in range(len(document))]
    assert (int(count), metric, Path(tokenizer, "tokenizer.json").read_bytes()) == (len(ids), f"{count} T", b"{}")
    data = DatatroveFolderDataset(str(out), len(ids) - 1, "*.ds", token_size=int(width), return_positions=True)
    assert (data[0]["input_ids"].tolist(), data[0]["positions"].tolist()) == (ids, positions)


def test_llmc(either, tmp_path):
    tokens, documents = either
    run(tokens, tmp_path / "out", "llmc")
    form, dtype = ([20240520, 1], "<u2") if tokens.summary["dtype"] == "uint16" else ([20240801, 7], "<u4")
    paths = sorted(tmp_path.glob("out/*_train_*.bin"))
    shards = [np.fromfile(path, dtype, offset=1024).tolist() for path in paths]
    assert [np.fromfile(path, "<i4", 256).tolist() for path in paths] == [
        [*form, len(shard), *[0] * 253] for shard in shards
    ]
    assert list(chain(*shards)) == list(chain(*documents))
    assert max(map(len, shards)) <= min(100, min(map(len, shards)) + 1)


def test_nanogpt(tokens, tmp_path):
    run(tokens, tmp_path / "out", "nanogpt")
    assert np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist() == list(chain(*DOCUMENTS))
    assert pickle.loads((tmp_path / "out/meta.pkl").read_bytes()) == {"vocab_size": 65_536}
    with pytest.raises(TokenmillError, match="16-bit"):
        run(make_store(tmp_path / "wide", [[65_536]], vocab_size=65_537), tmp_path / "refused", "nanogpt")
    assert not (tmp_path / "refused").exists()


def test_datasets_reads_documents(either, tmp_path):
    from datasets import load_from_disk

    run(either[0], tmp_path / "out", "arrow")
    assert load_from_disk(tmp_path / "out").to_dict() == {"input_ids": either[1]}


@pytest.mark.parametrize("packing", ["concat", "best-fit", "document"])
@pytest.mark.parametrize("last", ["drop", "pad"])
def test_datasets_reads_blocks(tokens, tmp_path, packing, last):
    from datasets import load_from_disk

    blocks = tokens.blocks(9, packing=packing, last=last, boundaries=True)
    items = [{name: array.tolist() for name, array in item.items()} for item in blocks]
    mapped = blocks.to_datasets()
    assert mapped.to_list() == items
    assert mapped.cache_files
    summary = run(tokens, tmp_path / "out", "arrow", block_size=9, packing=packing, last=last)
    assert summary["dropped"] == blocks.summary["dropped"]
    for row, item in zip(load_from_disk(tmp_path / "out"), items, strict=True):
        assert (row["input_ids"], row["labels"]) == (item["input_ids"], item["labels"])
        assert [at for length in row["seq_lengths"] for at in range(length)] == item["position_ids"]


def test_a_dataset_of_no_blocks(tokens):
    assert tokens.blocks(10**6).to_datasets().to_dict() == {"input_ids": [], "labels": []}


@pytest.mark.parametrize("to", FORMATS)
def test_a_flipped_bit_stops_the_export_and_leaves_the_earlier_one(tokens, tmp_path, to):
    run(tokens, tmp_path / "out", to)
    before, part = (
        files_in(tmp_path / "out"),
        max(tmp_path.glob("store/*.bin"), key=lambda path: (path.stat().st_size > 0, path)),
    )
    part.write_bytes(part.read_bytes()[:-1] + b"\x40")
    with pytest.raises(TokenmillError, match=f"{part.name} is damaged"):
        run(tokens, tmp_path / "out", to, overwrite=True)
    assert files_in(tmp_path / "out") == before


def test_overwrite_replaces_only_an_earlier_export(tokens, tmp_path):
    out = tmp_path / "out"
    run(tokens, out, "nanotron")
    (out / "train.bin").write_text("mine")
    with pytest.raises(TokenmillError, match="use --overwrite"):
        run(tokens, out, "megatron")
    with pytest.raises(TokenmillError, match=r"train.bin is in the way"):
        run(tokens, out, "nanogpt", overwrite=True)
    written = run(tokens, out, "megatron", overwrite=True)["files"]
    assert sorted(path.name for path in out.glob("[!.]*")) == [*written, "train.bin"]
    with pytest.raises(TokenmillError, match="is a token store"):
        run(tokens, tmp_path / "store", "megatron", overwrite=True)


@pytest.mark.parametrize(
    ("to", "options"),
    [("megatron", {"block_size": 8}), ("arrow", {"packing": "best-fit"}), ("arrow", {"block_size": 0}), ("npy", {})],
)
def test_bad_options_write_nothing(tokens, tmp_path, to, options):
    with pytest.raises(UsageError):
        run(tokens, tmp_path / "out", to, **options)
    assert not (tmp_path / "out").exists()
