"""What readers hold is bounded in bytes. What cannot be is refused, with the budget that it needs."""

import random
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from support.reading import read

from tokenmill import TokenmillError
from tokenmill.corpus import content, remote, sources
from tokenmill.corpus.corpus import as_corpus, shards_of
from tokenmill.corpus.readers.parquet import ParquetReader
from tokenmill.execution.jobs import resources_for_shards
from tokenmill.execution.resources import LEAST_SPARE, MIB, PROCESS_BYTES, Resources, parse_size

LITTLE = PROCESS_BYTES + MIB


def batches(source, memory, batch_bytes=4096, **options):
    shards = (shard.within(memory) for shard in shards_of(as_corpus(source, **options)))
    return [chunk.parse() for shard in shards for piece in shard.pieces() for chunk in piece.chunks(batch_bytes)]


def size_within(source, memory, **options):
    return sum(batch.documents.size for batch in batches(source, memory, **options))


def budget_named(source, memory, cause, **options):
    with pytest.raises(TokenmillError, match=cause) as caught:
        batches(source, memory, on_error="skip", **options)
    return parse_size(re.search(r"--memory (\d+M)", str(caught.value))[1])


def long_frame(content):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return packer.compress(content) + packer.flush()


def test_a_zstd_window_counts_against_the_budget(tmp_path):
    text = random.Random(0).randbytes(1_200_000).hex().encode()
    (file := tmp_path / "a.txt.zst").write_bytes(long_frame(text))
    assert [shard.window_bytes for shard in shards_of(as_corpus(file))] == [1 << 31]
    assert size_within(file, budget_named(file, 400 * MIB, "window of 2.15 GB"), batch_bytes=MIB) == len(text)
    file.write_bytes(zstandard.compress(b"a") + long_frame(text))
    assert size_within(file, budget_named(file, 400 * MIB, "later zstd frame"), batch_bytes=MIB) == len(text) + 1
    file.write_bytes(long_frame(b"too little to fill a window"))
    assert size_within(file, 400 * MIB) == 27


def test_spaces_in_a_json_row_take_no_memory(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"id": 1,' + " \t" * MIB + '"text": "b' + " " * 40 + '"}')
    assert size_within(file, LITTLE) == 42


def test_a_json_row_of_countless_short_values_is_refused(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b", "n": [' + "1," * MIB + "1]}")
    assert size_within(file, budget_named(file, LITTLE, "line 2: the row has too many short values")) == 2


@pytest.mark.parametrize(
    ("name", "start", "repeated", "end"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "n": [', "1," * 20, "1]}"),
        ("a.csv", "id,text\n1,", "x" * 16, "\n2,b\n"),
        ("a.csv", 'id,text\n1,"', 'a "" line\n', '"\n2,b\n'),
    ],
)
def test_the_budget_for_a_long_row_allows_for_all_of_it(tmp_path, name, start, repeated, end):
    (file := tmp_path / name).write_text(start + repeated * 500_000 + end)
    assert size_within(file, budget_named(file, LITTLE, "the row"), batch_bytes=MIB)


def test_an_unclosed_quote_is_refused_before_it_fills_memory(tmp_path):
    (file := tmp_path / "a.csv").write_text('id,text\n1,a\n2,"open\n' + "3,some more text\n" * 20_000)
    assert budget_named(file, LITTLE, r"line 3: a quoted field is never closed.*--quotes none") > LITTLE
    file.write_text("id,text\n1," + "x" * 200_000)
    assert size_within(file, budget_named(file, LITTLE, "too long")) == 200_000


@pytest.mark.parametrize(("name", "row"), [("a.txt", "\n"), ("a.jsonl", '""\n')])
def test_empty_rows_weigh_something(tmp_path, name, row):
    (tmp_path / name).write_text(row * 50_000)
    rows = [len(batch.documents) for batch in batches(tmp_path, None, documents="line")]
    assert sum(rows) == 50_000 and max(rows) <= 4096 // 8 + 1


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_short_parquet_rows_do_not_open_the_door_to_many_long_ones(tmp_path, monkeypatch, use_dictionary):
    texts = ["a"] * 22_000 + ["x" * 300_000] * 200
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", use_dictionary=use_dictionary, write_batch_size=4)
    sizes, decoded = [], ParquetReader._decoded
    monkeypatch.setattr(ParquetReader, "_decoded", lambda *given: (sizes.append(b[1]) or b for b in decoded(*given)))
    assert size_within(tmp_path, 400 * MIB, batch_bytes=200_000) == sum(map(len, texts))
    assert max(sizes) < 20 * MIB


def test_deep_nesting_is_refused(tmp_path):
    (tmp_path / "a.jsonl").write_text("[" * 10_000_000)
    with pytest.raises(TokenmillError, match=r"cut off|nested more than 500"):
        read(tmp_path, 1 << 21)


@pytest.mark.parametrize(
    "how", [{}, {"data_page_version": "2.0", "write_page_checksum": True, "use_dictionary": False}]
)
def test_a_parquet_page_that_cannot_fit_is_refused(tmp_path, how):
    texts = ["a"] * 3000 + [random.Random(number).randbytes(1000).hex() for number in range(1500)]
    table, size = pa.table({"other": texts[::-1], "text": texts}), sum(map(len, texts))
    pq.write_table(table, tmp_path / "a.parquet", **how)
    assert size_within(tmp_path, budget_named(tmp_path, LITTLE, "has a page that takes")) == size
    pq.write_table(
        table, tmp_path / "a.parquet", data_page_size=9000, dictionary_pagesize_limit=9000, write_batch_size=8, **how
    )
    assert size_within(tmp_path, LITTLE) == size


def write_arrow(opener, compression=None):
    def write(table, path):
        with opener(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, 1000)

    return write


TABLES = {
    "dictionary.parquet": pq.write_table,
    "plain.parquet": partial(pq.write_table, use_dictionary=False, compression="zstd"),
    "groups.parquet": partial(pq.write_table, row_group_size=1000),
    "stream.arrow": write_arrow(pa.ipc.new_stream),
    "file.arrow": write_arrow(pa.ipc.new_file),
    "packed.arrow": write_arrow(pa.ipc.new_file, "zstd"),
}


def long_rows():
    """After 1,000 short rows, so that the first page or batch is no guide."""
    texts = ["a"] * 1000 + [random.Random(number).randbytes(2000).hex() for number in range(2000)]
    return pa.table({"id": range(len(texts)), "text": texts})


def held_by_arrow(path):
    """The most that Arrow holds at once as tokenmill reads a file, in a process that has read nothing else."""
    program = """if True:
        import sys, pyarrow
        from tokenmill.corpus.corpus import as_corpus, shards_of
        for shard in shards_of(as_corpus(sys.argv[1])):
            for chunk in shard.chunks(4096):
                pass
        print(pyarrow.default_memory_pool().max_memory())"""
    return int(subprocess.run([sys.executable, "-c", program, path], check=True, capture_output=True).stdout)


@pytest.mark.parametrize("name", TABLES)
def test_a_job_sets_aside_what_arrow_holds_for_a_file(tmp_path, monkeypatch, name):
    TABLES[name](long_rows(), tmp_path / name)
    monkeypatch.setattr(content, "TABLE_FILE_BYTES", 1000)
    monkeypatch.setattr(sources, "PAGE_BYTES", 0)
    (shard,), held = shards_of(as_corpus(tmp_path / name)), held_by_arrow(tmp_path / name)
    assert held - MIB <= shard.page_bytes <= 3 * held
    assert shard.parts[0].span is None  # Or small files would no longer share a shard, and stores would change.


@pytest.mark.parametrize("name", ["stream.arrow", "file.arrow"])
def test_record_batches_that_cannot_fit_are_refused(tmp_path, name):
    TABLES[name](long_rows(), tmp_path / name)
    assert size_within(tmp_path, budget_named(tmp_path, LITTLE, "has record batches that take")) == 8_001_000
    TABLES[name](pa.Table.from_batches(long_rows().to_batches(50)), tmp_path / name)
    assert size_within(tmp_path, LITTLE) == 8_001_000


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("name", ["plain.parquet", "packed.arrow"])
def test_pages_and_batches_count_by_their_unpacked_size_wherever_they_lie(tmp_path, name, is_remote):
    TABLES[name](pa.table({"text": ["a"] * 1024 + ["x" * 20_000] * 1000}), file := tmp_path / name)
    assert file.stat().st_size < 50_000
    if is_remote:
        fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/{name}", file.read_bytes())
        file = f"memory://{tmp_path.name}/{name}"
    assert size_within(file, budget_named(file, LITTLE + 8 * MIB, "to read"), batch_bytes=MIB) == 20_001_024


def test_a_long_remote_batch_is_fetched_in_pieces(tmp_path, monkeypatch):
    texts = [f"{number} {'x' * 30_000}" for number in range(1000)]
    TABLES["file.arrow"](pa.table({"text": texts}), file := tmp_path / "a.arrow")
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.arrow", file.read_bytes())
    sizes, fetch = [], remote.fetch
    monkeypatch.setattr(
        remote, "fetch", lambda file, start, stop: sizes.append(stop - start) or fetch(file, start, stop)
    )
    assert read(f"memory://{tmp_path.name}/a.arrow", MIB) == texts
    assert max(sizes) <= 16 * MIB


def test_a_folder_is_listed_without_reading_a_record_batch(tmp_path, monkeypatch):
    for name in ("a.arrow", "b.arrow"):
        TABLES["file.arrow"](pa.table({"text": ["some text"]}), tmp_path / name)
    monkeypatch.setattr(pa.ipc.RecordBatchFileReader, "get_batch", lambda *_: pytest.fail("read with no budget"))
    assert len(shards_of(as_corpus(tmp_path))) == 1


@pytest.mark.parametrize("name", TABLES)
def test_damage_is_left_for_the_reader_to_report(tmp_path, monkeypatch, name):
    TABLES[name](long_rows(), file := tmp_path / name)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    monkeypatch.setattr(content, "TABLE_FILE_BYTES", 1000)
    assert sum(batch.skipped for batch in batches(file, None, on_error="skip")) == 1


def test_pages_and_a_budget_that_a_refusal_names_leave_room_for_tables():
    shard = SimpleNamespace(window_bytes=0, page_bytes=900 * MIB, library_bytes=0, process_bytes=0, size=1 << 30)
    assert resources_for_shards(Resources.of(8, "400M"), {0: shard}).spare >= LEAST_SPARE
    with pytest.raises(TokenmillError) as caught:
        Resources.of(8, "400M").reserve(2 << 30, "a window")
    named = re.search(r"--memory (\d+M)", str(caught.value))[1]
    assert Resources.of(8, named).reserve(2 << 30, "a window").spare >= LEAST_SPARE
