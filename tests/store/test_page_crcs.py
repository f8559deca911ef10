import random
import zlib
from itertools import pairwise

import pytest

from tokenmill.store import page_crcs
from tokenmill.store.checksums import PAGE, Checksummer, crc_pages
from tokenmill.store.page_crcs import crc_pages_in_kernel

pytestmark = pytest.mark.kernels

CONTENT = random.Random(0).randbytes(40 * PAGE + 17)


@pytest.mark.parametrize("crc", [0, 1, 2**31, 2**32 - 1])
def test_the_kernel_gives_the_plain_checksums(crc):
    for start in (0, 1, 63):
        for size in (0, PAGE - 1, PAGE, PAGE + 1, 33 * PAGE):
            content = memoryview(CONTENT)[start : start + size]
            assert crc_pages_in_kernel(content, crc) == crc_pages(content, crc)


@pytest.mark.parametrize("way", ["plain", "kernel", "hidden function"])
def test_a_file_has_zlibs_checksums_however_it_is_cut(way, monkeypatch):
    if way == "hidden function":
        monkeypatch.setattr(page_crcs, "_find_function", lambda: None)
    rng = random.Random(0)
    for size in (0, 5, PAGE, 40 * PAGE, len(CONTENT)):
        expected = [zlib.crc32(CONTENT[: min(stop, size)]) for stop in range(0, size + PAGE, PAGE)]
        for _ in range(20):
            cuts = [rng.randrange(size + 1) // step * step for step in rng.choices([1, PAGE], k=rng.randrange(30))]
            checksummer = Checksummer()
            checksummer.crc_pages = crc_pages if way == "plain" else crc_pages_in_kernel
            for start, stop in pairwise([0, *sorted(cuts), size]):
                checksummer.update(CONTENT[start:stop])
            assert (checksummer.finish().size, checksummer.pages.tolist()) == (size, expected)
