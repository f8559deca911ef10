import random

import pytest

from tokenmill.split.sections import Sections, Words
from tokenmill.text.batch import Batch
from tokenmill.text.strings import Strings
from tokenmill.text.word_cache import WordCache

pytestmark = pytest.mark.kernels


def value_of(word):
    return word[::-1] * (int(word) % 4)


def growing_batches(seed, distinct=12_000):
    """Known words keep meeting new ones, short and long, that want the same slots."""
    rng = random.Random(seed)
    words = [str(rng.randrange(10 ** rng.choice([4, 7, 15, 16, 40]))) for _ in range(distinct)]
    return [rng.choices(words[: distinct * step // 20], k=2000) for step in range(1, 21)]


def asked_while_translating(batches, size):
    asked = []

    def translate(words):
        asked.extend(words.to_list())
        return Strings.of([value_of(word) for word in words.to_list()])

    cache = WordCache(translate, size)
    for batch in batches:
        layout = Words.whole(Sections.of(Batch(Strings.of(batch)))).layout
        assert cache.translate(layout).to_list() == [value_of(word) for word in batch]
    return asked


@pytest.mark.parametrize("seed", range(3))
def test_each_word_is_asked_for_once_while_there_is_room(seed):
    batches = growing_batches(seed)
    assert sorted(asked_while_translating(batches, 16 << 20)) == sorted({word for batch in batches for word in batch})


@pytest.mark.parametrize("seed", range(3))
def test_a_full_cache_asks_again_and_stays_right(seed):
    asked = asked_while_translating(growing_batches(seed), 0)
    assert len(asked) > len(set(asked))
