"""Fill-in-the-middle through a mix, a saved mix and every format."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.chat import CHATML, exchange
from support.exports import run
from support.stores import EOS, sample_documents, small_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import tokenmill
from tokenmill.api.commands import show
from tokenmill.dataset.blocks import render
from tokenmill.errors import TokenmillError, UsageError

SIZE = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fim")


@pytest.fixture(scope="module")
def tokens(folder):
    tokenizer = Tokenizer.from_str(small_tokenizer().to_str())
    tokenizer.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>"])
    return tokenmill.tokenize(sample_documents(12), tokenizer, folder / "tokens", eos=EOS)


@pytest.fixture(scope="module")
def data(tokens, folder):
    code = tokens[::-1].blocks(SIZE, fim=0.9, fim_spm=0.3, seed=4, boundaries=True)[-12:]
    sources = {"code": code, "plain": tokens.blocks(SIZE, packing="best-fit", boundaries=True)}
    data = tokenmill.mix(sources, weights={"code": 3, "plain": 1}, length=40, max_epochs={"code": 3})
    data.save(folder / "mix")
    return data


def test_each_epoch_has_other_examples_and_saving_keeps_them(data, folder):
    items, loaded = list(data), tokenmill.Mix.load(folder / "mix")
    assert len({item["input_ids"].tobytes() for item in items}) > 34  # The 30 of code come from 12 blocks.
    np.testing.assert_equal(list(loaded), items)
    np.testing.assert_equal(loaded.__getitems__(range(40)), items)
    last = max(at for at in range(40) if data.origin(at)["source"] == "code")
    assert data.show(last).partition("\n")[2] == render(show(str(folder / "mix"), block=last))


def test_a_mix_is_saved_whose_family_of_markers_are_ordinary_tokens(tmp_path):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False)
    tokenizer.train_from_iterator(["a b <PRE> <SUF> <MID> <EOT>"], trainer)
    tokens = tokenmill.tokenize(["a b a"] * 40, tokenizer, tmp_path / "tokens", eos="</s>")
    data = tokenmill.mix({"code": tokens.blocks(SIZE, fim=1)})
    np.testing.assert_equal(list(data.save(tmp_path / "mix")), list(data))


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_the_summary_counts_the_stored_tokens(tokens, packing):
    blocks = tokens.blocks(SIZE, packing=packing, fim=0.5, boundaries=True)
    lengths = [piece["stop"] - piece["start"] for at in range(len(blocks)) for piece in blocks.origin(at)]
    summary = tokenmill.mix({"code": blocks}).summary
    assert (summary["real_tokens"], summary["target_tokens"]) == (sum(lengths), sum(lengths) - len(lengths))
    assert "code *" in str(summary) and "* Before fill-in-the-middle" in str(summary)


@pytest.mark.parametrize(
    ("to", "pattern", "header"),
    [("megatron", "*.bin", 0), ("nanotron", "*.ds", 0), ("olmo", "*.npy", 0), ("llmc", "*.bin", 1024)],
)
def test_formats_of_bare_ids_hold_whole_items(data, folder, tmp_path, to, pattern, header):
    run(folder / "mix", tmp_path, to, batch_bytes=1200)
    shards = [np.fromfile(path, "<u2", offset=header).reshape(-1, SIZE) for path in sorted(tmp_path.glob(pattern))]
    assert np.concatenate(shards).tolist() == [item["input_ids"].tolist() for item in data]


@pytest.mark.filterwarnings("ignore")
def test_megatron_trains_on_the_items(data, tmp_path):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    prefix, count = run(data, tmp_path / "out", "megatron")["prefix"], len(data)
    options = dict.fromkeys(["reset_position_ids", "reset_attention_mask", "eod_mask_loss"], False)
    options |= {"tokenizer": SimpleNamespace(eod=0, vocab_size=1 << 16, unique_identifiers={}), "split": "1,0,0"}
    config = GPTDatasetConfig(0, SIZE, ([prefix], None), path_to_cache=str(tmp_path), **options)
    samples = GPTDataset(IndexedDataset(prefix), prefix, np.arange(count, dtype=np.int32), count, Split.train, config)
    # It keeps one token over for the last label, so it takes its last sample from a second pass.
    seen = Counter(tuple(samples[at]["tokens"].tolist()) for at in range(count - 1))
    assert seen < Counter(tuple(item["input_ids"].tolist()) for item in data)


def test_formats_of_blocks_hold_the_items_with_their_boundaries(data, folder, tmp_path):
    from datasets import load_from_disk

    run(folder / "mix", tmp_path / "arrow", "arrow", batch_bytes=1200)
    for name in ("input_ids", "labels", "position_ids"):
        assert list(load_from_disk(tmp_path / "arrow")[name]) == [item[name].tolist() for item in data]
    run(data, tmp_path / "bridge", "megatron-bridge", batch_bytes=1200)
    for row, item in zip(pq.read_table(tmp_path / "bridge/train-00000.idx.parquet").to_pylist(), data, strict=True):
        real = item["lengths"].sum()
        assert row["input_ids"] == item["input_ids"][:real].tolist()
        assert row["seq_start_id"] == np.flatnonzero(item["position_ids"][:real] == 0).tolist()
        assert row["loss_mask"] == [*(item["labels"][1:real] != -100), 0]


def test_a_trainer_that_cannot_mask_padding_gets_no_block_for_each_document(tokens, tmp_path):
    with pytest.raises(UsageError, match="would train on the padding"):
        run(tokens.blocks(4096, packing="document", last="pad", fim=0.5), tmp_path, "llmc")


def test_a_reader_that_would_split_examples_is_refused(data, tmp_path):
    with pytest.raises(UsageError, match="would split the examples"):
        run(data, tmp_path, "nanogpt")


def test_no_eos_is_put_between_padded_blocks(tokens, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps(exchange("Hello", "Hi")))
    chat = tokenmill.tokenize(rows, tokens.summary["tokenizer"], tmp_path / "chat", chat=True, chat_template=CHATML)
    data = tokenmill.mix({"code": tokens.blocks(SIZE, fim=1, boundaries=True), "chat": chat.blocks(SIZE)})
    with pytest.raises(TokenmillError, match=r"takes each EOS for the end of a document.* or use --to arrow"):
        run(data, tmp_path / "out", "olmo")
