import errno

import pytest

from tokenmill.errors import TokenmillError
from tokenmill.files.local import exclusively

fcntl = pytest.importorskip("fcntl")


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_flock_is_refused_and_leaves_no_marker(tmp_path, monkeypatch, code):
    def flock(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(TokenmillError, match="its file system has no locks"), exclusively(tmp_path / "lock", "it"):
        pass
    assert not list(tmp_path.iterdir())


def test_a_lock_is_held_inside_the_block_only(tmp_path):
    with exclusively(tmp_path / "lock", "it"), open(tmp_path / "lock") as other, pytest.raises(BlockingIOError):
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with open(tmp_path / "lock", "a") as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
