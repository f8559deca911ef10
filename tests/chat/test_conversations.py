# ruff: noqa: F811
"""Conversations from every kind of input, through the store, to blocks, exports and training."""

import csv
import gzip
import json
import pickle
import runpy
import sys
from datetime import date
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers
from support.chat import CHATML, TOOLS, call, exchange, result, say, trl_templates
from support.cluster import cluster  # noqa: F401
from support.command import run, summary_of
from support.interrupted import SMALL
from support.stores import files_in, small_tokenizer

import tokenmill
from tokenmill import Corpus, TokenmillError, Tokens
from tokenmill.api.commands import show
from tokenmill.api.export import export
from tokenmill.dataset.blocks import render
from tokenmill.store import conversations

ROWS = [
    exchange(*(f"turn {turn} of {row}, é " * (1 + row * turn % 7) for turn in range(2 + row % 5))) for row in range(60)
]
ROWS[30] = exchange("a long question " * 500, "a long answer " * 500)  # Many small batches long.
DATED = "{{ strftime_now('%d %b %Y') }}" + CHATML


@cache
def library():
    tokenizer = tokenizers.Tokenizer.from_str(small_tokenizer().to_str())
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return tokenizer


def tokenize(corpus, out, **options):
    return tokenmill.tokenize(
        corpus, library(), out, **{"chat": True, "chat_template": CHATML, "memory": SMALL} | options
    )


def labelled(row):
    """Ids and labels, turn by turn. No text in `ROWS` merges with the newline before it."""
    ids, labels = [], []
    for message in row["messages"]:
        pieces = [f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n"]
        for at, piece in enumerate(pieces):
            ids += (some := library().encode(piece).ids)
            labels += some if at == 1 and message["role"] == "assistant" else [-100] * len(some)
    return ids, labels


EXPECTED = [labelled(row) for row in ROWS]


def documents_in(blocks):
    """The ids and labels of each stretch of a document in some blocks with boundaries."""
    for item in blocks:
        ends = item["lengths"][item["lengths"] > 0].cumsum()
        for start, stop in zip([0, *ends], ends, strict=False):
            yield item["input_ids"][start:stop].tolist(), item["labels"][start:stop].tolist()


def contents(tokens):
    return list(documents_in(tokens.blocks(1 << 14, packing="document", boundaries=True)))


def jsonl(path, rows=ROWS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "messages"], *([at, json.dumps(row["messages"])] for at, row in enumerate(rows))]
        )
    return path


def written(path, write):
    write(path)
    return path


def dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


def frame(rows):
    return pa.Table.from_pylist(rows).to_pandas()


INPUTS = {
    "jsonl": lambda at, rows: jsonl(at / "a.jsonl", rows),
    "no extension": lambda at, rows: jsonl(at / "rows", rows),
    "gzip": lambda at, rows: written(
        at / "a.jsonl.gz", lambda to: to.write_bytes(gzip.compress(jsonl(at / "b", rows).read_bytes()))
    ),
    "json": lambda at, rows: written(at / "a.json", lambda to: to.write_text(json.dumps(rows, indent=1))),
    "csv": lambda at, rows: as_csv(at / "a.csv", rows),
    "parquet": lambda at, rows: written(
        at / "a.parquet", partial(pa.parquet.write_table, pa.Table.from_pylist(rows), row_group_size=7)
    ),
    "arrow": lambda at, rows: written(at / "saved", dataset(rows).save_to_disk),
    "dataset": lambda _, rows: dataset(rows[::-1]).select(range(len(rows))[::-1]),
    "column": lambda _, rows: dataset(rows)["messages"],
    "streamed": lambda _, rows: dataset(rows).to_iterable_dataset(),
    "table": lambda _, rows: pa.Table.from_pylist(rows),
    "pandas": lambda _, rows: frame(rows),
    "list": lambda _, rows: rows,
    "lists of messages": lambda _, rows: (row["messages"] for row in rows),
    "batches": lambda _, rows: [rows[:9], rows[9:]],
    "several": lambda _, rows: Corpus(dataset(rows[:50]), rows[50:]),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_every_kind_of_input_gives_the_same_and_locates_a_bad_row(kind, tmp_path):
    assert contents(tokenize(INPUTS[kind](tmp_path, ROWS), tmp_path / "out")) == EXPECTED
    (bad := tmp_path / "bad").mkdir()
    rows = [*ROWS[:40], {"messages": [say("narrator", "Once")]}, *ROWS[40:]]
    with pytest.raises(
        TokenmillError, match=rf"(line|row) {42 if kind == 'csv' else 41}: the role 'narrator' is unknown"
    ):
        tokenize(INPUTS[kind](bad, rows), bad / "out")
    tokens = tokenize(INPUTS[kind](bad, rows), bad / "skipped", on_error="skip")
    assert (tokens.summary["skipped"], len(tokens[40]), contents(tokens)) == (1, 0, EXPECTED)


def test_the_nulls_that_a_table_adds_to_tool_calls_are_not_printed(tmp_path):
    other = call()
    other["tool_calls"][0]["function"]["arguments"] = {"days": 3, "long": 2**40}
    rows = [{"messages": [say("user", "a"), each, result()], "tools": TOOLS} for each in (call(), other)]
    sources = [jsonl(tmp_path / "a.jsonl", rows), pa.Table.from_pylist(rows), dataset(rows)]
    first, *others = (
        contents(tokenize(each, tmp_path / str(at), chat_template=trl_templates()["qwen3"]))
        for at, each in enumerate(sources)
    )
    assert others == [first, first]
    assert '{"days": 3, "long": 1099511627776}' in library().decode(first[1][0])


def test_a_template_gets_no_python_object(tmp_path):
    row = {"messages": [say("user", "a", file=tmp_path / "made"), say("assistant", "b")]}
    with pytest.raises(TokenmillError, match="row 1: the chat template rejects it"):
        tokenize([row], tmp_path / "out", chat_template=CHATML + "{{ messages[0].file.touch() if messages[0].file }}")
    assert not (tmp_path / "made").exists()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversations")
    tokenize(jsonl(folder / "a.jsonl"), folder / "tokens")
    return folder / "tokens"


def test_the_ledger_and_the_version(store, tmp_path):
    summary = Tokens.open(store).summary
    assert summary["target_tokens"] == sum(label != -100 for _, labels in EXPECTED for label in labels)
    assert summary["bytes"] == sum(len(library().decode(ids, False).encode()) for ids, _ in EXPECTED)
    summary = tokenize([exchange("a"), None, exchange("<|im_end|>", "b"), exchange("c")], tmp_path / "chat").summary
    assert [summary[name] for name in ("no_target", "empty", "special_spellings")] == [2, 1, 1]
    tokenmill.tokenize(["text"], library(), tmp_path / "text", eos=False)
    manifests = [json.loads((at / "manifest.json").read_text()) for at in (store, tmp_path / "text")]
    assert [manifest["version"] for manifest in manifests] == [3, 3]
    assert "chat" not in manifests[1] and "mask_xxh3" not in manifests[1]["shards"][0]
    with pytest.raises(TokenmillError, match=r"holds conversations and .* plain text"):
        Tokens.open(store, tmp_path / "text")


@pytest.mark.parametrize("packing", [None, "document"])
def test_blocks_cut_no_conversation_in_two_unless_asked(store, packing, capsys):
    blocks = partial(Tokens.open(store).blocks, 200, packing=packing, boundaries=True)
    long = [labels for _, labels in EXPECTED if len(labels) > 200]

    def fitting(labels):
        ends = [end for end in range(1, min(len(labels), 201)) if labels[end - 1] != -100 == labels[end]]
        return len(labels) if len(labels) <= 200 else max(ends, default=0)

    bare = sum(not fitting(labels) for labels in long)
    assert 0 < bare < len(long) < len(ROWS)
    truncated = pickle.loads(pickle.dumps(blocks()))
    assert f"truncated {len(long) - bare} documents longer than a block; left out {bare}" in capsys.readouterr().err
    assert sorted(documents_in(truncated)) == sorted(
        (ids[:end], labels[:end]) for ids, labels in EXPECTED if (end := fitting(labels))
    )
    assert [truncated.summary[name] for name in ("truncated_documents", "truncated_to_no_target")] == [len(long), bare]
    dropped = blocks(overlong="drop")
    assert sorted(documents_in(dropped)) == sorted(each for each in EXPECTED if len(each[0]) <= 200)
    assert (dropped.summary["dropped_documents"], dropped.summary["dropped"]) == (len(long), sum(map(len, long)))
    pieces = [(ids[at : at + 200], labels[at : at + 200]) for ids, labels in EXPECTED for at in range(0, len(ids), 200)]
    assert sorted(documents_in(blocks(overlong="split"))) == sorted(
        (ids, [-100, *labels[1:]]) for ids, labels in pieces if max(labels[1:], default=-1) >= 0
    )
    for each in (truncated, dropped):
        assert each.to_datasets()["labels"][:] == [item["labels"].tolist() for item in each]


def test_conversations_run_together_if_asked(store):
    blocks = Tokens.open(store).blocks(100, packing="concat", boundaries=False)
    labels = np.concatenate([item["labels"] for item in blocks]).tolist()
    expected = [label for _, some in EXPECTED for label in some]
    rows = np.reshape(expected + [-100] * (-len(expected) % 100), (-1, 100))
    assert labels == rows[rows[:, 1:].max(axis=1) >= 0].ravel().tolist()
    with pytest.raises(TokenmillError, match=r"overlong.*needs"):
        Tokens.open(store).blocks(100, packing="concat", overlong="drop")


def test_split_mix_and_collate_keep_the_labels(store, tmp_path):
    text = tokenmill.tokenize(["plain text"], library(), tmp_path, eos=False)
    sources = dict(zip("abc", [*Tokens.open(store).split(0.3), text], strict=True))
    data = tokenmill.mix(
        {name: each.blocks(1 << 14, packing="document", last="pad", boundaries=True) for name, each in sources.items()}
    )
    assert sorted(documents_in(data)) == sorted([*EXPECTED, (text[0].tolist(), [-100, *text[0].tolist()[1:]])])
    items = [sources["a"].blocks(256, boundaries=True)[at] for at in range(3)]
    assert tokenmill.collate(items)["labels"].tolist() == [item["labels"].tolist() for item in items]


def on_day(monkeypatch, day):
    monkeypatch.setattr(conversations, "date", type("Day", (), {"today": lambda: date(2025, 1, day)}))


def test_a_run_resumes_on_another_day_to_the_same_bytes(tmp_path, monkeypatch, capsys):
    def failing():
        yield from ROWS[:55]
        raise ConnectionError

    job = partial(tokenize, chat_template=DATED, fingerprint="v1")
    on_day(monkeypatch, 1)
    job(iter(ROWS), tmp_path / "unbroken", threads=1)
    with pytest.raises(ConnectionError):
        job(failing(), tmp_path / "out")
    last = sorted(tmp_path.glob("out/*.mask"))[-1]
    last.write_bytes(b"\1" * last.stat().st_size)
    on_day(monkeypatch, 2)
    assert job(iter(ROWS), tmp_path / "out").summary["chat"] == {"loss": "assistant", "date": "2025-01-01"}
    assert "resuming" in (said := capsys.readouterr().err) and "was damaged" in said
    assert files_in(tmp_path / "out") == files_in(tmp_path / "unbroken")


def test_a_store_is_reused_or_appended_to_only_with_the_same_options(tmp_path, monkeypatch, capsys):
    (corpus := tmp_path / "corpus").mkdir()
    job = partial(tokenize, corpus, tmp_path / "out", chat_template=DATED)
    jsonl(corpus / "a.jsonl", ROWS[:20])
    on_day(monkeypatch, 1)
    job()
    on_day(monkeypatch, 2)
    jsonl(corpus / "a.jsonl", ROWS[:20])
    job()
    assert "touched, but no id has changed" in capsys.readouterr().err
    jsonl(corpus / "b.jsonl", ROWS[20:])
    for options, difference in [({"loss": "last"}, "loss"), ({"chat_template": CHATML}, "another chat template")]:
        with pytest.raises(TokenmillError, match=f"made with .*{difference}"):
            job(append=True, **options)
    with pytest.raises(TokenmillError, match="made with --chat"):
        tokenmill.tokenize(corpus, library(), tmp_path / "out", eos=False)
    day = library().encode("01 Jan 2025").ids
    grown = job(append=True)
    assert contents(grown) == [(day + ids, [-100] * len(day) + labels) for ids, labels in EXPECTED]
    assert grown.summary["target_tokens"] == sum(label != -100 for _, labels in EXPECTED for label in labels)
    assert grown.origin(25) == {"file": str(corpus / "b.jsonl"), "row": 5}


def test_a_touched_file_whose_masks_differ_has_changed(tmp_path):
    def rows(weight):
        return [{"messages": [say("user", "a"), say("assistant", "b", weight=weight)]}]

    tokenize(jsonl(tmp_path / "a.jsonl", rows(1)), tmp_path / "out")
    with pytest.raises(TokenmillError, match="has changed"):
        tokenize(jsonl(tmp_path / "a.jsonl", rows(0)), tmp_path / "out")


def test_a_cluster_writes_the_same_bytes(cluster, tmp_path, capsys):
    corpus = jsonl(tmp_path / "a.jsonl", [*ROWS, exchange("<|im_end|>", "b")])
    tokenize(corpus, tmp_path / "there", cluster=cluster)
    assert "⟦4<|im_end|>⟧" in capsys.readouterr().err
    tokenize(corpus, tmp_path / "here")
    assert files_in(tmp_path / "there") == files_in(tmp_path / "here")


def test_the_arrow_export_has_the_labels_and_other_formats_refuse(store, tmp_path):
    import datasets

    def exported(name, **options):
        export([str(store)], str(tmp_path / name), to="arrow", memory=SMALL, **options)
        return datasets.load_from_disk(tmp_path / name)

    def rows(split):
        return [(row["input_ids"], row["labels"]) for row in split]

    assert rows(exported("plain")) == EXPECTED
    assert sorted(row for split in exported("split", seed=1, validation=0.2).values() for row in rows(split)) == sorted(
        EXPECTED
    )
    blocks = Tokens.open(store).blocks(200, overlong="drop")
    assert exported("packed", block_size=200, overlong="drop")["labels"][:] == [
        item["labels"].tolist() for item in blocks
    ]
    with pytest.raises(TokenmillError, match="megatron cannot hold the loss masks"):
        export([str(store)], str(tmp_path / "megatron"), to="megatron")
    everything = tokenize(ROWS, tmp_path / "all", loss="all").summary
    with pytest.raises(TokenmillError, match="megatron takes each EOS for the end of a document"):
        export([everything["path"]], str(tmp_path / "megatron"), to="megatron")


@pytest.mark.parametrize("options", [{}, {"block_size": 64}])
def test_a_damaged_mask_is_not_exported(options, tmp_path):
    tokenize(ROWS[:3], tmp_path / "tokens")
    (mask,) = tmp_path.glob("tokens/*.mask")
    mask.write_bytes(b"\1" * mask.stat().st_size)
    with pytest.raises(TokenmillError, match=r"\.mask is damaged: its checksum"):
        export([str(tmp_path / "tokens")], str(tmp_path / "out"), to="arrow", **options)
    mask.unlink()
    with pytest.raises(TokenmillError, match=r"\.mask is damaged: it is missing"):
        Tokens.open(tmp_path / "tokens")


def test_the_command_prints_an_example_and_show_marks_the_targets(tmp_path):
    library().save(str(tokenizer := tmp_path / "tokenizer.json"))
    (template := tmp_path / "chat.jinja").write_text(CHATML)
    corpus = jsonl(tmp_path / "a.jsonl", [exchange("Hi ⟦you⟧", "Hello", "Bye", "So long")])
    flags = "--tokenizer", tokenizer, "--chat", "--chat-template", template, "--loss", "last", "-o", tmp_path / "out"
    said = run("-X", "importtime", "-m", "tokenmill", "tokenize", corpus, *flags, command=[sys.executable]).stderr
    assert r"assistant\n⟦So long<|im_end|>⟧" in said and "transformers" not in said
    shown = render(show(str(tmp_path / "out"), block=0, block_size=100))
    assert "| ⟦So long<|im_end|>⟧\n" in shown and r"Hi \u27e6you\u27e7" in shown and shown.count("⟦") == 1
    assert summary_of("info", tmp_path / "out")["chat"]["loss"] == "last"


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"chat": False}, "give --chat too"),
        ({"eos": True}, "only the template"),
        ({"loss": "user"}, "loss must be one of"),
        ({"chat_template": None}, "has no chat template"),
        ({"chat_template": "missing.jinja"}, "cannot read the chat template"),
        ({"on_error": "replace"}, "reads whole rows"),
        ({"column": "chosen"}, "row 1: there is no column 'chosen'"),
    ],
)
def test_a_bad_option_is_refused(options, problem, tmp_path):
    with pytest.raises(TokenmillError, match=problem):
        tokenize(ROWS, tmp_path, **options)


def test_conversations_and_text_are_not_taken_for_each_other(tmp_path):
    (tmp_path / "a.txt").write_text("Hello")
    with pytest.raises(TokenmillError, match="is plain text"):
        tokenize(tmp_path / "a.txt", tmp_path / "out")
    with pytest.raises(TokenmillError, match="tokenize with --chat"):
        tokenmill.tokenize(dataset(ROWS), library(), tmp_path / "text", eos=False)


def loss_on_targets(model, documents):
    """The mean loss of the targets, with each conversation run on its own."""
    import torch

    total = count = 0
    for ids, labels in documents:
        logits = model(torch.tensor([ids])).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(labels[1:]), reduction="sum").item()
        count += sum(label != -100 for label in labels)
    return total / count


def test_tiny_models_train_on_the_targets_alone_in_trainer_and_in_trl(tmp_path):
    import datasets
    import transformers
    import trl

    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=library(), eos_token="<|im_end|>", chat_template=CHATML
    )
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_on_conversations.py"))
    rows = example["SUMS"][:6]
    documents = list(map(labelled, rows))
    ours = example["trainer_for"](tmp_path, rows, tokenizer, 10)
    export([str(tmp_path / "tokens")], str(tmp_path / "arrow"), to="arrow")
    settings = {"max_steps": 10, "learning_rate": 0.02, "bf16": False, "use_cpu": True}
    config = trl.SFTConfig(str(tmp_path / "trl"), **settings, save_strategy="no", report_to="none")
    model = transformers.LlamaForCausalLM(ours.model.config)
    theirs = trl.SFTTrainer(
        model, config, train_dataset=datasets.load_from_disk(tmp_path / "arrow"), processing_class=tokenizer
    )
    for trainer in (ours, theirs):
        before = loss_on_targets(trainer.model, documents)
        batch = trainer.data_collator(list(trainer.train_dataset))
        assert trainer.compute_loss(trainer.model, batch).item() == pytest.approx(before, rel=1e-4)
        trainer.train()
        assert loss_on_targets(trainer.model, documents) < before - 1


def test_json_lines_keep_long_integers_and_locate_damage(tmp_path):
    row = {"messages": [say("user", "a"), say("assistant", "b")], "chat_template_kwargs": {"number": 10**30 + 1}}
    (path := tmp_path / "a.jsonl").write_bytes(b"\n" + json.dumps(row).encode() + b'\n{"messages": [\n"\xff"\n')
    with pytest.raises(TokenmillError, match="line 3: the JSON is cut off"):
        tokenize(path, tmp_path / "out")
    tokens = tokenize(path, tmp_path / "skipped", chat_template="{{ number }}" + CHATML, on_error="skip")
    assert (len(tokens), tokens.summary["skipped"]) == (3, 2)
    assert library().decode(tokens[0]).startswith(str(10**30 + 1))


def test_each_line_may_be_a_bare_list_of_messages(tmp_path):
    (file := tmp_path / "lists.jsonl").write_text("".join(f"{json.dumps(row['messages'])}\r\n" for row in ROWS))
    assert contents(tokenize(file, tmp_path / "out")) == EXPECTED
