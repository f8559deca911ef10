import gzip
import random
from contextlib import suppress
from functools import partial
from itertools import pairwise

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from support import reading
from support.text import messy_documents

from tokenmill import TokenmillError
from tokenmill.corpus.corpus import as_corpus, fingerprint_of, shards_of
from tokenmill.corpus.options import ReadOptions
from tokenmill.corpus.readers import parquet, tables
from tokenmill.corpus.readers.arrow_columns import WINDOW_ROWS

pytestmark = pytest.mark.kernels

VALUES = [None if number % 17 == 3 else text for number, text in enumerate(messy_documents(3, 200))]
TEXTS = [value or "" for value in VALUES]
KINDS = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.dictionary(pa.int32(), pa.string())]


read, read_with_statistics = (partial(way, shard_bytes=3000) for way in (reading.read, reading.read_with_statistics))


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 30)


WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=30),
    "a.feather": lambda table, path: pa.feather.write_feather(table, path, chunksize=30),
    "a.arrow": write_stream,
}


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("batch_bytes", [16, 4096])
def test_columns_of_every_string_type(tmp_path, kind, batch_bytes):
    table = pa.table({"id": range(len(VALUES)), "Text": pa.array(VALUES, kind)})
    assert read(table, batch_bytes) == read(table["Text"], batch_bytes) == TEXTS
    assert read(table.slice(37, 100).to_batches()[0], batch_bytes) == TEXTS[37:137]
    for name, write in WRITERS.items():
        write(table, tmp_path / name)
    assert read([tmp_path / name for name in WRITERS], batch_bytes) == TEXTS * 3


@pytest.mark.parametrize("name", WRITERS)
def test_nested_unnamed_and_compressed_files(tmp_path, name):
    table = pa.table({"text": ["no"] * 3, "a": [{"n": 1, "b": "x"}, None, {"n": 2, "b": None}]})
    WRITERS[name](table, tmp_path / "bare")
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / "bare").read_bytes()))
    assert read(tmp_path / "*", column="a.b", on_error="skip") == ["x", "", ""] * 2
    with pytest.raises(TokenmillError, match=r"'a.n' is not text but int64.*'text', 'a.b'"):
        read(tmp_path / "bare", column="a.n")


def test_bytes_under_a_null_are_not_text():
    rows = pa.array(["a", "hidden", "c"])
    assert read(pa.Array.from_buffers(pa.string(), 3, [pa.py_buffer(b"\x05"), *rows.buffers()[1:]])) == ["a", "", "c"]
    _, views, data = pa.array(["x", "a", "a long hidden row", "a long last row"], pa.string_view()).buffers()
    stale = np.frombuffer(views, np.int32).copy()
    stale[8] = -(1 << 29)
    column = pa.Array.from_buffers(pa.string_view(), 4, [pa.py_buffer(b"\x0b"), pa.py_buffer(stale), data])
    assert read(column[1:]) == ["a", "", "a long last row"]
    assert read(pa.table({"text": [None, None]})) == read(pa.array(["", ""])) == ["", ""]


@pytest.mark.parametrize("batch_bytes", [16, 4096])
def test_invalid_utf8_is_located_or_skipped(tmp_path, batch_bytes):
    values = [text.encode() for text in TEXTS]
    values[150] = b"x" * 100 + b"\xc3"
    table = pa.table({"text": pa.array(values).view(pa.string())})
    for name, write in WRITERS.items():
        write(table, tmp_path / name)
    assert len(shards_of(as_corpus(tmp_path / "a.parquet"), 3000)) > 2
    for source in [table, *tmp_path.iterdir()]:
        with pytest.raises(TokenmillError, match=r"row 151: invalid UTF-8 \(byte 0xC3\).*--on-error skip"):
            read(source, batch_bytes)
        assert read(source, batch_bytes, on_error="skip") == [*TEXTS[:150], "", *TEXTS[151:]]


@pytest.mark.parametrize("name", WRITERS)
def test_files_that_are_cut_off(tmp_path, name):
    file = tmp_path / name
    WRITERS[name](pa.table({"text": TEXTS}), file)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(TokenmillError, match=rf"{name}.*: cut off.*--on-error skip"):
        read(file)
    documents, statistics = read_with_statistics(file, on_error="skip")
    assert documents == [*TEXTS[: len(documents) - 1], ""] and statistics.skipped == 1


def test_offsets_that_point_outside_are_refused(tmp_path):
    file = tmp_path / "a.arrow"
    write_stream(pa.table({"text": ["a" * 1001, "b", "c"]}), file)
    file.write_bytes(file.read_bytes().replace(np.int32([1001, 1002]).tobytes(), np.int32([1 << 30, 1002]).tobytes()))
    with pytest.raises(TokenmillError, match="damaged"):
        read(file)


@pytest.mark.parametrize("batch_bytes", [16, 4096])
def test_datasets_after_every_kind_of_change(tmp_path, batch_bytes):
    whole = datasets.Dataset.from_dict({"id": [str(number) for number in range(len(VALUES))], "content": VALUES})
    whole.save_to_disk(tmp_path, num_shards=3)
    mapped = datasets.load_from_disk(tmp_path)
    filtered = mapped.filter(lambda row: int(row["id"]) % 3)
    assert read(tmp_path, batch_bytes) == TEXTS  # The filter's cache is in the folder by now.
    changed = [
        mapped,
        filtered,
        mapped.shuffle(seed=1),
        mapped.select(range(20, 90)),
        mapped.select([5, 5, 199, 0]),
        mapped.filter(lambda row: False),
        datasets.concatenate_datasets([filtered, whole.shuffle(seed=2), mapped]),
        whole.cast_column("content", datasets.Value("large_string")).shuffle(seed=3).with_format("numpy"),
    ]
    for dataset in changed:
        expected = [TEXTS[int(number)] for number in dataset["id"]]
        assert read(dataset, batch_bytes) == read(dataset["content"], batch_bytes) == expected
    assert len({fingerprint_of(as_corpus(dataset)) for dataset in changed}) == len(changed)
    assert fingerprint_of(as_corpus(mapped)) == fingerprint_of(as_corpus(datasets.load_from_disk(tmp_path)))
    assert fingerprint_of(as_corpus(mapped)) != fingerprint_of(as_corpus(mapped, column="id"))
    assert read(mapped.to_iterable_dataset()) == read(mapped.iter(7)) == TEXTS
    assert read(mapped.with_transform(lambda rows: {"text": rows["id"]})) == list(whole["id"])


def test_splits_are_refused_by_name(tmp_path):
    split = datasets.Dataset.from_dict({"text": ["a"]})
    splits = datasets.DatasetDict(train=split, test=split)
    splits.save_to_disk(tmp_path)
    for source in (splits, tmp_path):
        with pytest.raises(TokenmillError, match="train, test"):
            read(source)
    assert read(tmp_path / "test") == ["a"]
    next((tmp_path / "test").glob("*.arrow")).unlink()
    with pytest.raises(TokenmillError, match="lacks data-00000"):
        read(tmp_path / "test")


@pytest.mark.parametrize(
    "dtype", [object, "str", "string[python]", "string[pyarrow]", "category", pd.ArrowDtype(pa.string())]
)
def test_pandas(dtype):
    frame = pd.DataFrame({"n": range(len(VALUES)), "body": pd.Series(VALUES, dtype=dtype)}).iloc[::-1]
    assert read(frame) == read(frame["body"]) == read([frame[:50], frame["body"][50:]]) == TEXTS[::-1]
    assert (
        fingerprint_of(as_corpus(frame))
        == fingerprint_of(as_corpus(frame.copy()))
        != fingerprint_of(as_corpus(frame[1:]))
    )


def test_shards_and_fingerprint_ignore_chunking():
    cuts = [0, *sorted(random.Random(0).choices(range(200), k=9)), 200]
    whole = pa.array(VALUES)
    chunked = pa.chunked_array([whole[begin:end] for begin, end in pairwise(cuts)])
    sizes = [[shard.size for shard in shards_of(as_corpus(column), 3000)] for column in (whole, chunked)]
    assert sizes[0] == sizes[1] and len(sizes[0]) > 3
    assert fingerprint_of(as_corpus(whole)) == fingerprint_of(as_corpus(chunked))
    assert fingerprint_of(as_corpus(pa.array(["ab", "c"]))) != fingerprint_of(as_corpus(pa.array(["a", "bc"])))


@pytest.mark.parametrize("limit", [0, 1 << 30])
def test_a_dataset_with_the_old_fingerprint_and_other_rows_is_another(limit, monkeypatch):
    monkeypatch.setattr(tables, "MAX_DIGEST_BYTES", limit)
    whole = datasets.Dataset.from_dict({"text": TEXTS}).shuffle(seed=0)
    changed = [whole.map(lambda row, end=end: {"text": row["text"] + end}, new_fingerprint="same") for end in "aab"]
    first, again, other = (tables.table_source(rows, ReadOptions(), "").identity() for rows in changed)
    assert first == again != other


def test_ranks_whose_datasets_have_random_fingerprints_agree():
    whole = datasets.Dataset.from_dict({"text": TEXTS})
    same = [whole.shuffle(seed=0, new_fingerprint=name) for name in "ab"]
    assert len({fingerprint_of(as_corpus(dataset)) for dataset in [*same, same[0].flatten_indices()]}) == 1


def test_damage_never_takes_rows_from_parquet_unnoticed(tmp_path):
    file = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": list("abcdefghij")}), file, row_group_size=5, write_statistics=False)
    content = file.read_bytes()
    for at in (at for at, byte in enumerate(content) if byte == 2 * 5):  # A count of five, as Thrift writes it.
        file.write_bytes(content[:at] + bytes([2 * 3]) + content[at + 1 :])
        documents, statistics = read_with_statistics(file, on_error="skip")
        assert len(documents) == 10 or statistics.skipped


@pytest.mark.parametrize(("length", "most_rows"), [(10_000, 16), (1, 1024)])
def test_parquet_is_decoded_by_size_though_repeats_are_stored_once(tmp_path, monkeypatch, length, most_rows):
    pq.write_table(pa.table({"text": ["x" * length] * 2000}), tmp_path / "a.parquet")
    rows, decoded = [], parquet.ParquetReader._decoded
    monkeypatch.setattr(
        parquet.ParquetReader, "_decoded", lambda *given: (rows.append(len(b[0])) or b for b in decoded(*given))
    )
    assert read(tmp_path, 50_000) == ["x" * length] * 2000
    assert max(rows) == most_rows


def test_invalid_utf8_in_any_kind_of_arrow_column_costs_only_its_row(tmp_path):
    raw = [b"a", b"\xff", b"c"]
    bad, file = pa.array(raw).view(pa.string()), tmp_path / "a.arrow"
    for column in (bad.dictionary_encode(), pa.array(raw, pa.binary_view()).view(pa.string_view())):
        write_stream(pa.table({"text": column}), file)
        assert read(file, on_error="skip") == ["a", "", "c"]
    write_stream(pa.table({"a": pa.StructArray.from_arrays([bad, pa.array(list("xyz"))], ["other", "b"])}), file)
    assert read(file, column="a.b") == list("xyz")


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_damaged_arrow_files_give_text_or_a_clear_error(tmp_path, kind):
    rng, file = random.Random(0), tmp_path / "a.arrow"
    write_stream(pa.table({"text": pa.array(["a long enough row", None, "b", "another long row"] * 4, kind)}), file)
    content = file.read_bytes()
    for _ in range(150):
        at = rng.randrange(len(content))
        file.write_bytes(content[:at] + rng.randbytes(1) + content[at + 1 :])
        with suppress(TokenmillError):
            assert len(read(file)) == 16


def test_nothing_after_the_end_of_an_arrow_stream_is_lost_unnoticed(tmp_path):
    file = tmp_path / "a.arrow"
    write_stream(pa.table({"text": ["a"]}), file)
    file.write_bytes(file.read_bytes() * 2)
    with pytest.raises(TokenmillError, match=r"from row 2.*more follows"):
        read(file)


def test_an_absurd_unpacked_size_names_the_file(tmp_path):
    file = tmp_path / "a.feather"
    pa.feather.write_feather(pa.table({"text": ["a" * 1001]}), file)
    lz4 = b"\x04\x22\x4d\x18"
    file.write_bytes(file.read_bytes().replace(np.int64(1001).tobytes() + lz4, np.int64(1 << 60).tobytes() + lz4))
    with pytest.raises(TokenmillError, match=r"a\.feather, from row 1: damaged, or too large"):
        read(file)


def test_more_rows_than_are_placed_at_a_time():
    numbers = np.arange(WINDOW_ROWS + 50)
    dataset = datasets.Dataset(pa.table({"text": pa.array(numbers).cast(pa.string())}))
    for order in (numbers, numbers[::-1]):
        assert reading.read(dataset.select(order), 1 << 20) == order.astype(str).tolist()


def test_a_large_parquet_file_offers_its_row_groups_as_pieces(tmp_path):
    texts = [random.Random(number).randbytes(50_000).hex() for number in range(100)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=10, compression="none")
    (shard,) = shards_of(as_corpus(tmp_path))
    assert len(shard.pieces()) == 2 and sum(piece.size for piece in shard.pieces()) == shard.size
    assert reading.read(tmp_path, 1 << 20) == texts
