"""BPE training as the textbook has it: count every pair, merge the best, start again."""

from collections import Counter
from itertools import pairwise


def train(counts, vocab_size, *, prefix="", suffix="", max_length=None, min_frequency=0):
    """The merges for a `{word: count}`. A symbol is its spelling and its length in characters."""
    words = [
        [(prefix * (place > 0) + letter + suffix * (place == len(word) - 1), 1) for place, letter in enumerate(word)]
        for word in counts
    ]
    letters = sorted({letter for word in counts for letter in word})
    used = {text for word in words for text, _ in word}
    affixed = (start + letter + end for letter in letters for end in ("", suffix) for start in ("", prefix))
    tokens = list(dict.fromkeys([*letters, *(text for text in affixed if text in used)]))
    merges = []
    while len(tokens) < vocab_size:
        pairs = Counter()
        for word, count in zip(words, counts.values(), strict=True):
            for left, right in pairwise(word):
                if max_length is None or left[1] + right[1] <= max_length:
                    pairs[left, right] += count
        if not pairs or max(pairs.values()) < min_frequency:
            break
        left, right = min(pairs, key=lambda pair: (-pairs[pair], tokens.index(pair[0][0]), tokens.index(pair[1][0])))
        merged = (left[0] + right[0][len(prefix) :], left[1] + right[1])
        merges.append([left[0], right[0]])
        tokens.append(merged[0])
        words = [_merged(word, left, right, merged) for word in words]
    return tokens, merges


def _merged(word, left, right, merged):
    result = []
    for symbol in word:
        if result and result[-1] == left and symbol == right:
            result[-1] = merged
        else:
            result.append(symbol)
    return result
