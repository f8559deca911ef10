# ruff: noqa: F811
import pickle

import fsspec
import pytest
from support.s3 import bucket, s3_server  # noqa: F401

from tokenmill.errors import TokenmillError
from tokenmill.files.folders import file_at, folder_at


@pytest.fixture(params=["path", "memory", "s3"])
def folder(request, tmp_path):
    places = {"path": tmp_path, "memory": f"memory://{tmp_path.name}"}
    return folder_at(f"{places.get(request.param) or request.getfixturevalue('bucket')}/new/folder")


def test_write_list_read_remove(folder):
    assert folder.sizes() == {}
    folder.write("a", b"0123456789")
    folder.write("sub/b", b"")
    folder = pickle.loads(pickle.dumps(folder))
    assert (folder.sizes(), folder.sizes("sub")) == ({"a": 10, "sub": None}, {"sub/b": 0})
    assert [folder.size(name) for name in ("a", "sub/b", "sub", "c")] == [10, 0, None, None]
    assert [folder.read("a", *span) for span in [(), (0, 2), (3, 5), (8,), (4, 4)]] == [
        *(b"0123456789", b"01", b"34", b"89", b"")
    ]
    folder.remove(["a", "c"])
    assert "a" not in folder.sizes()
    with pytest.raises(FileNotFoundError):
        folder.read("a")


def test_a_file_appears_whole_or_not_at_all(folder):
    folder.write("a", b"old")
    with pytest.raises(KeyboardInterrupt), folder.create("a") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (folder.sizes(), folder.read("a")) == ({"a": 3}, b"old")


def test_a_missing_bucket_is_not_made(bucket):
    with pytest.raises(TokenmillError, match="create the bucket"):
        folder_at(f"{bucket}-absent/out").write("a", b"1")


def test_an_unknown_scheme():
    with pytest.raises(TokenmillError, match="cannot open nonsense://a"):
        folder_at("nonsense://a").sizes()


def test_a_file_splits_into_folder_and_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        file_at("counts.parquet") == file_at(f"file://{tmp_path}/counts.parquet") == (folder_at("."), "counts.parquet")
    )
    assert file_at("s3://bucket/counts.parquet") == (folder_at("s3://bucket/"), "counts.parquet")
    folder, name = file_at("memory://counts.parquet")
    folder.write(name, b"1")
    assert folder.read(name) == b"1"
    folder.remove([name])


def test_a_staged_file_is_closed_before_it_is_uploaded(tmp_path, monkeypatch):
    """Windows cannot open a temporary file a second time."""
    system, closed = type(fsspec.filesystem("memory")), []
    upload = system.put_file
    monkeypatch.setattr(system, "put_file", lambda *given: (closed.append(file.closed), upload(*given)))
    folder = folder_at(f"memory://{tmp_path.name}")
    with folder.create("a") as file:
        file.write(b"1")
    assert closed == [True] and folder.read("a") == b"1"
