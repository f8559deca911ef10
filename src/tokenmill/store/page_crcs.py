"""The CRCs of many pages in one call without the GIL: a kernel loops over ISA-L's C function."""

import ctypes
from array import array
from functools import cache
from typing import Any

import numpy as np
from isal import isal_zlib
from llvmlite import ir

from tokenmill.jit.kernels import kernel, operation
from tokenmill.store.checksums import PAGE, crc_pages
from tokenmill.types import Bytes, Ids


def crc_pages_in_kernel(content: memoryview, crc: int) -> "array[int]":
    """As `crc_pages`, which it uses where the library keeps that function to itself, as on Windows."""
    if not (function := _find_function()):
        return crc_pages(content, crc)
    crcs = np.empty(len(content) // PAGE, np.uint32)
    _crc_pages(function, np.frombuffer(content, np.uint8), crc, crcs)
    return array("I", crcs.tobytes())


@cache
def _find_function() -> int | None:
    function = getattr(ctypes.CDLL(isal_zlib.__file__), "crc32_gzip_refl", None)
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


@operation
def _crc_page(builder: Any, function: Any, crc: Any, content: Any, position: Any) -> Any:
    """Calls `uint32_t crc32_gzip_refl(uint32_t crc, const unsigned char *content, uint64_t length)`."""
    page, narrow = content.span(position, size := position.type(PAGE)), ir.IntType(32)
    callee = builder.inttoptr(function, ir.FunctionType(narrow, [narrow, page.type, size.type]).as_pointer())
    return builder.zext(builder.call(callee, [builder.trunc(crc, narrow), page, size]), size.type)


@kernel
def _crc_pages(function: int, content: Bytes, crc: int, crcs: Ids) -> None:
    """Fills `crcs` [pages]."""
    for page in range(len(crcs)):
        crcs[page] = crc = _crc_page(function, crc, content, page * PAGE)
