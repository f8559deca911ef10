"""Unigram by brute force: every split and every substring is listed."""

import math
from collections import Counter, defaultdict


def splits(word, pieces):
    if not word:
        yield []
    for end in range(1, len(word) + 1):
        if word[:end] in pieces:
            yield from ([word[:end], *rest] for rest in splits(word[end:], pieces))


def expect(counted, probabilities):
    """The expected count of each piece."""
    expected = dict.fromkeys(probabilities, 0.0)
    for word, count in counted.items():
        paths = [(split, math.prod(map(probabilities.get, split))) for split in splits(word, probabilities)]
        total = sum(probability for _, probability in paths)
        for split, probability in paths:
            for piece in split:
                expected[piece] += count * probability / total
    return expected


def substrings(counted, letters, max_length, branching):
    """The count of each substring of two or more letters."""
    counts, followers = Counter(), defaultdict(set)
    for word, count in counted.items():
        for begin in range(len(word)):
            for end in range(begin + 2, min(begin + max_length, len(word)) + 1):
                if set(piece := word[begin:end]) <= set(letters):
                    counts[piece] += count
                    goes_on = end < len(word) and word[end] in letters and len(piece) < max_length
                    followers[piece].add(word[end] if goes_on else None)
    return {
        piece: count
        for piece, count in counts.items()
        if not branching or None in followers[piece] or len(followers[piece]) > 1
    }
