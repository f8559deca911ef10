import bz2
import gzip
import io
import itertools
import lzma
import random
import re
import tarfile

import numpy as np
import pyarrow as pa
import pytest
import zstandard
from support.reading import read, read_with_statistics
from support.text import messy_documents, messy_text

from tokenmill import TokenmillError
from tokenmill.corpus.chunks import invalid_rows
from tokenmill.corpus.scanning import find_separators
from tokenmill.text.statistics import Statistics
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
EDGE_BYTES = b"\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xec\xed\xee\xef\xf0\xf1\xf3\xf4\xf5\xff"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.txt"


def python_rejects(strings):
    return [index for index, string in enumerate(strings) if string.decode(errors="ignore").encode() != string]


def test_utf8_check_on_every_short_sequence_of_edge_bytes():
    sequences = [bytes(some) for size in (1, 2, 3, 4) for some in itertools.product(EDGE_BYTES, repeat=size)]
    rejected = python_rejects(sequences)
    for before, after in [(0, 0), (60, 0), (61, 0), (61, 70), (62, 1), (63, 0), (63, 70)]:
        assert invalid_rows(Strings.of(b"a" * before + some + b"a" * after for some in sequences)) == rejected


def test_utf8_check_of_whole_batches_ignores_the_padding():
    rng = random.Random(0)
    for _ in range(3000):
        text = bytearray(messy_text(rng, 30).encode())
        if rng.random() < 0.3:
            text[rng.randrange(len(text))] = rng.choice(EDGE_BYTES)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 3)))
        parts = [bytes(text[begin:end]) for begin, end in itertools.pairwise([0, *cuts])]
        strings = Strings.of(parts)
        strings.text[strings.size :] = np.uint8(rng.choice(EDGE_BYTES))
        assert invalid_rows(strings) == python_rejects(parts)


@pytest.mark.parametrize("batch_bytes", [1, 16, 4096])
def test_a_file_is_one_unaltered_document(tmp_path, batch_bytes):
    texts = ["", "a\r\nb\rc\n", *("a" + text for text in messy_documents(2, 40))]
    for number, text in enumerate(texts):
        (tmp_path / f"{number:03}.txt").write_bytes(text.encode())
    assert read(tmp_path, batch_bytes, encoding="utf-8") == texts


@pytest.mark.parametrize("separator", [None, "\n\n", "<|end|>", "aba", "é", "\0"])
def test_cutting_agrees_with_split(file, separator):
    rng = random.Random(separator or "")
    for _ in range(60):
        pieces = [separator or "\n", "\n", "\r\n", "\r", "a", "ab", "<|", "中", "é", "x" * 70, "😀" * 30]
        text = "x\n" + "".join(rng.choices(rng.sample(pieces, rng.randint(2, 8)), k=rng.randrange(30)))
        file.write_bytes(text.encode())
        expected = text.split(separator) if separator else re.split("\r?\n", text)
        options = {"separator": separator} if separator else {"documents": "line"}
        documents = read(file, rng.choice([1, 3, 16, 4096]), rng.choice([7, 40, 10**6]), encoding="utf-8", **options)
        no_document = ("", "\n", "\r\n", "\r") if separator else ("",)
        assert documents == (expected[:-1] if expected[-1] in no_document else expected)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_ends(file, end):
    file.write_bytes("\ufeffa\nb\n\nc\n".replace("\n", end).encode())
    assert read_with_statistics(file, documents="line") == (["a", "b", "", "c"], Statistics(4, 3, 1, 0))
    assert read(file, separator="\n\n") == [f"a{end}b", f"c{end}"]


@pytest.mark.parametrize(
    ("stored", "mark", "named"),
    [
        *[(name, "\ufeff", None) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
        ("utf-16-be", "", "utf-16"),
        ("utf-16-le", "", "UTF16"),
        ("shift_jis", "", "sjis"),
        ("gb18030", "", "gb18030"),
    ],
)
def test_encodings(file, stored, mark, named):
    text = "some 日本語 text\r\n" * 30_000
    file.write_bytes((mark + text).encode(stored))
    assert read(file, 1 << 16, encoding=named) == [text]


def test_wrong_encodings_are_named(file):
    file.write_bytes("one\ntwo\ncafé\n".encode("utf-16-le"))
    with pytest.raises(TokenmillError, match="--encoding utf-16-le"):
        read(file)
    file.write_bytes(b"one\ncaf\xe9\n\x81\n")
    with pytest.raises(TokenmillError, match="line 3: invalid cp1252"):
        read(file, encoding="windows-1252")
    assert read(file, encoding="cp1252", documents="line", on_error="skip") == ["one", "café", ""]
    file.write_bytes("one\ntwo".encode("utf-16")[:-1])
    with pytest.raises(TokenmillError, match="line 2: invalid utf-16-le"):
        read(file)


@pytest.mark.parametrize("batch_bytes", [16, 1 << 20])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("bad", [b"\xff", b"x" * 300 + b"\xe4\xb8", b"\xed\xa0\x80" + b"y" * 300])
def test_invalid_utf8_is_located_or_skipped(file, batch_bytes, compress, bad):
    file.write_bytes(compress(b"z" * 200 + b"\n" + b"ok\n" * 200 + bad + b"\nend"))
    for options in ({}, {"documents": "line"}, {"separator": "k"}):
        with pytest.raises(TokenmillError, match=r"a\.txt, line 202: invalid UTF-8.*--encoding.*--on-error skip"):
            read(file, batch_bytes, 200, **options)
    assert read_with_statistics(file, batch_bytes, on_error="skip") == ([""], Statistics(1, 0, 0, 1))
    assert read(file, batch_bytes, 200, documents="line", on_error="skip") == ["z" * 200, *["ok"] * 200, "", "end"]


def test_binary_files(file):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))
    for content in (random.Random(0).randbytes(5000), archive.getvalue()):
        file.write_bytes(content)
        with pytest.raises(TokenmillError, match=r"a\.txt: this is a binary file"):
            read(file)
        assert read_with_statistics(file, documents="line", on_error="skip") == ([""], Statistics(1, 0, 0, 1))


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_archives(tmp_path, extension, capsys):
    rng, compress = random.Random(0), COMPRESSORS[extension]
    lines = [rng.randbytes(40).hex() for _ in range(15_000)]
    content = "".join(line + "\n" for line in lines).encode()
    packed = compress(content[:1_000_000]) + compress(content[1_000_000:])
    file = tmp_path / f"a.TXT.{extension.upper()}"
    file.write_bytes(packed)
    assert read(tmp_path, documents="line") == lines
    file.write_bytes(packed[:-1000])
    with pytest.raises(TokenmillError, match=r"line [\d,]+: the \w+ archive is cut off.*--on-error skip"):
        read(file, documents="line")
    kept, statistics = read_with_statistics(file, documents="line", on_error="skip")
    assert len(kept) > 9000 and kept == [*lines[: len(kept) - 1], ""] and statistics.skipped == 1
    assert kept == read(file, 1 << 20, documents="line", on_error="skip")
    assert "cut off" in capsys.readouterr().err
    file.write_bytes(b"unpacked by a browser")
    assert read(file) == ["unpacked by a browser"]


@pytest.mark.parametrize("separator", [b"a", b"aa", b"aaa", b"ab", b"aba", b"abab", b"aabaa"])
def test_separators_are_found_where_split_finds_them(separator):
    rng = random.Random(separator)
    for _ in range(2000):
        raw = b"".join(rng.choices([b"a", b"b", b"ab", separator], k=rng.randrange(60)))
        found = np.empty(rng.choice([1, 3, 200]), np.int64)
        count = find_separators(Strings.of([raw]).text, len(raw), np.frombuffer(separator, np.uint8), found)
        assert found[:count].tolist() == [match.start() for match in re.finditer(separator, raw)][: len(found)]


@pytest.mark.parametrize("extension", ["gz", "bz2", "xz"])
def test_joined_and_padded_archives(file, extension):
    rng = random.Random(0)
    for _ in range(60):
        texts = [messy_text(rng, rng.choice([0, 50])) * rng.choice([1, 20]) for _ in range(3)]
        first, *members = (COMPRESSORS[extension](text.encode()) for text in ["a", *texts])
        first = first.ljust(rng.choice([0, 1 << 16, 1 << 18]) - rng.randrange(30), b"\0")  # A read ends in a header.
        file.write_bytes(first + b"".join(member + bytes(rng.choice([0, 0, 4, 512])) for member in members))
        assert read(file, rng.choice([7, 100, 4096]), encoding="utf-8") == ["".join(["a", *texts])]


@pytest.mark.parametrize("extension", COMPRESSORS)
def test_no_damage_to_a_later_member_passes_for_the_end(file, extension):
    member = COMPRESSORS[extension](b"one\ntwo\n")
    for rest in [*(member[:size] for size in range(1, len(member))), b"X" + member[1:] + member, b"some other text"]:
        file.write_bytes(member + rest)
        with pytest.raises(TokenmillError, match="cut off or damaged"):
            read(file)
        documents, statistics = read_with_statistics(file, documents="line", on_error="skip")
        assert statistics.skipped == 1 and documents[:2] == ["one", "two"]


@pytest.mark.parametrize("at", [-8, -1])
def test_a_wrong_checksum_or_length_in_gzip(file, at):
    packed = bytearray(gzip.compress(b"one\ntwo\n"))
    packed[at] ^= 1
    file.write_bytes(packed)
    with pytest.raises(TokenmillError, match="gzip archive is cut off or damaged"):
        read(file)


def test_zstd_with_the_largest_window_and_any_skippable_frame(file):
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    packed = packer.compress(b"one\ntwo\n") + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 1 << 31
    for mark in range(0x50, 0x60):
        skippable = bytes([mark]) + b"\x2a\x4d\x18\x03\0\0\0abc"
        file.write_bytes(skippable + packed + skippable)
        assert read(file, documents="line") == ["one", "two"]


@pytest.mark.parametrize("content", [random.Random(0).randbytes(60).hex().encode(), b"a" * 200_000, b"ab"], ids=len)
@pytest.mark.parametrize("checksum", [True, False])
def test_zstd_that_is_cut_anywhere_is_noticed(file, content, checksum):
    packed = zstandard.ZstdCompressor(write_checksum=checksum).compress(content)
    for size in range(4, len(packed)):
        file.write_bytes(packed[:size])
        with pytest.raises(TokenmillError, match="zstd archive is cut off"):
            read(file)
