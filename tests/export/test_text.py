# ruff: noqa: F811
"""`--to jsonl` and `parquet` give the text back exactly, or say that they cannot."""

import datetime
import decimal
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.exports import run
from support.real import mistral_folder
from support.stores import EOS, sample_documents, tokenizer_file  # noqa: F401
from support.views import KEEP, listed, make_crawl

import tokenmill
from tokenmill import TokenmillError, Tokens
from tokenmill.tokenizer.tokenizer import Tokenizer

AWKWARD = [
    " leading",
    "  two",
    "trailing ",
    "\n",
    " ",
    f"{EOS} <s></s>",
    "\x00\x7f\r\n",
    "ﬁ é e\u0301 😀",
    "",
    "Ġ <0x41>",
]


def rows_in(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    return list(map(json.loads, path.read_bytes().splitlines()))


@pytest.mark.kernels
@pytest.mark.parametrize("to", ["jsonl", "parquet"])
def test_a_views_text_and_columns_come_back_and_tokenize_alike(tmp_path, tokenizer_file, to):
    tokens, documents = make_crawl(tmp_path, tokenizer_file)
    summary = run(tokens[::-2], tmp_path / "out", to)
    expected = [{"text": each["text"], **{name: each["origin"][name] for name in KEEP}} for each in documents[::-2]]
    assert (rows_in(tmp_path / "out" / f"train.{to}"), summary["documents"], summary["inexact"]) == (expected, 30, 0)
    again = tokenmill.tokenize(tmp_path / "out", tokenizer_file, tmp_path / "again", keep=KEEP)
    assert (listed(again), again.table().select(KEEP)) == (listed(tokens[::-2]), tokens[::-2].table().select(KEEP))
    run(tokens, tmp_path / "split", to, validation=0.3, seed=2)
    for name, side in zip(("train", "validation"), tokens.split(0.3, seed=2), strict=True):
        urls = [row["url"] for row in rows_in(tmp_path / "split" / f"{name}.{to}")]
        assert urls == side.shuffle(seed=2).table()["url"].to_pylist()


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_awkward_text_and_other_framings_need_no_decoder(tmp_path, tokenizer_file, monkeypatch, kind):
    texts, tokenizer = AWKWARD + sample_documents(9), tokenizer_file if kind == "bytes" else mistral_folder()
    tokenmill.tokenize(texts, tokenizer, tmp_path / "a", bos=True)
    tokenmill.tokenize(texts, tokenizer, tmp_path / "b", bos=False, eos=False)
    monkeypatch.delattr(Tokenizer, "decode")
    run([tmp_path / "a", tmp_path / "b"], tmp_path / "out", "jsonl")
    assert [row["text"] for row in rows_in(tmp_path / "out" / "train.jsonl")] == texts * 2


def test_a_tokenizer_that_loses_text_is_refused_unless_told(tmp_path, tokenizer_file, capsys):
    spec = json.loads(tokenizer_file.read_text()) | {"normalizer": {"type": "Lowercase"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    tokens = tokenmill.tokenize(["plain", "Upper", "low"], tmp_path / "tokenizer.json", tmp_path / "tokens")
    with pytest.raises(TokenmillError, match=r"exact text of document 1 .* --on-error replace"):
        run(tokens, tmp_path / "out", "jsonl")
    assert not list((tmp_path / "out").glob("*.jsonl"))
    for on_error, texts in {"replace": ["plain", "upper", "low"], "skip": ["plain", "low"]}.items():
        summary = run(tokens, tmp_path / on_error, "parquet", on_error=on_error)
        assert [row["text"] for row in rows_in(tmp_path / on_error / "train.parquet")] == texts
        assert (summary["documents"], summary["inexact"]) == (len(texts), 1)
        assert "1 document that the tokenizer cannot give back exactly" in capsys.readouterr().err


def test_types_that_json_lacks_and_a_kept_column_called_text(tmp_path, tokenizer_file):
    kept = {"text": "title", "day": datetime.date(2024, 2, 29), "sum": decimal.Decimal("1.50"), "md5": b"\xff\0"}
    pq.write_table(pa.Table.from_pylist([{"body": "a", **kept}]), tmp_path / "a.parquet")
    tokens = tokenmill.tokenize(tmp_path / "a.parquet", tokenizer_file, tmp_path / "t", column="body", keep=list(kept))
    for to, row in {"parquet": kept, "jsonl": {**kept, "day": "2024-02-29", "sum": "1.50", "md5": "ff00"}}.items():
        assert run(tokens, tmp_path / to, to)["column"] == "text_"
        assert rows_in(tmp_path / to / f"train.{to}") == [{"text_": "a", **row}]


def test_earlier_stores_say_that_nothing_is_checked_and_other_sources_are_refused(tmp_path, capsys):
    folder = shutil.copytree(Path(__file__).parents[1] / "released" / "0.2", tmp_path / "copy")
    tokens = Tokens.open(folder / "tokens")
    assert run(tokens[::-3], tmp_path / "out", "jsonl")["inexact"] is None
    texts = [row["text"] for row in rows_in(tmp_path / "out" / "train.jsonl")]
    assert texts == ["the end", "the first sample, and the second sample"]
    assert "could not be checked" in capsys.readouterr().err
    refused = [(folder / "conversations", {}), (tokens.blocks(4), {}), (tokens, {"block_size": 4})]
    for source, options in [*refused, (tokens, {"on_error": "ignore"})]:
        with pytest.raises(ValueError, match=r"conversations|whole documents|--on-error"):
            run(source, tmp_path / "refused", "jsonl", **options)
