import random

import numpy as np
import pytest

from tokenmill.pretokenize.classes import Classifier
from tokenmill.pretokenize.sections import Sections
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("bytewise", [False, True])
def test_random_classes_mark_their_characters_and_nothing_past_the_text(bytewise):
    rng, stop = random.Random(0), 256 if bytewise else 0x900
    for _ in range(200):
        edges = sorted({0, stop, *rng.choices([1, 127, 128, 129, 255, *range(0, stop, 23)], k=rng.randint(0, 12))})
        owners = [rng.randint(0, 3) for _ in edges[1:]]
        spans = list(zip(edges, edges[1:], owners, strict=False))
        classes = [tuple((first, end) for first, end, owner in spans if owner == number) for number in (1, 2, 3)]
        codes = rng.choices([*range(256), *range(0, 0x900, 7)], k=rng.choice([0, 1, 63, 64, 65, 5000]))
        text = "".join(map(chr, codes))
        of_bytes = list(text.encode()) if bytewise else [code for code in codes for _ in chr(code).encode()]
        expected = np.repeat(owners, np.diff(edges))[of_bytes]
        planes = Classifier(*classes, bytewise=bytewise).planes(Sections.of(Batch(Strings.of([text]))))
        bits = np.unpackbits(planes.masks.view(np.uint8), bitorder="little").reshape(4, -1)
        for number in (1, 2, 3):
            assert np.flatnonzero(bits[number]).tolist() == np.flatnonzero(expected == number).tolist(), spans
