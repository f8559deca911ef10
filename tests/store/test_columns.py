"""The columns beside the ids: hashes, true rows and kept values, under every way of building a store."""

# ruff: noqa: F811
import gzip
import json
import random
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from support.chat import CHATML
from support.interrupted import SMALL, tokenize
from support.stores import expected_ids, files_in, sample_documents, tokenizer_file  # noqa: F401

from tokenmill import TokenmillError, Tokens
from tokenmill.dataset.tokens import reader_of
from tokenmill.store import kept
from tokenmill.store.columns import COLUMNS, DOCUMENT, TOKEN, Column

pytestmark = pytest.mark.kernels

OPTIONS = {"keep": ["id", "meta.score", "tags"], "where": "lang = 'en'"}


def write_rows(path, rows):
    content = "".join(json.dumps(row) + "\n" for row in rows).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)
    return path


def sample_rows(seed):
    """Scores are missing at first, then whole, and floats only at the end."""
    rng, rows = random.Random(seed), []
    for at, text in enumerate(sample_documents(60)):
        row = {"text": text, "id": f"{seed}-{at}", "lang": "en" if at in (30, 59) else rng.choice(["en", "en", "de"])}
        row |= {"meta": {"score": at + 0.5 if at == 59 else at}} if at > 20 else {}
        rows.append(row | ({"tags": ["x" * at] * (at % 3)} if at > 40 else {}))
    return rows


def expected_origins(files):
    return [
        {
            "file": str(path),
            "row": at,
            "id": row["id"],
            "meta.score": row.get("meta", {}).get("score"),
            "tags": row.get("tags"),
        }
        for path, rows in files.items()
        for at, row in enumerate(rows)
        if row["lang"] == "en"
    ]


def origins(tokens):
    return list(map(tokens.origin, range(len(tokens))))


def hashes(tokens):
    return [value for run in reader_of(tokens).hashes(7) for value in run.tolist()]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(kept, "GROUP_ROWS", 4)
    monkeypatch.setattr(kept, "GROUP_BYTES", 150)
    monkeypatch.setattr(kept, "HELD_BYTES", 500)
    rejected = [{"text": "nein", "id": "x", "lang": "de"}]
    files = {
        "a.jsonl": sample_rows(0),
        "b.jsonl": rejected,
        "c.jsonl.gz": sample_rows(1),
        "d.jsonl": sample_rows(2)[:3],
    }
    return {write_rows(tmp_path / "corpus" / name, rows): rows for name, rows in files.items()}


@pytest.mark.parametrize("batch_bytes", [100, 1 << 20])
def test_hashes_are_xxh64_of_the_text_even_in_fragments(tokenizer_file, tmp_path, batch_bytes):
    texts = [("é0 xyz7" * 20)[:length] for length in range(100)] + sample_documents(9)
    tokens = tokenize(
        texts, tokenizer_file, tmp_path, bos=batch_bytes == 100, memory=replace(SMALL, batch_bytes=batch_bytes)
    )
    assert hashes(tokens) == [xxhash.xxh64_intdigest(text.encode()) for text in texts]


def test_a_conversations_hash_is_of_its_messages(tokenizer_file, tmp_path):
    messages = [{"role": "user", "content": "é?"}, {"role": "assistant", "content": "Yes"}]
    shared = [{"from": "human", "value": "é?"}, {"from": "gpt", "value": "Yes"}]
    rows = [{"messages": messages}, {"messages": []}, {"conversations": shared}, {"messages": [{"role": 1}]}]
    text = json.dumps(messages, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()
    for at, template in enumerate([CHATML, "Hello. " + CHATML]):
        tokens = tokenize(rows, tokenizer_file, tmp_path / str(at), chat=True, chat_template=template, on_error="skip")
        assert hashes(tokens) == list(map(xxhash.xxh64_intdigest, [text, b"", text, b""]))


def test_every_file_is_the_same_for_any_threads_and_batches(files, tokenizer_file, tmp_path):
    for threads, batch_bytes in [(1, 1 << 21), (2, 100), (3, 1234)]:
        sizes = replace(SMALL, batch_bytes=batch_bytes)
        tokens = tokenize(
            list(files), tokenizer_file, tmp_path / str(threads), threads=threads, memory=sizes, **OPTIONS
        )
        assert files_in(tmp_path / str(threads)) == files_in(tmp_path / "1")
    texts = [row["text"] for rows in files.values() for row in rows if row["lang"] == "en"]
    assert ([ids.tolist() for ids in tokens], origins(tokens)) == (expected_ids(texts), expected_origins(files))
    reader = reader_of(tokens)
    table = pa.Table.from_batches(reader.table_batches(reader.column_names, 3))
    assert table["n_tokens"].to_pylist() == tokens.lengths.tolist()
    assert table.drop_columns("n_tokens").rename_columns(list(tokens.origin(0))).to_pylist() == origins(tokens)
    # Other tools read the files as one table, since all have the same types.
    on_disk = pa.concat_tables(map(pq.read_table, sorted(tmp_path.glob("1/*.parquet"))))
    assert on_disk.to_pylist() == table.select(OPTIONS["keep"]).to_pylist()
    assert on_disk.schema.field("meta.score").type == pa.float64()


@pytest.mark.parametrize("stop", [25, 58])
def test_a_stopped_run_resumes_to_the_same_bytes(files, tokenizer_file, tmp_path, capsys, stop):
    def failing():
        yield from sample_rows(0)[:stop]
        raise ConnectionError

    options = OPTIONS | {"fingerprint": "v1", "memory": replace(SMALL, part_documents=4)}
    with pytest.raises(ConnectionError):
        tokenize(failing(), tokenizer_file, tmp_path / "out", **options)
    for name in ("out", "unbroken"):
        tokenize(iter(sample_rows(0)), tokenizer_file, tmp_path / name, **options)
    assert "resuming" in capsys.readouterr().err
    assert files_in(tmp_path / "out") == files_in(tmp_path / "unbroken")


def test_appending_widens_types_but_not_for_open_readers(files, tokenizer_file, tmp_path):
    files = {write_rows(tmp_path / "first.jsonl", sample_rows(3)[:45]): sample_rows(3)[:45]} | files
    before = tokenize(list(files)[:1], tokenizer_file, tmp_path / "out", **OPTIONS)
    tokens = tokenize(list(files), tokenizer_file, tmp_path / "out", append=True, **OPTIONS)
    assert origins(tokens) == expected_origins(files)
    assert [type(each.origin(len(before) - 1)["meta.score"]) for each in (before, tokens)] == [int, float]
    assert tokens.summary["filtered"] == sum(map(len, files.values())) - len(tokens)


@pytest.mark.parametrize("how", ["one batch", "two shards", "append", "join"])
def test_a_clash_of_types_names_both_sides(tokenizer_file, tmp_path, how):
    paths = [
        write_rows(tmp_path / f"{name}.jsonl", [{"text": "x", "id": value}])
        for name, value in (("a", None), ("b", 1), ("c", "one"))
    ]
    options = {"keep": ["id"], "memory": replace(SMALL, shard_bytes=1 if how == "two shards" else 1000)}
    with pytest.raises(
        TokenmillError, match=r"'id' has numbers in .*/(b.jsonl|out), but strings in .*/(c.jsonl|other);"
    ):
        if how in ("append", "join"):
            tokenize(paths[:2], tokenizer_file, tmp_path / "out", **options)
        if how == "join":
            tokenize(paths[2:], tokenizer_file, tmp_path / "other", **options)
            Tokens.open(tmp_path / "out", tmp_path / "other").table()
        tokenize(paths, tokenizer_file, tmp_path / "out", append=True, **options)


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ('"0-30"', '"0-03"'), ("59.5", "59.6"), ('"2-1", "lang": "en"', '"2-1", "lang": "de"')]
)
def test_a_touched_file_is_compared_in_every_column(files, tokenizer_file, tmp_path, capsys, old, new):
    plain = [path for path in files if path.suffix == ".jsonl"]
    write_rows(plain[-1], [row | {"lang": "en", "meta": {"score": 1}} for row in files[plain[-1]]])
    tokenize(plain, tokenizer_file, tmp_path / "out", **OPTIONS)
    changed = next(path for path in plain if old in path.read_text())
    for path in plain:
        path.write_text(path.read_text().replace(old, new))
    if old:
        with pytest.raises(TokenmillError, match=f"{changed.name} has changed"):
            tokenize(plain, tokenizer_file, tmp_path / "out", **OPTIONS)
    else:
        tokenize(plain, tokenizer_file, tmp_path / "out", **OPTIONS)
        assert "a.jsonl and 2 more were touched" in capsys.readouterr().err


def test_a_new_column_takes_one_row_of_the_table(tokenizer_file, tmp_path, monkeypatch):
    monkeypatch.setitem(COLUMNS, "odd", Column("odd", TOKEN, "bool", lambda _, encoded: encoded.ids % 2 == 1))
    monkeypatch.setitem(COLUMNS, "size", Column("size", DOCUMENT, "int64", lambda batch, _: batch.documents.lengths))
    texts = ["one two", "", "three", "and four"]
    tokenize(texts, tokenizer_file, tmp_path / "out")[::-1].save(tmp_path / "copy", copy=True)
    copy = reader_of(Tokens.open(tmp_path / "copy"))
    assert next(copy.scan_column("size", 9)).tolist() == [len(text) for text in reversed(texts)]
    assert copy.read([(1, 5)], column="odd").tolist() == (copy.read([(1, 5)]) % 2 == 1).tolist()
    assert copy.stores[0].manifest.columns["size"] == {"suffix": "size", "per": "document", "dtype": "int64"}
