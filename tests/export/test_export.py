"""Each layout is read back by the package that trains on it, where there is one."""

import json
import pickle
import random
import threading
from itertools import chain, pairwise
from pathlib import Path

import fsspec
import numpy as np
import pytest
from support.command import summary_of
from support.exports import real_store, run, with_eos
from support.real import mistral_folder
from support.stores import files_in, make_store, numbered, small_tokenizer

import tokenmill
from tokenmill import Tokens
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.exports.writing import FORMATS
from tokenmill.files.folders import LocalFolder

DOCUMENTS = with_eos(numbered([0, *random.Random(0).choices([0, 1, 3, 8, 21], k=40), 0]))
OF_DOCUMENTS = [name for name, form in FORMATS.items() if form.documents and not form.text]


@pytest.fixture
def tokens(tmp_path):
    return real_store(tmp_path / "store", DOCUMENTS)


@pytest.fixture(params=[0, 70_000], ids=["narrow", "wide"])
def either(request, tmp_path):
    documents = [[token and token + request.param for token in document] for document in DOCUMENTS]
    size = 1000 + request.param
    return real_store(tmp_path / "store", documents, vocab_size=size), documents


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
    spec = small_tokenizer().to_str().encode()
    ids, positions = list(chain(*documents)), [at for document in documents for at in range(len(document))]
    assert (int(count), metric, Path(tokenizer, "tokenizer.json").read_bytes()) == (len(ids), f"{count} T", spec)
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
    assert pickle.loads((tmp_path / "out/meta.pkl").read_bytes())["vocab_size"] == 1000
    with pytest.raises(TokenmillError, match="16-bit"):
        run(make_store(tmp_path / "wide", [[65_536]], vocab_size=65_537), tmp_path / "refused", "nanogpt")
    assert not (tmp_path / "refused").exists()


def test_datasets_reads_documents(either, tmp_path):
    from datasets import load_from_disk

    run(either[0], tmp_path / "out", "arrow")
    assert load_from_disk(tmp_path / "out").to_list() == [
        {"input_ids": ids, "labels": [-100, *ids[1:]], "attention_mask": [1] * len(ids)} for ids in either[1] if ids
    ]


@pytest.mark.parametrize("packing", ["concat", "best-fit", "document"])
@pytest.mark.parametrize("last", ["drop", "pad"])
def test_datasets_reads_blocks(tokens, tmp_path, packing, last):
    from datasets import load_from_disk

    blocks = tokens.blocks(9, packing=packing, last=last, boundaries=True)
    items = [{name: array.tolist() for name, array in item.items()} for item in blocks]
    mapped = blocks.to_datasets()
    assert mapped.remove_columns("seq_lengths").to_list() == items
    assert mapped.cache_files
    summary = run(tokens, tmp_path / "out", "arrow", block_size=9, packing=packing, last=last)
    assert summary["dropped"] == blocks.summary["dropped"]
    for row, item in zip(load_from_disk(tmp_path / "out"), items, strict=True):
        assert (row["input_ids"], row["labels"]) == (item["input_ids"], item["labels"])
        assert [at for length in row["seq_lengths"] for at in range(length)] == item["position_ids"]
        assert row["position_ids"] == item["position_ids"]


def test_a_dataset_of_no_blocks(tokens):
    assert tokens.blocks(10**6).to_datasets().to_dict() == {"input_ids": [], "labels": []}


@pytest.mark.parametrize("options", [{}, {"seed": 0}, {"validation": 0.3}])
@pytest.mark.parametrize("to", OF_DOCUMENTS)
def test_a_flipped_bit_stops_the_export_and_leaves_the_earlier_one(tokens, tmp_path, to, options):
    run(tokens, tmp_path / "out", to)
    before, part = (
        files_in(tmp_path / "out"),
        max(tmp_path.glob("store/*.bin"), key=lambda path: (path.stat().st_size > 0, path)),
    )
    part.write_bytes(part.read_bytes()[:-1] + b"\x40")
    with pytest.raises(TokenmillError, match=f"{part.name} is damaged"):
        run(tokens, tmp_path / "out", to, overwrite=True, **options)
    assert files_in(tmp_path / "out") == before


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_flipped_bit_stops_a_shuffled_export_of_an_earlier_release(tmp_path, is_remote):
    released = Path(__file__).parents[1] / "released/0.2/tokens"
    files = {name: (released / name).read_bytes() for name in files_in(released)}
    name = max(name for name in files if name.endswith(".bin"))
    files[name] = bytes([files[name][0] ^ 1]) + files[name][1:]
    store = f"{'memory://' * is_remote}{tmp_path}/store"
    for name, content in files.items():
        with fsspec.open(f"{store}/{name}", "wb") as file:
            file.write(content)
    with pytest.raises(TokenmillError, match="is damaged"):
        run(store, tmp_path / "out", "llmc", seed=0)


def test_overwrite_replaces_only_an_earlier_export(tokens, tmp_path):
    out = tmp_path / "out"
    run(tokens, out, "nanotron")
    (out / "train.bin").write_text("mine")
    with pytest.raises(TokenmillError, match="use --overwrite"):
        run(tokens, out, "megatron")
    with pytest.raises(TokenmillError, match=r"train.bin is in the way"):
        run(tokens, out, "nanogpt", overwrite=True)
    written = run(tokens, out, "megatron", overwrite=True)["files"]
    assert sorted(path.name for path in out.glob("[!.]*")) == sorted(
        {"train.bin", *(name.split("/")[0] for name in written)}
    )
    with pytest.raises(TokenmillError, match="is a token store"):
        run(tokens, tmp_path / "store", "megatron", overwrite=True)


@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("megatron", {"block_size": 8}),
        ("arrow", {"packing": "best-fit"}),
        ("arrow", {"block_size": 0}),
        ("megatron-bridge", {}),
        ("olmo", {"block_size": 8}),
        ("npy", {}),
        ("llmc", {"weights": [1, 2]}),
        ("llmc", {"weights": 1}),
        ("llmc", {"weights": {1: 1}}),
        ("llmc", {"weights": [0]}),
        ("llmc", {"weights": [-1]}),
        ("llmc", {"seed": -1}),
        ("llmc", {"validation": 1}),
        ("llmc", {"tokenizer_name": "gpt2"}),
    ],
)
def test_bad_options_write_nothing(tokens, tmp_path, to, options):
    with pytest.raises(UsageError):
        run(tokens, tmp_path / "out", to, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lengths", [[0, 0, 0, 0, 2, 0, 0, 0, 0, 1, 3, 0, 0, 0], [1, 1, 0]])
def test_megatron_opens_every_part_though_some_shards_had_no_tokens(tmp_path, lengths):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    tokens = make_store(tmp_path, numbered(lengths), shard_documents=2)
    parts = [IndexedDataset(str(path.with_suffix(""))) for path in sorted(tmp_path.glob("*.idx"))]
    assert [ids.tolist() for part in parts for ids in part[:]] == list(filter(None, numbered(lengths)))
    assert tokens.lengths.tolist() == lengths


@pytest.mark.parametrize("kind", ["bytes", "mistral"])
def test_nanogpts_sample_script_can_encode_and_decode(tmp_path, kind):
    """It joins `itos[i]` for the ids, and looks up `stoi[c]` for the characters of a prompt: by default, a line end."""
    text = "def main():\n    return the  end"
    tokens = tokenmill.tokenize([text], small_tokenizer() if kind == "bytes" else mistral_folder(), tmp_path / "store")
    run(tokens, tmp_path / "out", "nanogpt")
    meta = pickle.loads((tmp_path / "out/meta.pkl").read_bytes())
    assert set(meta["itos"]) == set(range(meta["vocab_size"]))
    spelled = "".join(meta["itos"][token] for token in np.fromfile(tmp_path / "out/train.bin", np.uint16).tolist())
    assert spelled == (f"{text}<eos>" if kind == "bytes" else f"<s> {text}</s>")
    assert "".join(meta["itos"][meta["stoi"][character]] for character in text) == text


def test_two_nanotron_exports_can_name_one_tokenizer(tokens, tmp_path, capsys):
    """nanotron requires the same first line of each folder's metadata, and loads the tokenizer that it names."""
    from transformers import AutoTokenizer

    name = run(tokenmill.tokenize(["a"], small_tokenizer(), tmp_path / "one"), tmp_path / "a", "nanotron")["tokenizer"]
    assert f"{name!r}" in capsys.readouterr().err
    run(tokens, tmp_path / "b", "nanotron", tokenizer_name=name, validation=0.5)
    assert [path.read_text().split("\n")[0] for path in tmp_path.rglob("*.metadata")] == [f"{name}|2"] * 3
    assert len(AutoTokenizer.from_pretrained(name)) == 500


def splits_in(out, to):
    """The ids of an export's training and validation files, found as its trainer finds them."""
    if to == "arrow":
        from datasets import load_from_disk

        return [list(chain(*load_from_disk(out)[name]["input_ids"])) for name in ("train", "validation")]
    if to == "megatron":
        from megatron.core.datasets.indexed_dataset import IndexedDataset

        found = (IndexedDataset(str(out / f"{name}_text_document")) for name in ("data", "valid"))
        return [np.concatenate(data[:]).tolist() for data in found]
    patterns = {
        "nanotron": ("train/**/*.ds", "validation/**/*.ds"),
        "olmo": ("train/token_ids_*.npy", "validation/token_ids_*.npy"),
        "llmc": ("*_train_*.bin", "*_val_*.bin"),
        "nanogpt": ("train.bin", "val.bin"),
    }[to]
    files = (sorted(out.glob(pattern)) for pattern in patterns)
    return [[int(i) for path in some for i in np.fromfile(path, "<u2", offset=1024 * (to == "llmc"))] for some in files]


@pytest.fixture
def joined(tmp_path):
    real_store(tmp_path / "a", DOCUMENTS[:17])
    real_store(tmp_path / "b", DOCUMENTS[17:])
    return Tokens.open(tmp_path / "a", tmp_path / "b")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("to", OF_DOCUMENTS)
def test_each_format_gets_its_validation_files(joined, tmp_path, to):
    def sides(seed):
        return [np.concatenate(list(side)).tolist() for side in joined.split(0.25, seed=seed)]

    summary = run(joined, tmp_path / "plain", to, validation=0.25)
    assert splits_in(tmp_path / "plain", to) == sides(0)
    assert [summary["tokens"], summary["validation"]["tokens"]] == list(map(len, sides(0)))
    run(joined, tmp_path / "shuffled", to, validation=0.25, seed=5)
    train, validation = splits_in(tmp_path / "shuffled", to)
    assert [sorted(train), sorted(validation)] == list(map(sorted, sides(5)))
    assert [train, validation] != sides(5)
    run(joined, tmp_path / "threads", to, threads=3, validation=0.25, seed=5)
    assert splits_in(tmp_path / "threads", to) == [train, validation]


def test_weights_are_shares_of_tokens_all_along(tmp_path, capsys):
    from datasets import load_from_disk

    long, short = [[1] * 19 + [100 + at] for at in range(100)], [[2, 200 + at] for at in range(200)]
    stores = [make_store(tmp_path / name, documents).summary["path"] for name, documents in (("a", long), ("b", short))]
    summary = json.loads(json.dumps(run(Tokens.open(*stores), tmp_path / "out", "arrow", weights=[3, 1])))
    rows = list(load_from_disk(tmp_path / "out")["input_ids"])
    assert len(set(map(tuple, rows))) == len(rows)
    assert sorted(row for row in rows if row[0] == 2) == short != [row for row in rows if row[0] == 2]
    assert all(row in long for row in rows if row[0] == 1)
    ahead = np.cumsum([len(row) * (1 if row[0] == 1 else -3) for row in rows])
    assert abs(ahead).max() <= 20
    assert [(each["tokens"], each["left_out"]) for each in summary["sources"]] == [(1220, 780), (400, 0)]
    assert f"left out 780 tokens of {stores[0]}" in capsys.readouterr().err


def test_the_command_exports_blocks_in_the_order_of_mix(joined, tmp_path):
    from datasets import load_from_disk

    stores, flags = joined.summary["paths"], ["--block-size", 9, "--packing", "best-fit", "--weights", "0.7,0.3"]
    summary = summary_of("export", *stores, "--to", "arrow", *flags, "--seed", 4, "-o", tmp_path / "out")
    sources = {path: Tokens.open(path).blocks(9, packing="best-fit") for path in stores}
    data = tokenmill.mix(sources, weights=dict(zip(stores, [7, 3], strict=True)), seed=4)
    assert list(load_from_disk(tmp_path / "out")["input_ids"]) == [item["input_ids"].tolist() for item in data]
    assert summary["blocks"] == len(data) > 10


def test_an_export_of_blocks_says_what_the_weights_left_out_of_each_store(tmp_path, capsys):
    for name, count in (("a", 4), ("b", 10)):
        make_store(tmp_path / name, numbered([5] * count))
    run(Tokens.open(tmp_path / "a", tmp_path / "b"), tmp_path / "out", "arrow", block_size=5, weights=[0, 1])
    said = capsys.readouterr().err
    assert f"left out 4 blocks of {tmp_path / 'a'}" in said
    assert said.count("left out") == 1
    assert "max_epochs" not in said


def test_a_validation_share_that_holds_nothing_is_refused(tokens, tmp_path):
    with pytest.raises(TokenmillError, match="give --validation a larger share"):
        run(tokens, tmp_path / "out", "llmc", validation=1e-6)
    assert not list(tmp_path.glob("out/[!.]*"))


def test_threads_read_at_once(tmp_path, monkeypatch):
    tokens = make_store(tmp_path / "store", numbered([29] * 6))  # Six batches.
    together, read = threading.Barrier(2, timeout=20), LocalFolder.read
    monkeypatch.setattr(
        LocalFolder, "read", lambda folder, name, *span: (span and together.wait(), read(folder, name, *span))[1]
    )
    assert run(tokens, tmp_path / "out", "llmc", threads=2)["tokens"] == 174
