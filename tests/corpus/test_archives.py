import gzip
import io
import sys
import tarfile
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.reading import read, read_with_statistics

from tokenmill import TokenmillError


def parquet_bytes(texts):
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "d.csv": b"text\nfour",
    "b/z.jsonl.gz": gzip.compress(b'{"text": "three"}'),
    "b/a.parquet": parquet_bytes(["two"]),
    "a.txt": b"one" * 3000,
    **dict.fromkeys(["README.md", "b/logo.png", ".git/x.txt", "__MACOSX/a.txt"], b"no"),
}
TEXTS = ["one" * 3000, "two", "three", "four"]


def packed(files, kind):
    sink, members = io.BytesIO(), files.items() if isinstance(files, dict) else files
    if kind == "zip":
        with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members:
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=sink, mode={"tar": "w", "tgz": "w:gz", "tar.xz": "w:xz"}[kind]) as archive:
            for name, content in members:
                member = tarfile.TarInfo(f"./{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return sink.getvalue()


@pytest.mark.parametrize("kind", ["zip", "tar", "tgz", "tar.xz"])
def test_an_archive_is_read_like_a_folder(tmp_path, kind, capsys, monkeypatch):
    (tmp_path / f"a.{kind}").write_bytes(content := packed(FILES, kind))
    assert read(tmp_path / f"a.{kind}", shard_bytes=100) == TEXTS
    assert "left out README.md, __MACOSX/, b/logo.png;" in capsys.readouterr().err
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    fsspec.filesystem("memory").pipe_file(f"/{tmp_path.name}/a.{kind}", content)
    assert read("-") == read(tmp_path) == read(f"memory://{tmp_path.name}") == TEXTS


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("kind", ["zip", "tar", "tgz"])
def test_members_of_one_name_are_all_read(tmp_path, kind):
    members = [("b.txt", b"first"), ("a/z.txt", b"z"), ("b.txt", b"second"), ("a.txt", b"a"), ("b.txt", b"third")]
    (tmp_path / f"a.{kind}").write_bytes(packed(members, kind))
    assert read(tmp_path / f"a.{kind}") == ["z", "a", "first", "second", "third"]


def test_a_hard_link_has_the_text_that_its_target_had_then(tmp_path):
    (file := tmp_path / "a.tar").write_bytes(packed({"a.txt": b"old"}, "tar"))
    with tarfile.open(file, "a") as archive:
        for name, kind in (("b.txt", tarfile.LNKTYPE), ("c.txt", tarfile.SYMTYPE)):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, "a.txt"
            archive.addfile(link)
        (tmp_path / "new").write_text("new")
        archive.add(tmp_path / "new", "a.txt")
    assert read(file) == ["old", "new", "old"]


def test_archives_inside_an_archive(tmp_path):
    inner = {f"{name}.xz": packed({"doc.txt": name.encode()}, "tar.xz") for name in "ba"}
    (tmp_path / "a.tar").write_bytes(packed(inner, "tar"))
    assert read(tmp_path) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.docx", "a"])
def test_an_office_file_is_not_taken_for_an_archive(tmp_path, name):
    (tmp_path / name).write_bytes(packed({"[Content_Types].xml": bytes(range(256)) * 9, "word/a.xml": b"<a/>"}, "zip"))
    with pytest.raises(TokenmillError, match=r"binary file.*as CSV or plain text"):
        read(tmp_path)


def test_a_bad_row_is_located_in_its_member(tmp_path):
    (tmp_path / "a.zip").write_bytes(packed({"b/c.jsonl": b'{"text": "a"}\n{"text": 1}'}, "zip"))
    with pytest.raises(TokenmillError, match=r"a\.zip/b/c\.jsonl, line 2: "):
        read(tmp_path)


@pytest.mark.parametrize("kind", ["zip", "tar", "tgz"])
def test_no_cut_passes_for_the_end(tmp_path, kind):
    content, file = packed({"a.txt": b"one", "b.txt": b"two"}, kind), tmp_path / f"a.{kind}"
    for size in (600, 1024, 1100, 1537, 2048) if kind == "tar" else range(60, len(content), 7):
        file.write_bytes(content[:size])
        with pytest.raises(TokenmillError, match="cut off"):
            read(file)
        assert read_with_statistics(file, on_error="skip")[1].skipped == 1


def test_a_damaged_member_of_a_zip(tmp_path):
    with zipfile.ZipFile(file := tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "one")
        archive.writestr("b.txt", "two")
    file.write_bytes(file.read_bytes().replace(b"one", b"onx"))
    with pytest.raises(TokenmillError, match=r"a\.zip/a\.txt: the zip archive is cut off or damaged.*CRC"):
        read(file)
    assert read(file, on_error="skip") == ["", "two"]


@pytest.mark.parametrize(("field", "value", "cause"), [(8, 1, "locked with a password"), (10, 9, "packed in a way")])
def test_a_sound_zip_that_cannot_be_read_is_not_called_damaged(tmp_path, field, value, cause):
    content = bytearray(packed({"a.txt": b"one", "b.txt": b"two"}, "zip"))
    content[content.index(b"PK\1\2") + field] = value  # The flags or the method, in the first entry of the directory.
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(TokenmillError, match=rf"a\.zip/a\.txt is {cause}.*; unpack the archive first"):
        read(tmp_path / "a.zip")
    documents, statistics = read_with_statistics(tmp_path / "a.zip", on_error="skip")
    assert documents == ["", "two"] and statistics.skipped == 1
