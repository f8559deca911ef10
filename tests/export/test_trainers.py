"""What each trainer would learn from an export: each target, with all the tokens that it attends to."""

import gzip
import json
import random
import runpy
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from support.exports import real_store, run, with_eos
from support.masks import random_masks
from support.stores import numbered, small_tokenizer

import tokenmill
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.exports import megatron_bridge
from tokenmill.store import gathering

MASKS = random_masks(random.Random(0), 30)
END_OF_TURN = 999
CONVERSATIONS = [
    [END_OF_TURN if now > after else token for token, (now, after) in zip(ids, pairwise([*mask, 0]), strict=True)]
    for ids, mask in zip(numbered(list(map(len, MASKS))), MASKS, strict=True)
]
SIZE = max(map(len, MASKS))


def lessons(sequences):
    """Takes pairs of ids and their unshifted masks."""
    return sorted(list(ids[: at + 1]) for ids, mask in sequences for at in range(1, len(ids)) if mask[at])


def cut_at(starts, *rows):
    return [[row[start:stop] for row in rows] for start, stop in pairwise([*starts, len(rows[0])])]


EXPECTED = lessons(zip(CONVERSATIONS, MASKS, strict=True))


@pytest.fixture
def chats(tmp_path):
    return real_store(tmp_path / "store", CONVERSATIONS, MASKS)


@pytest.fixture
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=small_tokenizer(), eos_token="<eos>", pad_token="<eos>")


def sft_lessons(tmp_path, tokenizer, **options):
    from datasets import load_from_disk
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    arguments = SFTConfig(tmp_path / "run", per_device_train_batch_size=2, use_cpu=True, report_to=[], **options)
    model, rows = LlamaForCausalLM(LlamaConfig(vocab_size=1000, **sizes)), load_from_disk(tmp_path / "out")
    sequences = []
    for batch in SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer).get_train_dataloader():
        assert ("position_ids" in batch) != ("attention_mask" in batch)
        for at, (ids, labels) in enumerate(zip(batch["input_ids"], batch["labels"], strict=True)):
            starts = np.flatnonzero(batch["position_ids"][at] == 0) if "position_ids" in batch else [0]
            assert (labels[starts] == -100).all()
            sequences += cut_at(starts, ids.tolist(), labels != -100)
    return lessons(sequences)


@pytest.mark.parametrize(("block_size", "packing"), [(None, False), (None, True), (SIZE, False)])
def test_trl_trains_on_the_targets(chats, tmp_path, tokenizer, block_size, packing):
    run(chats, tmp_path / "out", "arrow", block_size=block_size, seed=0)
    assert sft_lessons(tmp_path, tokenizer, packing=packing) == EXPECTED


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_trl_cannot_join_the_documents_of_a_packed_row(chats, tmp_path, tokenizer, strategy):
    run(chats, tmp_path / "out", "arrow", block_size=SIZE)
    with pytest.raises(TypeError, match="Packing requires"):
        sft_lessons(tmp_path, tokenizer, packing=True, packing_strategy=strategy)


def test_the_collator_under_axolotl_and_llama_factory_takes_documents_and_refuses_blocks(chats, tmp_path, tokenizer):
    from datasets import load_from_disk
    from transformers import DataCollatorForSeq2Seq

    summary, collate = run(chats, tmp_path / "out", "arrow"), DataCollatorForSeq2Seq(tokenizer)
    rows = load_from_disk(tmp_path / "out")
    assert rows.column_names == ["input_ids", "labels", "attention_mask"]
    batch = collate(rows.to_list())
    is_target = batch["labels"] != -100
    assert lessons(zip(batch["input_ids"].tolist(), is_target, strict=True)) == EXPECTED
    assert batch["attention_mask"].sum(1).tolist() == [sum(map(bool, ids)) for ids in batch["input_ids"]]
    assert is_target.any(1).all()
    assert summary["without_target"] == sum(not any(mask) for mask in MASKS) > 0
    run(chats, tmp_path / "packed", "arrow", block_size=SIZE)
    with pytest.raises((TypeError, ValueError)):
        collate([load_from_disk(tmp_path / "packed")[0]])


@pytest.mark.kernels
@pytest.mark.parametrize("seed", [None, 1])
def test_megatron_bridge_gets_a_shifted_mask(chats, tmp_path, monkeypatch, seed):
    """For each sequence, its reader takes all ids but the last as inputs, and as many entries of the mask."""
    monkeypatch.setattr(megatron_bridge, "ROW_GROUPS", 2)
    monkeypatch.setattr(gathering, "MIN_MAPPED", 1)
    monkeypatch.setattr("tokenmill.exports.blocks.SPARE_PER_BATCH", 1)
    summary = run(chats, tmp_path / "out", "megatron-bridge", block_size=SIZE, seed=seed, validation=0.3)
    sequences = []
    for split, counted in (("train", summary), ("validation", summary["validation"])):
        assert counted["pattern"] == str(tmp_path / "out" / f"{split}-*.idx.parquet")
        table = pq.read_table(sorted(tmp_path.glob(f"out/{split}-*.idx.parquet")))
        assert [str(field.type.value_type) for field in table.schema] == ["int32", "int8", "int32"]
        assert len(table) == counted["blocks"]
        for row in table.to_pylist():
            assert row["seq_start_id"][0] == 0 and len(row["input_ids"]) == len(row["loss_mask"]) <= SIZE
            assert 0 not in row["input_ids"]
            sequences += cut_at(row["seq_start_id"], row["input_ids"], row["loss_mask"])
    assert lessons((ids, [0, *mask[:-1]]) for ids, mask in sequences) == EXPECTED
    assert not any(mask[-1] for _, mask in sequences)


def test_the_torchtitan_example_shifts_the_labels(chats):
    """torchtitan compares each position's output with the label in the same place."""
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "feed_torchtitan.py"))
    batch = example["join_blocks"](list(chats.blocks(SIZE)))
    sequences = cut_at(np.flatnonzero(batch["positions"] == 0), batch["input_ids"].tolist(), batch["labels"].tolist())
    found = [[*ids[: at + 1], label] for ids, labels in sequences for at, label in enumerate(labels) if label != -100]
    assert sorted(found) == EXPECTED


def olmo_documents(out):
    """Its reader finds documents by EOS or in the `.csv.gz` file, so the two must agree."""
    eos, documents = json.loads((out / "olmo_tokenizer.json").read_text())["eos_token_id"], []
    for path in sorted(out.glob("token_ids_part_*.npy")):
        ids, mask_path = np.fromfile(path, np.uint16), path.with_name(path.name.replace("token_ids", "labels_mask"))
        mask = np.fromfile(mask_path, bool) if mask_path.exists() else np.ones(len(ids), bool)
        bounds = [0, *(np.flatnonzero(ids == eos) + 1)]
        listed = gzip.decompress(path.with_suffix(".csv.gz").read_bytes()).decode()
        assert listed == "".join(f"{start},{end}\n" for start, end in pairwise(bounds))
        assert len(ids) == len(mask) == bounds[-1]
        documents += cut_at(bounds[:-1], ids.tolist(), mask)
    return documents


@pytest.mark.parametrize("kind", ["documents", "shuffled", "blocks"])
def test_olmo_gets_conversations_with_an_untrained_token_between_them(chats, tmp_path, capsys, kind):
    source = chats.blocks(SIZE) if kind == "blocks" else chats
    summary = run(source, tmp_path / "out", "olmo", seed=3 if kind == "shuffled" else None)
    assert lessons(olmo_documents(tmp_path / "out")) == EXPECTED
    assert (summary["eos"], summary["eos_added"]) == (0, True)
    assert "followed by '<eos>', which is not a target" in capsys.readouterr().err
    assert len(list(tmp_path.glob("out/labels_mask_*.npy"))) > 1


def test_olmo_gets_no_more_than_the_store_if_one_token_ends_each_document(tmp_path):
    documents = with_eos(numbered([3, 0, 150, 2]))
    masks = [[at % 2 for at in range(len(ids))] for ids in documents]
    for name, some in (("text", None), ("chat", masks)):
        assert not run(real_store(tmp_path / name, documents, some), tmp_path / f"{name}-out", "olmo")["eos_added"]
        assert [ids for ids, _ in olmo_documents(tmp_path / f"{name}-out")] == list(filter(None, documents))
    assert lessons(olmo_documents(tmp_path / "chat-out")) == lessons(zip(documents, masks, strict=True))


def test_conversations_that_olmo_cannot_get_whole_are_refused(chats, tmp_path):
    with pytest.raises(UsageError, match="whole conversations"):
        run(chats.blocks(8, packing="concat"), tmp_path / "out", "olmo")
    with pytest.raises(TokenmillError, match="add a special token"):
        run(real_store(tmp_path / "full", [[1, 0, 2, 0]], [[0, 1, 0, 1]]), tmp_path / "out", "olmo")


@pytest.fixture
def own_eos(tmp_path, tokenizer):
    """A store whose documents do not end with its tokenizer's EOS."""
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|dok é|>"]})
    texts = [f"document {number} " * (1 + number % 4) for number in range(20)]
    return tokenmill.tokenize(texts, tokenizer, tmp_path / "store", eos="<|dok é|>")


def test_nanotron_splits_at_the_stores_own_eos(own_eos, tmp_path):
    from datatrove.utils.dataset import DatatroveFolderDataset
    from transformers import AutoTokenizer

    name = run(own_eos, tmp_path / "out", "nanotron")["tokenizer"]
    options = {
        "return_positions": True,
        "positions_from_eos_token_id": AutoTokenizer.from_pretrained(name).eos_token_id,
    }
    data = DatatroveFolderDataset(str(tmp_path / "out"), int(own_eos.lengths.sum()) - 1, "*.ds", **options)
    assert data[0]["positions"].tolist() == [at for length in own_eos.lengths for at in range(length)]
    run(own_eos, tmp_path / "second", "nanotron", tokenizer_name=name)
    for other in (own_eos.summary["tokenizer"], "an/id-on-the-hub"):
        with pytest.raises(TokenmillError, match="would split them at '<eos>'"):
            run(own_eos, tmp_path / "third", "nanotron", tokenizer_name=other)


@pytest.mark.filterwarnings("ignore")
def test_megatron_splits_at_the_stores_own_eos(own_eos, tmp_path, capsys):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split
    from transformers import AutoTokenizer

    summary = run(own_eos, tmp_path / "out", "megatron")
    assert f"give the trainer the tokenizer in {summary['tokenizer']}" in capsys.readouterr().err
    prefix, eod = summary["prefix"], AutoTokenizer.from_pretrained(summary["tokenizer"]).eos_token_id
    options = {"reset_position_ids": True, "reset_attention_mask": False, "eod_mask_loss": False}
    options |= {"tokenizer": SimpleNamespace(eod=eod, vocab_size=501, unique_identifiers={}), "split": "1,0,0"}
    config = GPTDatasetConfig(0, summary["tokens"] - 1, ([prefix], None), path_to_cache=str(tmp_path), **options)
    item = GPTDataset(IndexedDataset(prefix), prefix, np.arange(20, dtype=np.int32), None, Split.train, config)[0]
    found = cut_at(np.flatnonzero(item["position_ids"] == 0), [*item["tokens"].tolist(), eod])
    assert sorted(ids for (ids,) in found) == sorted(ids.tolist() for ids in own_eos)


@pytest.mark.parametrize("to", ["megatron", "nanotron", "olmo"])
@pytest.mark.parametrize(
    ("documents", "fault"),
    [
        ([[1, 2], [], [3, 4]], "document 2 does not"),
        ([[1, 0], [2] * 99 + [0, 3, 0]], "document 1 has that token before its end"),
        ([[0, 1, 0]], "document 0 has that token before its end"),
    ],
)
def test_an_export_that_would_be_split_wrongly_is_refused(tmp_path, to, documents, fault):
    with pytest.raises(TokenmillError, match=fault):
        run(real_store(tmp_path / "store", documents), tmp_path / "out", to)
    assert not list(tmp_path.glob("out/[!.]*"))


@pytest.mark.parametrize("to", ["megatron", "nanotron"])
def test_turns_are_not_taken_for_documents(tmp_path, to):
    chats = real_store(tmp_path / "store", [[1, 0, 2, 0]], [[1] * 4], loss="all")
    with pytest.raises(TokenmillError, match="megatron-bridge"):
        run(chats, tmp_path / "out", to)
