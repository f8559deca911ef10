import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tokenmill.pretokenize.sections import Sections, Words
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


@pytest.mark.parametrize("size", [0, 16 << 20])
def test_threads_share_a_cache_while_it_grows_or_starts_afresh(size):
    cache = WordCache(lambda words: Strings.of(map(value_of, words.to_list())), size)
    batches = growing_batches(0, 40_000)
    layouts = [Words.whole(Sections.of(Batch(Strings.of(batch * 5)))).layout for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        values = list(pool.map(cache.translate, layouts * 4))
    assert [each.to_list() for each in values] == [list(map(value_of, batch)) * 5 for batch in batches] * 4


@pytest.mark.parametrize("longest_first", [False, True])
def test_separators_go_between_the_values_of_many_rounds(longest_first):
    """A round has room for 2,048 new words. Values that grow make the result outgrow what was foreseen."""
    rng = random.Random(0)
    words = [str(number * 4 + 1 + number // 40_000) * rng.choice([1, 1, 5]) for number in range(120_000)]
    words = words[::-1] if longest_first else words
    separators = [rng.choice(["", "|", "<" * 40]) for _ in range(len(words) + 1)]
    cache = WordCache(lambda words: Strings.of(map(value_of, words.to_list())), 64 << 20)
    expected = [value_of(word) + separator for word, separator in zip(words, separators[1:], strict=True)]
    expected[0] = separators[0] + expected[0]
    for _ in range(2):
        layout = Words.whole(Sections.of(Batch(Strings.of(words)))).layout
        assert cache.translate(layout, Strings.of(separators)).to_list() == expected
