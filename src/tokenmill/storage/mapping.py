"""Files mapped into memory without a descriptor each, so that thousands may be mapped at once."""

import ctypes
import mmap
import os
import sys
import weakref
from functools import cache
from typing import Any, BinaryIO

import numpy as np

from tokenmill.types import Bytes

_FAILED = ctypes.c_void_p(-1).value
_addresses: set[int] = set()


def mapped(file: BinaryIO) -> Bytes:
    """The bytes of a file that is not empty, read-only. They outlive `file`, until the last view of them is gone."""
    if sys.platform == "win32":  # It has handles to spare.
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    # Before Python 3.13, `mmap.mmap` keeps a descriptor open, and a process often has only 1,024 of them.
    size = os.fstat(file.fileno()).st_size
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Mapping(address, size))


def mapped_files() -> int:
    """How many files this process has mapped here. Linux allows about 65,000 mappings in all."""
    return len(_addresses)


class _Mapping:
    """What NumPy keeps as the base of every view."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "data": (address, True), "shape": (size,), "typestr": "|u1"}
        _addresses.add(address)
        weakref.finalize(self, _unmap, address, size).atexit = False  # At exit, another thread may still be reading.


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _libc().munmap(address, size)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
